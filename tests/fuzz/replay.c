/*
 * Has the fake peer say one input, and reports what became of it. Without --hang-up, only a
 * protocol error can end the link.
 *
 *     replay shm|tcp FILE [--hang-up]
 */
#include <sys/mman.h>

#include "fake_peer.h"

static _Atomic size_t largest;

static size_t noted(size_t size)
{
    for (size_t known = largest;
         size > known && !atomic_compare_exchange_weak(&largest, &known, size);)
        continue;
    return size;
}

void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *data, size_t size);
void *__real_mmap(void *address, size_t size, int access, int flags, int file, off_t offset);

void *__wrap_malloc(size_t size)
{
    return __real_malloc(noted(size));
}

void *__wrap_calloc(size_t count, size_t size)
{
    noted(count * size);
    return __real_calloc(count, size);
}

void *__wrap_realloc(void *data, size_t size)
{
    return __real_realloc(data, noted(size));
}

/* A read-only window on a peer's heap takes no memory. */
void *__wrap_mmap(void *address, size_t size, int access, int flags, int file, off_t offset)
{
    noted(access & PROT_WRITE ? size : 0);
    return __real_mmap(address, size, access, flags, file, offset);
}

int main(int argc, char **argv)
{
    static uint8_t bytes[16 << 20];
    FILE *file = argc >= 3 ? fopen(argv[2], "rb") : NULL;
    if (!file) {
        fprintf(stderr, "usage: %s shm|tcp FILE [--hang-up]\n", argv[0]);
        return 2;
    }
    size_t size = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    meet_fake_peer(strcmp(argv[1], "shm") == 0);
    largest = 0;
    reply_time = PATIENCE;
    lie(bytes, size);
    if (argc > 3)
        transport_hang_up();
    part_from_fake_peer(stdout);
    printf("largest allocation: %zu\n", largest);
    return 0;
}
