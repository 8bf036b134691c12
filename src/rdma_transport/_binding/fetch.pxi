# Starts a fetch as a Transfer, and builds its result.

cdef extern from "rdma_transport_publish.h" nogil:
    ctypedef struct rt_fetched_tree:
        rt_bytes description
        const uint32_t *twins

    ctypedef struct rt_fetched:
        uint64_t step
        rt_form form
        rt_bytes description
        size_t tree_count
        const rt_fetched_tree *trees
        rt_bytes name

    rt_transfer *rt_fetch(rt_fetcher *, const rt_key *, const int *sources, size_t count,
                          const rt_value *out, uint64_t allowed, rt_status *, rt_error *)
    bint rt_fetch_explain(rt_transfer *, rt_error *)
    const rt_fetched *rt_fetch_result(const rt_transfer *)

# However short its time-out, a fetch waits this long for its sources to say what they have.
cdef double ANSWER_TIME = 0.5


cdef str text_key(object key):
    if not isinstance(key, str):
        raise ConfigError(f"the key of a publication must be text, not {key!r:.80}")
    return str.__str__(key)


cdef list find_sources(Engine engine, object src):
    """(rank, guest or None) for each."""
    cdef list sources = []
    cdef set seen = set()
    listed = hasattr(src, "__iter__") and not isinstance(src, (str, bytes))
    for peer in src if listed and getattr(src, "ndim", 1) else (src,):
        if peer is None:
            raise ConfigError("a fetch needs a src: a peer, or a list of peers that hold shards")
        guest = engine.guest_of(peer, False)
        source = (engine.rank_of(peer) if guest is None else guest.rank, guest)
        if source in seen:
            raise ConfigError(f"src names {engine.members.identify(peer)} twice")
        seen.add(source)
        sources.append(source)
    if not sources:
        raise ConfigError("a fetch needs a src, and this list is empty")
    return sources


cdef object step_after(object newer_than):
    """-1 is what a loop starts with before it has any version."""
    if newer_than is None or (type(newer_than) is int and newer_than == -1):
        return None
    step = _arguments.check_step(newer_than)
    if step == 2**64 - 1:
        raise ConfigError("no step is newer than 2**64 - 1")
    return step + 1


cdef Transfer start_fetch(Scope scope, key, src, newer_than, out, framework, device):
    cdef Transfer transfer = Transfer.__new__(Transfer)
    cdef Engine engine = scope.live_engine()
    cdef Value target
    cdef const rt_value *described = NULL
    cdef rt_key name
    cdef rt_status status
    cdef rt_error error
    transfer.engine, transfer.scope, transfer.outcome = engine, scope, pending_result
    transfer.key, transfer.text = key, text_key(key)
    scope.fill_key(transfer.text, step_after(newer_than), &name)
    transfer.sources = find_sources(engine, src)
    cdef uint64_t allowed = transfer.choose_framework(framework, device)
    if out is not None:
        target = Value(out, True)
        described = &target.described
        transfer.out, transfer.borrowed = out, target.kept
        transfer.written = torch_parts(out, [it._tensor if type(it) is shard_type else it
                                             for _, it in target.leaves])
        if described.tensor.form == RT_TREE:
            transfer.leaves = list(target.leaves)
    cdef cnp.ndarray ranks = np.array([rank for rank, _ in transfer.sources], np.intc)
    cdef const int *sources = <const int *>cnp.PyArray_DATA(ranks)
    cdef size_t count = len(ranks)
    with nogil:
        transfer.handle = rt_fetch(engine.fetcher, &name, sources, count, described, allowed,
                                   &status, &error)
    if not transfer.handle:
        raise transfer.refusal(sources[0], status, &error)
    return transfer


cdef object finish_fetch(Transfer transfer, double timeout):
    cdef rt_error explanation
    cdef double until = monotonic() + ANSWER_TIME
    try:
        while (timeout < ANSWER_TIME and monotonic() < until
               and not wait_a_slice(&transfer.handle, 1, RT_UNTIL_ANY, False, 1e-4)
               and not rt_fetch_explain(transfer.handle, &explanation)):
            PyErr_CheckSignals()
    except BaseException:
        abandon((transfer,))
        raise
    return finish(transfer, timeout).hand_over()


cdef object fetch_subject(Transfer transfer, int peer):
    cdef rt_error explanation
    explained = transfer.handle != NULL and rt_fetch_explain(transfer.handle, &explanation)
    guest = next((guest for rank, guest in transfer.sources if rank == peer), None)
    return Subject("fetch", transfer.scope.label, transfer.text, transfer.step, peer, 0.0,
                   "" if guest is None else guest.name,
                   text_at(explanation.text) if explained else "")


cdef str fetch_detail(Transfer transfer):
    detail = text_at(rt_transfer_detail(transfer.handle))
    if transfer.status() != RT_MISMATCH:
        return detail
    cdef const rt_fetched *result = rt_fetch_result(transfer.handle)
    name = text_of(result.name)
    if not name:
        return f"the value {detail}"
    return f"tree{name:.300} {detail}" if result.form == RT_TREE else f"{name!r:.300} {detail}"


def merge_trees(object first, object second):
    """Where both have a value, the first one's counts."""
    if type(first) is dict and type(second) is dict:
        for key, value in second.items():
            first[key] = merge_trees(first.get(key), value)
    elif type(first) in (list, tuple) and type(second) is type(first):
        return type(first)([merge_trees(*pair) for pair in itertools.zip_longest(first, second)])
    elif first is not None and second is not None:
        if {type(first), type(second)} & {dict, list, tuple}:
            raise TensorMismatchError(f"the sources' trees differ: one has a "
                                      f"{type(first).__name__} where another has a "
                                      f"{type(second).__name__}")
    return second if first is None else first


cdef object build_fetched_tree(const rt_fetched_tree *tree, dict tensors, bint whole):
    """In a `whole` result, a tensor that did not travel is its twin."""
    cdef rt_reader reader
    rt_reader_open(&reader, tree.description)
    cdef list found = [None] * <Py_ssize_t>reader.count
    while rt_reader_next(&reader):
        found[reader.position] = tensors.get(text_of(reader.part.name))
    for position in range(reader.count if whole else 0):
        if found[position] is None:
            found[position] = found[tree.twins[position]]
    return build_tree(reader.structure, found)


cdef object build_fetched(Transfer transfer):
    cdef const rt_fetched *result = rt_fetch_result(transfer.handle)
    if result.form == RT_DEAD:
        return DEAD
    if transfer.out is None:
        transfer.payload()
        convert = None if transfer.framework is None else transfer.framework.convert
        value = build_result(result.description, transfer.block, convert)
    else:
        value = dict(transfer.leaves) if result.form == RT_TREE else transfer.out
    if result.form != RT_TREE:
        return value
    trees = [build_fetched_tree(&result.trees[index], value, transfer.out is None)
             for index in range(result.tree_count)]
    return functools.reduce(merge_trees, trees)
