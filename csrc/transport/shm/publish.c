/*
 * A write into another process cannot be revoked, so the receiver reads. A claim, one word of
 * shared memory for each published tensor, decides between delivered and withdrawn.
 */
#include <stdlib.h>

#include "transport/shm/shm.h"

enum {
    /* Short enough that few extents cross from one of the reader's windows to the next. */
    LONGEST_EXTENT = 2 << 20
};

static uint64_t claim_word(uint64_t number, rt_claim state)
{
    return number << 2 | state;
}

/* ---- The sender ---- */

static uint64_t heap_offset_of(const rt_region *region, const char *data)
{
    return region && region->kind == RT_REGION_HEAP
               ? region->heap_offset + (uint64_t)(data - region->buffer.data)
               : RT_NOT_IN_HEAP;
}

/* Returns the table's length. Without a table, it only counts. */
static uint64_t list_extents(const rt_layout *source, rt_extent *table)
{
    uint64_t length = 0;
    for (const rt_piece *piece = source->pieces; piece < source->pieces + source->count;) {
        rt_pieces array = rt_layout_array(source, piece);
        rt_region *region =
            table ? rt_region_find(array.hull.data, array.hull.capacity, false) : NULL;
        for (; piece < array.end; piece++) {
            for (uint64_t done = 0; done < piece->size; length++) {
                rt_rows rows = rt_piece_rows(piece, done, LONGEST_EXTENT);
                if (table)
                    table[length] = (rt_extent){piece->offset + done,
                                                (uintptr_t)rows.data,
                                                heap_offset_of(region, rows.data),
                                                (uint32_t)rows.run,
                                                (uint32_t)rows.count,
                                                rows.stride};
                done += rows.run * rows.count;
            }
        }
        rt_region_release(region);
    }
    return length;
}

bool rt_shm_publish(rt_lane *lane, uint64_t number, const rt_layout *source,
                    const rt_region *region, rt_rbuf *rbuf)
{
    rt_shm *shm = rt_shm_of(lane);
    uint64_t heap_offset = heap_offset_of(region, source->flat);
    bool in_heap = heap_offset != RT_NOT_IN_HEAP;
    if ((!in_heap && rbuf->path != RT_PATH_READ) ||
        (!shm->free_claim_count && shm->claims_made == RT_SHM_CLAIMS))
        return false;
    uint64_t length = rt_layout_is_flat(source) ? 0 : list_extents(source, NULL);
    rt_extent *table = NULL;
    if (length && (length > UINT32_MAX || !(table = malloc(length * sizeof *table))))
        return false;
    if (table)
        list_extents(source, table);
    uint64_t claim =
        shm->free_claim_count ? shm->free_claims[--shm->free_claim_count] : shm->claims_made++;
    rbuf->rkey = length << 32 | claim;
    rbuf->path = in_heap ? RT_PATH_MAP : RT_PATH_READ;
    rbuf->address = in_heap ? heap_offset : table ? (uintptr_t)table : (uintptr_t)source->flat;
    atomic_store_explicit(&shm->out->claims[claim], claim_word(number, RT_CLAIM_PUBLISHED),
                          memory_order_release);
    return true;
}

rt_status rt_shm_retract(rt_lane *lane, uint64_t number, const rt_rbuf *rbuf, bool force)
{
    rt_shm *shm = rt_shm_of(lane);
    _Atomic uint64_t *claim = &shm->out->claims[rt_shm_claim_of(rbuf)];
    uint64_t word = claim_word(number, RT_CLAIM_PUBLISHED);
    if (force)
        word = atomic_exchange(claim, 0);
    else if (!atomic_compare_exchange_strong(claim, &word, 0) &&
             word != claim_word(number, RT_CLAIM_DELIVERED))
        return RT_PENDING;
    shm->free_claims[shm->free_claim_count++] = (uint16_t)rt_shm_claim_of(rbuf);
    if (rt_shm_table_length(rbuf))
        free((void *)(uintptr_t)rbuf->address);
    return word == claim_word(number, RT_CLAIM_DELIVERED) ? RT_OK : RT_CANCELLED;
}

/* ---- The receiver ---- */

bool rt_shm_advance(rt_lane *lane, uint64_t number, const rt_rbuf *rbuf, rt_claim from, rt_claim to)
{
    uint64_t word = claim_word(number, from);
    return rt_shm_claim_of(rbuf) < RT_SHM_CLAIMS &&
           atomic_compare_exchange_strong(&rt_shm_of(lane)->in->claims[rt_shm_claim_of(rbuf)],
                                          &word, claim_word(number, to));
}
