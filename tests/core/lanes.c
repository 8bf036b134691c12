#include "lanes.h"

enum {
    LANES = 8,
    MOST_TENSORS = 40,
    BYTES_PER_LANE = 6 << 20,
    WINDOW = 3,
    LANE_SHIFT = 32, /* in a serial number */
};

typedef struct lane {
    uint64_t index;
    int from;
    int to;
    int source; /* as the receiver names it */
    char key[8];
    int64_t rows;
    unsigned count; /* one more tensor follows these, and ends the lane */
    pthread_t sender;
    pthread_t receiver;

    /* The sender's. A send that was buffered and released stays RT_PENDING. */
    rt_status sent[MOST_TENSORS];
    /* The receiver's. */
    bool received[MOST_TENSORS + 1];
    unsigned losses_before[MOST_TENSORS + 2];
    unsigned receives_ended[RT_UNAVAILABLE + 1];
    unsigned next;
} lane;

unsigned sends_ended[RT_UNAVAILABLE + 1];
unsigned receives_ended[RT_UNAVAILABLE + 1];
atomic_uint tensors_restored;

static lane lanes[LANES];
static troubles expected;
static atomic_int senders;
static atomic_bool observing;
static pthread_t observer;

static bool is_departure(rt_status status)
{
    return expected.closes && (status == RT_CLOSED || status == RT_PEER_LOST);
}

static void await_link(int rank, int peer)
{
    for (int sleeps = 0; !is_linked(rank, peer);)
        sleep_briefly(&sleeps, "a link");
}

/* Returns whether the transfer was promised to end as cancelled. */
static bool maybe_cancel(rt_transfer *transfer, unsigned percent)
{
    if (!chance(percent))
        return false;
    if (chance(60))
        rt_wait(&transfer, 1, RT_UNTIL_ANY, below(1000) * 1e-6);
    bool cancelled = rt_cancel(transfer) == RT_CANCELLED;
    rt_cancel_stalled(transfer);
    return cancelled;
}

/* ---- Sending ---- */

static request post_tensor(const lane *own, unsigned number)
{
    return post_send(own->from, own->to, key_named(own->key), own->rows,
                     own->index << LANE_SHIFT | number);
}

static rt_status conclude_send(const lane *own, request *send)
{
    bool cancelled = maybe_cancel(send->transfer, expected.cancelled_sends);
    if (!cancelled && chance(50))
        CHECK(rt_buffer_send(send->transfer, PATIENCE), "a send never settled");
    else
        finish(send->transfer);
    reclaim_memory(send);
    rt_status status = rt_transfer_status(send->transfer);
    free_request(send);
    EXPECT(!cancelled || status == RT_CANCELLED);
    if (status == RT_PEER_LOST && expected.cuts)
        await_link(own->from, own->to);
    else
        CHECK(status == RT_OK || status == RT_PENDING || is_departure(status) ||
                  (status == RT_CANCELLED && expected.cancelled_sends),
              "a send ended with status %d", status);
    return status;
}

static void send_all(void *argument)
{
    lane *own = argument;
    for (unsigned number = 0; number < own->count;) {
        if (chance(30) && send_at_once(own->from, own->to, key_named(own->key), own->rows,
                                       own->index << LANE_SHIFT | number)) {
            own->sent[number++] = RT_OK;
            continue;
        }
        request window[WINDOW];
        unsigned width = 0;
        for (unsigned wanted = 1 + below(WINDOW); width < wanted && number + width < own->count;
             width++)
            window[width] = post_tensor(own, number + width);
        for (unsigned index = 0; index < width; index++)
            own->sent[number++] = conclude_send(own, &window[index]);
        if (chance(20))
            dawdle(2000);
    }
    senders--;
}

/* ---- Receiving ---- */

static void note_delivery(lane *own, request *receive)
{
    uint64_t serial = read_request(receive);
    unsigned number = (unsigned)serial;
    EXPECT(serial >> LANE_SHIFT == own->index && rt_transfer_peer(receive->transfer) == own->from);
    CHECK(number >= own->next && number <= own->count, "tensor %u came after %u", number,
          own->next - 1);
    own->received[number] = true;
    own->next = number + 1;
}

/* False when no more will come. */
static bool conclude_receive(lane *own, request *receive, bool cancelled)
{
    rt_status status = finish(receive->transfer);
    EXPECT(!cancelled || status == RT_CANCELLED);
    own->receives_ended[status]++;
    own->losses_before[own->next] += status == RT_PEER_LOST;
    if (status == RT_OK) {
        note_delivery(own, receive);
    } else if (status == RT_PEER_LOST && expected.cuts) {
        await_link(own->to, own->from);
    } else {
        CHECK(status == RT_CANCELLED || is_departure(status) ||
                  (status == RT_WITHDRAWN && expected.cancelled_sends),
              "a receive ended with status %d", status);
    }
    free_request(receive);
    return own->next <= own->count && !is_departure(status);
}

