/* Counts what arrives of payloads: chunks, puts in any order, and the messages that pace them. */
#include <stdlib.h>

#include "memory/copy_threads.h"
#include "payload/pipeline.h"

enum {
    MOST_EARLY = 1 << 16
};

static const char unannounced[] = "payload that was not announced";
static const char unannounced_put[] = "an RDMA write that was not announced";

static rt_rdesc *moving_by(rt_mover *mover, const rt_link *link, uint64_t tag, rt_path path)
{
    rt_rdesc *rdesc = rt_protocol_rdesc(&mover->protocol, link->peer, (uint32_t)tag);
    return rdesc && rdesc->state == RT_RDESC_MOVING && rdesc->rbuf.path == path ? rdesc : NULL;
}

/* ---- Grants ---- */

static rt_payload *paced_into(const rt_rdesc *rdesc)
{
    return rdesc && rdesc->receive && !rdesc->buffer ? rt_payload_of(rdesc->receive) : NULL;
}

/* The oldest grant by this path that has not been filled. */
static rt_fragment *awaited(const rt_rdesc *rdesc, rt_path path)
{
    rt_pipeline *pipeline = paced_into(rdesc) ? paced_into(rdesc)->pipeline : NULL;
    for (uint64_t number = pipeline ? pipeline->linked : 0; pipeline && number < pipeline->prepared;
         number++) {
        rt_fragment *fragment = rt_fragment_at(pipeline, number);
        if (fragment->rbuf.path == path && fragment->moved < fragment->length)
            return fragment;
    }
    return NULL;
}

static void fill(rt_fragment *fragment, uint64_t length)
{
    rt_pipeline *pipeline = fragment->pipeline;
    rt_rdesc *rdesc = rt_pipeline_op(pipeline)->rdesc;
    fragment->moved += length;
    fragment->crossed = fragment->moved == fragment->length;
    pipeline->crossed += length;
    while (pipeline->linked < pipeline->prepared &&
           rt_fragment_at(pipeline, pipeline->linked)->crossed) {
        pipeline->linked++;
        rt_pipeline_kick(pipeline);
    }
    if (pipeline->crossed == rdesc->size)
        rt_target_landed(pipeline->mover, pipeline->link, rdesc);
}

static const char *on_ready(rt_mover *mover, rt_link *link, const rt_message *message)
{
    rt_rdesc *rdesc = moving_by(mover, link, message->rbuf.buffer, RT_PATH_PACED);
    rt_payload *receive = paced_into(rdesc);
    rt_pipeline *pipeline = receive ? receive->pipeline : NULL;
    size_t length = message->description.length;
    if (!rdesc || (pipeline && pipeline->rdesc) || (length && length != sizeof(rt_cu_handle)))
        return "a READY that is malformed or was not due";
    if (!pipeline && !(receive && (pipeline = rt_pipeline_open(mover, receive, rt_receive_step)))) {
        rt_receive_stop_pacing(mover, link->peer, rdesc);
        return NULL;
    }
    rt_pipeline_bind(pipeline, link);
    pipeline->rdesc = rdesc->rbuf.buffer;
    pipeline->exported = length != 0;
    pipeline->export.allocation = message->rbuf.rkey;
    pipeline->export.offset = message->rbuf.address;
    pipeline->export.lease = (double)rt_min(message->size, (uint64_t)(RT_GPU_LEASE * 1000)) / 1000;
    rt_bytes_put(&(char *){pipeline->export.handle.bytes}, message->description);
    rt_pipeline_kick(pipeline);
    return NULL;
}

static const char *on_filled(rt_mover *mover, rt_link *link, const rt_message *message)
{
    rt_rdesc *rdesc = moving_by(mover, link, message->rbuf.buffer, RT_PATH_PACED);
    rt_fragment *fragment = awaited(rdesc, RT_PATH_MAP) ?: awaited(rdesc, RT_PATH_IPC);
    if (!fragment || message->size != fragment->length)
        return "a FILLED for what it was not granted";
    fill(fragment, fragment->length);
    return NULL;
}

/* ---- Chunks ---- */

