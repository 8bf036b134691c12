/* The state machine's ops: its pool, and the ways in which each kind of link moves a payload. */
#include "paths.h"
#include "world.h"

static transfer *transfer_of(const rt_op *op)
{
    return RT_OWNER(op, loan, op)->transfer;
}

static void add_job(job work)
{
    EXPECT(world.job_count < MAX_JOBS);
    world.jobs[world.job_count++] = work;
}

static void remove_job(job *work)
{
    job *end = world.jobs + --world.job_count;
    memmove(work, work + 1, (size_t)(end - work) * sizeof *work);
}

void jobs_drop(int rank, int peer)
{
    for (int index = world.job_count; index-- > 0;) {
        if (world.jobs[index].rank == rank && world.jobs[index].peer == peer)
            remove_job(&world.jobs[index]);
    }
}

/* ---- What the state machine calls ---- */

static void emit(rt_protocol *protocol, int peer, const rt_message *message,
                 const rt_layout *payload)
{
    CHECK(end_of(protocol->rank, peer)->state == END_UP, "a message without a link");
    trace_message("    emit", protocol->rank, peer, message);
    size_t length = message->is_short
                        ? RT_SHORT_HEAD_SIZE
                        : RT_HEAD_SIZE + rt_key_length(&message->key) + message->description.length;
    size_t size = payload ? payload->size : 0;
    frame *made = frame_append(protocol->rank, peer, FRAME_MESSAGE, length + size);
    message_pack(message, made->bytes);
    if (payload) {
        rt_layout_read(payload, 0, made->bytes + length, size);
        made->send = transfer_of(RT_OWNER(payload, rt_op, layout));
    }
}

static void discarded(rt_protocol *protocol, int peer, const rt_key *key)
{
    (void)peer;
    (void)key;
    CHECK(world.members[protocol->rank].closing, "a tensor is discarded before close");
    world.members[protocol->rank].discarded++;
}

static rt_buffer *allocate(rt_protocol *protocol, uint64_t size)
{
    if (size > LONGEST_BUFFER || chance(world.habits.starve)) {
        TRACE("    no memory");
        world.starved = true;
        return NULL;
    }
    uint64_t capacity = chance(world.habits.roomy_buffer) ? 2 * size : size;
    rt_buffer *buffer = malloc(sizeof *buffer + capacity);
    *buffer = (rt_buffer){(char *)(buffer + 1), capacity};
    memset(buffer->data, 0xdd, capacity);
    world.members[protocol->rank].buffers++;
    return buffer;
}

static void release(rt_protocol *protocol, rt_buffer *buffer)
{
    world.members[protocol->rank].buffers--;
    free(buffer);
}

static bool expose(rt_protocol *protocol, int peer, rt_rdesc *rdesc)
{
    link_kind kind = end_of(protocol->rank, peer)->kind;
    rt_layout target;
    EXPECT(rt_rdesc_target(rdesc, &target));
    if (kind == VERBS && chance(world.habits.defer)) {
        uint32_t tag = (uint32_t)rdesc->rbuf.buffer;
        add_job((job){.kind = JOB_EXPOSE, .rank = protocol->rank, .peer = peer, .tag = tag});
        return false;
    }
    rdesc->rbuf.path = kind == SHM ? RT_PATH_READ : RT_PATH_STREAM;
    if (kind == VERBS && rt_layout_is_flat(&target) && !chance(world.habits.stream)) {
        rdesc->rbuf.path = RT_PATH_WRITE;
        rdesc->rbuf.address = (uintptr_t)target.flat;
    }
    return true;
}

static void pull(rt_protocol *protocol, int peer, rt_rdesc *rdesc)
{
    if (world.forged)
        return;
    add_job((job){
        .kind = JOB_PULL,
        .rank = protocol->rank,
        .peer = peer,
        .tag = (uint32_t)rdesc->rbuf.buffer,
        .send = &world.transfers[rdesc->rbuf.rkey],
    });
}

static void route(rt_protocol *protocol, rt_op *send)
{
    (void)protocol;
    /* These ops do not pace, which the protocol allows. */
    if (send->layout.size == 0 || chance(world.habits.stream) || send->rbuf.path >= RT_PATH_PACED)
        send->rbuf.path = RT_PATH_STREAM;
    if (!rt_path_is_pulled(send->rbuf.path))
        return;
    send->rbuf.path = chance(50) ? RT_PATH_READ : RT_PATH_MAP;
    send->rbuf.rkey = (uint64_t)transfer_of(send)->id;
    transfer_of(send)->claim = CLAIM_PUBLISHED;
}

static void push(rt_protocol *protocol, rt_op *send)
{
    add_job((job){
        .kind = JOB_PUSH,
        .rank = protocol->rank,
        .peer = send->peer,
        .tag = (uint32_t)send->rbuf.buffer,
        .send = transfer_of(send),
        .rbuf = send->rbuf,
    });
}

