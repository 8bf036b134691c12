#include "cluster.h"

#include <dirent.h>
#include <unistd.h>

#include "support/loopback.h"

rt_engine *engines[MEMBERS];
bool over_shm;

/* ---- Threads and chance ---- */

static _Thread_local uint64_t random_state;

void seed_random(uint64_t seed)
{
    random_state = seed * 0x9e3779b97f4a7c15u;
}

unsigned below(unsigned bound)
{
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (unsigned)((random_state >> 32) * bound >> 32);
}

bool chance(unsigned percent)
{
    return below(100) < percent;
}

typedef struct errand {
    void (*work)(void *);
    void *argument;
    uint64_t seed;
} errand;

static void *run_errand(void *given)
{
    errand mine = *(errand *)given;
    free(given);
    seed_random(mine.seed);
    mine.work(mine.argument);
    return NULL;
}

pthread_t start_thread(void (*work)(void *), void *argument)
{
    errand *given = malloc(sizeof *given);
    *given = (errand){work, argument, below(UINT32_MAX)};
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, run_errand, given) == 0);
    return thread;
}

void dawdle(unsigned most_microseconds)
{
    usleep(below(most_microseconds));
}

void sleep_briefly(int *sleeps, const char *awaited)
{
    CHECK(++*sleeps < PATIENCE * 5000, "waited in vain for %s", awaited);
    usleep(200);
}

/* ---- Engines and links ---- */

void open_engines(int count)
{
    for (int rank = 0; rank < count; rank++) {
        rt_error error;
        rt_options options = {
            .size = MEMBERS,
            .rank = rank,
            .peer_timeout = 30 * PATIENCE,
            .spin = 100e-6,
            .max_buffered_bytes = 12 << 20,
        };
        CHECK(engines[rank] = rt_engine_open(&options, &error), "%s", error.text);
    }
}

static void connect_lanes(const int ranks[2], rt_lane *lanes[2])
{
    int sockets[2];
    rt_error error;
    connect_on_loopback(sockets);
    for (int end = 0; end < 2; end++) {
        rt_lane_options options = {.socket = sockets[end], .calling = end};
        lanes[end] = rt_lane_open(engines[ranks[end]], over_shm ? "shm" : "tcp", &options, &error);
        CHECK(lanes[end], "%s", error.text);
    }
    for (rt_address addresses[2] = {0}; !addresses[0].last;) {
        const rt_address said[] = {addresses[0], addresses[1]};
        for (int end = 0; end < 2; end++) {
            rt_bytes theirs = {said[!end].bytes, said[!end].length};
            rt_status status =
                rt_lane_connect(engines[ranks[end]], lanes[end], theirs, &addresses[end], &error);
            CHECK(status == RT_OK, "%s", error.text);
        }
    }
}

static rt_peer_stats stats_of(int rank, int peer)
{
    rt_peer_stats stats;
    rt_engine_peer_stats(engines[rank], peer, &stats);
    return stats;
}

void link_engines(int rank, int peer)
{
    rt_lane *lanes[2];
    int ranks[] = {rank, peer};
    connect_lanes(ranks, lanes);
    uint64_t seen[] = {stats_of(peer, rank).headers_seen, stats_of(rank, peer).headers_seen};
    uint32_t kept[] = {stats_of(peer, rank).credits_kept, stats_of(rank, peer).credits_kept};
    for (int end = 0; end < 2; end++) {
        rt_error error;
        /* A short time-out is claimed, so that heartbeats mingle with the traffic. */
        rt_attachment terms = {.peer_timeout = 0.1,
                               .same_host = true,
                               .headers_seen = seen[end],
                               .credits_kept = kept[end]};
        rt_status status =
            rt_engine_attach(engines[ranks[end]], ranks[!end], lanes[end], &terms, &error);
        CHECK(status == RT_OK, "%s", error.text);
    }
}

void link_all(void)
{
    for (int rank = 0; rank < MEMBERS; rank++) {
        for (int peer = 0; peer < rank; peer++)
            link_engines(rank, peer);
    }
}

bool is_linked(int rank, int peer)
{
    return stats_of(rank, peer).linked;
}

void cut_link(int rank, int peer)
{
    rt_engine_drop(engines[rank], peer, "it was cut on purpose");
    for (int sleeps = 0; is_linked(peer, rank);)
        sleep_briefly(&sleeps, "a cut to be noticed");
}

static bool is_idle(int rank)
{
    size_t count;
    free(rt_engine_list(engines[rank], &count));
    for (int peer = 0; peer < MEMBERS; peer++)
        count += stats_of(rank, peer).buffered_bytes;
    return count == 0;
}

void expect_idle(void)
{
    for (int rank = 0; rank < MEMBERS; rank++) {
        for (int sleeps = 0; !is_idle(rank);)
            sleep_briefly(&sleeps, "an engine to let go of everything");
    }
}

void free_engines(void)
{
    for (int rank = 0; rank < MEMBERS; rank++) {
        if (!engines[rank])
            continue;
        rt_engine_close(engines[rank]);
        rt_engine_free(engines[rank]);
        engines[rank] = NULL;
    }
}

int count_descriptors(void)
{
    /* The shared heap's is opened once, and kept. */
    rt_region_release(rt_region_share(1));
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* ---- Transfers ---- */

rt_key key_named(const char *text)
{
    return (rt_key){.text = {text, strlen(text)}};
}

rt_status finish(rt_transfer *transfer)
{
    CHECK(rt_wait(&transfer, 1, RT_UNTIL_ALL, PATIENCE), "a transfer never ended");
    return rt_transfer_status(transfer);
}
