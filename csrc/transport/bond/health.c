/*
 * Finds the lanes that have failed. A card can take many seconds to give up, or never does, so
 * while anything is awaited every lane is pinged. Silence counts against a lane only while the peer
 * answers on another: a peer that is silent on all of them is for its heartbeat to judge.
 */
#include <stdio.h>

#include "transport/bond/state.h"

enum {
    /* In ticks. */
    SUSPECT = 2,
    DEAD = 25, /* a card with the default time-out has sent again twice by then */
    LINGER = 10,
};

static const double tick = 0.1;

bool rt_bonded_is_healthy(const rt_bonded *bonded)
{
    return bonded->state == RT_BONDED_UP && bonded->proven && bonded->missed < SUSPECT;
}

bool rt_bonded_is_usable(const rt_bonded *bonded)
{
    rt_bond *bond = bonded->bond;
    bool usable = rt_bonded_is_healthy(bonded);
    for (const rt_bonded *other = bond->lanes;
         usable && bonded->rail >= bond->active_rails && other->rail < bond->active_rails; other++)
        usable = !rt_bonded_is_healthy(other);
    return usable;
}

/* Frames leave a lane that is suspect, or much slower than another. */
static void choose_control(rt_bond *bond)
{
    rt_bonded *best = bond->control;
    RT_EACH_BONDED (each, bond) {
        bool is_faster = rt_bonded_rate(best) && rt_bonded_rate(each) > 4 * rt_bonded_rate(best);
        if (rt_bonded_is_usable(each) && (!rt_bonded_is_usable(best) || is_faster))
            best = each;
    }
    if (best != bond->control)
        rt_bond_move_control(bond, best);
}

void rt_bonded_on_heard(rt_bonded *bonded)
{
    rt_bond *bond = bonded->bond;
    bool was_healthy = rt_bonded_is_healthy(bonded);
    bonded->proven = true;
    bonded->pinged = false;
    bonded->missed = 0;
    if (was_healthy)
        return;
    bond->rails[bonded->rail].down = false;
    bond->rails[bonded->rail].cause[0] = 0;
    rt_source_activate(&bond->source);
    choose_control(bond);
    rt_bond_make_room(bond);
    rt_bond_watch(bond);
}

/* ---- Losing a lane ---- */

static bool has_lane_up(rt_bond *bond, int rail)
{
    RT_EACH_BONDED (each, bond) {
        if (each->state == RT_BONDED_UP && (rail < 0 || (each->rail == rail && each->proven)))
            return true;
    }
    return false;
}

void rt_bonded_lose(rt_bonded *bonded, const char *cause)
{
    rt_bond *bond = bonded->bond;
    rt_rail *rail = &bond->rails[bonded->rail];
    bonded->lane->transport->fence(bonded->lane);
    /* What failed here tells more than the peer's word, and a port more than its flushed queue. */
    if (bonded->lane->port_down && rt_bond_fails_over(bond))
        cause = "its port is not active";
    if (!rail->down && (cause || !*rail->cause))
        snprintf(rail->cause, sizeof rail->cause, "%s", cause ?: "the peer has given it up");
    if (bonded->state == RT_BONDED_UP && bonded->proven)
        bonded->down_since = rt_now();
    bonded->state = RT_BONDED_FENCED;
    bonded->owes_ack = bonded->owes_ping = false;
    if (!rt_bond_fails_over(bond) || !has_lane_up(bond, -1))
        rt_bond_end(bond, cause ?: "it has given up the last lane");
    if (bond->ending)
        return;
    rt_bond_tell(bond, RT_BOND_DOWN, bonded, (rt_bytes){0});
    choose_control(bond);
    rt_bond_make_room(bond);
}

/* A card is reported only now, when it is certain that the peer itself is still there. */
bool rt_bonded_on_down(rt_bonded *bonded)
{
    rt_bond *bond = bonded->bond;
    if (bonded->state == RT_BONDED_DOWN)
        return false;
    if (bonded->state != RT_BONDED_FENCED)
        rt_bonded_lose(bonded, NULL);
    bonded->state = RT_BONDED_DOWN;
    bond->rails[bonded->rail].down = !has_lane_up(bond, bonded->rail);
    rt_source_activate(&bond->source);
    rt_bond_recall_puts(bonded);
    rt_bonded_plan_attempt(bonded);
    return true;
}

/* Fencing at once would not do: in a brief outage of all ports, the ends could keep different ones.
 */
void rt_bonded_check_port(rt_bonded *bonded)
{
    if (!bonded->lane->port_down || bonded->pinged || !rt_bond_fails_over(bonded->bond))
        return;
    bonded->pinged = bonded->owes_ping = true;
    rt_bond_watch(bonded->bond);
}

/* ---- Ticks ---- */

void rt_bond_watch(rt_bond *bond)
{
    if (bond->next_tick || !rt_bond_fails_over(bond))
        return;
    bond->next_tick = rt_now() + tick;
    rt_source_wake_at(&bond->source, bond->next_tick);
}

static bool awaits_peer(rt_bond *bond)
{
    bool awaits = bond->kept || bond->lingering;
    RT_EACH_BONDED (each, bond)
        awaits |= each->state == RT_BONDED_UP &&
                  (each->pinged || !each->proven || !rt_list_empty(&each->puts));
    return awaits;
}

static void on_tick(rt_bond *bond)
{
    bond->next_tick = 0;
    if (bond->lingering && bond->lingering++ > LINGER)
        rt_bond_end(bond, RT_HUNG_UP);
    if (!awaits_peer(bond))
        return;
    RT_EACH_BONDED (each, bond) {
        if (each->state != RT_BONDED_UP)
            continue;
        if (!each->pinged)
            each->pinged = each->owes_ping = true;
        else if (bond->peer_spoke && ++each->missed >= (each->lane->port_down ? SUSPECT : DEAD))
            rt_bonded_lose(each, "it has gone silent, while the peer answers on another");
    }
    bond->peer_spoke = false;
    choose_control(bond);
    rt_bond_make_room(bond);
    rt_bond_watch(bond);
}

void rt_bond_on_timer(rt_source *source, double now)
{
    rt_bond *bond = RT_OWNER(source, rt_bond, source);
    if (bond->next_tick > now)
        rt_source_wake_at(source, bond->next_tick);
    else if (bond->next_tick && !bond->ending)
        on_tick(bond);
    RT_EACH_BONDED (each, bond) {
        if (!bond->ending)
            rt_bonded_reconnect(each, now);
    }
    rt_bond_flush(&bond->lane);
}
