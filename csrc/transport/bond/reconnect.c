/*
 * Connects a new lane in place of a lost one, by the same route. The caller's end begins, and the
 * steps' addresses go as frames on the lanes that are left. An attempt that fails ends as a lane
 * does, with RT_BOND_DOWN from both ends, so no frame of it can be taken for the next one's.
 */
#include "transport/bond/state.h"

static const double attempt_time = 3;
static const double shortest_pause = 0.25;
static const double longest_pause = 10;
static const double pending_pause = 0.01;

/* The pause is an eighth of the outage so far, so that a long one costs little. */
void rt_bonded_plan_attempt(rt_bonded *bonded)
{
    double now = rt_now();
    bonded->steps_taken = bonded->steps_heard = 0;
    bonded->has_new_lane = bonded->said_last = false;
    bonded->due = now + rt_sooner(shortest_pause + (now - bonded->down_since) / 8, longest_pause);
    if (bonded->bond->calling)
        rt_source_wake_at(&bonded->bond->source, bonded->due);
}

static void begin_attempt(rt_bonded *bonded, double now)
{
    bonded->state = RT_BONDED_CONNECTING;
    bonded->due = now + attempt_time;
}

bool rt_bonded_on_step(rt_bonded *bonded, rt_bytes address)
{
    if (bonded->state == RT_BONDED_FENCED)
        return true;
    if (bonded->state == RT_BONDED_DOWN && !bonded->bond->calling)
        begin_attempt(bonded, rt_now());
    rt_address *theirs = &bonded->theirs[bonded->steps_heard % 2];
    if (bonded->state != RT_BONDED_CONNECTING || bonded->steps_heard > bonded->steps_taken ||
        address.length > sizeof theirs->bytes)
        return false;
    theirs->length = rt_bytes_put(&(char *){theirs->bytes}, address).length;
    bonded->steps_heard++;
    rt_source_wake_at(&bonded->bond->source, 0);
    return true;
}

static bool replace_lane(rt_bonded *bonded)
{
    rt_bond *bond = bonded->bond;
    rt_lane *old = bonded->lane;
    rt_lane_options options = {.socket = -1, .calling = bond->calling, .route = old->route};
    rt_lane *lane = old->transport->open(old->poller, &options, &(rt_error){{0}});
    if (!lane)
        return false;
    bond->rails[bonded->rail].sent += old->sent;
    bond->copied += old->staged;
    old->transport->free(old);
    lane->bonded = bonded;
    bonded->lane = lane;
    bonded->has_new_lane = true;
    return true;
}

/* Whether it can take all that the bond has promised its user. */
static bool is_as_good(const rt_bonded *bonded)
{
    const rt_capabilities *can = &bonded->lane->can, *promised = &bonded->bond->lane.can;
    return can->max_frame >= promised->max_frame + RT_BOND_HEAD &&
           (!promised->puts ||
            (can->puts && can->domain == bonded->bond->rails[bonded->rail].domain &&
             can->max_copied_put >= promised->max_copied_put && can->max_put >= promised->max_put));
}

/* It is not used until the peer's end has answered a ping. */
static bool start(rt_bonded *bonded)
{
    if (!is_as_good(bonded) || !bonded->lane->transport->start(bonded->lane))
        return false;
    bonded->state = RT_BONDED_UP;
    bonded->proven = false;
    bonded->pinged = bonded->owes_ping = true;
    bonded->missed = 0;
    rt_stripe_reset(bonded);
    rt_bond_watch(bonded->bond);
    return true;
}

/* Step n takes the peer's address n - 1. RT_OK once all that can be taken have been. */
static rt_status take_steps(rt_bonded *bonded)
{
    while (!bonded->said_last && bonded->steps_taken <= bonded->steps_heard) {
        const rt_address *theirs = &bonded->theirs[(bonded->steps_taken + 1) % 2];
        rt_bytes heard = {theirs->bytes, bonded->steps_taken ? theirs->length : 0};
        rt_address mine;
        rt_lane *lane = bonded->lane;
        rt_status status = lane->transport->connect(lane, heard, &mine, &(rt_error){{0}});
        if (status != RT_OK)
            return status;
        bonded->steps_taken++;
        bonded->said_last = mine.last;
        rt_bond_tell(bonded->bond, RT_BOND_STEP, bonded, (rt_bytes){mine.bytes, mine.length});
        if (bonded->bond->ending)
            return RT_CLOSED;
    }
    bool connected = bonded->said_last && bonded->steps_heard >= bonded->steps_taken;
    return connected && !start(bonded) ? RT_UNAVAILABLE : RT_OK;
}

/* Before the first step, the peer knows nothing of it. */
static void give_up_attempt(rt_bonded *bonded)
{
    if (bonded->steps_taken || bonded->steps_heard) {
        rt_bonded_lose(bonded, NULL);
        return;
    }
    bonded->lane->transport->fence(bonded->lane);
    bonded->state = RT_BONDED_DOWN;
    rt_bonded_plan_attempt(bonded);
}

void rt_bonded_reconnect(rt_bonded *bonded, double now)
{
    rt_bond *bond = bonded->bond;
    if (bonded->state == RT_BONDED_DOWN && bond->calling) {
        if (now < bonded->due)
            rt_source_wake_at(&bond->source, bonded->due);
        else if (replace_lane(bonded))
            begin_attempt(bonded, now);
        else
            rt_bonded_plan_attempt(bonded);
    }
    if (bonded->state != RT_BONDED_CONNECTING)
        return;
    bool has_lane = bonded->has_new_lane || replace_lane(bonded);
    rt_status status = has_lane ? take_steps(bonded) : RT_UNAVAILABLE;
    if (bonded->state != RT_BONDED_CONNECTING)
        return;
    if ((status != RT_OK && status != RT_PENDING) || now >= bonded->due)
        give_up_attempt(bonded);
    else
        rt_source_wake_at(&bond->source, status == RT_PENDING ? now + pending_pause : bonded->due);
}
