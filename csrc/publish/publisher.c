/* Listens for readers, and begins a session for each. */
#include "publish/publisher.h"

#include "worker/ending.h"
#include "worker/peer.h"

/*
 * A session takes the receive over as soon as it has matched, so that a reader that stops in the
 * middle of its OPEN delays no other. Returns whether what it matched has left the queue.
 */
static bool take_opening(rt_publisher *publisher, rt_transfer *receive)
{
    int index = receive->payload.op.peer;
    if (index != RT_ANY_PEER && receive->status != RT_NO_MEMORY) {
        rt_session_begin(publisher, receive);
        return true;
    }
    rt_transfer_free(receive);
    rt_peer *peer = index == RT_ANY_PEER ? NULL : rt_peer_at(publisher->engine, index);
    if (!peer || !peer->link.lane)
        return false;
    /* At once, since the message would stay ahead of every other reader's. */
    rt_peer_drop(publisher->engine, peer, RT_PEER_LOST,
                 "there was no memory for the message that opened its fetch");
    return true;
}

static bool is_unmatched(const rt_transfer *receive)
{
    return rt_is_pending(receive) && receive->payload.op.peer == RT_ANY_PEER;
}

/* Returns the receive, which may have ended. NULL without memory. */
static rt_transfer *post_opening(rt_publisher *publisher)
{
    rt_draft draft;
    rt_error error;
    if (rt_draft_open(&draft, publisher->engine, false, RT_ANY_PEER, &rt_open_key, NULL, NULL,
                      &error))
        return NULL;
    rt_transfer *receive = draft.transfer;
    receive->unlisted = true;
    rt_draft_post(&draft, &publisher->listener, &error);
    return receive;
}

/* It ends when a new receive fails at once, as when no peer is left. The next OPEN begins it. */
static void listen_for_readers(rt_job *job)
{
    rt_publisher *publisher = RT_OWNER(job, rt_publisher, listener);
    for (bool is_new = false; !is_unmatched(publisher->opening); is_new = true) {
        bool taken = publisher->opening && take_opening(publisher, publisher->opening);
        if (is_new && !taken) {
            publisher->opening = NULL;
            rt_job_end(job);
            return;
        }
        publisher->opening = post_opening(publisher);
    }
}

rt_publisher *rt_publisher_open(rt_engine *engine)
{
    rt_publisher *publisher = calloc(1, sizeof *publisher);
    if (!publisher)
        return NULL;
    publisher->engine = engine;
    publisher->listener.step = listen_for_readers;
    rt_list_init(&publisher->idle);
    rt_job_serve(engine, &publisher->listener, &rt_open_key);
    return publisher;
}

void rt_publisher_free(rt_publisher *publisher)
{
    if (!publisher || publisher->engine->inert)
        return;
    rt_series_free_all(publisher);
    free(publisher->sessions);
    free(publisher);
}
