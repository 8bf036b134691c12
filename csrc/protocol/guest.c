/* Guests: peers outside the cluster, which have one link each and then give up their index. */
#include "protocol/internal.h"

/*
 * A tombstone keeps a later tensor from being taken for a lost one, and no more will come from
 * this guest. True if there were any.
 */
static bool drop_last_tombstones(rt_protocol *protocol, rt_channel *channel)
{
    if (channel->topic->unsorted)
        rt_topic_sort(protocol, channel->topic);
    bool dropped = false;
    while (!rt_list_empty(&channel->unexpected)) {
        rt_rdesc *last = RT_OWNER(channel->unexpected.previous, rt_rdesc, channel_queue);
        if (last->state != RT_RDESC_LOST)
            break;
        rt_rdesc_free(protocol, last);
        dropped = true;
    }
    return dropped;
}

void rt_guest_sweep(rt_protocol *protocol, int peer)
{
    RT_EACH (of_member, &rt_member_at(protocol, peer)->channels) {
        rt_channel *channel = RT_OWNER(of_member, rt_channel, of_member);
        if (rt_key_is_internal(&channel->topic->key)) {
            RT_EACH (node, &channel->unexpected)
                rt_rdesc_free(protocol, RT_OWNER(node, rt_rdesc, channel_queue));
        }
        drop_last_tombstones(protocol, channel);
        rt_channel_prune(protocol, channel);
    }
}

bool rt_protocol_vacate(rt_protocol *protocol, int peer)
{
    /* An ended receive may have queued its tensor again since the loss. */
    rt_guest_sweep(protocol, peer);
    return rt_member_at(protocol, peer)->rdescs_by_id.count == 0;
}

void rt_protocol_dismiss(rt_protocol *protocol, int peer)
{
    rt_member *member = rt_member_at(protocol, peer);
    if (!rt_member_is_linked(member) || member->dismissed || protocol->closing)
        return;
    member->dismissed = true;
    /* Our GOODBYE voids its offers, and ends those of its sends that we have not answered. */
    RT_EACH (of_member, &member->channels) {
        rt_channel *channel = RT_OWNER(of_member, rt_channel, of_member);
        rt_held_offer_drop(protocol, channel);
        RT_EACH (node, &channel->rdescs) {
            rt_rdesc *rdesc = RT_OWNER(node, rt_rdesc, of_channel);
            if (rdesc->state == RT_RDESC_ANNOUNCED || rdesc->state == RT_RDESC_ACCEPTING)
                rt_rdesc_lose(protocol, rdesc);
        }
        member->declining |= drop_last_tombstones(protocol, channel);
        rt_channel_prune(protocol, channel);
    }
    rt_emit(protocol, peer, &(rt_message){.type = RT_GOODBYE}, NULL);
}

bool rt_guest_declines(rt_member *member, const rt_message *header)
{
    return member->declining |= member->dismissed && header->type == RT_BUFFER_REQUEST;
}
