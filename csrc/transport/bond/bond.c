/* Makes and ends a bond, and gives its events. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "transport/bond/state.h"

enum {
    /* One idle poll proves nothing: a source may be shared, or take in a little at a time. */
    QUIET_POLLS = 64
};

static rt_bond *bond_of(rt_source *source)
{
    return RT_OWNER(source, rt_bond, source);
}

/* ---- Room ---- */

bool rt_bond_flush(rt_lane *lane)
{
    rt_bond *bond = rt_bond_of(lane);
    if (rt_bond_fails_over(bond)) {
        rt_bond_report_landed(bond);
        rt_bond_send_frames(bond);
        rt_bond_retry_puts(bond);
    }
    bool flushed = rt_list_empty(&bond->unsent);
    lane->staged = bond->copied;
    RT_EACH_BONDED (each, bond) {
        if (each->state == RT_BONDED_UP)
            flushed &= each->lane->transport->flush(each->lane);
        lane->staged += each->lane->staged;
    }
    bond->refused |= !flushed;
    return flushed;
}

bool rt_bond_refuse(rt_bond *bond)
{
    bond->refused = true;
    rt_source_activate(&bond->source);
    rt_bond_flush(&bond->lane);
    return false;
}

void rt_bond_make_room(rt_bond *bond)
{
    bond->has_room |= bond->refused;
    if (bond->has_room)
        rt_source_activate(&bond->source);
}

/* ---- Ending ---- */

static void expect(rt_source *source)
{
    RT_EACH_BONDED (each, bond_of(source)) {
        if (each->state == RT_BONDED_UP)
            rt_source_activate(each->lane->source);
    }
}

void rt_bond_end(rt_bond *bond, const char *cause)
{
    if (bond->ending)
        return;
    bond->ending = true;
    rt_fail(&bond->lane.failure, RT_PEER_LOST, "%s", cause);
    rt_source_unwatch(&bond->source, bond->lane.socket);
    rt_source_activate(&bond->source);
}

static void fence_lanes(rt_bond *bond)
{
    bond->failed = true;
    RT_EACH_BONDED (each, bond) {
        each->lane->transport->fence(each->lane);
        each->state = RT_BONDED_FENCED;
    }
}

bool rt_bond_fail(rt_bond *bond, const char *cause)
{
    rt_bond_end(bond, cause);
    fence_lanes(bond);
    return false;
}

static bool has_read_all(rt_bond *bond)
{
    expect(&bond->source);
    return bond->failed || ++bond->quiet_polls > QUIET_POLLS ||
           ++bond->ending_polls > QUIET_POLLS * QUIET_POLLS;
}

/* The peer answers by ending its side, which the socket tells of unless its cable is down. */
static bool hang_up(rt_lane *lane)
{
    rt_bond *bond = rt_bond_of(lane);
    if (!rt_bond_fails_over(bond))
        return rt_bond_flush(lane);
    if (!bond->lingering) {
        bond->lingering = 1;
        rt_bond_tell(bond, RT_BOND_END, bond->lanes, (rt_bytes){0});
    }
    rt_bond_flush(lane);
    return false;
}

/* ---- Events ---- */

static rt_event_kind translate(rt_bonded *from, rt_event_kind kind, rt_event *event)
{
    rt_bond *bond = from->bond;
    if (kind == RT_EVENT_FAILED) {
        rt_bonded_lose(from, from->lane->failure.text);
        return RT_EVENT_NONE;
    }
    if (kind == RT_EVENT_ROOM) {
        from->refused = false;
        rt_bonded_check_port(from);
        rt_bond_make_room(bond);
        return RT_EVENT_NONE;
    }
    bond->quiet_polls = 0;
    rt_bonded_on_heard(from);
    if (kind == RT_EVENT_PUT_DONE)
        return rt_bond_on_put_done(from, event) ? kind : RT_EVENT_NONE;
    if (!rt_bond_fails_over(bond))
        return kind;
    if (kind == RT_EVENT_FRAME)
        return rt_bond_on_frame(from, event) ? kind : RT_EVENT_NONE;
    rt_bond_note_landed(from, event->frame.tag);
    return kind;
}

rt_event_kind rt_bond_translate(rt_event_kind kind, rt_event *event)
{
    rt_bonded *from = event->lane->bonded;
    rt_bond *bond = from->bond;
    kind = translate(from, kind, event);
    event->lane = &bond->lane;
    if (kind != RT_EVENT_NONE)
        return kind;
    rt_bond_flush(&bond->lane);
    return RT_EVENT_ROOM;
}

