/* The mock transport, with allocations that never fail, and no other transport beside it. */
#include <stdlib.h>

void *__real_malloc(size_t size);
void *__real_realloc(void *data, size_t size);
#define malloc __real_malloc
#define realloc __real_realloc

#include "transport/mock.c"

const rt_transport rt_shm_transport, rt_self_transport, rt_tcp_transport, rt_verbs_transport,
    rt_ofi_transport;
