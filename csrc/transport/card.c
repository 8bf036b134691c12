/* Sizes a lane's window of puts, and makes sure that a card has stopped. */
#include "transport/card.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MIN_PUT_WINDOW = 4 << 20,
    MAX_PUT_WINDOW = 64 << 20,
    FENCE_ATTEMPTS = 100,
    FENCE_PAUSE_US = 50000,
};

uint64_t rt_put_window(uint64_t gigabits)
{
    return rt_min(rt_max(gigabits * (160 << 10), MIN_PUT_WINDOW), MAX_PUT_WINDOW);
}

void rt_stop_or_abort(rt_lane *lane, int (*stop)(rt_lane *), const char *device, const char *what)
{
    int code;
    for (int attempt = 1; (code = stop(lane)); attempt++) {
        if (attempt == FENCE_ATTEMPTS) {
            fprintf(stderr,
                    "rdma_transport: %s %s (%s), and may still write to this process's memory; "
                    "aborting\n",
                    device, what, strerror(code));
            abort();
        }
        usleep(FENCE_PAUSE_US);
    }
}