static rt_rail *unreported(rt_bond *bond)
{
    for (rt_rail *rail = bond->rails; rail < bond->rails + bond->rail_count; rail++) {
        if (rail->down != rail->reported_down)
            return rail;
    }
    return NULL;
}

static rt_event_kind report(rt_bond *bond, rt_rail *rail, rt_event *event)
{
    rail->reported_down = rail->down;
    if (rail->down)
        rt_fail(&bond->news, RT_OK, "%s is down, and the other cards take over: %s", rail->device,
                rail->cause);
    else
        rt_fail(&bond->news, RT_OK, "%s is in use again", rail->device);
    event->data = bond->news.text;
    return rail->down ? RT_EVENT_RAIL_DOWN : RT_EVENT_RAIL_UP;
}

static rt_event_kind poll_bond(rt_source *source, rt_event *event)
{
    rt_bond *bond = bond_of(source);
    *event = (rt_event){.lane = &bond->lane};
    if (bond->report_count)
        rt_bond_flush(&bond->lane);
    if (rt_bond_next_finished(bond, event))
        return RT_EVENT_PUT_DONE;
    if (bond->ending)
        return has_read_all(bond) ? RT_EVENT_FAILED : RT_EVENT_NONE;
    rt_rail *rail = unreported(bond);
    if (rail)
        return report(bond, rail, event);
    if (!bond->has_room)
        return RT_EVENT_NONE;
    bond->has_room = bond->refused = false;
    return RT_EVENT_ROOM;
}

static bool arm(rt_source *source)
{
    rt_bond *bond = bond_of(source);
    return !bond->has_room && !bond->ending && !bond->report_count &&
           rt_list_empty(&bond->finished) && !unreported(bond);
}

static void ready(rt_source *source, int descriptor)
{
    rt_bond *bond = bond_of(source);
    if (bond->ending || rt_lane_drain_socket(&bond->lane))
        return;
    rt_error cause = bond->lane.failure;
    /* The socket's own cable may be the one that is down. */
    if (rt_bond_fails_over(bond) && strcmp(cause.text, RT_HUNG_UP) != 0)
        rt_source_unwatch(source, descriptor);
    else
        rt_bond_end(bond, cause.text);
}

int rt_lane_rail_stats(const rt_lane *lane, rt_rail_stats stats[RT_MAX_RAILS])
{
    if (lane->device) {
        stats[0] = (rt_rail_stats){.up = !lane->port_down, .bytes_sent = lane->sent};
        snprintf(stats[0].device, sizeof stats[0].device, "%s", lane->device);
        return 1;
    }
    if (lane->transport->flush != rt_bond_flush)
        return 0;
    rt_bond *bond = rt_bond_of((rt_lane *)lane);
    for (int index = 0; index < bond->rail_count; index++) {
        const rt_rail *rail = &bond->rails[index];
        stats[index] = (rt_rail_stats){.up = !rail->down, .bytes_sent = rail->sent};
        strcpy(stats[index].device, rail->device);
    }
    RT_EACH_BONDED (each, bond) {
        stats[each->rail].bytes_sent += each->lane->sent;
        stats[each->rail].up &= !each->lane->port_down;
    }
    return bond->rail_count;
}

/* ---- Life ---- */

static bool start(rt_lane *lane)
{
    static const rt_source_ops ops = {
        .poll = poll_bond,
        .arm = arm,
        .ready = ready,
        .expire = rt_bond_on_timer,
        .expect = expect,
    };
    rt_bond *bond = rt_bond_of(lane);
    rt_source_add(lane->poller, &bond->source, &ops);
    bool started = lane->socket < 0 || rt_source_watch(&bond->source, lane->socket, EPOLLIN);
    RT_EACH_BONDED (each, bond)
        started = started && each->lane->transport->start(each->lane);
    return started;
}

static void fence(rt_lane *lane)
{
    rt_bond *bond = rt_bond_of(lane);
    bond->ending = true;
    /* First, so that the peer does not take the end of each lane for a failure. */
    rt_lane_fence_source(lane);
    fence_lanes(bond);
}

/* Each frame and put begins with its node. */
static void free_all(rt_list *list)
{
    RT_EACH (node, list)
        free(node);
}

