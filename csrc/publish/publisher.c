/* Listens for readers, and begins a session for each. */
#include "publish/publisher.h"

#include "worker/ending.h"
#include "worker/peer.h"

/* Whether the listener's receive used up a message, or the place of a lost one. */
static bool take_opening(rt_publisher *publisher, const rt_transfer *receive)
{
    const rt_op *op = &receive->payload.op;
    rt_note note;
    rt_bytes body;
    if (rt_note_read(receive, &note, &body) && note.type == RT_NOTE_OPEN)
        rt_session_begin(publisher, op->peer, note.number);
    else if (op->status == RT_OK)
        rt_peer_fail(publisher->engine, rt_peer_at(publisher->engine, op->peer),
                     "it opened a fetch with a malformed message");
    return op->status == RT_OK || op->status == RT_WITHDRAWN || op->arrival;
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
    for (bool is_new = false; !rt_is_pending(publisher->opening); is_new = true) {
        rt_transfer *ended = publisher->opening;
        bool taken = ended && take_opening(publisher, ended);
        if (ended)
            rt_transfer_free(ended);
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
