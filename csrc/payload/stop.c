/* Ends a cancelled transfer in the middle of its payload, where that frees its memory. */
#include "payload/pipeline.h"

bool rt_payload_stop(rt_mover *mover, rt_payload *payload)
{
    rt_op *op = &payload->op;
    if (op->sending)
        return rt_push_stop(mover, payload);
    if (op->state != RT_OP_MATCHED)
        return op->state == RT_OP_ENDED;
    /* A read of the peer's memory needs no help from it. */
    if (op->rdesc->state == RT_RDESC_MOVING && rt_path_is_pulled(op->rdesc->rbuf.path))
        return true;
    op->forced = true;
    rt_protocol_cancel(&mover->protocol, op, RT_CANCELLED);
    return op->state == RT_OP_ENDED;
}

uint64_t rt_payload_to_redirect(const rt_payload *receive)
{
    const rt_rdesc *rdesc = receive->op.state == RT_OP_MATCHED ? receive->op.rdesc : NULL;
    bool streams_in = rdesc && rdesc->started && !rdesc->buffer &&
                      rdesc->rbuf.path == RT_PATH_STREAM && !receive->op.layout.on_gpu;
    return streams_in ? rdesc->landed : 0;
}

void rt_payload_redirect(rt_mover *mover, rt_payload *receive, rt_region *copy, uint64_t length)
{
    if (rt_payload_to_redirect(receive) != length) {
        rt_region_release(copy);
        return;
    }
    receive->op.rdesc->buffer = &copy->buffer;
    mover->links[receive->op.peer]->lane->sink = (rt_sink){0};
}
