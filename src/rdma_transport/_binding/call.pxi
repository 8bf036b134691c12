# A group, and one member's part in one call of it.

cdef extern from "rdma_transport_collective.h" nogil:
    ctypedef struct rt_group
    ctypedef struct rt_call

    ctypedef struct rt_group_member:
        int rank
        int host
        const char *name

    ctypedef struct rt_group_options:
        rt_bytes scope
        const rt_group_member *members
        int size
        int position
        int fan_out
        uint64_t small
        uint64_t segment

    ctypedef enum rt_collective:
        RT_BARRIER, RT_ALL_REDUCE, RT_REDUCE, RT_REDUCE_SCATTER, RT_BROADCAST, RT_ALL_GATHER
        RT_GATHER, RT_SCATTER, RT_ALL_TO_ALL, RT_ALL_TO_ALL_UNEVEN

    ctypedef enum rt_operator:
        RT_SUM, RT_OPERATORS

    ctypedef struct rt_operand:
        rt_part part
        uintptr_t stream

    ctypedef struct rt_operands:
        const rt_operand *items
        size_t count
        bint listed
        const uint64_t *rows

    ctypedef struct rt_request:
        rt_collective collective
        rt_operands inputs "in"
        rt_operands out
        rt_operator operation
        int root
        rt_bytes text
        uint64_t dtypes

    const char *rt_collective_name(rt_collective)
    const char *rt_operator_name(rt_operator)
    rt_group *rt_group_open(rt_engine *, const rt_group_options *)
    void rt_group_close(rt_group *)
    size_t rt_group_awaited(rt_group *, rt_item *, size_t capacity)
    rt_call *rt_call_open(rt_group *)
    rt_status rt_call_add(rt_call *, const rt_request *, rt_error *)
    void rt_call_start(rt_call *, double timeout, bint for_each_wait, bint awaited)
    void rt_call_abandon(rt_call *, rt_bytes reason)
    void rt_call_release(rt_call *)
    rt_transfer *rt_call_transfer(const rt_call *)
    uint64_t rt_call_number(const rt_call *)
    rt_transfer *rt_call_result(const rt_call *, size_t index)

# With its signature, a small tensor still goes as one message on shm and tcp. A segment is short
# enough to be reduced and passed on while it is in a cache.
GROUP_LIMITS = {"fan_out": 8, "small": 60 << 10, "segment": 512 << 10}

# By its prefix, the core drops a dead member's calls, which would pass for its successor's.
cdef str GROUP_SCOPE = "rdma_transport.collectives"
cdef dict operators = {text_at(rt_operator_name(<rt_operator>it)): it for it in range(RT_OPERATORS)}


cdef Engine engine_of(object endpoint):
    if not isinstance(endpoint, Scope) or type(endpoint) is Scope:
        raise ConfigError(f"endpoint must be an Endpoint, not {endpoint!r:.80}")
    return (<Scope>endpoint).live_engine()


cdef list ranks_of(Engine engine, object peers):
    if isinstance(peers, (str, bytes)) or not hasattr(peers, "__iter__"):
        raise ConfigError(f"a group must be a list of names or ranks, not {peers!r:.80}")
    return [engine.rank_of(peer) for peer in peers]


