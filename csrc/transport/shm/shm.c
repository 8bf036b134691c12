/* Sets a shared-memory link up and takes it down. */
#include "transport/shm/shm.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

enum {
    MAX_FRAME = 96 << 10,
    EAGER_LIMIT = 64 << 10,
};

static void shm_wake(rt_link *link, int which)
{
    (void)which;
    if (!rt_link_drain_socket(link))
        rt_shm_of(link)->hung_up = true;
}

static void close_if_open(int descriptor)
{
    if (descriptor >= 0)
        close(descriptor);
}

static void shm_free(rt_link *link)
{
    rt_shm *shm = rt_shm_of(link);
    rt_shm_unmap_windows(shm);
    if (shm->in && shm->in != shm->out)
        munmap(shm->in, sizeof *shm->in);
    if (shm->out)
        munmap(shm->out, sizeof *shm->out);
    if (shm->bell != link->descriptors[0])
        close(shm->bell);
    close_if_open(shm->peer_heap);
    close_if_open(shm->segment);
    close(link->descriptors[0]);
    free(shm);
}

static const rt_link_table shm_table = {
    .name = "shm",
    .send = rt_shm_send,
    .push = rt_shm_push,
    .flush = rt_shm_flush,
    .poll = rt_shm_poll,
    .has_event = rt_shm_has_event,
    .peer_is_waking = rt_shm_peer_is_waking,
    .arm = rt_shm_arm,
    .wake = shm_wake,
    .free = shm_free,
    .pull = &rt_shm_pull_table,
};

static rt_segment *map_segment(int descriptor)
{
    void *data = mmap(NULL, sizeof(rt_segment), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED)
        return NULL;
    madvise(data, sizeof(rt_segment), MADV_DONTFORK);
    return data;
}

static bool make_segment(rt_shm *shm)
{
    shm->segment = memfd_create("rdma_transport.ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (shm->segment < 0 || ftruncate(shm->segment, sizeof(rt_segment)) != 0 ||
        fcntl(shm->segment, F_ADD_SEALS, F_SEAL_SHRINK) != 0 ||
        getrandom(&shm->cookie, sizeof shm->cookie, 0) < 0 ||
        !(shm->out = map_segment(shm->segment)))
        return false;
    shm->out->cookie = shm->cookie;
    return true;
}

rt_link *rt_shm_open(int socket, rt_shm_address *mine, rt_error *error)
{
    rt_shm *shm = calloc(1, sizeof *shm);
    if (!shm) {
        close(socket);
        rt_fail(error, RT_NO_MEMORY, "no memory for a link");
        return NULL;
    }
    shm->link = (rt_link){
        .table = &shm_table,
        .descriptors = {socket, -1},
        .generation = rt_generation(),
        .max_frame = MAX_FRAME,
        .eager_limit = EAGER_LIMIT,
    };
    shm->bell = socket;
    shm->peer_heap = -1;
    if (!make_segment(shm) || (mine->heap = rt_heap_descriptor()) < 0) {
        rt_fail_errno(error, RT_UNAVAILABLE, errno, "shared memory cannot be made");
        shm_free(&shm->link);
        return NULL;
    }
    mine->segment = shm->segment;
    mine->cookie_address = (uintptr_t)&shm->cookie;
    return &shm->link;
}

/* A file that can shrink would let the peer raise SIGBUS here. */
static bool is_sealed(int descriptor, size_t size)
{
    struct stat status;
    int seals = fcntl(descriptor, F_GET_SEALS);
    return seals >= 0 && seals & F_SEAL_SHRINK && fstat(descriptor, &status) == 0 &&
           (size_t)status.st_size >= size;
}

static void meet(rt_shm *shm, pid_t pid, uint64_t cookie_address)
{
    close(shm->segment);
    shm->segment = -1;
    shm->pid = pid;
    shm->link.same_process = pid == getpid();
    shm->peer_cookie = shm->in->cookie;
    shm->peer_cookie_address = cookie_address;
    shm->refusal = rt_shm_try_reading(shm);
    shm->link.best_path = shm->refusal ? RT_PATH_MAP : RT_PATH_READ;
}

rt_status rt_shm_connect(rt_link *link, const rt_shm_address *theirs, rt_error *error)
{
    rt_shm *shm = rt_shm_of(link);
    struct ucred peer;
    socklen_t length = sizeof peer;
    rt_status status = RT_OK;
    shm->peer_heap = theirs->heap;
    if (getsockopt(link->descriptors[0], SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0)
        status = rt_fail_errno(error, RT_UNAVAILABLE, errno, "the peer cannot be identified");
    else if (!is_sealed(theirs->segment, sizeof(rt_segment)) || !is_sealed(theirs->heap, 0))
        status = rt_fail(error, RT_INVALID, "the peer's shared memory is unsealed or too small");
    else if (!(shm->in = map_segment(theirs->segment)))
        status = rt_fail_errno(error, RT_UNAVAILABLE, errno, "the peer's ring cannot be mapped");
    else
        meet(shm, peer.pid, theirs->cookie_address);
    close(theirs->segment);
    return status;
}

int rt_shm_read_refusal(const rt_link *link)
{
    return rt_shm_of((rt_link *)link)->refusal;
}

rt_link *rt_shm_open_loop(rt_error *error)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        rt_fail_errno(error, RT_UNAVAILABLE, errno, "a socket cannot be made");
        return NULL;
    }
    rt_shm_address mine;
    rt_link *link = rt_shm_open(ends[0], &mine, error);
    if (!link) {
        close(ends[1]);
        return NULL;
    }
    rt_shm *shm = rt_shm_of(link);
    shm->bell = ends[1];
    shm->in = shm->out;
    meet(shm, getpid(), mine.cookie_address);
    shm->peer_heap = fcntl(mine.heap, F_DUPFD_CLOEXEC, 0);
    if (shm->peer_heap >= 0)
        return link;
    rt_fail_errno(error, RT_UNAVAILABLE, errno, "shared memory cannot be opened");
    shm_free(link);
    return NULL;
}