static void store(rt_link *link, const rt_event *event, const rt_layout *target, uint64_t offset,
                  uint64_t burst)
{
    uint32_t length = event->frame.length;
    if (event->data && rt_layout_is_flat(target))
        rt_copy(target->flat + offset, event->data, length, burst);
    else if (event->data)
        rt_layout_write(target, offset, event->data, length);
    link->stats.bytes_staged += event->data ? length : 0;
    if (event->following)
        link->lane->sink = (rt_sink){*target, offset + length};
}

static const char *on_granted_chunk(rt_mover *mover, rt_link *link, const rt_event *event)
{
    rt_rdesc *rdesc = moving_by(mover, link, event->frame.tag, RT_PATH_PACED);
    rt_fragment *fragment = awaited(rdesc, RT_PATH_STREAM);
    if (!fragment || event->frame.length + event->following > fragment->length - fragment->moved)
        return unannounced;
    rt_layout bounce = rt_layout_flat(fragment->memory.data, fragment->length);
    store(link, event, &bounce, fragment->moved, 0);
    fill(fragment, event->frame.length);
    return NULL;
}

const char *rt_link_on_chunk(rt_mover *mover, rt_link *link, const rt_event *event)
{
    rt_rdesc *rdesc = moving_by(mover, link, event->frame.tag, RT_PATH_STREAM);
    if (!rdesc)
        return on_granted_chunk(mover, link, event);
    if (event->frame.length + event->following > rdesc->size - rdesc->landed)
        return unannounced;
    /* What is streamed without pacing cannot wait for a GPU, so it lands in the pool. */
    if (!rdesc->buffer && rdesc->receive && rdesc->receive->layout.on_gpu &&
        !(rdesc->buffer = mover->protocol_ops.allocate(&mover->protocol, rdesc->size)))
        return "a tensor for which this process has no memory";
    rt_layout target;
    if (rt_rdesc_target(rdesc, &target)) {
        rdesc->started = true;
        store(link, event, &target, rdesc->landed,
              rt_member_at(&mover->protocol, link->peer)->arriving);
    }
    rdesc->landed += event->frame.length;
    if (rdesc->landed == rdesc->size)
        rt_target_landed(mover, link, rdesc);
    return NULL;
}

/* ---- Puts. A descriptor's `puts` counts those that have come with all before them. ---- */

typedef struct early_put {
    rt_entry by_number;
    rt_list of_link;
    bool ends_grant;
} early_put;

static uint64_t key_of(uint64_t rdesc, uint64_t number)
{
    return rdesc * RT_PUT_NUMBERS + number % RT_PUT_NUMBERS;
}

static void forget(rt_link *link, early_put *early)
{
    rt_table_remove(&link->early, &early->by_number);
    rt_list_remove(&early->of_link);
    free(early);
}

void rt_arrival_clear(rt_link *link)
{
    RT_EACH (node, &link->early_puts)
        forget(link, RT_OWNER(node, early_put, of_link));
}

/* Before its TENSOR_WRITE, a descriptor has no `number` by which to say so. */
static void tell_count(rt_mover *mover, const rt_link *link, const rt_rdesc *rdesc)
{
    rt_message counted = {.type = RT_COUNTED, .number = rdesc->number, .size = rdesc->puts};
    if (rdesc->state == RT_RDESC_MOVING)
        rt_protocol_tell(&mover->protocol, link->peer, &counted);
}

/* The last put of a payload ends its descriptor. */
static const char *count_put(rt_mover *mover, rt_link *link, rt_rdesc *rdesc, bool ends_grant)
{
    rt_fragment *fragment = awaited(rdesc, RT_PATH_WRITE);
    if (rdesc->rbuf.path != RT_PATH_WRITE && !(rdesc->rbuf.path == RT_PATH_PACED && fragment))
        return unannounced_put;
    if (rdesc->state == RT_RDESC_MOVING && rdesc->puts >= rdesc->size)
        return "more RDMA writes than its tensor has bytes";
    if (++rdesc->puts % RT_PUTS_PER_COUNT == 0)
        tell_count(mover, link, rdesc);
    if (ends_grant && fragment)
        fill(fragment, fragment->length);
    else if (ends_grant)
        rt_target_landed(mover, link, rdesc);
    return NULL;
}

