/* The registered buffers of an interface: posted as receives, held by sends, or spare. */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "transport/verbs/verbs.h"

/* Slots that were mapped and registered together. They stay until the interface closes. */
typedef struct rt_block {
    struct rt_block *next;
    struct ibv_mr *mr;
    rt_slot slots[];
} rt_block;

static void make_spare(rt_verbs_interface *interface, rt_slot *slot)
{
    rt_list_prepend(&interface->spare, &slot->node);
    interface->spare_count++;
}

static rt_slot *take_spare(rt_verbs_interface *interface)
{
    rt_slot *slot = RT_OWNER(interface->spare.next, rt_slot, node);
    rt_list_remove(&slot->node);
    interface->spare_count--;
    return slot;
}

/* Returns 0 or an errno. */
static int add_block(rt_verbs_interface *interface, uint32_t count)
{
    size_t size = (size_t)count * RT_VERBS_SLOT;
    char *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return ENOMEM;
    madvise(data, size, MADV_DONTFORK);
    rt_block *block = malloc(sizeof *block + count * sizeof(rt_slot));
    while (block &&
           !(block->mr = rt_ibv.reg_mr(interface->device->protection, data, size, (uintptr_t)data,
                                       IBV_ACCESS_LOCAL_WRITE)) &&
           errno == ENOMEM && rt_pool_deregister_one()) {
    }
    if (!block || !block->mr) {
        /* A limit of 0 gives EPERM. */
        int code = errno == EPERM || !errno ? ENOMEM : errno;
        munmap(data, size);
        free(block);
        return code;
    }
    block->next = interface->blocks;
    interface->blocks = block;
    interface->slot_count += count;
    for (rt_slot *slot = block->slots; count--; slot++, data += RT_VERBS_SLOT) {
        *slot = (rt_slot){.data = data, .lkey = block->mr->lkey};
        make_spare(interface, slot);
    }
    return 0;
}

void rt_slots_free(rt_verbs_interface *interface)
{
    for (rt_block *block = interface->blocks, *next; block; block = next) {
        next = block->next;
        size_t size = block->mr->length;
        rt_ibv.dereg_mr(block->mr);
        munmap(block->slots[0].data, size);
        free(block);
    }
}

/* ---- Sending ---- */

/* One slot stays spare for each other lane, and a lane leaves more the more it holds. */
rt_slot *rt_slot_take(rt_qp *qp)
{
    rt_verbs_interface *interface = qp->interface;
    if (qp->slots_held && interface->spare_count < interface->by_number.count + qp->slots_held / 4)
        return NULL;
    qp->slots_held++;
    interface->sending_count++;
    return take_spare(interface);
}

void rt_slot_return(rt_qp *qp, rt_slot *slot)
{
    qp->slots_held--;
    qp->interface->sending_count--;
    make_spare(qp->interface, slot);
}

/* ---- Receiving ---- */

void rt_slot_repost(rt_verbs_interface *interface, rt_qp *qp, rt_slot *slot)
{
    struct ibv_sge span = {(uintptr_t)slot->data, RT_VERBS_SLOT, slot->lkey};
    struct ibv_recv_wr request = {(uintptr_t)slot | RT_VERBS_RECEIVE, NULL, &span, 1}, *refused;
    int code = ENOTCONN;
    if (interface->srq)
        code = ibv_post_srq_recv(interface->srq, &request, &refused);
    else if (qp && !qp->failed)
        code = ibv_post_recv(qp->handle, &request, &refused);
    if (code == 0) {
        slot->number = ++interface->posts;
        rt_list_append(interface->srq ? &interface->posted : &qp->receives, &slot->node);
        return;
    }
    interface->srq_count -= interface->srq != NULL;
    /* An entry that a destroyed queue pair took with it is lost to the driver for good. */
    if (interface->srq && code == ENOMEM)
        interface->srq_capacity = interface->srq_count;
    else if (qp)
        rt_qp_fail(qp, "posting a receive failed", strerror(code));
    make_spare(interface, slot);
}

rt_status rt_slots_provide(rt_qp *qp, rt_error *error)
{
    rt_verbs_interface *interface = qp->interface;
    uint32_t receives = qp->share;
    if (interface->srq) {
        uint64_t wanted = rt_min(interface->shares, interface->srq_capacity);
        receives = (uint32_t)(wanted - rt_min(wanted, interface->srq_count));
    }
    /*
     * For sending: this lane's share, and a quarter of each other's. Where memory is short it adds
     * only half of its own, since a put takes a receive and no slot to send from.
     */
    uint64_t sends = (interface->shares + (qp->share < qp->depth ? 1 : 3) * qp->share) / 4;
    uint64_t spare = receives + rt_max(sends - rt_min(sends, interface->sending_count),
                                       interface->by_number.count);
    int code = 0;
    if (spare > interface->spare_count &&
        (code = add_block(interface, (uint32_t)spare - interface->spare_count)))
        return rt_device_refused(interface->device, code, "to register message buffers", error);
    interface->srq_count += interface->srq ? receives : 0;
    while (receives--)
        rt_slot_repost(interface, qp, take_spare(interface));
    /* However small its share, a lane may use up to half of a shared queue. */
    qp->window = (uint32_t)rt_max(qp->share, rt_min(qp->depth, interface->srq_count / 2));
    return qp->failed ? rt_fail(error, RT_UNAVAILABLE, "%s", qp->lane.failure.text) : RT_OK;
}

static void repost_all(rt_verbs_interface *interface, rt_list *slots)
{
    RT_EACH (node, slots) {
        rt_list_remove(node);
        rt_slot_repost(interface, NULL, RT_OWNER(node, rt_slot, node));
    }
}

void rt_slots_reclaim(rt_qp *qp)
{
    rt_verbs_interface *interface = qp->interface;
    interface->shares -= qp->share;
    interface->posts_at_fence = interface->posts;
    if (interface->lent_by == qp)
        interface->lent_by = NULL;
    repost_all(interface, &qp->arrived);
    repost_all(interface, &qp->receives);
    for (; qp->completed < qp->posted; qp->completed++) {
        if (qp->posts[qp->completed % qp->depth].slot)
            rt_slot_return(qp, qp->posts[qp->completed % qp->depth].slot);
    }
}

/*
 * A queue pair that is destroyed inside a frame keeps its shared receive, with no completion.
 * Cards take receives in the order of posting, so one that every lane has passed is such a one.
 */
void rt_slots_sweep(rt_verbs_interface *interface)
{
    if (interface->posts < interface->next_sweep || rt_list_empty(&interface->lanes))
        return;
    interface->next_sweep = interface->posts + interface->by_number.count;
    rt_slot *oldest;
    while ((oldest = RT_FIRST(&interface->posted, rt_slot, node)) &&
           oldest->number <= interface->posts_at_fence) {
        RT_EACH (node, &interface->lanes) {
            if (RT_OWNER(node, rt_qp, of_interface)->last_taken < oldest->number)
                return;
        }
        rt_list_remove(&oldest->node);
        rt_slot_repost(interface, NULL, oldest);
    }
}
