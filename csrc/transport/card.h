/* What the transports on network cards share: the costs and limits of registering, and fencing. */
#ifndef RT_TRANSPORT_CARD_H
#define RT_TRANSPORT_CARD_H

#include "transport/lane.h"

/* memlock.c. Both are UINT64_MAX where no limit applies. */
typedef struct rt_memlock {
    uint64_t limit;
    uint64_t left;
} rt_memlock;

rt_memlock rt_memlock_read(void);
/*
 * Calls `pin`, or returns ENOMEM if that would leave no room for links. A tensor that is not
 * registered is merely copied, but a link needs buffers.
 */
int rt_register_within_memlock(rt_domain *, const rt_region *, rt_mr *,
                               int (*pin)(rt_domain *, const rt_region *, rt_mr *));

/* costs.c: the size from which registering for one use costs less than copying. */
uint64_t rt_measure_worth_registering(rt_domain *domain);

/* card.c */
/*
 * Bytes of puts in flight: what a port of this rate sends in 1.3 ms. That keeps it busy while
 * nobody polls, and is the most that a message waits behind them.
 */
uint64_t rt_put_window(uint64_t gigabits);
/*
 * Calls `stop`, which returns an errno, until it succeeds. If it never does, this ends the process:
 * the card could write to memory that has been reused. `what` says what `device` cannot do.
 */
void rt_stop_or_abort(rt_lane *lane, int (*stop)(rt_lane *), const char *device, const char *what);

#endif
