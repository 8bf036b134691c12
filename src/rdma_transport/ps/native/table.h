/*
 * One server's rows of a table. A row is stored from its first update on, and until then has its
 * initial value, which is computed. One thread changes a table, and any may read it.
 */
#ifndef PS_TABLE_H
#define PS_TABLE_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Its owner fills it in, and keeps the arrays. They have room for ceil(rows / servers) rows. */
typedef struct ps_table {
    int64_t rows;
    size_t width;
    uint64_t seed;
    float deviation;
    int64_t server;
    int64_t servers;

    pthread_mutex_t lock; /* guards the rest */
    uint32_t *places;     /* by id / servers: 0, or 1 more than the row's place */
    int64_t *ids;         /* these two by place */
    float *values;
    uint32_t count;
} ps_table;

/* Each series of `servers` ids is dealt to them all, from one that a hash chooses. */
static inline int64_t ps_owner(int64_t id, int64_t servers)
{
    uint64_t first = (uint64_t)(id / servers) * 0x9e3779b97f4a7c15u >> 32;
    return (int64_t)((first + (uint64_t)(id % servers)) % (uint64_t)servers);
}

/*
 * Lists the distinct ids server by server, and gives the place of each id in that list. `bounds`
 * has one entry more than there are servers, and gets where each one's begin. False without memory.
 */
bool ps_deduplicate(size_t count, const int64_t *ids, int64_t servers, int64_t *distinct,
                    int64_t *places, int64_t *bounds);

/* The rest take only ids of which this is true. */
bool ps_table_holds(const ps_table *table, size_t count, const int64_t *ids);
void ps_table_read(ps_table *table, size_t count, const int64_t *ids, float *rows);
/* For rows that have places. */
void ps_table_write(ps_table *table, size_t count, const int64_t *ids, const float *rows);
/* Gives the rows' places, and stores those that are new. */
void ps_table_place(ps_table *table, size_t count, const int64_t *ids, int64_t *places);

#endif
