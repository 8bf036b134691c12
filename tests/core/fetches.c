/* Ranks 0 and 1 publish overlapping shards of each model, and every rank fetches them. */
#include "fetches.h"

#include "publish/plan.h"
#include "request.h"
#include "worker/lock.h"

enum {
    UINT8 = 5,
    BLANK = 0xee,
    SOURCES = 2,
    READERS = 5,
    VERSIONS = 8,
    MOST_TENSORS = 80,
};

typedef struct model {
    const char *key;
    size_t tensors;
    int64_t rows;
} model;

/* One goes eagerly, one has a catalog that readers keep, and one takes a while. */
static const model models[] = {{"small", 1, 6}, {"many", MOST_TENSORS, 3}, {"large", 2, 900}};

static rt_publisher *publishers[MEMBERS];
static rt_fetcher *fetchers[MEMBERS];

static void open_services(void)
{
    for (int rank = 0; rank < MEMBERS; rank++) {
        EXPECT(publishers[rank] = rt_publisher_open(engines[rank]));
        EXPECT(fetchers[rank] = rt_fetcher_open(engines[rank]));
    }
}

static bool only_listens(rt_engine *engine)
{
    rt_lock(engine);
    bool only = true;
    RT_EACH (node, &engine->jobs)
        only &= RT_OWNER(node, rt_job, of_engine) == engine->server;
    rt_unlock(engine);
    return only;
}

/* Fails if anything is left of a conversation. */
static void close_services(void)
{
    for (int rank = 0; rank < MEMBERS; rank++) {
        for (int sleeps = 0; !only_listens(engines[rank]);)
            sleep_briefly(&sleeps, "the conversations to end");
    }
    expect_idle();
    for (int rank = 0; rank < MEMBERS; rank++) {
        rt_engine_close(engines[rank]);
        rt_publisher_free(publishers[rank]);
        rt_fetcher_free(fetchers[rank]);
    }
}

/* ---- Values ---- */

/* The same box of each of a model's tensors, with its memory and its transfer. */
typedef struct boxes {
    const model *model;
    int64_t offset[2];
    int64_t extent[2];
    char *data;
    rt_region *region;
    rt_transfer *transfer;
} boxes;

static size_t size_of_one(const boxes *self)
{
    return (size_t)(self->extent[0] * self->extent[1]);
}

static size_t size_of_all(const boxes *self)
{
    return self->model->tensors * size_of_one(self);
}

static const char *expected_row(const boxes *self, uint64_t step, size_t tensor, int64_t row)
{
    return row_of(step * MOST_TENSORS + tensor, self->offset[0] + row) + self->offset[1];
}

static void allocate(boxes *self)
{
    self->region = chance(30) ? rt_region_share(size_of_all(self)) : NULL;
    self->data = self->region ? rt_region_data(self->region) : malloc(size_of_all(self));
    memset(self->data, BLANK, size_of_all(self));
}

/* Overwrites the memory first, so that a later read or write is noticed. */
static void reclaim(boxes *self)
{
    if (self->data)
        memset(self->data, ~BLANK, size_of_all(self));
    if (self->region)
        rt_region_release(self->region);
    else
        free(self->data);
    if (self->transfer)
        rt_transfer_release(self->transfer);
    *self = (boxes){0};
}

typedef struct described {
    rt_value value;
    int64_t shape[2];
    char names[MOST_TENSORS];
    rt_part parts[MOST_TENSORS];
    rt_placement placements[MOST_TENSORS];
} described;

static const rt_value *describe(const boxes *self, described *room)
{
    *room = (described){.shape = {self->model->rows, ROW}};
    for (size_t index = 0; index < self->model->tensors; index++) {
        room->names[index] = (char)index;
        room->parts[index] = (rt_part){.name = {&room->names[index], 1},
                                       .data = self->data + index * size_of_one(self),
                                       .dtype = UINT8,
                                       .dimensions = 2,
                                       .shape = self->extent};
        room->placements[index] = (rt_placement){self->offset, room->shape, index};
    }
    room->value.tensor =
        (rt_tensor){.form = RT_MAPPING, .count = self->model->tensors, .parts = room->parts};
    room->value.placements = room->placements;
    return &room->value;
}

