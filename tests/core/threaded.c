/*
 * The engine under many threads.
 *
 *     threaded CASE shm|tcp ROUNDS [SEED]
 */
#include <sched.h>

#include "fetches.h"
#include "lanes.h"

enum {
    THREADS = 6,
    STEPS = 12,
    BATCH = 24,
};

static void run_threads(void (*work)(void *), void *argument)
{
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++)
        threads[index] = start_thread(work, argument);
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
}

/* ---- Lanes. A case returns whether its trouble has struck yet. ---- */

static bool tensors_arrive_whole_and_in_order(void)
{
    /* Early sends wait for their links. */
    start_lanes((troubles){0});
    link_all();
    finish_lanes();
    return receives_ended[RT_OK];
}

static bool cancelled_receives_lose_nothing(void)
{
    link_all();
    start_lanes((troubles){.cancelled_receives = 40});
    finish_lanes();
    return receives_ended[RT_CANCELLED] > receives_ended[RT_OK] / 10;
}

static bool restored_tensors_come_once_and_in_order(void)
{
    link_all();
    start_lanes((troubles){.cancelled_receives = 10, .restored_receives = 50});
    finish_lanes();
    return tensors_restored > 0;
}

static bool cancelled_sends_never_arrive(void)
{
    link_all();
    start_lanes((troubles){.cancelled_sends = 40, .cancelled_receives = 10});
    finish_lanes();
    return sends_ended[RT_CANCELLED] && receives_ended[RT_WITHDRAWN];
}

static bool cut_links_skip_no_tensor_in_silence(void)
{
    link_all();
    start_lanes((troubles){.cancelled_sends = 5, .cancelled_receives = 10, .cuts = true});
    for (int cuts = 0; cuts < 40 && lanes_are_sending(); cuts++) {
        int rank = (int)below(MEMBERS);
        int peer = (rank + 1 + (int)below(MEMBERS - 1)) % MEMBERS;
        dawdle(10000);
        cut_link(rank, peer);
        link_engines(rank, peer);
    }
    finish_lanes();
    return sends_ended[RT_PEER_LOST] && receives_ended[RT_PEER_LOST];
}

static void close_all(void *unused)
{
    (void)unused;
    for (unsigned first = below(MEMBERS), index = 0; index < MEMBERS; index++) {
        rt_engine *engine = engines[(first + index) % MEMBERS];
        dawdle(40000);
        if (chance(50)) {
            rt_engine_leave(engine);
            rt_engine_drain(engine, below(5000) * 1e-6);
        }
        rt_engine_close(engine);
    }
}

static bool closing_ends_every_transfer(void)
{
    link_all();
    start_lanes((troubles){.cancelled_sends = 5, .cancelled_receives = 5, .closes = true});
    dawdle(60000);
    run_threads(close_all, NULL);
    finish_lanes();
    return receives_ended[RT_OK] && receives_ended[RT_CLOSED] && receives_ended[RT_PEER_LOST];
}

/* ---- Aborts ---- */

static const rt_bytes reason = {"on purpose", 10};
static pthread_barrier_t step_begins;
static atomic_int thread_numbers;
static atomic_int aborted_sends;

static bool ended_by_abort(request *each, uint64_t step)
{
    rt_status status = finish(each->transfer);
    CHECK(status == RT_OK || (status == RT_ABORTED && step % 2), "status %d in step %lu", status,
          step);
    EXPECT(status == RT_OK || strcmp(rt_transfer_detail(each->transfer), reason.data) == 0);
    return status == RT_ABORTED;
}

/* Odd steps are aborted, by any number of threads, and one receive in them has no send. */
static void take_step(int number, uint64_t step)
{
    int from = number % MEMBERS;
    int to = (from + 1) % MEMBERS;
    rt_key key = {.text = {&"abcdef"[number], 1}, .has_step = true, .step = step};
    rt_key unsent = {.text = {"unsent", 6}, .has_step = true, .step = step | 1};
    uint64_t serial = step * THREADS + (uint64_t)number;
    int64_t rows = any_rows();
    bool receiver_first = chance(50);
    request receive = receiver_first ? post_receive(to, from, key, rows) : (request){0};
    request send = post_send(from, to, key, rows, serial);
    if (!receiver_first)
        receive = post_receive(to, from, key, rows);
    if (step % 2) {
        request hopeless = post_receive(to, from, unsent, 100);
        if (number == 0 || chance(20))
            EXPECT(rt_abort(engines[below(MEMBERS)], key.scope, step, reason) == RT_OK);
        EXPECT(ended_by_abort(&hopeless, step));
        free_request(&hopeless);
    }
    aborted_sends += ended_by_abort(&send, step);
    free_request(&send);
    EXPECT(ended_by_abort(&receive, step) || read_request(&receive) == serial);
    free_request(&receive);
}

