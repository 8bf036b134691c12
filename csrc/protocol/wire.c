#include "protocol/wire.h"

#include "base/bytes.h"
#include "memory/description.h"

enum {
    FLAG_STEP = 1,
    FLAG_OFFERED = 2,
    FLAG_LAST = 4,
    FLAG_LOST = 8,
    FLAG_REOPENING = 16,
    FLAG_BACKLOG = 32,
    FLAG_ASK = 64,
    ALL_FLAGS = 127,
    PATHS = 8,          /* the rest of the path's byte counts the keys of further cards */
    SHORT_HEADER = 128, /* in place of the type */
};

static const char too_large[] = "an eager tensor beyond the limit";
static const char wrong_length[] = "a message whose parts do not add up to its length";

const char *rt_message_name(unsigned type)
{
    static const char *const names[RT_MESSAGE_TYPES] = {
        [RT_TENSOR_REQUEST] = "TENSOR_REQUEST",
        [RT_BUFFER_REQUEST] = "BUFFER_REQUEST",
        [RT_BUFFER_RESPONSE] = "BUFFER_RESPONSE",
        [RT_TENSOR_WRITE] = "TENSOR_WRITE",
        [RT_BUFFER_IDLE] = "BUFFER_IDLE",
        [RT_ACK] = "ACK",
        [RT_CANCEL] = "CANCEL",
        [RT_CANCEL_ACK] = "CANCEL_ACK",
        [RT_WITHDRAW] = "WITHDRAW",
        [RT_ABORT] = "ABORT",
        [RT_GOODBYE] = "GOODBYE",
        [RT_READY] = "READY",
        [RT_GRANT] = "GRANT",
        [RT_FILLED] = "FILLED",
        [RT_COUNTED] = "COUNTED",
    };
    return type < RT_MESSAGE_TYPES ? names[type] : NULL;
}

static int encode_short(const rt_message *message, char *head, rt_bytes *pieces)
{
    rt_store(head, 1, SHORT_HEADER);
    rt_store(head + 1, 1,
             (message->key.has_step ? FLAG_STEP : 0) | (message->backlog ? FLAG_BACKLOG : 0));
    rt_store(head + 2, 2, message->definition);
    rt_store(head + 4, 4, message->released);
    rt_store(head + 8, 8, message->key.step);
    pieces[0] = (rt_bytes){head, RT_SHORT_HEAD_SIZE};
    return 1;
}

int rt_wire_encode(const rt_message *message, char head[RT_LONGEST_HEAD],
                   rt_bytes pieces[RT_WIRE_PIECES])
{
    if (message->is_short)
        return encode_short(message, head, pieces);
    unsigned flags = (message->key.has_step ? FLAG_STEP : 0) |
                     (message->offered ? FLAG_OFFERED : 0) | (message->last ? FLAG_LAST : 0) |
                     (message->lost ? FLAG_LOST : 0) | (message->reopening ? FLAG_REOPENING : 0) |
                     (message->backlog ? FLAG_BACKLOG : 0) | (message->ask ? FLAG_ASK : 0);
    rt_store(head, 1, message->type);
    rt_store(head + 1, 1, flags);
    size_t further = message->rbuf.path == RT_PATH_WRITE ? RT_MAX_RAILS - 1 : 0;
    while (further && !message->rbuf.rkeys[further])
        further--;
    rt_store(head + 2, 1, message->rbuf.path + further * PATHS);
    rt_store(head + 3, 1, message->key.scope.length);
    rt_store(head + 4, 4, message->key.text.length);
    rt_store(head + 8, 4, message->description.length);
    rt_store(head + 12, 4, message->released);
    rt_store(head + 16, 8, message->key.step);
    rt_store(head + 24, 8, message->number);
    rt_store(head + 32, 8, message->size);
    rt_store(head + 40, 8, message->definition ? message->definition : message->rbuf.buffer);
    rt_store(head + 48, 8, message->rbuf.address);
    for (size_t index = 0; index <= further; index++)
        rt_store(head + 56 + 8 * index, 8, message->rbuf.rkeys[index]);
    pieces[0] = (rt_bytes){head, RT_HEAD_SIZE + 8 * further};
    pieces[1] = message->key.scope;
    pieces[2] = message->key.text;
    pieces[3] = message->description;
    return RT_WIRE_PIECES;
}

/* `length` is that of the head with its further keys, which are left to be read. */
static const char *decode_head(const char *head, rt_message *message, size_t *length)
{
    uint64_t type = rt_load(head, 1);
    uint64_t flags = rt_load(head + 1, 1);
    uint64_t path = rt_load(head + 2, 1) % PATHS;
    uint64_t further = rt_load(head + 2, 1) / PATHS;
    *length = RT_HEAD_SIZE + 8 * further;
    if (!rt_message_name((unsigned)type))
        return "a message of an unknown type";
    if (flags > ALL_FLAGS || path > RT_PATH_IPC ||
        further >= (path == RT_PATH_WRITE ? RT_MAX_RAILS : 1))
        return "a message with unknown flags or an unknown path";
    *message = (rt_message){
        .type = (rt_message_type)type,
        .offered = flags & FLAG_OFFERED,
        .last = flags & FLAG_LAST,
        .lost = flags & FLAG_LOST,
        .reopening = flags & FLAG_REOPENING,
        .backlog = flags & FLAG_BACKLOG,
        .ask = flags & FLAG_ASK,
        .key.has_step = flags & FLAG_STEP,
        .rbuf.path = (rt_path)path,
        .key.scope.length = rt_load(head + 3, 1),
        .key.text.length = rt_load(head + 4, 4),
        .description.length = rt_load(head + 8, 4),
        .released = (uint32_t)rt_load(head + 12, 4),
        .key.step = flags & FLAG_STEP ? rt_load(head + 16, 8) : 0,
        .number = rt_load(head + 24, 8),
        .size = rt_load(head + 32, 8),
        .rbuf.buffer = rt_load(head + 40, 8),
        .rbuf.address = rt_load(head + 48, 8),
        .rbuf.rkey = rt_load(head + 56, 8),
    };
    if (message->key.text.length > RT_MAX_KEY || message->description.length > RT_MAX_DESCRIPTION)
        return "a key or description beyond the limits";
    if (!rt_message_is_eager(message))
        return NULL;
    message->definition = message->rbuf.buffer;
    message->rbuf.buffer = 0;
    return message->size > RT_MAX_EAGER ? too_large : NULL;
}

