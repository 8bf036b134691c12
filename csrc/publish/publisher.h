/* The publishing side's state. All of this needs the lock. */
#ifndef RT_PUBLISH_PUBLISHER_H
#define RT_PUBLISH_PUBLISHER_H

#include "publish/shards.h"

typedef struct rt_publication rt_publication;

/* The versions of one scope and key. */
typedef struct rt_series {
    rt_entry by_key;
    rt_list idle; /* while it has neither an open publication nor waiting readers */
    rt_key key;   /* with the step that was last published, if there is one */
    rt_publication *open;
    rt_list waiting; /* sessions */
    char text[];
} rt_series;

struct rt_publication {
    rt_job job;
    rt_publisher *publisher;
    rt_series *series; /* NULL once it is closed */
    uint64_t step;
    rt_shards shards;
    rt_status ready; /* the shards' status, as of the last task */
    bool giving_up;  /* on the user's work on a GPU */
    rt_list leases;  /* sessions */
    double revoke_at;
    bool revoked;
};

struct rt_publisher {
    rt_engine *engine;
    rt_job listener;
    rt_transfer *opening; /* the listener's receive */
    rt_table series;
    rt_list idle; /* series, oldest first */
    size_t idle_bytes;
    uint32_t *sessions; /* counts them, by peer */
    size_t peers;
};

/* series.c */
/* NULL without memory. It is to be settled afterwards. */
rt_series *rt_series_open(rt_publisher *publisher, const rt_key *key);
/* After any change. It may free the series. */
void rt_series_settle(rt_publisher *publisher, rt_series *series);
void rt_series_free_all(rt_publisher *publisher);

/* session.c */
/* Takes over a receive of an OPEN, which has matched and may have ended. */
void rt_session_begin(rt_publisher *publisher, rt_transfer *opening);
/* Gives leases on a new publication to the readers that wait for it. */
void rt_sessions_offer(rt_publication *publication);
/* Has those that hold leases look at it again, and returns the peer of one, or RT_ANY_PEER. */
int rt_sessions_kick(rt_publication *publication, bool all);

#endif
