# Links in the making. Each takes a duplicate of the socket that it is given.


@cython.final
cdef class Link:
    cdef rt_link *handle
    cdef readonly object address

    cpdef void close(self) noexcept:
        cdef rt_link *handle = self.handle
        self.handle = NULL
        if handle:
            with nogil:
                rt_link_close(handle)

    def __dealloc__(self):
        self.close()

    cdef rt_link *opened(self) except NULL:
        if not self.handle:
            raise ConfigError("the link is closed")
        return self.handle

    def connect_shm(self, int segment, int heap, uint64_t cookie_address):
        """Takes both descriptors. Returns 0, or the errno that forbids reading the peer."""
        cdef rt_shm_address theirs = rt_shm_address(segment, heap, cookie_address)
        cdef rt_error error
        cdef rt_status status = rt_shm_connect(self.opened(), &theirs, &error)
        if status != RT_OK:
            raise refusal(status, &error)
        return rt_shm_read_refusal(self.handle)

    def connect_verbs(self, *, queue_pair, psn, lid, mtu, receives, ethernet,
                      global_route, bytes gid not None):
        cdef rt_link *handle = self.opened()
        cdef rt_verbs_address theirs
        cdef rt_error error
        cdef rt_status status
        if len(gid) != sizeof(theirs.gid):
            raise ConfigError("the peer's GID is malformed")
        theirs.queue_pair = queue_pair
        theirs.psn = psn
        theirs.lid = lid
        theirs.mtu = mtu
        theirs.receives = receives
        theirs.ethernet = ethernet
        theirs.global_route = global_route
        memcpy(theirs.gid, <const char *>gid, sizeof(theirs.gid))
        with nogil:
            status = rt_verbs_connect(handle, &theirs, &error)
        if status != RT_OK:
            raise refusal(status, &error)

    def probe_verbs(self):
        """True once a full-sized packet has reached the peer."""
        cdef rt_error error
        cdef rt_status status = rt_verbs_probe(self.opened(), &error)
        if status != RT_OK and status != RT_PENDING:
            raise refusal(status, &error)
        return status == RT_OK


cdef Link wrap_link(rt_link *handle, rt_error *error):
    if not handle:
        raise refusal(RT_UNAVAILABLE, error)
    cdef Link link = Link.__new__(Link)
    link.handle = handle
    return link


def open_tcp(int socket):
    cdef rt_error error
    return wrap_link(rt_tcp_open(os.dup(socket), &error), &error)


def open_shm(int socket):
    """The link's address is (segment, heap, cookie address); it keeps the two descriptors."""
    cdef rt_shm_address mine
    cdef rt_error error
    cdef Link link = wrap_link(rt_shm_open(os.dup(socket), &mine, &error), &error)
    link.address = (mine.segment, mine.heap, mine.cookie_address)
    return link


def open_verbs(int socket, str device not None, int port, int gid_index, settings):
    """The link's address holds the keywords for the peer's connect_verbs."""
    cdef rt_verbs_options options = rt_verbs_options(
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
    )
    cdef rt_verbs_address mine
    cdef rt_error error
    cdef rt_link *handle
    cdef int duplicate = os.dup(socket)
    with nogil:
        handle = rt_verbs_open(duplicate, &options, &mine, &error)
    cdef Link link = wrap_link(handle, &error)
    link.address = {
        "queue_pair": mine.queue_pair,
        "psn": mine.psn,
        "lid": mine.lid,
        "mtu": mine.mtu,
        "receives": mine.receives,
        "ethernet": mine.ethernet,
        "global_route": mine.global_route,
        "gid": <bytes>(<char *>mine.gid)[:sizeof(mine.gid)],
    }
    return link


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