static void take_steps(void *unused)
{
    (void)unused;
    int number = thread_numbers++ % THREADS;
    for (uint64_t step = 0; step < STEPS; step++) {
        pthread_barrier_wait(&step_begins);
        take_step(number, step);
    }
}

static bool aborts_end_their_step_and_no_other(void)
{
    link_all();
    pthread_barrier_init(&step_begins, NULL, THREADS);
    run_threads(take_steps, NULL);
    pthread_barrier_destroy(&step_begins);
    expect_idle();
    return aborted_sends;
}

/* ---- One batch, and many ways to see it end ---- */

static int64_t batch_rows[BATCH];
static request sends[BATCH];
static request receives[BATCH];

static rt_key batch_key(uint64_t index)
{
    return (rt_key){.text = {"batch", 5}, .has_step = true, .step = index};
}

static void receive_batch(void)
{
    for (uint64_t index = 0; index < BATCH; index++) {
        batch_rows[index] = any_rows();
        receives[index] = post_receive(1 + index % 2, 0, batch_key(index), batch_rows[index]);
    }
}

static void send_batch(void *unused)
{
    (void)unused;
    for (uint64_t index = 0; index < BATCH; index++) {
        sends[index] = post_send(0, 1 + index % 2, batch_key(index), batch_rows[index], index);
        dawdle(500);
    }
}

static void free_batch(void)
{
    for (uint64_t index = 0; index < BATCH; index++) {
        EXPECT(finish(sends[index].transfer) == RT_OK);
        free_request(&sends[index]);
        EXPECT(!receives[index].transfer || read_request(&receives[index]) == index);
        if (receives[index].transfer)
            free_request(&receives[index]);
    }
}

static void wait_for_some(void *unused)
{
    (void)unused;
    rt_transfer *left[BATCH];
    size_t count = 0;
    /* A stride of 2 keeps to one engine. */
    for (unsigned stride = 1 + below(2), index = below(2); index < BATCH; index += stride)
        left[count++] = receives[index].transfer;
    while (count) {
        rt_until until = chance(90) ? RT_UNTIL_ANY : RT_UNTIL_ALL;
        rt_wait(left, count, until, below(300) * 1e-6);
        CHECK(rt_wait(left, count, until, PATIENCE), "a waiter was never woken");
        size_t before = count;
        for (size_t index = count; index-- > 0;) {
            if (rt_transfer_status(left[index]) != RT_PENDING)
                left[index] = left[--count];
        }
        EXPECT(until == RT_UNTIL_ALL ? count == 0 : count < before);
    }
}

static bool every_waiter_is_woken(void)
{
    link_all();
    receive_batch();
    pthread_t sender = start_thread(send_batch, NULL);
    run_threads(wait_for_some, NULL);
    pthread_join(sender, NULL);
    free_batch();
    return true;
}

static atomic_int notified;

static void listen_for_endings(void *queue)
{
    void *contexts[3];
    for (int count; (count = rt_cq_wait(queue, contexts, COUNT(contexts), 30 * PATIENCE)) >= 0;) {
        for (int index = 0; index < count; index++) {
            request *ended = contexts[index];
            EXPECT(read_request(ended) == (uint64_t)(ended - receives));
            free_request(ended);
            notified++;
        }
    }
}

static bool listeners_hear_of_each_ending_once(void)
{
    pthread_t listeners[4];
    notified = 0;
    link_all();
    rt_cq *queues[] = {rt_cq_open(engines[1], true), rt_cq_open(engines[2], false)};
    EXPECT(queues[0] && queues[1]);
    for (size_t index = 0; index < COUNT(listeners); index++)
        listeners[index] = start_thread(listen_for_endings, queues[index % 2]);
    receive_batch();
    pthread_t sender = start_thread(send_batch, NULL);
    for (int index = 0; index < BATCH; index++) {
        EXPECT(rt_cq_add(queues[index % 2], receives[index].transfer, &receives[index]));
        dawdle(1000);
    }
    pthread_join(sender, NULL);
    for (int sleeps = 0; notified < BATCH;)
        sleep_briefly(&sleeps, "the listeners");
    free_batch();
    rt_engine_close(engines[1]);
    rt_engine_close(engines[2]);
    for (size_t index = 0; index < COUNT(listeners); index++)
        pthread_join(listeners[index], NULL);
    rt_cq_close(queues[0]);
    rt_cq_close(queues[1]);
    EXPECT(notified == BATCH);
    return true;
}

