/* What the files of a bond share. docs/protocol.md has what goes between its two ends. */
#ifndef RT_TRANSPORT_BOND_STATE_H
#define RT_TRANSPORT_BOND_STATE_H

#include "base/clock.h"
#include "transport/bond.h"
#include "transport/lane.h"

enum {
    RT_BOND_HEAD = RT_FRAME_HEAD + 8,
    RT_BOND_REPORTS = 32, /* of landed puts, in one frame */
    RT_BOND_REPORT_SIZE = 8,
};

/* A bond's own frames. They go on from rt_frame_kind, and a tag is a lane's index. */
enum {
    RT_BOND_LANDED = 8, /* these puts of yours have been seen */
    RT_BOND_DOWN,       /* this lane is fenced here */
    RT_BOND_STEP,       /* the next address for connecting it again */
    RT_BOND_END,        /* as a hang-up, for which the socket's cable may be down */
    RT_BOND_ACK,        /* these two have no number, and are not sent again */
    RT_BOND_PING,
};

typedef struct rt_bond rt_bond;

/*
 * For each failure, of a lane or of an attempt, each end says DOWN exactly once.
 *
 *   in state          it fails here      DOWN comes            STEP comes
 *   UP, CONNECTING    DOWN, to FENCED    DOWN, to DOWN         the next step, if CONNECTING
 *   FENCED                               to DOWN               ignored
 *   DOWN                                 a protocol error      to CONNECTING, at the answerer
 */
typedef enum rt_bonded_state {
    RT_BONDED_UP,
    RT_BONDED_FENCED, /* here; until the peer says so too, its puts may yet land */
    RT_BONDED_DOWN,
    RT_BONDED_CONNECTING,
} rt_bonded_state;

/* A place in a bond, and the lane that has it now. That is kept until there is a new one. */
struct rt_bonded {
    rt_bond *bond;
    rt_lane *lane;
    int rail;
    rt_bonded_state state;
    bool owes_ack;
    bool owes_ping;

    /* Striping. */
    rt_list puts; /* that it has taken, and that are not both done and seen */
    bool refused;
    uint64_t in_flight;
    uint64_t window;  /* it grows by what is delivered, so a slow lane is known before it is full */
    double delivered; /* these two give its rate, and fade with time */
    double busy_time;
    double last_done;
    double busy_since;
    unsigned spacing; /* of its probes */

    /* Health. */
    bool proven;     /* something has come on it since it was connected */
    bool pinged;     /* and nothing has come since */
    unsigned missed; /* ticks in which that was so, while the peer spoke on another */

    /* Connecting again. */
    double down_since;
    double due; /* of the next attempt, or of the end of this one */
    unsigned steps_taken;
    unsigned steps_heard;
    bool has_new_lane;
    bool said_last;
    rt_address theirs[2]; /* the peer can be one step ahead */
};

/* A card here, with the peer's that it leads to. */
typedef struct rt_rail {
    char device[RT_MAX_DEVICE];
    rt_domain *domain;
    uint64_t sent; /* by the lanes that it had before */
    bool down;
    bool reported_down;
    char cause[256];
} rt_rail;

struct rt_bond {
    rt_lane lane;
    rt_source source;
    rt_transport table; /* under the name of its lanes' transport */
    bool calling;
    bool refused;
    bool has_room;
    int rail_count;
    int active_rails; /* the rest stand by */
    rt_rail rails[RT_MAX_RAILS];
    rt_error news;
    uint64_t copied; /* as `staged`, by the bond itself and by lanes that it had before */

    /* Frames. With one card they go as they are, on the first lane. */
    rt_bonded *control;
    rt_list sent;   /* on `control`, and not acknowledged */
    rt_list unsent; /* these follow them */
    size_t kept;    /* the cost of both */
    uint32_t numbered;
    uint32_t received;
    size_t unacknowledged; /* the cost of what has been received */

    /* Puts. */
    rt_bonded *planned; /* for the next */
    rt_list retries;
    rt_list finished;
    int report_count;
    char reports[RT_BOND_REPORTS * RT_BOND_REPORT_SIZE];

    double next_tick;   /* 0 while nothing is awaited */
    bool peer_spoke;    /* since the last */
    unsigned lingering; /* ticks since RT_BOND_END, counted from 1 */
    bool ending;
    bool failed; /* its lanes are fenced */
    unsigned ending_polls;
    unsigned quiet_polls; /* of those, since its last event */

    int count;
    rt_bonded lanes[];
};

