/* Frames over a stream socket. Large chunks go from and to the tensor's own memory. */
#include <errno.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "transport/lane.h"

enum {
    MAX_CHUNK = 1 << 20,
    BUFFER = 256 << 10,
    /* From here on a system call of its own is cheaper than a copy. */
    DIRECT = 16 << 10,
    /* The kernel gathers and scatters runs of this mean length faster than a copy does. */
    LONG_RUN = 512,
    SAMPLED_RUNS = 16,
    MOST_RUNS = 256,
    /* Read this far past a chunk, so that little of the next one needs copying. */
    PEEK = 512,
    /* Otherwise, enough for any eager tensor or a batch of them. */
    READ_AHEAD = 68 << 10,
    SHORT_BACKLOG = 128 << 10,
};

static char zeros[64]; /* padding is sent from here */

typedef struct queue {
    size_t start;
    size_t end;
    char bytes[BUFFER];
} queue;

typedef struct tcp_lane {
    rt_lane lane;
    rt_source source;
    bool deaf;      /* a write failed; reading will tell why once all that came is in */
    bool streaming; /* the last frame in was a chunk */
    bool drained;   /* the last read was short, so the next would find nothing */
    bool backlog_is_short;
    bool wants_room;
    bool gave_room; /* since the last read: a blocked writer must not keep the reader out */
    bool watches_room;
    uint32_t owed_out; /* bytes of the chunk being written */
    char *copy;        /* of the end of that chunk, if its source has been given up */
    uint32_t copy_length;
    uint32_t owed_in;
    uint32_t tag_in;
    queue in;
    queue out;
} tcp_lane;

static tcp_lane *tcp_of(rt_lane *lane)
{
    return RT_OWNER(lane, tcp_lane, lane);
}

static size_t queued(const queue *queue)
{
    return queue->end - queue->start;
}

static void consume(queue *queue, size_t count)
{
    queue->start += count;
    if (queue->start == queue->end)
        queue->start = queue->end = 0;
}

static bool make_room(queue *queue, size_t length)
{
    if (BUFFER - queued(queue) < length)
        return false;
    if (BUFFER - queue->end < length) {
        memmove(queue->bytes, queue->bytes + queue->start, queued(queue));
        queue->end -= queue->start;
        queue->start = 0;
    }
    return true;
}

/* Judged by the first few runs. */
static bool has_long_runs(const rt_layout *layout, uint64_t offset, uint64_t length)
{
    struct iovec runs[SAMPLED_RUNS];
    size_t count = SAMPLED_RUNS;
    return rt_layout_list(layout, offset, length, zeros, runs, &count) >= count * LONG_RUN ||
           count == 1;
}

/* ---- The kernel's backlog of unsent bytes ---- */

/*
 * A long backlog is sent from timers and acknowledgements, which costs far more than sending from
 * the call, and holds up the messages behind it. What is in flight is not limited by this.
 */
static void limit_backlog(tcp_lane *tcp, bool limited)
{
    int most = limited ? SHORT_BACKLOG : 0;
    setsockopt(tcp->lane.socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &most, sizeof most);
    tcp->backlog_is_short = limited;
}

static void limit_backlog_if_drained(tcp_lane *tcp)
{
    int unsent;
    if (!tcp->backlog_is_short && ioctl(tcp->lane.socket, SIOCOUTQNSD, &unsent) == 0 &&
        unsent < SHORT_BACKLOG)
        limit_backlog(tcp, true);
}

static bool tcp_arm(rt_source *source)
{
    tcp_lane *tcp = RT_OWNER(source, tcp_lane, source);
    /* A thread can take milliseconds to wake, so it leaves the kernel enough to send meanwhile. */
    if (tcp->wants_room && tcp->backlog_is_short) {
        limit_backlog(tcp, false);
        return false;
    }
    if (tcp->watches_room != tcp->wants_room &&
        rt_source_watch(source, tcp->lane.socket, EPOLLIN | (tcp->wants_room ? EPOLLOUT : 0)))
        tcp->watches_room = tcp->wants_room;
    return tcp->watches_room == tcp->wants_room;
}

/* ---- Writing ---- */

static bool refuse(tcp_lane *tcp)
{
    tcp->wants_room = true;
    rt_source_activate(&tcp->source);
    return false;
}

/* Writes what is queued, which it puts in `pieces[0]`, and the rest. Returns how much of that went.
 */
