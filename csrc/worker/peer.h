/* The traffic with peers. These hold the lock from start to end. */
#ifndef RT_WORKER_PEER_H
#define RT_WORKER_PEER_H

#include "worker/engine.h"

/* peer.c */
/* Returns its index, or -1 without memory. */
int rt_peer_add(rt_engine *engine);
rt_status rt_peer_attach(rt_engine *engine, rt_peer *peer, rt_lane *lane,
                         const rt_attachment *terms, rt_error *error);
void rt_peer_want(rt_engine *engine, rt_peer *peer);
/* Safe inside the protocol: the link is dropped once its lane has been polled. */
void rt_peer_fail(rt_engine *engine, rt_peer *peer, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void rt_peer_drop(rt_engine *engine, rt_peer *peer, rt_status status, const char *reason);
/* Takes the next step of either side's goodbye. */
void rt_peer_part(rt_engine *engine, rt_peer *peer);

static inline bool rt_peer_is_failing(const rt_peer *peer)
{
    return !rt_list_empty(&peer->failing);
}

/* timer.c */
/* How long a peer may ignore a CANCEL before its link is cut to free the user's memory. */
double rt_patience(const rt_engine *engine);
void rt_tick(rt_engine *engine, double now);
/* Starts the clocks of the peer's unanswered CANCELs, and of transfers that were just aborted. */
void rt_track_pending_cancels(rt_engine *engine, rt_peer *peer);
/* Whether it has stopped answering. To be asked every 0.1 s or so. */
bool rt_peer_has_stalled(rt_engine *engine, rt_peer *peer);
/* Whether it was asked to end, and its peer has. */
bool rt_has_stalled(rt_engine *engine, const rt_op *op);
/* Ends such a one, or in time cuts its link. */
void rt_stop_stalled(rt_engine *engine, rt_payload *payload);

/* outbox.c */
void rt_outbox_emit(rt_protocol *protocol, int peer, const rt_message *message,
                    const rt_layout *payload);
/*
 * Lets pipelines take their steps, and sends what is queued. It follows whatever called the
 * protocol or the payload layer, before the lock is released. True if anything went.
 */
bool rt_flush(rt_engine *engine);

/* inbox.c. Handles a source's events, which may drop peers. True if anything came. */
bool rt_inbox_poll(rt_engine *engine, rt_source *source, double now);

#endif
