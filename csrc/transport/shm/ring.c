/*
 * One writer, one reader. A frame's head is written last and doubles as its "ready" flag, so a
 * small message costs the reader no cache miss on a separate counter.
 */
#include <sys/socket.h>

#include "base/clock.h"
#include "transport/shm/shm.h"

enum {
    CHUNK = (64 << 10) - RT_SHM_LINE
};

static _Atomic uint64_t *head_at(rt_segment *segment, uint64_t position)
{
    return (_Atomic uint64_t *)(void *)(segment->ring + position % RT_SHM_RING);
}

static uint64_t span_of(uint64_t length)
{
    return rt_round_up(RT_FRAME_HEAD + length, RT_SHM_LINE);
}

/* The fence pairs with the one in shm_arm: either we see the flag, or it sees our work. */
static void wake_if_asleep(rt_shm *shm, _Atomic uint32_t *asleep)
{
    atomic_thread_fence(memory_order_seq_cst);
    uint32_t state = atomic_load_explicit(asleep, memory_order_relaxed);
    if (state != RT_SHM_ASLEEP || !atomic_compare_exchange_strong(asleep, &state, RT_SHM_CALLED))
        return;
    shm->called_at = rt_now();
    atomic_store_explicit(&shm->out->cpu, (uint32_t)(sched_getcpu() + 1), memory_order_relaxed);
    send(shm->doorbell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static bool shm_peer_is_waking(rt_source *source, double since)
{
    rt_shm *shm = RT_OWNER(source, rt_shm, source);
    return !shm->lane.can.same_process && shm->called_at > since &&
           (shm->out->reader_asleep == RT_SHM_CALLED || shm->in->writer_asleep == RT_SHM_CALLED);
}

static int shm_peer_cpu(rt_source *source)
{
    rt_shm *shm = RT_OWNER(source, rt_shm, source);
    return shm->lane.can.same_process ? -1 : (int)(shm->in->cpu % CPU_SETSIZE) - 1;
}

/* ---- Writing ---- */

/* One line beyond stays free, for the empty head that follows every frame. */
static bool has_room(rt_shm *shm, uint64_t span)
{
    if (shm->written + span + RT_SHM_LINE > shm->writable_until)
        shm->writable_until =
            atomic_load_explicit(&shm->out->consumed, memory_order_acquire) + RT_SHM_RING;
    return shm->written + span + RT_SHM_LINE <= shm->writable_until;
}

static void commit(rt_shm *shm, rt_frame_kind kind, uint64_t length, uint32_t tag)
{
    uint64_t next = shm->written + span_of(length);
    atomic_store_explicit(head_at(shm->out, next), 0, memory_order_relaxed);
    atomic_store_explicit(head_at(shm->out, shm->written), rt_frame_pack(kind, length, tag),
                          memory_order_release);
    shm->written = next;
}

/* Where a frame's body goes, or NULL. Frames do not wrap. */
static char *reserve(rt_shm *shm, uint64_t length)
{
    uint64_t to_end = RT_SHM_RING - shm->written % RT_SHM_RING;
    uint64_t padding = span_of(length) > to_end ? to_end : 0;
    if (!has_room(shm, padding + span_of(length))) {
        if (!shm->refused_at)
            shm->refused_at = shm->writable_until;
        rt_source_activate(&shm->source);
        return NULL;
    }
    if (padding)
        commit(shm, RT_FRAME_PADDING, padding - RT_FRAME_HEAD, 0);
    return shm->out->ring + shm->written % RT_SHM_RING + RT_FRAME_HEAD;
}

bool rt_shm_send(rt_lane *lane, rt_frame_kind kind, const rt_bytes *pieces, int count,
                 size_t length)
{
    rt_shm *shm = rt_shm_of(lane);
    char *body = reserve(shm, length);
    if (!body)
        return false;
    rt_gather(body, pieces, count);
    commit(shm, kind, length, 0);
    return true;
}

bool rt_shm_stream(rt_lane *lane, rt_stream *stream)
{
    rt_shm *shm = rt_shm_of(lane);
    size_t length = rt_min(stream->end - stream->offset, CHUNK);
    char *body = reserve(shm, length);
    if (!body)
        return false;
    rt_layout_read(stream->source, stream->offset, body, length);
    commit(shm, RT_FRAME_CHUNK, length, stream->tag);
    stream->offset += length;
    lane->staged += length;
    /* The reader should copy this chunk out while we copy the next one in. */
    return rt_shm_flush(lane);
}

bool rt_shm_flush(rt_lane *lane)
{
    rt_shm *shm = rt_shm_of(lane);
    if (shm->announced != shm->written)
        wake_if_asleep(shm, &shm->out->reader_asleep);
    shm->announced = shm->written;
    return true;
}

/* ---- Reading ---- */

/* A writer is short of room only when far more than this is outstanding. */
static void report_consumed(rt_shm *shm)
{
    if (shm->read - shm->reported < RT_SHM_RING / 16)
        return;
    shm->reported = shm->read;
    atomic_store_explicit(&shm->in->consumed, shm->read, memory_order_release);
    wake_if_asleep(shm, &shm->in->writer_asleep);
}

static void disarm(rt_shm *shm)
{
    shm->armed = false;
    atomic_store_explicit(&shm->in->reader_asleep, RT_SHM_AWAKE, memory_order_relaxed);
    atomic_store_explicit(&shm->out->writer_asleep, RT_SHM_AWAKE, memory_order_relaxed);
}

/* Whether something was refused, and the peer has consumed more since. */
static bool has_new_room(rt_shm *shm)
{
    return shm->refused_at && atomic_load(&shm->out->consumed) + RT_SHM_RING != shm->refused_at;
}

static rt_event_kind shm_poll(rt_source *source, rt_event *event)
{
    rt_shm *shm = RT_OWNER(source, rt_shm, source);
    rt_lane *lane = event->lane = &shm->lane;
    if (shm->armed)
        disarm(shm);
    report_consumed(shm);
    if (has_new_room(shm)) {
        shm->refused_at = 0;
        *event = (rt_event){.lane = lane};
        return RT_EVENT_ROOM;
    }
    uint64_t head = atomic_load_explicit(head_at(shm->in, shm->read), memory_order_acquire);
    /* What a peer wrote before it went is still read. */
    if (!head)
        return shm->hung_up ? RT_EVENT_FAILED : RT_EVENT_NONE;
    rt_frame frame = rt_frame_unpack(head);
    uint64_t offset = shm->read % RT_SHM_RING;
    if (offset + span_of(frame.length) > RT_SHM_RING) {
        rt_fail(&lane->failure, RT_PEER_LOST, "it wrote a frame that overruns the ring");
        return RT_EVENT_FAILED;
    }
    shm->read += span_of(frame.length);
    *event =
        (rt_event){.lane = lane, .frame = frame, .data = shm->in->ring + offset + RT_FRAME_HEAD};
    return RT_EVENT_FRAME;
}

static bool shm_may_have_event(rt_source *source)
{
    rt_shm *shm = RT_OWNER(source, rt_shm, source);
    return atomic_load_explicit(head_at(shm->in, shm->read), memory_order_relaxed) ||
           shm->hung_up || has_new_room(shm);
}

static bool shm_arm(rt_source *source)
{
    rt_shm *shm = RT_OWNER(source, rt_shm, source);
    shm->armed = true;
    atomic_store_explicit(&shm->in->reader_asleep, RT_SHM_ASLEEP, memory_order_relaxed);
    if (shm->refused_at)
        atomic_store_explicit(&shm->out->writer_asleep, RT_SHM_ASLEEP, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    return !shm_may_have_event(source);
}

static void shm_ready(rt_source *source, int descriptor)
{
    (void)descriptor;
    rt_shm *shm = RT_OWNER(source, rt_shm, source);
    shm->hung_up |= !rt_lane_drain_socket(&shm->lane);
}

const rt_source_ops rt_shm_source_ops = {
    .poll = shm_poll,
    .arm = shm_arm,
    .ready = shm_ready,
    .may_have_event = shm_may_have_event,
    .peer_is_waking = shm_peer_is_waking,
    .peer_cpu = shm_peer_cpu,
};