#define RT_EACH_BONDED(each, bond)                                                                 \
    for (rt_bonded *each = (bond)->lanes; each < (bond)->lanes + (bond)->count; each++)

static inline rt_bond *rt_bond_of(rt_lane *lane)
{
    return RT_OWNER(lane, rt_bond, lane);
}

/* Lanes on one card mostly fail together, so such a bond saves the copies and acknowledgements. */
static inline bool rt_bond_fails_over(const rt_bond *bond)
{
    return bond->rail_count > 1;
}

/* 0 until it has delivered a put. */
static inline double rt_bonded_rate(const rt_bonded *bonded)
{
    return bonded->delivered ? bonded->delivered / (bonded->busy_time + 1e-9) : 0;
}

/* bond.c */
bool rt_bond_refuse(rt_bond *bond);
void rt_bond_make_room(rt_bond *bond);
/*
 * Sends the reports, pings, frames and puts that wait, and flushes the lanes. False while some are
 * held back. Like all that queues a frame, it may fail the bond, and so fence every lane.
 */
bool rt_bond_flush(rt_lane *lane);
/* RT_EVENT_FAILED is to follow what has arrived. Only the first cause is kept. */
void rt_bond_end(rt_bond *bond, const char *cause);
/* Likewise, but nothing more is read. Returns false. */
bool rt_bond_fail(rt_bond *bond, const char *cause);

/* frames.c */
bool rt_bond_send(rt_lane *, rt_frame_kind, const rt_bytes *pieces, int count, size_t length);
bool rt_bond_stream(rt_lane *, rt_stream *);
/* Queues one of the bond's own numbered frames. */
void rt_bond_tell(rt_bond *bond, int kind, const rt_bonded *about, rt_bytes body);
void rt_bond_send_frames(rt_bond *bond);
/* Sends all that is not acknowledged again, on this lane, and what follows too. */
void rt_bond_move_control(rt_bond *bond, rt_bonded *to);
/* True if the event is now a frame for the bond's user. */
bool rt_bond_on_frame(rt_bonded *from, rt_event *event);

/* puts.c */
uint32_t rt_bond_plan_put(rt_lane *, uint64_t ahead);
bool rt_bond_put(rt_lane *, const rt_put *);
void rt_bond_retry_puts(rt_bond *bond);
/* Both are true if a put has finished, and give its context. */
bool rt_bond_on_put_done(rt_bonded *bonded, rt_event *event);
bool rt_bond_next_finished(rt_bond *bond, rt_event *event);
void rt_bond_note_landed(rt_bonded *bonded, uint32_t immediate);
void rt_bond_report_landed(rt_bond *bond);
/* False if it is malformed. */
bool rt_bond_on_landed(rt_bond *bond, rt_bytes reports);
/* Once a lane is fenced at both ends: what the peer has not seen of it goes again. */
void rt_bond_recall_puts(rt_bonded *bonded);

/* stripe.c */
/*
 * The lane for the next put of `ahead` bytes, and how many it should take. NULL if none should.
 * One that is chosen for a probe forgets its rate.
 */
rt_bonded *rt_stripe_choose(rt_bond *bond, uint64_t ahead, uint64_t *length);
void rt_stripe_reset(rt_bonded *bonded);
void rt_stripe_count_put(rt_bonded *bonded, uint32_t length);
void rt_stripe_count_done(rt_bonded *bonded, uint32_t length);

/* health.c */
bool rt_bonded_is_healthy(const rt_bonded *bonded);
/* Whether it is to be given work. */
bool rt_bonded_is_usable(const rt_bonded *bonded);
void rt_bonded_on_heard(rt_bonded *bonded);
/* Has ticks come, until nothing is awaited from the peer. */
void rt_bond_watch(rt_bond *bond);
void rt_bond_on_timer(rt_source *source, double now);
void rt_bonded_check_port(rt_bonded *bonded);
/* Fences it, and tells the peer. Without a cause, its port is down or the peer gave it up. */
void rt_bonded_lose(rt_bonded *bonded, const char *cause);
/* This and the next return false if the frame was not due. */
bool rt_bonded_on_down(rt_bonded *bonded);

/* reconnect.c */
bool rt_bonded_on_step(rt_bonded *bonded, rt_bytes address);
/* For a lane that has just come to be down. */
void rt_bonded_plan_attempt(rt_bonded *bonded);
/* Takes the steps that are due, and sets the timer for the next. */
void rt_bonded_reconnect(rt_bonded *bonded, double now);

#endif
