/* A TCP connection on loopback, for the C test programs. */
#ifndef TESTS_LOOPBACK_H
#define TESTS_LOOPBACK_H

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support/check.h"

static inline void connect_on_loopback(int ends[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *name = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    EXPECT(bind(listener, name, length) == 0 && listen(listener, 1) == 0);
    EXPECT(getsockname(listener, name, &length) == 0 && connect(ends[0], name, length) == 0);
    ends[1] = accept(listener, NULL, NULL);
    close(listener);
}

#endif