/* Puts may overtake their TENSOR_WRITE, for which only the last one waits. */
static bool can_count(const rt_rdesc *rdesc, bool ends_grant)
{
    return rdesc->state == RT_RDESC_MOVING || !ends_grant;
}

static const char *count_early_puts(rt_mover *mover, rt_link *link, uint64_t id)
{
    const char *protocol_error = NULL;
    while (link->early.count && !protocol_error) {
        rt_rdesc *rdesc = rt_protocol_rdesc(&mover->protocol, link->peer, (uint32_t)id);
        rt_entry *entry = rdesc ? rt_table_find(&link->early, key_of(id, rdesc->puts)) : NULL;
        bool ends_grant = entry && RT_OWNER(entry, early_put, by_number)->ends_grant;
        if (!entry || !can_count(rdesc, ends_grant))
            break;
        forget(link, RT_OWNER(entry, early_put, by_number));
        protocol_error = count_put(mover, link, rdesc, ends_grant);
    }
    return protocol_error;
}

static const char *on_tensor_write(rt_mover *mover, rt_link *link, const rt_message *message)
{
    const rt_rdesc *streamed = moving_by(mover, link, message->rbuf.buffer, RT_PATH_STREAM);
    if (streamed && streamed->puts)
        return unannounced_put;
    const rt_rdesc *written = moving_by(mover, link, message->rbuf.buffer, RT_PATH_WRITE);
    if (written && written->puts >= RT_PUTS_PER_COUNT)
        tell_count(mover, link, written);
    return count_early_puts(mover, link, message->rbuf.buffer);
}

static const char *keep_early(rt_link *link, uint64_t key, bool ends_grant)
{
    if (rt_table_find(&link->early, key))
        return unannounced_put;
    early_put *early = link->early.count < MOST_EARLY ? malloc(sizeof *early) : NULL;
    if (!early)
        return "more RDMA writes out of order than there is memory for";
    early->ends_grant = ends_grant;
    rt_table_insert(&link->early, &early->by_number, key);
    rt_list_append(&link->early_puts, &early->of_link);
    return NULL;
}

const char *rt_link_on_put(rt_mover *mover, rt_link *link, uint32_t immediate)
{
    rt_rdesc *rdesc =
        rt_protocol_rdesc(&mover->protocol, link->peer, immediate >> RT_PUT_TAG_SHIFT);
    bool moving = rdesc && rdesc->state == RT_RDESC_MOVING;
    bool exposed = rdesc && (rdesc->state == RT_RDESC_OFFERED || rdesc->state == RT_RDESC_AWAITED ||
                             rdesc->state == RT_RDESC_RECALLED);
    bool paced = moving && rdesc->rbuf.path == RT_PATH_PACED;
    if (!((moving || exposed) && rdesc->rbuf.path == RT_PATH_WRITE) && !paced)
        return unannounced_put;
    uint64_t id = rdesc->rbuf.buffer;
    uint64_t ahead = (immediate - rdesc->puts) % RT_PUT_NUMBERS;
    bool ends_grant = immediate & RT_PUT_ENDS_GRANT;
    if (ahead >= RT_PUT_SPAN || (paced && !awaited(rdesc, RT_PATH_WRITE)))
        return unannounced_put;
    if (ahead || !can_count(rdesc, ends_grant))
        return keep_early(link, key_of(id, immediate), ends_grant);
    return count_put(mover, link, rdesc, ends_grant) ?: count_early_puts(mover, link, id);
}

const char *rt_link_on_message(rt_mover *mover, rt_link *link, const rt_message *message)
{
    if (rt_message_is_eager(message)) {
        link->stats.bytes_received += message->size;
        link->stats.bytes_staged += message->size;
    }
    const char *protocol_error = rt_protocol_handle(&mover->protocol, link->peer, message);
    if (protocol_error)
        return protocol_error;
    switch (message->type) {
    case RT_TENSOR_WRITE:
        return rt_message_is_eager(message) ? NULL : on_tensor_write(mover, link, message);
    case RT_READY:
        return on_ready(mover, link, message);
    case RT_GRANT:
        return rt_send_on_grant(mover, link, message);
    case RT_FILLED:
        return on_filled(mover, link, message);
    case RT_COUNTED:
        return rt_push_on_counted(mover, link, message);
    default:
        return NULL;
    }
}
