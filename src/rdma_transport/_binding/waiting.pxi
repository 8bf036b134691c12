# Waits, in slices between which signals are checked and stalls are reported.

cdef double SIGNAL_SLICE = 0.1
cdef double ANSWER_SLICE = 0.005


cdef inline bint wait_a_slice(
    rt_transfer **handles, size_t count, rt_until until, bint buffering, double timeout
) noexcept:
    cdef void *gil
    cdef bint over
    keep_gil(&gil)
    if buffering:
        over = rt_buffer_send(handles[0], min(timeout, SIGNAL_SLICE))
    else:
        over = rt_wait(handles, count, until, min(timeout, SIGNAL_SLICE))
    retake_gil(&gil)
    return over


cdef tuple first_pending(object transfers, Engine engine):
    """The subjects of the first few that are pending, and how many more there are."""
    cdef list subjects = []
    cdef Py_ssize_t more = 0
    for transfer in transfers:
        if (<Transfer>transfer).status() != RT_PENDING or (<Transfer>transfer).engine is not engine:
            continue
        if len(subjects) < 4:
            subjects.append((<Transfer>transfer).subject())
        else:
            more += 1
    return subjects, more


cdef object timeout_error(object transfers, double timeout):
    cdef Engine engine = first_pending_engine(transfers)
    subjects, more = first_pending(transfers, engine)
    return engine.diagnosis.timeout(subjects, timeout, more)


cdef Engine first_pending_engine(object transfers):
    for transfer in transfers:
        if (<Transfer>transfer).status() == RT_PENDING:
            return (<Transfer>transfer).engine
    return (<Transfer>transfers[0]).engine


cdef int keep_waiting(
    object transfers, rt_transfer **handles, rt_until until, bint buffering, double timeout,
    bint cancelled = False
) except -1:
    """After a first slice that was not enough."""
    cdef Engine engine = first_pending_engine(transfers)
    cdef double started = monotonic() - min(timeout, SIGNAL_SLICE)
    cdef double warn_after = engine.stall_warning
    cdef double waited
    while True:
        PyErr_CheckSignals()
        waited = monotonic() - started
        if waited >= timeout:
            return False
        if waited >= warn_after:
            engine = first_pending_engine(transfers)
            subjects, more = first_pending(transfers, engine)
            engine.diagnosis.warn(subjects, waited, more=more)
            warn_after = 2 * waited
        if cancelled:
            (<Transfer>transfers[0]).end_if_stalled()
        if wait_a_slice(handles, len(transfers), until, buffering, timeout - waited):
            return True


cdef int wait_for_one(Transfer transfer, double timeout, bint buffering) except -1:
    if transfer.status() != RT_PENDING:
        return True
    if wait_a_slice(&transfer.handle, 1, RT_UNTIL_ANY, buffering, timeout):
        return True
    return keep_waiting((transfer,), &transfer.handle, RT_UNTIL_ANY, buffering, timeout)


cdef int wait_for_many(tuple transfers, rt_until until, double timeout) except -1:
    cdef size_t count = len(transfers)
    cdef rt_transfer **handles = <rt_transfer **>PyMem_Malloc(count * sizeof(rt_transfer *))
    if not handles:
        raise OutOfMemoryError("no memory to wait for so many transfers")
    try:
        for index in range(count):
            handles[index] = (<Transfer>transfers[index]).handle
        if wait_a_slice(handles, count, until, False, timeout):
            return True
        return keep_waiting(transfers, handles, until, False, timeout)
    finally:
        PyMem_Free(handles)


cdef int cut_links_of(tuple transfers) except -1:
    cdef Transfer transfer
    cdef rt_engine *engine
    cdef int peer
    for transfer in transfers:
        engine = transfer.engine.handle
        peer = rt_transfer_peer(transfer.handle)
        with nogil:
            if rt_transfer_status(transfer.handle) == RT_PENDING:
                rt_engine_drop(engine, peer, "a transfer with it was interrupted twice")
                rt_wait(&transfer.handle, 1, RT_UNTIL_ANY, INFINITY)
    return 0


