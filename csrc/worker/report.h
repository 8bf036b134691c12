/* What the engine has to tell its owner. These expect the lock, and only queue. */
#ifndef RT_WORKER_REPORT_H
#define RT_WORKER_REPORT_H

#include "worker/engine.h"

/* notice.c */
void rt_notify(rt_engine *engine, rt_notice_kind kind, int peer, const char *text);
void rt_note_undelivered(rt_engine *engine, const rt_op *send);
void rt_note_discarded(rt_protocol *protocol, int peer, const rt_key *key);
void rt_report_losses(rt_engine *engine, rt_peer *peer);

/* trace.c. Only while the trace is on. */
void rt_trace_message(rt_engine *engine, rt_record_kind kind, int peer, const rt_message *message);
void rt_trace_transfer(rt_engine *engine, const rt_transfer *transfer, rt_status status);
void rt_trace_collective(rt_engine *engine, const rt_key *key, const rt_transfer *handle,
                         uint64_t size, rt_status status);

#endif
