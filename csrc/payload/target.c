/*
 * Makes a receive descriptor's memory ready for the peer, or reads the peer's into it. These
 * pipelines serve the descriptor, whose target may change from one task to the next.
 */
#include <errno.h>

#include "base/error.h"
#include "payload/pipeline.h"

enum {
    /* Long enough for each thread that shares it to have huge pages to itself. */
    GET_SLICE = RT_SCALED(8 << 20)
};

rt_rdesc *rt_target_of(const rt_pipeline *pipeline)
{
    if (!pipeline->rdesc || pipeline->link->lane != pipeline->lane)
        return NULL;
    rt_rdesc *rdesc = rt_protocol_rdesc(&pipeline->mover->protocol, pipeline->link->peer,
                                        (uint32_t)pipeline->rdesc);
    return rdesc && rdesc->rbuf.buffer == pipeline->rdesc ? rdesc : NULL;
}

void rt_target_landed(rt_mover *mover, rt_link *link, rt_rdesc *rdesc)
{
    link->stats.bytes_received += rdesc->size;
    rt_protocol_landed(&mover->protocol, rdesc);
}

static rt_pipeline *open_for(rt_mover *mover, rt_link *link, const rt_rdesc *rdesc,
                             rt_next (*step)(rt_pipeline *))
{
    rt_pipeline *pipeline = rt_pipeline_open(mover, NULL, step);
    if (pipeline) {
        rt_pipeline_bind(pipeline, link);
        pipeline->rdesc = rdesc->rbuf.buffer;
    }
    return pipeline;
}

/* Keeps the descriptor's target in place during a task. */
static void hold(rt_pipeline *pipeline, const rt_rdesc *rdesc, rt_region *region)
{
    pipeline->held_region = region ? rt_region_hold(region) : NULL;
    if (!rdesc->buffer) {
        pipeline->held_receive = rt_payload_of(rdesc->receive);
        pipeline->held_receive->holds++;
    }
}

static void unhold(rt_pipeline *pipeline)
{
    rt_region_release(pipeline->held_region);
    if (pipeline->held_receive)
        rt_payload_unhold(pipeline->mover, pipeline->held_receive);
    pipeline->held_region = NULL;
    pipeline->held_receive = NULL;
}

/* ---- Exposing ---- */

static void registered(rt_pipeline *pipeline)
{
    rt_rdesc *rdesc = rt_target_of(pipeline);
    if (pipeline->task.code) {
        rt_path_warn_unregistrable(pipeline);
        pipeline->link->unregistrable = pipeline->rdesc;
    }
    if (rdesc)
        rt_protocol_exposed(&pipeline->mover->protocol, rdesc);
    pipeline->rdesc = 0;
}

static rt_next register_step(rt_pipeline *pipeline)
{
    pipeline->task.region = pipeline->held_region;
    if (rt_target_of(pipeline))
        return rt_pipeline_task(pipeline, RT_TASK_REGISTER, registered);
    unhold(pipeline);
    return RT_NEXT_NEVER;
}

/* What is to be registered: the target itself, or a pool buffer from which it is copied later. */
static rt_region *region_to_expose(rt_mover *mover, const rt_lane *lane, rt_rdesc *rdesc)
{
    if (rdesc->buffer)
        return rt_region_of(rdesc->buffer);
    rt_payload *receive = rt_payload_of(rdesc->receive);
    const rt_layout *out = &receive->op.layout;
    if (receive->region)
        return receive->region;
    if (!rt_layout_is_flat(out) || out->size < lane->can.worth_registering) {
        rdesc->buffer = mover->protocol_ops.allocate(&mover->protocol, rdesc->size);
        return rdesc->buffer ? rt_region_of(rdesc->buffer) : NULL;
    }
    /* The receive's own pipeline deregisters it in the end. */
    if (receive->pipeline || rt_pipeline_open(mover, receive, rt_receive_step))
        receive->region = rt_region_borrow(out->flat, out->size, true);
    return receive->region;
}