static void free_bond(rt_lane *lane)
{
    rt_bond *bond = rt_bond_of(lane);
    RT_EACH_BONDED (each, bond) {
        each->lane->transport->free(each->lane);
        free_all(&each->puts);
    }
    free_all(&bond->sent);
    free_all(&bond->unsent);
    free_all(&bond->retries);
    free_all(&bond->finished);
    rt_lane_delete(lane);
}

static const rt_transport table = {
    .start = start,
    .send = rt_bond_send,
    .stream = rt_bond_stream,
    .flush = rt_bond_flush,
    .hang_up = hang_up,
    .fence = fence,
    .free = free_bond,
    .plan_put = rt_bond_plan_put,
    .put = rt_bond_put,
};

static bool can_be_bonded(rt_lane *const *lanes, const int *rails, int count)
{
    bool possible = count > 0 && count <= RT_MAX_BONDED && rails[count - 1] < RT_MAX_RAILS;
    for (int index = 0; possible && index < count; index++) {
        bool same_rail = index && rails[index] == rails[index - 1];
        possible = lanes[index]->device && lanes[index]->transport == lanes[0]->transport &&
                   (same_rail ? lanes[index]->can.domain == lanes[index - 1]->can.domain
                              : rails[index] == (index ? rails[index - 1] + 1 : 0));
    }
    return possible;
}

static void add_lane(rt_bond *bond, rt_lane *lane, int rail)
{
    rt_bonded *bonded = &bond->lanes[bond->count++];
    *bonded = (rt_bonded){.bond = bond, .lane = lane, .rail = rail, .proven = true};
    rt_list_init(&bonded->puts);
    rt_stripe_reset(bonded);
    lane->bonded = bonded;
    rt_close(&lane->socket);

    rt_capabilities *can = &bond->lane.can;
    can->max_frame = (uint32_t)rt_min(can->max_frame, lane->can.max_frame);
    can->eager_limit = (uint32_t)rt_min(can->eager_limit, lane->can.eager_limit);
    can->puts &= lane->can.puts;
    can->max_put = (uint32_t)rt_min(can->max_put, lane->can.max_put);
    can->max_copied_put = (uint32_t)rt_min(can->max_copied_put, lane->can.max_copied_put);
    if (rail < bond->rail_count)
        return;
    /* Memory is registered with every card. */
    can->worth_registering += rail ? lane->can.worth_registering : 0;
    bond->rails[rail].domain = lane->can.domain;
    snprintf(bond->rails[rail].device, sizeof bond->rails[rail].device, "%s", lane->device);
    bond->rail_count++;
}

static bool join_domains(rt_bond *bond)
{
    rt_domain *domains[RT_MAX_RAILS];
    for (int index = 0; index < bond->rail_count; index++)
        domains[index] = bond->rails[index].domain;
    return !bond->lane.can.puts ||
           (bond->lane.can.domain = rt_domain_join(domains, bond->rail_count));
}

static rt_bond *new_bond(rt_lane *first, int count, bool calling, rt_error *error)
{
    int socket = first->socket;
    first->socket = -1;
    rt_bond *bond = rt_lane_new(sizeof *bond + (size_t)count * sizeof(rt_bonded), NULL,
                                first->poller, socket, error);
    if (!bond)
        return NULL;
    bond->table = table;
    bond->table.name = first->transport->name;
    bond->lane.transport = &bond->table;
    bond->lane.can = first->can;
    bond->lane.source = &bond->source;
    bond->source.poller = first->poller;
    bond->calling = calling;
    bond->control = bond->lanes;
    rt_list_init(&bond->sent);
    rt_list_init(&bond->unsent);
    rt_list_init(&bond->retries);
    rt_list_init(&bond->finished);
    return bond;
}

rt_lane *rt_bond_open(rt_lane *const *lanes, const int *rails, int count, int active, bool calling,
                      rt_error *error)
{
    rt_fail(error, RT_INVALID, "these lanes cannot be bonded");
    rt_bond *bond =
        can_be_bonded(lanes, rails, count) ? new_bond(lanes[0], count, calling, error) : NULL;
    for (int index = 0; index < count; index++) {
        if (bond)
            add_lane(bond, lanes[index], rails[index]);
        else
            rt_lane_destroy(lanes[index]);
    }
    if (bond)
        bond->active_rails = active;
    if (bond && rt_bond_fails_over(bond))
        bond->lane.can.max_frame -= RT_BOND_HEAD;
    if (!bond || join_domains(bond))
        return bond ? &bond->lane : NULL;
    rt_fail(error, RT_NO_MEMORY, "no memory for a link");
    rt_lane_destroy(&bond->lane);
    return NULL;
}
