/* A shm peer whose cookie lies across two pages, the second of which cannot be read. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support/lanes.h"
#include "transport/shm/shm.h"

enum {
    PATIENCE = 30
};

typedef struct pair {
    rt_lane *ours;
    rt_lane *theirs;
} pair;

static rt_poller poller;
static const char *cookie_address;

/* The cookie's address follows the token in the message that passes a segment. */
ssize_t __real_sendmsg(int socket, const struct msghdr *message, int flags);
ssize_t __wrap_sendmsg(int socket, const struct msghdr *message, int flags)
{
    rt_store((char *)message->msg_iov->iov_base + RT_SHM_TOKEN, 8, (uintptr_t)cookie_address);
    return __real_sendmsg(socket, message, flags);
}

static pair connect_with_cookie_at(const char *cookie)
{
    const rt_transport *shm = rt_transport_find("shm");
    rt_lane *lanes[] = {open_lane(shm, &poller, (rt_lane_options){.socket = -1}),
                        open_lane(shm, &poller, (rt_lane_options){.socket = -1, .calling = true})};
    rt_error error;
    cookie_address = cookie;
    for (rt_address addresses[2] = {0}; !addresses[0].last;) {
        CHECK(step_lanes(lanes, addresses, &error) == RT_OK, "%s", error.text);
        /* With zeros, the readable half passes for the whole. */
        if (rt_shm_of(lanes[1])->out)
            rt_shm_of(lanes[1])->out->cookie = 0;
    }
    return (pair){lanes[0], lanes[1]};
}

static void close_both(pair lanes)
{
    close_lane(lanes.ours);
    close_lane(lanes.theirs);
}

static int read_greeting(rt_lane *lane)
{
    static const char greeting[] = "hello";
    char target[sizeof greeting] = "";
    rt_get get = {.rbuf = {.path = RT_PATH_READ, .address = (uintptr_t)greeting},
                  .target = rt_layout_flat(target, sizeof target),
                  .length = sizeof greeting};
    int code = lane->transport->get(lane, &get);
    EXPECT(strcmp(target, code ? "" : greeting) == 0);
    return code;
}

int main(void)
{
    alarm(PATIENCE);
    EXPECT(rt_poller_open(&poller));
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(pages != MAP_FAILED);
    const char *cookie = pages + page - 4;

    pair early = connect_with_cookie_at(cookie);
    int refusal = early.ours->get_refusal;
    /* A container may refuse every read. */
    EXPECT(refusal == 0 || refusal == EPERM || refusal == ENOSYS);
    EXPECT(read_greeting(early.ours) == refusal);

    EXPECT(mprotect(pages + page, page, PROT_NONE) == 0);
    EXPECT(read_greeting(early.ours) != 0);
    pair late = connect_with_cookie_at(cookie);
    EXPECT(late.ours->get_refusal != 0);

    close_both(early);
    close_both(late);
    rt_poller_close(&poller);
    return 0;
}
