# libfabric's devices, and the route of an ofi lane through one.

cdef extern from "rdma_transport_ofi.h" nogil:
    ctypedef struct rt_ofi_device:
        char provider[64]
        char name[64]
        char host[64]
        uint64_t rate

    int rt_ofi_list(const char *provider, const char *host, rt_ofi_device *devices, int capacity,
                    rt_error *error)
    uint32_t rt_ofi_version()

cdef enum:
    MOST_OFI_DEVICES = 256


@cython.final
cdef class OfiRoute:
    """One address of one of a provider's domains. Only `list_ofi_routes` fills one in."""

    cdef rt_ofi_device device

    @property
    def provider(self):
        return text_at(self.device.provider)

    @property
    def name(self):
        return text_at(self.device.name)

    @property
    def host(self):
        return text_at(self.device.host)

    @property
    def rate(self):
        return self.device.rate


def list_ofi_routes(str provider not None, str host not None=""):
    """Loads libfabric. With a host, only those at that address. ConfigError if there is none."""
    cdef const char *address = utf8_of(host, "an address").data
    cdef const char *name = utf8_of(provider, "a provider's name").data
    cdef rt_ofi_device devices[MOST_OFI_DEVICES]
    cdef rt_error error
    cdef int count
    with nogil:
        count = rt_ofi_list(name, address, devices, MOST_OFI_DEVICES, &error)
    if count < 0:
        raise refusal(RT_UNAVAILABLE, &error)
    routes = [OfiRoute() for _ in range(count)]
    for index in range(count):
        (<OfiRoute>routes[index]).device = devices[index]
    return routes


def libfabric_version():
    """Major and minor, once it has been loaded."""
    return divmod(rt_ofi_version(), 1 << 16)
