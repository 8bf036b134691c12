/*
 * Every target's input is a run of frames as tcp carries them, but that a CHUNK's body is left
 * out, so that inputs stay short. Kinds from FIRST_TRICK on have no body and are not sent: they
 * ask the target for something else.
 */
#ifndef TESTS_INPUT_H
#define TESTS_INPUT_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum {
    INPUT_MESSAGE = 1,
    INPUT_CHUNK = 3,
    FIRST_TRICK = 0xf0,
};

typedef struct input {
    const uint8_t *cursor;
    const uint8_t *end;

    /* Of the frame last read. */
    uint64_t head;
    unsigned kind;
    uint32_t length; /* as the head claims */
    uint32_t tag;
    const char *body;
    size_t present; /* bytes of the body that the input has */
} input;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static inline bool input_next(input *in)
{
    if ((size_t)(in->end - in->cursor) < sizeof in->head)
        return false;
    memcpy(&in->head, in->cursor, sizeof in->head);
    in->cursor += sizeof in->head;
    in->kind = in->head & 0xff;
    in->length = (uint32_t)in->head >> 8;
    in->tag = (uint32_t)(in->head >> 32);
    in->body = (const char *)in->cursor;
    size_t left = (size_t)(in->end - in->cursor);
    in->present = in->length < left ? in->length : left;
    if (in->kind == INPUT_CHUNK || in->kind >= FIRST_TRICK)
        in->present = 0;
    in->cursor += in->present;
    return true;
}

#endif
