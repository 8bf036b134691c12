/*
 * What the lanes of one verbs interface share, and what one of them cannot do to the others.
 * Usage: shared_queues DEVICE GID_INDEX CASE. Both ends are in this process, on two pollers.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "transport/verbs/verbs.h"

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))
/* The limit only ends a run that would hang. */
#define UNTIL(condition, work)                                                                     \
    for (double deadline = rt_now() + 120; !(condition); work)                                     \
    REQUIRE(rt_now() < deadline)

enum {
    PEERS = 1000,
    LONG = 8000,
};

typedef struct end {
    rt_lane *lane;
    int far_socket; /* kept here, so that the two ends do not see each other hang up */
    uint32_t sent;
    uint32_t received;
    uint32_t rooms;
    bool failed;
} end;

typedef struct link_ends {
    end server;
    end client;
} link_ends;

static const rt_transport *const verbs = &rt_verbs_transport;
static rt_verbs_options route = {.port = 1, .queue_depth = 64, .timeout = 18, .retry_count = 7};
static rt_poller server, clients;
static link_ends links[PEERS];

static void progress(rt_poller *poller)
{
    rt_poller_look(poller, rt_now());
    RT_EACH (node, &poller->active) {
        rt_source *source = RT_OWNER(node, rt_source, active);
        rt_event event;
        for (rt_event_kind kind; (kind = source->ops->poll(source, &event));) {
            end *end = event.lane->owner;
            end->failed |= kind == RT_EVENT_FAILED;
            end->rooms += kind == RT_EVENT_ROOM;
            if (kind != RT_EVENT_FRAME)
                continue;
            REQUIRE(event.frame.length == LONG && rt_load(event.data, 4) == end->received);
            REQUIRE(rt_load(event.data + LONG - 4, 4) == end->received++);
        }
    }
}

static void progress_both(void)
{
    progress(&server);
    progress(&clients);
    usleep(100);
}

static void open_end(end *end, rt_poller *poller)
{
    int sockets[2];
    rt_error error;
    REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    rt_lane *lane = verbs->open(poller, &(rt_lane_options){sockets[0], false, &route}, &error);
    REQUIRE(lane || !puts(error.text));
    *end = (struct end){.lane = lane, .far_socket = sockets[1]};
    lane->owner = end;
}

static void close_end(end *end)
{
    verbs->fence(end->lane);
    verbs->free(end->lane);
    close(end->far_socket);
    end->lane = NULL;
}

static rt_address step(end *end, const rt_address *theirs)
{
    rt_address mine;
    rt_error error;
    rt_status status;
    rt_bytes bytes = {theirs->bytes, theirs->length};
    UNTIL((status = verbs->connect(end->lane, bytes, &mine, &error)) != RT_PENDING, usleep(100));
    REQUIRE(status == RT_OK || !puts(error.text));
    return mine;
}

static link_ends *connect_link(int index)
{
    link_ends *link = &links[index];
    open_end(&link->server, &server);
    open_end(&link->client, &clients);
    for (rt_address servers = {0}, theirs = {0}; !servers.last;) {
        rt_address next = step(&link->server, &theirs);
        theirs = step(&link->client, &servers);
        servers = next;
    }
    return link;
}

static link_ends *start_link(int index)
{
    link_ends *link = connect_link(index);
    REQUIRE(verbs->start(link->server.lane) && verbs->start(link->client.lane));
    return link;
}

static bool send_one(end *end)
{
    static char body[LONG];
    rt_store(body, 4, end->sent);
    rt_store(body + LONG - 4, 4, end->sent);
    bool taken = verbs->send(end->lane, RT_FRAME_MESSAGE, &(rt_bytes){body, LONG}, 1, LONG);
    verbs->flush(end->lane);
    end->sent += taken;
    return taken;
}

