/* Records messages and transfers for an owner that collects them now and then. */
#include "worker/lock.h"
#include "worker/report.h"

/* If the owner falls this far behind, records are counted and dropped. */
enum {
    MOST_KEPT = 64 << 20
};

static void keep(rt_trace *trace, rt_record record)
{
    size_t size = sizeof record + rt_key_length(&record.key);
    rt_record *kept = trace->size + size <= MOST_KEPT ? malloc(size) : NULL;
    if (!kept) {
        trace->dropped++;
        return;
    }
    char *cursor = (char *)(kept + 1);
    *kept = record;
    kept->key = rt_key_put(&cursor, &record.key);
    kept->time = rt_now();
    *(trace->last ? &trace->last->next : &trace->first) = kept;
    trace->last = kept;
    trace->size += size;
}

void rt_trace_message(rt_engine *engine, rt_record_kind kind, int peer, const rt_message *message)
{
    static const char *const paths[] = {"eager", "stream", "write", "read", "map", "paced", "ipc"};
    bool has_path = message->type == RT_TENSOR_WRITE;
    rt_record record = {
        .kind = kind,
        .peer = peer,
        .key = message->key,
        .number = message->number,
        .size = message->size,
        .message = rt_message_name(message->type),
        .path = has_path ? paths[message->rbuf.path] : NULL,
    };
    keep(&engine->trace, record);
}

void rt_trace_transfer(rt_engine *engine, const rt_transfer *transfer, rt_status status)
{
    const rt_op *op = &transfer->payload.op;
    rt_record record = {
        .kind = op->sending ? RT_RECORD_SEND : RT_RECORD_RECEIVE,
        .peer = op->peer,
        .key = op->key,
        .number = (uintptr_t)transfer,
        .size = op->size,
        .status = status,
    };
    keep(&engine->trace, record);
}

void rt_trace_collective(rt_engine *engine, const rt_key *key, const rt_transfer *handle,
                         uint64_t size, rt_status status)
{
    rt_record record = {
        .kind = RT_RECORD_COLLECTIVE,
        .peer = RT_ANY_PEER,
        .key = *key,
        .number = (uintptr_t)handle,
        .size = size,
        .status = status,
    };
    keep(&engine->trace, record);
}

void rt_engine_start_trace(rt_engine *engine)
{
    if (engine->inert)
        return;
    rt_lock(engine);
    engine->trace.on = true;
    rt_unlock(engine);
}

rt_record *rt_engine_take_records(rt_engine *engine, uint64_t *dropped)
{
    *dropped = 0;
    if (engine->inert)
        return NULL;
    rt_lock(engine);
    rt_trace taken = engine->trace;
    engine->trace = (rt_trace){.on = taken.on};
    rt_unlock(engine);
    *dropped = taken.dropped;
    return taken.first;
}

void rt_records_free(rt_record *first)
{
    for (rt_record *next; first; first = next) {
        next = first->next;
        free(first);
    }
}
