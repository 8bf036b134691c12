/* Finds a key's series. One that is idle is kept for a while, for the sake of its last step. */
#include "publish/publisher.h"

enum {
    IDLE_BYTES = 8 << 20
};

static size_t footprint(const rt_series *series)
{
    return sizeof *series + rt_key_length(&series->key);
}

static void wake(rt_publisher *publisher, rt_series *series)
{
    if (!rt_list_empty(&series->idle))
        publisher->idle_bytes -= footprint(series);
    rt_list_remove(&series->idle);
}

static void forget(rt_publisher *publisher, rt_series *series)
{
    wake(publisher, series);
    rt_table_remove(&publisher->series, &series->by_key);
    free(series);
}

rt_series *rt_series_open(rt_publisher *publisher, const rt_key *key)
{
    uint64_t hash = rt_text_hash(key);
    for (rt_entry *it = rt_table_find(&publisher->series, hash); it; it = rt_table_next(it)) {
        rt_series *series = RT_OWNER(it, rt_series, by_key);
        if (rt_bytes_equal(series->key.scope, key->scope) &&
            rt_bytes_equal(series->key.text, key->text))
            return series;
    }
    rt_series *series = calloc(1, sizeof *series + rt_key_length(key));
    if (!series)
        return NULL;
    series->key = rt_key_put(&(char *){series->text}, key);
    series->key.has_step = false;
    rt_list_init(&series->idle);
    rt_list_init(&series->waiting);
    rt_table_insert(&publisher->series, &series->by_key, hash);
    return series;
}

void rt_series_settle(rt_publisher *publisher, rt_series *series)
{
    wake(publisher, series);
    if (series->open || !rt_list_empty(&series->waiting))
        return;
    if (!series->key.has_step) {
        forget(publisher, series);
        return;
    }
    rt_list_append(&publisher->idle, &series->idle);
    publisher->idle_bytes += footprint(series);
    while (publisher->idle_bytes > IDLE_BYTES)
        forget(publisher, RT_OWNER(publisher->idle.next, rt_series, idle));
}

void rt_series_free_all(rt_publisher *publisher)
{
    RT_EACH (node, &publisher->idle)
        forget(publisher, RT_OWNER(node, rt_series, idle));
}
