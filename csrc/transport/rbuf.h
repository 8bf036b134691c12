/* Remote buffers, and the paths by which a payload reaches one. */
#ifndef RT_TRANSPORT_RBUF_H
#define RT_TRANSPORT_RBUF_H

#include "base/scale.h"
#include "rdma_transport.h"

enum {
    RT_MAX_EAGER = RT_SCALED(64 << 10)
};

/* How a payload travels. A receiver names the best it can do; the sender picks. */
typedef enum rt_path {
    RT_PATH_EAGER,  /* inside the message */
    RT_PATH_STREAM, /* in frames of its own, which the receiver copies */
    RT_PATH_WRITE,  /* by RDMA write */
    RT_PATH_READ,   /* the receiver reads the sender's memory */
    RT_PATH_MAP,    /* the receiver maps the sender's shared heap */
    RT_PATH_PACED,  /* a fragment at a time, each by the path that its GRANT names */
    RT_PATH_IPC,    /* in a GRANT: the receiver has copied it from the sender's GPU */
} rt_path;

/* A remote buffer: where a payload goes or lies, and by which path. */
typedef struct rt_rbuf {
    rt_path path;
    uint64_t buffer; /* the receiver's id for it */
    uint64_t address;
    union {
        uint64_t rkey;                /* a memory key, or the slot of a claim */
        uint64_t rkeys[RT_MAX_RAILS]; /* a memory key for each card of a bond */
    };
} rt_rbuf;

static inline bool rt_path_is_pulled(rt_path path)
{
    return path == RT_PATH_READ || path == RT_PATH_MAP;
}

#endif
