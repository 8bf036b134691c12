# Memory that the core owns.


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


def count_mrs():
    """How many registrations this process holds with RDMA devices."""
    return rt_mr_count()
