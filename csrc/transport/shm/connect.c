/*
 * Connects a shm lane. The ends pass their memfds over an abstract Unix socket, since only that
 * proves that they share a host. That socket then takes the place of the one that they were given.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "transport/shm/shm.h"

enum {
    NAME = 16, /* random bytes in the socket's name */
    STEPS = 4,
    SOCKET_TYPE = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK,
};

/* What goes with the descriptors of a segment and a heap. */
typedef struct credentials {
    char token[RT_SHM_TOKEN];
    uint64_t cookie_address;
} credentials;

typedef union ancillary {
    struct cmsghdr head;
    char space[CMSG_SPACE(2 * sizeof(int))];
} ancillary;

/* ---- Segments ---- */

static rt_segment *map_segment(int descriptor)
{
    void *data = mmap(NULL, sizeof(rt_segment), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED)
        return NULL;
    madvise(data, sizeof(rt_segment), MADV_DONTFORK);
    return data;
}

static rt_status make_segment(rt_shm *shm, rt_error *error)
{
    shm->segment = memfd_create("rdma_transport.ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (shm->segment < 0 || ftruncate(shm->segment, sizeof(rt_segment)) != 0 ||
        fcntl(shm->segment, F_ADD_SEALS, F_SEAL_SHRINK) != 0 ||
        getrandom(&shm->cookie, sizeof shm->cookie, 0) < 0 ||
        !(shm->out = map_segment(shm->segment)) || rt_heap_descriptor() < 0)
        return rt_fail_errno(error, RT_UNAVAILABLE, errno, "shared memory cannot be made");
    shm->out->cookie = shm->cookie;
    return RT_OK;
}

/* A file that can shrink would let the peer raise SIGBUS here. */
static bool is_sealed(int descriptor, size_t size)
{
    struct stat status;
    int seals = fcntl(descriptor, F_GET_SEALS);
    return seals >= 0 && seals & F_SEAL_SHRINK && fstat(descriptor, &status) == 0 &&
           (size_t)status.st_size >= size;
}

static void set_capabilities(rt_shm *shm, uint64_t cookie_address)
{
    shm->peer_cookie = shm->in->cookie;
    shm->peer_cookie_address = cookie_address;
    shm->lane.get_refusal = rt_shm_try_reading(shm);
    shm->lane.can = (rt_capabilities){
        .max_frame = RT_MAX_FRAME,
        .eager_limit = RT_MAX_EAGER,
        .same_process = shm->pid == getpid(),
        .shares_heap = true,
        .gets = !shm->lane.get_refusal,
    };
}

static rt_status give_segment(rt_shm *shm, rt_error *error)
{
    if (make_segment(shm, error) != RT_OK)
        return RT_UNAVAILABLE;
    credentials mine = {.cookie_address = (uintptr_t)&shm->cookie};
    int descriptors[] = {shm->segment, rt_heap_descriptor()};
    ancillary rights = {.space = {0}};
    rights.head.cmsg_len = CMSG_LEN(sizeof descriptors);
    rights.head.cmsg_level = SOL_SOCKET;
    rights.head.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&rights.head), descriptors, sizeof descriptors);
    memcpy(mine.token, shm->token, RT_SHM_TOKEN);
    struct msghdr message = {.msg_iov = &(struct iovec){&mine, sizeof mine},
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = sizeof rights};
    if (sendmsg(shm->lane.socket, &message, MSG_NOSIGNAL) < 0)
        return rt_fail_errno(error, RT_UNAVAILABLE, errno, "shared memory cannot be passed");
    rt_close(&shm->segment);
    return RT_OK;
}

static rt_status take_segment(rt_shm *shm, rt_error *error)
{
    credentials theirs;
    ancillary rights;
    int descriptors[] = {-1, -1};
    struct msghdr message = {.msg_iov = &(struct iovec){&theirs, sizeof theirs},
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = sizeof rights};
    ssize_t count = recvmsg(shm->lane.socket, &message, MSG_CMSG_CLOEXEC);
    if (count >= 0 && CMSG_FIRSTHDR(&message) && rights.head.cmsg_type == SCM_RIGHTS)
        memcpy(descriptors, CMSG_DATA(&rights.head),
               rt_min(rights.head.cmsg_len - CMSG_LEN(0), sizeof descriptors));
    shm->peer_heap = descriptors[1];
    rt_status status = RT_OK;
    if (count != sizeof theirs || shm->peer_heap < 0 ||
        memcmp(theirs.token, shm->token, RT_SHM_TOKEN) != 0)
        status = rt_fail(error, RT_INVALID, "the peer did not pass its shared memory");
    else if (!is_sealed(descriptors[0], sizeof(rt_segment)) || !is_sealed(shm->peer_heap, 0))
        status = rt_fail(error, RT_INVALID, "the peer's shared memory is unsealed or too small");
    else if (!(shm->in = map_segment(descriptors[0])))
        status = rt_fail_errno(error, RT_UNAVAILABLE, errno, "the peer's ring cannot be mapped");
    else
        set_capabilities(shm, theirs.cookie_address);
    rt_close(&descriptors[0]);
    return status;
}

/* ---- The Unix socket ---- */

static rt_status socket_failed(rt_error *error)
{
    return rt_fail_errno(error, RT_UNAVAILABLE, errno, "a socket cannot be made");
}

