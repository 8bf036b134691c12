/* Cases of the suite: connecting a lane, and ending it. */
#include <errno.h>
#include <sys/wait.h>

#include "transport/cases.h"

/* ---- Connecting ---- */

/* False if that many would leave no step to take. */
static bool take_steps(int count, rt_address addresses[2])
{
    rt_error error;
    open_ends();
    addresses[0] = addresses[1] = (rt_address){0};
    for (int step = 0; step < count; step++)
        CHECK(step_lanes((rt_lane *[]){a.lane, b.lane}, addresses, &error) == RT_OK, "%s",
              error.text);
    return !addresses[0].last;
}

void a_lane_can_be_closed_at_any_step_and_after_its_poller(void)
{
    rt_address addresses[2];
    for (int steps = 0; take_steps(steps, addresses); steps++) {
        rt_poller_close(&a.poller);
        close_ends();
    }
}

void an_address_of_the_wrong_length_is_refused(void)
{
    rt_address addresses[2];
    for (int trial = 0; take_steps(trial / 6, addresses); trial++, close_ends()) {
        int side = trial % 2;
        const rt_address *right = &addresses[!side];
        size_t length = (size_t[]){right->length / 2, right->length + 1, 5000}[trial / 2 % 3];
        if (length == right->length)
            continue;
        char *wrong = calloc(1, length + !length);
        memcpy(wrong, right->bytes, rt_min(length, right->length));
        rt_error error = {""};
        rt_address mine;
        rt_status status =
            transport->connect(side ? b.lane : a.lane, (rt_bytes){wrong, length}, &mine, &error);
        CHECK(status == RT_INVALID && error.text[0], "step %d took %zu bytes", trial / 6, length);
        free(wrong);
    }
}

/* ---- Ending ---- */

void failure_comes_after_what_had_arrived(void)
{
    bool puts = start_putting();
    /* A provider in software takes a put only while its target is polled. */
    b.paused = strcmp(transport->name, "ofi") != 0;
    if (puts) {
        put(put_of(0, 0, 1));
        flush(&a);
        AWAIT(a.done[0]);
    }
    b.paused = true;
    send_frames(&a, 2);
    linger();
    drop_lane(&a);
    linger();
    b.paused = false;
    AWAIT(b.failed);
    EXPECT(b.received == 2 && !b.landed[0] == !puts);
    CHECK(strcmp(b.lane->failure.text, RT_HUNG_UP) == 0, "%s", b.lane->failure.text);
}

void a_fenced_lane_is_silent_and_its_peer_sees_it_end(void)
{
    start_ends();
    b.paused = true;
    send_frames(&a, 2);
    linger();
    /* As a forked child might have. */
    int copy = dup(b.lane->socket);
    transport->fence(b.lane);
    transport->fence(b.lane);
    b.paused = false;
    AWAIT(a.failed);
    linger();
    EXPECT(b.received == 0 && !b.failed);
    close(copy);
}

void a_forked_child_lets_go_without_harm(void)
{
    start_ends();
    int status, descriptors[] = {a.lane->socket, a.poller.epoll, a.poller.eventfd};
    pid_t child = fork();
    if (child == 0) {
        rt_poller_disown(&a.poller);
        for (int index = 0; index < 3; index++)
            EXPECT(close(descriptors[index]) != 0 && errno == EBADF);
        _exit(0);
    }
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    send_frames(&a, 2);
    send_frames(&b, 2);
    AWAIT(a.received == 2 && b.received == 2);
}
