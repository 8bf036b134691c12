#include "memory/text.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/bytes.h"
#include "base/table.h"

void rt_text_start(rt_text *text)
{
    text->length = text->rest = 0;
}

void rt_text_add_bytes(rt_text *text, rt_bytes bytes)
{
    size_t fits = rt_min(bytes.length, RT_LONGEST_TEXT - text->length);
    memcpy(text->bytes + text->length, bytes.data, fits);
    text->length += fits;
    if (fits < bytes.length)
        text->rest = rt_hash_bytes(text->rest, bytes.data + fits, bytes.length - fits) | 1;
}

void rt_text_add(rt_text *text, const char *words)
{
    rt_text_add_bytes(text, (rt_bytes){words, strlen(words)});
}

void rt_text_add_number(rt_text *text, uint64_t number)
{
    char digits[20], *end = digits + sizeof digits, *first = end;
    do
        *--first = (char)('0' + number % 10);
    while (number /= 10);
    rt_text_add_bytes(text, (rt_bytes){first, (size_t)(end - first)});
}

void rt_text_add_shape(rt_text *text, const rt_part *part)
{
    rt_text_add(text, "(");
    for (unsigned axis = 0; axis < part->dimensions; axis++) {
        if (axis)
            rt_text_add(text, ", ");
        rt_text_add_number(text, (uint64_t)part->shape[axis]);
    }
    rt_text_add(text, part->dimensions == 1 ? ",)" : ")");
}

void rt_text_add_tensor(rt_text *text, const rt_part *part)
{
    rt_text_add(text, rt_dtype_name(part->dtype));
    rt_text_add(text, " ");
    rt_text_add_shape(text, part);
}

const char *rt_text_end(rt_text *text)
{
    if (text->rest)
        text->length +=
            (size_t)sprintf(text->bytes + text->length, "... (%" PRIx64 ")", text->rest);
    text->rest = 0;
    text->bytes[text->length] = '\0';
    return text->bytes;
}
