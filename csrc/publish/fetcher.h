/* The reading side's state. All of this needs the lock. */
#ifndef RT_PUBLISH_FETCHER_H
#define RT_PUBLISH_FETCHER_H

#include "publish/plan.h"

struct rt_fetcher {
    rt_engine *engine;
    uint64_t last_id;
    size_t fetches;
    rt_table cache; /* of catalogs, so that the next version's need not travel */
    rt_list by_age;
    size_t cached_bytes;
};

/* One source of a fetch. */
typedef struct rt_origin {
    rt_conversation conversation;
    enum {
        RT_ORIGIN_ASKED,
        RT_ORIGIN_UNPUBLISHED,
        RT_ORIGIN_WAITING, /* `step` is its last */
        RT_ORIGIN_LEASED,  /* on `step` */
        RT_ORIGIN_READ,
        RT_ORIGIN_ENDED, /* we want nothing more of it */
    } state;
    uint64_t step;
    rt_note ask;
    rt_note_type due; /* what is to be said next */
    bool silent;      /* it will say no more */
    bool drained;     /* data that came after its receive failed has been dropped */
    rt_catalog *catalog;
    rt_draft draft;
} rt_origin;

typedef struct rt_fetch_job {
    rt_job job;
    rt_fetcher *fetcher;
    rt_key key; /* with the least step that the caller takes */
    enum {
        RT_FETCH_PREPARING, /* it waits for the user's work on the GPU of `out` */
        RT_FETCH_AGREEING,
        RT_FETCH_PLANNED, /* or is, once the task has run */
        RT_FETCH_READING,
    } state;
    uint64_t step;       /* the least on which the sources could now agree */
    double retry_at;     /* when the leases are given up, if a source still lags */
    double cancelled_at; /* when a cancel first came, or 0 */
    bool giving_up;      /* on the user's work on a GPU */
    rt_status failure;
    rt_status planned; /* the task's outcome */
    rt_fetched *result;
    rt_plan plan;
    size_t count;
    rt_origin sources[];
} rt_fetch_job;

#define RT_EACH_SOURCE(it, fetch)                                                                  \
    for (rt_origin *it = (fetch)->sources; it < (fetch)->sources + (fetch)->count; it++)

/* fetch.c */
/* The first failure counts. `source` and `detail` may be NULL. */
void rt_fetch_fail(rt_fetch_job *fetch, const rt_origin *source, rt_status status,
                   const char *detail);
/* Has END said to it, once. */
void rt_origin_end(rt_origin *source);

/* fetcher.c */
/* A reference, or NULL. It is only a guess, which its digest lets the publisher confirm. */
rt_catalog *rt_fetcher_recall(rt_fetcher *fetcher, int peer, const rt_key *key);
void rt_fetcher_remember(rt_fetcher *fetcher, int peer, const rt_key *key, rt_catalog *catalog);

/* agreement.c */
void rt_agreement_begin(rt_fetch_job *fetch);
/* Takes a publisher's answer to an ASK. Returns NULL, or why the link is to be cut. */
const char *rt_agreement_hear(rt_fetch_job *fetch, rt_origin *source, const rt_note *note,
                              rt_bytes body);
/* Asks again where it must. Returns a source that it waits for, or NULL if all lease one step. */
const rt_origin *rt_agreement_advance(rt_fetch_job *fetch);

/* reading.c */
/* The task that parses the catalogs, plans, and drafts the receives. Without the lock. */
rt_status rt_reading_plan(rt_fetch_job *fetch);
/* After that task: posts the receives, and has READ said. */
void rt_reading_begin(rt_fetch_job *fetch);
/* As rt_agreement_hear, for a source that is being read. */
const char *rt_reading_hear(rt_fetch_job *fetch, const rt_origin *source, const rt_note *note,
                            rt_bytes body);
void rt_reading_fail_for_closing(rt_fetch_job *fetch, const rt_origin *source);
/* Deals with data that has ended. Returns a source whose data has not, or NULL. */
const rt_origin *rt_reading_advance(rt_fetch_job *fetch);

#endif
