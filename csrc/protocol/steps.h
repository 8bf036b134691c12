/*
 * An index of topics or sends by scope and step, so that an abort finds its own without a scan.
 * Entries are only listed until an abort needs them hashed, so other jobs pay almost nothing.
 */
#ifndef RT_PROTOCOL_STEPS_H
#define RT_PROTOCOL_STEPS_H

#include "base/list.h"
#include "base/table.h"
#include "rdma_transport.h"

typedef struct rt_step_entry {
    rt_list list;
    const rt_key *key;
} rt_step_entry;

typedef struct rt_step_index {
    rt_list unhashed;
    rt_table groups;
} rt_step_index;

uint64_t rt_step_hash(const rt_key *key);
bool rt_same_step(const rt_key *left, const rt_key *right);

/* `key` must outlive the entry. One without a step is left out. */
void rt_steps_add(rt_step_index *index, rt_step_entry *entry, const rt_key *key);
/* Harmless on an entry that was left out or taken. */
void rt_steps_remove(rt_step_index *index, rt_step_entry *entry);
/* Hashes what has been added. False without memory. */
bool rt_steps_update(rt_step_index *index);
/* Removes and returns the oldest hashed entry of this key's step, or NULL. */
rt_step_entry *rt_steps_take(rt_step_index *index, const rt_key *key);

#endif
