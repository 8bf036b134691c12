/* Makes and posts transfers. These hold the lock from start to end, unless they say otherwise. */
#ifndef RT_WORKER_DRAFT_H
#define RT_WORKER_DRAFT_H

#include "worker/engine.h"

/* A transfer that has been made, and not posted. */
typedef struct rt_draft {
    rt_transfer *transfer; /* NULL once it is posted or closed */
    rt_gpu_tensor on_gpu;
} rt_draft;

/*
 * These two need no lock, and may not have it for a tensor on a GPU. `streams` is as for
 * rt_gpu_send, or NULL. A receive may have no `tensor`.
 */
rt_status rt_draft_open(rt_draft *draft, rt_engine *engine, bool sending, int peer,
                        const rt_key *key, const rt_tensor *tensor, const uintptr_t *streams,
                        rt_error *error);
void rt_draft_close(rt_draft *draft);
/* Needs no lock. What rt_draft_open checks first. */
rt_status rt_draft_check(const rt_engine *engine, int peer, const rt_key *key, rt_error *error);
/* The transfer's end kicks the job, which frees it with rt_transfer_free. */
rt_status rt_draft_post(rt_draft *draft, rt_job *job, rt_error *error);
/* As rt_send_at_once. */
bool rt_post_at_once(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *tensor);
/* Needs no lock. One that moves nothing, and ends by rt_transfer_announce. NULL without memory. */
rt_transfer *rt_transfer_new(rt_engine *engine);

/* The steps of posting, for the public calls, which poll or cork in between. */
rt_status rt_draft_admit(rt_draft *draft, rt_error *error);
void rt_transfer_begin(rt_transfer *transfer);
/* If so, the state machine ends the send at once, either way. */
bool rt_goes_whole(const rt_engine *engine, const rt_op *send);
/* Has those dialled that `source` stands for. */
void rt_want_sources(rt_engine *engine, int source);

#endif
