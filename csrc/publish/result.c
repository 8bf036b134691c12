/* The result of a fetch: its memory if there is no `out`, and what the caller is told of it. */
#include <inttypes.h>

#include "memory/description.h"
#include "publish/plan.h"

/* One source's listing of a tensor. */
typedef struct listing {
    const rt_holding *held;
    const rt_holding *twin;
    size_t source;
} listing;

/* The first source's order, and then each later one's for what it adds. */
static int by_place(const void *left, const void *right)
{
    const listing *one = left, *other = right;
    if (one->source != other->source)
        return one->source < other->source ? -1 : 1;
    return (one->held > other->held) - (one->held < other->held);
}

static int by_name(const void *left, const void *right)
{
    return rt_compare_names(((const listing *)left)->held->name,
                            ((const listing *)right)->held->name)
               ?: by_place(left, right);
}

/* Keeps each name's first listing, unless all the sources tie it to the same other tensor. */
static size_t keep_distinct(listing *listings, size_t count)
{
    size_t kept = 0;
    for (size_t first = 0, end = 0; first < count; first = end) {
        const listing it = listings[first];
        bool tied = it.twin != it.held;
        for (; end < count && rt_bytes_equal(listings[end].held->name, it.held->name); end++)
            tied &= rt_bytes_equal(listings[end].twin->name, it.twin->name);
        if (!tied)
            listings[kept++] = it;
    }
    return kept;
}

static size_t list_tensors(const rt_plan *plan, listing *listings)
{
    size_t count = 0;
    for (size_t source = 0; source < plan->count; source++) {
        const rt_catalog *catalog = plan->shares[source].catalog;
        for (const rt_holding *it = catalog->holdings; it < catalog->holdings + catalog->count;
             it++)
            listings[count++] =
                (listing){it, catalog->form == RT_TREE ? &catalog->holdings[it->twin] : it, source};
    }
    qsort(listings, count, sizeof *listings, by_name);
    count = keep_distinct(listings, count);
    qsort(listings, count, sizeof *listings, by_place);
    return count;
}

static rt_status open_target(rt_plan *plan, const listing *listings, size_t count)
{
    for (size_t index = 0; index < count; index++) {
        const rt_holding *held = listings[index].held;
        if (plan->dtypes >> (held->dtype & ~RT_BIG_ENDIAN) & 1)
            continue;
        plan->name = held->name;
        return rt_fail(&plan->error, RT_MISMATCH, "is %s, which the framework cannot hold",
                       rt_dtype_name(held->dtype));
    }
    rt_part *parts = malloc(count * (sizeof *parts + sizeof(rt_placement)) + 1);
    if (!parts)
        return rt_fail(&plan->error, RT_NO_MEMORY, "no memory to list the tensors");
    rt_placement *placements = (rt_placement *)(parts + count);
    for (size_t index = 0; index < count; index++) {
        const rt_holding *held = listings[index].held;
        parts[index] =
            (rt_part){held->name, NULL, held->dtype, held->dimensions, held->shape, NULL, NULL};
        placements[index] = (rt_placement){.twin = index};
    }
    rt_form form = plan->shares->catalog->form == RT_ARRAY ? RT_ARRAY : RT_MAPPING;
    rt_value value = {{.form = form, .count = count, .parts = parts}, placements, NULL};
    rt_status status = rt_shards_open(&plan->target, &value, &plan->error);
    free(parts);
    return status;
}

static rt_status place_target(rt_plan *plan)
{
    rt_bytes description = plan->target.catalog->description;
    rt_reader reader;
    for (rt_reader_open(&reader, description); rt_reader_next(&reader);) {
    }
    uint64_t size = reader.offset + reader.size;
    if (!(plan->region = rt_pool_allocate(size)))
        return rt_fail(&plan->error, RT_NO_MEMORY, "no memory for a result of %" PRIu64 " bytes",
                       size);
    for (rt_reader_open(&reader, description); rt_reader_next(&reader);)
        plan->target.memory[reader.position].data = plan->region->buffer.data + reader.offset;
    return RT_OK;
}

rt_status rt_result_allocate(rt_plan *plan)
{
    size_t count = 0;
    for (size_t source = 0; source < plan->count; source++)
        count += plan->shares[source].catalog->count;
    listing *listings = malloc(count * sizeof *listings + 1);
    if (!listings)
        return rt_fail(&plan->error, RT_NO_MEMORY, "no memory to list the tensors");
    rt_status status = open_target(plan, listings, list_tensors(plan, listings));
    free(listings);
    return status == RT_OK ? place_target(plan) : status;
}

/* ---- What the caller is told ---- */

/* The source's tree, unless it is the same as the one before. */
static const rt_catalog *new_tree(const rt_plan *plan, size_t source)
{
    const rt_catalog *catalog = plan->shares[source].catalog;
    bool repeated = source && rt_bytes_equal(catalog->description,
                                             plan->shares[source - 1].catalog->description);
    return catalog->form == RT_TREE && !repeated ? catalog : NULL;
}

static void copy_trees(const rt_plan *plan, rt_fetched_tree *trees, uint32_t *twins, char **text)
{
    for (size_t source = 0; source < plan->count; source++) {
        const rt_catalog *catalog = new_tree(plan, source);
        if (!catalog)
            continue;
        *trees++ = (rt_fetched_tree){rt_bytes_put(text, catalog->description), twins};
        for (size_t position = 0; position < catalog->count; position++)
            *twins++ = catalog->holdings[position].twin;
    }
}

rt_fetched *rt_result_describe(const rt_plan *plan, rt_status status, uint64_t step)
{
    rt_fetched result = {.step = step, .form = plan->shares->catalog->form};
    size_t twins = 0, length = 0;
    if (status != RT_OK)
        result.name = plan->name;
    else if (plan->region)
        result.description = plan->target.catalog->description;
    for (size_t source = 0; status == RT_OK && source < plan->count; source++) {
        const rt_catalog *catalog = new_tree(plan, source);
        result.tree_count += catalog != NULL;
        twins += catalog ? catalog->count : 0;
        length += catalog ? catalog->description.length : 0;
    }
    rt_fetched *copy =
        malloc(sizeof result + result.tree_count * sizeof(rt_fetched_tree) +
               twins * sizeof(uint32_t) + length + result.name.length + result.description.length);
    if (!copy)
        return NULL;
    rt_fetched_tree *trees = (rt_fetched_tree *)(copy + 1);
    uint32_t *numbers = (uint32_t *)(trees + result.tree_count);
    char *text = (char *)(numbers + twins);
    if (result.tree_count)
        copy_trees(plan, trees, numbers, &text);
    result.trees = trees;
    result.name = rt_bytes_put(&text, result.name);
    result.description = rt_bytes_put(&text, result.description);
    *copy = result;
    return copy;
}

const rt_fetched *rt_fetch_result(const rt_transfer *fetch)
{
    return fetch->outcome;
}
