/* What the engine has to tell its owner, queued so that it never calls out. */
#include <stdio.h>
#include <sys/eventfd.h>

#include "worker/lock.h"
#include "worker/report.h"

typedef struct queued_notice {
    rt_list queue;
    rt_notice notice;
} queued_notice;

void rt_notify(rt_engine *engine, rt_notice_kind kind, int peer, const char *text)
{
    queued_notice *queued = malloc(sizeof *queued);
    if (!queued)
        return;
    queued->notice.kind = kind;
    queued->notice.peer = peer;
    snprintf(queued->notice.text, sizeof queued->notice.text, "%s", text);
    if (rt_list_empty(&engine->notices))
        eventfd_write(engine->notice_eventfd, 1);
    rt_list_append(&engine->notices, &queued->queue);
}

int rt_engine_notice_descriptor(const rt_engine *engine)
{
    return engine->notice_eventfd;
}

bool rt_engine_next_notice(rt_engine *engine, rt_notice *notice)
{
    if (engine->inert)
        return false;
    rt_lock(engine);
    queued_notice *queued = RT_FIRST(&engine->notices, queued_notice, queue);
    bool found = queued != NULL;
    if (found) {
        *notice = queued->notice;
        rt_list_remove(&queued->queue);
        free(queued);
    }
    if (rt_list_empty(&engine->notices))
        eventfd_read(engine->notice_eventfd, &(eventfd_t){0});
    rt_unlock(engine);
    return found;
}

static void note_loss(rt_engine *engine, rt_peer *peer, rt_losses *losses, const rt_key *key,
                      const char *cause)
{
    char step[32] = "";
    if (losses->count++)
        return;
    if (key->has_step)
        snprintf(step, sizeof step, " (step %llu)", (unsigned long long)key->step);
    snprintf(losses->first, sizeof losses->first, "'%.*s'%s: %s",
             (int)rt_min(key->text.length, 120), key->text.data, step, cause);
    rt_peer_touch(engine, peer);
}

void rt_note_undelivered(rt_engine *engine, const rt_op *send)
{
    rt_peer *peer = rt_peer_at(engine, send->peer);
    note_loss(engine, peer, &peer->undelivered, &send->key,
              send->status == RT_CLOSED || !send->detail ? "this endpoint closed" : send->detail);
}

void rt_note_discarded(rt_protocol *protocol, int index, const rt_key *key)
{
    rt_engine *engine = RT_OWNER(protocol, rt_engine, mover.protocol);
    rt_peer *peer = rt_peer_at(engine, index);
    note_loss(engine, peer, &peer->discarded, key,
              protocol->closing ? "this endpoint closed"
                                : rt_member_parting(rt_member_at(protocol, index)));
}

static void report(rt_engine *engine, int peer, rt_losses *losses, const char *kind,
                   const char *fate)
{
    if (!losses->count)
        return;
    rt_error warning;
    rt_fail(&warning, RT_OK, "%zu %s tensor%s %s, beginning with %s", losses->count, kind,
            losses->count == 1 ? " was" : "s were", fate, losses->first);
    rt_notify(engine, RT_NOTICE_WARNING, peer, warning.text);
    losses->count = 0;
}

void rt_report_losses(rt_engine *engine, rt_peer *peer)
{
    report(engine, peer->link.peer, &peer->undelivered, "sent", "not delivered");
    /* More may arrive for as long as the link lasts. */
    if (!peer->link.lane)
        report(engine, peer->link.peer, &peer->discarded, "arrived", "never received");
}
