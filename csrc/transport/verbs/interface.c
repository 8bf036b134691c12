/* Opens and closes interfaces, and finds each lane one whose queues have room for it. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#include "transport/verbs/verbs.h"

enum {
    MAX_SRQ = 4095,
    /* Once a worker's slots come to this, each further lane adds the least that it can. */
    BUDGET = 64 << 20,
    SHARE_OF_WHAT_IS_LEFT = 16,
};

static rt_verbs_interface *as_verbs(rt_list *node)
{
    rt_verbs_interface *interface = RT_OWNER(node, rt_verbs_interface, base.of_poller);
    return interface->base.transport == &rt_verbs_transport ? interface : NULL;
}

static uint64_t budget_left(rt_poller *poller)
{
    uint64_t used = 0;
    RT_EACH (node, &poller->interfaces)
        used += as_verbs(node) ? (uint64_t)as_verbs(node)->slot_count * RT_VERBS_SLOT : 0;
    return BUDGET - rt_min(used, BUDGET);
}

/* Each lane takes a share of what is left of the budget and of 'ulimit -l', so that many fit. */
static void size_lane(rt_qp *qp, const rt_verbs_interface *interface, uint64_t lockable)
{
    const struct ibv_device_attr *limits = &interface->device->limits;
    uint64_t affordable = lockable / SHARE_OF_WHAT_IS_LEFT / (3 * RT_VERBS_SLOT / 2);
    uint64_t wanted = rt_min((uint64_t)qp->options.queue_depth,
                             rt_min((uint64_t)limits->max_qp_wr, (uint64_t)limits->max_cqe / 2));
    uint64_t share = rt_min(wanted, affordable);
    if (interface->srq)
        share = rt_min(share, interface->srq_capacity / 2);
    qp->share = (uint32_t)rt_max(share, RT_VERBS_MIN_DEPTH);
    /* The card's own send queue is locked memory too, though far less of it. */
    qp->depth = (uint32_t)rt_max(rt_min(wanted, 8 * qp->share), RT_VERBS_MIN_DEPTH);
}

/* A failure flushes every work request, signalled or not, so each needs a completion entry. */
static uint32_t entries_of(const rt_qp *qp, const rt_verbs_interface *interface)
{
    return qp->depth + (interface->srq ? 0 : qp->share);
}

static bool fit_completion_queue(rt_verbs_interface *interface, uint32_t entries)
{
    uint32_t most = (uint32_t)interface->device->limits.max_cqe;
    int roomy = (int)rt_min(entries + entries / 2, most);
    if (!interface->cq)
        interface->cq =
            rt_ibv.create_cq(interface->device->context, roomy, NULL, interface->channel, 0);
    else if (entries > (uint32_t)interface->cq->cqe && entries <= most)
        rt_ibv.resize_cq(interface->cq, roomy);
    return interface->cq && entries <= (uint32_t)interface->cq->cqe;
}

static bool admit(rt_verbs_interface *interface, rt_qp *qp, uint64_t lockable)
{
    rt_alarms_catch_up(interface);
    size_lane(qp, interface, lockable);
    uint32_t entries = interface->promised + entries_of(qp, interface);
    /* A peer that stops inside a frame holds one shared receive, so there must be more. */
    if (interface->broken ||
        (interface->srq && 2 * (uint32_t)interface->references >= interface->srq_capacity) ||
        !fit_completion_queue(interface, entries))
        return false;
    interface->promised = entries;
    interface->references++;
    qp->interface = interface;
    qp->lane.source = &interface->base.source;
    /* No manual says that a request for notification outlasts resizing. */
    interface->armed = false;
    rt_source_activate(qp->lane.source);
    return true;
}

static void open_shared_queue(rt_verbs_interface *interface)
{
    const struct ibv_device_attr *limits = &interface->device->limits;
    uint64_t capacity = rt_min(rt_min(MAX_SRQ, rt_memlock_read().left / RT_VERBS_SLOT),
                               rt_min((uint64_t)limits->max_srq_wr, (uint64_t)limits->max_cqe / 2));
    struct ibv_srq_init_attr request = {.attr = {.max_wr = (uint32_t)capacity, .max_sge = 1}};
    if (limits->max_srq > 0 && capacity >= 2 * RT_VERBS_MIN_DEPTH &&
        (interface->srq = rt_ibv.create_srq(interface->device->protection, &request)))
        interface->promised = interface->srq_capacity = (uint32_t)capacity;
}

/* If a queue pair could only be reset, the driver refuses all three, and they stay. */
static void close_interface(rt_verbs_interface *interface)
{
    if (interface->channel)
        rt_source_unwatch(&interface->base.source, interface->channel->fd);
    rt_source_unwatch(&interface->base.source, interface->alarm_descriptor);
    rt_close(&interface->alarm_descriptor);
    rt_source_remove(&interface->base.source);
    rt_list_remove(&interface->base.of_poller);
    if (interface->srq)
        rt_ibv.destroy_srq(interface->srq);
    if (interface->cq)
        rt_ibv.destroy_cq(interface->cq);
    if (interface->channel)
        rt_ibv.destroy_comp_channel(interface->channel);
    rt_slots_free(interface);
    free(interface);
}

rt_status rt_qp_join(rt_qp *qp, rt_poller *poller, rt_device *device, rt_error *error)
{
    uint64_t lockable = rt_min(rt_memlock_read().left, budget_left(poller));
    RT_EACH (node, &poller->interfaces) {
        rt_verbs_interface *open = as_verbs(node);
        if (open && open->device == device && admit(open, qp, lockable))
            return RT_OK;
    }
    /* The device's first, or one more because the card's queues can grow no further. */
    rt_verbs_interface *interface = malloc(sizeof *interface);
    if (!interface)
        return rt_fail(error, RT_NO_MEMORY, "no memory for a link");
    *interface = (rt_verbs_interface){.base.transport = &rt_verbs_transport, .device = device};
    interface->alarms_seen = device->alarms_begun;
    interface->alarm_descriptor = fcntl(device->context->async_fd, F_DUPFD_CLOEXEC, 0);
    rt_list_init(&interface->lanes);
    rt_list_init(&interface->ready);
    rt_list_init(&interface->spare);
    rt_list_init(&interface->posted);
    rt_list_append(&poller->interfaces, &interface->base.of_poller);
    rt_source_add(poller, &interface->base.source, &rt_verbs_source_ops);
    open_shared_queue(interface);
    if ((interface->channel = rt_ibv.create_comp_channel(device->context)) &&
        fcntl(interface->channel->fd, F_SETFL, O_NONBLOCK) == 0 &&
        rt_source_watch(&interface->base.source, interface->channel->fd, EPOLLIN) &&
        rt_source_watch(&interface->base.source, interface->alarm_descriptor, EPOLLIN) &&
        admit(interface, qp, lockable))
        return RT_OK;
    rt_device_refused(device, errno, "a completion queue", error);
    close_interface(interface);
    return RT_UNAVAILABLE;
}

void rt_qp_leave(rt_qp *qp)
{
    qp->interface->promised -= entries_of(qp, qp->interface);
    if (--qp->interface->references == 0)
        close_interface(qp->interface);
}
