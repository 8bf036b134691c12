/* Grants of scattered memory. Each lists its extents: runs of one length, evenly spaced. */
#include <stdlib.h>

#include "payload/pipeline.h"

typedef struct extent {
    uint64_t address;
    uint64_t run;
    uint64_t count;
    uint64_t stride;
} extent;

struct rt_scatter {
    extent *current; /* its address and count leave out the runs that have been filled */
    uint64_t filled; /* of its next run */
    extent extents[];
};

/* ---- The receiver ---- */

uint64_t rt_scatter_reach(const rt_layout *target, uint64_t offset, uint64_t length)
{
    uint64_t reach = 0;
    for (int count = 0; count < RT_MOST_EXTENTS && reach < length; count++) {
        rt_rows rows = rt_layout_rows(target, offset + reach, length - reach);
        reach += rows.run * rows.count;
    }
    return reach;
}

rt_bytes rt_scatter_encode(const rt_layout *target, uint64_t offset, uint64_t length, char *room)
{
    rt_rows first = rt_layout_rows(target, offset, length);
    char *cursor = room;
    for (uint64_t done = 0; first.run < length && done < length; cursor += RT_EXTENT_SIZE) {
        rt_rows rows = rt_layout_rows(target, offset + done, length - done);
        rt_store(cursor, 8, (uintptr_t)rows.data - (uintptr_t)first.data);
        rt_store(cursor + 8, 8, rows.run);
        rt_store(cursor + 16, 8, rows.count);
        rt_store(cursor + 24, 8, (uint64_t)rows.stride);
        done += rows.run * rows.count;
    }
    return (rt_bytes){room, (size_t)(cursor - room)};
}

/* ---- The sender ---- */

static bool read_extents(const rt_message *grant, extent *extents, size_t count)
{
    uint64_t left = grant->size;
    for (size_t index = 0; index < count; index++) {
        const char *at = grant->description.data + index * RT_EXTENT_SIZE;
        extent it = {grant->rbuf.address + rt_load(at, 8), rt_load(at + 8, 8), rt_load(at + 16, 8),
                     rt_load(at + 24, 8)};
        if (!it.run || !it.count || it.count > left / it.run)
            return false;
        left -= it.run * it.count;
        extents[index] = it;
    }
    return left == 0;
}

const char *rt_scatter_decode(const rt_message *grant, rt_scatter **scatter)
{
    static const char malformed[] = "a GRANT whose extents are malformed";
    size_t length = grant->description.length, count = length / RT_EXTENT_SIZE;
    *scatter = NULL;
    if (!length)
        return NULL;
    if (grant->rbuf.path != RT_PATH_WRITE || length % RT_EXTENT_SIZE || count > RT_MOST_EXTENTS)
        return malformed;
    rt_scatter *made = malloc(sizeof *made + count * sizeof(extent));
    if (!made)
        return "a GRANT for which this process has no memory";
    *made = (rt_scatter){.current = made->extents};
    if (!read_extents(grant, made->extents, count)) {
        free(made);
        return malformed;
    }
    *scatter = made;
    return NULL;
}

uint64_t rt_scatter_next(const rt_scatter *scatter, uint64_t *address)
{
    *address = scatter->current->address + scatter->filled;
    return scatter->current->run - scatter->filled;
}

void rt_scatter_advance(rt_scatter *scatter, uint64_t length)
{
    extent *current = scatter->current;
    if ((scatter->filled += length) < current->run)
        return;
    scatter->filled = 0;
    current->address += current->stride;
    scatter->current += --current->count == 0;
}
