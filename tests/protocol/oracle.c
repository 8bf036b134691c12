/* Judges the guarantees from what callers asked for and got, and from what the links carried. */
#include "paths.h"
#include "world.h"

static bool is_gone(int rank, int peer)
{
    return end_of(rank, peer)->lost || end_of(rank, peer)->heard_goodbye;
}

static bool all_others_gone(int rank, bool or_unreachable)
{
    for (int peer = 0; peer < world.size; peer++) {
        bool unreachable = or_unreachable && end_of(rank, peer)->unreachable;
        if (peer != rank && !is_gone(rank, peer) && !unreachable)
            return false;
    }
    return true;
}

static bool waits_for(const transfer *each, int rank, int peer, int key)
{
    return each->loan && !each->sending && each->rank == rank && each->key == key &&
           (each->peer == peer || each->peer == RT_ANY_PEER);
}

/* ---- When a transfer ends ---- */

static bool has_cause(const transfer *ended)
{
    const member *self = &world.members[ended->rank];
    int peer = ended->sending ? ended->peer : ended->source;
    switch (ended->status) {
    case RT_OK:
        return true;
    case RT_CANCELLED:
        return ended->cancelled;
    case RT_CLOSED:
        /* Also the word for a send to itself when that link has failed. */
        return self->closing || (peer == ended->rank && self->ends[peer].lost);
    case RT_ABORTED:
        return self->aborted[ended->key] && strcmp(ended->loan->op.detail, "on purpose") == 0;
    case RT_PEER_LOST:
        /* If the peer is there, the channel's history must show which tensor was lost. */
        return peer == RT_ANY_PEER ? all_others_gone(ended->rank, true)
                                   : is_gone(ended->rank, peer) || ended->source_present;
    case RT_UNREACHABLE:
        return peer == RT_ANY_PEER ? all_others_gone(ended->rank, true)
                                   : self->ends[peer].unreachable;
    case RT_NO_MEMORY:
        return world.starved;
    case RT_MISMATCH:
        return !ended->sending && !kind_accepts(ended->kind, ended->found);
    case RT_WITHDRAWN:
        return !ended->sending;
    default:
        return false;
    }
}

static void judge_receive(const transfer *receive)
{
    CHECK(receive->status != RT_OK || receive->mark != TORN, "#%d is torn", receive->id);
    CHECK(receive->status != RT_OK || kind_accepts(receive->kind, receive->found),
          "#%d took a tensor that does not fit", receive->id);
    bool untouched = receive->status == RT_MISMATCH || receive->found == DEAD ||
                     (receive->status == RT_CANCELLED && receive->source != RT_ANY_PEER &&
                      !end_of(receive->rank, receive->source)->lost);
    CHECK(!untouched || receive->mark == BLANK, "the memory of #%d was written", receive->id);
    if (receive->status != RT_OK && receive->status != RT_MISMATCH)
        return;
    for (const transfer *older = world.transfers; older < receive; older++) {
        CHECK(!waits_for(older, receive->rank, receive->source, receive->key) ||
                  older->loan->op.state != RT_OP_WAITING,
              "#%d was served before the older #%d", receive->id, older->id);
    }
}

void judge_ending(transfer *ended)
{
    CHECK(has_cause(ended), "#%d ended %s without cause", ended->id, status_name(ended->status));
    CHECK(!world.members[ended->rank].aborted[ended->key] || ended->status == RT_ABORTED ||
              ended->status == RT_CLOSED,
          "#%d ended %s in an aborted step", ended->id, status_name(ended->status));
    CHECK(ended->claim != CLAIM_PUBLISHED && ended->claim != CLAIM_READING,
          "#%d ended while it could still be read", ended->id);
    if (!ended->sending)
        judge_receive(ended);
}

/* ---- When nothing more happens ---- */

static void judge_unexpected(void *context, int peer, const rt_key *key)
{
    int rank = *(int *)context;
    int index = key_index(key);
    CHECK(!world.members[rank].aborted[index] && !world.members[rank].closing,
          "%d keeps a tensor of key %d that nobody can receive", rank, index);
    EACH_TRANSFER (each)
        CHECK(!waits_for(each, rank, peer, index), "#%d waits beside a tensor", each->id);
}

static void judge_pending(const transfer *pending)
{
    const member *self = &world.members[pending->rank];
    CHECK(!pending->cancelled && !self->aborted[pending->key],
          "#%d still waits after a cancel or an abort", pending->id);
    CHECK(pending->peer == RT_ANY_PEER ? !all_others_gone(pending->rank, false)
                                       : !is_gone(pending->rank, pending->peer),
          "#%d waits for a member that has gone", pending->id);
    CHECK(pending->sending || !self->closing, "#%d still waits after close", pending->id);
    CHECK(pending->sending || pending->loan->op.state == RT_OP_WAITING,
          "#%d waits for a payload that is not coming", pending->id);
    if (!pending->sending || end_of(pending->rank, pending->peer)->state != END_UP)
        return;
    EACH_TRANSFER (each) {
        CHECK(!waits_for(each, pending->peer, pending->rank, pending->key),
              "#%d and #%d wait for each other", pending->id, each->id);
    }
}

