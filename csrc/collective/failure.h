/* Fails a call on every member, and says why. These hold the lock, and are for a call's first
 * failure. */
#ifndef RT_COLLECTIVE_FAILURE_H
#define RT_COLLECTIVE_FAILURE_H

#include "collective/schedule.h"

/* With a reason as rt_call_abandon takes it. */
void rt_call_abort(rt_call *call, rt_bytes reason);
/* For what went wrong at this member alone, which keeps its own status. */
void rt_call_fail_here(rt_call *call, rt_status status, const char *detail);
void rt_call_fail_for_transfer(rt_call *call, const rt_transfer *transfer);
void rt_call_fail_for_signature(rt_call *call, const rt_action *hearing, rt_bytes message);
void rt_call_fail_for_form(rt_call *call, const rt_action *receive);
void rt_call_fail_for_time(rt_call *call, double waited);

/* For a call that has ended: its status, or the one that the reason for its abort stands for. */
rt_status rt_call_cause(const rt_call *call);

/* The next transfer from action `*index` on that the call's current wait is for, or NULL. */
const rt_action *rt_call_next_awaited(const rt_call *call, size_t *index);

#endif
