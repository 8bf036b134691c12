# The blocking collectives. No Python code of ours runs before a call is counted unless an interrupt
# in it is made up for, so none can put a group out of step.

# What makes the process's default endpoint.
cdef object make_default = None


def set_default(Engine engine, init):
    global default_engine, make_default
    default_engine, make_default = engine, init


cdef Group find_group(Engine engine, object peers):
    if peers is None and engine.everyone is not None:
        return <Group>engine.everyone
    cdef tuple ranks = tuple(range(engine.size) if peers is None else sorted(ranks_of(engine, peers)))
    cdef Group group = engine.groups.get(ranks)
    if group is not None:
        return group
    group = Group.__new__(Group)
    label = hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
    group.open(engine, ranks, GROUP_SCOPE if len(ranks) == engine.size else f"{GROUP_SCOPE}/{label}")
    # Groups hold the count of calls, so they last as long as the endpoint does.
    group = engine.groups.setdefault(ranks, group)
    if len(ranks) == engine.size:
        engine.everyone = group
    return group


cdef Call open_call(object endpoint, object peers, object timeout):
    cdef Engine engine = default_engine
    if endpoint is not None or engine is None or rt_engine_inert(engine.handle):
        engine = engine_of(make_default() if endpoint is None else endpoint)
    if peers is not None and hasattr(peers, "__next__"):
        peers = tuple(peers)
    cdef Group group
    try:
        group = find_group(engine, peers)
    except BaseException as error:
        # A bad group fails again. If it does not, a signal's handler raised, and the call counts.
        find_group(engine, peers).open_call(None).abandon(error)
        raise
    return group.open_call(timeout)


cdef int position_of(Call call, object root) except -1:
    if root is None:
        return 0
    rank = call.engine.rank_of(root)
    if rank not in call.group.ranks:
        raise ConfigError(f"the root, {call.engine.members.names[rank]}, is not in the group")
    return call.group.ranks.index(rank)


cdef object result_for(object out, tuple shape, object source):
    dtype = source.dtype.newbyteorder("=")
    if out is None:
        return np.empty(shape, dtype)
    target = operand_memory(out, True)
    if (tuple(target.shape), target.dtype.newbyteorder("=")) != (shape, dtype):
        raise TensorMismatchError(
            f"the result is {dtype.name} {shape}, but out is {target.dtype.name} {target.shape}")
    return out


