/*
 * Runs one of the cases of cases.h on one transport.
 *
 *     suite CASE shm|tcp
 *     suite CASE mock-streams|mock-puts|mock-gets SEEDS
 *     suite CASE verbs DEVICE and the numbers of rt_verbs_options
 *     suite CASE ofi PROVIDER DEVICE HOST
 */
#include <dirent.h>

#include "rdma_transport_verbs.h"
#include "transport/cases.h"

#define ENTRY(name) {#name, name},
static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {CASES(ENTRY)};

static int count_descriptors(void)
{
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static void run_case(void (*run)(void))
{
    run();
    close_ends();
    rt_region_release(source);
    rt_region_release(target);
    source = target = NULL;
}

static void run_on_mock(void (*run)(void), const char *kind, uint64_t seed)
{
    mock_options options = {
        .seed = seed,
        .can = {.max_frame = seed % 3 ? 9000 : RT_MAX_FRAME,
                .eager_limit = 8192,
                .batches = seed & 2},
        .window = 20000 << seed % 5,
        .put_slots = 1 + seed % 7 * 3,
        .claims = 2 + seed % 9,
        .duplicates = 30,
        .splits_chunks = strcmp(kind, "mock-streams") == 0,
    };
    if ((options.can.puts = strcmp(kind, "mock-puts") == 0)) {
        options.can.max_put = 300 << seed % 11;
        options.can.max_copied_put = 256;
    }
    options.can.shares_heap = strcmp(kind, "mock-gets") == 0;
    options.can.gets = options.can.shares_heap && seed & 4;
    fprintf(stderr, "seed %d\n", (int)seed);
    route = network = mock_open(&options);
    transport = &mock_transport;
    sleeping = seed & 1;
    run_case(run);
    mock_close(network);
}

int main(int count, char **words)
{
    EXPECT(count >= 3);
    size_t index = 0;
    while (strcmp(cases[index].name, words[1]) != 0)
        CHECK(++index < sizeof cases / sizeof *cases, "there is no case %s", words[1]);
    if (!(transport = rt_transport_find(words[2]))) {
        EXPECT(count == 4);
        for (int seed = 0; seed < atoi(words[3]); seed++)
            run_on_mock(cases[index].run, words[2], seed);
        return 0;
    }
    rt_verbs_options verbs;
    if (count == 13) {
        verbs = (rt_verbs_options){.device = words[3]};
        int *numbers[] = {&verbs.port,          &verbs.gid_index, &verbs.pkey_index,
                          &verbs.queue_depth,   &verbs.timeout,   &verbs.retry_count,
                          &verbs.service_level, &verbs.mtu,       &verbs.traffic_class};
        for (int number = 0; number < 9; number++)
            *numbers[number] = atoi(words[4 + number]);
        route = &verbs;
    }
    rt_ofi_device ofi;
    if (count == 6) {
        ofi = ofi_route(words + 3);
        route = &ofi;
    }
    run_case(cases[index].run);
    /* The first run has opened what lasts as long as the process. */
    int descriptors = count_descriptors();
    sleeping = true;
    run_case(cases[index].run);
    EXPECT(count_descriptors() == descriptors);
    return 0;
}
