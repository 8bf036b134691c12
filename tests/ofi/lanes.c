/*
 * What only an ofi lane must do. A peer that breaks the rules is a lane whose state is meddled
 * with.
 *
 *     lanes CASE PROVIDER DEVICE HOST
 */
#include <pthread.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "transport/cases.h"
#include "transport/ofi/ofi.h"

static rt_ofi_lane *inside(const end *self)
{
    return rt_ofi_of(self->lane);
}

/* Both ends have their credit, and nothing is under way. */
static bool settle(void)
{
    bool puts = start_putting();
    send_frames(&a, 1);
    send_frames(&b, 1);
    AWAIT(a.received == 1 && b.received == 1 && !a.holds_back && !b.holds_back);
    return puts;
}

/* ---- Peers that break the rules ---- */

static void expect_failure(const char *cause)
{
    flush(&a);
    AWAIT(b.failed);
    CHECK(strstr(b.lane->failure.text, cause), "%s", b.lane->failure.text);
    EXPECT(b.received == 1 && !b.landed[0]);
}

static void a_datagram_that_comes_twice_fails_the_lane(void)
{
    settle();
    inside(&a)->sequence--;
    EXPECT(try_frame(&a));
    expect_failure("comes twice");
}

static void a_datagram_beyond_the_window_fails_the_lane(void)
{
    settle();
    inside(&a)->sequence += RT_OFI_DEPTH;
    EXPECT(try_frame(&a));
    expect_failure("far too early");
}

static void a_frame_beyond_its_datagram_fails_the_lane(void)
{
    settle();
    EXPECT(try_frame(&a));
    inside(&a)->filling->length--;
    expect_failure("longer than its datagram");
}

static void half_a_frames_head_fails_the_lane(void)
{
    settle();
    EXPECT(try_frame(&a));
    inside(&a)->filling->length = sizeof(rt_ofi_header) + 1;
    expect_failure("longer than its datagram");
}

static void too_much_credit_fails_the_lane(void)
{
    settle();
    inside(&a)->released += 1 << 30;
    EXPECT(try_frame(&a));
    expect_failure("too large");
}

static void use_up_credit(void)
{
    inside(&b)->consumed = inside(&b)->granted;
}

static void a_send_without_credit_fails_the_lane(void)
{
    settle();
    use_up_credit();
    EXPECT(try_frame(&a));
    expect_failure("a send without credit");
}

static void a_put_without_credit_fails_the_lane(void)
{
    EXPECT(settle());
    use_up_credit();
    put(put_of(0, 0, 1));
    expect_failure("a write without credit");
}

/* Hands `b` the address of `a`, once `change` has been at it. */
static void expect_refusal(void (*change)(rt_ofi_address *), const char *cause)
{
    rt_address addresses[2] = {0};
    rt_ofi_address address;
    rt_error error;
    open_ends();
    EXPECT(step_lanes((rt_lane *[]){a.lane, b.lane}, addresses, &error) == RT_OK);
    memcpy(&address, addresses[0].bytes, sizeof address);
    change(&address);
    rt_bytes bytes = {(char *)&address, sizeof address};
    EXPECT(transport->connect(b.lane, bytes, addresses, &error) != RT_OK);
    CHECK(strstr(error.text, cause), "%s", error.text);
}

static void shrink_slot(rt_ofi_address *address)
{
    address->slot = sizeof(rt_ofi_header);
}

static void fill_name(rt_ofi_address *address)
{
    memset(address->name, 'x', sizeof address->name);
}

static void change_protocol(rt_ofi_address *address)
{
    address->protocol++;
}

static void a_wrong_address_is_refused(void)
{
    expect_refusal(shrink_slot, "malformed");
    close_ends();
    expect_refusal(fill_name, "malformed");
    close_ends();
    expect_refusal(change_protocol, "the same provider and version");
}

/* ---- Closing ---- */

