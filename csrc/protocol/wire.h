/* Messages, and their bytes. docs/protocol.md is the specification. */
#ifndef RT_PROTOCOL_WIRE_H
#define RT_PROTOCOL_WIRE_H

#include "transport/rbuf.h"

enum {
    RT_HEAD_SIZE = 64,
    RT_MAX_MESSAGE = RT_HEAD_SIZE + RT_MAX_SCOPE + RT_MAX_KEY + RT_MAX_DESCRIPTION + RT_MAX_EAGER,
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
    RT_READY, /* these three pace a payload, and are the engine's to handle */
    RT_GRANT,
    RT_FILLED,
} rt_message_type;

typedef struct rt_message {
    rt_message_type type;
    bool offered;   /* a TENSOR_WRITE that goes into an offer */
    bool last;      /* the GOODBYE after which nothing follows */
    bool lost;      /* a BUFFER_REQUEST that stands for a tensor lost with an earlier link */
    bool reopening; /* a GOODBYE from an endpoint that expects a successor (rule 15) */
    bool backlog;   /* its sender holds headers back (rule 16) */
    bool ask;       /* a TENSOR_REQUEST for one of those, or the header or ACK that answers */
    uint32_t released;
    rt_key key;
    uint64_t number; /* of a header; in a TENSOR_REQUEST or ACK, the last one seen */
    uint64_t size;
    rt_rbuf rbuf;
    rt_bytes description; /* in an ABORT, the reason */
    const char *payload;
} rt_message;

static inline bool rt_message_is_eager(const rt_message *message)
{
    return message->type == RT_TENSOR_WRITE && message->rbuf.path == RT_PATH_EAGER;
}

static inline bool rt_message_is_header(const rt_message *message)
{
    return message->type == RT_BUFFER_REQUEST || message->offered || rt_message_is_eager(message);
}

/* The head is followed by scope, key, description and eager payload. */
void rt_wire_encode(const rt_message *message, char head[RT_HEAD_SIZE]);
/* Returns NULL, or what is wrong. The message points into `bytes`. */
const char *rt_wire_decode(rt_bytes bytes, rt_message *message);
/*
 * For bytes that the peer could change after they were checked. All but the payload is copied to
 * `spare` first, and the message points there.
 */
const char *rt_wire_decode_shared(rt_bytes bytes, char *spare, size_t capacity,
                                  rt_message *message);
/* Returns NULL if a message could begin with these bytes, so that it is worth keeping them. */
const char *rt_wire_check_start(rt_bytes bytes);

#endif