static rt_status retract(rt_protocol *protocol, rt_op *send, bool force)
{
    (void)protocol;
    claim_state *claim = &transfer_of(send)->claim;
    CHECK(*claim != CLAIM_NONE && *claim != CLAIM_WITHDRAWN, "nothing to retract");
    count_retraction(*claim, force);
    if (*claim == CLAIM_DELIVERED)
        return RT_OK;
    if (*claim == CLAIM_READING && !force)
        return RT_PENDING;
    *claim = CLAIM_WITHDRAWN;
    return RT_CANCELLED;
}

const rt_protocol_ops ops = {
    .emit = emit,
    .ended = end_transfer,
    .discarded = discarded,
    .allocate = allocate,
    .release = release,
    .expose = expose,
    .pull = pull,
    .route = route,
    .push = push,
    .retract = retract,
};

/* ---- What it does later ---- */

static uint64_t next_piece(const job *work, uint64_t size)
{
    /* No large tensor goes in one piece. */
    return rt_min(size - work->done, 30 + below(60));
}

static const rt_layout *source_of(const job *work)
{
    CHECK(work->send->loan, "#%d has ended, and its memory is still read", work->send->id);
    return &work->send->loan->op.layout;
}

static void advance_exposure(job *work)
{
    rt_protocol *protocol = protocol_of(work->rank);
    rt_rdesc *rdesc = rt_protocol_rdesc(protocol, work->peer, work->tag);
    TRACE("%d: buffer %u is exposed", work->rank, work->tag);
    remove_job(work);
    count(rdesc ? EXPOSURE_DEFERRED : EXPOSURE_OUTLIVED_ITS_RDESC);
    if (rdesc)
        rt_protocol_exposed(protocol, rdesc);
}

static void advance_push(job *work)
{
    transfer *send = work->send;
    const rt_layout *source = source_of(work);
    uint64_t length = next_piece(work, source->size);
    if (length == 0) {
        TRACE("%d: #%d has moved", work->rank, send->id);
        remove_job(work);
        rt_protocol_moved(protocol_of(send->rank), &send->loan->op);
        return;
    }
    TRACE("%d: push %u bytes of #%d", work->rank, (unsigned)length, send->id);
    frame *made = NULL;
    if (work->rbuf.path == RT_PATH_STREAM) {
        made = frame_append(work->rank, work->peer, FRAME_PIECE, length);
        rt_layout_read(source, work->done, made->bytes, length);
    } else {
        /* A card asks nobody. */
        rt_layout_read(source, work->done, (char *)work->rbuf.address + work->done, length);
        if (work->done + length == source->size)
            made = frame_append(work->rank, work->peer, FRAME_WRITTEN, 0);
    }
    work->done += length;
    if (made) {
        made->tag = work->tag;
        made->send = send;
    }
}

static void read_piece(job *work, rt_rdesc *rdesc)
{
    char piece[LONGEST_FRAME];
    uint64_t length = next_piece(work, rdesc->size);
    TRACE("%d: read %u bytes of #%d", work->rank, (unsigned)length, work->send->id);
    /* Memory that was taken back by force holds anything by now. */
    memset(piece, 0xbb, length);
    if (work->send->claim == CLAIM_READING)
        rt_layout_read(source_of(work), work->done, piece, length);
    rt_layout target;
    if (rt_rdesc_target(rdesc, &target)) {
        rdesc->started = true;
        rt_layout_write(&target, work->done, piece, length);
    }
    work->done += length;
}

static void advance_pull(job *work)
{
    transfer *send = work->send;
    if (!work->begun && send->claim != CLAIM_PUBLISHED) {
        remove_job(work);
        return;
    }
    if (!work->begun)
        send->claim = CLAIM_READING;
    work->begun = true;
    rt_protocol *protocol = protocol_of(work->rank);
    rt_rdesc *rdesc = rt_protocol_rdesc(protocol, work->peer, work->tag);
    CHECK(rdesc || send->claim == CLAIM_WITHDRAWN,
          "the landing of #%d vanished while it was being read", send->id);
    if (rdesc && work->done < rdesc->size) {
        read_piece(work, rdesc);
        return;
    }
    remove_job(work);
    if (send->claim != CLAIM_READING)
        return;
    TRACE("%d: #%d has been read", protocol->rank, send->id);
    send->claim = CLAIM_DELIVERED;
    send->arrived = true;
    count_rdesc(rdesc);
    rt_protocol_landed(protocol, rdesc);
}

bool stop_stream(const transfer *send)
{
    for (job *work = world.jobs; work < world.jobs + world.job_count; work++) {
        if (work->kind == JOB_PUSH && work->send == send && work->rbuf.path == RT_PATH_STREAM &&
            work->done < source_of(work)->size) {
            remove_job(work);
            return true;
        }
    }
    return false;
}

bool job_ready(const job *work)
{
    /* A fenced receiver's card refuses writes. */
    return work->kind != JOB_PUSH || work->rbuf.path != RT_PATH_WRITE ||
           work->done == source_of(work)->size || end_of(work->peer, work->rank)->state == END_UP;
}

void job_advance(job *work)
{
    if (work->kind == JOB_EXPOSE)
        advance_exposure(work);
    else if (work->kind == JOB_PUSH)
        advance_push(work);
    else
        advance_pull(work);
}
