/* Domains, with their regions and address vectors. */
#include "strict.h"

pthread_mutex_t regions_lock = PTHREAD_MUTEX_INITIALIZER;
static rt_list regions = {&regions, &regions};
static _Atomic uint64_t region_count;

/* A child never uses its parent's regions, and another thread may have held the lock. */
static void forget_regions(void)
{
    pthread_mutex_init(&regions_lock, NULL);
    rt_list_init(&regions);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_regions);
}

/* ---- Regions ---- */

region *use_region(domain *owner, void *descriptor, const void *data, size_t size, uint64_t access)
{
    region *found = NULL;
    pthread_mutex_lock(&regions_lock);
    for (rt_list *node = regions.next; node != &regions && !found; node = node->next)
        found = RT_OWNER(node, region, node) == descriptor ? descriptor : NULL;
    pthread_mutex_unlock(&regions_lock);
    if (!found || found->domain != owner)
        violation("a buffer has no descriptor of this domain");
    size_t offset = (uintptr_t)data - (uintptr_t)found->data;
    if (offset > found->size || size > found->size - offset)
        violation("a buffer lies outside its region");
    if (!(found->access & access))
        violation("a region was not registered for this use");
    found->users++;
    return found;
}

static int close_region(struct fid *fid)
{
    region *self = (region *)fid;
    if (self->users)
        violation("a region is closed while it is in use");
    pthread_mutex_lock(&regions_lock);
    rt_list_remove(&self->node);
    int code = fi_close(&self->real->fid);
    pthread_mutex_unlock(&regions_lock);
    free(self);
    return code;
}

static int open_region(struct fid *fid, const void *data, size_t size, uint64_t access,
                       uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **made,
                       void *context)
{
    static struct fi_ops closing = {.size = sizeof closing, .close = close_region};
    domain *owner = (domain *)fid;
    struct fid_mr *real;
    if (flags)
        return -FI_EBADFLAGS;
    /* The count wraps. If a key comes twice, the real provider refuses it, and the user retries. */
    key = ++region_count << ADDRESS_BITS | (uintptr_t)data;
    int code = LOCKED(fi_mr_reg(owner->real, data, size, access, offset, key, 0, &real, context));
    if (code)
        return code;
    region *self = malloc(sizeof *self);
    *self = (region){{{.ops = &closing}, self, key}, {0}, real, owner, data, size, access, 0};
    pthread_mutex_lock(&regions_lock);
    rt_list_prepend(&regions, &self->node);
    pthread_mutex_unlock(&regions_lock);
    *made = &self->facade;
    return 0;
}

/* ---- Address vectors ---- */

static int insert(struct fid_av *facade, const void *names, size_t count, fi_addr_t *addresses,
                  uint64_t flags, void *context)
{
    vector *self = (vector *)facade;
    self->count++;
    return fi_av_insert(self->real, names, count, addresses, flags, context);
}

static int close_vector(struct fid *fid)
{
    int code = fi_close(&((vector *)fid)->real->fid);
    free(fid);
    return code;
}

static int open_vector(struct fid_domain *owner, struct fi_av_attr *attributes,
                       struct fid_av **made, void *context)
{
    static struct fi_ops closing = {.size = sizeof closing, .close = close_vector};
    static struct fi_ops_av operations = {.size = sizeof operations, .insert = insert};
    vector *self = calloc(1, sizeof *self);
    self->facade = (struct fid_av){.fid = {FI_CLASS_AV, .ops = &closing}, .ops = &operations};
    *made = &self->facade;
    return fi_av_open(((domain *)owner)->real, attributes, &self->real, context);
}

/* ---- Domains ---- */

static int close_domain(struct fid *fid)
{
    int code = fi_close(&((domain *)fid)->real->fid);
    free(fid);
    return code;
}

int open_domain(struct fid_domain *real, const struct fi_info *info, struct fid_domain **made)
{
    static struct fi_ops closing = {.size = sizeof closing, .close = close_domain};
    static struct fi_ops_mr registering = {.size = sizeof registering, .reg = open_region};
    static struct fi_ops_domain operations = {.size = sizeof operations,
                                              .av_open = open_vector,
                                              .cq_open = open_queue,
                                              .endpoint = open_endpoint};
    domain *self = malloc(sizeof *self);
    bool remote_only = (info->caps & (FI_LOCAL_COMM | FI_REMOTE_COMM)) == FI_REMOTE_COMM;
    *self = (domain){{{.ops = &closing}, &operations, &registering}, real, !remote_only};
    *made = &self->facade;
    return 0;
}
