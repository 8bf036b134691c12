#include "paths.h"

static unsigned long counts[PATH_COUNT];

void count(path reached)
{
    counts[reached]++;
}

static void count_if(bool happened, path reached)
{
    counts[reached] += happened;
}

static void count_offer(int from, int to, const rt_message *offer)
{
    uint64_t slot = rt_key_hash(&offer->key, rt_text_hash(&offer->key)) % RT_HEADER_SLOTS;
    count_if(world.members[to].aborted[key_index(&offer->key)], OFFER_FOR_AN_ABORTED_STEP);
    if (rt_member_at(protocol_of(to), from)->last_header[slot] <= offer->number)
        return;
    bool key_was_sent = false;
    EACH_TRANSFER (each)
        key_was_sent |= each->sending && each->rank == to && each->key == key_index(&offer->key);
    count(key_was_sent ? OFFER_CROSSED_A_HEADER : OFFER_VOIDED_BY_COLLISION);
}

static void count_header(int from, int to, const rt_message *header)
{
    bool announced = header->type == RT_BUFFER_REQUEST && !header->lost;
    count_if(header->lost, TOMBSTONE_TAKEN);
    if (header->ask)
        count(announced      ? ASK_ANSWERED_BY_ANNOUNCEMENT
              : header->lost ? ASK_ANSWERED_BY_TOMBSTONE
                             : ASK_ANSWERED_BY_WRITE);
    if (end_of(to, from)->heard_goodbye)
        count(header->ask ? ASK_ANSWERED_AFTER_GOODBYE : BACKLOG_SENT_AFTER_GOODBYE);
    count_if(header->is_short, SHORT_HEADER);
    size_t defined = rt_member_at(protocol_of(to), from)->its_definitions.count;
    count_if(!header->is_short && header->definition && header->definition <= defined, REDEFINED);
    count_if(from == to, SENT_TO_SELF);
    count_if(announced && header->size <= EAGER_LIMIT, EAGER_ANNOUNCED_FOR_CREDITS);
    count_if(announced && header->size == 0, EMPTY_ANNOUNCED);
    count_if(world.members[to].aborted[key_index(&header->key)], HEADER_FOR_AN_ABORTED_STEP);
    count_if(world.members[to].closing, HEADER_AFTER_CLOSE);

    const rt_channel *channel = rt_channel_find(protocol_of(to), &header->key, from);
    const rt_rdesc *offer = channel ? channel->offer : NULL;
    if (!offer)
        return;
    count_if(header->lost, TOMBSTONE_VOIDED_AN_OFFER);
    count_if(offer->state == RT_RDESC_PREPARING, HEADER_VOIDED_AN_UNSENT_OFFER);
    if (offer->receive && offer->state == RT_RDESC_RECALLED)
        count(header->offered ? WRITE_INTO_RECALLED_OUT : HEADER_ENDED_A_RECALL);
    else if (header->offered && offer->receive)
        count(offer->buffer ? WRITE_INTO_POOL_OFFER : WRITE_INTO_OUT_OFFER);
    else if (header->offered)
        count(offer->buffer ? WRITE_INTO_ORPHANED_BUFFER : WRITE_INTO_BUFFERLESS_OFFER);
}

static void count_withdrawal(rt_member *sender, uint64_t number)
{
    rt_entry *entry = rt_table_find(&sender->rdescs_by_number, number);
    if (!entry)
        return;
    const rt_rdesc *rdesc = RT_OWNER(entry, rt_rdesc, by_number);
    count(rdesc->receive ? WITHDRAW_OF_MATCHED : WITHDRAW_OF_UNEXPECTED);
    count_if(rdesc->state == RT_RDESC_MOVING, WITHDRAW_OF_PUBLISHED);
}

