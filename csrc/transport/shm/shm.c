/* The shm transport's table, and the start and end of its lanes. */
#include "transport/shm/shm.h"

#include <sys/mman.h>

static bool shm_start(rt_lane *lane)
{
    return rt_lane_start_source(lane, &rt_shm_source_ops);
}

/* A forked child that kept the peer's heap would keep all its pages, even after the peer's end. */
static void shm_disown(rt_lane *lane)
{
    rt_shm *shm = rt_shm_of(lane);
    if (shm->in == shm->out)
        rt_close(&shm->doorbell);
    rt_close(&shm->peer_heap);
    rt_close(&shm->segment);
}

static void shm_free(rt_lane *lane)
{
    rt_shm *shm = rt_shm_of(lane);
    shm_disown(lane);
    rt_shm_unmap_windows(shm);
    if (shm->in && shm->in != shm->out)
        munmap(shm->in, sizeof *shm->in);
    if (shm->out)
        munmap(shm->out, sizeof *shm->out);
    rt_lane_delete(lane);
}

const rt_transport rt_shm_transport = {
    .name = "shm",
    .open = rt_shm_open,
    .connect = rt_shm_connect,
    .start = shm_start,
    .send = rt_shm_send,
    .stream = rt_shm_stream,
    .flush = rt_shm_flush,
    .fence = rt_lane_fence_source,
    .free = shm_free,
    .disown = shm_disown,
    .publish = rt_shm_publish,
    .retract = rt_shm_retract,
    .advance = rt_shm_advance,
    .get = rt_shm_get,
    .map = rt_shm_map,
};

/* It only opens. Its lanes are shm's. */
const rt_transport rt_self_transport = {.name = "self", .open = rt_shm_open_self};