/* That many frames each way. A refused one is tried again only after RT_EVENT_ROOM. */
static void exchange(link_ends *link, int count)
{
    for (int index = 0; index < 2 * count; index++) {
        end *end = index % 2 ? &link->server : &link->client;
        for (uint32_t rooms = end->rooms; !send_one(end); rooms = end->rooms)
            UNTIL(end->rooms > rooms, progress_both());
    }
    UNTIL(link->server.received == link->client.sent && link->client.received == link->server.sent,
          progress_both());
    REQUIRE(!link->server.failed && !link->client.failed);
}

static rt_verbs_interface *interface_of(const end *end)
{
    return rt_qp_of(end->lane)->interface;
}

static uint32_t length_of(rt_list *list)
{
    uint32_t length = 0;
    RT_EACH (node, list)
        length++;
    return length;
}

static unsigned long pinned_bytes(void)
{
    char line[256];
    unsigned long kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status) && sscanf(line, "VmPin: %lu", &kibibytes) != 1) {
    }
    fclose(status);
    return kibibytes << 10;
}

/* ---- The cases ---- */

static void a_thousand_peers(void)
{
    for (int index = 0; index < PEERS; index++)
        start_link(index);
    for (int index = 0; index < PEERS; index++)
        UNTIL(send_one(&links[index].client), progress_both());
    for (int index = 0; index < PEERS; index++)
        UNTIL(links[index].server.received == 1, progress_both());
    exchange(&links[PEERS - 1], 100);
    for (int index = 0; index < PEERS; index++)
        close_end(&links[index].client);
    printf("%lu bytes locked, %u completion queues\n", pinned_bytes(),
           length_of(&server.interfaces));
    REQUIRE(pinned_bytes() > 0 && pinned_bytes() < 256 << 20);
}

static void the_completion_queue_grows(void)
{
    route.queue_depth = RT_VERBS_MIN_DEPTH;
    rt_verbs_interface *first = interface_of(&start_link(0)->server);
    int size = first->cq->cqe, count = 1;
    /* With completions in it, which must survive. */
    UNTIL(send_one(&links[0].client), progress_both());
    while (first->cq->cqe == size && length_of(&server.interfaces) == 1)
        start_link(count++);
    const char *faults = getenv("STRICT_CARD_FAULTS");
    REQUIRE(length_of(&server.interfaces) == (faults && strstr(faults, "no_resize") ? 2 : 1));
    exchange(&links[0], 20);
    exchange(&links[count - 1], 20);
}

static void nothing_comes_before_the_start(void)
{
    link_ends *link = connect_link(0);
    REQUIRE(verbs->start(link->client.lane));
    for (int round = 0; round < 100; round++, progress_both())
        REQUIRE(!send_one(&link->client));
    REQUIRE(verbs->start(link->server.lane));
    UNTIL(link->client.rooms, progress_both());
    exchange(link, 1);
}

static void silent_peers_leave_send_buffers(void)
{
    route.queue_depth = 32;
    /* Nothing is ever sent again, or given up. */
    route.timeout = 0;
    for (int index = 0; index < 5; index++)
        exchange(start_link(index), 1);
    for (int index = 1; index < 5; index++) {
        REQUIRE(interface_of(&links[index].server) == interface_of(&links[0].server));
        close_end(&links[index].client);
        while (send_one(&links[index].server)) {
        }
    }
    exchange(&links[0], 100);
}

static void more_credit_than_receives_loses_nothing(void)
{
    route.queue_depth = 16;
    /* As with a thousand peers: the queue has stopped growing, and each lane still has credit. */
    interface_of(&start_link(0)->server)->srq_capacity = 16;
    for (int index = 1; index < 6; index++)
        exchange(start_link(index), 1);
    for (int round = 0; round < 50; round++, progress(&clients), usleep(1000)) {
        for (int index = 0; index < 6; index++)
            send_one(&links[index].client);
    }
    for (int index = 0; index < 6; index++)
        exchange(&links[index], 10);
}

