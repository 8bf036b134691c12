#include "lookups.h"

#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* Several, so that a worker that stops in the middle of a request holds up no other. */
    RECEIVES = 8,
    MOST_WAITING = 65536,
    INT64 = 4, /* the codes of dtypes */
    FLOAT32 = 10,
};

/* A receive from anyone fails at once while every other member is lost. */
static const double retry_time = 0.05;

typedef struct request {
    int64_t job;
    int64_t session;
    int64_t number;
    int64_t least_step;
    int64_t table;
    int64_t ids[];
} request;

/* One look-up, from the receive of its request to the end of its answer. */
typedef struct lookup {
    struct lookup *next;
    struct lookup **link; /* that points to it */
    rt_transfer *receive; /* once it has ended, it keeps a guest's index from being used again */
    rt_transfer *send;
    request *asked; /* a copy, since a peer on this host could change what it has sent */
    size_t count;
    int64_t step;
    float *rows;
} lookup;

struct ps_lookups {
    const rt_table_of_functions *core;
    rt_engine *engine;
    rt_bytes scope;
    int64_t job;
    ps_table *const *tables;
    size_t table_count;
    rt_cq *cq;
    _Atomic int64_t step;
    atomic_bool stopping;

    lookup *active;  /* with a transfer in the queue */
    lookup *waiting; /* for their step */
    size_t waiting_count;
    int receives;
};

static void put(lookup **list, lookup *it)
{
    if ((it->next = *list))
        it->next->link = &it->next;
    *(it->link = list) = it;
}

static void take(lookup *it)
{
    if ((*it->link = it->next))
        it->next->link = it->link;
}

/* A transfer that is still pending is withdrawn first. */
static void discard(ps_lookups *self, lookup *it)
{
    rt_transfer *last = it->send ?: it->receive;
    if (last && self->core->transfer_status(last) == RT_PENDING) {
        self->core->cancel(last);
        while (!self->core->wait(&last, 1, RT_UNTIL_ANY, 0.1))
            self->core->cancel_stalled(last);
    }
    if (it->send)
        self->core->transfer_release(it->send);
    if (it->receive)
        self->core->transfer_release(it->receive);
    free(it->asked);
    free(it->rows);
    free(it);
}

/* False if the transfer could not be started, and then the look-up is discarded. */
static bool watch(ps_lookups *self, lookup *it, rt_transfer *transfer)
{
    bool watched = transfer && self->core->cq_add(self->cq, transfer, it);
    if (watched)
        put(&self->active, it);
    else
        discard(self, it);
    return watched;
}

static rt_key key_of(const ps_lookups *self, const char *text)
{
    return (rt_key){.scope = self->scope, .text = {text, strlen(text)}};
}

static bool post_receive(ps_lookups *self)
{
    lookup *it = calloc(1, sizeof *it);
    rt_key key = key_of(self, "lookup");
    rt_status status;
    rt_error error;
    if (!it)
        return false;
    it->receive =
        self->core->receive(self->engine, RT_ANY_PEER, &key, NULL, RT_ALL_DTYPES, &status, &error);
    return watch(self, it, it->receive);
}

/* Without a table, it refuses. */
static void answer(ps_lookups *self, lookup *it, ps_table *table)
{
    int64_t shape[] = {(int64_t)it->count, table ? (int64_t)table->width : 0};
    it->step = self->step;
    if (table && (it->rows = calloc(it->count + 1, table->width * sizeof *it->rows)))
        ps_table_read(table, it->count, it->asked->ids, it->rows);
    rt_part parts[] = {
        {.name = {"rows", 4}, .data = it->rows, .dtype = FLOAT32, .dimensions = 2, .shape = shape},
        {.name = {"step", 4}, .data = &it->step, .dtype = INT64},
    };
    rt_tensor tensor = {
        .form = it->rows ? RT_MAPPING : RT_DEAD, .count = it->rows ? 2 : 0, .parts = parts};
    char text[32];
    snprintf(text, sizeof text, "vectors %" PRId64, it->asked->number);
    rt_key key = key_of(self, text);
    key.has_step = true;
    key.step = (uint64_t)it->asked->session;
    rt_status status;
    rt_error error;
    int peer = self->core->transfer_peer(it->receive);
    it->send = self->core->send(self->engine, peer, &key, &tensor, &status, &error);
    watch(self, it, it->send);
}