static size_t write_pieces(tcp_lane *tcp, struct iovec *pieces, size_t piece_count)
{
    size_t waiting = queued(&tcp->out);
    pieces[0] = (struct iovec){tcp->out.bytes + tcp->out.start, waiting};
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = piece_count};
    if (tcp->deaf)
        return 0;
    ssize_t count = sendmsg(tcp->lane.socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN && errno != EINTR) {
        tcp->deaf = true;
        if (errno != EPIPE && errno != ECONNRESET)
            rt_fail_errno(&tcp->lane.failure, RT_PEER_LOST, errno, "writing to it failed");
        shutdown(tcp->lane.socket, SHUT_RDWR);
    }
    if (count <= 0)
        return 0;
    consume(&tcp->out, rt_min((size_t)count, waiting));
    return (size_t)count > waiting ? (size_t)count - waiting : 0;
}

static size_t write_out(tcp_lane *tcp, rt_bytes extra)
{
    struct iovec pieces[] = {{0}, {(char *)extra.data, extra.length}};
    return write_pieces(tcp, pieces, extra.length ? 2 : 1);
}

static void write_copy(tcp_lane *tcp)
{
    rt_bytes rest = {tcp->copy + tcp->copy_length - tcp->owed_out, tcp->owed_out};
    tcp->owed_out -= (uint32_t)write_out(tcp, rest);
    if (tcp->owed_out)
        return;
    free(tcp->copy);
    tcp->copy = NULL;
}

static bool tcp_flush(rt_lane *lane)
{
    tcp_lane *tcp = tcp_of(lane);
    if (tcp->copy)
        write_copy(tcp);
    else if (queued(&tcp->out))
        write_out(tcp, (rt_bytes){0});
    return (queued(&tcp->out) == 0 && !tcp->copy) || refuse(tcp);
}

/* Queues a frame's head, with room for `room` bytes behind it. */
static bool begin_frame(tcp_lane *tcp, uint64_t head, size_t room)
{
    if (tcp->copy && !tcp_flush(&tcp->lane))
        return false;
    if (!make_room(&tcp->out, RT_FRAME_HEAD + room)) {
        tcp_flush(&tcp->lane);
        if (!make_room(&tcp->out, RT_FRAME_HEAD + room))
            return refuse(tcp);
    }
    rt_store(tcp->out.bytes + tcp->out.end, RT_FRAME_HEAD, head);
    tcp->out.end += RT_FRAME_HEAD;
    return true;
}

static void enqueue(queue *queue, rt_bytes bytes)
{
    rt_gather(queue->bytes + queue->end, &bytes, 1);
    queue->end += bytes.length;
}

static bool tcp_send(rt_lane *lane, rt_frame_kind kind, const rt_bytes *pieces, int count,
                     size_t length)
{
    tcp_lane *tcp = tcp_of(lane);
    if (lane->inside_chunk || !begin_frame(tcp, rt_frame_pack(kind, length, 0), length))
        return refuse(tcp);
    for (int index = 0; index < count - 1; index++)
        enqueue(&tcp->out, pieces[index]);
    rt_bytes last = pieces[count - 1];
    size_t written = last.length >= DIRECT ? write_out(tcp, last) : 0;
    if (written < last.length)
        enqueue(&tcp->out, (rt_bytes){last.data + written, last.length - written});
    return true;
}

static bool stream_gathered(tcp_lane *tcp, rt_stream *stream)
{
    size_t length = rt_min(stream->end - stream->offset, RT_MAX_FRAME);
    if (!begin_frame(tcp, rt_frame_pack(RT_FRAME_CHUNK, length, stream->tag), length))
        return false;
    rt_layout_read(stream->source, stream->offset, tcp->out.bytes + tcp->out.end, length);
    tcp->out.end += length;
    tcp->lane.staged += length;
    stream->offset += length;
    return true;
}

static bool tcp_stream(rt_lane *lane, rt_stream *stream)
{
    tcp_lane *tcp = tcp_of(lane);
    struct iovec pieces[1 + MOST_RUNS];
    size_t count = MOST_RUNS;
    uint64_t most =
        lane->inside_chunk ? tcp->owed_out : rt_min(stream->end - stream->offset, MAX_CHUNK);
    if (!lane->inside_chunk && !has_long_runs(stream->source, stream->offset, most))
        return stream_gathered(tcp, stream);
    uint32_t length =
        (uint32_t)rt_layout_list(stream->source, stream->offset, most, zeros, pieces + 1, &count);
    if (!lane->inside_chunk) {
        if (!begin_frame(tcp, rt_frame_pack(RT_FRAME_CHUNK, length, stream->tag), 0))
            return false;
        tcp->owed_out = length;
        /* Once for each chunk. On every try, it would undo tcp_arm and keep the thread awake. */
        limit_backlog_if_drained(tcp);
    }
    size_t written = write_pieces(tcp, pieces, 1 + count);
    stream->offset += written;
    tcp->owed_out -= (uint32_t)written;
    lane->inside_chunk = tcp->owed_out != 0;
    return !lane->inside_chunk || refuse(tcp);
}

