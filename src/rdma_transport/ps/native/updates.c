#include "updates.h"

#include <tgmath.h>

#ifdef __x86_64__
#define VECTOR __attribute__((target_clones("avx2", "default")))
#else
#define VECTOR
#endif

#define REAL float
#define NAME(name) name##_float
#include "updates_of_one_type.h"
#undef REAL
#undef NAME

#define REAL double
#define NAME(name) name##_double
#include "updates_of_one_type.h"

void ps_update(ps_rule rule, const ps_numbers *numbers, bool wide, size_t count, void *param,
               const void *grad, void *first, void *second)
{
    if (wide)
        update_double(rule, numbers, count, param, grad, first, second);
    else
        update_float(rule, numbers, count, param, grad, first, second);
}

double ps_sum_of_squares(bool wide, size_t count, const void *values)
{
    return wide ? sum_of_squares_double(count, values) : sum_of_squares_float(count, values);
}

void ps_add_rows(bool wide, size_t count, size_t width, const int64_t *places, const void *rows,
                 void *sums)
{
    if (wide)
        add_rows_double(count, width, places, rows, sums);
    else
        add_rows_float(count, width, places, rows, sums);
}