static void judge_aborts_heard(int rank, int peer)
{
    for (int key = 0; key < KEY_COUNT && end_of(rank, peer)->state == END_UP; key++) {
        CHECK(!world.members[rank].aborted_here[key] || world.members[peer].aborted[key],
              "%d never heard that %d aborted the step of key %d", peer, rank, key);
    }
}

/* Whichever link it came by, each header that is kept is paid for, or was called for by a receive.
 */
static void judge_credits(int rank, int peer)
{
    const rt_protocol *protocol = protocol_of(rank);
    const rt_member *other = rt_member_at(protocol, peer);
    uint32_t charged = 0;
    int uncharged = 0;
    RT_EACH (node, &protocol->unexpected) {
        const rt_rdesc *rdesc = RT_OWNER(node, rt_rdesc, protocol_queue);
        charged += rdesc->channel->peer == peer ? rdesc->credits : 0;
        uncharged += rdesc->channel->peer == peer && !rdesc->credits;
    }
    EACH_TRANSFER (each)
        uncharged -= !each->sending && each->rank == rank;
    CHECK(charged <= protocol->credits && uncharged <= 0, "%d keeps too much of %d", rank, peer);
    EXPECT(charged == other->credits_taken - other->credits_released);
    EXPECT(other->held_offers <= protocol->credits / 2);
}

void judge_quiescence(void)
{
    EACH_TRANSFER (each) {
        if (each->loan)
            judge_pending(each);
    }
    for (int rank = 0; rank < world.size; rank++) {
        rt_protocol_unexpected(protocol_of(rank), SIZE_MAX, judge_unexpected, &rank);
        for (int peer = 0; peer < world.size; peer++) {
            judge_aborts_heard(rank, peer);
            judge_credits(rank, peer);
        }
    }
}

void judge_nothing_left(void)
{
    EACH_TRANSFER (each)
        CHECK(!each->loan, "#%d never ended", each->id);
    for (int rank = 0; rank < world.size; rank++) {
        const rt_protocol *protocol = protocol_of(rank);
        CHECK(topics_in_use(rank) == 0, "%d keeps a topic", rank);
        EXPECT(!protocol->topics_by_step.groups.count && !protocol->sends_by_step.groups.count);
        CHECK(world.members[rank].buffers == 0, "%d keeps a buffer", rank);
        for (int peer = 0; peer < world.size; peer++) {
            const rt_member *other = rt_member_at(protocol, peer);
            EXPECT(!rt_protocol_busy(protocol, peer) && other->held_offers == 0);
            EXPECT(!other->told_our_backlog && rt_list_empty(&other->backlog));
            EXPECT(!other->asks && !other->answers_kept && rt_list_empty(&other->deferred_asks));
            EXPECT(other->journal.reserved == 0 && other->arriving == 0);
            EXPECT(other->sends_by_number.count == 0 && other->rdescs_by_id.count == 0 &&
                   other->rdescs_by_number.count == 0);
            EXPECT(other->state != RT_MEMBER_LINKED ||
                   other->credits_taken == other->credits_released);
        }
    }
}

/* ---- The history of each channel ---- */

typedef struct history {
    const transfer *sends[MAX_TRANSFERS];
    int count;
    bool intact; /* no link was ever cut */
    /* How many sends the receives so far may have used up. Errors leave more than one answer. */
    bool possible[MAX_TRANSFERS + 1];
} history;

static bool on_channel_of(const transfer *each, const transfer *send)
{
    int from = each->sending ? each->rank : each->source;
    int to = each->sending ? each->peer : each->rank;
    return from == send->rank && to == send->peer && each->key == send->key && each->generation;
}

static bool may_use_up(const history *past, const transfer *receive, const transfer *send)
{
    switch (receive->status) {
    case RT_OK:
        return send->status != RT_CANCELLED && receive->found == send->kind &&
               receive->mark == (send->kind == EMPTY || send->kind == DEAD ? BLANK : send->id);
    case RT_WITHDRAWN:
        return send->status == RT_CANCELLED;
    case RT_PEER_LOST:
        return !send->arrived && (!past->intact || world.members[receive->rank].closing);
    default:
        return receive->status == RT_ABORTED || receive->status == RT_CLOSED;
    }
}

static bool may_leave(const transfer *receive, const transfer *send)
{
    if (receive->status == RT_MISMATCH)
        return send && receive->found == send->kind;
    if (receive->status == RT_PEER_LOST)
        return !receive->source_present;
    return receive->status != RT_OK && receive->status != RT_WITHDRAWN;
}

/* Only a tensor that its sender took back, or that never left a dead process, may be passed over.
 */
static bool may_be_missed(const transfer *send)
{
    return send->status == RT_CANCELLED ||
           (!send->arrived && send->generation != end_of(send->peer, send->rank)->generation);
}

static void pass_over_missed(history *past)
{
    for (int used = 0; used < past->count; used++)
        past->possible[used + 1] |= past->possible[used] && may_be_missed(past->sends[used]);
}

