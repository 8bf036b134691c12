/* A tcp link whose peer reads nothing, with every buffer on the way full. */
#include <sys/socket.h>
#include <unistd.h>

#include "support/check.h"
#include "support/loopback.h"
#include "transport/link.h"

enum {
    SMALL_BUFFER = 32 << 10,
    TURNS = 100,
};

static char zeros[1 << 20];

static rt_link *open_link(int *far_end)
{
    int ends[2];
    connect_on_loopback(ends);
    EXPECT(setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &(int){SMALL_BUFFER}, sizeof(int)) == 0);
    *far_end = ends[1];
    rt_error error;
    rt_link *link = rt_tcp_open(ends[0], &error);
    CHECK(link, "%s", error.text);
    return link;
}

static bool fill(rt_link *link, size_t length)
{
    int taken = 0;
    while (link->table->send(link, RT_FRAME_MESSAGE, &(rt_bytes){zeros, length}, 1, length))
        CHECK(++taken < 1000000, "the link never filled");
    return taken > 0;
}

int main(void)
{
    int far_end;
    rt_link *link = open_link(&far_end);
    fill(link, 4000);
    /* Late acknowledgements make more room. */
    for (int turn = 0; turn < TURNS && (usleep(100000), fill(link, 0)); turn++)
        ;

    rt_layout source = rt_layout_flat(zeros, sizeof zeros);
    rt_move move = {.source = &source};
    bool armed = false;
    for (int turn = 0; turn < TURNS && !armed; turn++) {
        EXPECT(!link->table->push(link, &move));
        armed = link->table->arm(link, true);
    }
    CHECK(armed, "its thread could never sleep");
    rt_link_close(link);
    close(far_end);
    return 0;
}
