# One send, receive or fetch, from the caller's side.
#
# What a receive got is its caller's only once a call has returned it. After its end, it is:
#
#   state      entered by                                        what it got
#   unseen     the end                                           is restored if the transfer is dropped
#   seen       done(), exception(), wait_any or a callback       is restored if a call on it raises,
#                                                                unless it is in `out`
#   collected  a call that returns the result or the error       is the caller's
#   restored   a call on it that raises anything else            is queued again; seeing reclaims it
#   forfeited  seeing it too late, or cancel() while restored    is another receive's

cdef object pending_result = object()


@cython.final
@cython.no_gc_clear
@cython.freelist(16)
cdef class Transfer:
    """A send, receive or fetch in progress. It keeps its tensor alive, and can be awaited."""

    cdef rt_transfer *handle
    # Held here too: a collection may clear the scope first, and the handle needs its engine.
    cdef Engine engine
    cdef Scope scope
    cdef bint sending
    cdef object text
    # The guest that the call named, whose rank stays its own while this refers to it.
    cdef object guest
    cdef object borrowed
    cdef object out
    # Of a fetch, and otherwise None: each source's rank, and its guest or None.
    cdef list sources
    # Of an `out` that is a tree: its tensors in the order of their names, or a fetch's pairs.
    cdef list leaves
    # The torch tensors of an irecv's `out`, which a graph may come to use before they are filled.
    cdef tuple written
    cdef object framework
    cdef Block block
    cdef object outcome
    cdef object error
    cdef list callbacks
    # What asyncio has to be told, as (its loop, a function to call there).
    cdef list wakers
    # The engine holds a reference, and will announce the end.
    cdef bint watched
    # It is in a CompletionQueue.
    cdef bint queued
    cdef bint seen
    cdef bint collected
    # The id under which what it got is queued again, or 0.
    cdef uint64_t restored
    cdef bint forfeited
    cdef readonly object key
    cdef object given_step
    cdef object __weakref__

    def __init__(self):
        raise TypeError("transfers are made by isend, irecv and ifetch")

    def __dealloc__(self):
        if not self.handle:
            return
        if self.out is None and self.sources is not None:
            rt_cancel_forced(self.handle)
        if self.out is None and not self.seen and self.is_restorable():
            # Nobody is left who could ask for the result.
            rt_cancel_forced(self.handle)
            if rt_transfer_can_restore(self.handle):
                rt_transfer_restore(self.handle, self.payload())
        if self.borrowed is not None and rt_transfer_status(self.handle) == RT_PENDING:
            # The transfer goes on, so the engine's thread takes over the tensor.
            if rt_cq_add(self.engine.endings, self.handle, <void *>self.borrowed):
                Py_INCREF(self.borrowed)
        rt_transfer_release(self.handle)

    def __repr__(self):
        state = endings.get(self.status(), "done" if self.status() == RT_OK else "pending")
        return f"<Transfer: {self.engine.diagnosis.name(self.subject())}, {state}>"

    @property
    def step(self):
        """As given. For a fetch, the version that it got, and None until then."""
        if self.sources is not None and self.handle and self.status() == RT_OK:
            return rt_fetch_result(self.handle).step
        return self.given_step

    @property
    def peer(self):
        """The member's or guest's name. None for a receive from anyone that has not matched."""
        return self.engine.diagnosis.peer_name(self.subject())

    wait = _delivery.wait
    result = _delivery.result

    def _wait(self, timeout):
        cdef double seconds = self.engine.timeout_of(timeout)
        if not wait_for_one(self, seconds, False):
            raise timeout_error((self,), seconds)
        return self.delivery(abandons=False)

    def done(self):
        """Whether it has ended, either way."""
        if not self.poll():
            return False
        self.see()
        return True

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
        if self.restored:
            self.restored, self.forfeited = 0, True
        self.let_go()
        return self.status() == RT_CANCELLED

    def cancelled(self):
        """Whether it has ended as cancelled at this end."""
        return self.done() and self.status() == RT_CANCELLED

    def add_done_callback(self, fn):
        """Calls `fn(transfer)` on a thread of the library's once it has ended."""
        if not callable(fn):
            raise TypeError(f"a callback must be callable, and {fn!r:.80} is not")
        if loop := _awaiting.loop_of_callback(fn):
            self._add_waker(loop, fn)
            return
        if self.callbacks is None:
            self.callbacks = []
        self.callbacks.append(fn)
        self.watch()

    def remove_done_callback(self, fn):
        """Takes back `add_done_callback(fn)`. Returns how many calls it has prevented."""
        callbacks, wakers = self.callbacks or [], self.wakers or []
        self.callbacks = [it for it in callbacks if it != fn]
        self.wakers = [it for it in wakers if it[1] != fn]
        return len(callbacks) - len(self.callbacks) + len(wakers) - len(self.wakers)

    def __await__(self):
        cdef Engine engine = self.engine
        return _awaiting.wait(self, engine.diagnosis, engine.timeout,
                              engine.stall_warning).__await__()

    # ---- For _awaiting ----

    def _subject(self):
        return self.subject()

    def _has_ended(self):
        return self.poll()

    def _add_waker(self, loop, fn):
        if self.wakers is None:
            self.wakers = []
        self.wakers.append((loop, fn))
        self.watch()

    def _mark_overdue(self):
        self.mark_overdue()

    def _urge_end(self):
        """One step of withdrawing, which does not wait."""
        self.ask_to_end()
        self.end_if_stalled()

    def _peek(self):
        """For one that has ended. Its result, which is not the caller's until `_hand_over`."""
        self.reclaim()
        return self.value() if self.status() == RT_OK else self.hand_over()

    def _hand_over(self):
        self.see()
        self.collected = True

    def _withdraw(self):
        abandon((self,))

    def _was_cancelled(self):
        return self.status() == RT_CANCELLED

    # ---- State ----

    cdef inline rt_status status(self) noexcept:
        return RT_CANCELLED if self.forfeited else rt_transfer_status(self.handle)

    cdef bint poll(self) noexcept:
        with nogil:
            return rt_wait(&self.handle, 1, RT_UNTIL_ANY, 0)

    cdef inline void let_go(self) noexcept:
        """An export of a buffer stops its owner from resizing it, so it ends with the transfer."""
        if self.status() != RT_PENDING:
            self.borrowed = None

    cdef inline void see(self) noexcept:
        """The caller is about to learn that it has ended."""
        self.reclaim()
        if self.written and not self.seen:
            note_written(self.written)
        self.seen = True
        self.borrowed = None

    cdef rt_status ask_to_end(self) noexcept:
        with nogil:
            return rt_cancel(self.handle)

    cdef void mark_overdue(self) noexcept:
        with nogil:
            rt_transfer_mark_overdue(self.handle)

    cdef void end_if_stalled(self) noexcept:
        with nogil:
            rt_cancel_stalled(self.handle)

    cdef object subject(self):
        return self.subject_with(rt_transfer_peer(self.handle))

    cdef object subject_with(self, int peer):
        if self.sources is not None:
            return fetch_subject(self, peer)
        return Subject("send" if self.sending else "recv", self.scope.label, self.text, self.step,
                       None if peer == RT_ANY_PEER else peer, 0.0,
                       "" if self.guest is None else self.guest.name)

    cdef uint64_t choose_framework(self, framework, device) except? 0:
        """Returns the dtypes that a result may have."""
        if device is None and (framework is "numpy" or framework == "numpy"):
            return numpy_mask
        self.framework = _frameworks.find(framework, device)
        return mask_of(self.framework.dtypes())

    cdef object refusal(self, int peer, rt_status status, rt_error *error):
        """For one that could not begin."""
        if status != RT_GPU_FAILED:
            return refusal(status, error)
        return self.engine.diagnosis.failure(self.subject_with(peer), Ending.GPU_FAILED,
                                             text_at(error.text), found=None, out=None,
                                             framework=None)

    # ---- Callbacks ----

    cdef int watch(self) except -1:
        if self.watched:
            return 0
        self.watched = rt_cq_add(self.engine.endings, self.handle, <void *>self)
        if self.watched:
            Py_INCREF(self)
        else:
            self.announce_end(operator.call)
        return 0

    cdef int announce_end(self, object submit) except -1:
        wakers, callbacks = self.wakers, self.callbacks
        self.wakers = self.callbacks = None
        self.watched = False
        for loop, waker in wakers or ():
            _awaiting.wake(loop, waker, self)
        if callbacks:
            self.see()
            submit(functools.partial(run_callbacks, self, callbacks))
        return 0

    # ---- The result ----

    cdef object failure(self):
        cdef rt_status status = self.status()
        if status == RT_OK or status == RT_PENDING:
            return None
        if self.error is None and self.sources is not None:
            self.error = self.engine.diagnosis.fetch_failure(
                self.subject(), endings.get(status), fetch_detail(self), self.framework)
        elif self.error is None:
            self.error = self.engine.diagnosis.failure(
                self.subject(),
                endings[status],
                text_at(rt_transfer_detail(self.handle)),
                found=outline(rt_transfer_found(self.handle)),
                out=outline(rt_transfer_description(self.handle)),
                framework=self.framework,
            )
        return self.error

    cdef rt_region *payload(self) except? NULL:
        """Of a receive without `out`. NULL if it has not succeeded."""
        if self.block is None and rt_transfer_status(self.handle) == RT_OK:
            self.block = Block.__new__(Block)
            self.block.region = rt_transfer_take(self.handle)
        return NULL if self.block is None else self.block.region

    cdef object value(self):
        """For one that has succeeded."""
        if self.sending:
            return None
        cdef rt_bytes found = rt_transfer_found(self.handle)
        if self.sources is None and self.out is not None and not (
                found.length and found.data[0] == RT_TREE):
            return DEAD if found.length else self.out
        if self.outcome is pending_result:
            if self.sources is not None:
                outcome = build_fetched(self)
            elif self.out is not None:
                outcome = build_tree(structure_of(found), self.leaves)
            else:
                self.payload()
                convert = None if self.framework is None else self.framework.convert
                outcome = build_result(found, self.block, convert)
            # Converting lets go of the GIL, so another thread may have got here first.
            if self.outcome is pending_result:
                self.outcome = outcome
        return self.outcome

    cdef inline int hand_over(self) except -1:
        """The result or the error is the caller's from here on."""
        self.see()
        self.collected = True
        if self.status() != RT_OK:
            raise self.failure()
        return 0

    cdef Delivery delivery(self, bint abandons):
        """For one that has ended."""
        return deliver((self,), self.value() if self.status() == RT_OK else None, abandons)

    cdef inline void reclaim(self) noexcept:
        if self.restored:
            self.forfeited = not rt_transfer_reclaim(self.handle, self.restored)
            self.restored = 0

    cdef bint is_restorable(self) noexcept:
        """Once the caller knows that `out` is filled, the tensor is delivered."""
        return not (self.sending or self.collected or self.restored or self.forfeited
                    or self.sources is not None
                    or (self.out is not None and self.borrowed is None))

    cdef int restore(self) except -1:
        """Offers what it got to the next receive."""
        cdef Block copy = Block.__new__(Block)
        cdef bint succeeded = self.status() == RT_OK
        if not (self.is_restorable() and rt_transfer_can_restore(self.handle)):
            return 0
        if succeeded and self.out is not None:
            borrowed = self.borrowed
            with nogil:
                copy.region = rt_transfer_copy_out(self.handle)
            del borrowed
            if not self.is_restorable():
                return 0
        cdef rt_region *payload = self.payload() if self.out is None else copy.region
        if payload or not succeeded:
            self.restored = rt_transfer_restore(self.handle, payload)
        if not self.restored:
            logger.warning("%r ended too late for its caller, and what it got could not be kept "
                           "for the next receive", self)
        return 0


def run_callbacks(ended, list callbacks):
    for callback in callbacks:
        try:
            callback(ended)
        except BaseException:
            logger.exception("a callback of %r failed", ended)