/* A receive whose caller goes away, before or after the end. The next one must get its tensor. */
static void receive_in_vain(lane *own)
{
    request receive = post_receive(own->to, own->source, key_named(own->key), own->rows);
    if (!receive.data && chance(50)) {
        dawdle(500);
        rt_cancel_forced(receive.transfer);
    }
    if (finish(receive.transfer) == RT_OK) {
        rt_region *payload = receive.data ? rt_transfer_copy_out(receive.transfer)
                                          : rt_transfer_take(receive.transfer);
        EXPECT(
            rt_transfer_reclaim(receive.transfer, rt_transfer_restore(receive.transfer, payload)));
        EXPECT(rt_transfer_restore(receive.transfer, payload));
        rt_region_release(payload);
        tensors_restored++;
    }
    free_request(&receive);
}

static void receive_all(void *argument)
{
    lane *own = argument;
    for (bool more = true; more;) {
        if (chance(expected.restored_receives))
            receive_in_vain(own);
        request window[WINDOW];
        bool cancelled[WINDOW];
        unsigned width = 1 + below(WINDOW);
        for (unsigned index = 0; index < width; index++)
            window[index] = post_receive(own->to, own->source, key_named(own->key), own->rows);
        for (unsigned index = 0; index < width; index++)
            cancelled[index] = maybe_cancel(window[index].transfer, expected.cancelled_receives);
        for (unsigned index = 0; index < width; index++) {
            if (!more)
                rt_cancel(window[index].transfer);
            more &= conclude_receive(own, &window[index], cancelled[index]);
        }
        if (chance(20))
            dawdle(2000);
    }
}

/* ---- Looking on ---- */

static void read_trace(rt_engine *engine)
{
    uint64_t dropped;
    rt_record *first = rt_engine_take_records(engine, &dropped);
    for (const rt_record *each = first; each; each = each->next)
        EXPECT(each->key.text.length == 0 || memcmp(each->key.text.data, "lane", 4) == 0);
    rt_records_free(first);
}

static void observe(void *unused)
{
    (void)unused;
    rt_engine_start_trace(engines[0]);
    while (observing) {
        int rank = (int)below(MEMBERS);
        size_t count;
        rt_item *items = rt_engine_list(engines[rank], &count);
        for (size_t index = 0; index < count; index++)
            EXPECT(memcmp(items[index].key.text.data, "lane", 4) == 0);
        free(items);
        read_trace(engines[rank]);
        for (rt_notice notice; rt_engine_next_notice(engines[rank], &notice);)
            CHECK(notice.kind == RT_NOTICE_WANTED ||
                      ((expected.cuts || expected.closes) && !strstr(notice.text, "it sent")),
                  "%d says of %d: %s", rank, notice.peer, notice.text);
        dawdle(2000);
    }
}

void start_lanes(troubles coming)
{
    expected = coming;
    senders = LANES;
    observing = true;
    observer = start_thread(observe, NULL);
    for (unsigned index = 0; index < LANES; index++) {
        lane *own = &lanes[index];
        *own = (lane){.index = index, .from = (int)below(MEMBERS), .rows = any_rows()};
        own->to = chance(10) ? own->from : (own->from + 1 + (int)below(MEMBERS - 1)) % MEMBERS;
        /* A receive from anyone fails when all others are lost, whoever sends to it. */
        own->source =
            chance(25) && !(coming.cuts && own->to == own->from) ? RT_ANY_PEER : own->from;
        own->count = 3 + (unsigned)(BYTES_PER_LANE / ROW / own->rows);
        if (own->count > MOST_TENSORS)
            own->count = MOST_TENSORS;
        snprintf(own->key, sizeof own->key, "lane%u", index);
        own->sender = start_thread(send_all, own);
        own->receiver = start_thread(receive_all, own);
    }
}

bool lanes_are_sending(void)
{
    return senders > 0;
}

/* ---- The verdict ---- */

static void judge(const lane *own)
{
    unsigned missing = 0;
    unsigned losses = 0;
    for (unsigned number = 0; number < own->next; number++) {
        rt_status sent = number < own->count ? own->sent[number] : RT_OK;
        losses += own->losses_before[number];
        missing += !own->received[number] && (sent == RT_OK || sent == RT_PENDING);
        if (!own->received[number])
            continue;
        CHECK(sent != RT_CANCELLED, "tensor %u arrived although it was cancelled", number);
        CHECK(missing <= losses, "a tensor before %u was skipped without an error", number);
        missing = losses = 0;
    }
    for (unsigned number = 0; number < own->count; number++)
        sends_ended[own->sent[number]]++;
    for (size_t status = 0; status < COUNT(receives_ended); status++)
        receives_ended[status] += own->receives_ended[status];
}

void finish_lanes(void)
{
    for (lane *own = lanes; own < lanes + LANES; own++) {
        pthread_join(own->sender, NULL);
        request last = post_tensor(own, own->count);
        EXPECT(finish(last.transfer) == (expected.closes ? RT_CLOSED : RT_OK));
        free_request(&last);
    }
    for (lane *own = lanes; own < lanes + LANES; own++) {
        pthread_join(own->receiver, NULL);
        judge(own);
    }
    observing = false;
    pthread_join(observer, NULL);
    expect_idle();
}
