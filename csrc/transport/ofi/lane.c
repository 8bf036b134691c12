/* Opens, connects, starts and fences an ofi lane. */
#include <errno.h>
#include <signal.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "transport/ofi/ofi.h"

enum {
    MAX_PUT = 1 << 20
};

/* ---- Ending ---- */

static void ofi_fence(rt_lane *lane)
{
    rt_ofi_lane *self = rt_ofi_of(lane);
    /* Until the start, the socket also serves the handshake, which may try another route. */
    if (self->source.added) {
        rt_source_unwatch(&self->source, self->wait_descriptor);
        rt_source_unwatch(&self->source, self->timer);
        rt_lane_fence_source(lane);
    }
    rt_ofi_endpoint_stop(self);
    rt_close(&self->timer);
    self->state = RT_OFI_FENCED;
    self->failed = true;
}

static void ofi_free(rt_lane *lane)
{
    rt_ofi_endpoint_close(rt_ofi_of(lane));
    rt_lane_delete(lane);
}

/* ---- Opening ---- */

static rt_status build(rt_ofi_lane *self, const rt_ofi_device *route, rt_error *error)
{
    if (!route)
        return rt_fail(error, RT_INVALID, "an ofi lane needs a route");
    if (!(self->domain = rt_ofi_domain_open(route, error)))
        return RT_UNAVAILABLE;
    self->lane.device = self->domain->device.name;
    self->lane.route = &self->domain->device;
    self->put_window = rt_put_window(self->domain->device.rate / 1000000000);
    if (getrandom(&self->mine.token, sizeof self->mine.token, 0) < 0)
        return rt_fail_errno(error, RT_UNAVAILABLE, errno, "no token for a link");
    return rt_ofi_endpoint_open(self, error);
}

static rt_lane *ofi_open(rt_poller *poller, const rt_lane_options *options, rt_error *error)
{
    rt_ofi_lane *self =
        rt_lane_new(sizeof *self, &rt_ofi_transport, poller, options->socket, error);
    if (!self)
        return NULL;
    self->lane.source = &self->source;
    self->source.poller = poller;
    self->calling = options->calling;
    self->timer = self->wait_descriptor = -1;
    self->credit = self->granted = RT_OFI_FIRST_CREDIT;
    rt_list_init(&self->source.active);
    rt_list_init(&self->idle);
    rt_list_init(&self->queued);
    rt_list_init(&self->unposted);
    /* A provider may start threads here, which inherit this mask. Signals are the application's. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    rt_status status = build(self, options->route, error);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (status == RT_OK)
        return &self->lane;
    rt_lane_destroy(&self->lane);
    return NULL;
}

/* ---- Connecting ---- */

static void set_capabilities(rt_ofi_lane *self)
{
    uint32_t slot = (uint32_t)rt_min(self->mine.slot, self->theirs.slot);
    rt_capabilities *can = &self->lane.can;
    *can = (rt_capabilities){
        .max_frame = slot - sizeof(rt_ofi_header) - RT_FRAME_HEAD,
        .eager_limit = RT_SMALL_SIZE,
        .batches = true,
        .host_only = "ofi carries only host memory",
    };
    if (!self->mine.puts || !self->theirs.puts)
        return;
    can->puts = true;
    can->max_put = (uint32_t)rt_min(rt_max(self->put_window / (RT_OFI_DEPTH / 2), MAX_PUT),
                                    self->domain->info->ep_attr->max_msg_size);
    can->max_copied_put = RT_SMALL_SIZE;
    can->domain = &self->domain->base;
    can->worth_registering = self->domain->worth_registering;
}

static rt_status take_address(rt_ofi_lane *self, rt_bytes bytes, rt_error *error)
{
    rt_ofi_address *theirs = &self->theirs;
    memcpy(theirs, bytes.data, sizeof *theirs);
    /* The provider reads the name by its own rules, which for a text end at a zero. */
    if (theirs->slot < RT_OFI_SLOT || theirs->puts > 1 || theirs->name[RT_OFI_NAME - 1])
        return rt_malformed_address(error);
    if (theirs->protocol != self->mine.protocol || theirs->format != self->mine.format)
        return rt_fail(error, RT_UNAVAILABLE,
                       "the peer's libfabric speaks protocol %u with address format %u, and our "
                       "'%s' speaks %u with %u; give both the same provider and version",
                       theirs->protocol, theirs->format, self->domain->device.provider,
                       self->mine.protocol, self->mine.format);
    int count = fi_av_insert(self->av, theirs->name, 1, &self->peer, 0, NULL);
    if (count != 1)
        return rt_ofi_refused(self->domain, count < 0 ? count : -FI_EINVAL, "the peer's address",
                              error);
    set_capabilities(self);
    rt_ofi_post(self);
    return RT_OK;
}

/* The caller's probe goes first, so that a provider with connections makes only one. */
static rt_status swap_probes(rt_ofi_lane *self, rt_error *error)
{
    rt_event_kind kind = rt_ofi_next_event(self, &(rt_event){0});
    if (kind == RT_EVENT_FRAME || kind == RT_EVENT_LANDED)
        rt_ofi_fail(self, "it broke the protocol", "it sent before the link was made");
    if (!self->sequence && (self->calling || self->expected))
        rt_ofi_probe(self);
    if (self->failed)
        return rt_fail(error, RT_UNAVAILABLE, "%s", self->lane.failure.text);
    return self->expected && !self->datagrams_under_way ? RT_OK : RT_PENDING;
}

/* Three steps: the addresses, inserting them, and the probes. Only the first says anything. */
static rt_status ofi_connect(rt_lane *lane, rt_bytes theirs, rt_address *mine, rt_error *error)
{
    rt_ofi_lane *self = rt_ofi_of(lane);
    *mine = (rt_address){.last = self->state >= RT_OFI_PROBING};
    if (theirs.length != (self->state == RT_OFI_ADDRESS_GIVEN ? sizeof self->theirs : 0))
        return rt_malformed_address(error);
    if (mine->last)
        return swap_probes(self, error);
    rt_status status = RT_OK;
    if (self->state == RT_OFI_OPEN)
        memcpy(mine->bytes, &self->mine, mine->length = sizeof self->mine);
    else
        status = take_address(self, theirs, error);
    self->state += status == RT_OK;
    return status;
}

/* The peer gets its first credit for frames here, so none can come before. */
static bool ofi_start(rt_lane *lane)
{
    rt_ofi_lane *self = rt_ofi_of(lane);
    rt_source_add(self->source.poller, &self->source, &rt_ofi_source_ops);
    self->state = RT_OFI_STARTED;
    const int descriptors[] = {self->wait_descriptor, lane->socket};
    for (size_t index = 0; index < sizeof descriptors / sizeof *descriptors; index++) {
        if (descriptors[index] >= 0 && !rt_source_watch(&self->source, descriptors[index], EPOLLIN))
            return false;
    }
    rt_ofi_post(self);
    return true;
}

const rt_transport rt_ofi_transport = {
    .name = "ofi",
    .open = ofi_open,
    .connect = ofi_connect,
    .start = ofi_start,
    .send = rt_ofi_send,
    .stream = rt_ofi_stream,
    .flush = rt_ofi_flush,
    .fence = ofi_fence,
    .free = ofi_free,
    .put = rt_ofi_put,
};
