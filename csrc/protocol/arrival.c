/* What the receiver does with a sender's headers, writes and withdrawals. */
#include "protocol/internal.h"

static bool path_allowed(rt_path offered, rt_path taken)
{
    return taken == offered || taken == RT_PATH_STREAM ||
           (taken == RT_PATH_MAP && offered == RT_PATH_READ);
}

static void start_moving(rt_protocol *protocol, rt_landing *landing, const rt_message *write)
{
    rt_landing_enter(protocol, landing, RT_LANDING_MOVING);
    landing->place = write->place;
    if (landing->receive)
        rt_receive_stop_asking(protocol, landing->receive);
    if (rt_path_is_pulled(write->place.path))
        protocol->host->pull(protocol, landing->channel->peer, landing);
}

/* The key and step of a write after BUFFER_RESPONSE are those of its announcement. */
const char *rt_on_payload(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_landing *landing = rt_landing_by_id(protocol, peer, message->place.buffer);
    if (!landing || landing->state != RT_LANDING_AWAITED || landing->number != message->number)
        return "a TENSOR_WRITE to a buffer that it was not given";
    if (message->size != landing->size || !path_allowed(landing->place.path, message->place.path))
        return "a TENSOR_WRITE of the wrong size or by a path that was not offered";
    if (landing->size == 0 && message->place.path != RT_PATH_STREAM)
        return "an empty tensor that is not streamed";
    start_moving(protocol, landing, message);
    if (landing->size == 0)
        rt_protocol_landed(protocol, landing);
    return NULL;
}

static const char *check_write_into_offer(const rt_landing *offer, const rt_message *header)
{
    if (!offer || offer->state == RT_LANDING_PREPARING ||
        offer->place.buffer != header->place.buffer)
        return "a TENSOR_WRITE to a buffer that was not offered";
    if (header->size == 0 || header->size > offer->size ||
        !path_allowed(offer->place.path, header->place.path))
        return "a TENSOR_WRITE of the wrong size or by a path that was not offered";
    if (offer->receive && !offer->buffer &&
        !rt_description_equal(offer->receive->description, header->description))
        return "a TENSOR_WRITE of another dtype or shape than was offered";
    return NULL;
}

static const char *write_into_offer(rt_protocol *protocol, rt_channel *channel,
                                    const rt_message *header, bool wanted)
{
    rt_landing *offer = channel->offer;
    const char *offence = check_write_into_offer(offer, header);
    if (offence)
        return offence;
    rt_op *receive = offer->receive;
    if (wanted && !receive && !offer->buffer &&
        !(offer->buffer = protocol->host->allocate(protocol, header->size)))
        return rt_out_of_memory;
    if (!rt_landing_describe(protocol, offer, header))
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
            rt_landing_enqueue(protocol, offer);
    }
    start_moving(protocol, offer, header);
    return NULL;
}

static const char *announce(rt_protocol *protocol, rt_channel *channel, const rt_message *header,
                            rt_landing **made)
{
    rt_landing *landing =
        rt_landing_new(protocol, channel, header->lost ? RT_LANDING_LOST : RT_LANDING_ANNOUNCED);
    if (!landing)
        return rt_out_of_memory;
    if (!rt_landing_describe(protocol, landing, header)) {
        rt_landing_free(protocol, landing);
        return rt_out_of_memory;
    }
    rt_landing_enqueue(protocol, landing);
    *made = landing;
    return NULL;
}

static const char *accept_eager(rt_protocol *protocol, rt_channel *channel,
                                const rt_message *header, bool wanted)
{
    rt_member *member = &protocol->members[channel->peer];
    uint32_t room = rt_room_cost(&header->key, header->description, header->size);
    member->room_taken += room;
    if (member->room_taken - member->room_released > protocol->room)
        return "more eager tensors than there is room for";
    bool is_next = wanted && rt_list_empty(&channel->unclaimed);
    rt_op *receive = is_next ? rt_oldest_receive(channel) : NULL;
    if (!wanted || (receive && rt_receive_take_eager(protocol, receive, channel->peer, header))) {
        rt_room_release(protocol, channel->peer, room);
        return NULL;
    }

    rt_landing *landing;
    if (announce(protocol, channel, header, &landing))
        return rt_out_of_memory;
    if (!(landing->buffer = protocol->host->allocate(protocol, header->size))) {
        /* As if the link had been cut just before. Left queued, it would never be matched. */
        rt_landing_free(protocol, landing);
        return rt_out_of_memory;
    }
    if (header->size)
        memcpy(landing->buffer->data, header->payload, header->size);
    landing->state = RT_LANDING_ARRIVED;
    landing->room = room;
    return NULL;
}

static const char *take_header(rt_protocol *protocol, rt_channel *channel, const rt_message *header,
                               bool wanted)
{
    if (header->offered)
        return write_into_offer(protocol, channel, header, wanted);
    /* Rule 3. */
    rt_offer_void(protocol, channel);
    if (rt_message_is_eager(header))
        return accept_eager(protocol, channel, header, wanted);
    rt_landing *landing;
    return wanted ? announce(protocol, channel, header, &landing) : NULL;
}

const char *rt_on_header(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_member *member = &protocol->members[peer];
    if (member->state != RT_MEMBER_LINKED || message->number != member->headers_seen + 1)
        return "a header out of order or after GOODBYE";
    rt_channel *channel = rt_channel_open(protocol, &message->key, peer);
    if (!channel)
        return rt_out_of_memory;

    /* Rule 11. */
    const rt_aborted *aborted = rt_aborted_find(protocol, &message->key);
    if (aborted)
        rt_aborted_tell(protocol, peer, aborted);
    bool served_any_source = !rt_list_empty(&channel->topic->any_source);
    bool announced = message->type == RT_BUFFER_REQUEST && !message->lost;
    bool declined = protocol->closing && !rt_outlives_close(member, member->lead, announced);
    const char *offence = take_header(protocol, channel, message, !aborted && !declined);
    if (offence)
        return offence;
    if (declined && !aborted && message->type == RT_TENSOR_WRITE)
        rt_report_discarded(protocol, peer, &message->key);
    /* Only now: a header that was refused must come again as a tombstone (rule 13). */
    if (++member->headers_seen - member->headers_reported >= RT_HEADERS_PER_ACK)
        rt_protocol_heartbeat(protocol, peer);
    rt_hint_record(protocol, channel, message->size);
    rt_channel_match(protocol, channel);
    if (served_any_source) {
        rt_topic_settle(protocol, channel->topic);
    } else {
        rt_offer_make(protocol, channel);
        rt_channel_prune(protocol, channel);
    }
    return NULL;
}

/* Rule 10. */
const char *rt_on_withdraw(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_entry *entry = rt_table_find(&protocol->members[peer].landings_by_number, message->number);
    if (!entry)
        return NULL;
    rt_landing *landing = RT_OWNER(entry, rt_landing, by_number);
    if (landing->state == RT_LANDING_ARRIVED ||
        (landing->state == RT_LANDING_MOVING && !rt_path_is_pulled(landing->place.path) &&
         landing->place.path != RT_PATH_STREAM))
        return "a WITHDRAW for a tensor that it had begun to write";
    rt_channel *channel = landing->channel;
    if (landing->receive)
        rt_receive_end(protocol, landing->receive, RT_WITHDRAWN, NULL);
    rt_landing_free(protocol, landing);
    rt_channel_prune(protocol, channel);
    return NULL;
}