cdef int withdraw(tuple transfers) except -1:
    """Cancels them and sees them end."""
    cdef Transfer transfer
    # Youngest first: an older receive must not pass its turn to one that is about to go too.
    for transfer in reversed(transfers):
        transfer.ask_to_end()
    try:
        for transfer in transfers:
            if transfer.status() == RT_PENDING:
                transfer.end_if_stalled()
            if not wait_a_slice(&transfer.handle, 1, RT_UNTIL_ANY, False, SIGNAL_SLICE):
                keep_waiting((transfer,), &transfer.handle, RT_UNTIL_ANY, False, INFINITY, True)
    except BaseException:
        # Only cutting the link frees memory that a payload is moving through.
        cut_links_of(transfers)
        raise
    return 0


def arrival_of(Transfer transfer):
    return rt_transfer_arrival(transfer.handle)


cdef int abandon(tuple transfers) except -1:
    """For a call that raises. Their memory is the caller's again, and no tensor is lost."""
    cdef Transfer transfer
    try:
        withdraw(transfers)
    finally:
        # Oldest first, since a receive that is waiting takes the first that is restored.
        for transfer in sorted(transfers, key=arrival_of):
            transfer.restore()
            transfer.let_go()
    return 0


cdef int time_out(tuple transfers, double timeout) except -1:
    """Withdraws them and raises, unless they get through after all."""
    error = timeout_error(transfers, timeout)
    for transfer in transfers:
        (<Transfer>transfer).mark_overdue()
    withdraw(transfers)
    for transfer in transfers:
        if (<Transfer>transfer).status() == RT_CANCELLED:
            raise error
    return 0


cdef Delivery finish(Transfer transfer, double timeout):
    """The result of a blocking call."""
    try:
        if not wait_for_one(transfer, timeout, transfer.sending):
            time_out((transfer,), timeout)
        if transfer.status() != RT_PENDING:
            return transfer.delivery(abandons=True)
    except BaseException:
        abandon((transfer,))
        raise
    # A send that is still pending has a copy of its own.
    transfer.borrowed = None
    return deliver((), None, abandons=False)


cdef tuple as_transfers(object transfers):
    cdef tuple listed = tuple(transfers)
    for transfer in listed:
        if type(transfer) is not Transfer:
            raise TypeError(f"only transfers can be waited for, and {transfer!r:.80} is not one")
    return listed


cdef int raise_first_failure(tuple transfers) except -1:
    cdef Transfer transfer
    for transfer in transfers:
        if transfer.status() != RT_OK and transfer.status() != RT_PENDING:
            transfer.hand_over()
    return 0


cpdef Delivery finish_all(transfers, timeout):
    """The results of `wait_all`."""
    cdef list started = []
    cdef Transfer transfer
    cdef double seconds = 0
    try:
        started.extend(transfers)
        if started and type(started[0]) is Transfer:
            seconds = (<Transfer>started[0]).engine.timeout_of(timeout)
    except (TypeError, ConfigError):
        raise
    except BaseException:
        abandon(tuple([it for it in started if type(it) is Transfer]))
        raise
    cdef tuple listed = as_transfers(started)
    if not listed:
        return deliver((), [], abandons=False)
    try:
        for transfer in listed:
            transfer.reclaim()
        raise_first_failure(listed)
        in_time = wait_for_many(listed, RT_UNTIL_ALL, seconds)
        raise_first_failure(listed)
        if not in_time:
            time_out(listed, seconds)
            raise_first_failure(listed)
        return deliver(listed, [transfer.value() for transfer in listed], abandons=True)
    except BaseException:
        abandon(listed)
        raise


def wait_any(transfers, timeout=None):
    """Returns one that has ended, either way. A time-out leaves them all pending."""
    cdef tuple listed = as_transfers(transfers)
    if not listed:
        raise ConfigError("wait_any needs at least one transfer")
    cdef Engine engine = (<Transfer>listed[0]).engine
    cdef double seconds = engine.timeout_of(timeout)
    wait_for_many(listed, RT_UNTIL_ANY, seconds)
    for transfer in listed:
        if (<Transfer>transfer).status() != RT_PENDING:
            PyErr_CheckSignals()
            (<Transfer>transfer).see()
            return transfer
    raise timeout_error(listed, seconds)
