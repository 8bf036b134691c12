/* A shm peer that passes the wrong thing, or runs as another user, is refused and gets nothing. */
#include <sys/mman.h>
#include <sys/socket.h>

#include "support/lanes.h"
#include "transport/shm/shm.h"

static enum fault {
    WRONG_TOKEN,
    NO_DESCRIPTORS,
    UNSEALED,
    OTHER_USER,
    WRONG_NAME,
    FAULTS
} fault;

static const char *const refusals[FAULTS] = {
    "the peer did not pass its shared memory",
    "the peer did not pass its shared memory",
    "the peer's shared memory is unsealed or too small",
    "the peer runs as another user",
    "the peer is on another host, or in another network namespace",
};

ssize_t __real_sendmsg(int socket, const struct msghdr *message, int flags);
ssize_t __wrap_sendmsg(int socket, const struct msghdr *message, int flags)
{
    struct msghdr changed = *message;
    int unsealed = memfd_create("unsealed", MFD_CLOEXEC);
    EXPECT(ftruncate(unsealed, sizeof(rt_segment)) == 0);
    if (fault == UNSEALED)
        memcpy(CMSG_DATA(CMSG_FIRSTHDR(&changed)), &unsealed, sizeof unsealed);
    if (fault == NO_DESCRIPTORS)
        changed.msg_controllen = 0;
    ssize_t count = __real_sendmsg(socket, &changed, flags);
    close(unsealed);
    return count;
}

uid_t __real_geteuid(void);
uid_t __wrap_geteuid(void)
{
    return __real_geteuid() + (fault == OTHER_USER);
}

int main(void)
{
    const rt_transport *shm = rt_transport_find("shm");
    rt_poller poller;
    EXPECT(rt_poller_open(&poller));
    for (fault = 0; fault < FAULTS; fault++) {
        rt_lane *lanes[] = {
            open_lane(shm, &poller, (rt_lane_options){.socket = -1}),
            open_lane(shm, &poller, (rt_lane_options){.socket = -1, .calling = true})};
        rt_error error;
        rt_address addresses[2] = {0};
        EXPECT(step_lanes(lanes, addresses, &error) == RT_OK);
        addresses[0].bytes[0] ^= fault == WRONG_NAME;
        addresses[0].bytes[addresses[0].length - 1] ^= fault == WRONG_TOKEN;
        while (step_lanes(lanes, addresses, &error) == RT_OK)
            CHECK(!addresses[0].last, "fault %d went unnoticed", fault);
        CHECK(strstr(error.text, refusals[fault]), "fault %d: %s", fault, error.text);
        EXPECT(!rt_shm_of(lanes[0])->out);
        close_lane(lanes[0]);
        close_lane(lanes[1]);
    }
    rt_poller_close(&poller);
    return 0;
}
