/* The built-in optimizers' arithmetic, on dense arrays of float or double. */
#ifndef PS_UPDATES_H
#define PS_UPDATES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum ps_rule {
    PS_SGD,
    PS_MOMENTUM, /* `first` is its buffer */
    PS_ADAM,     /* `first` and `second` are its two averages */
    PS_ADAGRAD,  /* `first` is its sum of squares */
} ps_rule;

typedef struct ps_numbers {
    double rate;
    double decay;  /* so much of the parameter is added to the gradient */
    double shrink; /* the parameter is first multiplied by this; Adam only */
    double beta1;  /* or the momentum */
    double beta2;
    double eps;
    bool nesterov;
} ps_numbers;

/* `wide` means double. No two arrays overlap. */
void ps_update(ps_rule rule, const ps_numbers *numbers, bool wide, size_t count, void *param,
               const void *grad, void *first, void *second);
double ps_sum_of_squares(bool wide, size_t count, const void *values);
/* Adds each of `count` rows to the row of `sums` that its place names. */
void ps_add_rows(bool wide, size_t count, size_t width, const int64_t *places, const void *rows,
                 void *sums);

#endif