static boxes shard_of(const model *model, int rank)
{
    return (boxes){model, .offset = {rank * model->rows / 3}, .extent = {2 * model->rows / 3, ROW}};
}

static boxes whole_of(const model *model)
{
    return (boxes){model, .extent = {model->rows, ROW}};
}

static boxes any_box_in(boxes outer)
{
    for (int axis = 0; axis < 2 && chance(70); axis++) {
        int64_t skipped = below((unsigned)outer.extent[axis]);
        outer.offset[axis] += skipped;
        outer.extent[axis] = 1 + below((unsigned)(outer.extent[axis] - skipped));
    }
    return outer;
}

/* ---- Publishing and fetching ---- */

/* It has no transfer if the engine is closed. */
static boxes publish(const model *model, int rank, uint64_t step)
{
    boxes self = shard_of(model, rank);
    allocate(&self);
    char *to = self.data;
    for (size_t tensor = 0; tensor < model->tensors; tensor++) {
        for (int64_t row = 0; row < self.extent[0]; row++, to += ROW)
            memcpy(to, expected_row(&self, step, tensor, row), ROW);
    }
    rt_key key = {.text = key_named(model->key).text, .has_step = true, .step = step};
    rt_status status;
    rt_error error;
    self.transfer =
        rt_publish(publishers[rank], &key, describe(&self, &(described){0}), &status, &error);
    CHECK(self.transfer || status == RT_CLOSED, "%s", error.text);
    return self;
}

static rt_status unpublish(boxes *version, double timeout)
{
    rt_status status = RT_CLOSED;
    if (version->transfer) {
        rt_unpublish(version->transfer, timeout);
        status = finish(version->transfer);
    }
    reclaim(version);
    return status;
}

/* Into its memory, if it has any. */
static void fetch(boxes *self, int rank, const int *sources, size_t count, uint64_t least)
{
    rt_key key = {.text = key_named(self->model->key).text, .has_step = true, .step = least};
    described room;
    rt_status status;
    rt_error error;
    self->transfer =
        rt_fetch(fetchers[rank], &key, sources, count, self->data ? describe(self, &room) : NULL,
                 RT_ALL_DTYPES, &status, &error);
    CHECK(self->transfer, "%s", error.text);
}

/* Checks every byte, and returns the step. */
static uint64_t read_fetched(boxes *self)
{
    uint64_t step = rt_fetch_result(self->transfer)->step;
    rt_region *result = self->data ? NULL : rt_transfer_take(self->transfer);
    size_t pitch = result ? rt_round_up(size_of_one(self), 64) : size_of_one(self);
    for (size_t tensor = 0; tensor < self->model->tensors; tensor++) {
        const char *got = (result ? (char *)rt_region_data(result) : self->data) + tensor * pitch;
        for (int64_t row = 0; row < self->extent[0]; row++, got += self->extent[1])
            CHECK(!memcmp(got, expected_row(self, step, tensor, row), (size_t)self->extent[1]),
                  "row %ld of tensor %zu is not of step %lu", row, tensor, step);
    }
    rt_region_release(result);
    return step;
}

static bool is_untouched(const boxes *self)
{
    return !self->data || (*self->data == (char)BLANK &&
                           !memcmp(self->data, self->data + 1, size_of_all(self) - 1));
}

/* ---- Many threads ---- */

static atomic_int trainers_left;
static atomic_int fetches_ended[RT_GPU_FAILED + 1];

static double any_timeout(void)
{
    return chance(50) ? below(1000) * 1e-6 : 2 * PATIENCE;
}

