#include "fake_peer.h"

#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "protocol/wire.h"

enum {
    FLOAT32 = 10,
    LARGE = 4100, /* columns, in four rows: just too many to go eagerly */
    HONEST_ROWS = 70,
    TURNS = 4,

    /* Another thread takes a paced send's steps, and a GRANT is due only after its READY. */
    TRICK_AWAIT_READY = FIRST_TRICK + 11,
    TRICK_AWAIT_END, /* of the transfer that the tag counts to */
};

double reply_time = 0.01;

typedef struct pending {
    bool sending;
    int peer;
    rt_key key;
    int64_t shape[2]; /* none in a receive without `out` */
    int64_t spacing;
} pending;

/* conversations.py counts on this order, from which the buffers' ids and the numbers follow. */
static const pending plan[] = {
    {false, FAKE_PEER, {.text = {"w", 1}}, {4, LARGE}, 1},
    {false, FAKE_PEER, {.text = {"w", 1}, .has_step = true}, {4, LARGE}, 2},
    {false, FAKE_PEER, {.text = {"bias", 4}, .has_step = true}, {0}, 0},
    {false, RT_ANY_PEER, {.text = {"w", 1}, .has_step = true, .step = 1}, {0}, 0},
    {false, FAKE_PEER, {.scope = {"job", 3}, .text = {"w", 1}, .has_step = true}, {2, 2}, 1},
    {true, FAKE_PEER, {.text = {"w", 1}}, {4, LARGE}, 1},
    {true, FAKE_PEER, {.text = {"w", 1}, .has_step = true}, {2, 2}, 1},
    {true, FAKE_PEER, {.text = {"bias", 4}, .has_step = true}, {4, LARGE}, 1},
};

static rt_transfer *transfers[COUNT(plan)];
static void *memory[COUNT(plan)];
static request honest_send;
static request honest_receive;

static rt_transfer *post(const pending *wanted, void **data)
{
    int64_t strides[] = {4 * wanted->spacing * wanted->shape[1], 4 * wanted->spacing};
    *data = wanted->spacing ? calloc((size_t)wanted->shape[0], (size_t)strides[0]) : NULL;
    rt_part part = {.data = *data,
                    .dtype = FLOAT32,
                    .dimensions = 2,
                    .shape = wanted->shape,
                    .strides = strides};
    rt_tensor tensor = {.form = RT_ARRAY, .count = 1, .parts = &part};
    rt_status status;
    rt_error error;
    if (wanted->sending)
        return rt_send(engines[VICTIM], wanted->peer, &wanted->key, &tensor, &status, &error);
    return rt_receive(engines[VICTIM], wanted->peer, &wanted->key, *data ? &tensor : NULL,
                      RT_ALL_DTYPES, &status, &error);
}

void meet_fake_peer(bool shm)
{
    rt_error error;
    rt_attachment terms = {.peer_timeout = 30 * PATIENCE, .same_host = true};
    seed_random(1);
    over_shm = true;
    open_engines(2);
    link_engines(VICTIM, BYSTANDER);
    EXPECT(rt_engine_attach(engines[VICTIM], FAKE_PEER, transport_open(shm), &terms, &error) ==
           RT_OK);
    for (size_t index = 0; index < COUNT(plan); index++)
        EXPECT(transfers[index] = post(&plan[index], &memory[index]));
    honest_send = post_send(VICTIM, BYSTANDER, key_named("honest"), HONEST_ROWS, 1);
    honest_receive = post_receive(VICTIM, BYSTANDER, key_named("honest"), HONEST_ROWS);
}

static bool is_awaited(const input *trick)
{
    if (trick->kind != TRICK_AWAIT_READY && trick->kind != TRICK_AWAIT_END)
        return false;
    if (rt_wait(&transfers[trick->tag % COUNT(plan)], 1, RT_UNTIL_ALL, 1e-9))
        return false;
    rt_peer_stats stats;
    rt_engine_peer_stats(engines[VICTIM], FAKE_PEER, &stats);
    return trick->kind == TRICK_AWAIT_END || stats.sent[RT_READY] == 0;
}

void lie(const uint8_t *data, size_t size)
{
    for (input in = {.cursor = data, .end = data + size}; input_next(&in);) {
        transport_say(&in);
        for (double began = rt_now(); is_awaited(&in) && rt_now() - began < reply_time;)
            usleep(50);
    }
    /* Lets payloads move before the link ends. Flickering needs another thread to do the reading.
     */
    for (int turn = 0; turn < TURNS && !transport_flickers(); turn++) {
        rt_wait(&honest_receive.transfer, 1, RT_UNTIL_ALL, 1e-9);
        rt_wait(transfers, 1, RT_UNTIL_ALL, 1e-9);
    }
}

/* Reads a result as the binding would. */
static void use_result(rt_transfer *receive)
{
    rt_bytes found = rt_transfer_found(receive);
    rt_region *result = rt_transfer_take(receive);
    rt_reader reader = {0};
    EXPECT(found.length == 0 || rt_reader_open(&reader, found));
    for (size_t index = 0; index < reader.count; index++) {
        EXPECT(rt_reader_next(&reader) && reader.position < reader.count);
        if (result && reader.size)
            (void)((volatile char *)rt_region_data(result))[reader.offset + reader.size - 1];
    }
    rt_region_release(result);
}

static void end_transfers(FILE *report)
{
    for (size_t index = 0; index < COUNT(plan); index++) {
        if (plan[index].peer == RT_ANY_PEER)
            rt_cancel(transfers[index]);
        rt_status status = finish(transfers[index]);
        free(memory[index]);
        use_result(transfers[index]);
        rt_transfer_release(transfers[index]);
        if (report && status == RT_OK)
            fprintf(report, "delivered: %zu\n", index);
    }
}

static void expect_bystander_served(void)
{
    request receive = post_receive(BYSTANDER, VICTIM, key_named("honest"), HONEST_ROWS);
    request send = post_send(BYSTANDER, VICTIM, key_named("honest"), HONEST_ROWS, 2);
    request *all[] = {&receive, &honest_send, &honest_receive, &send};
    for (size_t index = 0; index < COUNT(all); index++)
        EXPECT(finish(all[index]->transfer) == RT_OK);
    EXPECT(read_request(&receive) == 1 && read_request(&honest_receive) == 2);
    for (size_t index = 0; index < COUNT(all); index++)
        free_request(all[index]);
    EXPECT(is_linked(VICTIM, BYSTANDER) && is_linked(BYSTANDER, VICTIM));
}

void part_from_fake_peer(FILE *report)
{
    for (time_t began = time(NULL); transport_pause();)
        CHECK(time(NULL) - began < PATIENCE, "the liar was never dropped");
    end_transfers(report);
    expect_bystander_served();
    for (rt_notice notice; rt_engine_next_notice(engines[VICTIM], &notice);) {
        CHECK(notice.peer == FAKE_PEER, "of the bystander: %s", notice.text);
        if (report)
            fprintf(report, "notice: %s\n", notice.text);
    }
    free_engines();
    transport_close();
}
