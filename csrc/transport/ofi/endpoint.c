/* Makes and closes what a lane holds of libfabric: its endpoint, queue, addresses and buffers. */
#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "transport/ofi/callers.h"
#include "transport/ofi/ofi.h"

enum {
    /* One for each receive, each put that the peer has credit for, and each half of our own. */
    COMPLETIONS = 4 * RT_OFI_DEPTH,
    ADDRESS_ATTEMPTS = 16,
    QUIET_ROUNDS = 8,
    ROUND_MICROSECONDS = 500,
};

static const double longest_drain = 2;

/* ---- Addresses that must not come again ---- */

static uint64_t hash_of_name(const rt_ofi_lane *self)
{
    return rt_hash_bytes(0, self->mine.name, sizeof self->mine.name) | 1;
}

static bool is_retired(const rt_ofi_lane *self)
{
    uint64_t hash = hash_of_name(self);
    for (int index = 0; index < RT_OFI_RETIRED; index++) {
        if (self->domain->retired[index] == hash)
            return true;
    }
    return false;
}

/* ---- Opening ---- */

/* Most versions of the EFA provider have no descriptor to wait on. */
static int open_queue(rt_ofi_lane *self)
{
    struct fi_cq_attr attributes = {
        .size = COMPLETIONS, .format = FI_CQ_FORMAT_DATA, .wait_obj = FI_WAIT_FD};
    if (fi_cq_open(self->domain->handle, &attributes, &self->cq, NULL) == 0) {
        if (fi_control(&self->cq->fid, FI_GETWAIT, &self->wait_descriptor))
            self->wait_descriptor = -1;
        return 0;
    }
    self->cq = NULL;
    attributes.wait_obj = FI_WAIT_NONE;
    return fi_cq_open(self->domain->handle, &attributes, &self->cq, NULL);
}

static int enable_endpoint(rt_ofi_lane *self)
{
    struct fid_ep *endpoint;
    int code = fi_endpoint(self->domain->handle, self->domain->info, &endpoint, NULL);
    if (code)
        return code;
    self->endpoint = endpoint;
    /* A provider that lacks this option goes by the lack of FI_LOCAL_COMM. */
    fi_setopt(&endpoint->fid, FI_OPT_ENDPOINT, RT_FI_OPT_SHARED_MEMORY_PERMITTED, &(bool){false},
              sizeof(bool));
    size_t length = sizeof self->mine.name - 1;
    memset(self->mine.name, 0, sizeof self->mine.name);
    return fi_ep_bind(endpoint, &self->av->fid, 0)
               ?: fi_ep_bind(endpoint, &self->cq->fid, FI_TRANSMIT | FI_RECV)
               ?: fi_enable(endpoint) ?: fi_getname(&endpoint->fid, self->mine.name, &length);
}

/* Keys hold for a whole domain, so a frozen writer could reach a new lane at an old address. */
static rt_status open_at_new_address(rt_ofi_lane *self, int attempts, rt_error *error)
{
    struct fi_av_attr addresses = {.type = FI_AV_TABLE, .count = 1};
    int code = open_queue(self);
    if (code)
        return rt_ofi_refused(self->domain, code, "a completion queue", error);
    if ((code = fi_av_open(self->domain->handle, &addresses, &self->av, NULL)))
        return rt_ofi_refused(self->domain, code, "an address vector", error);
    if ((code = enable_endpoint(self)))
        return rt_ofi_refused(self->domain, code, "an endpoint", error);
    if (!is_retired(self))
        return RT_OK;
    if (attempts == 1)
        return rt_ofi_refused(self->domain, -FI_EADDRINUSE, "a new address", error);
    /* While it is open, the provider must choose another. In 1.17 its queue cannot be reused. */
    struct fid *unwanted[] = {&self->endpoint->fid, &self->av->fid, &self->cq->fid};
    self->endpoint = NULL;
    self->av = NULL;
    self->cq = NULL;
    rt_status status = open_at_new_address(self, attempts - 1, error);
    for (size_t index = 0; index < sizeof unwanted / sizeof *unwanted; index++)
        fi_close(unwanted[index]);
    return status;
}

/* The EFA provider offers writes on every instance, and copies them where the card has none. */
static bool can_write(const rt_ofi_lane *self)
{
    bool emulated = rt_ofi_provider_is(self->domain->device.provider, "efa");
    if (emulated)
        fi_getopt(&self->endpoint->fid, FI_OPT_ENDPOINT, RT_FI_OPT_EFA_EMULATED_WRITE, &emulated,
                  &(size_t){sizeof emulated});
    return self->domain->info->caps & FI_RMA && !emulated;
}

