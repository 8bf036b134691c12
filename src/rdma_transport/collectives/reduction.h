/* Element-wise reduction of several arrays, with the same bits on every processor. */
#ifndef RT_REDUCTION_H
#define RT_REDUCTION_H

#include <stdbool.h>
#include <stddef.h>

typedef enum rt_operator {
    RT_SUM,
    RT_PRODUCT,
    RT_MINIMUM,
    RT_MAXIMUM,
    RT_AND,
    RT_OR,
    RT_XOR,
} rt_operator;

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
    rt_operator operation;
    rt_element element;
    unsigned divisor; /* for reals; 1 otherwise */
    bool portable;    /* keeps to the instructions that every processor of its kind has */
} rt_reduction;

/*
 * Folds two or more inputs of `size` bytes from left to right. `out` may be one of them, but
 * must not overlap one otherwise. 16-bit floats are accumulated in 32 bits and rounded once.
 */
void rt_reduce(const rt_reduction *how, const char *const *inputs, size_t count, size_t size,
               char *out);

#endif
