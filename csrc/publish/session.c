/* The publisher's end of a conversation: it grants a lease, and sends the pieces that are read. */
#include "publish/publisher.h"
#include "worker/peer.h"

typedef struct session {
    rt_job job;
    rt_publisher *publisher;
    rt_conversation conversation;
    rt_list place; /* among the waiting of `series`, or the leases of `lease` */
    rt_series *series;
    rt_publication *lease;
    rt_note ask;
    rt_note due;         /* what is to be said next */
    rt_catalog *catalog; /* that the last message may still be borrowing */

    enum {
        OPENING,
        LISTENING,
        READ_HEARD, /* it waits for the user's work on a GPU */
        DRAFTED,    /* or is, once the task has run */
        SENDING,
        SERVED,
    } state;
    bool ended; /* the reader will say no more */
    rt_bytes pieces;
    rt_draft draft;
    rt_status status;
    rt_error error;
} session;

static void answer(session *self, rt_note_type type, uint64_t number)
{
    self->due = (rt_note){.type = type, .round = self->ask.round, .number = number};
}

/* Stops waiting, or gives up the lease. */
static void let_go(session *self)
{
    rt_list_remove(&self->place);
    if (self->series)
        rt_series_settle(self->publisher, self->series);
    if (self->lease)
        rt_job_kick(self->publisher->engine, &self->lease->job);
    if (self->due.type == RT_NOTE_LEASE)
        self->due.type = RT_NOTE_NONE;
    self->series = NULL;
    self->lease = NULL;
}

static void grant(session *self, rt_publication *publication)
{
    rt_list_move(&publication->leases, &self->place);
    self->series = NULL;
    self->lease = publication;
    answer(self, RT_NOTE_LEASE, publication->step);
}

void rt_sessions_offer(rt_publication *publication)
{
    RT_EACH (node, &publication->series->waiting) {
        session *self = RT_OWNER(node, session, place);
        if (publication->step >= self->ask.number)
            grant(self, publication);
        else
            answer(self, RT_NOTE_WAITING, publication->step);
        rt_job_kick(self->publisher->engine, &self->job);
    }
}

int rt_sessions_kick(rt_publication *publication, bool all)
{
    if (all) {
        RT_EACH (node, &publication->leases)
            rt_job_kick(publication->publisher->engine, &RT_OWNER(node, session, place)->job);
    }
    const session *first = RT_FIRST(&publication->leases, session, place);
    return first ? first->conversation.peer : RT_ANY_PEER;
}

/* ---- Requests. Handlers return NULL, or why the link is to be cut. ---- */

static const char *on_ask(session *self, const rt_note *note, rt_bytes body)
{
    if (note->scope_length > rt_min(body.length, RT_MAX_SCOPE) ||
        body.length - note->scope_length > RT_MAX_KEY)
        return "it asked for a key that is too long";
    rt_key key = {.scope = {body.data, note->scope_length},
                  .text = {body.data + note->scope_length, body.length - note->scope_length}};
    let_go(self);
    rt_series *series = rt_series_open(self->publisher, &key);
    if (!series)
        return "there was no memory for its fetch";
    self->ask = *note;
    if (series->open && series->open->step >= note->number) {
        grant(self, series->open);
    } else {
        self->series = series;
        rt_list_append(&series->waiting, &self->place);
        answer(self, series->key.has_step ? RT_NOTE_WAITING : RT_NOTE_UNPUBLISHED,
               series->key.step);
    }
    rt_series_settle(self->publisher, series);
    return NULL;
}

static const char *on_note(session *self, const rt_note *note, rt_bytes body)
{
    if (self->state == OPENING) {
        self->state = LISTENING;
        self->conversation.id = note->number;
        return note->type == RT_NOTE_OPEN ? NULL : "it opened a fetch with a malformed message";
    }
    if (note->type == RT_NOTE_END) {
        self->ended = true;
        answer(self, RT_NOTE_BYE, 0);
        return NULL;
    }
    if (self->state == LISTENING && note->type == RT_NOTE_ASK)
        return on_ask(self, note, body);
    if (self->state != LISTENING || note->type != RT_NOTE_READ)
        return "it sent a message of a fetch out of turn";
    /* Without a lease, it has crossed a REVOKED. */
    self->state = self->lease ? READ_HEARD : SERVED;
    self->pieces = body;
    return NULL;
}

static void hear(session *self)
{
    rt_note note;
    rt_bytes body;
    rt_status status;
    while (!self->ended && self->state != READ_HEARD &&
           (status = rt_conversation_hear(&self->conversation, &note, &body)) != RT_PENDING) {
        const char *fault = status == RT_OK ? on_note(self, &note, body) : NULL;
        if (fault)
            rt_conversation_break(&self->conversation, fault);
        if (fault || status != RT_OK) {
            self->ended = true;
            self->due.type = RT_NOTE_NONE;
            rt_job_give_up_on(self->conversation.heard);
            rt_job_give_up_on(self->conversation.sent);
        } else if (!self->ended && self->state != READ_HEARD) {
            rt_conversation_listen(&self->conversation);
        }
    }
}

/* ---- Serving a READ ---- */