static size_t longest_send(const rt_ofi_lane *self)
{
    size_t longest;
    int code = fi_getopt(&self->endpoint->fid, FI_OPT_ENDPOINT, RT_FI_OPT_MAX_MSG_SIZE, &longest,
                         &(size_t){sizeof longest});
    return code ? self->domain->info->ep_attr->max_msg_size : longest;
}

static size_t size_of_slots(const rt_ofi_lane *self)
{
    return (size_t)2 * RT_OFI_DEPTH * self->mine.slot;
}

static int make_slots(rt_ofi_lane *self)
{
    size_t size = size_of_slots(self);
    char *slot = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slot == MAP_FAILED)
        return -FI_ENOMEM;
    madvise(slot, size, MADV_DONTFORK);
    self->slots = slot;
    uint64_t access = FI_SEND | FI_RECV | (self->mine.puts ? FI_WRITE : 0);
    struct fid_mr *mr;
    int code;
    do {
        code = rt_ofi_register(self->domain, (rt_buffer){slot, size}, access, &mr);
    } while (code == -FI_ENOMEM && rt_pool_deregister_one());
    if (code)
        return code;
    self->slots_mr = mr;
    for (int index = 0; index < RT_OFI_DEPTH; index++, slot += 2 * self->mine.slot) {
        self->sends[index].slot = slot;
        self->receives[index].slot = slot + self->mine.slot;
        rt_list_append(&self->idle, &self->sends[index].node);
        rt_list_append(&self->unposted, &self->receives[index].node);
    }
    self->idle_count = RT_OFI_DEPTH;
    return 0;
}

rt_status rt_ofi_endpoint_open(rt_ofi_lane *self, rt_error *error)
{
    const rt_ofi_domain *domain = self->domain;
    if (open_at_new_address(self, ADDRESS_ATTEMPTS, error))
        return RT_UNAVAILABLE;
    size_t longest = longest_send(self);
    if (longest < RT_OFI_SLOT)
        return rt_fail(error, RT_UNAVAILABLE, "%s sends at most %zu bytes, and %d are needed",
                       domain->device.name, longest, RT_OFI_SLOT);
    self->mine.protocol = domain->info->ep_attr->protocol;
    self->mine.format = domain->info->addr_format;
    self->mine.puts = can_write(self);
    self->mine.slot =
        self->mine.puts || longest < RT_OFI_STREAMING_SLOT ? RT_OFI_SLOT : RT_OFI_STREAMING_SLOT;
    int code = make_slots(self);
    return code ? rt_ofi_refused(domain, code, "to register message buffers", error) : RT_OK;
}

/* ---- Closing ---- */

static int close_endpoint(rt_lane *lane)
{
    return -fi_close(&rt_ofi_of(lane)->endpoint->fid);
}

/*
 * Closing an endpoint of verbs;ofi_rxm posts its unread receives to the freed queue pair, and
 * crashes, in 1.17 and 2.6 alike. The peer gets no more credit, so it soon falls quiet. Each
 * round sleeps, since a software card may need this CPU to deliver what is under way.
 */
static void read_until_quiet(rt_ofi_lane *self)
{
    struct fi_cq_data_entry ignored[RT_OFI_BATCH];
    double deadline = rt_now() + longest_drain;
    for (int quiet = 0; quiet < QUIET_ROUNDS && rt_now() < deadline; quiet++) {
        usleep(ROUND_MICROSECONDS);
        /* A read that gives nothing may still have taken one of the provider's own messages. */
        for (int read = 0; read < COMPLETIONS; read++) {
            if (fi_cq_read(self->cq, ignored, RT_OFI_BATCH) > 0)
                quiet = -1;
        }
    }
}

void rt_ofi_endpoint_stop(rt_ofi_lane *self)
{
    if (!self->endpoint)
        return;
    /* Only the peer of a lane that was started can have been given a key. */
    if (self->state >= RT_OFI_STARTED && self->lane.can.puts)
        self->domain->retired[self->domain->retired_count++ % RT_OFI_RETIRED] = hash_of_name(self);
    if (self->state >= RT_OFI_PROBING && rt_ofi_provider_is(self->domain->device.provider, "verbs"))
        read_until_quiet(self);
    /* The peer has its address, and may be connecting. */
    if (self->state > RT_OFI_OPEN && self->state < RT_OFI_STARTED &&
        strcmp(self->domain->device.provider, "tcp") == 0)
        rt_ofi_drop_callers(self->endpoint, self->cq);
    rt_stop_or_abort(&self->lane, close_endpoint, self->lane.device, "cannot close an endpoint");
    self->endpoint = NULL;
}

void rt_ofi_endpoint_close(rt_ofi_lane *self)
{
    if (self->av)
        fi_close(&self->av->fid);
    if (self->cq)
        fi_close(&self->cq->fid);
    if (self->slots_mr)
        fi_close(&self->slots_mr->fid);
    if (self->slots)
        munmap(self->slots, size_of_slots(self));
}
