/* An ofi lane as a source of the poller's: it sleeps on the provider's descriptor, or on a timer.
 */
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "transport/ofi/ofi.h"

/* The timer runs for an eighth of the time that the lane has been idle, within these bounds. */
static const double shortest_sleep = 20e-6;
static const double longest_sleep = 4e-3;

static rt_ofi_lane *lane_of(rt_source *source)
{
    return RT_OWNER(source, rt_ofi_lane, source);
}

static rt_event_kind poll_lane(rt_source *source, rt_event *event)
{
    rt_ofi_lane *self = lane_of(source);
    if (self->state != RT_OFI_STARTED)
        return RT_EVENT_NONE;
    rt_event_kind kind = rt_ofi_next_event(self, event);
    if (kind == RT_EVENT_FAILED)
        self->state = RT_OFI_ENDED;
    return kind;
}

/* A lane whose provider can be waited on may never need one. */
static bool open_timer(rt_ofi_lane *self)
{
    self->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (self->timer >= 0 && !rt_source_watch(&self->source, self->timer, EPOLLIN))
        rt_close(&self->timer);
    return self->timer >= 0;
}

static bool set_timer(rt_ofi_lane *self)
{
    if (self->timer < 0 && !open_timer(self))
        return false;
    double now = rt_now();
    self->last_busy = self->last_busy ?: now;
    double seconds = rt_sooner(shortest_sleep + (now - self->last_busy) / 8, longest_sleep);
    struct itimerspec once = {.it_value.tv_nsec = (long)(seconds * 1e9)};
    return timerfd_settime(self->timer, 0, &once, NULL) == 0;
}

static bool arm_lane(rt_source *source)
{
    rt_ofi_lane *self = lane_of(source);
    if (self->state != RT_OFI_STARTED)
        return true;
    if (rt_ofi_has_work(self))
        return false;
    int code = -FI_ENOSYS;
    if (self->wait_descriptor >= 0)
        code = fi_trywait(self->domain->fabric, &(struct fid *){&self->cq->fid}, 1);
    if (code == -FI_EAGAIN)
        return false;
    /* No event says that the provider would now take what it has refused. */
    bool is_posted = rt_list_empty(&self->queued) && rt_list_empty(&self->unposted);
    return (code == 0 && is_posted) || set_timer(self);
}

static void descriptor_ready(rt_source *source, int descriptor)
{
    rt_ofi_lane *self = lane_of(source);
    if (descriptor == self->timer)
        timerfd_settime(self->timer, 0, &(struct itimerspec){0}, NULL);
    else if (descriptor == self->lane.socket)
        rt_ofi_check_socket(self);
}

const rt_source_ops rt_ofi_source_ops = {
    .poll = poll_lane, .arm = arm_lane, .ready = descriptor_ready};
