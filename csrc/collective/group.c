#include "collective/group.h"

#include <stdlib.h>

#include "base/bytes.h"
#include "base/table.h"

enum {
    ARRAYS = 4 /* of a partition */
};

/* `set_of` is filled in, with sets that are numbered from 0 and are not empty. */
static void index_sets(rt_partition *sets, int size)
{
    for (int position = 0; position < size; position++) {
        int set = sets->set_of[position];
        sets->index_of[position] = sets->starts[set + 1]++;
        sets->count = set >= sets->count ? set + 1 : sets->count;
    }
    for (int set = 0; set < sets->count; set++)
        sets->starts[set + 1] += sets->starts[set];
    for (int position = 0; position < size; position++)
        sets->positions[sets->starts[sets->set_of[position]] + sets->index_of[position]] = position;
}

static rt_partition lay_out(int *numbers, int size)
{
    size_t each = (size_t)size + 1;
    return (rt_partition){0, numbers, numbers + each, numbers + 2 * each, numbers + 3 * each};
}

static void find_hosts(rt_group *group)
{
    int *host_of = group->hosts.set_of, *run_of = group->runs.set_of, hosts = 0;
    /* Borrowed for the hosts' new numbers, counted from 1. */
    int *numbers = group->hosts.positions;
    for (int position = 0; position < group->size; position++) {
        int *number = &numbers[group->options.members[position].host];
        host_of[position] = (*number ?: (*number = ++hosts)) - 1;
        if (position)
            run_of[position] = run_of[position - 1] + (host_of[position] != host_of[position - 1]);
    }
    if (2 * (run_of[group->size - 1] + 1) > group->size)
        memset(run_of, 0, (size_t)group->size * sizeof *run_of);
    index_sets(&group->hosts, group->size);
    index_sets(&group->runs, group->size);
    if (hosts > 1 && hosts < group->size)
        group->hosts_hash =
            rt_hash_bytes(0, (const char *)host_of, (size_t)group->size * sizeof *host_of) | 1;
}

rt_group *rt_group_open(rt_engine *engine, const rt_group_options *options)
{
    size_t size = (size_t)options->size, text = options->scope.length;
    for (size_t index = 0; index < size; index++)
        text += strlen(options->members[index].name) + 1;
    size_t numbers = ARRAYS * (size + 1);
    rt_group *group = calloc(1, sizeof *group + size * sizeof(rt_group_member) +
                                    2 * numbers * sizeof(int) + text);
    if (!group)
        return NULL;
    rt_group_member *members = (rt_group_member *)(group + 1);
    int *integers = (int *)(members + size);
    char *cursor = (char *)(integers + 2 * numbers);
    group->engine = engine;
    group->options = *options;
    group->options.scope = rt_bytes_put(&cursor, options->scope);
    group->options.members = members;
    group->size = options->size;
    group->me = options->position;
    for (size_t index = 0; index < size; index++) {
        const char *name = options->members[index].name;
        members[index] = options->members[index];
        group->members_hash = (uint32_t)rt_hash_bytes(
            group->members_hash, (const char *)&members[index].rank, sizeof members->rank);
        members[index].name = rt_bytes_put(&cursor, (rt_bytes){name, strlen(name) + 1}).data;
    }
    group->hosts = lay_out(integers, group->size);
    group->runs = lay_out(integers + numbers, group->size);
    find_hosts(group);
    rt_list_init(&group->started);
    return group;
}

void rt_group_close(rt_group *group)
{
    free(group);
}