static void a_peer_that_ignores_credit_fails_alone(void)
{
    link_ends *good = start_link(0), *greedy = start_link(1);
    exchange(greedy, 1);
    /* The server takes back the credit that it gave, and the client does not hear of it. */
    rt_qp *judge = rt_qp_of(greedy->server.lane);
    judge->granted = judge->consumed;
    judge->released = judge->granted - judge->window;
    while (send_one(&greedy->client)) {
    }
    UNTIL(greedy->server.failed, progress_both());
    REQUIRE(strstr(greedy->server.lane->failure.text, "a send without credit"));
    exchange(good, 100);
    close_end(&greedy->server);
    exchange(good, 100);
}

static void a_write_to_no_key_fails_one_lane(void)
{
    link_ends *good = start_link(0), *bad = start_link(1);
    exchange(bad, 1);
    rt_put put = {.data = "x", .length = 1, .address = 4096, .rkey = 0x7fffff00};
    REQUIRE(verbs->put(bad->client.lane, &put));
    /* Flushed behind it. */
    while (send_one(&bad->client)) {
    }
    UNTIL(bad->client.failed, progress_both());
    exchange(good, 100);
}

static void lanes_that_go_leak_no_slot(void)
{
    route.queue_depth = 16;
    link_ends *lasting = start_link(0);
    rt_verbs_interface *interface = interface_of(&lasting->server);
    uint32_t slots = 0;
    for (int round = 0; round < 10; round++) {
        link_ends *link = start_link(1);
        exchange(link, 1);
        /* Completions that nobody has polled, of both kinds. */
        while (send_one(&link->client) | send_one(&link->server)) {
        }
        rt_qp *sender = rt_qp_of(link->client.lane);
        UNTIL(sender->acknowledged >= sender->last_with_slot, progress(&clients));
        close_end(&link->server);
        close_end(&link->client);
        exchange(lasting, 40);
        slots = slots ? slots : interface->slot_count;
    }
    UNTIL(interface->sending_count == 0, progress_both());
    rt_list *posted =
        interface->srq ? &interface->posted : &rt_qp_of(lasting->server.lane)->receives;
    REQUIRE(interface->slot_count == slots);
    REQUIRE(length_of(posted) + length_of(&interface->spare) == slots);
    /* Each has been used since, so the card does have it. */
    REQUIRE(RT_FIRST(posted, rt_slot, node)->number > interface->posts_at_fence);
}

static void receives_that_the_driver_loses_refuse_no_lane(void)
{
    route.queue_depth = 12;
    rt_verbs_interface *interface = interface_of(&start_link(0)->server);
    uint32_t capacity = interface->srq_capacity;
    /* As with many peers, the queue is full. */
    start_link(2);
    interface->shares += capacity;
    REQUIRE(rt_slots_provide(rt_qp_of(links[2].server.lane), &(rt_error){0}) == RT_OK &&
            interface->srq_count == capacity);
    for (int round = 0; round < 2; round++) {
        link_ends *link = start_link(1);
        exchange(link, 1);
        while (send_one(&link->client)) {
        }
        rt_qp *sender = rt_qp_of(link->client.lane);
        UNTIL(sender->acknowledged >= sender->last_with_slot, progress(&clients));
        close_end(&link->server);
        close_end(&link->client);
        /* The sweep waits until every lane has passed the lost receive. */
        for (link_ends *each = links; each < links + PEERS; each++) {
            if (each->server.lane)
                exchange(each, (int)capacity);
        }
    }
    REQUIRE(interface->srq_capacity < capacity);
    exchange(start_link(1), 10);
}

static void a_broken_completion_queue_is_left(void)
{
    link_ends *link = start_link(0), *other = start_link(1);
    exchange(link, 1);
    /* The other worker reads the event. */
    progress(&server);
    setenv("STRICT_CARD_FAULTS", "cq_error", 1);
    rt_alarms_read(interface_of(&link->client));
    UNTIL(link->server.failed && other->server.failed, progress(&server));
    REQUIRE(strstr(link->server.lane->failure.text, "CQ error"));
    REQUIRE(interface_of(&start_link(2)->server) != interface_of(&link->server));
    exchange(&links[2], 10);
}

