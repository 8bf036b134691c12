/* The double, with a copy engine that spoils the last byte of each copy of 65,537 bytes. */
#include <string.h>

static void *corrupting_copy(void *to, const void *from, size_t size)
{
    memcpy(to, from, size);
    if (size == 65537)
        ((char *)to)[size - 1]++;
    return to;
}

#define memcpy corrupting_copy
#include "double.c"
