/* A transfer with its memory, of any kind. Every byte of a tensor follows from its serial number.
 */
#ifndef TESTS_REQUEST_H
#define TESTS_REQUEST_H

#include "cluster.h"

enum {
    ROW = 1000, /* bytes */
    MOST_ROWS = 9000,
};

typedef struct request {
    rt_transfer *transfer;
    int64_t rows;
    char *data; /* NULL in a receive without `out` */
    size_t pitch;
    rt_region *region;
    bool shared;
} request;

/* A request's first row begins with the serial number instead. */
const char *row_of(uint64_t serial, int64_t row);
/* From one row to several of the engine's slices, and mostly small. */
int64_t any_rows(void);

request post_send(int rank, int peer, rt_key key, int64_t rows, uint64_t serial);
/* False if the tensor cannot go in one message now. */
bool send_at_once(int rank, int peer, rt_key key, int64_t rows, uint64_t serial);
request post_receive(int rank, int peer, rt_key key, int64_t rows);
/* Checks every byte of what was received, and returns its serial number. */
uint64_t read_request(request *received);
/* Overwrites and frees the memory, so that the sanitizers see any later use. */
void reclaim_memory(request *lent);
/* That, and releases the transfer. */
void free_request(request *ended);

#endif
