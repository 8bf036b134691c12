/* What the engine has to tell its owner, queued so that it never calls out. */
#include <stdarg.h>
#include <stdio.h>

#include "engine/engine.h"

typedef struct queued_notice {
    rt_list queue;
    rt_notice notice;
} queued_notice;

void rt_notify(rt_engine *engine, rt_notice_kind kind, int peer, const char *format, ...)
{
    queued_notice *queued = malloc(sizeof *queued);
    if (!queued)
        return;
    queued->notice.kind = kind;
    queued->notice.peer = peer;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(queued->notice.text, sizeof queued->notice.text, format, arguments);
    va_end(arguments);
    if (rt_list_empty(&engine->notices))
        rt_ring(engine->notice_bell);
    rt_list_append(&engine->notices, &queued->queue);
}

int rt_engine_notice_descriptor(const rt_engine *engine)
{
    return engine->notice_bell;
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
        rt_silence(engine->notice_bell);
    rt_unlock(engine);
    return found;
}

/* Such sends fail by the thousand, so they are counted and reported together. */
void rt_note_undelivered(rt_engine *engine, const rt_op *send)
{
    rt_peer *peer = &engine->peers[send->peer];
    char step[32] = "";
    if (peer->undelivered++)
        return;
    if (send->key.has_step)
        snprintf(step, sizeof step, " (step %llu)", (unsigned long long)send->key.step);
    snprintf(peer->first_undelivered, sizeof peer->first_undelivered, "'%.*s'%s: %s",
             (int)rt_min(send->key.text.length, 120), send->key.text.data, step,
             send->status == RT_CLOSED || !send->detail ? "this endpoint closed" : send->detail);
    rt_peer_touch(engine, peer);
}

void rt_report_undelivered(rt_engine *engine, rt_peer *peer)
{
    if (peer->undelivered)
        rt_notify(engine, RT_NOTICE_WARNING, peer->index,
                  "%zu sent tensor%s not delivered, beginning with %s", peer->undelivered,
                  peer->undelivered == 1 ? " was" : "s were", peer->first_undelivered);
    peer->undelivered = 0;
}
