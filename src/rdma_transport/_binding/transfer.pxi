# One send or receive, from the caller's side.

cdef object pending_result = object()
# Conversion to a framework's tensor may let go of the GIL.
cdef object converting = threading.RLock()


@cython.final
@cython.no_gc_clear
@cython.freelist(16)
cdef class Transfer:
    """A send or receive in progress. It keeps its tensor alive, and can be awaited."""

    cdef rt_transfer *handle
    # Held here too: a collection may clear the scope first, and the handle needs its engine.
    cdef Engine engine
    cdef Scope scope
    cdef bint sending
    cdef object text
    cdef object borrowed
    cdef object out
    cdef object framework
    cdef Block block
    cdef object outcome
    cdef object error
    cdef list callbacks
    cdef readonly object key
    cdef readonly object step
    cdef object __weakref__

    def __init__(self):
        raise TypeError("transfers are made by isend and irecv")

    def __dealloc__(self):
        if not self.handle:
            return
        if self.borrowed is not None and rt_transfer_status(self.handle) == RT_PENDING:
            # The transfer goes on, so the engine's thread takes over the tensor.
            if rt_transfer_notify(self.handle, <void *>self.borrowed):
                Py_INCREF(self.borrowed)
        rt_transfer_release(self.handle)

    def __repr__(self):
        state = endings.get(self.status(), "done" if self.status() == RT_OK else "pending")
        return f"<Transfer: {self.engine.diagnosis.name(self.subject())}, {state}>"

    @property
    def peer(self):
        """The other member's name. None for a receive from anyone that has not matched."""
        rank = self.subject().peer
        return None if rank is None else self.engine.members.names[rank]

    def wait(self, timeout=None):
        """Returns the result, or raises the failure. A time-out leaves the transfer pending."""
        cdef double seconds = self.engine.timeout_of(timeout)
        if not wait_for_one(self, seconds, False):
            raise self.engine.diagnosis.timeout([self.subject()], seconds)
        return self.result()

    def done(self):
        """Whether it has ended, either way."""
        cdef bint ended
        with nogil:
            ended = rt_wait(&self.handle, 1, RT_UNTIL_ANY, 0)
        self.let_go()
        return ended

    def exception(self):
        """The error that it ended with. None if it succeeded or has not ended."""
        return self.failure() if self.done() else None

    def cancel(self):
        """Withdraws it unless its payload is already moving. True if it ended as cancelled."""
        # Memory that the peer may write to is ours again only once the peer has answered.
        cdef rt_status outcome = self.ask_to_end()
        while outcome == RT_PENDING:
            with nogil:
                rt_wait(&self.handle, 1, RT_UNTIL_ANY, ANSWER_SLICE)
            PyErr_CheckSignals()
            outcome = self.ask_to_end()
        if outcome == RT_CANCELLED:
            wait_for_one(self, INFINITY, False)
        self.let_go()
        return self.status() == RT_CANCELLED

    def add_done_callback(self, fn):
        """Calls `fn(transfer)` on a thread of the library's once it has ended."""
        if not callable(fn):
            raise TypeError(f"a callback must be callable, and {fn!r:.80} is not")
        if self.callbacks is not None:
            self.callbacks.append(fn)
            return
        self.callbacks = [fn]
        if rt_transfer_notify(self.handle, <void *>self):
            Py_INCREF(self)
        else:
            self.run_callbacks()

    def __await__(self):
        cdef Engine engine = self.engine
        return _awaiting.wait(self, engine.diagnosis, self._subject, engine.timeout,
                              engine.stall_warning).__await__()

    def _subject(self):
        return self.subject()

    cdef inline rt_status status(self) noexcept:
        return rt_transfer_status(self.handle)

    cdef inline void let_go(self) noexcept:
        """An export of a buffer stops its owner from resizing it, so it ends with the transfer."""
        if self.status() != RT_PENDING:
            self.borrowed = None

    cdef rt_status ask_to_end(self) noexcept:
        with nogil:
            return rt_cancel(self.handle)

    cdef object subject(self):
        return self.subject_with(rt_transfer_peer(self.handle))

    cdef object subject_with(self, int peer):
        return Subject("send" if self.sending else "recv", self.scope.label, self.text, self.step,
                       None if peer == RT_ANY_PEER else peer)

    cdef object refusal(self, int peer, rt_status status, rt_error *error):
        """For one that could not begin."""
        if status != RT_GPU_FAILED:
            return refusal(status, error)
        return self.engine.diagnosis.failure(self.subject_with(peer), Ending.GPU_FAILED,
                                             text_at(error.text), found=None, out=None,
                                             framework=None)

    cdef int run_callbacks(self) except -1:
        callbacks, self.callbacks = self.callbacks, None
        self.let_go()
        for callback in callbacks:
            try:
                callback(self)
            except BaseException:
                logger.exception("a callback of %r failed", self)
        return 0

    cdef object failure(self):
        cdef rt_status status = self.status()
        if status == RT_OK or status == RT_PENDING:
            return None
        if self.error is None:
            self.error = self.engine.diagnosis.failure(
                self.subject(),
                endings[status],
                text_at(rt_transfer_detail(self.handle)),
                found=outline(rt_transfer_found(self.handle)),
                out=outline(rt_transfer_description(self.handle)),
                framework=self.framework,
            )
        return self.error

    cdef object build(self, object convert):
        if self.outcome is pending_result:
            if self.block is None:
                self.block = Block.__new__(Block)
                self.block.region = rt_transfer_take(self.handle)
            outcome = build_result(rt_transfer_found(self.handle), self.block, convert)
            # Another thread may have got here first, during a garbage collection.
            if self.outcome is pending_result:
                self.outcome = outcome
        return self.outcome

    cdef object result(self):
        """For a transfer that has ended."""
        self.borrowed = None
        if self.status() != RT_OK:
            raise self.failure()
        if self.sending:
            return None
        if self.out is not None:
            return DEAD if rt_transfer_found(self.handle).length else self.out
        if self.framework is None:
            return self.build(None)
        with converting:
            return self.build(self.framework.convert)
