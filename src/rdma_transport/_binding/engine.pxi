# The engine as its owner sees it: links, notices, statistics and closing.

cdef extern from "rdma_transport_publish.h" nogil:
    ctypedef struct rt_publisher
    ctypedef struct rt_fetcher
    rt_publisher *rt_publisher_open(rt_engine *)
    void rt_publisher_free(rt_publisher *)
    rt_fetcher *rt_fetcher_open(rt_engine *)
    void rt_fetcher_free(rt_fetcher *)
    void rt_unpublish_all(rt_publisher *)

cdef dict endings = {
    RT_CANCELLED: Ending.CANCELLED,
    RT_WITHDRAWN: Ending.WITHDRAWN,
    RT_CLOSED: Ending.CLOSED,
    RT_ABORTED: Ending.ABORTED,
    RT_MISMATCH: Ending.MISMATCH,
    RT_PEER_LOST: Ending.PEER_LOST,
    RT_UNREACHABLE: Ending.UNREACHABLE,
    RT_NO_MEMORY: Ending.NO_MEMORY,
    RT_UNAVAILABLE: Ending.UNAVAILABLE,
    RT_GPU_FAILED: Ending.GPU_FAILED,
}
cdef dict statuses = {ending: status for status, ending in endings.items()}
cdef dict notice_kinds = {
    RT_NOTICE_WANTED: "wanted",
    RT_NOTICE_LOST: "lost",
    RT_NOTICE_LEFT: "left",
    RT_NOTICE_REOPENING: "reopening",
    RT_NOTICE_WARNING: "warning",
    RT_NOTICE_RECOVERED: "recovered",
}
cdef dict item_kinds = {
    RT_ITEM_SEND: "send",
    RT_ITEM_RECEIVE: "recv",
    RT_ITEM_FETCH: "fetch",
    RT_ITEM_UNEXPECTED: "unexpected",
}

cdef dict record_kinds = {
    RT_RECORD_SENT: "sent",
    RT_RECORD_RECEIVED: "received",
    RT_RECORD_SEND: "send",
    RT_RECORD_RECEIVE: "recv",
    RT_RECORD_COLLECTIVE: "collective",
}


cdef dict count_messages(const uint64_t *counts):
    return {text_at(rt_message_name(kind)): counts[kind] for kind in range(1, RT_MESSAGE_TYPES)}


cdef object gpu_traffic(rt_peer_stats *stats):
    if not stats.gpu_why[0]:
        return None
    paths = ("staged", "ipc", "gpudirect")
    counts = {path: stats.gpu_bytes[index] for index, path in enumerate(paths)}
    return {"bytes": counts, "path": paths[stats.gpu_path], "why": text_at(stats.gpu_why)}


cdef object subject_of(rt_item *item):
    return Subject(
        item_kinds[item.kind],
        text_of(item.key.scope),
        text_of(item.key.text),
        item.key.step if item.key.has_step else None,
        None if item.peer == RT_ANY_PEER else item.peer,
        item.age,
    )


cdef int peer_of(object subject) except -2:
    return RT_ANY_PEER if subject.peer is None else subject.peer


cdef object record_of(rt_record *record):
    ended = not record.message and record.status != RT_PENDING
    return Record(
        record_kinds[record.kind],
        record.time,
        None if record.peer == RT_ANY_PEER else record.peer,
        text_of(record.key.scope),
        text_of(record.key.text),
        record.key.step if record.key.has_step else None,
        record.number,
        record.size,
        text_at(record.message),
        text_at(record.path),
        endings.get(record.status, "done") if ended else None,
    )


# That of the process's default endpoint, while it is open.
cdef Engine default_engine = None