/* Each poll of the caller's takes the provider's connection a little further. */
static void a_lane_can_be_closed_while_it_is_being_called(void)
{
    for (int polls = 1; polls <= 6; polls++) {
        rt_address addresses[2] = {0};
        rt_error error;
        open_ends();
        for (int step = 0; step < 2; step++)
            EXPECT(step_lanes((rt_lane *[]){a.lane, b.lane}, addresses, &error) == RT_OK);
        rt_lane *caller = inside(&a)->calling ? a.lane : b.lane;
        for (int poll = 0; poll < polls + 20; poll++) {
            if (poll == polls)
                drop_lane(caller == a.lane ? &b : &a);
            if (transport->connect(caller, (rt_bytes){0}, addresses, &error) != RT_PENDING)
                break;
            usleep(200);
        }
        close_ends();
    }
    settle();
}

/* ---- Addresses that come again ---- */

static void datagrams_for_an_earlier_lane_are_dropped(void)
{
    settle();
    rt_ofi_lane *sender = inside(&a);
    /* More than there are receives, which must all be posted again. */
    for (int count = 0; count < 3 * RT_OFI_DEPTH; count++) {
        uint32_t granted = sender->granted;
        sender->theirs.token++;
        EXPECT(try_frame(&a));
        flush(&a);
        sender->theirs.token--;
        a.sent--, sender->sequence--, sender->spent--, sender->granted = granted;
        AWAIT(!a.holds_back);
        progress(&b);
    }
    linger();
    EXPECT(b.received == 1 && inside(&b)->released - inside(&b)->consumed == RT_OFI_DEPTH);
    send_frames(&a, 1);
    AWAIT(b.received == 2);
}

/* Whether a lane that is opened after `b` has closed has its address. */
static bool address_comes_again(void)
{
    rt_ofi_address old = inside(&b)->mine;
    drop_lane(&b);
    b.lane = open_lane(transport, &b.poller, (rt_lane_options){-1, false, route});
    return memcmp(old.name, inside(&b)->mine.name, sizeof old.name) == 0;
}

static void efa_gives_no_lane_an_address_that_a_writer_knows(void)
{
    open_ends();
    EXPECT(address_comes_again());
    close_ends();
    EXPECT(settle() && !address_comes_again());
}

/* ---- Threads ---- */

static atomic_int registering;

static void *register_and_deregister(void *domain)
{
    char bytes[64];
    struct fid_mr *mrs[4];
    for (int round = 0; round < 20000; round++) {
        for (int index = 0; index < 4; index++)
            EXPECT(!rt_ofi_register(domain, (rt_buffer){bytes, sizeof bytes}, FI_REMOTE_WRITE,
                                    &mrs[index]));
        for (int index = 0; index < 4; index++)
            EXPECT(!fi_close(&mrs[index]->fid));
    }
    registering--;
    return NULL;
}

static void puts_land_while_other_threads_register(void)
{
    EXPECT(settle());
    pthread_t threads[2];
    registering = 2;
    for (int index = 0; index < 2; index++)
        EXPECT(!pthread_create(&threads[index], NULL, register_and_deregister, inside(&b)->domain));
    do {
        b.landed[0] = a.done[0] = 0;
        put(put_of(0, 0, 64));
        AWAIT(b.landed[0] && a.done[0]);
    } while (registering);
    for (int index = 0; index < 2; index++)
        pthread_join(threads[index], NULL);
    EXPECT(matches(target->buffer.data, 0, 0, 64));
}

/* ---- EFA's limits ---- */

static void efa_wakes_an_idle_lane_ever_more_seldom(void)
{
    settle();
    struct epoll_event ready[RT_EPOLL_BATCH];
    int wakes = 0;
    double start = rt_now();
    for (; rt_now() - start < 0.5; wakes++) {
        while (progress(&a), !rt_poller_arm(&a.poller)) {
        }
        int count = rt_poller_wait(&a.poller, ready, 60000);
        EXPECT(count == 1);
        rt_poller_dispatch(&a.poller, ready, count);
    }
    /* About 30 until the pause has reached 4 ms. */
    CHECK(wakes < 60 + (rt_now() - start) / 4e-3, "it woke %d times", wakes);
}

