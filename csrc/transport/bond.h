/*
 * A bond is a lane made of several, on one or more cards. It stripes puts over them. With more than
 * one card it also survives the loss of any lane but the last, and connects lost ones again.
 */
#ifndef RT_TRANSPORT_BOND_H
#define RT_TRANSPORT_BOND_H

#include "transport/poller.h"

/* As rt_lane_bond. */
rt_lane *rt_bond_open(rt_lane *const *lanes, const int *rails, int count, int active, bool calling,
                      rt_error *error);
/* Turns an event of a bonded lane into its bond's. What the bond keeps becomes RT_EVENT_ROOM. */
rt_event_kind rt_bond_translate(rt_event_kind kind, rt_event *event);
/* Of a bond, or of any other lane. Returns how many cards it has. */
int rt_lane_rail_stats(const rt_lane *lane, rt_rail_stats stats[RT_MAX_RAILS]);

/* A source's next event, as its lane's user is to see it. */
static inline rt_event_kind rt_source_poll(rt_source *source, rt_event *event)
{
    /* A bond may have fenced the lane that is this source. */
    rt_event_kind kind = source->added ? source->ops->poll(source, event) : RT_EVENT_NONE;
    return kind != RT_EVENT_NONE && event->lane->bonded ? rt_bond_translate(kind, event) : kind;
}

#endif
