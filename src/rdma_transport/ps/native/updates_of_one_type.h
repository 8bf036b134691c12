/* The loops of updates.c, which includes this once for each REAL. */

/* Without decay nothing is added, since 0 times an infinite parameter would be NaN. */
static inline REAL NAME(decayed)(REAL grad, REAL decay, REAL param)
{
    return decay ? grad + decay * param : grad;
}

VECTOR static void NAME(update)(ps_rule rule, const ps_numbers *numbers, size_t count,
                                REAL *restrict param, const REAL *restrict grad,
                                REAL *restrict first, REAL *restrict second)
{
    const REAL rate = (REAL)numbers->rate, decay = (REAL)numbers->decay;
    const REAL shrink = (REAL)numbers->shrink, eps = (REAL)numbers->eps;
    const REAL beta1 = (REAL)numbers->beta1, rest1 = (REAL)(1 - numbers->beta1);
    const REAL beta2 = (REAL)numbers->beta2, rest2 = (REAL)(1 - numbers->beta2);
    const bool nesterov = numbers->nesterov;
    switch (rule) {
    case PS_SGD:
        for (size_t at = 0; at < count; at++)
            param[at] -= rate * NAME(decayed)(grad[at], decay, param[at]);
        break;
    case PS_MOMENTUM:
        for (size_t at = 0; at < count; at++) {
            REAL gradient = NAME(decayed)(grad[at], decay, param[at]);
            first[at] = beta1 * first[at] + gradient;
            param[at] -= rate * (nesterov ? gradient + beta1 * first[at] : first[at]);
        }
        break;
    case PS_ADAM:
        for (size_t at = 0; at < count; at++) {
            REAL gradient = NAME(decayed)(grad[at], decay, param[at]);
            first[at] += rest1 * (gradient - first[at]);
            second[at] = beta2 * second[at] + rest2 * gradient * gradient;
            param[at] = shrink * param[at] - rate * (first[at] / (sqrt(second[at]) + eps));
        }
        break;
    case PS_ADAGRAD:
        for (size_t at = 0; at < count; at++) {
            REAL gradient = NAME(decayed)(grad[at], decay, param[at]);
            first[at] += gradient * gradient;
            param[at] -= rate * (gradient / (sqrt(first[at]) + eps));
        }
        break;
    }
}

/* The number of partial sums is fixed, so that the result is the same on every processor. */
VECTOR static double NAME(sum_of_squares)(size_t count, const REAL *values)
{
    double sums[8] = {0}, total = 0;
    size_t at = 0;
    for (; at + 8 <= count; at += 8) {
        for (size_t lane = 0; lane < 8; lane++)
            sums[lane] += (double)values[at + lane] * values[at + lane];
    }
    for (; at < count; at++)
        total += (double)values[at] * values[at];
    for (size_t lane = 0; lane < 8; lane++)
        total += sums[lane];
    return total;
}

VECTOR static void NAME(add_rows)(size_t count, size_t width, const int64_t *places,
                                  const REAL *restrict rows, REAL *restrict sums)
{
    for (size_t row = 0; row < count; row++) {
        for (size_t column = 0; column < width; column++)
            sums[(size_t)places[row] * width + column] += rows[row * width + column];
    }
}
