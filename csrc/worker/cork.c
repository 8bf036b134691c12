/*
 * In a burst of calls that do not wait, small messages share a system call or a doorbell. They go
 * at the next flush, which any wait makes, and a timer sees to it that one comes soon.
 */
#include <math.h>
#include <sys/timerfd.h>

#include "worker/progress.h"

enum {
    SENT_AT_ONCE = 4,
    MOST_CALLS = 32,
    MOST_BYTES = 60 << 10,
};

static const double burst_gap = 25e-6;
static const double longest_delay = 200e-6;

bool rt_cork_wanted(rt_engine *engine, const rt_peer *peer, double now)
{
    rt_cork *cork = &engine->cork;
    cork->burst = now - cork->last_call < burst_gap ? cork->burst + 1 : 0;
    cork->last_call = now;
    return cork->burst >= SENT_AT_ONCE && peer->link.lane && peer->link.lane->can.batches &&
           !engine->callers.polling;
}

void rt_cork_hold(rt_engine *engine, rt_transfer *send)
{
    rt_list_append(&engine->cork.sends, &send->corked);
    engine->cork.bytes += send->payload.op.size;
}

/* Setting a timer costs as much as several calls, so one that is not due yet is left alone. */
static bool set_timer(rt_cork *cork)
{
    if (cork->due - cork->last_call > longest_delay / 4)
        return true;
    struct itimerspec delay = {.it_value.tv_nsec = lround(longest_delay * 1e9)};
    cork->due = cork->last_call + longest_delay;
    return timerfd_settime(cork->timer, 0, &delay, NULL) == 0;
}

void rt_cork_unlock(rt_engine *engine)
{
    rt_cork *cork = &engine->cork;
    if (rt_list_empty(&engine->dirty) || !rt_list_empty(&engine->mover.due) ||
        cork->bytes >= MOST_BYTES || ++cork->calls >= MOST_CALLS) {
        rt_flush_and_unlock(engine);
        return;
    }
    /* In this order: a timer that expires from here on finds the flag set. */
    cork->closed = true;
    cork->last_call = rt_now();
    if (set_timer(cork))
        pthread_mutex_unlock(&engine->lock);
    else
        rt_flush_and_unlock(engine);
}
