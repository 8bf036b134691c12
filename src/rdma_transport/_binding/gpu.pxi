# Tensors on a GPU. No array is ever made over their memory, so nothing here can touch it.

cdef extern from "rdma_transport_gpu.h" nogil:
    uintptr_t RT_ON_HOST
    rt_transfer *rt_gpu_send(rt_engine *, int peer, const rt_key *, const rt_tensor *,
                             const uintptr_t *streams, rt_status *, rt_error *)
    rt_transfer *rt_gpu_receive(rt_engine *, int peer, const rt_key *, const rt_tensor *,
                                const uintptr_t *streams, rt_status *, rt_error *)
    rt_region *rt_gpu_adopt(void *data, size_t size, bint writable, rt_status *, rt_error *)
    double rt_gpu_retire(rt_region *)

    ctypedef struct rt_gpu_array
    rt_gpu_array *rt_gpu_array_open(const rt_part *, uintptr_t stream, rt_status *, rt_error *)
    rt_status rt_gpu_array_poll(rt_gpu_array *, rt_error *)
    rt_status rt_gpu_array_copy(rt_gpu_array *, char *host, bint reading, rt_error *)
    void rt_gpu_array_close(rt_gpu_array *)

    ctypedef struct rt_gpu_facts:
        int driver
        int count
        char name[128]
        char bus[32]

    ctypedef enum rt_gpu_direction:
        RT_GPU_TO_HOST
        RT_HOST_TO_GPU
        RT_GPU_TO_GPU

    rt_status rt_gpu_survey(int number, rt_gpu_facts *, rt_error *)
    rt_status rt_gpu_allocate(int ordinal, size_t size, uintptr_t *address, rt_error *)
    void rt_gpu_free(int ordinal, uintptr_t address)
    rt_status rt_gpu_time_copies(int, rt_gpu_direction, size_t, int count, double *, rt_error *)


cdef int check(rt_status status, rt_error *error) except -1:
    if status != RT_OK:
        raise refusal(status, error)
    return 0


cdef tuple fill_gpu_part(rt_part *part, object view, bint writing):
    """Returns the view and what else the part borrows."""
    if writing and not view.writable:
        raise TypeError("out is read-only")
    if writing and _tensors.overlaps_itself(view):
        raise TypeError("out has elements that share memory, as a broadcast view does")
    cdef cnp.ndarray axes = np.array([*view.shape, *view.strides], np.int64)
    part.name = rt_bytes(NULL, 0)
    part.dtype = code_of(np.empty(0, view.dtype))
    part.data = <void *><uintptr_t>view.address
    part.dimensions = len(view.shape)
    part.shape = <const int64_t *>cnp.PyArray_DATA(axes)
    part.strides = part.shape + part.dimensions
    part.rows = NULL
    # The collector does not see into it, and so cannot clear the view of a dropped transfer.
    cdef HeldArray held = HeldArray.__new__(HeldArray)
    held.array, held.hold = axes, view
    return view, held


cdef object view_of_dlpack(DLTensor *tensor, object owner, bint writable):
    """Its producer has ordered the default stream behind its own work."""
    dtype = dlpack_dtype(tensor)
    shape = [tensor.shape[index] for index in range(tensor.ndim)]
    strides = None
    if tensor.strides:
        strides = [tensor.strides[index] * dtype.itemsize for index in range(tensor.ndim)]
    return _gpu.view(owner, <uintptr_t>tensor.data + tensor.byte_offset, dtype, shape, strides,
                     _gpu.DEFAULT_STREAM, writable)


@cython.final
cdef class GpuArray:
    """Blocking copies of a view, after what was queued on its stream when this was made."""

    cdef rt_gpu_array *handle
    cdef tuple kept
    cdef object size

    def __cinit__(self, view, bint writing):
        cdef rt_part part
        cdef rt_status status
        cdef rt_error error
        self.kept = describe_part(&part, view, writing)
        self.size = math.prod(view.shape) * view.dtype.itemsize
        cdef uintptr_t stream = self.kept[0].stream
        with nogil:
            self.handle = rt_gpu_array_open(&part, stream, &status, &error)
        check(status, &error)

    def __dealloc__(self):
        with nogil:
            rt_gpu_array_close(self.handle)

    def is_ready(self):
        cdef rt_status status
        cdef rt_error error
        with nogil:
            status = rt_gpu_array_poll(self.handle, &error)
        return status != RT_PENDING and check(status, &error) == 0

    def copy(self, cnp.ndarray host not None, bint reading):
        cdef rt_status status
        cdef rt_error error
        cdef char *data = <char *>cnp.PyArray_DATA(host)
        if not cnp.PyArray_IS_C_CONTIGUOUS(host) or host.nbytes != self.size:
            raise ValueError("the host's array must be dense, and as large as the GPU's")
        with nogil:
            status = rt_gpu_array_copy(self.handle, data, reading, &error)
        check(status, &error)


@cython.final
@cython.no_gc_clear
cdef class GpuAdoption:
    """Lets cards and peers keep a span of a GPU's memory open. It keeps its owner alive."""

    cdef rt_region *region
    cdef object owner

    def __cinit__(self, uintptr_t address, size_t size, bint writable, owner):
        cdef rt_status status
        cdef rt_error error
        self.owner = owner
        with nogil:
            self.region = rt_gpu_adopt(<void *>address, size, writable, &status, &error)
        check(status, &error)

    def __dealloc__(self):
        if self.region:
            rt_region_forget(self.region)

    def retire(self):
        """Returns for how many seconds more it must live."""
        return rt_gpu_retire(self.region)


@cython.final
cdef class GpuBytes:
    """Memory on a GPU, for the tools that have no framework."""

    cdef int ordinal
    cdef uintptr_t address
    cdef size_t size

    def __cinit__(self, int ordinal, size_t size):
        cdef rt_error error
        self.ordinal = ordinal
        self.size = size
        check(rt_gpu_allocate(ordinal, size, &self.address, &error), &error)

    def __dealloc__(self):
        with nogil:
            rt_gpu_free(self.ordinal, self.address)

    @property
    def __cuda_array_interface__(self):
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False),
                "version": 3}


def survey_gpu(int number):
    """Device `number`, modulo how many there are."""
    cdef rt_gpu_facts facts
    cdef rt_status status
    cdef rt_error error
    with nogil:
        status = rt_gpu_survey(number, &facts, &error)
    check(status, &error)
    return {
        "driver": f"{facts.driver // 1000}.{facts.driver % 1000 // 10}",
        "devices": facts.count,
        "ordinal": number % facts.count,
        "name": text_at(facts.name),
        "bus": text_at(facts.bus).lower(),
    }


def time_gpu_copies(int ordinal, str direction, size_t size, int count):
    cdef rt_gpu_direction way = {
        "to host": RT_GPU_TO_HOST, "from host": RT_HOST_TO_GPU, "within": RT_GPU_TO_GPU}[direction]
    cdef double seconds = 0
    cdef rt_status status
    cdef rt_error error
    with nogil:
        status = rt_gpu_time_copies(ordinal, way, size, count, &seconds, &error)
    check(status, &error)
    return seconds
