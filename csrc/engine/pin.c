/* Gets memory ready for RDMA. What cannot be registered is copied through the link instead. */
#include <errno.h>

#include "engine/engine.h"

/* Below this, copying is cheaper than registering for one transfer. */
enum {
    WORTH_PINNING = 128 << 10
};

rt_region *rt_region_for(rt_transfer *transfer)
{
    const rt_layout *layout = &transfer->op.layout;
    if (!rt_layout_is_flat(layout) || layout->size <= RT_SMALL_SIZE)
        return NULL;
    if (!transfer->region && layout->size >= WORTH_PINNING)
        transfer->region = rt_region_borrow(layout->flat, layout->size, !transfer->op.sending);
    return transfer->region;
}

const rt_pin *rt_pin_unlocked(rt_engine *engine, int peer, rt_region *region, rt_domain *domain)
{
    rt_unlock(engine);
    int code = rt_region_pin(region, domain);
    rt_lock(engine);
    if (code && !engine->warned_of_pinning) {
        engine->warned_of_pinning = true;
        rt_notify(engine, RT_NOTICE_WARNING, peer,
                  "%llu bytes could not be registered for RDMA (%s). Such tensors are copied "
                  "through the link's buffers, which is slower.%s",
                  (unsigned long long)region->buffer.capacity, strerror(code),
                  code == ENOMEM ? " Raise 'ulimit -l' to avoid that." : "");
    }
    return rt_region_pinned(region, domain);
}

/* ---- The receiver ---- */

static bool pin_target(rt_engine *engine, rt_job *job)
{
    rt_region *region = job->region ? job->region : job->transfer->region;
    if (rt_job_landing(engine, job) &&
        !rt_pin_unlocked(engine, job->peer, region, job->link->domain))
        engine->peers[job->peer].unpinnable = job->landing;
    rt_landing *landing = rt_job_landing(engine, job);
    if (landing)
        rt_protocol_exposed(&engine->protocol, landing);
    return true;
}

bool rt_host_expose(rt_protocol *protocol, int index, rt_landing *landing)
{
    rt_engine *engine = rt_engine_of(protocol);
    rt_peer *peer = &engine->peers[index];
    rt_link *link = peer->link;
    rt_layout target;
    rt_landing_target(landing, &target);
    landing->place.path = RT_PATH_STREAM;
    if (target.on_gpu)
        rt_inflow_expose(rt_transfer_of(landing->receive), link, &landing->place);
    if (target.on_gpu || !rt_layout_is_flat(&target) || target.size <= RT_SMALL_SIZE)
        return true;
    if (link->best_path != RT_PATH_WRITE) {
        landing->place.path = rt_path_to_offer(engine, link, target.size);
        return true;
    }

    rt_region *region = landing->buffer ? rt_region_of(landing->buffer)
                                        : rt_region_for(rt_transfer_of(landing->receive));
    const rt_pin *pin = region ? rt_region_pinned(region, link->domain) : NULL;
    if (pin) {
        landing->place.path = RT_PATH_WRITE;
        landing->place.address = (uintptr_t)target.flat;
        landing->place.token = pin->remote_key;
    }
    if (pin || !region || peer->unpinnable == landing->place.buffer)
        return true;
    rt_job *job = rt_job_for_landing(engine, index, landing, pin_target);
    if (job)
        rt_job_hold(job, landing);
    return job == NULL;
}

/* ---- The sender ---- */

void rt_queue_move(rt_transfer *transfer)
{
    rt_engine *engine = transfer->engine;
    rt_peer *peer = &engine->peers[transfer->op.peer];
    rt_list_append(&peer->moves, &transfer->moving);
    rt_peer_touch(engine, peer);
}

/* A send that moves by RDMA ends early only with its link. */
static bool pin_source(rt_engine *engine, rt_job *job)
{
    rt_transfer *transfer = job->transfer;
    if (transfer->op.state == RT_OP_MOVING)
        transfer->move.pin = rt_pin_unlocked(engine, job->peer, transfer->region,
                                             engine->peers[job->peer].link->domain);
    if (transfer->op.state == RT_OP_MOVING)
        rt_queue_move(transfer);
    return true;
}

void rt_host_push(rt_protocol *protocol, rt_op *send)
{
    rt_engine *engine = rt_engine_of(protocol);
    rt_transfer *transfer = rt_transfer_of(send);
    if (transfer->flow || send->place.path == RT_PATH_PACED) {
        rt_outflow_start(transfer);
        return;
    }
    rt_region *region = send->place.path == RT_PATH_WRITE ? rt_region_for(transfer) : NULL;
    transfer->move = (rt_move){.source = &send->layout, .place = send->place};
    if (region)
        transfer->move.pin = rt_region_pinned(region, engine->peers[send->peer].link->domain);
    if (region && !transfer->move.pin)
        rt_job_for_transfer(transfer, pin_source);
    else
        rt_queue_move(transfer);
}
