/* Which operators each dtype has, and the kernel that each pair means. */
#include "collective/reduction.h"

#include "base/error.h"
#include "memory/text.h"

enum {
    ARITHMETIC = 1 << RT_SUM | 1 << RT_PRODUCT,
    ORDERED = 1 << RT_MINIMUM | 1 << RT_MAXIMUM,
    ON_INTEGERS = ARITHMETIC | ORDERED | 1 << RT_AND | 1 << RT_OR | 1 << RT_XOR,
    ON_REALS = ARITHMETIC | ORDERED | 1 << RT_MEAN,
    ON_COMPLEX = ARITHMETIC | 1 << RT_MEAN,
    BOOL = 0, /* its code */
};

/* By the dtypes' codes. */
static const struct {
    rt_element element;
    unsigned operators;
} dtypes[] = {
    {RT_UINT8, ON_INTEGERS},    {RT_INT8, ON_INTEGERS},      {RT_INT16, ON_INTEGERS},
    {RT_INT32, ON_INTEGERS},    {RT_INT64, ON_INTEGERS},     {RT_UINT8, ON_INTEGERS},
    {RT_UINT16, ON_INTEGERS},   {RT_UINT32, ON_INTEGERS},    {RT_UINT64, ON_INTEGERS},
    {RT_FLOAT16, ON_REALS},     {RT_FLOAT32, ON_REALS},      {RT_FLOAT64, ON_REALS},
    {RT_COMPLEX64, ON_COMPLEX}, {RT_COMPLEX128, ON_COMPLEX}, {RT_BFLOAT16, ON_REALS},
};

const char *rt_operator_name(rt_operator operation)
{
    static const char *const names[RT_OPERATORS] = {"sum", "mean", "product", "min",
                                                    "max", "and",  "or",      "xor"};
    return names[operation];
}

static rt_status refuse(rt_operator operation, unsigned dtype, rt_error *error)
{
    rt_text others;
    rt_text_start(&others);
    for (rt_operator other = 0; other < RT_OPERATORS; other++) {
        if (dtypes[dtype].operators >> other & 1) {
            rt_text_add(&others, others.length ? ", " : "");
            rt_text_add(&others, rt_operator_name(other));
        }
    }
    return rt_fail(error, RT_UNAVAILABLE, "%s has no '%s', only %s", rt_dtype_name(dtype),
                   rt_operator_name(operation), rt_text_end(&others));
}

rt_status rt_reduction_choose(rt_operator operation, unsigned dtype, unsigned members,
                              rt_reduction *how, rt_error *error)
{
    dtype &= ~(unsigned)RT_BIG_ENDIAN;
    if (dtype >= sizeof dtypes / sizeof *dtypes)
        return rt_fail(error, RT_UNAVAILABLE, "%s cannot be reduced; convert it to a wider type",
                       rt_dtype_name(dtype));
    if (!(dtypes[dtype].operators >> operation & 1))
        return refuse(operation, dtype, error);
    *how = (rt_reduction){.operation = operation, .element = dtypes[dtype].element, .divisor = 1};
    if (operation == RT_MEAN) {
        how->operation = RT_SUM;
        how->divisor = members;
    }
    if (dtype == BOOL && operation < RT_AND)
        how->operation = operation == RT_SUM || operation == RT_MAXIMUM ? RT_OR : RT_AND;
    if (operation != RT_PRODUCT && how->element >= RT_COMPLEX64)
        how->element = how->element == RT_COMPLEX64 ? RT_FLOAT32 : RT_FLOAT64;
    return RT_OK;
}
