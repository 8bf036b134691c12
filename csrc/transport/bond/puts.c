/*
 * Gives puts to the lanes, and gives them again when one is lost. A put goes again only if the peer
 * has fenced its lane without having seen it. Its payload is then still incomplete, so the repeat
 * cannot land in memory that has been given back, and the first copy cannot land any more.
 */
#include <stdlib.h>

#include "transport/bond/state.h"

typedef struct kept_put {
    rt_list node;
    rt_put put;
    bool done; /* the lane has finished with its data */
    bool seen; /* by the peer's process: a completion only tells of its card */
    uint64_t rkeys[RT_MAX_RAILS];
    char copy[];
} kept_put;

/* ---- Sending ---- */

static bool give(rt_bonded *to, kept_put *kept)
{
    rt_put put = kept->put;
    put.mr = put.mr ? rt_mr_part(put.mr, to->rail) : NULL;
    put.rkey = kept->rkeys[to->rail];
    put.context = kept;
    if (!to->lane->transport->put(to->lane, &put)) {
        to->refused = true;
        return false;
    }
    kept->done = false;
    rt_list_move(&to->puts, &kept->node);
    rt_stripe_count_put(to, put.length);
    rt_bond_watch(to->bond);
    return true;
}

static bool give_to_any(rt_bond *bond, kept_put *kept)
{
    uint64_t ignored;
    for (rt_bonded *to; (to = rt_stripe_choose(bond, kept->put.length, &ignored));) {
        if (give(to, kept))
            return true;
    }
    return false;
}

void rt_bond_retry_puts(rt_bond *bond)
{
    while (!rt_list_empty(&bond->retries) &&
           give_to_any(bond, RT_OWNER(bond->retries.next, kept_put, node))) {
    }
}

uint32_t rt_bond_plan_put(rt_lane *lane, uint64_t ahead)
{
    rt_bond *bond = rt_bond_of(lane);
    uint64_t length;
    bond->planned = rt_list_empty(&bond->retries) ? rt_stripe_choose(bond, ahead, &length) : NULL;
    return bond->planned ? (uint32_t)length : rt_bond_refuse(bond);
}

static kept_put *keep_put(rt_bond *bond, const rt_put *put)
{
    bool copies = !put->mr && rt_bond_fails_over(bond);
    kept_put *kept = malloc(sizeof *kept + (copies ? put->length : 0));
    if (!kept)
        return NULL;
    *kept = (kept_put){.put = *put, .seen = !rt_bond_fails_over(bond), .rkeys = {put->rkey}};
    rt_list_init(&kept->node);
    for (int rail = 1; rail < bond->rail_count; rail++)
        kept->rkeys[rail] = put->rkeys[rail];
    if (copies)
        kept->put.data = memcpy(kept->copy, put->data, put->length);
    return kept;
}

bool rt_bond_put(rt_lane *lane, const rt_put *put)
{
    rt_bond *bond = rt_bond_of(lane);
    rt_bonded *planned = bond->planned;
    bond->planned = NULL;
    kept_put *kept = keep_put(bond, put);
    if (!kept)
        return rt_bond_fail(bond, "there was no memory to send to it");
    if (planned ? give(planned, kept) : give_to_any(bond, kept))
        return true;
    free(kept);
    rt_bond_refuse(bond);
    /* Another lane may have room, for a put of another length. */
    if (planned)
        rt_bond_make_room(bond);
    return false;
}

/* ---- Finishing ---- */

static void finish(kept_put *kept, rt_event *event)
{
    event->context = kept->put.context;
    rt_list_remove(&kept->node);
    free(kept);
}

bool rt_bond_on_put_done(rt_bonded *bonded, rt_event *event)
{
    kept_put *kept = event->context;
    bool seen = kept->seen;
    kept->done = true;
    rt_stripe_count_done(bonded, kept->put.length);
    rt_bond_make_room(bonded->bond);
    if (seen)
        finish(kept, event);
    if (seen && !rt_list_empty(&bonded->bond->retries))
        rt_bond_flush(&bonded->bond->lane);
    return seen;
}

bool rt_bond_next_finished(rt_bond *bond, rt_event *event)
{
    kept_put *kept = RT_FIRST(&bond->finished, kept_put, node);
    if (kept)
        finish(kept, event);
    return kept != NULL;
}

static void queue_finished(rt_bond *bond, kept_put *kept)
{
    rt_list_move(&bond->finished, &kept->node);
    rt_source_activate(&bond->source);
}

void rt_bond_recall_puts(rt_bonded *bonded)
{
    RT_EACH (node, &bonded->puts) {
        kept_put *kept = RT_OWNER(node, kept_put, node);
        if (kept->seen)
            queue_finished(bonded->bond, kept);
        else
            rt_list_move(&bonded->bond->retries, node);
    }
}

/* ---- Reports of what has landed ---- */

void rt_bond_note_landed(rt_bonded *bonded, uint32_t immediate)
{
    rt_bond *bond = bonded->bond;
    char *report = bond->reports + bond->report_count++ * RT_BOND_REPORT_SIZE;
    rt_store(report, 4, (uint64_t)(bonded - bond->lanes));
    rt_store(report + 4, 4, immediate);
    rt_source_activate(&bond->source);
    if (bond->report_count == RT_BOND_REPORTS)
        rt_bond_flush(&bond->lane);
}

void rt_bond_report_landed(rt_bond *bond)
{
    rt_bytes reports = {bond->reports, (size_t)bond->report_count * RT_BOND_REPORT_SIZE};
    bond->report_count = 0;
    if (reports.length)
        rt_bond_tell(bond, RT_BOND_LANDED, bond->lanes, reports);
}

/* False if there is no such put. */
static bool mark_seen(rt_bonded *bonded, uint32_t immediate)
{
    RT_EACH (node, &bonded->puts) {
        kept_put *kept = RT_OWNER(node, kept_put, node);
        if (kept->seen || kept->put.immediate != immediate)
            continue;
        kept->seen = true;
        if (kept->done)
            queue_finished(bonded->bond, kept);
        return true;
    }
    return false;
}

bool rt_bond_on_landed(rt_bond *bond, rt_bytes reports)
{
    if (reports.length % RT_BOND_REPORT_SIZE)
        return false;
    for (size_t at = 0; at < reports.length; at += RT_BOND_REPORT_SIZE) {
        uint64_t index = rt_load(reports.data + at, 4);
        if (index >= (uint64_t)bond->count ||
            !mark_seen(&bond->lanes[index], (uint32_t)rt_load(reports.data + at + 4, 4)))
            return false;
    }
    return true;
}