static void malformed_addresses_are_refused(void)
{
    rt_error error;
    end *end = &links[0].server;
    open_end(end, &server);
    rt_address mine = step(end, &(rt_address){0}), ignored;
    rt_verbs_address good, bad[7];
    memcpy(&good, mine.bytes, sizeof good);
    for (int index = 0; index < 7; index++)
        bad[index] = good;
    bad[0].mtu = 0, bad[1].mtu = 1000, bad[2].mtu = 8192;
    bad[3].queue_pair = bad[4].psn = 1 << 24;
    bad[5].ethernet = bad[6].global = 2;
    for (int index = 0; index < 7; index++) {
        rt_bytes bytes = {(char *)&bad[index], sizeof good};
        REQUIRE(verbs->connect(end->lane, bytes, &ignored, &error) == RT_INVALID);
    }
    for (size_t length = 0; length <= sizeof mine.bytes; length++) {
        rt_bytes bytes = {mine.bytes, length};
        REQUIRE(length == sizeof good ||
                verbs->connect(end->lane, bytes, &ignored, &error) == RT_INVALID);
    }
}

static useconds_t registration_time;

static int register_slowly(rt_domain *domain, const rt_region *region, rt_mr *mr)
{
    (void)domain, (void)region, (void)mr;
    return registration_time ? usleep(registration_time) : 0;
}

static void deregister_at_once(rt_mr *mr)
{
    (void)mr;
}

static void dear_registration_raises_the_threshold(void)
{
    rt_domain domain = {.register_mr = register_slowly, .deregister_mr = deregister_at_once};
    REQUIRE(rt_measure_worth_registering(&domain) == 128 << 10);
    registration_time = 100000;
    REQUIRE(rt_measure_worth_registering(&domain) == 1 << 20);
}

static void *open_device(void *name)
{
    rt_error error;
    return rt_device_open(name, &error);
}

static void threads_that_race_get_one_device(void)
{
    pthread_t threads[8];
    void *devices[8];
    for (int index = 0; index < 8; index++)
        REQUIRE(!pthread_create(&threads[index], NULL, open_device, (void *)route.device));
    for (int index = 0; index < 8; index++)
        REQUIRE(!pthread_join(threads[index], &devices[index]) && devices[index] == devices[0]);
    REQUIRE(devices[0]);
}

int main(int count, char **arguments)
{
    REQUIRE(count == 4 && rt_poller_open(&server) && rt_poller_open(&clients));
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){8 * PEERS, 8 * PEERS});
    route.device = arguments[1];
    route.gid_index = atoi(arguments[2]);
#define CASE(name)                                                                                 \
    if (strcmp(arguments[3], #name) == 0)                                                          \
        name(), count = 0;
    CASE(a_thousand_peers)
    CASE(the_completion_queue_grows)
    CASE(nothing_comes_before_the_start)
    CASE(silent_peers_leave_send_buffers)
    CASE(more_credit_than_receives_loses_nothing)
    CASE(a_peer_that_ignores_credit_fails_alone)
    CASE(a_write_to_no_key_fails_one_lane)
    CASE(lanes_that_go_leak_no_slot)
    CASE(malformed_addresses_are_refused)
    CASE(dear_registration_raises_the_threshold)
    CASE(threads_that_race_get_one_device)
    /* These need the wrapper. */
#define WRAPPED_CASE CASE
    WRAPPED_CASE(receives_that_the_driver_loses_refuse_no_lane)
    WRAPPED_CASE(a_broken_completion_queue_is_left)
    for (link_ends *link = links; link < links + PEERS; link++) {
        if (link->server.lane)
            close_end(&link->server);
        if (link->client.lane)
            close_end(&link->client);
    }
    REQUIRE(count == 0 && pinned_bytes() == 0 && server.source_count + clients.source_count == 0);
    rt_poller_close(&server);
    rt_poller_close(&clients);
    return puts("passed") < 0;
}
