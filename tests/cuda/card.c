/*
 * Preloaded, it lets a real RDMA device register the double's memory, when a test asks for that.
 * What the device writes reaches that memory only at a flush. Otherwise the device refuses.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "double.h"

enum {
    PAGE = 4096,
    WINDOWS = 16
};

static __typeof__(ibv_reg_mr_iova2) *real_register;
static __typeof__(ibv_reg_dmabuf_mr) *real_register_dma_buf;
static __typeof__(ibv_dereg_mr) *real_deregister;
static struct {
    struct ibv_mr *key;
    char *posted, *bytes;
    size_t size;
} windows[WINDOWS];
static pthread_mutex_t windows_lock = PTHREAD_MUTEX_INITIALIZER;

static void *of_double(const char *symbol)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return library ? dlsym(library, symbol) : NULL;
}

static void flush(void)
{
    pthread_mutex_lock(&windows_lock);
    for (int index = 0; index < WINDOWS; index++) {
        if (windows[index].key)
            memcpy(windows[index].bytes, windows[index].posted, windows[index].size);
    }
    pthread_mutex_unlock(&windows_lock);
}

static struct ibv_mr *register_device(struct ibv_pd *domain, uint64_t address, size_t size,
                                      unsigned access, long way)
{
    double_state *state = of_double("double_is");
    char *(*bytes_at)(uint64_t) = of_double("double_bytes");
    char *bytes = state && state->card == way ? bytes_at(address) : NULL;
    if (!bytes || !(access & IBV_ACCESS_REMOTE_WRITE))
        return bytes ? real_register(domain, bytes, size, address, access) : NULL;
    pthread_mutex_lock(&windows_lock);
    int index = 0;
    while (windows[index].key)
        index++;
    windows[index].posted = (char *)aligned_alloc(PAGE, size + 2 * PAGE) + address % PAGE;
    windows[index].bytes = bytes;
    windows[index].size = size;
    memcpy(windows[index].posted, bytes, size);
    state->on_flush = flush;
    struct ibv_mr *key = real_register(domain, windows[index].posted, size, address, access);
    windows[index].key = key;
    pthread_mutex_unlock(&windows_lock);
    return key;
}

static struct ibv_mr *register_memory(struct ibv_pd *domain, void *data, size_t size,
                                      uint64_t address, unsigned access)
{
    return register_device(domain, address, size, access, 2)
               ?: real_register(domain, data, size, address, access);
}

static struct ibv_mr *register_dma_buf(struct ibv_pd *domain, uint64_t offset, size_t size,
                                       uint64_t address, int file, int access)
{
    struct ibv_mr *key =
        offset == address % PAGE ? register_device(domain, address, size, access, 1) : NULL;
    return key ?: real_register_dma_buf(domain, offset, size, address, file, access);
}

static int deregister(struct ibv_mr *key)
{
    pthread_mutex_lock(&windows_lock);
    for (int index = 0; index < WINDOWS; index++) {
        if (windows[index].key == key)
            windows[index].key = NULL;
    }
    pthread_mutex_unlock(&windows_lock);
    return real_deregister(key);
}

void *dlvsym(void *restrict library, const char *restrict symbol, const char *restrict version)
{
    void *found = ((__typeof__(dlvsym) *)dlsym(RTLD_NEXT, "dlvsym"))(library, symbol, version);
    if (strcmp(symbol, "ibv_reg_mr_iova2") == 0)
        return real_register = found, register_memory;
    if (strcmp(symbol, "ibv_reg_dmabuf_mr") == 0)
        return real_register_dma_buf = found, register_dma_buf;
    if (strcmp(symbol, "ibv_dereg_mr") == 0)
        return real_deregister = found, deregister;
    return found;
}
