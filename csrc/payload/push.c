/* Gives the sender's fragments to the lane. Tensors take turns, so a huge one holds up no other. */
#include "payload/pipeline.h"

enum {
    TURN_BYTES = RT_SCALED(2 << 20),
    /* The receiver must be able to tell a put that is early from one that comes again. */
    LONGEST_RUN = RT_PUT_NUMBERS / 4,
};

void rt_push_tell(rt_pipeline *pipeline, rt_message message)
{
    const rt_op *send = rt_pipeline_op(pipeline);
    message.rbuf.buffer = send->rbuf.buffer;
    rt_protocol_tell(&pipeline->mover->protocol, send->peer, &message);
}

static void cross(rt_pipeline *pipeline, rt_fragment *fragment)
{
    fragment->crossed = true;
    pipeline->crossed += fragment->length;
    rt_pipeline_kick(pipeline);
    if (pipeline->crossed == rt_pipeline_op(pipeline)->size)
        rt_protocol_moved(&pipeline->mover->protocol, rt_pipeline_op(pipeline));
}

static bool has_more(const rt_pipeline *pipeline)
{
    return pipeline->linked < pipeline->copied && pipeline->puts_in_run < LONGEST_RUN &&
           rt_pipeline_op(pipeline)->state == RT_OP_MOVING && !pipeline->failed;
}

void rt_push_hand_on(rt_pipeline *pipeline)
{
    while (has_more(pipeline) && rt_list_empty(&pipeline->turn)) {
        rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->linked);
        if (fragment->rbuf.path == RT_PATH_MAP) {
            pipeline->linked++;
            rt_push_tell(pipeline, (rt_message){.type = RT_FILLED, .size = fragment->length});
            cross(pipeline, fragment);
        } else {
            rt_list_append(&pipeline->link->pushing, &pipeline->turn);
            pipeline->mover->ops->pushable(pipeline->mover, pipeline->link);
        }
    }
}

static bool put(rt_pipeline *pipeline, rt_fragment *fragment)
{
    rt_lane *lane = pipeline->lane;
    uint64_t left = fragment->length - fragment->moved;
    rt_put put = {
        .data = fragment->memory.data + fragment->moved,
        .length =
            (uint32_t)rt_min(left, fragment->mr ? lane->can.max_put : lane->can.max_copied_put),
        .mr = fragment->mr,
        .address = fragment->rbuf.address + fragment->moved,
        .rkey = fragment->rbuf.rkey,
        .immediate = (uint32_t)fragment->rbuf.buffer << RT_PUT_TAG_SHIFT |
                     pipeline->puts_made % RT_PUT_NUMBERS,
        .context = fragment,
    };
    if (put.length == left && fragment->ends_grant)
        put.immediate |= RT_PUT_ENDS_GRANT;
    if (!lane->transport->put(lane, &put))
        return false;
    fragment->moved += put.length;
    fragment->puts++;
    pipeline->puts_made++;
    pipeline->puts_under_way++;
    pipeline->puts_in_run++;
    return true;
}

void rt_on_put_done(void *context)
{
    rt_fragment *fragment = context;
    rt_pipeline *pipeline = fragment->pipeline;
    if (--pipeline->puts_under_way == 0)
        pipeline->puts_in_run = 0;
    if (--fragment->puts == 0 && fragment->moved == fragment->length)
        cross(pipeline, fragment);
    rt_push_hand_on(pipeline);
}

/* `take` is the lane's `stream` or `copy_chunk`. */
static bool stream(rt_pipeline *pipeline, rt_fragment *fragment,
                   bool (*take)(rt_lane *, rt_stream *))
{
    rt_layout bounce = rt_layout_flat(fragment->memory.data, fragment->length);
    uint64_t start = fragment->staged ? 0 : fragment->offset;
    rt_stream stream = {
        .source = fragment->staged ? &bounce : &rt_pipeline_op(pipeline)->layout,
        .offset = start + fragment->moved,
        .end = start + fragment->length,
        .tag = (uint32_t)fragment->rbuf.buffer,
    };
    bool went = stream.offset == stream.end || take(pipeline->lane, &stream);
    fragment->moved = stream.offset - start;
    return went;
}

bool rt_link_push(rt_link *link, uint64_t *pushed)
{
    rt_pipeline *pipeline = RT_FIRST(&link->pushing, rt_pipeline, turn);
    if (!pipeline)
        return false;
    rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->linked);
    bool streams = fragment->rbuf.path == RT_PATH_STREAM;
    uint64_t before = fragment->moved;
    bool went = streams ? stream(pipeline, fragment, link->lane->transport->stream)
                        : put(pipeline, fragment);
    *pushed += fragment->moved - before;
    link->pushed += fragment->moved - before;
    bool whole = fragment->moved == fragment->length;
    pipeline->linked += whole;
    if (whole && streams)
        cross(pipeline, fragment);
    if (whole || !has_more(pipeline) || (link->pushed >= TURN_BYTES && !link->lane->inside_chunk)) {
        link->pushed = 0;
        rt_list_remove(&pipeline->turn);
        rt_push_hand_on(pipeline);
    }
    return went || whole;
}

bool rt_push_stop(rt_mover *mover, rt_payload *send)
{
    rt_link *link = mover->links[send->op.peer];
    rt_op *op = &send->op;
    rt_pipeline *pipeline = send->pipeline;
    bool streamed = op->state == RT_OP_MOVING && op->rbuf.path == RT_PATH_STREAM && pipeline;
    if (!streamed && op->state != RT_OP_PUBLISHED)
        return false;
    bool is_next = streamed && link->pushing.next == &pipeline->turn;
    rt_fragment *fragment = is_next ? rt_fragment_at(pipeline, pipeline->linked) : NULL;
    if (is_next && link->lane->inside_chunk &&
        !stream(pipeline, fragment, link->lane->transport->copy_chunk))
        return false;
    /* With nothing left to send, as in an empty tensor, it is too late to withdraw. */
    if (streamed && (is_next ? fragment->offset + fragment->moved : 0) == op->size)
        rt_protocol_moved(&mover->protocol, op);
    else
        rt_protocol_withdraw(&mover->protocol, op);
    return true;
}