static bool tcp_copy_chunk(rt_lane *lane, rt_stream *stream)
{
    tcp_lane *tcp = tcp_of(lane);
    if (!(tcp->copy = malloc(tcp->owed_out)))
        return false;
    tcp->copy_length = tcp->owed_out;
    rt_layout_read(stream->source, stream->offset, tcp->copy, tcp->copy_length);
    stream->offset += tcp->copy_length;
    lane->staged += tcp->copy_length;
    lane->inside_chunk = false;
    return true;
}

/* ---- Reading ---- */

static rt_event_kind read_failed(tcp_lane *tcp, ssize_t count)
{
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return RT_EVENT_NONE;
    if (tcp->lane.failure.text[0])
        return RT_EVENT_FAILED;
    if (count == 0 || errno == ECONNRESET)
        rt_fail(&tcp->lane.failure, RT_PEER_LOST, "%s", RT_HUNG_UP);
    else
        rt_fail_errno(&tcp->lane.failure, RT_PEER_LOST, errno, "reading from it failed");
    return RT_EVENT_FAILED;
}

static rt_event_kind chunk_event(tcp_lane *tcp, rt_event *event, const char *data, size_t length)
{
    tcp->owed_in -= (uint32_t)length;
    event->frame = (rt_frame){RT_FRAME_CHUNK, (uint32_t)length, tcp->tag_in};
    event->data = data;
    event->following = tcp->owed_in;
    return RT_EVENT_FRAME;
}

static rt_event_kind read_to_sink(tcp_lane *tcp, rt_event *event)
{
    const rt_sink *sink = &tcp->lane.sink;
    char padding[64];
    struct iovec pieces[MOST_RUNS + 1];
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = MOST_RUNS};
    if (rt_layout_list(&sink->target, sink->offset, tcp->owed_in, padding, pieces,
                       &message.msg_iovlen) == tcp->owed_in)
        pieces[message.msg_iovlen++] = (struct iovec){tcp->in.bytes, PEEK};
    tcp->gave_room = false;
    ssize_t count = recvmsg(tcp->lane.socket, &message, MSG_DONTWAIT);
    if (count <= 0)
        return read_failed(tcp, count);
    size_t placed = rt_min((size_t)count, tcp->owed_in);
    tcp->in.end = (size_t)count - placed;
    tcp->lane.sink.target.size = 0;
    return chunk_event(tcp, event, NULL, placed);
}

static rt_event_kind take_chunk(tcp_lane *tcp, rt_event *event)
{
    const char *data = tcp->in.bytes + tcp->in.start;
    size_t length = rt_min(queued(&tcp->in), tcp->owed_in);
    consume(&tcp->in, length);
    return chunk_event(tcp, event, data, length);
}

/* Sets `missing` when the buffer does not hold the next event yet. */
static rt_event_kind parse(tcp_lane *tcp, rt_event *event, size_t *missing)
{
    queue *in = &tcp->in;
    *missing = tcp->owed_in;
    if (tcp->owed_in)
        return queued(in) ? take_chunk(tcp, event) : RT_EVENT_NONE;
    if (queued(in) < RT_FRAME_HEAD)
        return RT_EVENT_NONE;
    rt_frame frame = rt_frame_unpack(rt_load(in->bytes + in->start, RT_FRAME_HEAD));
    if (frame.kind == RT_FRAME_CHUNK) {
        consume(in, RT_FRAME_HEAD);
        tcp->streaming = true;
        tcp->owed_in = frame.length;
        tcp->tag_in = frame.tag;
        return take_chunk(tcp, event);
    }
    if (frame.length > RT_MAX_FRAME) {
        rt_fail(&tcp->lane.failure, RT_PEER_LOST, "it sent a frame of %u bytes", frame.length);
        return RT_EVENT_FAILED;
    }
    if (queued(in) < RT_FRAME_HEAD + frame.length) {
        *missing = RT_FRAME_HEAD + frame.length - queued(in);
        return RT_EVENT_NONE;
    }
    event->frame = frame;
    event->data = in->bytes + in->start + RT_FRAME_HEAD;
    consume(in, RT_FRAME_HEAD + frame.length);
    tcp->streaming = false;
    return RT_EVENT_FRAME;
}

