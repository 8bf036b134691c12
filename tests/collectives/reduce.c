/*
 * Runs the reduction kernels on standard input. A request is the line "operator dtype portable
 * count size out" and `count` inputs of `size` bytes. The result is written over input number
 * `out`, or to memory of its own if that is `count`, and then to standard output.
 */
#include <string.h>

#include "collective/reduction.h"
#include "support/check.h"

enum {
    MOST_INPUTS = 8
};

static rt_reduction choose(const char *operator_name, const char *dtype_name, unsigned count)
{
    unsigned operation = 0, dtype = 0;
    while (strcmp(rt_operator_name(operation), operator_name))
        operation++;
    while (strcmp(rt_dtype_name(dtype), dtype_name))
        dtype++;
    rt_reduction how = {0};
    EXPECT(rt_reduction_choose(operation, dtype, count, &how, NULL) == RT_OK);
    return how;
}

int main(void)
{
    char operation[32], dtype[32], *arrays[MOST_INPUTS + 1];
    unsigned portable, count, out;
    size_t size;
    while (scanf("%31s %31s %u %u %zu %u", operation, dtype, &portable, &count, &size, &out) == 6) {
        EXPECT(getchar() == '\n' && count <= MOST_INPUTS && out <= count);
        for (unsigned index = 0; index <= count; index++)
            EXPECT((arrays[index] = malloc(size + 1)));
        for (unsigned index = 0; index < count; index++)
            EXPECT(fread(arrays[index], 1, size, stdin) == size);
        rt_reduction how = choose(operation, dtype, count);
        how.portable = portable;
        rt_reduce(&how, (const char *const *)arrays, count, size, arrays[out]);
        EXPECT(fwrite(arrays[out], 1, size, stdout) == size && fflush(stdout) == 0);
        for (unsigned index = 0; index <= count; index++)
            free(arrays[index]);
    }
    return 0;
}