@cython.final
cdef class Engine:
    cdef rt_engine *handle
    cdef rt_cq *endings
    cdef rt_publisher *publisher
    cdef rt_fetcher *fetcher
    cdef int rank
    cdef int size
    cdef double timeout
    cdef double stall_warning
    cdef dict ranks
    cdef dict guests
    cdef readonly object members
    cdef readonly object diagnosis
    # Called after an abort, so that members that are not linked yet hear of it.
    cdef public object on_abort
    # By rank: something that is equal for the members of one host, as all members see it.
    cdef public object hosts
    # The groups of the blocking collectives, by their ranks, and the one of all members.
    cdef dict groups
    cdef object everyone

    def __cinit__(self, members, settings):
        cdef rt_error error
        self.members = members
        self.rank = members.rank
        self.size = len(members.names)
        self.timeout = settings.timeout
        self.stall_warning = settings.stall_warning
        self.ranks = {name: rank for rank, name in enumerate(members.names)}
        self.guests = members.guests.by_name
        self.groups = {}
        self.diagnosis = Diagnosis(self)
        cdef rt_options options = rt_options(
            self.size, self.rank, settings.peer_timeout, settings.spin,
            settings.max_buffered_bytes, settings.cuda_ipc, settings.gpudirect)
        self.handle = rt_engine_open(&options, &error)
        if not self.handle:
            raise refusal(RT_UNAVAILABLE, &error)
        self.endings = rt_cq_open(self.handle, True)
        self.publisher, self.fetcher = rt_publisher_open(self.handle), rt_fetcher_open(self.handle)
        if not (self.endings and self.publisher and self.fetcher):
            raise OutOfMemoryError("no memory for an endpoint")

    def __dealloc__(self):
        if self.handle:
            rt_engine_close(self.handle)
            if self.endings:
                rt_cq_close(self.endings)
            rt_publisher_free(self.publisher)
            rt_fetcher_free(self.fetcher)
            rt_engine_free(self.handle)

    cdef int rank_of(self, object peer) except -1:
        cdef int overflow
        cdef long number = PyLong_AsLongAndOverflow(peer, &overflow) if type(peer) is int else -1
        if 0 <= number < self.size:
            return number
        rank = self.ranks.get(peer) if type(peer) is str else None
        return self.members.rank_of(peer) if rank is None else rank

    cdef object guest_of(self, object peer, bint sending):
        """The guest that a transfer's peer means, or None. Keep it until the transfer is posted."""
        if peer is None:
            return self.members.guests.default_dst() if sending and self.size == 1 else None
        if not isinstance(peer, str) or peer in self.ranks:
            return None
        return self.guests.get(peer) or self.members.guests.find(peer)

    cdef double timeout_of(self, object timeout) except -1:
        if (type(timeout) is float or type(timeout) is int) and 0 <= timeout < 1e18:
            return timeout
        return self.timeout if timeout is None else _arguments.check_timeout(timeout)

    @property
    def inert(self):
        return rt_engine_inert(self.handle)

    def inherit(self, Engine predecessor not None):
        cdef rt_status status
        with nogil:
            status = rt_engine_inherit(self.handle, predecessor.handle)
        if status == RT_NO_MEMORY:
            raise OutOfMemoryError("no memory for the tensors that the last endpoint kept")

    def attach(self, int peer, Lane lane not None, *, double peer_timeout, bint same_host,
               bytes cpus not None, bint restarted, uint64_t headers_seen,
               int lead=0, uint32_t credits_kept=0):
        cdef rt_lane *handle = lane.opened()
        cdef rt_attachment terms = rt_attachment(
            peer_timeout, same_host, restarted, lead, headers_seen,
            rt_bytes(cpus, len(cpus)), credits_kept)
        cdef rt_error error
        cdef rt_status status
        if lane.engine is not self:
            raise ConfigError("the link is another endpoint's")
        lane.handle = NULL
        with nogil:
            status = rt_engine_attach(self.handle, peer, handle, &terms, &error)
        if status != RT_OK:
            raise refusal(status, &error)

    def add_guest(self):
        """Returns a new rank, beyond those of the members."""
        cdef int peer
        with nogil:
            peer = rt_engine_add_guest(self.handle)
        if peer < 0:
            raise OutOfMemoryError("no memory for another guest")
        return peer

    def expect_guests(self):
        with nogil:
            rt_engine_expect_guests(self.handle)

    def dismiss(self, int guest):
        with nogil:
            rt_engine_dismiss(self.handle, guest)

    def vacate(self, int guest):
        cdef bint vacant
        with nogil:
            vacant = rt_engine_vacate(self.handle, guest)
        return vacant

    def is_linked(self, int peer):
        cdef rt_peer_stats stats
        with nogil:
            rt_engine_peer_stats(self.handle, peer, &stats)
        return stats.linked

    def drop(self, int peer, str reason not None):
        cdef const char *text = utf8_of(reason, "a reason").data
        with nogil:
            rt_engine_drop(self.handle, peer, text)

    def give_up(self, int peer, ending, str reason not None):
        cdef rt_status status = statuses[ending]
        cdef bytes encoded = reason.encode(errors="replace")
        cdef const char *text = encoded
        with nogil:
            rt_engine_give_up(self.handle, peer, status, text)

    cdef int note_abort(self) except -1:
        if self.on_abort is not None and not rt_engine_inert(self.handle):
            self.on_abort()
        return 0

    cdef void stop_being_default(self) noexcept:
        global default_engine
        if default_engine is self:
            default_engine = None

    def await_calls(self, double timeout):
        """Closes the publications, and waits for their readers and for the collectives."""
        cdef bint ended
        with nogil:
            rt_unpublish_all(self.publisher)
            ended = rt_engine_await_jobs(self.handle, timeout)
        return ended

    def leave(self):
        self.stop_being_default()
        with nogil:
            rt_engine_leave(self.handle)

    def drain(self, double timeout):
        cdef bint drained
        with nogil:
            drained = rt_engine_drain(self.handle, timeout)
        return drained

    def close(self):
        self.stop_being_default()
        with nogil:
            rt_engine_close(self.handle)

    @property
    def notice_descriptor(self):
        return rt_engine_notice_descriptor(self.handle)

    def next_notice(self):
        cdef rt_notice notice
        cdef bint found
        with nogil:
            found = rt_engine_next_notice(self.handle, &notice)
        return (notice_kinds[notice.kind], notice.peer, text_at(notice.text)) if found else None

    def serve_endings(self, submit):
        """Until the engine closes: wakes awaits, and lets go of dropped transfers' tensors.

        Users' callbacks may block, so it gives them to `submit` to run elsewhere.
        """
        cdef void *context
        cdef int count
        cdef void *gil
        while True:
            # If it gave the GIL away for each, a busy thread could end them faster than they go.
            keep_gil(&gil)
            count = rt_cq_wait(self.endings, &context, 1, INFINITY)
            retake_gil(&gil)
            if count <= 0:
                return
            try:
                if type(<object>context) is Transfer:
                    (<Transfer>context).announce_end(submit)
                elif type(<object>context) is Call:
                    (<Call>context).announce_end(submit)
                elif type(<object>context) is Publication:
                    (<Publication>context).kept = None
            finally:
                Py_DECREF(<object>context)

    def absent_and_silent(self):
        """The ranks of the other members that are not linked, and of those with no heartbeat."""
        cdef rt_peer_stats stats
        cdef int peer
        absent, silent = [], []
        for peer in range(self.size):
            rt_engine_peer_stats(self.handle, peer, &stats)
            if peer != self.rank and not stats.linked:
                absent.append(peer)
            if peer != self.rank and stats.silence:
                silent.append(peer)
        return absent, silent

    def peer_stats(self, int peer):
        cdef rt_peer_stats stats
        cdef rt_rail_stats rails[RT_MAX_RAILS]
        cdef int count
        with nogil:
            rt_engine_peer_stats(self.handle, peer, &stats)
            count = rt_engine_rail_stats(self.handle, peer, rails)
        return {
            "transport": text_at(stats.transport) or None,
            "linked": stats.linked,
            "backlogged": stats.backlogged,
            "silence": stats.silence,
            "bytes_sent": stats.bytes_sent,
            "bytes_received": stats.bytes_received,
            "bytes_staged": stats.bytes_staged,
            "buffered_bytes": stats.buffered_bytes,
            "headers_seen": stats.headers_seen,
            "credits_kept": stats.credits_kept,
            "sent": count_messages(stats.sent),
            "received": count_messages(stats.received),
            "gpu": gpu_traffic(&stats),
            "lanes": [
                {"device": text_at(rail.device), "up": rail.up, "bytes_sent": rail.bytes_sent}
                for rail in rails[:count]
            ],
        }

    def subjects(self):
        """Pending transfers, oldest first, and then unexpected tensors."""
        cdef size_t count
        cdef rt_item *items
        with nogil:
            items = rt_engine_list(self.handle, &count)
        try:
            return [subject_of(&items[index]) for index in range(count)]
        finally:
            free(items)

    def nearest_unexpected(self, wanted):
        """The unexpected tensor that this receive most likely meant, or None."""
        cdef rt_key key = rt_key(utf8_of(wanted.scope, "a scope"), utf8_of(wanted.key, "a key"),
                                 wanted.step is not None, wanted.step or 0)
        cdef rt_item *item = rt_engine_nearest(self.handle, peer_of(wanted), &key)
        try:
            return subject_of(item) if item else None
        finally:
            free(item)

    def count_like(self, subject):
        """How many transfers of its kind, with its peer and scope, are pending."""
        if subject.op not in ("send", "recv"):
            return 0
        return rt_engine_count(self.handle, RT_ITEM_SEND if subject.op == "send" else RT_ITEM_RECEIVE,
                               peer_of(subject), utf8_of(subject.scope, "a scope"))

    def start_trace(self):
        with nogil:
            rt_engine_start_trace(self.handle)

    def take_records(self):
        """The records since the last call, and how many were dropped."""
        cdef uint64_t dropped
        cdef rt_record *first
        with nogil:
            first = rt_engine_take_records(self.handle, &dropped)
        cdef rt_record *record = first
        records = []
        try:
            while record:
                records.append(record_of(record))
                record = record.next
        finally:
            rt_records_free(first)
        return records, dropped
