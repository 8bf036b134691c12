/*
 * Definitions: ids that stand for the scope, key and description of a link's repeated eager
 * tensors, so that their headers can be short. Each direction has its own.
 */
#include "protocol/internal.h"

struct rt_definition {
    rt_entry by_hash; /* these three at the sender only */
    uint16_t id;
    bool used; /* since the clock hand last passed */
    uint64_t text_hash;
    uint64_t size;
    rt_key key;
    rt_bytes description;
    char text[];
};

static size_t length_of(const rt_message *header)
{
    return rt_key_length(&header->key) + header->description.length;
}

/* Replaces the definition of an id, or adds that of the next. NULL without memory. */
static rt_definition *define(rt_definitions *all, size_t id, const rt_message *header)
{
    if (id > all->count && (all->count & (all->count - 1)) == 0) {
        rt_definition **by_id = realloc(all->by_id, rt_max(2 * all->count, 1) * sizeof *by_id);
        if (!by_id)
            return NULL;
        all->by_id = by_id;
    }
    rt_definition *made = malloc(sizeof *made + length_of(header));
    if (!made)
        return NULL;
    *made =
        (rt_definition){.id = (uint16_t)id, .text_hash = header->text_hash, .size = header->size};
    char *cursor = made->text;
    made->key = rt_key_put(&cursor, &header->key);
    made->description = rt_bytes_put(&cursor, header->description);
    if (id > all->count) {
        all->count++;
    } else {
        if (all->by_hash.count)
            rt_table_remove(&all->by_hash, &all->by_id[id - 1]->by_hash);
        free(all->by_id[id - 1]);
    }
    return all->by_id[id - 1] = made;
}

void rt_definitions_clear(rt_definitions *all)
{
    while (all->count)
        free(all->by_id[--all->count]);
    free(all->by_id);
    free(all->by_hash.buckets);
    *all = (rt_definitions){0};
}

/* ---- Sending ---- */

/* Whether a tensor like this was sent lately. One that is sent only once is not worth defining. */
static bool is_repeated(rt_protocol *protocol, uint64_t hash)
{
    uint16_t *marks = protocol->undefined[hash % RT_UNDEFINED_SETS];
    uint16_t mark = (uint16_t)(hash >> 48) | 1;
    if (marks[0] == mark || marks[1] == mark)
        return true;
    marks[1] = marks[0];
    marks[0] = mark;
    return false;
}

/* 0 if all are in use: replacing them in turn would cost more than full headers do. */
static size_t spare_id(const rt_protocol *protocol, rt_definitions *all)
{
    if (all->count < protocol->most_definitions)
        return all->count + 1;
    rt_definition *next = all->by_id[all->hand++ % all->count];
    bool used = next->used;
    next->used = false;
    return used ? 0 : next->id;
}

void rt_definition_use(rt_protocol *protocol, int peer, rt_message *header)
{
    rt_definitions *all = &rt_member_at(protocol, peer)->our_definitions;
    uint64_t hash = rt_hash_number(header->text_hash, header->size << 32 | (uint64_t)peer);
    rt_entry *entry = rt_table_find(&all->by_hash, hash);
    for (; entry; entry = rt_table_next(entry)) {
        rt_definition *found = RT_OWNER(entry, rt_definition, by_hash);
        if (rt_same_text(&found->key, &header->key) &&
            rt_bytes_equal(found->description, header->description)) {
            header->definition = found->id;
            header->is_short = found->used = true;
            return;
        }
    }
    if (length_of(header) > RT_LONGEST_DEFINITION || !is_repeated(protocol, hash))
        return;
    size_t id = spare_id(protocol, all);
    rt_definition *made = id ? define(all, id, header) : NULL;
    if (made) {
        rt_table_insert(&all->by_hash, &made->by_hash, hash);
        header->definition = made->id;
    }
}

/* ---- Receiving ---- */

const char *rt_on_definition(rt_protocol *protocol, int peer, const rt_message *header)
{
    rt_definitions *all = &rt_member_at(protocol, peer)->its_definitions;
    if (header->definition > rt_min(all->count + 1, RT_DEFINITIONS) ||
        length_of(header) > RT_LONGEST_DEFINITION)
        return "a definition that is out of turn or beyond the limits";
    return define(all, header->definition, header) ? NULL : rt_out_of_memory;
}

const char *rt_protocol_decode(const rt_protocol *protocol, int peer, rt_bytes bytes, char *spare,
                               size_t capacity, rt_message *message)
{
    const char *problem = rt_wire_decode(bytes, spare, capacity, message);
    if (problem)
        return problem;
    if (!message->is_short) {
        if (rt_message_is_header(message))
            message->text_hash = rt_text_hash(&message->key);
        return NULL;
    }
    const rt_member *member = rt_member_at(protocol, peer);
    if (message->definition - 1 >= member->its_definitions.count)
        return "a short header whose id is not defined";
    const rt_definition *found = member->its_definitions.by_id[message->definition - 1];
    message->key.scope = found->key.scope;
    message->key.text = found->key.text;
    message->text_hash = found->text_hash;
    message->description = found->description;
    message->number = member->headers_seen + 1;
    return message->size == found->size ? NULL : "a short header with a payload of the wrong size";
}
