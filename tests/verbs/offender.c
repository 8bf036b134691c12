/*
 * Does what soft-RoCE forgives and real cards do not, on a queue pair connected to itself.
 * Usage: offender DEVICE GID_INDEX OFFENCE. It prints "passed" if it got away with the offence.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "transport/verbs/library.h"

#define REQUIRE(condition) ((condition) ? (void)0 : (perror(#condition), exit(2)))

enum {
    DEPTH = 8,
    LARGE = 128 << 10,
};

static struct ibv_context *context;
static struct ibv_pd *domain;
static struct ibv_mr *key;
static struct ibv_cq *completions;
static struct ibv_srq *shared;
static struct ibv_qp *pair;
static int gid_index;
static char memory[2 * LARGE];
static const struct ibv_qp_cap modest = {DEPTH, DEPTH, 1, 1, 0};

static bool create(int entries, struct ibv_qp_cap limits)
{
    if (!(completions = rt_ibv.create_cq(context, entries, NULL, NULL, 0)))
        return false;
    struct ibv_qp_init_attr request = {.send_cq = completions,
                                       .recv_cq = completions,
                                       .srq = shared,
                                       .cap = limits,
                                       .qp_type = IBV_QPT_RC};
    return (pair = rt_ibv.create_qp(domain, &request)) != NULL;
}

static void connect_to_itself(int entries, struct ibv_qp_cap limits)
{
    struct ibv_gid_entry gid;
    REQUIRE(create(entries, limits));
    REQUIRE(!rt_ibv.query_gid(context, 1, (uint32_t)gid_index, &gid, 0, sizeof gid));
    struct ibv_qp_attr state = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = pair->qp_num,
        .ah_attr = {.grh = {.dgid = gid.gid, .sgid_index = (uint8_t)gid_index, .hop_limit = 64},
                    .is_global = 1,
                    .port_num = 1},
        .timeout = 18,
        .retry_cnt = 7,
    };
    REQUIRE(!rt_ibv.modify_qp(
        pair, &state, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    state.qp_state = IBV_QPS_RTR;
    REQUIRE(!rt_ibv.modify_qp(pair, &state,
                              IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                  IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                                  IBV_QP_MIN_RNR_TIMER));
    state.qp_state = IBV_QPS_RTS;
    REQUIRE(!rt_ibv.modify_qp(pair, &state,
                              IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                  IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

/* Returns once the bytes have landed, without polling for a completion. */
static bool write_bytes(uint32_t length, int entries, unsigned flags)
{
    struct ibv_sge span = {(uintptr_t)memory, length, key->lkey};
    struct ibv_sge spans[] = {span, span};
    struct ibv_send_wr *refused;
    struct ibv_send_wr request = {
        .sg_list = spans,
        .num_sge = entries,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = flags,
        .wr.rdma = {(uintptr_t)memory + LARGE, key->rkey},
    };
    volatile char *last = memory + LARGE + length - 1;
    *last = 0;
    if (ibv_post_send(pair, &request, &refused))
        return false;
    for (int tries = 0; tries < 2000 && !*last; tries++)
        usleep(5000);
    REQUIRE(*last);
    /* The acknowledgement is still on its way. */
    usleep(20000);
    return true;
}

static int poll_one(struct ibv_wc *done)
{
    int count = 0;
    for (int tries = 0; tries < 2000 && !(count = ibv_poll_cq(completions, 1, done)); tries++)
        usleep(5000);
    return count;
}

static bool nothing(void)
{
    struct ibv_wc done;
    connect_to_itself(2 * DEPTH, modest);
    for (int number = 1; number <= 3 * DEPTH; number++) {
        bool signalled = number % DEPTH == 0;
        if (!write_bytes(8, 1, signalled ? IBV_SEND_SIGNALED : 0) ||
            (signalled && (poll_one(&done) != 1 || done.status != IBV_WC_SUCCESS)))
            return false;
    }
    return true;
}

static bool write_many(int count, unsigned flags)
{
    while (count && write_bytes(8, 1, flags))
        count--;
    return count == 0;
}

static bool never_signalling(void)
{
    connect_to_itself(2 * DEPTH, modest);
    return write_many(3 * DEPTH, 0);
}

static bool never_polling(void)
{
    connect_to_itself(4 * DEPTH, modest);
    return write_many(3 * DEPTH, IBV_SEND_SIGNALED);
}

static bool asking_to_inline_much(void)
{
    return create(2 * DEPTH, (struct ibv_qp_cap){DEPTH, DEPTH, 1, 1, 64});
}

static bool inlining_more_than_granted(void)
{
    connect_to_itself(2 * DEPTH, (struct ibv_qp_cap){DEPTH, DEPTH, 3, 1, 32});
    return write_bytes(40, 1, IBV_SEND_INLINE);
}

static bool asking_to_gather_much(void)
{
    return create(2 * DEPTH, (struct ibv_qp_cap){DEPTH, DEPTH, 4, 1, 0});
}

static bool gathering_more_than_granted(void)
{
    connect_to_itself(2 * DEPTH, (struct ibv_qp_cap){DEPTH, DEPTH, 1, 1, 32});
    return write_bytes(8, 2, 0);
}

