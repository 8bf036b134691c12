/* Traces, and the sanitizers' settings. */
#include "world.h"

bool tracing;

/* Every failure must raise SIGABRT. A small quarantine still outlasts any one schedule. */
const char *__asan_default_options(void)
{
    return "abort_on_error=1:quarantine_size_mb=4:malloc_context_size=0";
}

const char *__ubsan_default_options(void)
{
    return "abort_on_error=1:print_stacktrace=1";
}

const char *status_name(rt_status status)
{
    static const char *const names[] = {
        "OK",       "PENDING",   "CANCELLED",   "WITHDRAWN", "CLOSED",  "ABORTED",
        "MISMATCH", "PEER_LOST", "UNREACHABLE", "NO_MEMORY", "INVALID", "UNAVAILABLE",
    };
    return names[status];
}

void trace_message(const char *verb, int from, int to, const rt_message *message)
{
    static const char *const paths[] = {"eager", "stream", "write", "read", "map"};
    if (!tracing)
        return;
    fprintf(stderr, "%s %d->%d %s", verb, from, to, rt_message_name(message->type));
    if (message->key.text.length)
        fprintf(stderr, " key %d", key_index(&message->key));
    if (message->number)
        fprintf(stderr, " number %llu", (unsigned long long)message->number);
    if (message->rbuf.buffer)
        fprintf(stderr, " buffer %llu", (unsigned long long)message->rbuf.buffer);
    if (message->type == RT_TENSOR_WRITE || message->rbuf.path != RT_PATH_EAGER)
        fprintf(stderr, " (%s)", paths[message->rbuf.path]);
    fprintf(stderr, "%s%s%s%s%s\n", message->offered ? " offered" : "",
            message->last ? " last" : "", message->lost ? " lost" : "", message->ask ? " ask" : "",
            message->backlog ? " backlog" : "");
}