bool rt_target_expose(rt_protocol *protocol, int peer, rt_rdesc *rdesc)
{
    rt_mover *mover = rt_mover_of(protocol);
    rt_link *link = mover->links[peer];
    rt_lane *lane = link->lane;
    rt_layout target;
    rt_rdesc_target(rdesc, &target);
    const rt_payload *receive = rdesc->buffer ? NULL : rt_payload_of(rdesc->receive);
    rdesc->rbuf.path = rt_path_choose(mover, link, &target, receive);
    if (rdesc->rbuf.path == RT_PATH_PACED && lane->can.shares_heap && target.on_gpu &&
        !rt_path_obstacle(receive->pipeline, lane))
        rdesc->rbuf.rkey = RT_WELCOMES_IPC;
    if (rdesc->size == 0)
        rdesc->rbuf.path = RT_PATH_STREAM;
    if (rdesc->rbuf.path != RT_PATH_WRITE)
        return true;

    rt_region *region = region_to_expose(mover, lane, rdesc);
    const rt_mr *mr = region ? rt_region_mr(region, lane->can.domain) : NULL;
    if (mr) {
        rt_rbuf_point(&rdesc->rbuf, mr, rdesc->buffer ? rdesc->buffer->data : target.flat);
        return true;
    }
    bool failed = !region || link->unregistrable == rdesc->rbuf.buffer;
    rdesc->rbuf.path = RT_PATH_STREAM;
    rt_pipeline *pipeline = failed ? NULL : open_for(mover, link, rdesc, register_step);
    if (pipeline)
        hold(pipeline, rdesc, region);
    return pipeline == NULL;
}

/* ---- Reading what the sender has published ---- */

static bool advance(rt_lane *lane, const rt_rdesc *rdesc, rt_claim from, rt_claim to)
{
    return lane->transport->advance(lane, rdesc->number, &rdesc->rbuf, from, to);
}

static void pass_turn(rt_pipeline *pipeline)
{
    rt_list *getting = &pipeline->link->getting;
    rt_list_remove(&pipeline->turn);
    if (pipeline->rdesc)
        rt_list_append(getting, &pipeline->turn);
    if (!rt_list_empty(getting))
        rt_pipeline_kick(RT_OWNER(getting->next, rt_pipeline, turn));
}

/* Where the claim has been retracted, a WITHDRAW or the link's end follows and ends the receive. */
static void got_slice(rt_pipeline *pipeline)
{
    int code = pipeline->task.code;
    unhold(pipeline);
    rt_rdesc *rdesc = rt_target_of(pipeline);
    /* A sender that has retracted may have freed the memory, so a failed read is no fault then. */
    bool wanted = rdesc && advance(pipeline->lane, rdesc, RT_CLAIM_READING, RT_CLAIM_READING);
    if (wanted && code) {
        rt_error reason;
        rt_fail_errno(&reason, RT_PEER_LOST, code, "its memory could not be read");
        rt_pipeline_fail_link(pipeline, code == ESRCH ? RT_HUNG_UP : reason.text);
    }
    if (!wanted || code)
        pipeline->rdesc = 0;
    else if (pipeline->offset < rdesc->size)
        pass_turn(pipeline);
}

static rt_next get_slice(rt_pipeline *pipeline, rt_rdesc *rdesc, rt_layout target)
{
    rt_mover *mover = pipeline->mover;
    pipeline->cpus = mover->cores.spare ? mover->cores.own : pipeline->link->cpus;
    pipeline->task.get = (rt_get){
        .rbuf = rdesc->rbuf,
        .target = target,
        .offset = pipeline->offset,
        .length = rt_min(rdesc->size - pipeline->offset, GET_SLICE),
        .cursor = &pipeline->cursor,
        .burst = rt_member_at(&mover->protocol, pipeline->link->peer)->arriving,
        .spare_cores = mover->cores.spare,
        .may_take_senders_core = mover->cores.suffice,
        .cpus = &pipeline->cpus,
    };
    pipeline->offset += pipeline->task.get.length;
    rdesc->started = true;
    hold(pipeline, rdesc, rdesc->buffer ? rt_region_of(rdesc->buffer) : NULL);
    return rt_pipeline_task(pipeline, RT_TASK_GET, got_slice);
}

static rt_next get_step(rt_pipeline *pipeline)
{
    if (pipeline->link->getting.next != &pipeline->turn)
        return RT_NEXT_KICK;
    rt_rdesc *rdesc = rt_target_of(pipeline);
    rt_layout target;
    if (rdesc && (pipeline->offset ||
                  advance(pipeline->lane, rdesc, RT_CLAIM_PUBLISHED, RT_CLAIM_READING))) {
        if (pipeline->offset < rdesc->size && rt_rdesc_target(rdesc, &target))
            return get_slice(pipeline, rdesc, target);
        if (advance(pipeline->lane, rdesc, RT_CLAIM_READING, RT_CLAIM_DELIVERED))
            rt_target_landed(pipeline->mover, pipeline->link, rdesc);
    }
    pipeline->rdesc = 0;
    pass_turn(pipeline);
    return RT_NEXT_NEVER;
}

void rt_target_get(rt_protocol *protocol, int peer, rt_rdesc *rdesc)
{
    rt_mover *mover = rt_mover_of(protocol);
    rt_link *link = mover->links[peer];
    rt_pipeline *pipeline = open_for(mover, link, rdesc, get_step);
    if (pipeline)
        rt_list_append(&link->getting, &pipeline->turn);
    else
        mover->ops->fail(mover, link, "there was no memory to read from it");
}
