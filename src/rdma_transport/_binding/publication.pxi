# One published version, from its publisher's side.

cdef extern from "rdma_transport_publish.h" nogil:
    rt_transfer *rt_publish(rt_publisher *, rt_key *, const rt_value *, rt_status *, rt_error *)
    void rt_unpublish(rt_transfer *, double timeout)

cdef object snapshot_numbers = itertools.count()


@cython.final
@cython.no_gc_clear
cdef class Publication:
    """A version that readers can fetch until it is closed, or a later step takes over."""

    cdef rt_transfer *handle
    cdef Engine engine
    cdef str label
    # The tensors' memory, which whoever first sees the end lets go.
    cdef object kept
    cdef bint reported
    cdef readonly str key
    cdef readonly object step

    def __init__(self):
        raise TypeError("publications are made by publish")

    def __dealloc__(self):
        if self.handle:
            rt_transfer_release(self.handle)

    def __repr__(self):
        state = "" if rt_transfer_status(self.handle) == RT_PENDING else ", closed"
        return f"<Publication of {self.key!r:.200}, step {self.step}{state}>"

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.close(0 if _exit.is_failure(error) else None)

    def close(self, timeout=None):
        """Turns new readers away, and fails those that have not finished within `timeout`.

        After it, nothing touches the tensors. It may be called again.
        """
        cdef double seconds = self.engine.timeout_of(timeout)
        try:
            self.wait_for_readers(seconds)
        except BaseException:
            with nogil:
                rt_unpublish(self.handle, 0)
                rt_wait(&self.handle, 1, RT_UNTIL_ANY, INFINITY)
            raise
        finally:
            self.kept = None
        if rt_transfer_status(self.handle) == RT_WITHDRAWN and not self.reported:
            self.reported = True
            logger.warning("%s: %r has cut off readers that had not finished after %g s",
                           self.engine.members.name, self, seconds)

    cdef int wait_for_readers(self, double timeout) except -1:
        cdef double started = monotonic(), waited, warn_after = self.engine.stall_warning
        cdef int reader
        with nogil:
            rt_unpublish(self.handle, timeout)
        while not wait_a_slice(&self.handle, 1, RT_UNTIL_ANY, False, INFINITY):
            PyErr_CheckSignals()
            waited, reader = monotonic() - started, rt_transfer_peer(self.handle)
            if waited >= warn_after and reader != RT_ANY_PEER:
                subject = Subject("publication", self.label, self.key, self.step, reader)
                self.engine.diagnosis.warn([subject], waited, "close")
                warn_after = 2 * waited
        return 0


cdef dict snapshot(Engine engine, dict tensors):
    """Copies in the pool, from a transfer to itself."""
    cdef Scope scope = Scope(engine, "rdma_transport.snapshots")
    step = next(snapshot_numbers)
    return finish_all([scope.irecv("copy", engine.rank, step=step),
                       scope.isend("copy", tensors, engine.rank, step=step)], None).hand_over()[0]


cdef Publication start_publication(Scope scope, key, value, step, bint copy):
    cdef Publication publication = Publication.__new__(Publication)
    cdef Engine engine = scope.live_engine()
    cdef rt_key name
    cdef rt_status status
    cdef rt_error error
    publication.engine, publication.label, publication.key = engine, scope.label, text_key(key)
    scope.fill_key(publication.key, step, &name)
    cdef Value described = Value(value, False)
    if copy:
        described.replace(snapshot(engine, described.distinct()))
    publication.kept = described.kept
    with nogil:
        publication.handle = rt_publish(engine.publisher, &name, &described.described, &status,
                                        &error)
    if status == RT_INVALID:
        raise ConfigError(f"{key!r:.200} cannot be published: {text_at(error.text)}", key=key)
    check(status, &error)
    # It stays published if it is dropped, so the engine's thread keeps it and its tensors.
    if rt_cq_add(engine.endings, publication.handle, <void *>publication):
        Py_INCREF(publication)
    publication.step = name.step
    return publication
