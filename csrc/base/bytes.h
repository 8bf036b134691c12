/* Byte strings, and numbers at any alignment. */
#ifndef RT_BASE_BYTES_H
#define RT_BASE_BYTES_H

#include <string.h>

#include "rdma_transport.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "rdma_transport needs a little-endian processor"
#endif

static inline uint64_t rt_min(uint64_t left, uint64_t right)
{
    return left < right ? left : right;
}

static inline uint64_t rt_max(uint64_t left, uint64_t right)
{
    return left > right ? left : right;
}

static inline uint64_t rt_round_up(uint64_t value, uint64_t power_of_two)
{
    return (value + power_of_two - 1) & ~(power_of_two - 1);
}

static inline uint64_t rt_load(const char *from, size_t width)
{
    uint64_t value = 0;
    memcpy(&value, from, width);
    return value;
}

static inline void rt_store(char *to, size_t width, uint64_t value)
{
    memcpy(to, &value, width);
}

static inline bool rt_bytes_equal(rt_bytes left, rt_bytes right)
{
    return left.length == right.length &&
           (left.length == 0 || memcmp(left.data, right.data, left.length) == 0);
}

/* Copies `bytes` to `*cursor`, moves the cursor on, and returns the copy. */
static inline rt_bytes rt_bytes_put(char **cursor, rt_bytes bytes)
{
    rt_bytes copy = {*cursor, bytes.length};
    if (bytes.length)
        memcpy(*cursor, bytes.data, bytes.length);
    *cursor += bytes.length;
    return copy;
}

static inline size_t rt_key_length(const rt_key *key)
{
    return key->scope.length + key->text.length;
}

static inline rt_key rt_key_put(char **cursor, const rt_key *key)
{
    rt_key copy = *key;
    copy.scope = rt_bytes_put(cursor, key->scope);
    copy.text = rt_bytes_put(cursor, key->text);
    return copy;
}

#endif