@cython.final
cdef class Group:
    """Members that make the same calls in the same order, which it counts.

    `members` are names or ranks, by default all, and a member's position is its index among them.
    `name` must be the same on all of them, and may not be used again on this endpoint.
    """

    cdef rt_group *handle
    cdef Engine engine
    cdef tuple ranks
    cdef readonly int size
    cdef readonly int position

    def __init__(self, endpoint, members=None, *, name):
        cdef Engine engine = engine_of(endpoint)
        if type(name) is not str or self.handle:
            raise ConfigError(f"a group's name must be text, not {name!r:.80}")
        ranks = range(engine.size) if members is None else ranks_of(engine, members)
        self.open(engine, tuple(ranks), f"{GROUP_SCOPE}:{name}")

    cdef int open(self, Engine engine, tuple ranks, str scope) except -1:
        names = [engine.members.names[rank] for rank in ranks]
        if len(set(ranks)) < len(ranks):
            raise ConfigError(f"the group names a member twice: {list_names(names)}")
        if engine.rank not in ranks:
            raise ConfigError(f"{engine.members.name} is not in the group [{list_names(names)}]")
        cdef rt_bytes label = utf8_of(scope, "a group's name")
        if label.length > RT_MAX_SCOPE:
            raise ConfigError(f"a group's name is {label.length - RT_MAX_SCOPE} bytes too long")
        self.engine, self.ranks = engine, ranks
        self.size, self.position = len(ranks), ranks.index(engine.rank)
        cdef cnp.ndarray table = np.empty(self.size * sizeof(rt_group_member), np.uint8)
        cdef rt_group_member *members = <rt_group_member *>cnp.PyArray_DATA(table)
        hosts = {}
        for index, rank in enumerate(ranks):
            host = hosts.setdefault(engine.hosts[rank] if engine.hosts else "", len(hosts))
            members[index] = rt_group_member(rank, host, utf8_of(names[index], "a name").data)
        cdef rt_group_options options = rt_group_options(
            label, members, self.size, self.position, GROUP_LIMITS["fan_out"],
            GROUP_LIMITS["small"], GROUP_LIMITS["segment"])
        self.handle = rt_group_open(engine.handle, &options)
        if not self.handle:
            raise OutOfMemoryError("no memory for a group")
        return 0

    def __dealloc__(self):
        rt_group_close(self.handle)

    def __repr__(self):
        return f"<Group of {list_names(self.names)}>"

    @property
    def names(self):
        """The members' names, by position."""
        return [self.engine.members.names[rank] for rank in self.ranks]

    def call(self, timeout=None, tracked=True):
        """Counts a call, to be filled in a `with` block. With `tracked`, autograd hears of writes."""
        cdef Call call = self.open_call(timeout)
        call.tracked = tracked
        return call

    cdef Call open_call(self, object timeout):
        cdef Call call = Call.__new__(Call, self)
        call.for_each_wait = timeout is None
        try:
            call.timeout = self.engine.timeout_of(timeout)
        except BaseException as error:
            call.abandon(error)
            raise
        return call


cdef void *keep_bytes(list kept, size_t size) except NULL:
    # Python shares the shortest strings of bytes.
    cdef bytes room = PyBytes_FromStringAndSize(NULL, size + 2)
    kept.append(room)
    return <char *>room


cdef object operand_memory(object tensor, bint writing):
    """As `memory_of`, whose errors speak of `recv`'s arguments."""
    try:
        return memory_of(tensor, writing)
    except TypeError as error:
        kind = type(tensor).__name__
        if isinstance(tensor, (list, tuple, Mapping)):
            raise TypeError(
                f"a collective takes one tensor here, not a {kind}; make a call for each, or give "
                "an rt.Tree to a blocking collective") from None
        if str(error).startswith("out is read-only"):
            raise TypeError(f"the result is written in place, and this {kind} is read-only; give "
                            "a writable array, such as np.array(value)") from None
        raise


