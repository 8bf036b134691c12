/*
 * Answers workers' look-ups, on a thread that needs no GIL.
 *
 * A request has the key "lookup", and is int64: the job, the worker's session, a number, the least
 * step, a table's index, and ids. The answer has the key "vectors NUMBER" and the session as its
 * step. It is a mapping of "rows" and the "step" that they are of, or DEAD for a request that does
 * not fit this job.
 */
#ifndef PS_LOOKUPS_H
#define PS_LOOKUPS_H

#include "rdma_transport_table.h"
#include "table.h"

typedef struct ps_lookups ps_lookups;

/* It borrows all of these until it is closed. NULL without memory. */
ps_lookups *ps_lookups_open(const rt_table_of_functions *core, rt_engine *engine, const char *scope,
                            int64_t job, ps_table *const *tables, size_t table_count);
/* Returns after ps_lookups_stop, or once the engine has closed. */
void ps_lookups_serve(ps_lookups *lookups);
/* From any thread: the tables now have the values of this step. */
void ps_lookups_advance(ps_lookups *lookups, int64_t step);
void ps_lookups_stop(ps_lookups *lookups);
void ps_lookups_close(ps_lookups *lookups);

#endif
