/* A hash table threaded through its members. All zeros is an empty table. */
#ifndef RT_BASE_TABLE_H
#define RT_BASE_TABLE_H

#include <stddef.h>
#include <stdint.h>

typedef struct rt_entry {
    struct rt_entry *next;
    uint64_t key;
} rt_entry;

enum {
    RT_TABLE_SMALL = 4
};

typedef struct rt_table {
    rt_entry **buckets; /* NULL while `small` serves, so that inserting cannot fail */
    size_t width;
    size_t count;
    rt_entry *small[RT_TABLE_SMALL];
} rt_table;

void rt_table_insert(rt_table *table, rt_entry *entry, uint64_t key);
void rt_table_remove(rt_table *table, rt_entry *entry);
rt_entry *rt_table_find(rt_table *table, uint64_t key);
/* The next entry with the same key. */
rt_entry *rt_table_next(const rt_entry *entry);

uint64_t rt_hash_number(uint64_t seed, uint64_t number);
uint64_t rt_hash_bytes(uint64_t seed, const char *data, size_t length);

#endif
