/* What the receiver does with a sender's headers, writes and withdrawals. */
#include "protocol/internal.h"

static bool path_allowed(rt_path offered, rt_path taken)
{
    return taken == offered || taken == RT_PATH_STREAM ||
           (taken == RT_PATH_MAP && offered == RT_PATH_READ);
}

static void start_moving(rt_protocol *protocol, rt_rdesc *rdesc, const rt_message *write)
{
    rt_rdesc_enter(protocol, rdesc, RT_RDESC_MOVING);
    rdesc->rbuf = write->rbuf;
    if (rdesc->receive)
        rt_receive_clear_cancel_pending(protocol, rdesc->receive);
    if (rt_path_is_pulled(write->rbuf.path))
        protocol->ops->pull(protocol, rdesc->channel->peer, rdesc);
}

/* The key and step of a write after BUFFER_RESPONSE are those of its announcement. */
const char *rt_on_payload(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_rdesc *rdesc = rt_rdesc_by_id(protocol, peer, message->rbuf.buffer);
    if (!rdesc || rdesc->state != RT_RDESC_AWAITED || rdesc->number != message->number)
        return "a TENSOR_WRITE to a buffer that it was not given";
    if (message->size != rdesc->size || !path_allowed(rdesc->rbuf.path, message->rbuf.path))
        return "a TENSOR_WRITE of the wrong size or by a path that was not offered";
    if (rdesc->size == 0 && message->rbuf.path != RT_PATH_STREAM)
        return "an empty tensor that is not streamed";
    start_moving(protocol, rdesc, message);
    if (rdesc->size == 0)
        rt_protocol_landed(protocol, rdesc);
    return NULL;
}

static const char *check_write_into_offer(const rt_rdesc *offer, const rt_message *header)
{
    if (!offer || offer->state == RT_RDESC_PREPARING || offer->rbuf.buffer != header->rbuf.buffer)
        return "a TENSOR_WRITE to a buffer that was not offered";
    if (header->size == 0 || header->size > offer->size ||
        !path_allowed(offer->rbuf.path, header->rbuf.path))
        return "a TENSOR_WRITE of the wrong size or by a path that was not offered";
    if (offer->receive && !offer->buffer &&
        !rt_description_equal(offer->receive->description, header->description))
        return "a TENSOR_WRITE of another dtype or shape than was offered";
    return NULL;
}

static const char *write_into_offer(rt_protocol *protocol, rt_channel *channel,
                                    const rt_message *header, bool wanted)
{
    rt_rdesc *offer = channel->offer;
    const char *protocol_error = check_write_into_offer(offer, header);
    if (protocol_error)
        return protocol_error;
    rt_op *receive = offer->receive;
    if (wanted && !receive && !offer->buffer &&
        !(offer->buffer = protocol->ops->allocate(protocol, header->size)))
        return rt_out_of_memory;
    if (!rt_rdesc_describe(protocol, offer, header))
        return rt_out_of_memory;

    channel->offer = NULL;
    if (receive && !offer->buffer) {
        /* Rule 6: this completes even a receive that is being cancelled. */
        rt_receive_bind(protocol, receive, offer);
    } else {
        /* Rule 7. If the receive that made the offer still waits, it is next to match. */
        if (receive)
            rt_receive_unbind(protocol, receive);
        if (wanted)
            rt_rdesc_enqueue(protocol, offer);
    }
    start_moving(protocol, offer, header);
    return NULL;
}

/* Queues an announcement, a tombstone or an eager tensor. NULL without memory. */
static rt_rdesc *enqueue(rt_protocol *protocol, rt_channel *channel, const rt_message *header)
{
    bool eager = rt_message_is_eager(header);
    rt_rdesc_state state = eager          ? RT_RDESC_ARRIVED
                           : header->lost ? RT_RDESC_LOST
                                          : RT_RDESC_ANNOUNCED;
    rt_rdesc *rdesc = rt_rdesc_new(protocol, channel, state);
    if (!rdesc)
        return NULL;
    if (!rt_rdesc_describe(protocol, rdesc, header) ||
        (eager && !(rdesc->buffer = protocol->ops->allocate(protocol, header->size)))) {
        rt_rdesc_free(protocol, rdesc);
        return NULL;
    }
    if (eager && header->size)
        memcpy(rdesc->buffer->data, header->payload, header->size);
    rt_rdesc_enqueue(protocol, rdesc);
    return rdesc;
}

