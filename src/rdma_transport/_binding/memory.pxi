# Memory that the core owns or keeps registered.


cdef extern from "numpy/arrayobject.h":
    # Steals the reference to the dtype.
    object PyArray_NewFromDescr(
        type, cnp.dtype, int, const cnp.npy_intp *, const cnp.npy_intp *, void *, int, void *)


cdef cnp.ndarray array_over(
    object owner, void *data, object dtype, int dimensions, const int64_t *shape,
    const int64_t *strides, bint writable
):
    Py_INCREF(dtype)
    cdef cnp.ndarray array = PyArray_NewFromDescr(
        np_ndarray, dtype, dimensions, <const cnp.npy_intp *>shape, <const cnp.npy_intp *>strides,
        data, cnp.NPY_ARRAY_WRITEABLE if writable else 0, NULL)
    if owner is not None:
        cnp.set_array_base(array, owner)
    return array


cdef type np_ndarray = np.ndarray


@cython.final
@cython.internal
cdef class Block:
    """Keeps the core's memory alive for the arrays that lie in it."""

    cdef rt_region *region
    cdef Py_ssize_t size

    # NumPy lets an array be made writable again only if its base says that it may.
    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, rt_region_data(self.region), self.size, False, flags)

    def __dealloc__(self):
        rt_region_release(self.region)


def share(size_t size):
    """Bytes that peers on this host can map."""
    cdef Block block = Block.__new__(Block)
    cdef int64_t extent = size
    with nogil:
        block.region = rt_region_share(size)
    if not block.region:
        raise OutOfMemoryError(f"{size} bytes of shareable memory cannot be had")
    block.size = size
    return array_over(block, rt_region_data(block.region), dtypes[codes[np.dtype("u1")]], 1,
                      &extent, NULL, True)


def count_pins():
    """How many registrations this process holds with RDMA devices."""
    return rt_region_pins()


# By region: the adoptions whose pages can be swapped behind our back.
cdef dict guarded = {}


@cython.final
@cython.no_gc_clear
cdef class Adoption:
    """Lets links keep a span registered for as long as `anchors` keep its pages in place."""

    cdef rt_region *region
    cdef tuple anchors

    def __cinit__(self, uintptr_t address, size_t size, bint writable, tuple anchors, in_place):
        self.anchors = anchors
        self.region = rt_region_adopt(<void *>address, size, writable)
        if not self.region:
            raise OutOfMemoryError("no memory for a registration")
        if in_place is not None:
            guarded[<uintptr_t>self.region] = (in_place, <uintptr_t><void *>self)

    cpdef void close(self) noexcept:
        cdef rt_region *region = self.region
        if not region:
            return
        self.region = NULL
        # The GIL is kept, so that no transfer finds the region while its guard is gone.
        rt_region_forget(region)
        if guarded:
            guarded.pop(<uintptr_t>region, None)
        self.anchors = None

    def __dealloc__(self):
        self.close()


cdef int drop_stale_adoptions(cnp.ndarray array, bint writing) except -1:
    """A registration that has lost its pages must not be used for whatever lies there now."""
    cdef Adoption adoption
    while True:
        guard = guarded.get(
            <uintptr_t>rt_region_peek(cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array), writing))
        if guard is None:
            return 0
        adoption = <Adoption><void *><uintptr_t>guard[1]
        if guard[0]():
            return 0
        adoption.close()
