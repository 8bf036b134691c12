/* Attaches a peer's link, says goodbye on it, and drops it. */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>

#include "worker/engine.h"

/* A beat is skipped after other traffic, so silence lasts at most two of them. */
enum {
    BEATS_PER_TIMEOUT = 8
};

/* The peer names its own time-out, and must not keep this process spinning by it. */
static const double shortest_beat = 1e-3;

void rt_link_release(rt_link *link)
{
    if (--link->holds == 0)
        link->table->free(link);
}

static void count_link(rt_engine *engine, const rt_peer *peer, int change)
{
    engine->link_count += change;
    if (peer->same_host && peer->index != engine->options.rank)
        rt_cores_count_peer(&engine->cores, &peer->cpus, change);
}

rt_status rt_peer_attach(rt_engine *engine, rt_peer *peer, rt_link *link,
                         const rt_attachment *terms, rt_error *error)
{
    if (engine->closed || peer->link) {
        rt_link_close(link);
        return rt_fail(error, RT_CLOSED, "the endpoint is closed, or has this link already");
    }
    if (terms->restarted || !peer->attachments) {
        rt_member_of(engine, peer)->lead = terms->lead > 0 ? (uint32_t)terms->lead : 0;
        rt_member_of(engine, peer)->behind = terms->lead < 0;
    }
    rt_member_of(engine, peer)->kept_by_peer = terms->credits_kept;
    if (terms->restarted)
        rt_protocol_forget(&engine->protocol, peer->index, terms->reassigned);
    link->holds = 1;
    peer->link = link;
    peer->attachments++;
    peer->stats.transport = link->table->name;
    peer->same_host = terms->same_host;
    peer->cpus = rt_cores_read_mask(&engine->cores, terms->cpus);
    peer->beat_interval = fmax(terms->peer_timeout / BEATS_PER_TIMEOUT, shortest_beat);
    peer->last_heard = rt_now();
    peer->wanted = peer->failing = peer->said_last = peer->polled_for_room = false;
    count_link(engine, peer, 1);
    engine->next_tick = engine->next_beat = rt_sooner(engine->next_tick, peer->last_heard);
    rt_peer_wake(engine, peer);
    if (rt_peer_watch(engine, peer) &&
        rt_protocol_link(&engine->protocol, peer->index, link->eager_limit, terms->headers_seen))
        return RT_OK;
    rt_fail(error, RT_NO_MEMORY, "memory ran out, or it miscounts what it was sent");
    rt_peer_drop(engine, peer, RT_PEER_LOST, error->text);
    return RT_NO_MEMORY;
}

void rt_peer_want(rt_engine *engine, rt_peer *peer)
{
    rt_member *member = rt_member_of(engine, peer);
    if (member->state != RT_MEMBER_UNLINKED || peer->wanted || engine->protocol.closing)
        return;
    peer->wanted = true;
    member->unreachable = false;
    rt_notify(engine, RT_NOTICE_WANTED, peer->index, "%s", "");
}

void rt_peer_fail(rt_engine *engine, rt_peer *peer, const char *format, ...)
{
    if (peer->failing)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(peer->failure.text, sizeof peer->failure.text, format, arguments);
    va_end(arguments);
    peer->failing = true;
    rt_peer_wake(engine, peer);
}

void rt_peer_drop(rt_engine *engine, rt_peer *peer, rt_status status, const char *reason)
{
    rt_link *link = peer->link;
    bool left = rt_member_of(engine, peer)->state == RT_MEMBER_LEAVING;
    if (left && strcmp(reason, RT_HUNG_UP) == 0)
        reason = "it closed its endpoint";
    rt_expect_delay();
    if (link->table->fence)
        link->table->fence(link);
    rt_peer_unwatch(engine, peer);
    /* Closing would not do: a job, or a forked child, may still hold the socket. */
    shutdown(link->descriptors[0], SHUT_RDWR);
    rt_protocol_lose(&engine->protocol, peer->index, status, reason);
    if (rt_member_of(engine, peer)->state == RT_MEMBER_UNLINKED)
        rt_notify(engine, RT_NOTICE_REOPENING, peer->index, "%s", "");
    else if (status != RT_CLOSED && !peer->said_last && peer->index != engine->options.rank)
        rt_notify(engine, left ? RT_NOTICE_LEFT : RT_NOTICE_LOST, peer->index, "%s", reason);

    rt_outbox_clear(peer);
    rt_inbox_clear(peer);
    rt_peer_rest(engine, peer);
    peer->cancel_pending_since = 0;
    peer->stats.bytes_staged += link->staged;
    peer->link = NULL;
    count_link(engine, peer, -1);
    rt_link_release(link);
    rt_peer_touch(engine, peer);
    rt_wake_waiters(engine, NULL);
}

/*
 * The side that stays is the one that hangs up, which tells the leaver that all has been read.
 * It first sees its own sends complete, as their acknowledgements may trail the last GOODBYE.
 */
void rt_peer_part(rt_engine *engine, rt_peer *peer)
{
    rt_protocol *protocol = &engine->protocol;
    bool finished = rt_member_of(engine, peer)->finished;
    if (!(finished || protocol->closing) || rt_protocol_busy(protocol, peer->index))
        return;
    if (finished) {
        rt_peer_fail(engine, peer, "it closed its endpoint");
    } else if (!peer->said_last) {
        peer->said_last = true;
        rt_protocol_finish(protocol, peer->index);
    }
}