/* A version is closed either before the next is published, or once that has taken over. */
static void train(void *model)
{
    boxes open[SOURCES] = {0};
    for (uint64_t step = 0; step < VERSIONS; step++) {
        for (int rank = 0; rank < SOURCES; rank++) {
            if (chance(50))
                unpublish(&open[rank], any_timeout());
            boxes next = publish(model, rank, step);
            unpublish(&open[rank], any_timeout());
            open[rank] = next;
        }
        dawdle(8000);
    }
    for (int rank = 0; rank < SOURCES; rank++)
        unpublish(&open[rank], any_timeout());
    trainers_left--;
}

static void fetch_any(int rank, const model *model, uint64_t *least)
{
    int first = (int)below(SOURCES), sources[] = {first, !first};
    size_t count = chance(75) ? SOURCES : 1;
    boxes self = count == SOURCES ? whole_of(model) : shard_of(model, first);
    if (count == 1 || chance(60)) {
        self = any_box_in(self);
        allocate(&self);
    }
    fetch(&self, rank, sources, count, *least);
    rt_wait(&self.transfer, 1, RT_UNTIL_ALL, chance(30) ? below(1000) * 1e-6 : 0.05);
    rt_fetch_explain(self.transfer, &(rt_error){0});
    bool forced = chance(30);
    if (forced)
        rt_cancel_forced(self.transfer);
    bool cancelled = rt_cancel(self.transfer) == RT_CANCELLED;
    rt_status status = finish(self.transfer);
    EXPECT(cancelled == (status == RT_CANCELLED));
    EXPECT(!cancelled || forced || is_untouched(&self));
    CHECK(status == RT_OK || cancelled || status == RT_WITHDRAWN || status == RT_PEER_LOST ||
              status == RT_CLOSED,
          "status %d", status);
    if (status == RT_OK) {
        uint64_t step = read_fetched(&self);
        EXPECT(step >= *least);
        *least = step + chance(30);
    }
    fetches_ended[status]++;
    reclaim(&self);
}

static void serve(void *number)
{
    uint64_t least[COUNT(models)] = {0};
    while (trainers_left) {
        unsigned which = below(COUNT(models));
        fetch_any((int)((uintptr_t)number % MEMBERS), &models[which], &least[which]);
        dawdle(3000);
    }
}

static void run_beside(void (*trouble)(void))
{
    pthread_t threads[COUNT(models) + READERS];
    for (size_t status = 0; status < COUNT(fetches_ended); status++)
        fetches_ended[status] = 0;
    trainers_left = COUNT(models);
    open_services();
    link_all();
    for (size_t index = 0; index < COUNT(threads); index++)
        threads[index] = index < COUNT(models) ? start_thread(train, (void *)&models[index])
                                               : start_thread(serve, (void *)index);
    if (trouble)
        trouble();
    for (size_t index = 0; index < COUNT(threads); index++)
        pthread_join(threads[index], NULL);
    close_services();
}

bool a_fetch_gets_one_version_whole(void)
{
    run_beside(NULL);
    EXPECT(!fetches_ended[RT_PEER_LOST] && !fetches_ended[RT_CLOSED]);
    return fetches_ended[RT_OK] && fetches_ended[RT_CANCELLED] && fetches_ended[RT_WITHDRAWN];
}

static void cut_links(void)
{
    for (int cuts = 0; cuts < 40 && trainers_left; cuts++) {
        int rank = (int)below(MEMBERS);
        int peer = (rank + 1 + (int)below(MEMBERS - 1)) % MEMBERS;
        dawdle(10000);
        cut_link(rank, peer);
        link_engines(rank, peer);
    }
}

bool cut_links_leave_nothing_of_a_fetch(void)
{
    run_beside(cut_links);
    return fetches_ended[RT_OK] && fetches_ended[RT_PEER_LOST];
}