static void efa_streams_unless_both_ends_can_write(void)
{
    open_ends();
    drop_lane(&b);
    setenv("STRICT_EFA", "no-write", 1);
    b.lane = open_lane(transport, &b.poller, (rt_lane_options){-1, false, route});
    connect_lanes((rt_lane *[]){a.lane, b.lane});
    EXPECT(inside(&a)->mine.puts && !a.lane->can.puts && !b.lane->can.puts);
}

/* ---- The verbs provider's registration cache ---- */

static long pinned_kib(void)
{
    char line[256];
    long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status) && sscanf(line, "VmPin: %ld", &kib) != 1) {
    }
    fclose(status);
    return kib;
}

static rt_region *register_fresh_pages(void)
{
    char *data = mmap(NULL, REGISTERED, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    rt_region *region = rt_region_borrow(data, REGISTERED, true);
    EXPECT(region && rt_region_register(region, b.lane->can.domain) == 0);
    return region;
}

static void verbs_keeps_no_registration_in_its_cache(void)
{
    settle();
    long before = pinned_kib();
    rt_region_release(register_fresh_pages());
    EXPECT(pinned_kib() == before);
    /* The cache is on: without our flag, it keeps one. */
    inside(&b)->domain->mr_flags = 0;
    rt_region_release(register_fresh_pages());
    EXPECT(pinned_kib() > before);
}

/* Even through the cache, which leaves a closed registration's key valid. */
static void verbs_lets_no_late_put_land_after_the_fence(void)
{
    EXPECT(settle());
    inside(&b)->domain->mr_flags = 0;
    rt_region_release(target);
    target = register_fresh_pages();
    char *out = target->buffer.data;
    rt_put early = put_of(0, 0, 64), late = put_of(1, 0, 64);
    rt_region_release(target);
    target = NULL;
    put(early);
    AWAIT(b.landed[0] && a.done[0]);
    EXPECT(matches(out, 0, 0, 64));

    /* The writer is frozen meanwhile, and has not seen the hang-up when it writes. */
    transport->fence(b.lane);
    memset(out, 0, 64);
    put(late);
    AWAIT(a.failed);
    linger();
    EXPECT(!a.done[1] && !memcmp(out, (char[64]){0}, 64));
}

#define CASE(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(a_datagram_that_comes_twice_fails_the_lane),
    CASE(a_datagram_beyond_the_window_fails_the_lane),
    CASE(a_frame_beyond_its_datagram_fails_the_lane),
    CASE(half_a_frames_head_fails_the_lane),
    CASE(too_much_credit_fails_the_lane),
    CASE(a_send_without_credit_fails_the_lane),
    CASE(a_put_without_credit_fails_the_lane),
    CASE(a_wrong_address_is_refused),
    CASE(a_lane_can_be_closed_while_it_is_being_called),
    CASE(datagrams_for_an_earlier_lane_are_dropped),
    CASE(efa_gives_no_lane_an_address_that_a_writer_knows),
    CASE(puts_land_while_other_threads_register),
    CASE(efa_wakes_an_idle_lane_ever_more_seldom),
    CASE(efa_streams_unless_both_ends_can_write),
    CASE(verbs_keeps_no_registration_in_its_cache),
    CASE(verbs_lets_no_late_put_land_after_the_fence),
};

int main(int count, char **words)
{
    EXPECT(count == 5);
    size_t index = 0;
    while (strcmp(cases[index].name, words[1]) != 0)
        CHECK(++index < sizeof cases / sizeof *cases, "there is no case %s", words[1]);
    rt_ofi_device device = ofi_route(words + 2);
    route = &device;
    transport = rt_transport_find("ofi");
    cases[index].run();
    close_ends();
    rt_region_release(source);
    rt_region_release(target);
    return 0;
}
