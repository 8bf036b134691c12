/* A few kinds of tensor, in which every element says which send it came from. */
#ifndef TESTS_TENSORS_H
#define TESTS_TENSORS_H

#include "memory/layout.h"

enum {
    EAGER_LIMIT = 64,
    MAX_PARTS = 3,
    BLANK = -1, /* as it was made, or without elements */
    TORN = -2,
};

typedef enum tensor_kind {
    SMALL,
    SMALL_INTEGERS,
    SMALL_MAPPING,
    EMPTY,
    DEAD,
    LARGE,
    LARGE_INTEGERS,
    LARGER,
    LARGE_MAPPING,
    KIND_COUNT,
    POOL = KIND_COUNT, /* a receive without `out` */
    POOL_OF_FLOATS,    /* and one that takes no other dtype */
} tensor_kind;

typedef struct tensor {
    tensor_kind kind;
    bool scattered; /* strided, and a mapping's parts are in reverse */
    uint32_t *elements[MAX_PARTS];
    rt_bytes description;
    rt_layout layout;
} tensor;

void tensor_init(tensor *made, tensor_kind kind, bool scattered, int mark);
void tensor_free(tensor *made);
/* The mark that all its elements bear, BLANK or TORN. */
int tensor_mark(const tensor *made);

const char *kind_name(tensor_kind kind);
rt_bytes kind_description(tensor_kind kind);
/* KIND_COUNT if there is none. */
tensor_kind kind_described(rt_bytes description);
uint64_t kind_dtypes(tensor_kind wanted);
bool kind_accepts(tensor_kind wanted, tensor_kind sent);

#endif
