/* One chore at a time for the whole process. Helpers start on demand. */
#include "memory/crew.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#include "util/bytes.h"
#include "util/clock.h"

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
    const rt_chore *chore;
    size_t piece;
    atomic_long unclaimed;
    atomic_size_t last;
    atomic_int code;
} crew = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER,
          .disbanding = false};

static void copy_piece(size_t index)
{
    size_t offset = index * crew.piece;
    int code =
        crew.chore->copy(crew.chore, offset, rt_min(crew.chore->length - offset, crew.piece));
    if (code)
        crew.code = code;
}

/* ---- Helpers ---- */

/* Under the lock. False when it is to leave. */
static bool await_place(void)
{
    while (!crew.places && !crew.disbanding)
        pthread_cond_wait(&crew.called, &crew.lock);
    return !crew.disbanding;
}

static void *help(void *unused)
{
    pthread_setname_np(pthread_self(), "rdma_copy");
    pthread_mutex_lock(&crew.lock);
    while (await_place()) {
        crew.places--;
        crew.working++;
        pthread_mutex_unlock(&crew.lock);
        /* From the far end, so as not to contend for the owner's page tables. */
        while (crew.unclaimed-- > 0)
            copy_piece(--crew.last);
        pthread_mutex_lock(&crew.lock);
        if (--crew.working == 0)
            pthread_cond_signal(&crew.finished);
        pthread_mutex_unlock(&crew.lock);
        for (double until = rt_now() + linger_time; !crew.places && rt_now() < until;)
            sched_yield();
        pthread_mutex_lock(&crew.lock);
    }
    pthread_mutex_unlock(&crew.lock);
    return unused;
}

static bool start_helper(void)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(&crew.threads[crew.thread_count], NULL, help, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

static void after_fork_in_child(void)
{
    pthread_mutex_init(&crew.lock, NULL);
    pthread_cond_init(&crew.called, NULL);
    pthread_cond_init(&crew.finished, NULL);
    crew.thread_count = 0;
    crew.disbanding = false;
    crew.places = 0;
    crew.working = 0;
    crew.taken = false;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

/* ---- The owner ---- */

static void call_helpers(int count)
{
    pthread_mutex_lock(&crew.lock);
    crew.places = count;
    while (crew.thread_count < count && start_helper())
        crew.thread_count++;
    pthread_mutex_unlock(&crew.lock);
    pthread_cond_broadcast(&crew.called);
}

static void dismiss_helpers(void)
{
    for (double until = rt_now() + linger_time; crew.working && rt_now() < until;)
        rt_relax();
    pthread_mutex_lock(&crew.lock);
    crew.places = 0;
    while (crew.working)
        pthread_cond_wait(&crew.finished, &crew.lock);
    pthread_mutex_unlock(&crew.lock);
}

int rt_crew_run(const rt_chore *chore)
{
    if (!chore->helpers || chore->length < RT_WORTH_SHARING || atomic_exchange(&crew.taken, true))
        return chore->copy(chore, 0, chore->length);
    crew.chore = chore;
    crew.piece = rt_round_up(chore->length / PIECES, SHORTEST_PIECE);
    crew.last = (chore->length + crew.piece - 1) / crew.piece;
    crew.unclaimed = (long)crew.last;
    crew.code = 0;
    bool called = false;
    for (size_t index = 0; crew.unclaimed-- > 0; index++) {
        if (!called && crew.unclaimed > 0 && (!chore->core_is_free || chore->core_is_free(chore))) {
            call_helpers(chore->helpers);
            called = true;
        }
        copy_piece(index);
    }
    if (called)
        dismiss_helpers();
    int code = crew.code;
    crew.taken = false;
    return code;
}

void rt_crew_disband(void)
{
    if (atomic_exchange(&crew.taken, true))
        return;
    pthread_mutex_lock(&crew.lock);
    crew.disbanding = true;
    pthread_mutex_unlock(&crew.lock);
    pthread_cond_broadcast(&crew.called);
    while (crew.thread_count)
        pthread_join(crew.threads[--crew.thread_count], NULL);
    crew.disbanding = false;
    crew.taken = false;
}
