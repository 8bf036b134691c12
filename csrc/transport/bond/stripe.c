/*
 * Shares a payload among the lanes by their measured rates, so that they all finish together and a
 * slow one holds up nothing.
 */
#include "transport/bond/state.h"

enum {
    SHORTEST = RT_SCALED(64 << 10), /* a put that is worth cutting off */
    PROBE = SHORTEST / 2,
    ALIGNMENT = RT_SCALED(4096),
    GROWTH = 3, /* of the window, for each byte delivered */
    /* A lane that is too slow to use is tried again after so many times what a try takes. */
    FIRST_SPACING = 8,
    LONGEST_SPACING = 512,
};

/* The time in which the weight of a measurement halves. */
static const double memory = 0.25;
static const double longest_queue = 0.4;

void rt_stripe_reset(rt_bonded *bonded)
{
    bonded->refused = false;
    bonded->in_flight = 0;
    bonded->window = PROBE;
    bonded->delivered = bonded->busy_time = 0;
}

void rt_stripe_count_put(rt_bonded *bonded, uint32_t length)
{
    if (!bonded->in_flight)
        bonded->busy_since = rt_now();
    bonded->in_flight += length;
}

void rt_stripe_count_done(rt_bonded *bonded, uint32_t length)
{
    double now = rt_now();
    double weight = memory / (memory + now - bonded->last_done);
    /* Short puts show the latency more than the rate, so they yield to longer ones. */
    weight *= bonded->delivered / (bonded->delivered + length);
    bonded->delivered = bonded->delivered * weight + length;
    bonded->busy_time = bonded->busy_time * weight + now - bonded->busy_since;
    bonded->last_done = bonded->busy_since = now;
    bonded->in_flight -= length;
    bonded->window += GROWTH * (uint64_t)length;
}

/* The usable lanes whose rate is known, taken together. */
typedef struct totals {
    double rate;
    double best_rate;
    uint64_t in_flight;
    double soonest; /* in which any of them would finish one more short put */
} totals;

static double time_for(const rt_bonded *bonded, uint64_t more)
{
    return (double)(bonded->in_flight + more) / rt_bonded_rate(bonded);
}

static totals add_up(rt_bond *bond, uint64_t least)
{
    totals all = {0};
    RT_EACH_BONDED (each, bond) {
        double rate = rt_bonded_is_usable(each) ? rt_bonded_rate(each) : 0;
        if (!rate)
            continue;
        double time = time_for(each, least);
        all.soonest = all.rate ? rt_sooner(all.soonest, time) : time;
        all.rate += rate;
        all.best_rate = rate > all.best_rate ? rate : all.best_rate;
        all.in_flight += each->in_flight;
    }
    return all;
}

static bool is_slow(const rt_bonded *bonded, const totals *all)
{
    return rt_bonded_rate(bonded) < all->best_rate / 2;
}

static bool needs_probe(const rt_bonded *bonded, const totals *all)
{
    double rate = rt_bonded_rate(bonded);
    if (bonded->in_flight || !rate)
        return !bonded->in_flight;
    return is_slow(bonded, all) && rt_now() - bonded->last_done > bonded->spacing * PROBE / rate;
}

/*
 * What it lacks of its share. A slow lane is refilled in time with far less than that, and gets
 * less: at the end all would wait for it, and behind a long queue its card would send again.
 */
static uint64_t room_of(const rt_bonded *bonded, const totals *all, uint64_t ahead)
{
    double time = (double)(all->in_flight + ahead) / all->rate;
    if (is_slow(bonded, all))
        time = rt_sooner(time / 2, longest_queue);
    uint64_t share = (uint64_t)(time * rt_bonded_rate(bonded));
    return share - rt_min(share, bonded->in_flight);
}

/*
 * Whether the control lane is on the same card, has no put under way and is about as fast. The
 * peer's messages usually bring that lane's credit, while any other's takes a post of its own.
 */
static bool control_can_stand_in(const rt_bonded *bonded, const totals *all)
{
    const rt_bonded *control = bonded->bond->control;
    return control->rail == bonded->rail && rt_bonded_is_usable(control) && !control->refused &&
           !control->in_flight && !is_slow(control, all);
}

rt_bonded *rt_stripe_choose(rt_bond *bond, uint64_t ahead, uint64_t *length)
{
    bool goes_whole = ahead < 2 * SHORTEST;
    uint64_t least = goes_whole ? ahead : SHORTEST;
    totals all = add_up(bond, least);
    rt_bonded *chosen = NULL;
    RT_EACH_BONDED (each, bond) {
        if (!rt_bonded_is_usable(each) || each->refused || each->in_flight >= each->window)
            continue;
        if (needs_probe(each, &all)) {
            unsigned spacing = rt_bonded_rate(each) ? FIRST_SPACING * each->spacing : FIRST_SPACING;
            rt_stripe_reset(each);
            each->spacing = (unsigned)rt_min(spacing, LONGEST_SPACING);
            *length = rt_min(goes_whole ? ahead : PROBE, bond->lane.can.max_put);
            return each;
        }
        if (!rt_bonded_rate(each))
            continue;
        double time = time_for(each, least);
        /* A slow lane's rate is too uncertain to queue more than its room on it. */
        bool is_soonest = time <= all.soonest && !(each->in_flight && is_slow(each, &all));
        if ((is_soonest || room_of(each, &all, ahead) >= (goes_whole ? ahead : PROBE)) &&
            (!chosen || time < time_for(chosen, least)))
            chosen = each;
    }
    if (!chosen)
        return NULL;
    chosen->spacing = FIRST_SPACING;
    uint64_t room = rt_min(room_of(chosen, &all, ahead), chosen->window - chosen->in_flight);
    room = rt_max(room / ALIGNMENT * ALIGNMENT, is_slow(chosen, &all) ? PROBE : least);
    *length = rt_min(room + SHORTEST > ahead ? ahead : room, bond->lane.can.max_put);
    return goes_whole && control_can_stand_in(chosen, &all) ? bond->control : chosen;
}
