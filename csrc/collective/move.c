/*
 * The collectives that only move data. What is small is sent at once, and received when the members
 * have agreed. What is large is received first, so that its buffer is offered, and sent then. The
 * two have keys of their own, so a member in another call cannot write to a tensor.
 */
#include "collective/schedule.h"

static bool is_small(const rt_call *call, rt_buffer bytes)
{
    return bytes.capacity <= call->group->options.small;
}

/* Each is called both before and after the agreement, and writes its action at the right one. */
static void send_when(rt_call *call, bool agreed, int peer, rt_buffer bytes)
{
    if (bytes.capacity && is_small(call, bytes) != agreed)
        rt_write_send(call, agreed ? "whole" : "small", peer, bytes);
}

static void receive_when(rt_call *call, bool agreed, int peer, rt_buffer bytes)
{
    if (bytes.capacity && is_small(call, bytes) == agreed)
        rt_write_receive(call, agreed ? "small" : "whole", peer, bytes);
}

/* Each starts with its neighbour, so that no member is everyone's first. */
#define EACH_OTHER(peer, group)                                                                    \
    for (int peer = ((group)->me + 1) % (group)->size; peer != (group)->me;                        \
         peer = (peer + 1) % (group)->size)

void rt_exchange(rt_call *call, const rt_text *signature, const rt_buffer *sources,
                 const rt_buffer *targets)
{
    const rt_group *group = call->group;
    for (int agreed = 0; agreed < 2; agreed++) {
        EACH_OTHER (peer, group)
            receive_when(call, agreed, peer, targets[peer]);
        EACH_OTHER (peer, group)
            send_when(call, agreed, peer, sources[peer]);
        if (!agreed)
            rt_agree(call, signature);
    }
    if (sources[group->me].capacity)
        rt_write_copy(call, targets[group->me], sources[group->me].data);
}

/* ---- all_gather: a large part goes to each other host once, and is passed on there ---- */

static int first_hop(const rt_call *call, int owner, int to, rt_buffer part)
{
    const rt_partition *hosts = &call->group->hosts;
    return is_small(call, part) || hosts->set_of[owner] == hosts->set_of[to]
               ? to
               : rt_set_member(hosts, hosts->set_of[to], hosts->index_of[owner]);
}

static void pass_to_host(rt_call *call, size_t receive)
{
    const rt_group *group = call->group;
    int host = group->hosts.set_of[group->me], index = group->hosts.index_of[group->me];
    rt_action got = *rt_action_at(call, receive);
    if (got.kind != RT_ACTION_RECEIVE || strcmp(got.key, "whole") != 0 ||
        group->hosts.set_of[got.peer] == host || rt_set_size(&group->hosts, host) == 1)
        return;
    rt_write_wait(call, receive, receive + 1);
    for (int turn = 1; turn < rt_set_size(&group->hosts, host); turn++)
        rt_write_send(call, "relayed", rt_set_member(&group->hosts, host, index + turn), got.bytes);
}

void rt_gather_all(rt_call *call, const rt_text *signature, rt_buffer source,
                   const rt_buffer *targets)
{
    const rt_group *group = call->group;
    size_t first = call->actions.count, end = first;
    for (int agreed = 0; agreed < 2; agreed++) {
        for (int owner = 0; owner < group->size; owner++) {
            int hop = first_hop(call, owner, group->me, targets[owner]);
            if (hop == group->me && owner != group->me)
                receive_when(call, agreed, owner, targets[owner]);
            else if (hop != group->me && !agreed)
                rt_write_receive(call, "relayed", hop, targets[owner]);
        }
        end = agreed ? end : call->actions.count;
        EACH_OTHER (peer, group) {
            if (first_hop(call, group->me, peer, source) == peer)
                send_when(call, agreed, peer, source);
        }
        if (!agreed)
            rt_agree(call, signature);
    }
    rt_write_copy(call, targets[group->me], source.data);
    for (size_t receive = first; receive < end; receive++)
        pass_to_host(call, receive);
}

/* ---- broadcast: a small tensor goes down a wide tree, and a large one along a chain ---- */

/* Members are placed host by host, with the root first, so that a chain enters each host once. */
static int place_of(const rt_group *group, int position, int root)
{
    const rt_partition *hosts = &group->hosts;
    int host = hosts->set_of[position], first = hosts->set_of[root];
    int index = hosts->index_of[position], size = rt_set_size(hosts, host);
    if (host == first)
        return (index - hosts->index_of[root] + size) % size;
    return (hosts->starts[host] + index - hosts->starts[first] + group->size) % group->size;
}

static int position_at(const rt_group *group, int place, int root)
{
    const rt_partition *hosts = &group->hosts;
    int first = hosts->set_of[root];
    if (place < rt_set_size(hosts, first))
        return rt_set_member(hosts, first, hosts->index_of[root] + place);
    return hosts->positions[(hosts->starts[first] + place) % group->size];
}

void rt_relay(rt_call *call, const rt_text *signature, rt_buffer values, int root)
{
    const rt_group *group = call->group;
    bool small = is_small(call, values);
    const char *key = small ? "small" : "whole";
    int64_t width = small ? group->options.fan_out : 1, place = place_of(group, group->me, root);
    uint64_t length = small || group->size <= 2 ? values.capacity : group->options.segment;
    int parent = place ? position_at(group, (int)((place - 1) / width), root) : -1;

    if (small && place)
        rt_agree(call, signature);
    size_t receive = call->actions.count;
    for (uint64_t at = 0; place && at < values.capacity; at += length)
        rt_write_receive(call, key, parent,
                         (rt_buffer){values.data + at, rt_min(length, values.capacity - at)});
    if (!small)
        rt_agree(call, signature);
    for (uint64_t at = 0; at < values.capacity; at += length, receive++) {
        rt_buffer piece = {values.data + at, rt_min(length, values.capacity - at)};
        if (place)
            rt_write_wait(call, receive, receive + 1);
        for (int64_t child = width * place + 1; child <= width * (place + 1) && child < group->size;
             child++)
            rt_write_send(call, key, position_at(group, (int)child, root), piece);
    }
    if (small && !place)
        rt_agree(call, signature);
}
