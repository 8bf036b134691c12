/*
 * Counts what a process asks of the RDMA driver, from outside the library. Preloaded, it sees the
 * look-up of ibv_open_device, and wraps the driver's entry points in the context that comes back.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <string.h>

/* Read through ctypes. A doorbell is one call that posts a chain of send requests. */
atomic_ulong count_posts, count_doorbells, count_receives, count_completions, count_registrations;
/* The posts that were RDMA writes, and how many there had been when the last registration ended. */
atomic_ulong count_writes, count_writes_at_registration;

static struct ibv_context *(*real_open)(struct ibv_device *);
static struct ibv_mr *(*real_register)(struct ibv_pd *, void *, size_t, uint64_t, unsigned);
static struct ibv_context_ops driver;

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *chain, struct ibv_send_wr **refused)
{
    count_doorbells++;
    for (const struct ibv_send_wr *request = chain; request; request = request->next) {
        count_posts++;
        count_writes += request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    }
    return driver.post_send(pair, chain, refused);
}

static int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *chain, struct ibv_recv_wr **refused)
{
    for (const struct ibv_recv_wr *request = chain; request; request = request->next)
        count_receives++;
    return driver.post_recv(pair, chain, refused);
}

static int post_srq_recv(struct ibv_srq *queue, struct ibv_recv_wr *chain,
                         struct ibv_recv_wr **refused)
{
    for (const struct ibv_recv_wr *request = chain; request; request = request->next)
        count_receives++;
    return driver.post_srq_recv(queue, chain, refused);
}

static int poll_cq(struct ibv_cq *queue, int room, struct ibv_wc *completions)
{
    int count = driver.poll_cq(queue, room, completions);
    if (count > 0)
        count_completions += count;
    return count;
}

static struct ibv_context *open_device(struct ibv_device *device)
{
    struct ibv_context *context = real_open(device);
    if (context) {
        driver = context->ops;
        context->ops.post_send = post_send;
        context->ops.post_recv = post_recv;
        context->ops.post_srq_recv = post_srq_recv;
        context->ops.poll_cq = poll_cq;
    }
    return context;
}

static struct ibv_mr *register_memory(struct ibv_pd *domain, void *start, size_t length,
                                      uint64_t address, unsigned access)
{
    struct ibv_mr *region = real_register(domain, start, length, address, access);
    count_registrations++;
    count_writes_at_registration = count_writes;
    return region;
}

void *dlvsym(void *library, const char *symbol, const char *version)
{
    void *(*look_up)(void *, const char *, const char *) = dlsym(RTLD_NEXT, "dlvsym");
    void *function = look_up(library, symbol, version);
    if (function && strcmp(symbol, "ibv_open_device") == 0) {
        real_open = function;
        return open_device;
    }
    if (function && strcmp(symbol, "ibv_reg_mr_iova2") == 0) {
        real_register = function;
        return register_memory;
    }
    return function;
}
