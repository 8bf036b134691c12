/* Gives the sender's fragments to the lane. Tensors take turns, so a huge one holds up no other. */
#include "payload/pipeline.h"

enum {
    TURN_BYTES = RT_SCALED(2 << 20),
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
    return pipeline->linked < pipeline->copied &&
           pipeline->puts_made - pipeline->puts_counted < RT_PUT_SPAN &&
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

/* How much could go before it had to wait for this put, with a margin. */
static uint64_t ahead_of(const rt_pipeline *pipeline, const rt_fragment *fragment, uint64_t longest)
{
    uint64_t left = rt_pipeline_op(pipeline)->size - fragment->offset - fragment->moved;
    uint64_t fragments = rt_max(pipeline->window / 2, 1);
    return rt_min(left, rt_min(fragments * fragment->length, RT_PUT_SPAN / 8 * longest));
}

static bool put(rt_pipeline *pipeline, rt_fragment *fragment)
{
    rt_lane *lane = pipeline->lane;
    uint64_t left = fragment->length - fragment->moved;
    uint64_t longest = fragment->mr ? lane->can.max_put : lane->can.max_copied_put;
    if (lane->transport->plan_put)
        longest =
            rt_min(longest, lane->transport->plan_put(lane, ahead_of(pipeline, fragment, longest)));
    if (!longest)
        return false;
    char *data = fragment->memory.data;
    if (fragment->staged)
        data += fragment->moved;
    else
        longest = rt_min(longest, rt_layout_run(&rt_pipeline_op(pipeline)->layout,
                                                fragment->offset + fragment->moved, &data));
    uint64_t address = fragment->rbuf.address + fragment->moved;
    if (fragment->scatter)
        longest = rt_min(longest, rt_scatter_next(fragment->scatter, &address));
    rt_put put = {
        .data = data,
        .length = (uint32_t)rt_min(left, longest),
        .mr = fragment->mr,
        .address = address,
        .rkey = fragment->rbuf.rkey,
        .immediate = (uint32_t)fragment->rbuf.buffer << RT_PUT_TAG_SHIFT |
                     (uint32_t)(pipeline->puts_made % RT_PUT_NUMBERS),
        .context = fragment,
        .rkeys = fragment->rbuf.rkeys,
    };
    if (put.length == left && fragment->ends_grant)
        put.immediate |= RT_PUT_ENDS_GRANT;
    if (!lane->transport->put(lane, &put))
        return false;
    if (fragment->scatter)
        rt_scatter_advance(fragment->scatter, put.length);
    fragment->moved += put.length;
    fragment->puts++;
    pipeline->puts_made++;
    return true;
}

void rt_on_put_done(void *context)
{
    rt_fragment *fragment = context;
    if (--fragment->puts == 0 && fragment->moved == fragment->length)
        cross(fragment->pipeline, fragment);
}

/* The send may have ended since, by its completions. */
const char *rt_push_on_counted(rt_mover *mover, rt_link *link, const rt_message *message)
{
    rt_op *send = rt_protocol_sending(&mover->protocol, link->peer, message->number);
    rt_pipeline *pipeline =
        send && send->state == RT_OP_MOVING ? rt_payload_of(send)->pipeline : NULL;
    if (!pipeline)
        return NULL;
    if (message->size > pipeline->puts_made || message->size < pipeline->puts_counted)
        return "a COUNTED of puts that were not made";
    pipeline->puts_counted = message->size;
    rt_push_hand_on(pipeline);
    return NULL;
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
