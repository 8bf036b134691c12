/* The fake peer's end of a tcp or shm link. On shm it can also scribble on what the two share. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fake_peer.h"

enum {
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

static rt_link *open_shm(int socket, rt_error *error)
{
    rt_shm_address victim;
    rt_shm_address liar = {make_file(SEGMENT), make_file(HEAP), (uintptr_t)&cookie};
    rt_link *link = rt_shm_open(socket, &victim, error);
    CHECK(link, "%s", error->text);
    transport.ours = map_segment(liar.segment);
    transport.theirs = map_segment(victim.segment);
    memcpy(transport.ours + COOKIE_AT, &cookie, sizeof cookie);
    /* Each claim is published for the header of its own number. */
    for (uint64_t number = 0; number < CLAIMS; number++)
        memcpy(transport.ours + CLAIMS_AT + 8 * number, &(uint64_t){4 * number + 1}, 8);
    CHECK(rt_shm_connect(link, &liar, error) == RT_OK, "%s", error->text);
    return link;
}

rt_link *transport_open(bool shm)
{
    int ends[2];
    rt_error error;
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    transport = (struct transport){.socket = ends[0]};
    return shm ? open_shm(ends[1], &error) : rt_tcp_open(ends[1], &error);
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