static void close_engines(void)
{
    for (unsigned first = below(MEMBERS), index = 0; index < MEMBERS; index++) {
        unsigned rank = (first + index) % MEMBERS;
        dawdle(40000);
        if (chance(50)) {
            rt_unpublish_all(publishers[rank]);
            rt_engine_await_jobs(engines[rank], below(5000) * 1e-6);
            rt_engine_leave(engines[rank]);
            CHECK(rt_engine_drain(engines[rank], PATIENCE), "a leaver was never let go");
        }
        rt_engine_close(engines[rank]);
    }
}

bool closing_ends_every_fetch_and_publication(void)
{
    run_beside(close_engines);
    return fetches_ended[RT_OK] && fetches_ended[RT_CLOSED] && fetches_ended[RT_PEER_LOST];
}

/* ---- A link that is replaced while a task runs ---- */

enum {
    PUBLISHER = 0,
    READER = 2,
};

/* Both ends draft the data in a task. That of this rank replaces the link first. */
static atomic_int relinking_rank = -1;

rt_status __real_rt_shards_draft(const rt_shards *, const int64_t *, size_t,
                                 const rt_conversation *, rt_draft *, rt_error *);

rt_status __wrap_rt_shards_draft(const rt_shards *shards, const int64_t *pieces, size_t length,
                                 const rt_conversation *conversation, rt_draft *draft,
                                 rt_error *error)
{
    int rank = relinking_rank;
    if (rank >= 0 && conversation->engine == engines[rank]) {
        relinking_rank = -1;
        cut_link(rank, conversation->peer);
        link_engines(rank, conversation->peer);
    }
    return __real_rt_shards_draft(shards, pieces, length, conversation, draft, error);
}

static rt_status fetch_shard(int rank)
{
    boxes out = shard_of(models, PUBLISHER);
    allocate(&out);
    fetch(&out, rank, &(int){PUBLISHER}, 1, 0);
    rt_status status = finish(out.transfer);
    EXPECT(status != RT_OK || read_fetched(&out) == 0);
    reclaim(&out);
    return status;
}

static bool relink_in_the_task_of(int rank)
{
    open_services();
    link_all();
    boxes version = publish(models, PUBLISHER, 0);
    relinking_rank = rank;
    EXPECT(fetch_shard(READER) == RT_PEER_LOST);
    EXPECT(unpublish(&version, 2 * PATIENCE) == RT_OK);
    version = publish(models, PUBLISHER, 0);
    EXPECT(fetch_shard(READER) == RT_OK);
    EXPECT(unpublish(&version, 2 * PATIENCE) == RT_OK);
    close_services();
    return true;
}

bool a_fetch_fails_if_its_link_is_replaced_while_it_plans(void)
{
    return relink_in_the_task_of(READER);
}

bool a_lease_ends_if_its_link_is_replaced_while_it_is_served(void)
{
    return relink_in_the_task_of(PUBLISHER);
}

/* ---- A frozen reader ---- */

/* An OPEN is announced when credits are short. This one is, because it is long. */
bool a_reader_that_freezes_as_it_opens_delays_no_other(void)
{
    link_all();
    request opening = post_send(1, PUBLISHER, rt_open_key, MOST_ROWS, RT_NOTE_NONE);
    size_t count = 0;
    for (int sleeps = 0; !count; sleep_briefly(&sleeps, "the OPEN"))
        free(rt_engine_list(engines[PUBLISHER], &count));
    open_services();
    rt_lock(engines[1]);
    boxes version = publish(models, PUBLISHER, 0);
    EXPECT(fetch_shard(READER) == RT_OK);
    rt_unlock(engines[1]);
    for (int sleeps = 0; is_linked(1, PUBLISHER);)
        sleep_briefly(&sleeps, "a malformed OPEN to cost its link");
    finish(opening.transfer);
    free_request(&opening);
    EXPECT(unpublish(&version, 2 * PATIENCE) == RT_OK);
    close_services();
    return true;
}
