/* The bounded pool of pinned chunks, and what is mapped here of peers' memory. */
#include <math.h>
#include <sys/mman.h>

#include "worker/staging/staging.h"

/*
 * Sends and receives have a share each, so that neither waits for the other. One frozen peer
 * cannot use a share up.
 */
enum {
    SHARE = 32,
    SHARE_OF_PEER = 8,
    MOST_IMPORTS = 256,
};

static const double trim_interval = 1;

static rt_peer *peer_of(const rt_pipeline *pipeline)
{
    return &rt_pipeline_engine(pipeline)->peers[rt_pipeline_op(pipeline)->peer];
}

/* Lets go of the lock. Returns what must unlock them, or NULL. */
static const rt_gpu *lock_pages(rt_pipeline *pipeline, rt_buffer pages)
{
    rt_engine *engine = rt_pipeline_engine(pipeline);
    rt_error error;
    rt_unlock(engine);
    bool locked = rt_gpu_lock_pages(rt_pipeline_gpu(pipeline), pages, &error);
    rt_lock(engine);
    if (!locked)
        rt_route_fall_back(pipeline, RT_GPU_STAGED, "host memory cannot be pinned", error.text);
    return locked ? rt_pipeline_gpu(pipeline) : NULL;
}

/* ---- Ours ---- */

bool rt_chunk_available(const rt_pipeline *pipeline)
{
    bool sending = rt_pipeline_op(pipeline)->sending;
    return rt_pipeline_engine(pipeline)->stager->chunks_taken[sending] < SHARE &&
           peer_of(pipeline)->chunks_taken[sending] < SHARE_OF_PEER;
}

static void count_taken(rt_pipeline *pipeline, int change)
{
    bool sending = rt_pipeline_op(pipeline)->sending;
    rt_pipeline_engine(pipeline)->stager->chunks_taken[sending] += change;
    peer_of(pipeline)->chunks_taken[sending] += change;
}

static rt_chunk *make_chunk(rt_pipeline *pipeline)
{
    rt_chunk *chunk = calloc(1, sizeof *chunk);
    if (!chunk || !(chunk->region = rt_region_share(RT_CHUNK))) {
        free(chunk);
        return NULL;
    }
    rt_list_init(&chunk->idle);
    chunk->locked_by = lock_pages(pipeline, chunk->region->buffer);
    return chunk;
}

static void free_chunk(rt_engine *engine, rt_chunk *chunk)
{
    rt_unlock(engine);
    if (chunk->locked_by)
        rt_gpu_unlock_pages(chunk->locked_by, chunk->region->buffer.data);
    rt_region_release(chunk->region);
    free(chunk);
    rt_lock(engine);
}

bool rt_chunk_take(rt_pipeline *pipeline, rt_fragment *fragment)
{
    rt_engine *engine = rt_pipeline_engine(pipeline);
    rt_chunk *chunk = RT_FIRST(&engine->stager->idle_chunks, rt_chunk, idle);
    if (!chunk && !(chunk = make_chunk(pipeline))) {
        if (peer_of(pipeline)->link == pipeline->link)
            rt_peer_fail(engine, peer_of(pipeline), "there was no memory to stage a tensor");
        return false;
    }
    rt_list_remove(&chunk->idle);
    count_taken(pipeline, 1);
    fragment->chunk = chunk;
    fragment->data = chunk->region->buffer.data;
    rt_domain *domain = pipeline->link->domain;
    if (domain && !(fragment->mr = rt_region_mr(chunk->region, domain)))
        fragment->mr =
            rt_register_unlocked(engine, rt_pipeline_op(pipeline)->peer, chunk->region, domain);
    return true;
}

/* A lost peer's write cannot be revoked, but its offset in the heap is never used again. */
void rt_chunk_return(rt_pipeline *pipeline, rt_chunk *chunk, bool exposed)
{
    rt_engine *engine = rt_pipeline_engine(pipeline);
    if (exposed)
        free_chunk(engine, chunk);
    else
        rt_list_prepend(&engine->stager->idle_chunks, &chunk->idle);
    count_taken(pipeline, -1);
    rt_stager_feed(engine->stager);
}

/* ---- Theirs ---- */