/* Returns the address's length. */
static socklen_t name_socket(struct sockaddr_un *address, const char *name)
{
    *address = (struct sockaddr_un){AF_UNIX, "\0rdma_transport."};
    char *end = strchr(address->sun_path + 1, '\0');
    for (int index = 0; index < NAME; index++)
        end += snprintf(end, 3, "%02x", (unsigned char)name[index]);
    return (socklen_t)(end - (char *)address);
}

static rt_status identify_peer(rt_shm *shm, rt_error *error)
{
    struct ucred peer;
    if (getsockopt(shm->lane.socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}))
        return rt_fail_errno(error, RT_UNAVAILABLE, errno, "the peer cannot be identified");
    if (peer.uid != geteuid())
        return rt_fail(error, RT_UNAVAILABLE, "the peer runs as another user (%u)", peer.uid);
    shm->pid = peer.pid;
    shm->doorbell = shm->lane.socket;
    return RT_OK;
}

/* The answerer's address is the socket's name, and a token that the caller must show there. */
static rt_status listen_for_caller(rt_shm *shm, rt_address *mine, rt_error *error)
{
    struct sockaddr_un address;
    mine->length = NAME + RT_SHM_TOKEN;
    if (getrandom(mine->bytes, mine->length, 0) < 0 ||
        (shm->lane.socket = socket(AF_UNIX, SOCKET_TYPE, 0)) < 0 ||
        bind(shm->lane.socket, (void *)&address, name_socket(&address, mine->bytes)) != 0 ||
        listen(shm->lane.socket, SOMAXCONN) != 0)
        return socket_failed(error);
    memcpy(shm->token, mine->bytes + NAME, RT_SHM_TOKEN);
    return RT_OK;
}

static rt_status call(rt_shm *shm, const char *theirs, rt_error *error)
{
    struct sockaddr_un address;
    memcpy(shm->token, theirs + NAME, RT_SHM_TOKEN);
    if ((shm->lane.socket = socket(AF_UNIX, SOCKET_TYPE, 0)) < 0)
        return socket_failed(error);
    if (connect(shm->lane.socket, (void *)&address, name_socket(&address, theirs)) != 0)
        return rt_fail(error, RT_UNAVAILABLE,
                       "the peer is on another host, or in another network namespace");
    rt_status status = identify_peer(shm, error);
    return status == RT_OK ? give_segment(shm, error) : status;
}

/* Only after the caller has shown the token does it get our memory. */
static rt_status answer(rt_shm *shm, rt_error *error)
{
    int accepted = accept4(shm->lane.socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (accepted < 0)
        return socket_failed(error);
    close(shm->lane.socket);
    shm->lane.socket = accepted;
    rt_status status = identify_peer(shm, error);
    if (status == RT_OK)
        status = take_segment(shm, error);
    return status == RT_OK ? give_segment(shm, error) : status;
}

/* ---- Lanes ---- */

/* The two ends take turns, the answerer first. */
rt_status rt_shm_connect(rt_lane *lane, rt_bytes theirs, rt_address *mine, rt_error *error)
{
    rt_shm *shm = rt_shm_of(lane);
    int step = ++shm->steps;
    *mine = (rt_address){.last = step == STEPS};
    if (theirs.length != (shm->calling && step == 2 ? NAME + RT_SHM_TOKEN : 0) || step > STEPS)
        return rt_malformed_address(error);
    if (shm->calling)
        return step == 2   ? call(shm, theirs.data, error)
               : step == 4 ? take_segment(shm, error)
                           : RT_OK;
    return step == 1 ? listen_for_caller(shm, mine, error) : step == 3 ? answer(shm, error) : RT_OK;
}

rt_lane *rt_shm_open(rt_poller *poller, const rt_lane_options *options, rt_error *error)
{
    rt_shm *shm = rt_lane_new(sizeof *shm, &rt_shm_transport, poller, options->socket, error);
    if (!shm)
        return NULL;
    rt_close(&shm->lane.socket);
    shm->lane.source = &shm->source;
    shm->source.poller = poller;
    shm->calling = options->calling;
    shm->doorbell = shm->segment = shm->peer_heap = -1;
    return &shm->lane;
}

static rt_status connect_to_self(rt_shm *shm, rt_error *error)
{
    int ends[2];
    if (make_segment(shm, error) != RT_OK)
        return RT_UNAVAILABLE;
    rt_close(&shm->segment);
    shm->in = shm->out;
    if (socketpair(AF_UNIX, SOCKET_TYPE, 0, ends) != 0)
        return socket_failed(error);
    shm->lane.socket = ends[0];
    shm->doorbell = ends[1];
    if ((shm->peer_heap = fcntl(rt_heap_descriptor(), F_DUPFD_CLOEXEC, 0)) < 0)
        return rt_fail_errno(error, RT_UNAVAILABLE, errno, "shared memory cannot be opened");
    shm->pid = getpid();
    set_capabilities(shm, (uintptr_t)&shm->cookie);
    return RT_OK;
}

rt_lane *rt_shm_open_self(rt_poller *poller, const rt_lane_options *unused, rt_error *error)
{
    (void)unused;
    rt_lane *lane = rt_shm_open(poller, &(rt_lane_options){.socket = -1}, error);
    if (!lane || connect_to_self(rt_shm_of(lane), error) == RT_OK)
        return lane;
    lane->transport->free(lane);
    return NULL;
}
