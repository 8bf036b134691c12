/*
 * A sender remembers the keys of its headers until the receiver has seen them. If the link is cut
 * and the same two processes link again, each header that never arrived is sent again as a
 * tombstone, so that no later tensor is taken for it (rule 13).
 */
#include "protocol/internal.h"

typedef struct record {
    uint64_t step;
    uint32_t text_length;
    uint8_t scope_length;
    bool has_step;
} record;

static bool make_room(rt_journal *journal, size_t length)
{
    if (journal->end + length <= journal->capacity)
        return true;
    size_t used = journal->end - journal->start;
    size_t capacity = 2 * (used + length);
    if (capacity > journal->capacity) {
        char *bytes = realloc(journal->bytes, capacity);
        if (!bytes)
            return false;
        journal->bytes = bytes;
        journal->capacity = capacity;
    }
    memmove(journal->bytes, journal->bytes + journal->start, used);
    journal->start = 0;
    journal->end = used;
    return true;
}

static size_t record_length(const rt_key *key)
{
    return sizeof(record) + rt_key_length(key);
}

/* By the time of its header, a send's caller may have gone on, and could not be told to retry. */
bool rt_journal_reserve(rt_member *member, const rt_key *key)
{
    rt_journal *journal = &member->journal;
    if (!make_room(journal, journal->reserved + record_length(key)))
        return false;
    journal->reserved += record_length(key);
    return true;
}

void rt_journal_give_up(rt_member *member, const rt_key *key)
{
    member->journal.reserved -= record_length(key);
}

uint64_t rt_journal_add(rt_member *member, const rt_key *key)
{
    rt_journal *journal = &member->journal;
    journal->reserved -= record_length(key);
    record head = {key->step, (uint32_t)key->text.length, (uint8_t)key->scope.length,
                   key->has_step};
    char *cursor = journal->bytes + journal->end;
    rt_bytes_put(&cursor, (rt_bytes){(const char *)&head, sizeof head});
    rt_key_put(&cursor, key);
    journal->end = (size_t)(cursor - journal->bytes);
    return ++member->headers_sent;
}

static rt_key read_key(const rt_journal *journal, size_t *position)
{
    record head;
    memcpy(&head, journal->bytes + *position, sizeof head);
    const char *scope = journal->bytes + *position + sizeof head;
    *position += sizeof head + head.scope_length + head.text_length;
    return (rt_key){
        .scope = {scope, head.scope_length},
        .text = {scope + head.scope_length, head.text_length},
        .has_step = head.has_step,
        .step = head.step,
    };
}

bool rt_journal_confirm(rt_member *member, uint64_t seen)
{
    rt_journal *journal = &member->journal;
    if (seen < journal->confirmed || seen > member->headers_sent)
        return false;
    for (; journal->confirmed < seen; journal->confirmed++)
        read_key(journal, &journal->start);
    return true;
}

bool rt_journal_replay(rt_protocol *protocol, int peer)
{
    rt_member *member = rt_member_at(protocol, peer);
    rt_journal *journal = &member->journal;
    for (; member->headers_sent > journal->confirmed; member->headers_sent--) {
        rt_key key = read_key(journal, &(size_t){journal->start});
        if (!rt_backlog_add_tombstone(protocol, peer, &key))
            return false;
        journal->start += record_length(&key);
    }
    return true;
}

void rt_journal_restart(rt_member *member)
{
    member->journal.start = member->journal.end = 0;
    member->journal.confirmed = member->headers_sent = 0;
}
