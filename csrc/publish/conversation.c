#include "publish/conversation.h"

#include "memory/description.h"
#include "worker/ending.h"
#include "worker/peer.h"

#define BYTES_OF(literal) {literal, sizeof literal - 1}

enum {
    UINT8 = 5
};

_Static_assert(sizeof(rt_note) == 64, "a body follows its head without padding");

const rt_key rt_open_key = {.scope = BYTES_OF(RT_FETCH_SCOPE), .text = BYTES_OF("open a fetch")};

static rt_key key_of(const rt_conversation *self, const char *text)
{
    return (rt_key){rt_open_key.scope, {text, strlen(text)}, true, self->id};
}

static rt_key key_of_notes(const rt_conversation *self, bool from_reader)
{
    return key_of(self, from_reader ? "fetch request" : "fetch reply");
}

static rt_key key_of_data(const rt_conversation *self)
{
    return key_of(self, "fetch data");
}

/* Both ends know the parts, so their description is replaced by one that is short. */
static rt_status draft_joined(const rt_conversation *self, const rt_key *key, bool sending,
                              rt_part *parts, size_t count, const uintptr_t *streams,
                              rt_draft *draft, rt_error *error)
{
    uint32_t *names = malloc(count * sizeof *names);
    if (!names)
        return rt_fail(error, RT_NO_MEMORY, "no memory for a transfer");
    for (size_t index = 0; index < count; index++) {
        names[index] = __builtin_bswap32((uint32_t)index);
        parts[index].name = (rt_bytes){(const char *)&names[index], sizeof *names};
    }
    rt_tensor mapping = {.form = RT_MAPPING, .count = count, .parts = parts};
    rt_status status =
        rt_draft_open(draft, self->engine, sending, self->peer, key, &mapping, streams, error);
    free(names);
    if (status != RT_OK)
        return status;
    rt_op *op = &draft->transfer->payload.op;
    rt_part bytes = {.dtype = UINT8, .dimensions = 1, .shape = (const int64_t *)&op->layout.size};
    rt_tensor array = {.form = RT_ARRAY, .count = 1, .parts = &bytes};
    rt_description_measure(&array, &op->description.length, error);
    return rt_description_write(&array, (char *)op->description.data, error);
}

static const rt_member *member_of(const rt_conversation *self)
{
    return rt_member_at(&self->engine->mover.protocol, self->peer);
}

void rt_conversation_begin(rt_conversation *self)
{
    self->losses = member_of(self)->losses;
}

/* A link can be lost and replaced between two steps, and the peer has then forgotten this one. */
static bool has_lost_its_link(const rt_conversation *self)
{
    return self->losses != member_of(self)->losses;
}

const char *rt_conversation_failure(const rt_conversation *self)
{
    if (!self->broken)
        return self->heard->payload.op.detail;
    if (has_lost_its_link(self))
        return member_of(self)->loss ?: "its link was lost in the middle of a fetch";
    return rt_peer_at(self->engine, self->peer)->failure.text;
}

static rt_status post(rt_conversation *self, rt_draft *draft, rt_transfer **place, rt_error *error)
{
    rt_transfer *transfer = draft->transfer;
    transfer->unlisted = true;
    self->broken |= has_lost_its_link(self);
    rt_status status = has_lost_its_link(self)
                           ? rt_fail(error, RT_PEER_LOST, "%s", rt_conversation_failure(self))
                           : rt_draft_post(draft, self->job, error);
    rt_draft_close(draft);
    if (status == RT_OK && *place)
        rt_transfer_free(*place);
    if (status == RT_OK)
        *place = transfer;
    return status;
}

static void receive(rt_conversation *self, rt_key key, rt_transfer **place)
{
    rt_draft draft;
    rt_error error;
    if (rt_draft_open(&draft, self->engine, false, self->peer, &key, NULL, NULL, &error) ||
        post(self, &draft, place, &error))
        rt_conversation_break(self, error.text);
}

void rt_conversation_break(rt_conversation *self, const char *reason)
{
    self->broken = true;
    if (!has_lost_its_link(self))
        rt_peer_fail(self->engine, rt_peer_at(self->engine, self->peer), "%s", reason);
    rt_job_kick(self->engine, self->job);
}

/* ---- Messages ---- */

void rt_conversation_listen(rt_conversation *self)
{
    receive(self, key_of_notes(self, !self->of_reader), &self->heard);
}

static bool read_note(const rt_transfer *receive, rt_note *note, rt_bytes *body)
{
    const rt_op *op = &receive->payload.op;
    if (op->size < sizeof *note)
        return false;
    memcpy(note, op->buffer->data, sizeof *note);
    *body = (rt_bytes){op->buffer->data + sizeof *note, op->size - sizeof *note};
    return true;
}

static bool lacked_memory(const rt_transfer *transfer)
{
    return transfer && transfer->status == RT_NO_MEMORY;
}

rt_status rt_conversation_hear(rt_conversation *self, rt_note *note, rt_bytes *body)
{
    if (!self->broken && (lacked_memory(self->heard) || lacked_memory(self->sent)))
        rt_conversation_break(self, "there was no memory for a message of a fetch");
    if (!self->broken && self->heard->status == RT_OK && !read_note(self->heard, note, body))
        rt_conversation_break(self, "it sent a message of a fetch that is too short");
    return self->broken ? RT_PEER_LOST : self->heard->status;
}

void rt_conversation_say(rt_conversation *self, rt_note note, rt_bytes body)
{
    self->note = note;
    int64_t lengths[] = {sizeof note, (int64_t)body.length};
    rt_part parts[] = {
        {.data = &self->note, .dtype = UINT8, .dimensions = 1, .shape = &lengths[0]},
        {.data = (char *)body.data, .dtype = UINT8, .dimensions = 1, .shape = &lengths[1]},
    };
    rt_key key = note.type == RT_NOTE_OPEN ? rt_open_key : key_of_notes(self, self->of_reader);
    rt_draft draft;
    rt_error error;
    if (draft_joined(self, &key, true, parts, body.length ? 2 : 1, NULL, &draft, &error) ||
        post(self, &draft, &self->sent, &error))
        rt_conversation_break(self, error.text);
}

/* ---- Data ---- */

rt_status rt_conversation_draft_data(const rt_conversation *self, rt_part *parts, size_t count,
                                     const uintptr_t *streams, rt_draft *draft, rt_error *error)
{
    rt_key key = key_of_data(self);
    return draft_joined(self, &key, !self->of_reader, parts, count, streams, draft, error);
}

rt_status rt_conversation_post_data(rt_conversation *self, rt_draft *draft, rt_error *error)
{
    return post(self, draft, &self->data, error);
}

void rt_conversation_drop_data(rt_conversation *self)
{
    receive(self, key_of_data(self), &self->data);
    rt_job_give_up_on(self->data);
}

void rt_conversation_free(rt_conversation *self)
{
    rt_transfer *transfers[] = {self->sent, self->heard, self->data};
    for (size_t index = 0; index < sizeof transfers / sizeof *transfers; index++) {
        if (transfers[index])
            rt_transfer_free(transfers[index]);
    }
}