void count_message(int from, int to, const rt_message *message)
{
    if (world.forged)
        return;
    rt_member *other = rt_member_at(protocol_of(to), from);
    if (rt_message_is_header(message)) {
        count_header(from, to, message);
    } else if (message->type == RT_TENSOR_REQUEST && !message->ask) {
        count_offer(from, to, message);
    } else if (message->type == RT_WITHDRAW) {
        count_withdrawal(other, message->number);
    } else if (message->type == RT_BUFFER_RESPONSE) {
        count_if(!rt_table_find(&other->sends_by_number, message->number),
                 WITHDRAW_CROSSED_RESPONSE);
    } else if (message->type == RT_CANCEL_ACK) {
        const rt_rdesc *offer = rt_rdesc_by_id(protocol_of(to), from, message->rbuf.buffer);
        count_if(!offer, ANSWER_FOR_A_DEAD_OFFER);
        count_if(offer && offer->state == RT_RDESC_RECALLED && offer->receive,
                 ANSWER_ENDED_A_RECALL);
    } else if (message->type == RT_ACK) {
        count_if(message->released != other->credits_returned, CREDITS_RETURNED_ALONE);
        if (message->key.text.length)
            count(message->ask ? ASK_ANSWERED_BY_NOTHING : BACKLOG_NOTICED);
    }
}

void count_rdesc(const rt_rdesc *rdesc)
{
    count(LANDED_BY_STREAM + (rdesc->rbuf.path - RT_PATH_STREAM));
    if (!rdesc->receive)
        count(rt_rdesc_is_queued(rdesc) ? LANDED_UNEXPECTED : LANDED_ABANDONED);
}

void count_retraction(claim_state claim, bool force)
{
    count_if(claim == CLAIM_PUBLISHED, RETRACTED_UNREAD);
    count_if(claim == CLAIM_DELIVERED && !force, RETRACTED_AFTER_READ);
    count_if(claim == CLAIM_READING, force ? RETRACTED_MID_READ : RETRACT_REFUSED);
}

void count_cancel(const rt_op *before, rt_status answer)
{
    count_if(before->state == RT_OP_QUEUED, CANCEL_OF_QUEUED_SEND);
    count_if(before->state == RT_OP_MOVING, CANCEL_OF_MOVING_SEND);
    if (before->state != RT_OP_MATCHED)
        return;
    count_if(answer == RT_CANCELLED, MATCH_HANDED_BACK);
    count_if(answer == RT_OK, MATCH_KEPT);
    count_if(answer == RT_PENDING, MATCH_ASKED_ABOUT);
}

static void count_delivery(const transfer *receive)
{
    bool out = receive->kind < KIND_COUNT;
    count_if(receive->peer == RT_ANY_PEER, RECEIVED_FROM_ANY);
    count_if(out && receive->found == DEAD, RECEIVED_DEAD_INTO_OUT);
    count_if(receive->found == LARGE_MAPPING && receive->loan->tensor.scattered,
             RECEIVED_SCATTERED_MAPPING);
    count_if(out && receive->loan->op.buffer, RECEIVED_INTO_OUT_BY_BUFFER);
    count_if(receive->cancelled, RECEIVED_DESPITE_CANCEL);
    count_if(end_of(receive->rank, receive->source)->lost, RECEIVED_FROM_THE_DEPARTED);
}

void count_ending(const transfer *ended)
{
    rt_status status = ended->status;
    count_if(status == RT_UNREACHABLE, UNREACHABLE);
    if (ended->sending)
        return;
    if (status == RT_OK)
        count_delivery(ended);
    count_if(status == RT_MISMATCH, ended->kind < KIND_COUNT ? MISMATCHED_OUT : MISMATCHED_DTYPE);
    count_if(status == RT_NO_MEMORY, REFUSED_FOR_MEMORY);
    /* A receive from any source shows that it has matched, by naming one. */
    bool matched = ended->peer != ended->source;
    bool just_posted = ended->id == world.transfer_count - 1;
    count_if(matched && status == RT_ABORTED, ABORTED_AFTER_MATCH);
    count_if(matched && status == RT_CLOSED, CLOSED_AFTER_MATCH);
    count_if(matched && status == RT_PEER_LOST, just_posted ? LOST_BEFORE_MATCH : LOST_AFTER_MATCH);
    count_if(ended->source_present && status == RT_PEER_LOST, LOST_THOUGH_LINKED_AGAIN);
    count_if(ended->source == RT_ANY_PEER && status == RT_PEER_LOST, ANY_SOURCE_LOST);
}

#define PATH_NAME(name) #name,

bool report_paths(void)
{
    static const char *const names[] = {PATHS(PATH_NAME)};
    bool complete = true;
    for (path each = 0; each < PATH_COUNT; each++) {
        printf("%9lu %s%s\n", counts[each], names[each], counts[each] ? "" : " was never reached");
        complete &= counts[each] != 0;
    }
    return complete;
}
