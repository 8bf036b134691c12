#include "base/table.h"

#include <stdlib.h>
#include <string.h>

static const uint64_t golden = 0x9e3779b97f4a7c15u;

uint64_t rt_hash_number(uint64_t seed, uint64_t number)
{
    uint64_t mixed = (seed ^ number) * golden;
    mixed = (mixed ^ (mixed >> 32)) * golden;
    return mixed ^ (mixed >> 29);
}

uint64_t rt_hash_bytes(uint64_t seed, const char *data, size_t length)
{
    uint64_t hash = seed + length * golden;
    uint64_t word;
    for (; length >= sizeof word; data += sizeof word, length -= sizeof word) {
        memcpy(&word, data, sizeof word);
        hash = rt_hash_number(hash, word);
    }
    word = 0;
    for (size_t index = 0; index < length; index++)
        word = word << 8 | (unsigned char)data[index];
    return rt_hash_number(hash, word);
}

static rt_entry **bucket_of(rt_table *table, uint64_t key)
{
    size_t spread = (size_t)((key * golden) >> 32);
    if (!table->buckets)
        return &table->small[spread % RT_TABLE_SMALL];
    return &table->buckets[spread & (table->width - 1)];
}

static void link_entry(rt_table *table, rt_entry *entry)
{
    rt_entry **bucket = bucket_of(table, entry->key);
    entry->next = *bucket;
    *bucket = entry;
}

/* Without memory the table keeps its width, which is only slower. */
static void resize(rt_table *table, size_t width)
{
    rt_table resized = {.count = table->count};
    if (width > RT_TABLE_SMALL) {
        resized.width = width;
        resized.buckets = calloc(width, sizeof *resized.buckets);
        if (!resized.buckets)
            return;
    }
    rt_entry **old = table->buckets ? table->buckets : table->small;
    size_t old_width = table->buckets ? table->width : RT_TABLE_SMALL;
    for (size_t index = 0; index < old_width; index++) {
        for (rt_entry *entry = old[index], *next; entry; entry = next) {
            next = entry->next;
            link_entry(&resized, entry);
        }
    }
    free(table->buckets);
    *table = resized;
}

void rt_table_insert(rt_table *table, rt_entry *entry, uint64_t key)
{
    if (!table->buckets && table->count >= 2 * RT_TABLE_SMALL)
        resize(table, 256);
    else if (table->buckets && table->count >= table->width)
        resize(table, 4 * table->width);
    entry->key = key;
    link_entry(table, entry);
    table->count++;
}

void rt_table_remove(rt_table *table, rt_entry *entry)
{
    rt_entry **link = bucket_of(table, entry->key);
    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
    /* An empty table holds no memory, so it needs no destructor. */
    if (--table->count == 0 && table->buckets) {
        free(table->buckets);
        *table = (rt_table){0};
    }
}

static rt_entry *scan(rt_entry *entry, uint64_t key)
{
    while (entry && entry->key != key)
        entry = entry->next;
    return entry;
}

rt_entry *rt_table_find(rt_table *table, uint64_t key)
{
    return scan(*bucket_of(table, key), key);
}

rt_entry *rt_table_next(const rt_entry *entry)
{
    return scan(entry->next, entry->key);
}
