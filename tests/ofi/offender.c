/*
 * Uses libfabric by itself, and breaks the one rule of EFA's that its argument names. With
 * "nothing" it breaks none, and prints how many sends and writes were overtaken.
 */
#include <string.h>
#include <unistd.h>

#include "support/check.h"
#include "transport/ofi/library.h"

enum {
    COUNT = 24,
    SIZE = 16 << 10,
    ROUNDS = 20,
    MOST_POLLS = 10000000,
};

typedef struct side {
    struct fid_ep *endpoint;
    struct fid_cq *cq;
    struct fid_av *av;
    struct fid_mr *mr;
    struct fi_context2 contexts[COUNT];
    char slots[COUNT][SIZE];
    char name[64];
    int count;
    struct fi_cq_data_entry done[COUNT];
} side;

static const char *offence;
static struct fi_info *info;
static struct fid_domain *domain;
static side writer, target;

static bool is(const char *name)
{
    return strcmp(offence, name) == 0;
}

static void open_domain(void)
{
    rt_error error;
    CHECK(rt_ofi_load(&error) == RT_OK, "%s", error.text);
    struct fi_info *hints = rt_fi.dupinfo(NULL);
    hints->caps = FI_MSG | FI_RMA | FI_REMOTE_COMM | (is("local_caps") ? FI_LOCAL_COMM : 0);
    hints->mode = FI_RX_CQ_DATA | (is("no_context_mode") ? 0 : FI_CONTEXT2);
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->mr_mode |= is("no_local_mode") ? 0 : FI_MR_LOCAL;
    hints->domain_attr->cq_data_size = is("asking_for_long_data") ? 8 : 4;
    hints->tx_attr->msg_order = is("asking_for_order") ? FI_ORDER_SAS : 0;
    hints->fabric_attr->prov_name = strdup("efa");
    hints->fabric_attr->name = is("unnamed_fabric") ? NULL : strdup("efa");
    uint32_t version = FI_VERSION(1, is("old_api") ? 17 : 18);
    CHECK(rt_fi.getinfo(version, NULL, NULL, 0, hints, &info) == 0, "no device is offered");
    struct fid_fabric *fabric;
    EXPECT(!rt_fi.fabric(info->fabric_attr, &fabric, NULL) &&
           !fi_domain(fabric, info, &domain, NULL));
}

static void open_side(side *self)
{
    struct fi_cq_attr queue = {
        .size = is("small_queue") ? COUNT - 1 : COUNT,
        .format = FI_CQ_FORMAT_DATA,
        .wait_obj = is("waiting") ? FI_WAIT_FD : FI_WAIT_NONE,
    };
    CHECK(!fi_cq_open(domain, &queue, &self->cq, NULL), "no queue is given");
    uint64_t access = FI_SEND | FI_RECV | FI_REMOTE_WRITE | (is("wrong_access") ? 0 : FI_WRITE);
    size_t size = is("short_region") ? SIZE : sizeof self->slots;
    EXPECT(!fi_mr_reg(domain, self->slots, size, access, 0, 0, 0, &self->mr, NULL));
    EXPECT(!fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &self->av, NULL));
    EXPECT(!fi_endpoint(domain, info, &self->endpoint, NULL));
    EXPECT(!fi_ep_bind(self->endpoint, &self->av->fid, 0));
    EXPECT(!fi_ep_bind(self->endpoint, &self->cq->fid, FI_TRANSMIT | FI_RECV));
    EXPECT(!fi_enable(self->endpoint));
    EXPECT(!fi_getname(&self->endpoint->fid, self->name, &(size_t){sizeof self->name}));
}

static void poll_side(side *self)
{
    static int polls;
    CHECK(++polls < MOST_POLLS, "a completion never came");
    if (self->count < COUNT)
        self->count += fi_cq_read(self->cq, &self->done[self->count], 1) == 1;
}

static void post_receives(void)
{
    for (int index = is("too_few_receives"); index < COUNT; index++) {
        void *context = is("no_context") ? NULL : &target.contexts[is("one_context") ? 0 : index];
        void *descriptor = is("no_descriptor") ? NULL : fi_mr_desc(target.mr);
        size_t size = is("short_receive") ? 1 : SIZE;
        EXPECT(!fi_recv(target.endpoint, target.slots[index], size, descriptor, 0, context));
    }
    if (is("touching_a_context"))
        memset(target.contexts, 0, sizeof target.contexts);
    if (is("closing_a_busy_region"))
        fi_close(&target.mr->fid);
}

static ssize_t post(int index, bool writes)
{
    char *slot = writer.slots[index];
    void *descriptor = fi_mr_desc(writer.mr);
    slot[0] = (char)index;
    if (!writes)
        return fi_send(writer.endpoint, slot, is("long_send") ? SIZE : 8, descriptor, 0,
                       &writer.contexts[index]);
    struct fi_rma_iov place = {(uintptr_t)target.slots[index], 8, fi_mr_key(target.mr)};
    uint64_t data = (uint64_t)is("long_data") << 32 | (uint64_t)index;
    struct fi_msg_rma write = {&(struct iovec){slot, 8}, &descriptor, 1, 0, &place, 1,
                               &writer.contexts[index],  data};
    uint64_t flags = is("weak_completion") ? FI_TRANSMIT_COMPLETE : FI_DELIVERY_COMPLETE;
    return fi_writemsg(writer.endpoint, &write,
                       flags | FI_COMPLETION | FI_REMOTE_CQ_DATA | (is("fencing") ? FI_FENCE : 0));
}

/* A write counts only if its bytes were missing when a later one was reported. */
static int count_overtaken(bool writes)
{
    int overtaken = 0, seen = 0;
    writer.count = target.count = 0;
    memset(target.slots, -1, sizeof target.slots);
    post_receives();
    for (int posted = 0; writer.count < COUNT || seen < COUNT;) {
        while (posted < COUNT && post(posted, writes) == 0)
            posted++;
        poll_side(&writer);
        poll_side(&target);
        if (seen == target.count)
            continue;
        uint64_t data = target.done[seen].data;
        overtaken += writes ? data && target.slots[data - 1][0] != (char)(data - 1)
                            : target.slots[seen][0] != seen;
        seen++;
    }
    return overtaken;
}

int main(int count, char **words)
{
    EXPECT(count == 2);
    offence = words[1];
    open_domain();
    open_side(&writer);
    open_side(&target);
    EXPECT(fi_av_insert(writer.av, target.name, 1, NULL, 0, NULL) == 1);
    EXPECT(is("unknown_writer") || fi_av_insert(target.av, writer.name, 1, NULL, 0, NULL) == 1);
    int sends = 0, writes = 0;
    for (int round = 0; round < ROUNDS; round++) {
        sends += count_overtaken(false);
        writes += count_overtaken(true);
    }
    if (is("forking") && fork() == 0)
        _exit(0);
    printf("%d %d\n", sends, writes);
    return 0;
}
