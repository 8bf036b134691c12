/*
 * Asynchronous events are the only sign of a broken queue, and of some errors of a responder. They
 * come for the whole device, so the worker that reads one notes it there, without a lock.
 */
#include <errno.h>

#include "transport/verbs/verbs.h"

/* A note is 16 bits of its number, the event's type, and 40 bits that tell what it is about. */
static const uint64_t subject_mask = ((uint64_t)1 << 40) - 1;

static uint64_t subject_of(const void *queue)
{
    return (uintptr_t)queue >> 4 & subject_mask;
}

static bool is_about_qp(enum ibv_event_type type)
{
    return type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
           type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_QP_LAST_WQE_REACHED;
}

static bool is_about_port(enum ibv_event_type type)
{
    return type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_PORT_ACTIVE;
}

static void note_port(rt_verbs_interface *interface, uint64_t port, bool down)
{
    RT_EACH (node, &interface->lanes) {
        rt_qp *qp = RT_OWNER(node, rt_qp, of_interface);
        if ((uint64_t)qp->options.port != port)
            continue;
        qp->lane.port_down = down;
        qp->refused = qp->has_room = true;
        rt_qp_make_ready(qp);
    }
}

static void handle(rt_verbs_interface *interface, enum ibv_event_type type, uint64_t subject)
{
    const char *name = rt_ibv.event_type_str(type);
    rt_entry *entry = is_about_qp(type) ? rt_table_find(&interface->by_number, subject) : NULL;
    if (entry) {
        rt_qp *qp = RT_OWNER(entry, rt_qp, by_number);
        qp->flushed |= type == IBV_EVENT_QP_LAST_WQE_REACHED;
        qp->alarm = qp->alarm ?: name;
        rt_qp_make_ready(qp);
    } else if (type == IBV_EVENT_DEVICE_FATAL ||
               (type == IBV_EVENT_CQ_ERR && subject == subject_of(interface->cq)) ||
               (type == IBV_EVENT_SRQ_ERR && subject == subject_of(interface->srq))) {
        rt_verbs_fail_all(interface, "a queue broke", name);
    }
    if (is_about_port(type))
        note_port(interface, subject, type == IBV_EVENT_PORT_ERR);
}

void rt_alarms_catch_up(rt_verbs_interface *interface)
{
    rt_device *device = interface->device;
    uint64_t begun = device->alarms_begun;
    if (begun - interface->alarms_seen > RT_VERBS_ALARMS)
        interface->alarms_seen = begun - RT_VERBS_ALARMS;
    while (interface->alarms_seen < begun) {
        uint64_t note = device->alarms[interface->alarms_seen % RT_VERBS_ALARMS];
        /* Another thread is about to write it. */
        if (note >> 48 != (uint16_t)(interface->alarms_seen + 1))
            return;
        interface->alarms_seen++;
        handle(interface, (enum ibv_event_type)(note >> 40 & 0xff), note & subject_mask);
    }
}

void rt_alarms_read(rt_verbs_interface *interface)
{
    rt_device *device = interface->device;
    struct ibv_async_event event;
    while (rt_ibv.get_async_event(device->context, &event) == 0) {
        uint64_t subject = is_about_qp(event.event_type)     ? event.element.qp->qp_num
                           : is_about_port(event.event_type) ? (uint8_t)event.element.port_num
                                                             : subject_of(event.element.cq);
        uint64_t number = device->alarms_begun++;
        device->alarms[number % RT_VERBS_ALARMS] =
            (number + 1) << 48 | (uint64_t)event.event_type << 40 | subject;
        rt_ibv.ack_async_event(&event);
        rt_alarms_catch_up(interface);
    }
    /* The descriptors of a removed device stay ready for ever, and a bond keeps its lanes. */
    if (errno == EIO) {
        rt_source_unwatch(&interface->base.source, interface->alarm_descriptor);
        rt_source_unwatch(&interface->base.source, interface->channel->fd);
        rt_verbs_fail_all(interface, "the device failed", "it has been removed");
    }
    rt_alarms_catch_up(interface);
}
