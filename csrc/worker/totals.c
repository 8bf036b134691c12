#include "worker/totals.h"

#include <math.h>

#include "transport/bond.h"
#include "worker/lock.h"
#include "worker/threads.h"

const double rt_time_bounds[RT_TIME_BUCKETS] = {1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03,
                                                0.1,  0.3,  1,    3,    10,   30,   100,  INFINITY};

/* The counts that were taken from engines, under the lock of their list. */
static rt_totals collected;

void rt_count_end(rt_engine *engine, rt_operation operation, rt_status status, double started)
{
    rt_operation_totals *totals = &engine->totals.operations[operation];
    totals->pending--;
    if (status != RT_OK) {
        totals->failed[status]++;
        return;
    }
    if (engine->recent_time == 0)
        engine->recent_time = rt_now();
    double seconds = engine->recent_time > started ? engine->recent_time - started : 0;
    int bucket = 0;
    while (seconds > rt_time_bounds[bucket])
        bucket++;
    totals->succeeded[bucket]++;
    totals->seconds += seconds;
}

/*
 * The library's layers keep receives posted until a peer leaves, and drop transfers that they no
 * longer need. A peer that dies is counted in `lost_peers`.
 */
static bool is_routine(const rt_op *op)
{
    bool dropped = op->status == RT_CANCELLED || op->status == RT_WITHDRAWN ||
                   op->status == RT_CLOSED || op->status == RT_ABORTED;
    return (dropped || (op->status == RT_PEER_LOST && !op->sending)) &&
           rt_key_is_internal(&op->key);
}

void rt_count_transfer_end(const rt_transfer *transfer, rt_operation operation)
{
    const rt_op *op = &transfer->payload.op;
    /* Moving this much has made the last reading stale, and dwarfs the cost of another. */
    if (op->size > RT_MAX_EAGER)
        transfer->engine->recent_time = 0;
    bool timed_out = op->status == RT_CANCELLED && transfer->overdue;
    if (!timed_out && !transfer->is_proxy && is_routine(op))
        transfer->engine->totals.operations[operation].pending--;
    else
        rt_count_end(transfer->engine, operation, timed_out ? RT_UNREACHABLE : op->status,
                     transfer->started);
}

void rt_transfer_mark_overdue(rt_transfer *transfer)
{
    if (rt_transfer_status(transfer) != RT_PENDING)
        return;
    rt_lock(transfer->engine);
    transfer->overdue = true;
    rt_unlock(transfer->engine);
}

/* NULL for a peer that was never linked. */
static rt_transport_totals *transport_of(rt_totals *totals, const rt_peer *peer)
{
    const char *name = peer->link.stats.transport;
    for (int index = 0; name && index < RT_TRANSPORTS; index++) {
        if (strcmp(rt_transports[index]->name, name) == 0)
            return &totals->transports[index];
    }
    return NULL;
}

void rt_count_bytes(rt_engine *engine, rt_peer *peer)
{
    const rt_peer_stats *stats = &peer->link.stats;
    rt_transport_totals *totals = transport_of(&engine->totals, peer);
    if (!totals)
        return;
    totals->bytes_sent += stats->bytes_sent - peer->counted.sent;
    totals->bytes_received += stats->bytes_received - peer->counted.received;
    peer->counted = (rt_byte_counts){stats->bytes_sent, stats->bytes_received};
}

void rt_totals_collect(rt_engine *engine)
{
    for (int index = 0; index < engine->peer_count; index++)
        rt_count_bytes(engine, rt_peer_at(engine, index));
    for (int index = 0; index < RT_TRANSPORTS; index++) {
        rt_transport_totals *own = &engine->totals.transports[index];
        collected.transports[index].bytes_sent += own->bytes_sent;
        collected.transports[index].bytes_received += own->bytes_received;
        *own = (rt_transport_totals){0};
    }
    collected.lost_peers += engine->totals.lost_peers;
    engine->totals.lost_peers = 0;
    for (int index = 0; index < RT_OPERATIONS; index++) {
        rt_operation_totals *own = &engine->totals.operations[index];
        rt_operation_totals *all = &collected.operations[index];
        for (int status = 0; status < RT_STATUSES; status++)
            all->failed[status] += own->failed[status];
        for (int bucket = 0; bucket < RT_TIME_BUCKETS; bucket++)
            all->succeeded[bucket] += own->succeeded[bucket];
        all->seconds += own->seconds;
        *own = (rt_operation_totals){.pending = own->pending};
    }
}

/* Adds the amounts that rise and fall. */
static void add_gauges(rt_totals *totals, const rt_engine *engine)
{
    for (int index = 0; index < RT_OPERATIONS; index++)
        totals->operations[index].pending += engine->totals.operations[index].pending;
    for (int index = 0; index < engine->peer_count; index++) {
        const rt_peer *peer = rt_peer_at(engine, index);
        totals->buffered_bytes += peer->link.stats.buffered_bytes;
        rt_transport_totals *transport = peer->link.lane ? transport_of(totals, peer) : NULL;
        if (!transport || index == engine->mover.options.rank)
            continue;
        transport->links++;
        rt_rail_stats rails[RT_MAX_RAILS];
        int count = rt_lane_rail_stats(peer->link.lane, rails);
        totals->rails += (uint64_t)count;
        for (int rail = 0; rail < count; rail++)
            totals->rails_down += !rails[rail].up;
    }
}

void rt_process_totals(rt_totals *totals)
{
    rt_totals gauges = {0};
    rt_list *engines = rt_lock_engines();
    RT_EACH (node, engines) {
        rt_engine *engine = RT_OWNER(node, rt_engine, of_process);
        rt_lock(engine);
        rt_totals_collect(engine);
        add_gauges(&gauges, engine);
        rt_unlock(engine);
    }
    *totals = collected;
    rt_unlock_engines();
    for (int index = 0; index < RT_OPERATIONS; index++)
        totals->operations[index].pending = gauges.operations[index].pending;
    for (int index = 0; index < RT_TRANSPORTS; index++) {
        totals->transports[index].name = rt_transports[index]->name;
        totals->transports[index].links = gauges.transports[index].links;
    }
    totals->buffered_bytes = gauges.buffered_bytes;
    totals->rails = gauges.rails;
    totals->rails_down = gauges.rails_down;
}

void rt_totals_reset(void)
{
    collected = (rt_totals){0};
}
