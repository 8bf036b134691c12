#ifndef RT_WORKER_ENDING_H
#define RT_WORKER_ENDING_H

#include "worker/engine.h"

/* With the lock, as rt_mover_ops's `ended`. */
void rt_transfer_ended(rt_mover *mover, rt_payload *payload);
void rt_transfer_free(rt_transfer *transfer);

/* Gives it its op's status, and wakes whoever waits for it. */
void rt_transfer_announce(rt_transfer *transfer);

#endif
