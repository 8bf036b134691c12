/* Keeps the catalog that each source last sent for each key, within a bound. */
#include "publish/fetcher.h"

#include <sys/random.h>

enum {
    CACHED_BYTES = 128 << 20,
    /* A shorter one costs less to send again than to keep. */
    WORTH_CACHING = 4 << 10,
};

typedef struct cached {
    rt_entry by_key;
    rt_list by_age;
    rt_catalog *catalog;
} cached;

static uint64_t hash_of(int peer, const rt_key *key)
{
    return rt_hash_number(rt_text_hash(key), (uint64_t)peer);
}

static cached *find(rt_fetcher *fetcher, uint64_t hash)
{
    rt_entry *entry = rt_table_find(&fetcher->cache, hash);
    return entry ? RT_OWNER(entry, cached, by_key) : NULL;
}

static void forget(rt_fetcher *fetcher, cached *entry)
{
    fetcher->cached_bytes -= entry->catalog->footprint;
    rt_table_remove(&fetcher->cache, &entry->by_key);
    rt_list_remove(&entry->by_age);
    rt_catalog_release(entry->catalog);
    free(entry);
}

rt_catalog *rt_fetcher_recall(rt_fetcher *fetcher, int peer, const rt_key *key)
{
    cached *entry = find(fetcher, hash_of(peer, key));
    return entry ? rt_catalog_hold(entry->catalog) : NULL;
}

void rt_fetcher_remember(rt_fetcher *fetcher, int peer, const rt_key *key, rt_catalog *catalog)
{
    uint64_t hash = hash_of(peer, key);
    cached *entry = find(fetcher, hash);
    if (entry)
        forget(fetcher, entry);
    if (catalog->length < WORTH_CACHING || !(entry = malloc(sizeof *entry)))
        return;
    entry->catalog = rt_catalog_hold(catalog);
    rt_table_insert(&fetcher->cache, &entry->by_key, hash);
    rt_list_append(&fetcher->by_age, &entry->by_age);
    fetcher->cached_bytes += catalog->footprint;
    while (fetcher->cached_bytes > CACHED_BYTES)
        forget(fetcher, RT_OWNER(fetcher->by_age.next, cached, by_age));
}

rt_fetcher *rt_fetcher_open(rt_engine *engine)
{
    rt_fetcher *fetcher = calloc(1, sizeof *fetcher);
    /* Ids start at random, so that no message for an earlier endpoint is taken for this one's. */
    if (!fetcher || getrandom(&fetcher->last_id, sizeof fetcher->last_id, 0) < 0) {
        free(fetcher);
        return NULL;
    }
    fetcher->engine = engine;
    rt_list_init(&fetcher->by_age);
    return fetcher;
}

void rt_fetcher_free(rt_fetcher *fetcher)
{
    if (!fetcher || fetcher->engine->inert)
        return;
    RT_EACH (node, &fetcher->by_age)
        forget(fetcher, RT_OWNER(node, cached, by_age));
    free(fetcher);
}
