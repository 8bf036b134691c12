/*
 * Stands in for libFuzzer, where there is only GCC: runs the files, and then seeded mutations.
 *
 *     TARGET RUNS SEED FILE...
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "input.h"

enum {
    LONGEST = 8192,
    MOST_FILES = 256,
};

typedef struct sample {
    size_t size;
    uint8_t bytes[LONGEST];
} sample;

static sample corpus[MOST_FILES];
static size_t corpus_size;
static sample current;
static uint64_t state;

static size_t below(size_t bound)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 32) * bound >> 32;
}

static void insert(size_t at, const uint8_t *bytes, size_t length)
{
    if (current.size + length > LONGEST)
        return;
    memmove(current.bytes + at + length, current.bytes + at, current.size - at);
    memcpy(current.bytes + at, bytes, length);
    current.size += length;
}

/* Any frame of the sample, or none at its end. */
static size_t pick_frame(const sample *from, size_t *length)
{
    input in = {.cursor = from->bytes, .end = from->bytes + from->size};
    size_t start = from->size;
    *length = 0;
    for (size_t seen = 1; input_next(&in); seen++) {
        if (below(seen) == 0) {
            start = (size_t)((const uint8_t *)in.body - from->bytes) - sizeof in.head;
            *length = sizeof in.head + in.present;
        }
    }
    return start;
}

static void alter_field(uint8_t *frame, size_t length)
{
    size_t width = (size_t)1 << below(4);
    /* The fields of the two heads are aligned. What follows a key is not. */
    size_t at = below(2) ? below(length / width) * width : below(length - width + 1);
    uint64_t value = 0;
    memcpy(&value, frame + at, width);
    uint64_t bit = (uint64_t)1 << below(8 * width);
    uint64_t choices[] = {below(16), value + 1, value - 1, value ^ bit, bit, bit - 1, UINT64_MAX};
    memcpy(frame + at, &choices[below(sizeof choices / sizeof *choices)], width);
}

static void mutate(void)
{
    size_t length;
    size_t start = pick_frame(&current, &length);
    size_t choice = below(20);
    if (choice < 5 || length == 0) {
        const sample *other = &corpus[below(corpus_size)];
        size_t from = pick_frame(other, &length);
        insert(start, other->bytes + from, length);
    } else if (choice < 7) {
        current.size -= length;
        memmove(current.bytes + start, current.bytes + start + length, current.size - start);
    } else if (choice < 8) {
        current.size = start + below(length);
    } else {
        alter_field(current.bytes + start, length);
    }
}

static void show_input(int signal_number)
{
    (void)signal_number;
    fputs("The input, for `xxd -r -p`:\n", stderr);
    for (size_t index = 0; index < current.size; index++)
        fprintf(stderr, "%02x", current.bytes[index]);
    fputc('\n', stderr);
    _exit(1);
}

/* From a copy of exactly that size, so that reading beyond it is caught. */
static void run_current(void)
{
    uint8_t *copy = memcpy(malloc(current.size), current.bytes, current.size);
    LLVMFuzzerTestOneInput(copy, current.size);
    free(copy);
}

int main(int argc, char **argv)
{
    if (argc < 4 || argc > 3 + MOST_FILES) {
        fprintf(stderr, "usage: %s RUNS SEED FILE...\n", argv[0]);
        return 2;
    }
    signal(SIGABRT, show_input);
    for (int index = 3; index < argc; index++) {
        FILE *file = fopen(argv[index], "rb");
        if (!file) {
            perror(argv[index]);
            return 2;
        }
        current.size = fread(current.bytes, 1, LONGEST, file);
        fclose(file);
        corpus[corpus_size++] = current;
        run_current();
    }
    state = strtoull(argv[2], NULL, 10);
    for (long runs = atol(argv[1]); runs > 0; runs--) {
        current = corpus[below(corpus_size)];
        for (size_t changes = 1 + below(3); changes > 0; changes--)
            mutate();
        run_current();
    }
    return 0;
}
