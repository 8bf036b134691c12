# Lanes until they are attached to their engine, and the RDMA ports that they can use.


@cython.final
cdef class VerbsRoute:
    """A port, and the settings for a queue pair on it."""

    cdef rt_verbs_options options
    cdef str device  # holds the text that `options` points to

    def __cinit__(self, str device not None, int port, int gid_index, settings):
        self.device = device
        self.options = rt_verbs_options(
            device=utf8_of(device, "a device's name").data,
            port=port,
            gid_index=gid_index,
            pkey_index=settings.verbs_pkey_index,
            queue_depth=settings.verbs_queue_depth,
            timeout=settings.verbs_timeout,
            retry_count=settings.verbs_retry_count,
            service_level=settings.verbs_service_level,
            mtu=settings.verbs_mtu or 0,
            traffic_class=settings.verbs_traffic_class,
            was_used=False,
        )


cdef const void *terms_of(route) except? NULL:
    """A route as its transport reads it."""
    if isinstance(route, OfiRoute):
        return &(<OfiRoute>route).device
    return NULL if route is None else &(<VerbsRoute?>route).options


@cython.final
@cython.no_gc_clear
cdef class Lane:
    """It takes a duplicate of the socket, and keeps its engine alive."""

    cdef rt_lane *handle
    cdef Engine engine
    cdef bint calling

    def __cinit__(self, Engine engine not None, str transport not None, int socket, bint calling,
                  route=None):
        cdef const char *name = utf8_of(transport, "a transport's name").data
        cdef const void *terms = terms_of(route)
        cdef rt_lane_options options = rt_lane_options(os.dup(socket), calling, terms)
        cdef rt_error error
        self.engine = engine
        self.calling = calling
        with nogil:
            self.handle = rt_lane_open(engine.handle, name, &options, &error)
        if not self.handle:
            raise refusal(RT_UNAVAILABLE, &error)

    cpdef void close(self) noexcept:
        cdef rt_lane *handle = self.handle
        self.handle = NULL
        if handle:
            with nogil:
                rt_lane_close(self.engine.handle, handle)

    def __dealloc__(self):
        self.close()

    cdef rt_lane *opened(self) except NULL:
        if not self.handle:
            raise ConfigError("the link is closed")
        return self.handle

    def connect(self, bytes theirs not None):
        """Takes a step. Returns our address and whether it is the last, or None for "again"."""
        cdef rt_lane *handle = self.opened()
        cdef rt_bytes address = rt_bytes(theirs, len(theirs))
        cdef rt_address mine
        cdef rt_error error
        cdef rt_status status
        with nogil:
            status = rt_lane_connect(self.engine.handle, handle, address, &mine, &error)
        if status == RT_PENDING:
            return None
        if status != RT_OK:
            raise refusal(status, &error)
        return <bytes>mine.bytes[:mine.length], mine.last

    @staticmethod
    def bond(rails, int active):
        """Makes the first lane a bond of all, given as a list for each card. See rt_lane_bond."""
        cdef rt_lane *handles[RT_MAX_BONDED]
        cdef int numbers[RT_MAX_BONDED]
        cdef int count = 0
        cdef rt_error error
        cdef Lane lane, first = rails[0][0]
        for number, lanes in enumerate(rails):
            for lane in lanes:
                if count == RT_MAX_BONDED:
                    raise ConfigError(f"a link has at most {RT_MAX_BONDED} lanes")
                handles[count], numbers[count] = lane.opened(), number
                count += 1
        for lanes in rails:
            for lane in lanes:
                lane.handle = NULL
        with nogil:
            first.handle = rt_lane_bond(first.engine.handle, handles, numbers, count, active,
                                        first.calling, &error)
        if not first.handle:
            raise refusal(RT_UNAVAILABLE, &error)
        return first

    @property
    def get_refusal(self):
        """0, or the errno with which the kernel keeps it from reading a peer on this host."""
        return rt_lane_get_refusal(self.opened())


def lockable_bytes():
    return rt_lockable_bytes()


cdef enum:
    MOST_PORTS = 4096


def list_verbs_ports():
    cdef rt_error error
    cdef int count
    cdef rt_verbs_port *ports = <rt_verbs_port *>PyMem_Malloc(MOST_PORTS * sizeof(rt_verbs_port))
    if not ports:
        raise OutOfMemoryError("no memory to list RDMA devices")
    try:
        with nogil:
            count = rt_verbs_list(ports, MOST_PORTS, &error)
        if count < 0:
            raise refusal(RT_UNAVAILABLE, &error)
        return [
            {
                "device": text_at(ports[index].device),
                "port": ports[index].port,
                "gid_index": ports[index].gid_index,
                "roce_version": ports[index].roce_version,
                "mtu": ports[index].mtu,
                "interface": ports[index].interface,
                "gid": <bytes>(<char *>ports[index].gid)[:16],
                "problem": text_at(ports[index].problem),
            }
            for index in range(min(count, <int>MOST_PORTS))
        ]
    finally:
        PyMem_Free(ports)
