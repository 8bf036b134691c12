/* Short text about tensors. A collective makes one for every call, so it is not made by printf. */
#ifndef RT_MEMORY_TEXT_H
#define RT_MEMORY_TEXT_H

#include "rdma_transport.h"

enum {
    /* Two of them must fit in the reason for an abort. */
    RT_LONGEST_TEXT = 300
};

typedef struct rt_text {
    size_t length;
    uint64_t rest; /* a hash of what did not fit, or 0 */
    char bytes[RT_LONGEST_TEXT + 32];
} rt_text;

void rt_text_start(rt_text *text);
void rt_text_add_bytes(rt_text *text, rt_bytes bytes);
void rt_text_add(rt_text *text, const char *words);
void rt_text_add_number(rt_text *text, uint64_t number);
/* As Python writes it. */
void rt_text_add_shape(rt_text *text, const rt_part *part);
/* Its dtype and shape. */
void rt_text_add_tensor(rt_text *text, const rt_part *part);
/* Returns the bytes, which then end with a zero. */
const char *rt_text_end(rt_text *text);

#endif
