#include "protocol/steps.h"

#include <stdlib.h>

#include "base/bytes.h"

/* The entries of one step. It is freed with the last of them. */
typedef struct group {
    rt_entry by_step;
    rt_list entries;
} group;

uint64_t rt_step_hash(const rt_key *key)
{
    return rt_hash_bytes(key->step, key->scope.data, key->scope.length);
}

bool rt_same_step(const rt_key *left, const rt_key *right)
{
    return left->step == right->step && rt_bytes_equal(left->scope, right->scope);
}

static rt_step_entry *first_of(group *group)
{
    return RT_OWNER(group->entries.next, rt_step_entry, list);
}

static group *find(rt_step_index *index, const rt_key *key)
{
    rt_entry *entry = rt_table_find(&index->groups, rt_step_hash(key));
    for (; entry; entry = rt_table_next(entry)) {
        if (rt_same_step(first_of(RT_OWNER(entry, group, by_step))->key, key))
            return RT_OWNER(entry, group, by_step);
    }
    return NULL;
}

void rt_steps_add(rt_step_index *index, rt_step_entry *entry, const rt_key *key)
{
    entry->key = key;
    if (key->has_step)
        rt_list_append(&index->unhashed, &entry->list);
    else
        rt_list_init(&entry->list);
}

void rt_steps_remove(rt_step_index *index, rt_step_entry *entry)
{
    rt_list *next = entry->list.next;
    rt_list_remove(&entry->list);
    if (next == &entry->list || next == &index->unhashed || !rt_list_empty(next))
        return;
    group *emptied = RT_OWNER(next, group, entries);
    rt_table_remove(&index->groups, &emptied->by_step);
    free(emptied);
}

bool rt_steps_update(rt_step_index *index)
{
    RT_EACH (node, &index->unhashed) {
        const rt_key *key = RT_OWNER(node, rt_step_entry, list)->key;
        group *found = find(index, key);
        if (!found) {
            if (!(found = malloc(sizeof *found)))
                return false;
            rt_list_init(&found->entries);
            rt_table_insert(&index->groups, &found->by_step, rt_step_hash(key));
        }
        rt_list_remove(node);
        rt_list_append(&found->entries, node);
    }
    return true;
}

rt_step_entry *rt_steps_take(rt_step_index *index, const rt_key *key)
{
    group *found = find(index, key);
    rt_step_entry *entry = found ? first_of(found) : NULL;
    if (entry)
        rt_steps_remove(index, entry);
    return entry;
}
