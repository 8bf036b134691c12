# A queue that gives back transfers as they end.

cdef enum:
    COMPLETION_BATCH = 64


@cython.final
@cython.no_gc_clear
cdef class CompletionQueue:
    """Gives back the transfers that are added to it, in the order in which they end."""

    cdef rt_cq *handle
    cdef Engine engine
    # The transfers that no wait has returned, oldest first, by address. That is their context.
    cdef dict transfers
    # Those of them that have left the core's queue. They stay here if a wait raises.
    cdef list ended
    cdef bint woken
    cdef bint closed
    cdef object __weakref__

    def __init__(self):
        raise TypeError("completion queues are made by Endpoint.completion_queue")

    def __del__(self):
        if self.transfers:
            self.forget_all()

    def __dealloc__(self):
        if self.handle:
            rt_cq_close(self.handle)

    def __repr__(self):
        state = "closed" if self.closed else f"{len(self.transfers)} transfers"
        return f"<CompletionQueue of {self.engine.members.name}: {state}>"

    def __len__(self):
        """How many transfers have been added and not yet returned."""
        return len(self.transfers)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.close()

    def add(self, transfer):
        """Keeps the transfer until a wait returns it. It may have ended already."""
        if type(transfer) is not Transfer:
            raise TypeError(f"only transfers can be added, and {transfer!r:.80} is not one")
        cdef Transfer added = transfer
        cdef void *gil
        if self.closed:
            raise ConfigError("the completion queue is closed")
        if added.engine is not self.engine:
            raise ConfigError(
                f"{added!r} is of another endpoint than this completion queue; "
                "use that endpoint's own queue, or wait_any")
        if added.queued:
            which = "this" if <uintptr_t><void *>added in self.transfers else "another"
            raise ConfigError(f"{added!r} is in {which} completion queue already")
        self.transfers[<uintptr_t><void *>added] = added
        added.queued = True
        keep_gil(&gil)
        cdef bint accepted = rt_cq_add(self.handle, added.handle, <void *>added)
        retake_gil(&gil)
        if not accepted and not self.closed:
            # The endpoint is closed, so the transfer has ended.
            self.ended.append(added)

    wait = _delivery.wait_on_queue

    def _wait(self, timeout):
        cdef double seconds = self.engine.timeout_of(timeout)
        cdef double warn_after = self.engine.stall_warning
        cdef double started = monotonic()
        cdef double waited = 0
        cdef bint more_can_end
        while True:
            more_can_end = self.gather(min(seconds - waited, SIGNAL_SLICE))
            PyErr_CheckSignals()
            if self.closed:
                # The core wakes one waiter, and each passes it on.
                self.wake_core()
                raise TransferCancelledError("the completion queue is closed")
            if self.ended or self.woken:
                return self.take_batch()
            if not more_can_end:
                raise TransferCancelledError(
                    f"the completion queue is empty, and {self.engine.diagnosis.closure()}")
            waited = monotonic() - started
            if waited >= seconds:
                raise self.timeout_error(seconds)
            if waited >= warn_after:
                self.warn_of_stall(waited)
                warn_after = 2 * waited

    def wake(self):
        """Makes one wait return at once: the one that is under way, or else the next."""
        self.woken = True
        self.wake_core()

    def close(self):
        """Withdraws the transfers that are still in it, and sees them end. No tensor is lost."""
        cdef Transfer transfer
        if self.closed:
            return
        self.closed = True
        unseen = tuple([transfer for transfer in self.forget_all() if not transfer.seen])
        try:
            abandon(unseen)
        finally:
            # The core frees no transfer while it is queued.
            self.gather(0)
            self.wake_core()

    cdef int gather(self, double timeout) except -1:
        """Moves all that the core has queued to `ended`. False if it will never queue more."""
        cdef void *contexts[COMPLETION_BATCH]
        cdef int count = COMPLETION_BATCH
        cdef void *gil
        while count == COMPLETION_BATCH:
            if self.ended or self.woken or self.closed:
                timeout = 0
            keep_gil(&gil)
            count = rt_cq_wait(self.handle, contexts, COMPLETION_BATCH, timeout)
            retake_gil(&gil)
            if not self.closed:
                for index in range(count):
                    self.ended.append(<object>contexts[index])
        return count >= 0

    cdef Batch take_batch(self):
        cdef Batch batch = Batch.__new__(Batch)
        batch.queue, batch.ended, batch.woken = self, self.ended, self.woken
        self.ended, self.woken = [], False
        return batch

    cdef list forget_all(self):
        """Returns the transfers, which may now be added to other queues."""
        cdef Transfer transfer
        cdef list transfers = list(self.transfers.values())
        self.closed = True
        self.transfers.clear()
        self.ended.clear()
        for transfer in transfers:
            transfer.queued = False
        return transfers

    cdef void wake_core(self) noexcept:
        cdef void *gil
        keep_gil(&gil)
        rt_cq_wake(self.handle)
        retake_gil(&gil)

    cdef object timeout_error(self, double seconds):
        if self.transfers:
            return timeout_error(tuple(self.transfers.values()), seconds)
        return TransferTimeoutError(
            f"the wait timed out after {seconds:g} s: the completion queue is empty")

    cdef int warn_of_stall(self, double waited) except -1:
        if self.transfers:
            subjects, more = first_pending(tuple(self.transfers.values()), self.engine)
            self.engine.diagnosis.warn(subjects, waited, more=more)
        else:
            logger.warning("%s has waited %.3g s on an empty completion queue",
                           self.engine.members.name, waited)
        return 0


@cython.final
@cython.no_gc
cdef class Batch:
    """A queue's counterpart of `Delivery`. Unless it is handed over, it goes back to the queue."""

    cdef CompletionQueue queue
    cdef list ended
    cdef bint woken

    def __dealloc__(self):
        if self.queue is not None and not self.queue.closed:
            self.queue.ended[:0] = self.ended
            self.queue.woken |= self.woken

    @property
    def handed_over(self):
        cdef Transfer transfer
        cdef CompletionQueue queue = self.queue
        if queue is None or queue.closed:
            raise TransferCancelledError("the completion queue is closed")
        self.queue = None
        for transfer in self.ended:
            del queue.transfers[<uintptr_t><void *>transfer]
            transfer.queued = False
        for transfer in self.ended:
            # A result stays unseen, so that it is restored if the caller never gets to it.
            if transfer.sending or transfer.out is not None:
                transfer.see()
        return self.ended


def open_completion_queue(Engine engine not None):
    cdef CompletionQueue queue = CompletionQueue.__new__(CompletionQueue)
    queue.engine = engine
    queue.transfers = {}
    queue.ended = []
    queue.handle = rt_cq_open(engine.handle, False)
    if not queue.handle:
        raise OutOfMemoryError("no memory for a completion queue")
    return queue