cdef object add_with_result(Call call, rt_collective collective, object tensor, object out, op):
    """Returns `out`, or the new array that stands in for it."""
    source = operand_memory(tensor, False)
    cdef tuple shape = tuple(source.shape)
    cdef int size = call.group.size
    rows = None
    if collective == RT_ALL_GATHER:
        shape = (size, *shape)
    elif not shape:
        raise ConfigError("a 0-d tensor has no rows to share out")
    elif collective == RT_REDUCE_SCATTER:
        rows = [shape[0] // size + (index < shape[0] % size) for index in range(size)]
        shape = (rows[call.group.position], *shape[1:])
    elif shape[0] % size:
        raise ConfigError(
            f"{shape[0]} rows cannot be shared equally by {size} members; give a list of tensors")
    out = result_for(out, shape, source)
    call.add(collective, source if type(source) is np_ndarray else tensor, out, op, 0, rows)
    return out


cdef object add_tensor(Call call, rt_collective collective, tensor, out, op, root):
    """Returns where the result will be. None stands for the arrays that the call will return."""
    if collective == RT_ALL_TO_ALL_UNEVEN and not isinstance(out, (list, tuple, type(None))):
        raise TypeError("with a list of tensors, out must be a list too")
    if collective != RT_BARRIER and tensor is None:
        memory_of(tensor, False)
    if collective in (RT_ALL_GATHER, RT_REDUCE_SCATTER, RT_ALL_TO_ALL):
        return add_with_result(call, collective, tensor, out, op)
    call.add(collective, tensor, out, op, position_of(call, root))
    return out if collective == RT_ALL_TO_ALL_UNEVEN else tensor


cdef tuple add_tree(Call call, rt_collective collective, Tree tree, out, op, root):
    """Returns the tree's structure, and where each tensor's result will be."""
    cdef rt_tensor described
    if out is not None and type(out) is not Tree:
        raise TypeError("with a Tree, out must be a Tree too")
    cdef dict outs = {} if out is None else dict(fill_tree(&described, out, False)[1])
    cdef tuple kept = fill_tree(&described, tree, False)
    cdef bytes structure = (<Parts>kept[0]).structure
    names = [name for name, _ in kept[1]]
    if out is not None and list(outs) != names:
        odd = sorted(outs.keys() ^ names)[0]
        raise TensorMismatchError(f"only one of the tree and out has tree{odd:.200}")
    digest = hashlib.sha256("\n".join(names).encode()).hexdigest()[:16]
    call.agree(f"{text_at(rt_collective_name(collective))} of a Tree of {len(names)} tensors, "
               f"whose paths hash to {digest}")
    results = [add_tensor(call, collective, tensor, outs.get(name), op, root)
               for name, tensor in kept[1]]
    if collective == RT_BROADCAST:
        told = structure if position_of(call, root) == call.group.position else b""
        call.all_to_all([told] * call.group.size, None)
    return structure, results


cdef object run_tree(Call call, rt_collective collective, Tree tree, out, op, root):
    cdef bytes structure
    try:
        call.name = rt_collective_name(collective)
        structure, results = add_tree(call, collective, tree, out, op, root)
    except BaseException as error:
        call.abandon(error)
        raise
    call.start(True)
    if told := call.finish():
        structure = told[position_of(call, root)].tobytes()
    if not rt_structure_check(rt_bytes(structure, len(structure)), len(results)):
        raise TensorMismatchError("the root sent a malformed tree")
    return build_tree(rt_bytes(structure, len(structure)), results)


cdef object run(Call call, rt_collective collective, tensor, out, op, root):
    """The arguments are checked inside the call, so that the other members hear of a fault."""
    if type(tensor) is Tree:
        return run_tree(call, collective, tensor, out, op, root)
    try:
        result = add_tensor(call, collective, tensor, out, op, root)
    except BaseException as error:
        call.abandon(error)
        raise
    call.start(True)
    arrays = call.finish()
    return arrays if result is None else result


def all_reduce(tensor, op="sum", *, endpoint=None, group=None, timeout=None):
    """Replaces the tensor with the reduction of every member's, and returns it.

    `op` is "sum", "mean", "min", "max", "product", "and", "or" or "xor".
    """
    return run(open_call(endpoint, group, timeout), RT_ALL_REDUCE, tensor, None, op, None)


def reduce(tensor, op="sum", *, root=None, endpoint=None, group=None, timeout=None):
    """As `all_reduce`, but only the root's tensor changes. The root is by default the first."""
    return run(open_call(endpoint, group, timeout), RT_REDUCE, tensor, None, op, root)


def broadcast(tensor, root=None, *, endpoint=None, group=None, timeout=None):
    """Replaces the tensor with the root's, and returns it. The root is by default the first."""
    return run(open_call(endpoint, group, timeout), RT_BROADCAST, tensor, None, "sum", root)


def all_gather(tensor, *, out=None, endpoint=None, group=None, timeout=None):
    """Returns every member's tensor, stacked along a new first axis, in `out` or a NumPy array."""
    return run(open_call(endpoint, group, timeout), RT_ALL_GATHER, tensor, out, "sum", None)


def reduce_scatter(tensor, op="sum", *, out=None, endpoint=None, group=None, timeout=None):
    """Returns this member's rows of the reduction, as `numpy.array_split` would share them out."""
    return run(open_call(endpoint, group, timeout), RT_REDUCE_SCATTER, tensor, out, op, None)


def all_to_all(tensor, *, out=None, endpoint=None, group=None, timeout=None):
    """Sends each member an equal share of the rows, and returns the shares that they sent.

    Given a list with a tensor of any shape for each member, it returns such a list.
    """
    cdef bint listed = isinstance(tensor, (list, tuple))
    return run(open_call(endpoint, group, timeout),
               RT_ALL_TO_ALL_UNEVEN if listed else RT_ALL_TO_ALL, tensor, out, "sum", None)


def barrier(*, endpoint=None, group=None, timeout=None):
    """Returns once every member has called it."""
    run(open_call(endpoint, group, timeout), RT_BARRIER, None, None, "sum", None)