/* Copies the pieces first, since a peer on this host could change them once they are checked. */
static void draft_data(rt_job *job)
{
    session *self = RT_OWNER(job, session, job);
    int64_t *pieces = malloc(self->pieces.length + 1);
    if (!pieces) {
        self->status = rt_fail(&self->error, RT_NO_MEMORY, "no memory for a list of pieces");
        return;
    }
    memcpy(pieces, self->pieces.data, self->pieces.length);
    self->status =
        rt_shards_draft(&self->lease->shards, pieces, self->pieces.length / sizeof *pieces,
                        &self->conversation, &self->draft, &self->error);
    free(pieces);
}

static void fail(session *self, rt_status status, const char *detail)
{
    self->status = rt_fail(&self->error, status, "%s", detail ?: "");
    self->state = SERVED;
    answer(self, RT_NOTE_FAILED, status);
}

static void start_sending(session *self)
{
    if (self->status == RT_OK)
        self->status = rt_conversation_post_data(&self->conversation, &self->draft, &self->error);
    self->state = self->status == RT_OK ? SENDING : SERVED;
    if (self->status == RT_INVALID)
        rt_conversation_break(&self->conversation, "it asked for pieces that are not held here");
    else if (self->status != RT_OK)
        answer(self, RT_NOTE_FAILED, self->status);
    rt_conversation_listen(&self->conversation);
}

static void start_drafting(session *self)
{
    const rt_publication *lease = self->lease;
    if (lease->ready == RT_OK && !lease->revoked) {
        self->state = DRAFTED;
        rt_job_ask_for_task(self->publisher->engine, &self->job);
        return;
    }
    if (lease->revoked)
        self->state = SERVED;
    else if (lease->ready != RT_PENDING)
        fail(self, lease->ready, lease->shards.error.text);
    if (self->state == SERVED)
        rt_conversation_listen(&self->conversation);
}

/* A lease lasts until the data's send has ended, since only then is its memory free. */
static void end_lease_if_done(session *self)
{
    rt_transfer *data = self->conversation.data;
    bool revoked = self->lease && self->lease->revoked;
    if (self->ended || revoked)
        rt_job_give_up_on(data);
    if (rt_is_pending(data))
        return;
    bool delivered = data && data->status == RT_OK;
    if (revoked && !delivered && !self->ended)
        answer(self, RT_NOTE_REVOKED, self->lease->step);
    else if (self->state == SENDING && !delivered && !self->ended)
        fail(self, data->status, data->payload.op.detail);
    if (self->state == SENDING)
        self->state = SERVED;
    if (self->ended || revoked || self->state == SERVED)
        let_go(self);
}

/* ---- Turns ---- */

static void speak(session *self)
{
    rt_conversation *conversation = &self->conversation;
    if (rt_is_pending(conversation->sent))
        return;
    rt_catalog_release(self->catalog);
    self->catalog = NULL;
    if (!self->due.type || rt_is_pending(conversation->data))
        return;
    rt_bytes body = {0};
    if (self->due.type == RT_NOTE_LEASE) {
        self->catalog = rt_catalog_hold(self->lease->shards.catalog);
        if (memcmp(&self->catalog->digest, &self->ask.known, sizeof self->ask.known))
            body = (rt_bytes){self->catalog->bytes, self->catalog->length};
    } else if (self->due.type == RT_NOTE_FAILED) {
        body = (rt_bytes){self->error.text, strlen(self->error.text)};
    }
    rt_conversation_say(conversation, self->due, body);
    self->due.type = RT_NOTE_NONE;
}

static void step(rt_job *job)
{
    session *self = RT_OWNER(job, session, job);
    if (self->state == DRAFTED)
        start_sending(self);
    hear(self);
    if (self->state == READ_HEARD)
        start_drafting(self);
    if (job->has_task)
        return;
    end_lease_if_done(self);
    speak(self);
    if (!self->ended || job->pending)
        return;
    rt_job_end(job);
    self->publisher->sessions[self->conversation.peer]--;
    rt_catalog_release(self->catalog);
    rt_conversation_free(&self->conversation);
    free(self);
}

static uint32_t *count_of(rt_publisher *publisher, size_t peer)
{
    if (peer >= publisher->peers) {
        uint32_t *counts = realloc(publisher->sessions, 2 * (peer + 1) * sizeof *counts);
        if (!counts)
            return NULL;
        memset(counts + publisher->peers, 0, (2 * (peer + 1) - publisher->peers) * sizeof *counts);
        publisher->sessions = counts;
        publisher->peers = 2 * (peer + 1);
    }
    return &publisher->sessions[peer];
}

void rt_session_begin(rt_publisher *publisher, rt_transfer *opening)
{
    rt_engine *engine = publisher->engine;
    int peer = opening->payload.op.peer;
    uint32_t *count = count_of(publisher, (size_t)peer);
    /* Twice the reader's own limit, since a session may outlast its fetch by a moment. */
    session *self = count && *count < 2 * RT_MAX_FETCHES ? calloc(1, sizeof *self) : NULL;
    rt_job_hand_over(opening, self ? &self->job : NULL);
    if (!self) {
        rt_peer_fail(engine, rt_peer_at(engine, peer),
                     "there was no room for another of its fetches");
        return;
    }
    ++*count;
    self->job.step = step;
    self->job.task = draft_data;
    self->publisher = publisher;
    self->conversation =
        (rt_conversation){.engine = engine, .job = &self->job, .peer = peer, .heard = opening};
    rt_list_init(&self->place);
    rt_job_begin(engine, &self->job);
    rt_conversation_begin(&self->conversation);
}
