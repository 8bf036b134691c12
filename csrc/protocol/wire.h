/* Messages, and their bytes. docs/protocol.md is the specification. */
#ifndef RT_PROTOCOL_WIRE_H
#define RT_PROTOCOL_WIRE_H

#include <string.h>

#include "transport/rbuf.h"

enum {
    RT_HEAD_SIZE = 64,
    RT_LONGEST_HEAD = RT_HEAD_SIZE + 8 * (RT_MAX_RAILS - 1), /* with the keys of further cards */
    RT_SHORT_HEAD_SIZE = 16,
    RT_WIRE_PIECES = 4,
    RT_MAX_MESSAGE = RT_LONGEST_HEAD + RT_MAX_SCOPE + RT_MAX_KEY + RT_MAX_DESCRIPTION +
        RT_MAX_EAGER,
};

typedef enum rt_message_type {
    RT_TENSOR_REQUEST = 1,
    RT_BUFFER_REQUEST,
    RT_BUFFER_RESPONSE,
    RT_TENSOR_WRITE,
    RT_BUFFER_IDLE,
    RT_ACK,
    RT_CANCEL,
    RT_CANCEL_ACK,
    RT_WITHDRAW,
    RT_ABORT,
    RT_GOODBYE,
    RT_READY, /* these four pace a payload, and the payload layer handles them */
    RT_GRANT,
    RT_FILLED,
    RT_COUNTED,
} rt_message_type;

typedef struct rt_message {
    rt_message_type type;
    bool offered;   /* a TENSOR_WRITE that goes into an offer */
    bool last;      /* the GOODBYE after which nothing follows */
    bool lost;      /* a BUFFER_REQUEST that stands for a tensor lost with an earlier link */
    bool reopening; /* a GOODBYE from an endpoint that expects a successor (rule 15) */
    bool backlog;   /* its sender holds headers back (rule 16) */
    bool ask;       /* a TENSOR_REQUEST for one of those, or the header or ACK that answers */
    bool is_short;  /* an eager header that travels as the id of its definition */
    uint32_t released;
    uint64_t definition; /* that id, or the one that a full eager header defines, or 0 */
    uint64_t text_hash;  /* of a header; it does not travel */
    rt_key key;
    uint64_t number; /* of a header; in a TENSOR_REQUEST or ACK, the last one seen */
    uint64_t size;
    rt_rbuf rbuf;
    rt_bytes description; /* in an ABORT, the reason */
    const char *payload;
} rt_message;

/* An initializer would clear it with a string instruction, which is slow to start. */
static inline void rt_message_init(rt_message *message, rt_message_type type)
{
    static const rt_message blank;
    memcpy(message, &blank, sizeof blank);
    message->type = type;
}

static inline bool rt_message_is_eager(const rt_message *message)
{
    return message->type == RT_TENSOR_WRITE && message->rbuf.path == RT_PATH_EAGER;
}

static inline bool rt_message_is_header(const rt_message *message)
{
    return message->type == RT_BUFFER_REQUEST || message->offered || rt_message_is_eager(message);
}

/* Gives the message as pieces, of which `head` is the first, and their count. A payload follows. */
int rt_wire_encode(const rt_message *message, char head[RT_LONGEST_HEAD],
                   rt_bytes pieces[RT_WIRE_PIECES]);
/* As rt_protocol_decode, except that a short header lacks what its definition gives. */
const char *rt_wire_decode(rt_bytes bytes, char *spare, size_t capacity, rt_message *message);
/* Returns NULL if a message could begin with these bytes, so that it is worth keeping them. */
const char *rt_wire_check_start(rt_bytes bytes);

#endif