/* Takes each of the batch's sends from the queue, once. */
static void take_sends(void *queue)
{
    bool taken[BATCH] = {0};
    for (int count = 0; count < BATCH; count++) {
        void *ended;
        CHECK(rt_cq_wait(queue, &ended, 1, PATIENCE) == 1, "a queue missed an ending");
        EXPECT(!taken[(request *)ended - sends]);
        taken[(request *)ended - sends] = true;
    }
    EXPECT(rt_cq_wait(queue, &(void *){0}, 1, 0) == 0);
}

static void free_released_batch(void)
{
    for (uint64_t index = 0; index < BATCH; index++) {
        finish(receives[index].transfer);
        EXPECT(read_request(&receives[index]) == index);
        free_request(&receives[index]);
    }
    expect_idle();
    for (int index = 0; index < BATCH; index++)
        reclaim_memory(&sends[index]);
}

static bool a_released_transfer_ends_in_both_its_queues(void)
{
    link_all();
    rt_cq *earlier = rt_cq_open(engines[0], false);
    rt_cq *queues[] = {rt_cq_open(engines[0], false), rt_cq_open(engines[0], true)};
    pthread_t takers[] = {start_thread(take_sends, queues[0]), start_thread(take_sends, queues[1])};
    receive_batch();
    for (uint64_t index = 0; index < BATCH; index++) {
        sends[index] = post_send(0, 1 + index % 2, batch_key(index), batch_rows[index], index);
        EXPECT(rt_cq_add(earlier, sends[index].transfer, NULL));
        for (size_t kind = 0; kind < COUNT(queues); kind++) {
            dawdle(300);
            EXPECT(rt_cq_add(queues[kind], sends[index].transfer, &sends[index]));
        }
        rt_transfer_release(sends[index].transfer);
    }
    for (size_t kind = 0; kind < COUNT(queues); kind++) {
        pthread_join(takers[kind], NULL);
        rt_cq_close(queues[kind]);
    }
    EXPECT(rt_cq_wait(earlier, &(void *){0}, 1, 0) == 0);
    rt_cq_close(earlier);
    free_released_batch();
    return true;
}

static bool the_transfers_of_a_closed_queue_go_on(void)
{
    link_all();
    rt_cq *queue = rt_cq_open(engines[0], chance(50));
    receive_batch();
    bool some_were_pending = false;
    for (uint64_t index = 0; index < BATCH; index++) {
        sends[index] = post_send(0, 1 + index % 2, batch_key(index), batch_rows[index], index);
        EXPECT(rt_cq_add(queue, sends[index].transfer, NULL));
        some_were_pending = rt_transfer_status(sends[index].transfer) == RT_PENDING;
        rt_transfer_release(sends[index].transfer);
    }
    rt_cq_close(queue);
    free_released_batch();
    return some_were_pending;
}

static atomic_int wakes_seen;

static void count_wakes(void *queue)
{
    while (rt_cq_wait(queue, &(void *){0}, 1, 30 * PATIENCE) == 0)
        wakes_seen++;
}

static bool each_wake_ends_one_wait(void)
{
    link_all();
    for (int passive = 0; passive < 2; passive++) {
        rt_cq *queue = rt_cq_open(engines[passive], passive);
        pthread_t waiters[] = {start_thread(count_wakes, queue), start_thread(count_wakes, queue)};
        wakes_seen = 0;
        for (int wakes = 0; wakes < BATCH; wakes++) {
            dawdle(300);
            rt_cq_wake(queue);
            for (int sleeps = 0; wakes_seen <= wakes;)
                sleep_briefly(&sleeps, "a wake");
        }
        rt_engine_close(engines[passive]);
        for (size_t index = 0; index < COUNT(waiters); index++)
            pthread_join(waiters[index], NULL);
        EXPECT(wakes_seen == BATCH);
        rt_cq_close(queue);
    }
    return true;
}

static void send_and_leave(void *unused)
{
    send_batch(unused);
    for (int index = 0; index < BATCH; index++) {
        if (rt_buffer_send(sends[index].transfer, 0))
            reclaim_memory(&sends[index]);
    }
    rt_engine_leave(engines[0]);
    EXPECT(rt_engine_drain(engines[0], PATIENCE));
    rt_engine_close(engines[0]);
}

