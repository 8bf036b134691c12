/* Loops with nothing in them but the copy or the system call. Stamps are in seconds. */
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* ---- memcpy ---- */

typedef struct share {
    const struct iovec *sources;
    const struct iovec *targets;
    int count;
    int passes;
    int index;
    int threads;
} share;

static void *copy_share(void *argument)
{
    const share *share = argument;
    for (int pass = 0; pass < share->passes; pass++) {
        for (int tensor = 0; tensor < share->count; tensor++) {
            size_t size = share->sources[tensor].iov_len;
            size_t start = size * share->index / share->threads;
            size_t end = size * (share->index + 1) / share->threads;
            memcpy((char *)share->targets[tensor].iov_base + start,
                   (char *)share->sources[tensor].iov_base + start, end - start);
        }
    }
    return NULL;
}

/* Each thread copies its part of every tensor. Returns the seconds taken, or -1. */
double copy_passes(const struct iovec *sources, const struct iovec *targets, int count, int passes,
                   bool two_threads)
{
    share mine = {sources, targets, count, passes, 0, two_threads ? 2 : 1};
    share other = {sources, targets, count, passes, 1, 2};
    pthread_t thread;
    double started = now();
    if (two_threads && pthread_create(&thread, NULL, copy_share, &other))
        return -1;
    copy_share(&mine);
    if (two_threads)
        pthread_join(thread, NULL);
    return now() - started;
}

/* ---- Sockets: gathered, polling, and with no headers at all ---- */

static ssize_t move_some(int socket, struct iovec *spans, int count, bool sending)
{
    struct msghdr message = {.msg_iov = spans, .msg_iovlen = count < IOV_MAX ? count : IOV_MAX};
    if (count == 1)
        return sending ? send(socket, spans->iov_base, spans->iov_len, MSG_DONTWAIT | MSG_NOSIGNAL)
                       : recv(socket, spans->iov_base, spans->iov_len, MSG_DONTWAIT);
    return sending ? sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                   : recvmsg(socket, &message, MSG_DONTWAIT);
}

static bool move_all(int socket, struct iovec *spans, int count, bool sending)
{
    size_t offset = 0;
    while (count) {
        struct iovec whole = *spans;
        *spans = (struct iovec){(char *)whole.iov_base + offset, whole.iov_len - offset};
        ssize_t moved = move_some(socket, spans, count, sending);
        *spans = whole;
        if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR))
            return false;
        for (offset += moved > 0 ? moved : 0; count && offset >= spans->iov_len; count--)
            offset -= spans++->iov_len;
    }
    return true;
}

/* The leader writes `first` and reads `second`; the other reads `first` and writes `second`. */
bool socket_passes(int socket, bool leading, struct iovec *first, int first_count,
                   struct iovec *second, int second_count, int passes, double *stamps)
{
    stamps[0] = now();
    for (int pass = 1; pass <= passes; pass++) {
        if (!move_all(socket, first, first_count, leading) ||
            !move_all(socket, second, second_count, !leading))
            return false;
        stamps[pass] = now();
    }
    return true;
}
