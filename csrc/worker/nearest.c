/* Finds the unexpected tensor that a waiting receive most likely meant, in bounded time. */
#include "worker/lock.h"

enum {
    MOST_TENSORS = 1024,
    MOST_BYTES = 300, /* of a key that are compared */
    PAIR_SLOTS = 256,
};

/* The likeliest mistake first. Another scope is most often some library's. */
typedef enum difference {
    OTHER_STEP_OR_PEER,
    OTHER_TEXT,
    OTHER_SCOPE,
    UNRELATED,
} difference;

typedef struct distance {
    difference difference;
    double amount;
} distance;

typedef struct search {
    const rt_key *wanted;
    int peer;
    uint8_t pairs[PAIR_SLOTS]; /* counts the wanted text's pairs of adjacent bytes, by hash */
    distance least;
    rt_item nearest;
} search;

static size_t compared_length(rt_bytes text)
{
    return rt_min(text.length, MOST_BYTES);
}

static uint8_t pair_at(rt_bytes text, size_t index)
{
    return (uint8_t)(text.data[index] + (index ? 37 * text.data[index - 1] : 0));
}

/* The share of the two texts' pairs that are not in both. */
static double text_distance(const search *search, rt_bytes text)
{
    uint8_t pairs[PAIR_SLOTS];
    memcpy(pairs, search->pairs, sizeof pairs);
    size_t shared = 0;
    for (size_t index = 0; index < compared_length(text); index++) {
        uint8_t *left = &pairs[pair_at(text, index)];
        shared += *left != 0;
        *left -= *left != 0;
    }
    size_t total = compared_length(text) + compared_length(search->wanted->text);
    return 1 - 2 * (double)shared / (double)total;
}

static distance distance_to(const search *search, int peer, const rt_key *key)
{
    const rt_key *wanted = search->wanted;
    bool same_scope = rt_bytes_equal(key->scope, wanted->scope);
    if (!rt_bytes_equal(key->text, wanted->text)) {
        double amount = same_scope ? text_distance(search, key->text) : 1;
        return (distance){amount <= 0.6 ? OTHER_TEXT : UNRELATED, amount};
    }
    double steps = (double)(rt_max(key->step, wanted->step) - rt_min(key->step, wanted->step));
    int faults = (key->has_step != wanted->has_step || steps != 0) +
                 (search->peer != RT_ANY_PEER && search->peer != peer);
    return (distance){same_scope ? OTHER_STEP_OR_PEER : OTHER_SCOPE, faults + steps / (steps + 1)};
}

static void consider(void *context, int peer, const rt_key *key)
{
    search *search = context;
    distance found = distance_to(search, peer, key);
    if (found.difference < search->least.difference ||
        (found.difference == search->least.difference && found.amount < search->least.amount)) {
        search->least = found;
        search->nearest = (rt_item){RT_ITEM_UNEXPECTED, *key, peer, 0};
    }
}

rt_item *rt_engine_nearest(rt_engine *engine, int peer, const rt_key *key)
{
    if (engine->inert)
        return NULL;
    search search = {.wanted = key, .peer = peer, .least = {UNRELATED, 0}};
    for (size_t index = 0; index < compared_length(key->text); index++)
        search.pairs[pair_at(key->text, index)]++;
    rt_lock(engine);
    rt_protocol_unexpected(&engine->mover.protocol, MOST_TENSORS, consider, &search);
    rt_item *item = NULL;
    if (search.least.difference != UNRELATED &&
        (item = malloc(sizeof *item + rt_key_length(&search.nearest.key)))) {
        *item = search.nearest;
        item->key = rt_key_put(&(char *){(char *)(item + 1)}, &search.nearest.key);
    }
    rt_unlock(engine);
    return item;
}