@cython.final
@cython.no_gc_clear
cdef class Call:
    """Collectives that run in order, as one call. Leaving its `with` block starts it."""

    cdef rt_call *handle
    cdef rt_transfer *transfer
    cdef Group group
    # Held here too: a collection may clear the group first, and the handle needs its engine.
    cdef Engine engine
    cdef double timeout
    cdef bint for_each_wait
    cdef bint tracked
    cdef bint started  # or abandoned
    cdef bint dropped
    cdef const char *name
    # What keeps the tensors' memory in place. It is dropped by whoever first sees the call's end.
    cdef list kept
    # Of each all_to_all without `out`.
    cdef tuple own_parts
    cdef list blocks
    cdef object error
    cdef list callbacks
    # The engine holds a reference, and will announce the end.
    cdef bint watched
    cdef object __weakref__

    def __cinit__(self, Group group not None):
        if not group.handle:
            raise TypeError("the group was never initialised")
        self.group, self.engine, self.tracked = group, group.engine, True
        self.kept, self.own_parts = [], ()
        self.handle = rt_call_open(group.handle)
        if not self.handle:
            raise OutOfMemoryError("no memory for a collective")
        self.transfer = rt_call_transfer(self.handle)

    def __init__(self, group):
        raise TypeError("calls are made by Group.call")

    def __del__(self):
        if self.handle and not self.started:
            self.give_up(f"other|{self.engine.members.name}|{self.engine.members.name} never "
                         "started the call".encode())
        # It goes on, so the engine's thread keeps it and its tensors.
        if self.handle and self.status() == RT_PENDING:
            self.dropped = True
            self.watch()

    def __dealloc__(self):
        if self.handle:
            rt_call_release(self.handle)

    def __str__(self):
        return f"{text_at(self.name) or 'a collective'} (call {rt_call_number(self.handle)})"

    def __repr__(self):
        status = self.status()
        return f"<Call: {self}, {'pending' if status == RT_PENDING else 'failed' if status else 'done'}>"

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if kind is None:
            self.start(False)
        else:
            self.abandon(error)

    # ---- Collectives. A root is a position. ----

    def barrier(self):
        self.add(RT_BARRIER, None, None)

    def agree(self, str text not None):
        """A barrier that fails unless every member gives the same text."""
        self.add(RT_BARRIER, None, None, "sum", 0, None, None, text.replace("\0", " "))

    def all_reduce(self, tensor, op="sum"):
        self.add(RT_ALL_REDUCE, tensor, None, op)

    def reduce(self, tensor, op="sum", root=0):
        self.add(RT_REDUCE, tensor, None, op, root)

    def broadcast(self, tensor, root=0):
        self.add(RT_BROADCAST, tensor, None, "sum", root)

    def all_gather(self, tensor, out):
        self.add(RT_ALL_GATHER, tensor, out)

    def gather(self, tensor, out, root=0):
        self.add(RT_GATHER, tensor, out if root == self.group.position else None, "sum", root)

    def scatter(self, tensor, out, root=0):
        self.add(RT_SCATTER, tensor if root == self.group.position else None, out, "sum", root)

    def reduce_scatter(self, tensor, out, op="sum"):
        self.add(RT_REDUCE_SCATTER, tensor, out, op)

    def all_to_all(self, tensor, out, rows=None, out_rows=None):
        self.add(RT_ALL_TO_ALL_UNEVEN, tensor, out, "sum", 0, rows, out_rows)

    cdef int fill_operand(self, list kept, rt_operand *operand, tensor, bint writing) except -1:
        memory = operand_memory(tensor, writing)
        if writing and self.tracked:
            note_write(tensor, memory)
        part = describe_part(&operand.part, memory, writing)
        operand.stream = part[0].stream if type(part) is tuple else RT_ON_HOST
        kept.append(hold_part(part))
        return 0

    cdef int fill_operands(self, list kept, rt_operands *into, rt_operand *only, tensors, rows,
                           bint writing, bint may_be_listed) except -1:
        cdef uint64_t *counts
        into[0] = rt_operands(only, tensors is not None, False, NULL)
        if may_be_listed and isinstance(tensors, (list, tuple)):
            tensors = tuple(tensors)
            only = <rt_operand *>keep_bytes(kept, len(tensors) * sizeof(rt_operand))
            into[0] = rt_operands(only, len(tensors), True, NULL)
            for index in range(into.count):
                self.fill_operand(kept, &only[index], tensors[index], writing)
        elif tensors is not None:
            self.fill_operand(kept, only, tensors, writing)
        if rows is None:
            return 0
        rows = [operator.index(it) for it in rows]
        if into.listed or len(rows) != self.group.size or not 0 <= min(rows) <= max(rows) < 2**63:
            raise ConfigError(
                f"{rows!r:.200} does not split one tensor's rows among {self.group.size} members")
        into.rows = counts = <uint64_t *>keep_bytes(kept, len(rows) * sizeof(uint64_t))
        for index in range(len(rows)):
            counts[index] = rows[index]
        return 0

    cdef object make_own_part(self, object tensors):
        if not isinstance(tensors, (list, tuple)):
            raise TypeError("without out, all_to_all takes a list of tensors")
        own = np.empty(0)
        if len(tensors) == self.group.size:
            memory = memory_of(tensors[self.group.position], False)
            own = np.empty(memory.shape, memory.dtype.newbyteorder("="))
        self.own_parts += (own,)
        return own

    cdef int add(self, rt_collective collective, object tensor, object out, object op="sum",
                 object root=0, object rows=None, object out_rows=None, str text=None) except -1:
        if self.started:
            raise ConfigError("the call has been started or abandoned, so it takes no more")
        try:
            return self.describe(collective, tensor, out, op, root, rows, out_rows, text)
        except BaseException as error:
            self.abandon(error)
            raise

    cdef int describe(self, rt_collective collective, tensor, out, op, root, rows, out_rows,
                      str text) except -1:
        # Another thread may abandon the call whenever Python code runs.
        cdef list kept = self.kept
        cdef rt_request request
        cdef rt_operand only[2]
        cdef rt_error error
        self.name = self.name or rt_collective_name(collective)
        operation = operators.get(op) if isinstance(op, str) else None
        if operation is None:
            raise ConfigError(f"op must be one of {', '.join(operators)}, not {op!r:.80}")
        if not 0 <= operator.index(root) < self.group.size:
            raise ConfigError(f"the root must be from 0 to {self.group.size - 1}, not {root}")
        request.collective, request.operation, request.root = collective, operation, root
        request.text = rt_bytes(NULL, 0) if text is None else utf8_of(text, "a call's text")
        request.dtypes = 0
        if collective == RT_ALL_TO_ALL_UNEVEN and out is None:
            request.dtypes = numpy_mask
            out = self.make_own_part(tensor)
        cdef bint is_root = request.root == self.group.position
        cdef bint in_place = (collective == RT_ALL_REDUCE or (collective == RT_REDUCE and is_root)
                              or (collective == RT_BROADCAST and not is_root))
        self.fill_operands(kept, &request.inputs, &only[0], tensor, rows, in_place,
                           collective in (RT_REDUCE_SCATTER, RT_SCATTER, RT_ALL_TO_ALL_UNEVEN))
        self.fill_operands(kept, &request.out, &only[1], out, out_rows, True,
                           collective in (RT_ALL_GATHER, RT_GATHER, RT_ALL_TO_ALL_UNEVEN))
        if self.started:
            return 0
        cdef rt_status status = rt_call_add(self.handle, &request, &error)
        if status == RT_MISMATCH:
            raise TensorMismatchError(text_at(error.text))
        if status == RT_UNAVAILABLE:
            raise TypeError(text_at(error.text))
        return check(status, &error)

    # ---- Running ----

    cdef inline rt_status status(self) noexcept:
        return rt_transfer_status(self.transfer)

    cdef void start(self, bint awaited) noexcept:
        cdef void *gil
        self.started = True
        keep_gil(&gil)
        rt_call_start(self.handle, self.timeout, self.for_each_wait, awaited)
        retake_gil(&gil)

    cdef void give_up(self, bytes reason) noexcept:
        cdef rt_bytes text = rt_bytes(reason, len(reason))
        self.started = True
        with nogil:
            rt_call_abandon(self.handle, text)

    def abandon(self, error):
        """Fails it on every member, for this error. Any thread may do so."""
        reason = f"other|{self.engine.members.name}|{self.engine.members.name} gave up".encode()
        try:
            reason = _call_failures.reason_for(error, self.engine.members.name, RT_MAX_REASON)
        finally:
            self.give_up(reason)
        self.engine.note_abort()
        if self.status() != RT_PENDING:
            self.kept = None

    cdef int require_start(self) except -1:
        if not self.started:
            raise ConfigError("a call starts when its with block is left, and this one has not")
        return 0

    cdef bint wait_for(self, double seconds) except -1:
        cdef double started, waited, warn_after = self.engine.stall_warning
        self.require_start()
        if wait_a_slice(&self.transfer, 1, RT_UNTIL_ANY, False, seconds):
            return True
        started = monotonic() - min(seconds, SIGNAL_SLICE)
        while True:
            PyErr_CheckSignals()
            waited = monotonic() - started
            if waited >= seconds:
                return False
            if waited >= warn_after:
                self.engine.diagnosis.warn(self.awaited(), waited, str(self))
                warn_after = 2 * waited
            if wait_a_slice(&self.transfer, 1, RT_UNTIL_ANY, False, seconds - waited):
                return True

    cdef list awaited(self):
        cdef rt_item items[4]
        cdef size_t count
        with nogil:
            count = rt_group_awaited(self.group.handle, items, 4)
        return [subject_of(&items[index]) for index in range(count)]

    def wait(self, timeout=None):
        """Returns the arrays that came without `out`. A time-out or Ctrl-C leaves it running."""
        cdef double seconds = INFINITY if timeout is None else self.engine.timeout_of(timeout)
        if not self.wait_for(seconds):
            raise TransferTimeoutError(f"the wait for {self} timed out after {seconds:g} s")
        return self.collect()

    cpdef finish(self):
        """As `wait`, but an exception such as Ctrl-C abandons the call, and sees it end."""
        try:
            self.wait_for(INFINITY)
        except BaseException as error:
            try:
                self.abandon(error)
            finally:
                # The core cuts the link to a peer that does not let go of our memory in time.
                with nogil:
                    rt_wait(&self.transfer, 1, RT_UNTIL_ANY, INFINITY)
                self.kept = None
            raise
        return self.collect()

    def done(self):
        """Whether it has ended, either way."""
        cdef bint ended
        self.require_start()
        with nogil:
            ended = rt_wait(&self.transfer, 1, RT_UNTIL_ANY, 0)
        if ended:
            self.kept = None
        return ended

    def exception(self):
        """The error that it ended with. None if it succeeded or has not ended."""
        return self.failure() if self.done() else None

    def add_done_callback(self, fn):
        """Calls `fn(call)` on a thread of the library's once it has ended."""
        if not callable(fn):
            raise TypeError(f"a callback must be callable, and {fn!r:.80} is not")
        self.require_start()
        if self.callbacks is None:
            self.callbacks = []
        self.callbacks.append(fn)
        self.watch()

    cdef int watch(self) except -1:
        if self.watched:
            return 0
        self.watched = rt_cq_add(self.engine.endings, self.transfer, <void *>self)
        if self.watched:
            Py_INCREF(self)
        else:
            self.announce_end(operator.call)
        return 0

    cdef int announce_end(self, object submit) except -1:
        callbacks = self.callbacks
        self.callbacks = self.kept = None
        self.watched = False
        if self.dropped and self.status() not in (RT_OK, RT_CLOSED):
            logger.warning("%s, in a call that nobody waited for: %s", self.engine.members.name,
                           self.failure())
        if callbacks:
            submit(functools.partial(run_callbacks, self, callbacks))
        return 0

    # ---- The result ----

    cdef object failure(self):
        cdef rt_status status = self.status()
        if status == RT_OK or self.error is not None:
            return self.error
        detail = text_at(rt_transfer_detail(self.transfer))
        # Closing then waits until the abort has reached those who are not linked yet.
        if detail.endswith(f"(as {self.engine.members.name} found)"):
            self.engine.note_abort()
        self.error = _call_failures.error_from(
            endings.get(status, Ending.UNAVAILABLE), str(self), rt_call_number(self.handle),
            self.engine.diagnosis.closure() if status == RT_CLOSED else detail)
        return self.error

    cdef object collect(self):
        cdef Block block
        self.kept = None
        if self.status() != RT_OK:
            raise self.failure()
        if not self.own_parts:
            return []
        # Building arrays runs Python code, which another thread or an interrupt may cut into.
        if self.blocks is None:
            blocks = [Block.__new__(Block) for _ in range(len(self.own_parts) * (self.group.size - 1))]
            if self.blocks is None:
                self.blocks = blocks
                for index, block in enumerate(blocks):
                    block.region = rt_transfer_take(rt_call_result(self.handle, index))
        results = [build_result(rt_transfer_found(rt_call_result(self.handle, index)), block, None)
                   for index, block in enumerate(self.blocks)]
        for index, own in enumerate(self.own_parts):
            results.insert(index * self.group.size + self.group.position, own)
        return results