static bool take_expected(rt_protocol *protocol, rt_channel *channel, const rt_message *header)
{
    bool is_next = rt_message_is_eager(header) && rt_list_empty(&channel->unexpected);
    rt_op *receive = is_next ? rt_oldest_receive(channel) : NULL;
    return receive && rt_receive_take_eager(protocol, receive, channel->peer, header);
}

static const char *take_header(rt_protocol *protocol, rt_channel *channel, const rt_message *header,
                               bool wanted)
{
    if (header->ask && !channel->asked)
        return "a header that was not asked for";
    if (header->offered)
        return write_into_offer(protocol, channel, header, wanted);
    /* Rule 3. */
    rt_offer_void(protocol, channel);
    uint32_t credits;
    if (!rt_credits_take(protocol, channel->peer, header, &credits))
        return "more headers than there is room for";
    bool kept = wanted && !take_expected(protocol, channel, header);
    rt_rdesc *rdesc = kept ? enqueue(protocol, channel, header) : NULL;
    if (rdesc)
        rdesc->credits = credits;
    else
        rt_credits_release(protocol, channel->peer, credits);
    return kept && !rdesc ? rt_out_of_memory : NULL;
}

const char *rt_on_header(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_member *member = rt_member_at(protocol, peer);
    if (message->number != member->headers_seen + 1)
        return "a header out of order";
    const char *protocol_error = NULL;
    if (message->definition && !message->is_short &&
        (protocol_error = rt_on_definition(protocol, peer, message)))
        return protocol_error;
    rt_channel *channel = rt_channel_open_hashed(protocol, &message->key, message->text_hash, peer);
    if (!channel)
        return rt_out_of_memory;

    /* Rule 11. */
    const rt_aborted *aborted = rt_aborted_find(protocol, &message->key);
    if (aborted)
        rt_aborted_tell(protocol, peer, aborted);
    bool served_any_source = !rt_list_empty(&channel->topic->any_source);
    bool announced = message->type == RT_BUFFER_REQUEST && !message->lost;
    bool declined = (protocol->closing && !rt_outlives_close(member, member->lead, announced)) ||
                    rt_guest_declines(member, message);
    protocol_error = take_header(protocol, channel, message, !aborted && !declined);
    if (protocol_error)
        return protocol_error;
    if (declined && !aborted && message->type == RT_TENSOR_WRITE)
        rt_report_discarded(protocol, peer, &message->key);
    /* Only now: a header that was refused must come again as a tombstone (rule 13). */
    if (++member->headers_seen - member->headers_reported >= RT_HEADERS_PER_ACK ||
        member->told_reopening)
        rt_protocol_heartbeat(protocol, peer);
    rt_hint_record(protocol, channel, message->size);
    if (message->ask)
        rt_channel_end_ask(protocol, channel);
    rt_channel_match(protocol, channel);
    if (message->ask || member->state != RT_MEMBER_LINKED)
        rt_channel_give_up(protocol, channel);
    if (served_any_source) {
        rt_topic_progress(protocol, channel->topic);
    } else {
        rt_offer_make(protocol, channel);
        rt_channel_prune(protocol, channel);
    }
    return NULL;
}

/* Rule 10. */
const char *rt_on_withdraw(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_entry *entry =
        rt_table_find(&rt_member_at(protocol, peer)->rdescs_by_number, message->number);
    if (!entry)
        return NULL;
    rt_rdesc *rdesc = RT_OWNER(entry, rt_rdesc, by_number);
    if (rdesc->state == RT_RDESC_ARRIVED ||
        (rdesc->state == RT_RDESC_MOVING && !rt_path_is_pulled(rdesc->rbuf.path) &&
         rdesc->rbuf.path != RT_PATH_STREAM))
        return "a WITHDRAW for a tensor that it had begun to write";
    rt_channel *channel = rdesc->channel;
    if (rdesc->receive)
        rt_receive_end(protocol, rdesc->receive, RT_WITHDRAWN, NULL);
    rt_rdesc_free(protocol, rdesc);
    rt_channel_prune(protocol, channel);
    return NULL;
}
