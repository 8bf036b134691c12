/* Circular lists threaded through their members. */
#ifndef RT_BASE_LIST_H
#define RT_BASE_LIST_H

#include <stdbool.h>
#include <stddef.h>

typedef struct rt_list {
    struct rt_list *next;
    struct rt_list *previous;
} rt_list;

#define RT_OWNER(node, type, member) ((type *)(void *)((char *)(node) - offsetof(type, member)))
#define RT_FIRST(list, type, member)                                                               \
    (rt_list_empty(list) ? NULL : RT_OWNER((list)->next, type, member))

/* The body may remove the current node, and no other. */
#define RT_EACH(node, list)                                                                        \
    for (rt_list *node = (list)->next, *node##_next = node->next; node != (list);                  \
         node = node##_next, node##_next = node->next)

static inline void rt_list_init(rt_list *list)
{
    list->next = list;
    list->previous = list;
}

/* For a member's node: true when it is in no list. */
static inline bool rt_list_empty(const rt_list *list)
{
    return list->next == list;
}

static inline void rt_list_prepend(rt_list *list, rt_list *node)
{
    node->next = list->next;
    node->previous = list;
    list->next->previous = node;
    list->next = node;
}

static inline void rt_list_append(rt_list *list, rt_list *node)
{
    rt_list_prepend(list->previous, node);
}

/* Harmless on a node that is in no list. */
static inline void rt_list_remove(rt_list *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    rt_list_init(node);
}

/* To the end of `list`, from whichever it is in. */
static inline void rt_list_move(rt_list *list, rt_list *node)
{
    rt_list_remove(node);
    rt_list_append(list, node);
}

#endif
