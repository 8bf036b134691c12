/* Counts operations and bytes for rt_process_totals. */
#ifndef RT_WORKER_TOTALS_H
#define RT_WORKER_TOTALS_H

#include "worker/engine.h"

/* These three hold the engine's lock. */
void rt_count_end(rt_engine *engine, rt_operation operation, rt_status status, double started);
/* The same for a transfer or a proxy whose status is set. */
void rt_count_transfer_end(const rt_transfer *transfer, rt_operation operation);
/* Adds what the peer's stats have gained. To be called before they or its transport change. */
void rt_count_bytes(rt_engine *engine, rt_peer *peer);

/* These two hold the lock of the process's list of engines. */
/* Moves the engine's counts to the process's. It has the engine's lock too, or its only use. */
void rt_totals_collect(rt_engine *engine);
void rt_totals_reset(void);

static inline rt_operation rt_operation_of(const rt_transfer *transfer)
{
    return transfer->payload.op.sending ? RT_OPERATION_SEND : RT_OPERATION_RECEIVE;
}

static inline void rt_count_begin(rt_engine *engine, rt_operation operation)
{
    engine->totals.operations[operation].pending++;
}

/* For a send that ends within its call, where nobody has read the clock. */
static inline void rt_count_send_at_once(rt_engine *engine)
{
    engine->totals.operations[RT_OPERATION_SEND].succeeded[0]++;
}

#endif
