/* Gets memory ready for RDMA. What cannot be registered is copied through the link instead. */
#include <errno.h>

#include "worker/engine.h"

/* Below this, copying is cheaper than registering for one transfer. */
enum {
    WORTH_REGISTERING = 128 << 10
};

rt_region *rt_region_for(rt_transfer *transfer)
{
    const rt_layout *layout = &transfer->op.layout;
    if (!rt_layout_is_flat(layout) || layout->size <= RT_SMALL_SIZE)
        return NULL;
    if (!transfer->region && layout->size >= WORTH_REGISTERING)
        transfer->region = rt_region_borrow(layout->flat, layout->size, !transfer->op.sending);
    return transfer->region;
}

const rt_mr *rt_register_unlocked(rt_engine *engine, int peer, rt_region *region, rt_domain *domain)
{
    rt_unlock(engine);
    int code = rt_region_register(region, domain);
    rt_lock(engine);
    if (code && !engine->warned_of_registering) {
        engine->warned_of_registering = true;
        rt_notify(engine, RT_NOTICE_WARNING, peer,
                  "%llu bytes could not be registered for RDMA (%s). Such tensors are copied "
                  "through the link's buffers, which is slower.%s",
                  (unsigned long long)region->buffer.capacity, strerror(code),
                  code == ENOMEM ? " Raise 'ulimit -l' to avoid that." : "");
    }
    return rt_region_mr(region, domain);
}

/* ---- The receiver ---- */

static bool register_target(rt_engine *engine, rt_job *job)
{
    rt_region *region = job->region ? job->region : job->transfer->region;
    if (rt_job_rdesc(engine, job) &&
        !rt_register_unlocked(engine, job->peer, region, job->link->domain))
        engine->peers[job->peer].unregistrable = job->rdesc;
    rt_rdesc *rdesc = rt_job_rdesc(engine, job);
    if (rdesc)
        rt_protocol_exposed(&engine->protocol, rdesc);
    return true;
}

bool rt_ops_expose(rt_protocol *protocol, int index, rt_rdesc *rdesc)
{
    rt_engine *engine = rt_engine_of(protocol);
    rt_peer *peer = &engine->peers[index];
    rt_link *link = peer->link;
    rt_layout target;
    rt_rdesc_target(rdesc, &target);
    rdesc->rbuf.path = RT_PATH_STREAM;
    if (target.on_gpu)
        rt_pipeline_recv_expose(rt_transfer_of(rdesc->receive), link, &rdesc->rbuf);
    if (target.on_gpu || !rt_layout_is_flat(&target) || target.size <= RT_SMALL_SIZE)
        return true;
    if (link->best_path != RT_PATH_WRITE) {
        rdesc->rbuf.path = rt_path_to_offer(engine, link, target.size);
        return true;
    }

    rt_region *region =
        rdesc->buffer ? rt_region_of(rdesc->buffer) : rt_region_for(rt_transfer_of(rdesc->receive));
    const rt_mr *mr = region ? rt_region_mr(region, link->domain) : NULL;
    if (mr) {
        rdesc->rbuf.path = RT_PATH_WRITE;
        rdesc->rbuf.address = (uintptr_t)target.flat;
        rdesc->rbuf.rkey = mr->rkey;
    }
    if (mr || !region || peer->unregistrable == rdesc->rbuf.buffer)
        return true;
    rt_job *job = rt_job_for_rdesc(engine, index, rdesc, register_target);
    if (job)
        rt_job_hold(job, rdesc);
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
static bool register_source(rt_engine *engine, rt_job *job)
{
    rt_transfer *transfer = job->transfer;
    if (transfer->op.state == RT_OP_MOVING)
        transfer->move.mr = rt_register_unlocked(engine, job->peer, transfer->region,
                                                 engine->peers[job->peer].link->domain);
    if (transfer->op.state == RT_OP_MOVING)
        rt_queue_move(transfer);
    return true;
}

void rt_ops_push(rt_protocol *protocol, rt_op *send)
{
    rt_engine *engine = rt_engine_of(protocol);
    rt_transfer *transfer = rt_transfer_of(send);
    if (transfer->pipeline || send->rbuf.path == RT_PATH_PACED) {
        rt_pipeline_send_start(transfer);
        return;
    }
    rt_region *region = send->rbuf.path == RT_PATH_WRITE ? rt_region_for(transfer) : NULL;
    transfer->move = (rt_move){.source = &send->layout, .rbuf = send->rbuf};
    if (region)
        transfer->move.mr = rt_region_mr(region, engine->peers[send->peer].link->domain);
    if (region && !transfer->move.mr)
        rt_job_for_transfer(transfer, register_source);
    else
        rt_queue_move(transfer);
}
