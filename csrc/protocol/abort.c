/* Aborted steps (rule 11). */
#include "protocol/internal.h"

const rt_aborted *rt_aborted_find(rt_protocol *protocol, const rt_key *key)
{
    if (!key->has_step || protocol->aborts.count == 0)
        return NULL;
    rt_entry *entry = rt_table_find(&protocol->aborts, rt_step_hash(key));
    for (; entry; entry = rt_table_next(entry)) {
        rt_aborted *aborted = RT_OWNER(entry, rt_aborted, by_step);
        if (rt_same_step(&aborted->key, key))
            return aborted;
    }
    return NULL;
}

const char *rt_protocol_abort_reason(rt_protocol *protocol, const rt_key *key)
{
    const rt_aborted *aborted = rt_aborted_find(protocol, key);
    return aborted ? aborted->reason : NULL;
}

static void forget_oldest(rt_protocol *protocol)
{
    rt_aborted *oldest = RT_OWNER(protocol->aborts_by_age.next, rt_aborted, by_age);
    rt_table_remove(&protocol->aborts, &oldest->by_step);
    rt_list_remove(&oldest->by_age);
    free(oldest);
}

void rt_aborts_free(rt_protocol *protocol)
{
    while (protocol->aborts.count)
        forget_oldest(protocol);
}

/* Also readies the indexes for `apply`. NULL without memory. */
static const rt_aborted *remember(rt_protocol *protocol, const rt_key *step, rt_bytes reason)
{
    if (!rt_steps_update(&protocol->topics_by_step) || !rt_steps_update(&protocol->sends_by_step))
        return NULL;
    rt_aborted *aborted = malloc(sizeof *aborted + step->scope.length + reason.length + 1);
    if (!aborted)
        return NULL;
    if (protocol->aborts.count == RT_REMEMBERED_ABORTS)
        forget_oldest(protocol);
    char *cursor = aborted->text;
    aborted->key =
        (rt_key){.scope = rt_bytes_put(&cursor, step->scope), .has_step = true, .step = step->step};
    aborted->reason = rt_bytes_put(&cursor, reason).data;
    *cursor = '\0';
    rt_table_insert(&protocol->aborts, &aborted->by_step, rt_step_hash(step));
    rt_list_append(&protocol->aborts_by_age, &aborted->by_age);
    protocol->last_abort++;
    return aborted;
}

void rt_aborted_tell(rt_protocol *protocol, int peer, const rt_aborted *aborted)
{
    rt_message message = {
        .type = RT_ABORT,
        .key = aborted->key,
        .description = {aborted->reason, strlen(aborted->reason)},
    };
    rt_emit(protocol, peer, &message, NULL);
}

static void tell_once(rt_protocol *protocol, int peer, const rt_aborted *aborted)
{
    rt_member *member = rt_member_at(protocol, peer);
    if (member->last_abort_told != protocol->last_abort)
        rt_aborted_tell(protocol, peer, aborted);
    member->last_abort_told = protocol->last_abort;
}

/* Peers involved hear it from us too, before any WITHDRAW: the origin's word may be slower. */
static void apply(rt_protocol *protocol, const rt_aborted *aborted)
{
    rt_step_entry *entry;
    while ((entry = rt_steps_take(&protocol->sends_by_step, &aborted->key))) {
        rt_op *send = RT_OWNER(entry, rt_op, by_step);
        tell_once(protocol, send->peer, aborted);
        rt_op_set_cancel_reason(send, RT_ABORTED, aborted->reason);
        rt_send_cancel(protocol, send);
    }
    while ((entry = rt_steps_take(&protocol->topics_by_step, &aborted->key))) {
        rt_topic *topic = RT_OWNER(entry, rt_topic, by_step);
        RT_EACH (of_topic, &topic->channels)
            tell_once(protocol, RT_OWNER(of_topic, rt_channel, of_topic)->peer, aborted);
        rt_topic_clear(protocol, topic, RT_ABORTED, aborted->reason);
    }
}

bool rt_protocol_abort(rt_protocol *protocol, rt_bytes scope, uint64_t step, rt_bytes reason)
{
    rt_key key = {.scope = scope, .has_step = true, .step = step};
    if (rt_aborted_find(protocol, &key))
        return true;
    const rt_aborted *aborted = remember(protocol, &key, reason);
    if (!aborted)
        return false;
    /* A guest may be in a cluster of its own, whose collectives use the same scopes and steps. */
    int told = rt_key_is_internal(&key) ? protocol->size : protocol->count;
    for (int peer = 0; peer < told; peer++)
        tell_once(protocol, peer, aborted);
    apply(protocol, aborted);
    return true;
}

const char *rt_on_abort(rt_protocol *protocol, int peer, const rt_message *message)
{
    if (rt_aborted_find(protocol, &message->key))
        return NULL;
    const rt_aborted *aborted = remember(protocol, &message->key, message->description);
    if (!aborted)
        return rt_out_of_memory;
    rt_member_at(protocol, peer)->last_abort_told = protocol->last_abort;
    apply(protocol, aborted);
    return NULL;
}