static const char *check_fields(const rt_message *message)
{
    bool header = rt_message_is_header(message);
    bool offer = message->type == RT_TENSOR_REQUEST && !message->ask;
    bool eager_path = message->rbuf.path == RT_PATH_EAGER;
    if (message->offered && (message->type != RT_TENSOR_WRITE || eager_path))
        return "a misplaced OFFERED flag";
    if (message->lost && message->type != RT_BUFFER_REQUEST)
        return "a misplaced LOST flag";
    if (message->ask && !message->offered && message->type != RT_TENSOR_REQUEST &&
        message->type != RT_BUFFER_REQUEST && message->type != RT_ACK)
        return "a misplaced ASK flag";
    if ((offer || message->type == RT_BUFFER_RESPONSE) && eager_path)
        return "a buffer without a path";
    if ((header || offer || message->ask) && message->key.text.length == 0)
        return "an empty key";
    if ((header || (offer && message->description.length)) &&
        !rt_description_check(message->description, message->size))
        return "a description that is malformed or disagrees with the size";
    if (message->type == RT_ABORT &&
        (!message->key.has_step || message->description.length > RT_MAX_REASON))
        return "an ABORT without a step or with too long a reason";
    return NULL;
}

static size_t names_length(const rt_message *message)
{
    return rt_key_length(&message->key) + message->description.length;
}

static uint64_t whole_length(const rt_message *message, size_t head_length)
{
    return head_length + names_length(message) + (rt_message_is_eager(message) ? message->size : 0);
}

static bool is_short(rt_bytes bytes)
{
    return bytes.length >= RT_SHORT_HEAD_SIZE && rt_load(bytes.data, 1) == SHORT_HEADER;
}

const char *rt_wire_check_start(rt_bytes bytes)
{
    if (is_short(bytes))
        return bytes.length > RT_SHORT_HEAD_SIZE + RT_MAX_EAGER ? too_large : NULL;
    if (bytes.length < RT_HEAD_SIZE)
        return NULL;
    rt_message message;
    size_t head_length;
    const char *problem = decode_head(bytes.data, &message, &head_length);
    return problem || bytes.length <= whole_length(&message, head_length) ? problem : wrong_length;
}

/* A compiler that knew where the copy came from could read the original again. */
static const char *snapshot(char *spare, const char *shared, size_t length)
{
    memcpy(spare, shared, length);
    __asm__ volatile("" : : "r"(spare) : "memory");
    return spare;
}

static const char *decode_short(rt_bytes bytes, rt_message *message)
{
    char copy[RT_SHORT_HEAD_SIZE];
    const char *head = snapshot(copy, bytes.data, sizeof copy);
    uint64_t flags = rt_load(head + 1, 1);
    rt_message_init(message, RT_TENSOR_WRITE);
    message->is_short = true;
    message->backlog = flags & FLAG_BACKLOG;
    message->key.has_step = flags & FLAG_STEP;
    message->definition = rt_load(head + 2, 2);
    message->released = (uint32_t)rt_load(head + 4, 4);
    message->key.step = flags & FLAG_STEP ? rt_load(head + 8, 8) : 0;
    message->size = bytes.length - RT_SHORT_HEAD_SIZE;
    message->payload = bytes.data + RT_SHORT_HEAD_SIZE;
    return flags & ~(uint64_t)(FLAG_STEP | FLAG_BACKLOG) ? "a short header with unknown flags"
                                                         : NULL;
}

const char *rt_wire_decode(rt_bytes bytes, char *spare, size_t capacity, rt_message *message)
{
    if (is_short(bytes))
        return decode_short(bytes, message);
    if (spare && bytes.length > capacity)
        return "a frame beyond the limit";
    if (bytes.length < RT_HEAD_SIZE)
        return "a message shorter than its head";
    const char *head = spare ? snapshot(spare, bytes.data, RT_HEAD_SIZE) : bytes.data;
    size_t head_length;
    const char *problem = decode_head(head, message, &head_length);
    if (problem)
        return problem;
    if (whole_length(message, head_length) != bytes.length)
        return wrong_length;
    for (size_t at = RT_HEAD_SIZE, index = 1; at < head_length; at += 8)
        message->rbuf.rkeys[index++] = rt_load(bytes.data + at, 8);
    const char *names = bytes.data + head_length;
    message->payload = names + names_length(message);
    message->key.scope.data = spare ? snapshot(spare, names, names_length(message)) : names;
    message->key.text.data = message->key.scope.data + message->key.scope.length;
    message->description.data = message->key.text.data + message->key.text.length;
    return check_fields(message);
}