static void replay(history *past, const transfer *receive)
{
    bool explained = false;
    for (int used = past->count; used >= 0; used--) {
        const transfer *send = used < past->count ? past->sends[used] : NULL;
        if (!past->possible[used])
            continue;
        past->possible[used] = may_leave(receive, send);
        if (send && may_use_up(past, receive, send))
            explained = past->possible[used + 1] = true;
        explained |= past->possible[used];
    }
    CHECK(explained, "#%d ended %s with #%d (%s), which was not next on its channel", receive->id,
          status_name(receive->status), receive->mark, kind_name(receive->found));
    pass_over_missed(past);
}

static bool aborted_anywhere(int key)
{
    bool aborted = false;
    for (int rank = 0; rank < world.size; rank++)
        aborted |= world.members[rank].aborted[key];
    return aborted;
}

static void judge_not_received(const history *past, const transfer *send)
{
    /* Rule 13: over a live link, even a tensor that was lost is accounted for. */
    bool linked = end_of(send->peer, send->rank)->state == END_UP;
    CHECK(may_be_missed(send) || (!past->intact && !send->arrived && !linked), "#%d was lost",
          send->id);
}

static void judge_in_order(history *past, const transfer *first, bool complete)
{
    for (int used = 0; used <= past->count; used++)
        past->possible[used] = used == 0;
    pass_over_missed(past);
    EACH_TRANSFER (each) {
        if (!each->sending && on_channel_of(each, first))
            replay(past, each);
    }
    for (int used = past->count; complete && !past->possible[used]; used--)
        judge_not_received(past, past->sends[used - 1]);
}

/* Rule 14 gives up the order, and nothing else. */
static void judge_in_any_order(const history *past, const transfer *first, bool complete)
{
    bool taken[MAX_TRANSFERS] = {0};
    int failures = 0;
    EACH_TRANSFER (each) {
        if (each->sending || !on_channel_of(each, first))
            continue;
        failures += each->status == RT_PEER_LOST && each->arrival;
        /* Empty tensors look alike, and those that arrived are the ones that must be accounted for.
         */
        int found = -1;
        for (int index = 0; index < past->count && each->status == RT_OK; index++) {
            if (!taken[index] && may_use_up(past, each, past->sends[index]) &&
                (found < 0 || !past->sends[found]->arrived))
                found = index;
        }
        CHECK(each->status != RT_OK || found >= 0, "#%d got #%d a second time", each->id,
              each->mark);
        if (found >= 0)
            taken[found] = true;
    }
    for (int index = 0; complete && index < past->count; index++) {
        const transfer *send = past->sends[index];
        if (!taken[index] && !may_be_missed(send) && (send->arrived || failures-- <= 0))
            judge_not_received(past, send);
    }
}

static void judge_channel(const transfer *first, bool drained, bool *judged)
{
    static history past;
    bool reordered = false;
    past.count = 0;
    past.intact = true;
    EACH_TRANSFER (each) {
        if (!on_channel_of(each, first))
            continue;
        judged[each->id] = true;
        reordered |= each->reordered;
        if (each->sending) {
            past.sends[past.count++] = each;
            past.intact &= !end_of(first->rank, first->peer)->broken[each->generation];
        }
    }
    bool complete = drained && !world.members[first->peer].closing && !aborted_anywhere(first->key);
    if (reordered)
        judge_in_any_order(&past, first, complete);
    else
        judge_in_order(&past, first, complete);
}

void judge_history(bool drained)
{
    bool judged[MAX_TRANSFERS] = {0};
    EACH_TRANSFER (each) {
        if (each->sending && each->generation && !judged[each->id])
            judge_channel(each, drained, judged);
    }
    EACH_TRANSFER (each) {
        CHECK(each->sending || judged[each->id] || may_leave(each, NULL),
              "#%d got something that nobody sent", each->id);
    }
}

/* ---- Draining ---- */

static void cancel_pending(bool sending)
{
    EACH_TRANSFER (each) {
        if (each->loan && each->sending == sending)
            cancel(each);
    }
    run_until_idle();
    judge_quiescence();
}

static void receive_the_rest(void)
{
    static int surplus[MAX_MEMBERS][MAX_MEMBERS][KEY_COUNT];
    memset(surplus, 0, sizeof surplus);
    EACH_TRANSFER (each) {
        if (!each->sending && each->status == RT_OK)
            surplus[each->source][each->rank][each->key]++;
    }
    for (int id = 0, posted = world.transfer_count; id < posted; id++) {
        const transfer *send = &world.transfers[id];
        if (send->sending && send->generation && surplus[send->rank][send->peer][send->key]-- <= 0)
            post_receive(send->peer, send->rank, send->key, POOL);
    }
    run_until_idle();
    judge_quiescence();
}

/* Asks for every tensor that may be left, after which no member may keep anything. */
void drain(void)
{
    TRACE("-- settling");
    run_until_idle();
    judge_quiescence();
    TRACE("-- draining");
    world.habits.starve = world.habits.exhaust = 0;
    receive_the_rest();
    cancel_pending(false);
    cancel_pending(true);
    judge_history(true);
    judge_nothing_left();
    count(DRAINED);
}