static bool deep_queue_pair(void)
{
    return create(2 * DEPTH, (struct ibv_qp_cap){1000, DEPTH, 1, 1, 0});
}

static bool deep_completion_queue(void)
{
    return create(1000, modest);
}

static bool overrunning(void)
{
    struct ibv_wc done;
    connect_to_itself(2, modest);
    return write_many(DEPTH, IBV_SEND_SIGNALED) && poll_one(&done) == 1;
}

static bool polling_after_teardown(void)
{
    struct ibv_wc done;
    connect_to_itself(2 * DEPTH, modest);
    REQUIRE(write_many(DEPTH, IBV_SEND_SIGNALED));
    REQUIRE(!rt_ibv.destroy_qp(pair));
    return ibv_poll_cq(completions, 1, &done) == 1;
}

static bool large_message(void)
{
    connect_to_itself(2 * DEPTH, modest);
    return write_bytes(LARGE, 1, 0);
}

static bool trusting_a_failed_opcode(void)
{
    struct ibv_wc done;
    struct ibv_send_wr *refused;
    struct ibv_sge span = {(uintptr_t)memory, 8, key->lkey};
    struct ibv_send_wr without_a_key = {.sg_list = &span, .num_sge = 1};
    connect_to_itself(2 * DEPTH, modest);
    REQUIRE(!ibv_post_send(pair, &without_a_key, &refused));
    REQUIRE(poll_one(&done) == 1 && done.status != IBV_WC_SUCCESS);
    return !(done.opcode & IBV_WC_RECV);
}

static bool growing_the_completion_queue_much(void)
{
    return create(2 * DEPTH, modest) && !rt_ibv.resize_cq(completions, 1000);
}

static bool share(uint32_t depth)
{
    shared = rt_ibv.create_srq(domain, &(struct ibv_srq_init_attr){.attr = {depth, 1, 0}});
    return shared != NULL;
}

static bool post_shared(uint64_t id)
{
    struct ibv_recv_wr request = {.wr_id = id}, *refused;
    return !ibv_post_srq_recv(shared, &request, &refused);
}

static bool deep_shared_queue(void)
{
    return share(1000);
}

static bool sharing_without_asking(void)
{
    setenv("STRICT_CARD_FAULTS", "no_srq", 1);
    return share(DEPTH);
}

static bool overfilling_the_shared_queue(void)
{
    REQUIRE(share(DEPTH));
    for (uint64_t id = 0; id < DEPTH; id++)
        REQUIRE(post_shared(id));
    return post_shared(DEPTH);
}

static bool posting_a_shared_receive_twice(void)
{
    REQUIRE(share(DEPTH) && post_shared(1));
    return post_shared(1);
}

static bool overrunning_with_shared_receives(void)
{
    struct ibv_wc done;
    REQUIRE(share(DEPTH));
    connect_to_itself(DEPTH, modest);
    for (uint64_t id = 0; id < DEPTH; id++) {
        struct ibv_send_wr request = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
        struct ibv_send_wr *refused;
        REQUIRE(post_shared(id) && !ibv_post_send(pair, &request, &refused));
        usleep(50000);
    }
    return poll_one(&done) == 1;
}

static void open_device(const char *name)
{
    rt_error error;
    REQUIRE(rt_verbs_load(&error) == RT_OK);
    for (struct ibv_device **device = rt_ibv.get_device_list(NULL); device && *device; device++) {
        if (strcmp(rt_ibv.get_device_name(*device), name) == 0)
            context = rt_ibv.open_device(*device);
    }
    REQUIRE(context && (domain = rt_ibv.alloc_pd(context)));
    memset(memory, 1, LARGE);
    key = rt_ibv.reg_mr(domain, memory, sizeof memory, (uintptr_t)memory,
                        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    REQUIRE(key);
}

int main(int count, char **arguments)
{
    REQUIRE(count == 4);
    open_device(arguments[1]);
    gid_index = atoi(arguments[2]);
#define OFFENCE(name)                                                                              \
    if (strcmp(arguments[3], #name) == 0)                                                          \
        return puts(name() ? "passed" : "caught") < 0;
    OFFENCE(nothing)
    OFFENCE(never_signalling)
    OFFENCE(never_polling)
    OFFENCE(asking_to_inline_much)
    OFFENCE(inlining_more_than_granted)
    OFFENCE(asking_to_gather_much)
    OFFENCE(gathering_more_than_granted)
    OFFENCE(deep_queue_pair)
    OFFENCE(deep_completion_queue)
    OFFENCE(overrunning)
    OFFENCE(polling_after_teardown)
    OFFENCE(large_message)
    OFFENCE(trusting_a_failed_opcode)
    OFFENCE(growing_the_completion_queue_much)
    OFFENCE(deep_shared_queue)
    OFFENCE(sharing_without_asking)
    OFFENCE(overfilling_the_shared_queue)
    OFFENCE(posting_a_shared_receive_twice)
    OFFENCE(overrunning_with_shared_receives)
    return 2;
}
