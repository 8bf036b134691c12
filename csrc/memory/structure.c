/* Reads a tree's structure: its containers and plain values, in prefix order. */
#include "base/bytes.h"

enum {
    NODE_HEAD = 5 /* kind, number */
};

bool rt_structure_next(rt_bytes *rest, rt_node *node)
{
    if (rest->length < NODE_HEAD || rt_load(rest->data, 1) > RT_NODE_SCALAR)
        return false;
    node->kind = (rt_node_kind)rt_load(rest->data, 1);
    node->number = (uint32_t)rt_load(rest->data + 1, 4);
    node->bytes = (rt_bytes){rest->data + NODE_HEAD, node->kind >= RT_NODE_INT ? node->number : 0};
    if (node->bytes.length > rest->length - NODE_HEAD)
        return false;
    rest->data += NODE_HEAD + node->bytes.length;
    rest->length -= NODE_HEAD + node->bytes.length;
    return true;
}

static bool is_sound(const rt_node *node, size_t parts)
{
    if (node->kind == RT_NODE_TENSOR)
        return node->number < parts;
    if (node->kind == RT_NODE_FLOAT)
        return node->number == sizeof(double);
    if (node->kind == RT_NODE_SCALAR)
        return node->number > 1 && node->number - 1 == rt_dtype_size(rt_load(node->bytes.data, 1));
    return true;
}

static bool check_key(rt_bytes *rest)
{
    rt_node key;
    return rt_structure_next(rest, &key) && (key.kind == RT_NODE_TEXT || key.kind == RT_NODE_INT);
}

static bool check_value(rt_bytes *rest, size_t parts, int depth, size_t *values)
{
    rt_node node;
    if (++*values > RT_MAX_VALUES || !rt_structure_next(rest, &node) || !is_sound(&node, parts))
        return false;
    if (node.kind > RT_NODE_TUPLE)
        return true;
    if (depth == RT_MAX_DEPTH)
        return false;
    for (uint32_t index = 0; index < node.number; index++) {
        if ((node.kind == RT_NODE_DICT && !check_key(rest)) ||
            !check_value(rest, parts, depth + 1, values))
            return false;
    }
    return true;
}

bool rt_structure_check(rt_bytes structure, size_t parts)
{
    return check_value(&structure, parts, 0, &(size_t){0}) && structure.length == 0;
}
