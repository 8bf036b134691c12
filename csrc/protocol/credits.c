/* Credits, which bound the memory that a sender's headers take up at the receiver. */
#include "protocol/internal.h"

enum {
    LARGEST_UNPAGED = 8192,
    PAGE = 4096,
};

uint32_t rt_credit_cost(const rt_key *key, rt_bytes description, uint64_t payload)
{
    if (payload > LARGEST_UNPAGED)
        payload = rt_round_up(payload, PAGE);
    return (uint32_t)(RT_HEADER_OVERHEAD + rt_key_length(key) + description.length + payload);
}

/* An answer or a write into an offer is free: the receiver called for it, and limits those. */
static uint32_t cost_of(const rt_message *header)
{
    if (header->ask || header->offered)
        return 0;
    return rt_credit_cost(&header->key, header->description,
                          rt_message_is_eager(header) ? header->size : 0);
}

/* ---- Sending ---- */

bool rt_credits_allow(const rt_protocol *protocol, int peer, uint32_t cost, unsigned quarters)
{
    const rt_member *member = rt_member_at(protocol, peer);
    uint32_t used = member->credits_used - member->credits_returned;
    return (uint64_t)used + cost <= protocol->credits / 4 * quarters &&
           !rt_journal_is_full(&member->journal);
}

/* Whether an eager tensor may go is for rt_protocol_fits_eager to say. */
bool rt_credits_spend(rt_protocol *protocol, int peer, const rt_message *header)
{
    uint32_t cost = cost_of(header);
    if (cost && !rt_message_is_eager(header) && !rt_credits_allow(protocol, peer, cost, 3))
        return false;
    rt_member_at(protocol, peer)->credits_used += cost;
    return true;
}

/* ---- Receiving ---- */

bool rt_credits_take(rt_protocol *protocol, int peer, const rt_message *header, uint32_t *cost)
{
    rt_member *member = rt_member_at(protocol, peer);
    *cost = cost_of(header);
    if (member->credits_taken - member->credits_released + *cost > protocol->credits)
        return false;
    member->credits_taken += *cost;
    return true;
}

void rt_credits_release(rt_protocol *protocol, int peer, uint32_t credits)
{
    rt_member *member = rt_member_at(protocol, peer);
    member->credits_released += credits;
    if (member->credits_released - member->credits_reported > protocol->credits / 8)
        rt_protocol_heartbeat(protocol, peer);
}