static rt_event_kind tcp_poll(rt_source *source, rt_event *event)
{
    tcp_lane *tcp = RT_OWNER(source, tcp_lane, source);
    rt_lane *lane = &tcp->lane;
    *event = (rt_event){.lane = lane};
    /* Only a write can tell whether there is room. */
    if (tcp->wants_room && !tcp->gave_room) {
        tcp->wants_room = false;
        tcp->gave_room = true;
        return RT_EVENT_ROOM;
    }
    if (lane->sink.target.size &&
        has_long_runs(&lane->sink.target, lane->sink.offset, tcp->owed_in))
        return read_to_sink(tcp, event);
    lane->sink.target.size = 0;
    for (;;) {
        size_t missing;
        rt_event_kind kind = parse(tcp, event, &missing);
        if (kind != RT_EVENT_NONE)
            return kind;
        tcp->gave_room = false;
        if (tcp->drained) {
            tcp->drained = false;
            return RT_EVENT_NONE;
        }
        size_t wanted = rt_min(missing + (tcp->streaming ? PEEK : READ_AHEAD), BUFFER / 2);
        make_room(&tcp->in, wanted);
        ssize_t count = recv(lane->socket, tcp->in.bytes + tcp->in.end, wanted, MSG_DONTWAIT);
        if (count <= 0)
            return read_failed(tcp, count);
        tcp->in.end += (size_t)count;
        tcp->drained = (size_t)count < wanted;
    }
}

static void tcp_ready(rt_source *source, int descriptor)
{
    (void)source, (void)descriptor;
}

/* On one host, a packet is received on the CPU that sent it. */
static int tcp_peer_cpu(rt_source *source)
{
    int cpu = -1;
    getsockopt(RT_OWNER(source, tcp_lane, source)->lane.socket, SOL_SOCKET, SO_INCOMING_CPU, &cpu,
               &(socklen_t){sizeof cpu});
    return cpu;
}

static const rt_source_ops source_ops = {
    .poll = tcp_poll,
    .arm = tcp_arm,
    .ready = tcp_ready,
    .peer_cpu = tcp_peer_cpu,
};

/* ---- Life ---- */

static bool is_loopback(int socket)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } peer = {.v6 = {0}};
    socklen_t length = sizeof peer;
    if (getpeername(socket, &peer.any, &length) != 0)
        return false;
    if (peer.any.sa_family == AF_INET)
        return ntohl(peer.v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return peer.any.sa_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&peer.v6.sin6_addr);
}

static rt_lane *tcp_open(rt_poller *poller, const rt_lane_options *options, rt_error *error)
{
    int socket = options->socket;
    tcp_lane *tcp = rt_lane_new(sizeof *tcp, &rt_tcp_transport, poller, socket, error);
    if (!tcp)
        return NULL;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* Loopback has no congestion, and pacing only slows it. A network keeps the host's choice. */
    if (is_loopback(socket))
        setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof "reno");
    tcp->lane.can =
        (rt_capabilities){.max_frame = RT_MAX_FRAME, .eager_limit = RT_MAX_EAGER, .batches = true};
    tcp->lane.source = &tcp->source;
    tcp->source.poller = poller;
    return &tcp->lane;
}

/* The socket is connected already, so there is one step, with no address. */
static rt_status tcp_connect(rt_lane *lane, rt_bytes theirs, rt_address *mine, rt_error *error)
{
    (void)lane;
    *mine = (rt_address){.last = true};
    return theirs.length ? rt_malformed_address(error) : RT_OK;
}

static bool tcp_start(rt_lane *lane)
{
    return rt_lane_start_source(lane, &source_ops);
}

static void tcp_free(rt_lane *lane)
{
    free(tcp_of(lane)->copy);
    rt_lane_delete(lane);
}

const rt_transport rt_tcp_transport = {
    .name = "tcp",
    .open = tcp_open,
    .connect = tcp_connect,
    .start = tcp_start,
    .send = tcp_send,
    .stream = tcp_stream,
    .flush = tcp_flush,
    .fence = rt_lane_fence_source,
    .free = tcp_free,
    .copy_chunk = tcp_copy_chunk,
};
