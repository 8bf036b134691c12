/* Many channels at once, each with a sending and a receiving thread, and a verdict on each. */
#ifndef TESTS_LANES_H
#define TESTS_LANES_H

#include "request.h"

typedef struct troubles {
    unsigned cancelled_sends; /* in percent */
    unsigned cancelled_receives;
    unsigned restored_receives;
    bool cuts;
    bool closes; /* the engines will be closed under the threads */
} troubles;

/* What became of the transfers of all lanes so far, by status. */
extern unsigned sends_ended[RT_UNAVAILABLE + 1];
extern unsigned receives_ended[RT_UNAVAILABLE + 1];
extern atomic_uint tensors_restored;

void start_lanes(troubles expected);
bool lanes_are_sending(void);
/* Every link must be up, or every engine closed. Joins the threads and judges what they saw. */
void finish_lanes(void);

#endif
