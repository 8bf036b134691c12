/* Where each byte of a payload lies in memory. */
#ifndef RT_MEMORY_LAYOUT_H
#define RT_MEMORY_LAYOUT_H

#include <sys/uio.h>

#include "rdma_transport.h"

/* Adjacent bytes. Whoever allocates one may keep more behind it. */
typedef struct rt_buffer {
    char *data;
    uint64_t capacity;
} rt_buffer;

typedef struct rt_axis {
    int64_t extent;
    int64_t stride;
} rt_axis;

/* An array, or consecutive rows of one: runs of adjacent bytes, repeated along axes. */
typedef struct rt_piece {
    char *data;
    uint64_t offset;
    uint64_t size;
    uint64_t run;
    uint64_t allocation; /* CUDA's id; 0 on the host */
    unsigned axis_count;
    bool on_gpu;
    bool continues; /* more rows of the same array as the piece before it */
    rt_axis *axes;  /* innermost first */
} rt_piece;

typedef struct rt_layout {
    uint64_t size;
    char *flat;       /* serves when there are no pieces */
    rt_piece *pieces; /* by offset, with padding between them; one allocation */
    size_t count;
    bool on_gpu; /* some of it, which the CPU must not touch */
} rt_layout;

/* Runs of adjacent bytes, evenly spaced. */
typedef struct rt_rows {
    char *data; /* NULL in padding */
    uint64_t run;
    uint64_t count;
    int64_t stride;
    bool on_gpu;
} rt_rows;

static inline rt_layout rt_layout_flat(void *data, uint64_t size)
{
    return (rt_layout){.size = size, .flat = data};
}

static inline bool rt_layout_is_flat(const rt_layout *layout)
{
    return layout->pieces == NULL;
}

/* `description` must be that of `tensor`. False without memory. */
bool rt_layout_init(rt_layout *layout, const rt_tensor *tensor, rt_bytes description);
void rt_layout_free(rt_layout *layout);

/* Padding reads as zeros and is not written. */
void rt_layout_read(const rt_layout *layout, uint64_t offset, char *to, size_t length);
void rt_layout_write(const rt_layout *layout, uint64_t offset, const char *from, size_t length);
/* How many bytes from `offset` on are adjacent in memory. 0 in padding. */
uint64_t rt_layout_run(const rt_layout *layout, uint64_t offset, char **data);
/* As much from `offset` on as is that regular, up to `length`. */
rt_rows rt_layout_rows(const rt_layout *layout, uint64_t offset, uint64_t length);
/* The same from an offset within a piece. */
rt_rows rt_piece_rows(const rt_piece *piece, uint64_t offset, uint64_t length);
/*
 * Lists the runs from `offset` on, up to `length` bytes and `*count` runs, and returns their bytes.
 * Padding, which is under 64 bytes at a time, is listed as lying at `padding`.
 */
uint64_t rt_layout_list(const rt_layout *layout, uint64_t offset, uint64_t length, char *padding,
                        struct iovec *runs, size_t *count);
/* The average length of its runs. */
uint64_t rt_layout_mean_run(const rt_layout *layout);

/* These two need a layout with pieces. The last one that starts at or before `offset`. */
const rt_piece *rt_layout_piece_at(const rt_layout *layout, uint64_t offset);

/* The pieces of one array. */
typedef struct rt_pieces {
    const rt_piece *end;
    rt_buffer hull;
    uint64_t size;
} rt_pieces;

rt_pieces rt_layout_array(const rt_layout *layout, const rt_piece *first);

/* ---- Hulls: from the lowest byte of something to its highest ---- */

rt_buffer rt_piece_hull(const rt_piece *piece);
rt_buffer rt_rows_hull(rt_rows rows);
rt_buffer rt_hull_join(rt_buffer one, rt_buffer other);

static inline bool rt_buffer_covers(rt_buffer outer, rt_buffer inner)
{
    uint64_t offset = (uintptr_t)inner.data - (uintptr_t)outer.data;
    return offset <= outer.capacity && inner.capacity <= outer.capacity - offset;
}

#endif
