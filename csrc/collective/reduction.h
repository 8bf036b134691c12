/* Element-wise reduction of several arrays, with the same bits on every processor. */
#ifndef RT_COLLECTIVE_REDUCTION_H
#define RT_COLLECTIVE_REDUCTION_H

#include "rdma_transport_collective.h"

typedef enum rt_element {
    RT_INT8,
    RT_INT16,
    RT_INT32,
    RT_INT64,
    RT_UINT8,
    RT_UINT16,
    RT_UINT32,
    RT_UINT64,
    RT_FLOAT16,
    RT_BFLOAT16,
    RT_FLOAT32,
    RT_FLOAT64,
    RT_COMPLEX64, /* products only: a sum of complex numbers is one of reals */
    RT_COMPLEX128,
} rt_element;

typedef struct rt_reduction {
    rt_operator operation; /* a mean is a sum with a divisor */
    rt_element element;
    unsigned divisor; /* for reals; 1 otherwise */
    bool portable;    /* keeps to the instructions that every processor of its kind has */
    /* Of 16-bit floats, partial results are float32, and take twice the size. */
    bool wide_out;
    unsigned wide_inputs; /* so many at the front */
} rt_reduction;

static inline bool rt_element_is_half(rt_element element)
{
    return element == RT_FLOAT16 || element == RT_BFLOAT16;
}

/* RT_UNAVAILABLE if the dtype has no such operator. */
rt_status rt_reduction_choose(rt_operator operation, unsigned dtype, unsigned members,
                              rt_reduction *how, rt_error *error);

/*
 * Folds inputs of `size` bytes from left to right, or copies one. `out` may be one of them, but
 * must not overlap one otherwise. 16-bit floats are accumulated in 32 bits and rounded once.
 */
void rt_reduce(const rt_reduction *how, const char *const *inputs, size_t count, size_t size,
               char *out);

#endif
