/* Publishes a source for the receiver to read, and reads what a sender has published. */
#include <errno.h>

#include "memory/copy_threads.h"
#include "worker/engine.h"

enum {
    /* Long enough for each thread that shares it to have huge pages to itself. */
    READ_SLICE = 8 << 20,
    /* NumPy asks for huge pages from 4 MiB, but an array's two ends stay on small ones. */
    ON_HUGE_PAGES = 16 << 20,
};

/*
 * Reading a process pins its pages one by one. With small pages that takes longer than a copy
 * through the ring, where the sender's core does half the work.
 */
rt_path rt_path_to_offer(const rt_engine *engine, const rt_link *link, uint64_t size)
{
    uint64_t worth_reading = engine->cores.spare ? RT_WORTH_SHARING : ON_HUGE_PAGES;
    bool stream = size < worth_reading && engine->cores.suffice && !link->same_process;
    return link->best_path == RT_PATH_READ && stream ? RT_PATH_MAP : link->best_path;
}

static bool publish(rt_link *link, rt_op *send)
{
    const rt_layout *source = &send->layout;
    return link->table->pull && rt_layout_is_flat(source) && !source->on_gpu &&
           link->table->pull->publish(link, send->number, source->flat,
                                      rt_transfer_of(send)->region, &send->rbuf);
}

void rt_ops_route(rt_protocol *protocol, rt_op *send)
{
    rt_link *link = rt_engine_of(protocol)->peers[send->peer].link;
    rt_path path = send->rbuf.path;
    bool possible = send->layout.size > 0 &&
                    (rt_path_is_pulled(path) ? publish(link, send)
                                             : path == link->best_path || path == RT_PATH_PACED);
    if (!possible)
        send->rbuf.path = RT_PATH_STREAM;
    if (rt_path_is_pulled(send->rbuf.path))
        rt_engine_of(protocol)->large_published += send->layout.size >= RT_WORTH_SHARING;
}

rt_status rt_ops_retract(rt_protocol *protocol, rt_op *send, bool force)
{
    rt_link *link = rt_engine_of(protocol)->peers[send->peer].link;
    rt_status outcome = link->table->pull->retract(link, send->number, &send->rbuf, force);
    if (outcome != RT_PENDING)
        rt_engine_of(protocol)->large_published -= send->layout.size >= RT_WORTH_SHARING;
    return outcome;
}

static bool advance(rt_link *link, const rt_rdesc *rdesc, rt_claim from, rt_claim to)
{
    return link->table->pull->advance(link, rdesc->number, &rdesc->rbuf, from, to);
}

static bool is_retracted(rt_link *link, const rt_rdesc *rdesc)
{
    return !advance(link, rdesc, RT_CLAIM_READING, RT_CLAIM_READING);
}

static int read_slice(rt_engine *engine, rt_job *job, rt_rdesc *rdesc)
{
    rt_layout target;
    if (!rt_rdesc_target(rdesc, &target)) {
        job->offset = rdesc->size;
        return 0;
    }
    rt_read read = {
        .rbuf = rdesc->rbuf,
        .target = target.flat,
        .offset = job->offset,
        .length = rt_min(rdesc->size - job->offset, READ_SLICE),
        .burst = rt_member_at(&engine->protocol, job->peer)->arriving,
        .spare_cores = engine->cores.spare,
        .may_take_senders_core = engine->cores.suffice && engine->cores.rivals,
    };
    rdesc->started = true;
    rt_job_hold(job, rdesc);
    rt_unlock(engine);
    int code = job->link->table->pull->read(job->link, &read);
    rt_lock(engine);
    rt_job_unhold(job);
    job->offset += read.length;
    return code;
}

/* Where the claim has been retracted, a WITHDRAW or the link's end follows and ends the receive. */
static bool pull_slice(rt_engine *engine, rt_job *job)
{
    rt_peer *peer = &engine->peers[job->peer];
    rt_rdesc *rdesc = rt_job_rdesc(engine, job);
    if (!rdesc ||
        (job->offset == 0 && !advance(job->link, rdesc, RT_CLAIM_PUBLISHED, RT_CLAIM_READING)))
        return true;
    int code = read_slice(engine, job, rdesc);
    /* A sender that has retracted may have freed the memory, so a failed read is no fault then. */
    if (!(rdesc = rt_job_rdesc(engine, job)) || is_retracted(job->link, rdesc))
        return true;
    if (code == ESRCH)
        rt_peer_fail(engine, peer, "%s", RT_HUNG_UP);
    else if (code)
        rt_peer_fail(engine, peer, "its memory could not be read: %s", strerror(code));
    else if (job->offset < rdesc->size)
        return false;
    else if (advance(job->link, rdesc, RT_CLAIM_READING, RT_CLAIM_DELIVERED))
        rt_inbox_landed(engine, peer, rdesc);
    return true;
}

void rt_ops_pull(rt_protocol *protocol, int peer, rt_rdesc *rdesc)
{
    rt_engine *engine = rt_engine_of(protocol);
    if (!rt_job_for_rdesc(engine, peer, rdesc, pull_slice))
        rt_peer_fail(engine, &engine->peers[peer], "there was no memory to read from it");
}