static bool a_leaver_delivers_what_it_sent(void)
{
    link_all();
    for (int index = 0; index < BATCH; index++)
        batch_rows[index] = any_rows();
    pthread_t leaver = start_thread(send_and_leave, NULL);
    for (int sleeps = 0; is_linked(1, 0);)
        sleep_briefly(&sleeps, "the goodbye");
    for (uint64_t index = 0; index < BATCH; index++) {
        receives[index] = post_receive(1 + index % 2, 0, batch_key(index), batch_rows[index]);
        finish(receives[index].transfer);
    }
    pthread_join(leaver, NULL);
    free_batch();
    return true;
}

/* ---- Faults of the caller's, which show that the sanitizers see into the core ---- */

static bool out_is_written_while_it_is_lent(void)
{
    link_all();
    request receive = post_receive(1, 0, key_named("w"), 1);
    request send = post_send(0, 1, key_named("w"), 1, 0);
    if (receive.data)
        memset(receive.data, 0, ROW);
    finish(receive.transfer);
    free_request(&receive);
    free_request(&send);
    return false;
}

static bool out_is_freed_while_it_is_lent(void)
{
    link_all();
    request receive = post_receive(1, 0, key_named("w"), 1);
    reclaim_memory(&receive);
    request send = post_send(0, 1, key_named("w"), 1, 0);
    finish(receive.transfer);
    free_request(&receive);
    free_request(&send);
    return false;
}

static bool a_transfer_is_never_released(void)
{
    post_receive(1, 0, key_named("w"), 1);
    return true;
}

/* ---- Running ---- */

/* test_threads.py finds the cases by this macro. */
#define CASE(name) {#name, name}
#define FAULT CASE

static const struct {
    const char *name;
    bool (*play)(void);
} cases[] = {
    CASE(tensors_arrive_whole_and_in_order),
    CASE(cancelled_receives_lose_nothing),
    CASE(restored_tensors_come_once_and_in_order),
    CASE(cancelled_sends_never_arrive),
    CASE(cut_links_skip_no_tensor_in_silence),
    CASE(closing_ends_every_transfer),
    CASE(aborts_end_their_step_and_no_other),
    CASE(every_waiter_is_woken),
    CASE(listeners_hear_of_each_ending_once),
    CASE(a_leaver_delivers_what_it_sent),
    CASE(a_released_transfer_ends_in_both_its_queues),
    CASE(the_transfers_of_a_closed_queue_go_on),
    CASE(each_wake_ends_one_wait),
    CASE(a_fetch_gets_one_version_whole),
    CASE(cut_links_leave_nothing_of_a_fetch),
    CASE(closing_ends_every_fetch_and_publication),
    CASE(a_fetch_fails_if_its_link_is_replaced_while_it_plans),
    CASE(a_lease_ends_if_its_link_is_replaced_while_it_is_served),
    CASE(a_reader_that_freezes_as_it_opens_delays_no_other),
    FAULT(out_is_written_while_it_is_lent),
    FAULT(out_is_freed_while_it_is_lent),
    FAULT(a_transfer_is_never_released),
};

/* Spinning and copying on several threads depend on the machine's size, so rounds pretend. */
static atomic_int processors;

int __wrap_sched_getaffinity(pid_t process, size_t size, cpu_set_t *allowed)
{
    (void)process;
    CPU_ZERO_S(size, allowed);
    for (int index = 0; index < processors; index++)
        CPU_SET_S(index, size, allowed);
    return 0;
}

/* Chance decides whether a trouble strikes, so more rounds are played until it has. */
static void play(bool (*round)(void), int rounds)
{
    int descriptors = count_descriptors();
    bool struck = false;
    for (int played = 0; played < rounds || !struck; played++) {
        CHECK(played < rounds + 200, "the case never reached what it is meant to test");
        processors = (int[]){16, 2, 4, 1}[played % 4];
        open_engines(MEMBERS);
        struck = round();
        free_engines();
    }
    CHECK(count_descriptors() == descriptors, "descriptors have leaked");
}

int main(int argc, char **argv)
{
    for (size_t index = 0; argc >= 4 && index < COUNT(cases); index++) {
        if (strcmp(argv[1], cases[index].name) != 0)
            continue;
        over_shm = strcmp(argv[2], "shm") == 0;
        seed_random(argc > 4 ? strtoull(argv[4], NULL, 10) : 1);
        play(cases[index].play, atoi(argv[3]));
        return 0;
    }
    fprintf(stderr, "usage: %s CASE shm|tcp ROUNDS [SEED]\n", argv[0]);
    return 2;
}
