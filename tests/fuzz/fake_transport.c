/* The fake peer's end of a tcp or shm link. On shm it can also scribble on what the two share. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "fake_peer.h"

enum {
    NAME = 16,
    TOKEN = 16,
    COOKIE_AT = 384,
    CLAIMS_AT = 4096,
    CLAIMS = 16,
    RING_AT = 36864,
    RING = 512 << 10,
    SEGMENT = RING_AT + RING,
    HEAP = 4 << 20, /* holds two grants */
    LONGEST_CHUNK = 128 << 10,

    /* The tag is an offset, and the length's low byte says which bits to flip there. */
    TRICK_SCRIBBLE_ON_OURS = FIRST_TRICK + 8,
    TRICK_SCRIBBLE_ON_THEIRS,
    TRICK_FLICKER, /* in the ring, back and forth while the victim reads */
};

static const uint64_t cookie = 0x6c696172;

static struct transport {
    int socket;
    char *ours; /* NULL on tcp */
    char *theirs;
    size_t written;
    volatile char *flickering;
    char bits;
} transport;

static int make_file(size_t size)
{
    int file = memfd_create("liar", MFD_ALLOW_SEALING);
    EXPECT(ftruncate(file, (off_t)size) == 0 && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    return file;
}

static char *map_segment(int file)
{
    char *segment = mmap(NULL, SEGMENT, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    EXPECT(segment != MAP_FAILED);
    return segment;
}

static rt_address step(rt_lane *lane)
{
    rt_address address;
    rt_error error;
    CHECK(rt_lane_connect(engines[VICTIM], lane, (rt_bytes){0}, &address, &error) == RT_OK, "%s",
          error.text);
    return address;
}

static void call_victim(const char *name)
{
    struct sockaddr_un address = {AF_UNIX, "\0rdma_transport."};
    char *end = strchr(address.sun_path + 1, '\0');
    for (int index = 0; index < NAME; index++)
        end += sprintf(end, "%02x", (unsigned char)name[index]);
    close(transport.socket);
    transport.socket = socket(AF_UNIX, SOCK_STREAM, 0);
    EXPECT(connect(transport.socket, (void *)&address, (socklen_t)(end - (char *)&address)) == 0);
}

/* Sends a token, the cookie's address and two files, or receives the victim's in their place. */
static void pass_files(bool sending, const char *token, int files[2])
{
    char bytes[TOKEN + 8];
    memcpy(bytes, token, TOKEN);
    memcpy(bytes + TOKEN, &(uint64_t){(uintptr_t)&cookie}, 8);
    union {
        char space[CMSG_SPACE(2 * sizeof(int))];
        struct cmsghdr head;
    } rights = {{0}};
    rights.head = (struct cmsghdr){CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(&rights.head), files, 2 * sizeof(int));
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, sizeof bytes},
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = sizeof rights};
    EXPECT((sending ? sendmsg(transport.socket, &message, 0)
                    : recvmsg(transport.socket, &message, 0)) == sizeof bytes);
    EXPECT(memcmp(bytes, token, TOKEN) == 0);
    memcpy(files, CMSG_DATA(&rights.head), 2 * sizeof(int));
}

/* The first three of the four steps, with the victim as the answerer. */
static void swap_segments(rt_lane *lane)
{
    int ours[] = {make_file(SEGMENT), make_file(HEAP)}, theirs[] = {-1, -1};
    transport.ours = map_segment(ours[0]);
    memcpy(transport.ours + COOKIE_AT, &cookie, sizeof cookie);
    /* Each claim is published for the header of its own number. */
    for (uint64_t number = 0; number < CLAIMS; number++)
        memcpy(transport.ours + CLAIMS_AT + 8 * number, &(uint64_t){4 * number + 1}, 8);
    rt_address invitation = step(lane);
    EXPECT(invitation.length == NAME + TOKEN);
    call_victim(invitation.bytes);
    pass_files(true, invitation.bytes + NAME, ours);
    step(lane);
    step(lane);
    pass_files(false, invitation.bytes + NAME, theirs);
    transport.theirs = map_segment(theirs[0]);
    for (int index = 0; index < 2; index++)
        EXPECT(close(ours[index]) == 0 && close(theirs[index]) == 0);
}

rt_lane *transport_open(bool shm)
{
    int ends[2];
    rt_error error;
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    transport = (struct transport){.socket = ends[0]};
    rt_lane_options options = {.socket = ends[1]};
    rt_lane *lane = rt_lane_open(engines[VICTIM], shm ? "shm" : "tcp", &options, &error);
    CHECK(lane, "%s", error.text);
    if (shm)
        swap_segments(lane);
    EXPECT(step(lane).last);
    return lane;
}

/* False at the end of the stream. */
static bool discard_replies(void)
{
    static char replies[1 << 16];
    ssize_t count = recv(transport.socket, replies, sizeof replies, MSG_DONTWAIT);
    return count > 0 || (count < 0 && errno == EAGAIN);
}

static void write_socket(const char *bytes, size_t length)
{
    while (length && discard_replies()) {
        ssize_t count = send(transport.socket, bytes, length, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (count > 0) {
            bytes += count;
            length -= (size_t)count;
        } else {
            EXPECT(
                poll(&(struct pollfd){transport.socket, POLLIN | POLLOUT, 0}, 1, PATIENCE * 1000));
        }
    }
}

/* One lap only. Fresh pages hold the zero heads that mean "nothing yet". */
static void write_ring(uint64_t head, rt_bytes body)
{
    char *frame = transport.ours + RING_AT + transport.written;
    if (transport.written + sizeof head + body.length > RING)
        return;
    memcpy(frame + sizeof head, body.data, body.length);
    atomic_store((_Atomic uint64_t *)(void *)frame, head);
    transport.written += (sizeof head + body.length + 63) / 64 * 64;
}

static void play_trick(const input *frame)
{
    if (frame->kind == TRICK_SCRIBBLE_ON_OURS) {
        transport.ours[frame->tag % SEGMENT] ^= (char)frame->length;
    } else if (frame->kind == TRICK_SCRIBBLE_ON_THEIRS) {
        transport.theirs[frame->tag % SEGMENT] ^= (char)frame->length;
    } else if (frame->kind == TRICK_FLICKER) {
        transport.flickering = transport.ours + RING_AT + frame->tag % RING;
        transport.bits = (char)frame->length;
    }
}

void transport_say(const input *frame)
{
    static const char payload[LONGEST_CHUNK];
    rt_bytes body = {frame->body, frame->present};
    if (frame->kind == INPUT_CHUNK)
        body = (rt_bytes){payload, frame->length < sizeof payload ? frame->length : sizeof payload};
    if (frame->kind >= FIRST_TRICK) {
        if (transport.ours)
            play_trick(frame);
    } else if (transport.ours) {
        write_ring(frame->head, body);
    } else {
        write_socket((const char *)&frame->head, sizeof frame->head);
        write_socket(body.data, body.length);
    }
}

bool transport_flickers(void)
{
    return transport.flickering;
}

void transport_hang_up(void)
{
    shutdown(transport.socket, SHUT_WR);
}

bool transport_pause(void)
{
    if (transport.ours)
        send(transport.socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    for (int flips = 0; transport.flickering && flips < 20000; flips++)
        *transport.flickering ^= transport.bits;
    if (!transport.flickering)
        poll(&(struct pollfd){transport.socket, POLLIN, 0}, 1, 1);
    return discard_replies();
}

void transport_close(void)
{
    close(transport.socket);
    if (transport.ours) {
        munmap(transport.ours, SEGMENT);
        munmap(transport.theirs, SEGMENT);
    }
}
