/* A shm peer whose cookie lies across two pages, the second of which cannot be read. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support/check.h"
#include "transport/shm/shm.h"

enum {
    PATIENCE = 30
};

typedef struct pair {
    rt_link *ours;
    rt_link *theirs;
} pair;

static pair connect_with_cookie_at(const char *cookie)
{
    int ends[2];
    rt_error error;
    rt_shm_address mine;
    rt_shm_address theirs;
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    pair links = {rt_shm_open(ends[0], &mine, &error), rt_shm_open(ends[1], &theirs, &error)};
    CHECK(links.ours && links.theirs, "%s", error.text);
    /* With zeros, the readable half passes for the whole. */
    rt_shm_of(links.theirs)->out->cookie = 0;
    theirs.cookie_address = (uintptr_t)cookie;
    theirs.segment = dup(theirs.segment);
    theirs.heap = dup(theirs.heap);
    CHECK(rt_shm_connect(links.ours, &theirs, &error) == RT_OK, "%s", error.text);
    return links;
}

static void close_both(pair links)
{
    rt_link_close(links.ours);
    rt_link_close(links.theirs);
}

static int read_greeting(rt_link *link)
{
    static const char greeting[] = "hello";
    char target[sizeof greeting] = "";
    rt_read read = {.rbuf = {.path = RT_PATH_READ, .address = (uintptr_t)greeting},
                    .target = target,
                    .length = sizeof greeting};
    int code = link->table->pull->read(link, &read);
    EXPECT(strcmp(target, code ? "" : greeting) == 0);
    return code;
}

int main(void)
{
    alarm(PATIENCE);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(pages != MAP_FAILED);
    const char *cookie = pages + page - 4;

    pair early = connect_with_cookie_at(cookie);
    int refusal = rt_shm_read_refusal(early.ours);
    /* A container may refuse every read. */
    EXPECT(refusal == 0 || refusal == EPERM || refusal == ENOSYS);
    EXPECT(read_greeting(early.ours) == refusal);

    EXPECT(mprotect(pages + page, page, PROT_NONE) == 0);
    EXPECT(read_greeting(early.ours) != 0);
    pair late = connect_with_cookie_at(cookie);
    EXPECT(rt_shm_read_refusal(late.ours) != 0);

    close_both(early);
    close_both(late);
    return 0;
}
