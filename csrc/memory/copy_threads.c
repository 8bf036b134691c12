/* One task at a time for the whole process. Helpers start on demand. */
#include "memory/copy_threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "base/bytes.h"
#include "base/clock.h"
#include "base/thread.h"

enum {
    SHORTEST_PIECE = 128 << 10,
    PIECES = 16,
};

/* The next slice of a long transfer comes within this time. */
static const double linger_time = 50e-6;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t called;
    pthread_cond_t finished;
    bool disbanding;

    /* Whoever sets `taken` owns what follows, until `working` is 0 again. */
    atomic_bool taken;
    pthread_t threads[RT_MOST_HELPERS];
    int thread_count;
    atomic_int places; /* for helpers that have yet to join; changed under the lock */
    atomic_int working;
    const rt_copy_task *task;
    size_t piece;
    atomic_long unclaimed;
    atomic_size_t last;
    atomic_int code;
    cpu_set_t cpus; /* that the helpers were last moved to */
} threads = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER,
             .disbanding = false};

static void copy_piece(size_t index)
{
    size_t offset = index * threads.piece;
    int code = threads.task->copy(threads.task, offset,
                                  rt_min(threads.task->length - offset, threads.piece));
    if (code)
        threads.code = code;
}

/* ---- Helpers ---- */

/* Under the lock. False when it is to leave. */
static bool await_place(void)
{
    while (!threads.places && !threads.disbanding)
        pthread_cond_wait(&threads.called, &threads.lock);
    return !threads.disbanding;
}

static void *help(void *unused)
{
    pthread_setname_np(pthread_self(), "rdma_copy");
    pthread_mutex_lock(&threads.lock);
    while (await_place()) {
        threads.places--;
        threads.working++;
        pthread_mutex_unlock(&threads.lock);
        /* From the far end, so as not to contend for the owner's page tables. */
        while (threads.unclaimed-- > 0)
            copy_piece(--threads.last);
        pthread_mutex_lock(&threads.lock);
        if (--threads.working == 0)
            pthread_cond_signal(&threads.finished);
        pthread_mutex_unlock(&threads.lock);
        for (double until = rt_now() + linger_time; !threads.places && rt_now() < until;)
            sched_yield();
        pthread_mutex_lock(&threads.lock);
    }
    pthread_mutex_unlock(&threads.lock);
    return unused;
}

static void after_fork_in_child(void)
{
    pthread_mutex_init(&threads.lock, NULL);
    pthread_cond_init(&threads.called, NULL);
    pthread_cond_init(&threads.finished, NULL);
    threads.thread_count = 0;
    threads.disbanding = false;
    threads.places = 0;
    threads.working = 0;
    threads.taken = false;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

/* ---- The owner ---- */

static void call_helpers(const rt_copy_task *task)
{
    pthread_mutex_lock(&threads.lock);
    threads.places = task->helpers;
    while (threads.thread_count < task->helpers &&
           rt_thread_start(&threads.threads[threads.thread_count], help, NULL) == 0) {
        threads.thread_count++;
        CPU_ZERO(&threads.cpus);
    }
    /* A control group that forbids this leaves them where they are. */
    if (!CPU_EQUAL(task->cpus, &threads.cpus)) {
        threads.cpus = *task->cpus;
        for (int index = 0; index < threads.thread_count; index++)
            pthread_setaffinity_np(threads.threads[index], sizeof threads.cpus, &threads.cpus);
    }
    pthread_mutex_unlock(&threads.lock);
    pthread_cond_broadcast(&threads.called);
}

static void dismiss_helpers(void)
{
    for (double until = rt_now() + linger_time; threads.working && rt_now() < until;)
        rt_relax();
    pthread_mutex_lock(&threads.lock);
    threads.places = 0;
    while (threads.working)
        pthread_cond_wait(&threads.finished, &threads.lock);
    pthread_mutex_unlock(&threads.lock);
}

int rt_copy_threads_run(const rt_copy_task *task)
{
    if (!task->helpers || task->length < RT_WORTH_SHARING || atomic_exchange(&threads.taken, true))
        return task->copy(task, 0, task->length);
    threads.task = task;
    threads.piece = rt_round_up(task->length / PIECES, SHORTEST_PIECE);
    threads.last = (task->length + threads.piece - 1) / threads.piece;
    threads.unclaimed = (long)threads.last;
    threads.code = 0;
    bool called = false;
    for (size_t index = 0; threads.unclaimed-- > 0; index++) {
        if (!called && threads.unclaimed > 0 && (!task->core_is_free || task->core_is_free(task))) {
            call_helpers(task);
            called = true;
        }
        copy_piece(index);
    }
    if (called)
        dismiss_helpers();
    int code = threads.code;
    threads.taken = false;
    return code;
}

void rt_copy_threads_stop(void)
{
    if (atomic_exchange(&threads.taken, true))
        return;
    pthread_mutex_lock(&threads.lock);
    threads.disbanding = true;
    pthread_mutex_unlock(&threads.lock);
    pthread_cond_broadcast(&threads.called);
    while (threads.thread_count)
        pthread_join(threads.threads[--threads.thread_count], NULL);
    threads.disbanding = false;
    threads.taken = false;
}