static rt_import *find_import(rt_pipeline *pipeline, bool by_ipc, uint64_t name)
{
    RT_EACH (node, &rt_pipeline_engine(pipeline)->stager->imports) {
        rt_import *import = RT_OWNER(node, rt_import, of_stager);
        if (import->name == name && import->by_ipc == by_ipc &&
            import->peer == rt_pipeline_op(pipeline)->peer &&
            import->attachment == pipeline->attachment &&
            (!by_ipc || import->gpu == rt_pipeline_gpu(pipeline))) {
            import->users++;
            return import;
        }
    }
    return NULL;
}

static rt_import *open_import(rt_pipeline *pipeline, bool by_ipc, uint64_t name, rt_error *error)
{
    rt_engine *engine = rt_pipeline_engine(pipeline);
    rt_import *import = malloc(sizeof *import);
    if (!import) {
        rt_fail(error, RT_NO_MEMORY, "memory ran out");
        return NULL;
    }
    *import = (rt_import){
        .peer = rt_pipeline_op(pipeline)->peer,
        .attachment = pipeline->attachment,
        .name = name,
        .by_ipc = by_ipc,
        .gpu = by_ipc ? rt_pipeline_gpu(pipeline) : NULL,
        .memory.capacity = RT_CHUNK,
        .users = 1,
    };
    rt_unlock(engine);
    bool opened = by_ipc ? rt_gpu_import(import->gpu, &pipeline->handle, &import->memory, error)
                         : pipeline->link->table->pull->map(pipeline->link, name, &import->memory);
    rt_lock(engine);
    if (!opened) {
        free(import);
        return NULL;
    }
    rt_list_append(&engine->stager->imports, &import->of_stager);
    engine->stager->import_count++;
    return import;
}

/* With its pages locked here too, the GPU copies straight into the receiver's chunk. */
rt_import *rt_import_chunk(rt_pipeline *pipeline, uint64_t address)
{
    rt_import *import = find_import(pipeline, false, address)
                            ?: open_import(pipeline, false, address, &(rt_error){0});
    if (import && !import->gpu && rt_pipeline_op(pipeline)->layout.on_gpu)
        import->gpu = lock_pages(pipeline, import->memory);
    return import;
}

rt_import *rt_import_ipc(rt_pipeline *pipeline, rt_error *error)
{
    uint64_t id = pipeline->ipc_rbuf.rkey;
    return find_import(pipeline, true, id) ?: open_import(pipeline, true, id, error);
}

static void close_import(rt_stager *stager, rt_import *import)
{
    rt_list_remove(&import->of_stager);
    stager->import_count--;
    rt_unlock(stager->engine);
    if (import->gpu)
        (import->by_ipc ? rt_gpu_close_import : rt_gpu_unlock_pages)(import->gpu,
                                                                     import->memory.data);
    if (!import->by_ipc)
        munmap(import->memory.data, import->memory.capacity);
    free(import);
    rt_lock(stager->engine);
}

static bool is_due(const rt_stager *stager, const rt_import *import, double now)
{
    const rt_peer *peer = &stager->engine->peers[import->peer];
    return !import->users && (now >= import->kept_until || stager->import_count > MOST_IMPORTS ||
                              !peer->link || peer->attachments != import->attachment);
}

void rt_import_release(rt_stager *stager, rt_import *import, double lease)
{
    double now = rt_now();
    import->users--;
    import->kept_until = import->by_ipc ? fmax(import->kept_until, now + lease) : INFINITY;
    if (is_due(stager, import, now))
        close_import(stager, import);
}

double rt_imports_trim(rt_stager *stager)
{
    double now = rt_now();
    double next = stager->import_count ? now + trim_interval : INFINITY;
    RT_EACH (node, &stager->imports) {
        rt_import *import = RT_OWNER(node, rt_import, of_stager);
        if (is_due(stager, import, now))
            close_import(stager, import);
        else if (!import->users)
            next = rt_sooner(next, import->kept_until);
    }
    return next;
}

void rt_chunks_clear(rt_stager *stager)
{
    RT_EACH (node, &stager->imports)
        close_import(stager, RT_OWNER(node, rt_import, of_stager));
    RT_EACH (node, &stager->idle_chunks)
        free_chunk(stager->engine, RT_OWNER(node, rt_chunk, idle));
}
