/* What a backlog can make either end keep, at full scale: one state machine and a scripted peer. */
#include "scenario.h"

enum {
    PEER = 1,
    MIB = 1 << 20,
};

static rt_protocol self;
static struct {
    uint64_t asks, pings, headers;
    rt_key last_ask;
} emitted;
static const char one_byte[12] = {[4] = 1, [8] = 5};
static char filler[13 * MIB];

static void note(rt_protocol *protocol, int peer, const rt_message *message, const rt_layout *data)
{
    (void)protocol, (void)peer, (void)data;
    if (message->type == RT_TENSOR_REQUEST && message->ask) {
        emitted.asks++;
        emitted.last_ask = message->key;
    }
    emitted.pings += message->type == RT_CANCEL;
    emitted.headers += rt_message_is_header(message);
}

static void ignore(rt_protocol *protocol, rt_op *op)
{
    (void)protocol, (void)op;
}

static rt_member *begin(void)
{
    static const rt_protocol_ops scripted = {
        .emit = note, .ended = rt_protocol_clear, .route = ignore, .push = ignore};
    memset(&emitted, 0, sizeof emitted);
    EXPECT(rt_protocol_init(&self, &scripted, 2, 0) && rt_protocol_link(&self, PEER, 8192, 0));
    return rt_member_at(&self, PEER);
}

static void end(void)
{
    rt_protocol_close(&self);
    rt_protocol_lose(&self, PEER, RT_PEER_LOST, "the end");
    rt_protocol_free(&self);
}

static const char *feed(rt_message message)
{
    message.text_hash = rt_text_hash(&message.key);
    return rt_protocol_handle(&self, PEER, &message);
}

static rt_key step_key(uint64_t step)
{
    return (rt_key){.text = {"loss", 4}, .has_step = true, .step = step};
}

static void start_receive(rt_op *op, int peer, uint64_t step)
{
    *op = (rt_op){.peer = peer,
                  .key = step_key(step),
                  .description = {one_byte, sizeof one_byte},
                  .layout = rt_layout_flat(filler, 1)};
    rt_protocol_receive(&self, op);
}

static void start_send(rt_op *op, rt_key key, rt_bytes description)
{
    *op = (rt_op){.sending = true,
                  .peer = PEER,
                  .key = key,
                  .description = description,
                  .layout = rt_layout_flat(filler, 1)};
    rt_protocol_send(&self, op);
}

static void unanswered_asks_keep_few_topics(void)
{
    begin();
    EXPECT(!feed((rt_message){.type = RT_ACK, .backlog = true}));
    for (uint64_t step = 1; step <= 1000; step++) {
        rt_op receive;
        start_receive(&receive, step % 2 ? PEER : RT_ANY_PEER, step);
        if (step % 3 == 0)
            rt_protocol_cancel(&self, &receive, RT_CANCELLED);
        else
            EXPECT(!feed((rt_message){.type = RT_TENSOR_WRITE,
                                      .backlog = true,
                                      .key = step_key(step),
                                      .number = step - step / 3,
                                      .size = 1,
                                      .description = {one_byte, sizeof one_byte},
                                      .payload = "x"}));
        EXPECT(receive.state == RT_OP_ENDED && receive.status == (step % 3 ? RT_OK : RT_CANCELLED));
    }
    EXPECT(emitted.asks == 16 && self.topics.count <= 16);

    /* A receive that waits is asked for as soon as an answer makes room. */
    rt_op waiting;
    start_receive(&waiting, RT_ANY_PEER, 2000);
    EXPECT(!feed((rt_message){.type = RT_ACK, .backlog = true, .ask = true, .key = step_key(1)}));
    EXPECT(emitted.asks == 17 && emitted.last_ask.step == 2000);
    end();
}

/* Claims tensors with the longest key, with ACKs that are `lag` headers behind. */
static const char *claim_many(uint64_t lag)
{
    rt_member *peer = begin();
    rt_key key = {.text = {filler, RT_MAX_KEY}};
    const char *error = NULL;
    rt_op send;
    for (uint64_t sent = 1; sent <= 3000 && !error; sent++) {
        start_send(&send, key, (rt_bytes){one_byte, sizeof one_byte});
        rt_message reply = {.type = RT_TENSOR_REQUEST, .ask = true, .key = key};
        reply.released = peer->credits_used;
        if (send.state == RT_OP_QUEUED)
            error = feed(reply);
        rt_protocol_cancel(&self, &send, RT_CANCELLED);
        reply = (rt_message){.type = RT_ACK, .released = peer->credits_used};
        reply.number = sent > lag ? sent - lag : 0;
        EXPECT(!feed(reply));
        EXPECT(peer->journal.end - peer->journal.start < 33 * MIB);
    }
    end();
    return error;
}

static void asks_without_acks_cannot_grow_the_journal(void)
{
    EXPECT(claim_many(UINT64_MAX));
    /* A full journal, and as many answers as a lawful peer can leave unacknowledged. */
    EXPECT(!claim_many(RT_CREDITS / RT_MAX_KEY + RT_HEADERS_PER_ACK + 16));
}

static void answers_to_cancelled_receives_are_bounded_and_stall_nobody(void)
{
    rt_member *peer = begin();
    EXPECT(!feed((rt_message){.type = RT_ACK, .backlog = true}));
    rt_op receive;
    for (uint64_t step = 1; step <= 40; step++) {
        start_receive(&receive, PEER, step);
        rt_protocol_cancel(&self, &receive, RT_CANCELLED);
        if (emitted.asks > peer->headers_seen)
            EXPECT(!feed((rt_message){.type = RT_BUFFER_REQUEST,
                                      .ask = true,
                                      .backlog = true,
                                      .key = step_key(step),
                                      .number = emitted.asks,
                                      .description = {filler, 4 * MIB}}));
    }
    EXPECT(peer->rdescs_by_id.count == 4 && emitted.pings == 1);

    /* The first ping is older than this receive, so it takes a second. */
    start_receive(&receive, PEER, 100);
    for (uint64_t pings = 1; pings <= 2; pings++) {
        EXPECT(emitted.asks == 4 && emitted.pings == pings);
        EXPECT(!feed((rt_message){.type = RT_CANCEL_ACK, .backlog = true}));
    }
    EXPECT(emitted.asks == 5 && emitted.last_ask.step == 100);
    end();
}

static void header_that_never_fits_holds_up_no_other(void)
{
    static rt_op sends[102];
    begin()->credits_used = RT_CREDITS;
    for (uint64_t index = 0; index < 2; index++)
        start_send(&sends[index], step_key(index), (rt_bytes){filler, sizeof filler});
    for (int index = 2; index < 102; index++)
        start_send(&sends[index], step_key(2), (rt_bytes){one_byte, sizeof one_byte});
    EXPECT(emitted.headers == 0);
    EXPECT(!feed((rt_message){.type = RT_ACK, .released = RT_CREDITS}));
    EXPECT(emitted.headers == 100);
    EXPECT(!feed((rt_message){
        .type = RT_TENSOR_REQUEST, .ask = true, .key = step_key(0), .released = RT_CREDITS}));
    EXPECT(sends[0].state == RT_OP_ANNOUNCED);
    end();
}

const scenario bounds[] = {
    SCENARIO(unanswered_asks_keep_few_topics, ON_TCP),
    SCENARIO(asks_without_acks_cannot_grow_the_journal, ON_TCP),
    SCENARIO(answers_to_cancelled_receives_are_bounded_and_stall_nobody, ON_TCP),
    SCENARIO(header_that_never_fits_holds_up_no_other, ON_TCP),
    {0},
};