static bool read_request(ps_lookups *self, lookup *it)
{
    rt_reader reader;
    rt_region *region = self->core->transfer_take(it->receive);
    if (!region)
        return false;
    if (self->core->reader_open(&reader, self->core->transfer_found(it->receive)) &&
        reader.form == RT_ARRAY && self->core->reader_next(&reader) &&
        reader.size >= sizeof(request) && (it->asked = malloc(reader.size))) {
        memcpy(it->asked, self->core->region_data(region), reader.size);
        it->count = (reader.size - sizeof(request)) / sizeof *it->asked->ids;
    }
    self->core->region_release(region);
    return it->asked != NULL;
}

static void on_request(ps_lookups *self, lookup *it)
{
    if (!read_request(self, it)) {
        discard(self, it);
        return;
    }
    const request *asked = it->asked;
    if (asked->job != self->job || (uint64_t)asked->table >= self->table_count ||
        !ps_table_holds(self->tables[asked->table], it->count, asked->ids) ||
        self->waiting_count == MOST_WAITING) {
        answer(self, it, NULL);
    } else if (asked->least_step <= self->step) {
        answer(self, it, self->tables[asked->table]);
    } else {
        put(&self->waiting, it);
        self->waiting_count++;
    }
}

static void answer_waiting(ps_lookups *self, int64_t step)
{
    for (lookup *it = self->waiting, *next; it; it = next) {
        next = it->next;
        if (it->asked->least_step > step)
            continue;
        take(it);
        self->waiting_count--;
        answer(self, it, self->tables[it->asked->table]);
    }
}

/* Returns false for a receive that has failed. */
static bool on_ending(ps_lookups *self, lookup *it)
{
    bool is_request = !it->send, succeeded = self->core->transfer_status(it->receive) == RT_OK;
    take(it);
    self->receives -= is_request;
    if (is_request && succeeded)
        on_request(self, it);
    else
        discard(self, it);
    return succeeded;
}

void ps_lookups_serve(ps_lookups *self)
{
    int64_t answered = -1;
    for (bool failing = false; !self->stopping;) {
        while (!failing && self->receives < RECEIVES && post_receive(self))
            self->receives++;
        void *ended[RECEIVES];
        double timeout = self->receives < RECEIVES ? retry_time : INFINITY;
        int count = self->core->cq_wait(self->cq, ended, RECEIVES, timeout);
        if (count < 0)
            break;
        failing = false;
        for (int index = 0; index < count; index++)
            failing |= !on_ending(self, ended[index]);
        if (answered != self->step)
            answer_waiting(self, answered = self->step);
    }
    lookup **lists[] = {&self->active, &self->waiting};
    for (size_t index = 0; index < 2; index++) {
        for (lookup *it; (it = *lists[index]);) {
            take(it);
            discard(self, it);
        }
    }
}

ps_lookups *ps_lookups_open(const rt_table_of_functions *core, rt_engine *engine, const char *scope,
                            int64_t job, ps_table *const *tables, size_t table_count)
{
    ps_lookups *self = malloc(sizeof *self);
    /* The server's other threads wait for messages too, and make the progress. */
    rt_cq *cq = self ? core->cq_open(engine, true) : NULL;
    if (!cq) {
        free(self);
        return NULL;
    }
    *self = (ps_lookups){core, engine,    {scope, strlen(scope)}, job, tables, table_count,
                         cq,   .step = -1};
    return self;
}

void ps_lookups_advance(ps_lookups *self, int64_t step)
{
    self->step = step;
    self->core->cq_wake(self->cq);
}

void ps_lookups_stop(ps_lookups *self)
{
    self->stopping = true;
    self->core->cq_wake(self->cq);
}

void ps_lookups_close(ps_lookups *self)
{
    if (self)
        self->core->cq_close(self->cq);
    free(self);
}
