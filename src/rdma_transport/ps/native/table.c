#include "table.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* Rows lie far apart, so memory is asked for this many ids early. */
    AHEAD = 16
};

/* The finalizer of SplitMix64. */
static uint64_t mix(uint64_t bits)
{
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
}

/* Checkpoints leave these values out, so the formula is a part of their format. */
static void initial_row(const ps_table *table, int64_t id, float *row)
{
    static const uint64_t golden = 0x9e3779b97f4a7c15u;
    const float scale = table->deviation / 37837.2266f;
    uint64_t state = mix(table->seed + (uint64_t)id * golden);
    for (size_t column = 0; column < table->width; column++) {
        uint64_t bits = mix(state += golden);
        uint64_t sum =
            (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
        row[column] = (float)((int32_t)sum - 2 * 0xffff) * scale;
    }
}

static uint32_t *place_of(const ps_table *table, const int64_t *ids, size_t at, size_t count)
{
    if (at + AHEAD < count)
        __builtin_prefetch(&table->places[ids[at + AHEAD] / table->servers]);
    return &table->places[ids[at] / table->servers];
}

static float *row_at(const ps_table *table, uint32_t place_and_one)
{
    return table->values + (place_and_one - 1) * table->width;
}

bool ps_deduplicate(size_t count, const int64_t *ids, int64_t servers, int64_t *distinct,
                    int64_t *places, int64_t *bounds)
{
    size_t width = 2;
    while (width < 2 * count)
        width *= 2;
    /* A hash table of 1 more than the index of each id's first occurrence, and then a cursor each.
     */
    int64_t *firsts = calloc(width + (size_t)servers, sizeof *firsts);
    if (!firsts)
        return false;
    int64_t *cursors = firsts + width;
    memset(bounds, 0, (size_t)(servers + 1) * sizeof *bounds);
    /* At first, `places` has a first occurrence's server, and a repeat's first occurrence negated.
     */
    for (size_t at = 0; at < count; at++) {
        size_t slot = mix((uint64_t)ids[at]) & (width - 1);
        while (firsts[slot] && ids[firsts[slot] - 1] != ids[at])
            slot = (slot + 1) & (width - 1);
        if (firsts[slot]) {
            places[at] = -firsts[slot];
        } else {
            firsts[slot] = (int64_t)at + 1;
            bounds[1 + (places[at] = ps_owner(ids[at], servers))]++;
        }
    }
    for (int64_t server = 0; server < servers; server++)
        bounds[server + 1] += cursors[server] = bounds[server];
    for (size_t at = 0; at < count; at++) {
        places[at] = places[at] < 0 ? places[-places[at] - 1] : cursors[places[at]]++;
        distinct[places[at]] = ids[at];
    }
    free(firsts);
    return true;
}

bool ps_table_holds(const ps_table *table, size_t count, const int64_t *ids)
{
    for (size_t at = 0; at < count; at++) {
        if (ids[at] < 0 || ids[at] >= table->rows ||
            ps_owner(ids[at], table->servers) != table->server)
            return false;
    }
    return true;
}

void ps_table_read(ps_table *table, size_t count, const int64_t *ids, float *rows)
{
    pthread_mutex_lock(&table->lock);
    for (size_t at = 0; at < count; at++, rows += table->width) {
        uint32_t place = *place_of(table, ids, at, count);
        if (place)
            memcpy(rows, row_at(table, place), table->width * sizeof *rows);
        else
            initial_row(table, ids[at], rows);
    }
    pthread_mutex_unlock(&table->lock);
}

void ps_table_write(ps_table *table, size_t count, const int64_t *ids, const float *rows)
{
    pthread_mutex_lock(&table->lock);
    for (size_t at = 0; at < count; at++, rows += table->width) {
        uint32_t place = *place_of(table, ids, at, count);
        if (place)
            memcpy(row_at(table, place), rows, table->width * sizeof *rows);
    }
    pthread_mutex_unlock(&table->lock);
}

void ps_table_place(ps_table *table, size_t count, const int64_t *ids, int64_t *places)
{
    pthread_mutex_lock(&table->lock);
    for (size_t at = 0; at < count; at++) {
        uint32_t *place = place_of(table, ids, at, count);
        if (!*place) {
            table->ids[table->count] = ids[at];
            *place = ++table->count;
            initial_row(table, ids[at], row_at(table, *place));
        }
        places[at] = *place - 1;
    }
    pthread_mutex_unlock(&table->lock);
}
