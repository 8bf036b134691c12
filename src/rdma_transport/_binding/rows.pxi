# Chosen rows of a tensor as a part of the core's.

from rdma_transport import _rows

cdef type rows_type = _rows.Rows
cdef type rows_view = _rows.RowsView


cpdef object memory_in_place(object tensor, bint writing):
    """As memory_of, but a strided source on a GPU is not gathered into a copy."""
    return memory_of(tensor, writing or _gpu.is_gathered(tensor))


cdef object memory_of_rows(object rows, bint writing):
    view = rows_view(rows, memory_in_place(rows.tensor, writing), writing)
    # As for any empty tensor, nothing on the GPU is touched or waited for.
    return np.empty(view.shape, view.dtype) if 0 in view.shape else view


cdef object describe_rows(rt_part *part, object view, bint writing):
    """Returns what holds the memory and the indices, which for rows on a GPU is a tuple."""
    whole = hold_part(describe_part(part, view.whole, writing))
    cdef cnp.ndarray axes = np.array([*view.shape, *view.whole.strides], np.int64)
    cdef cnp.ndarray indices = view.indices
    part.shape = <const int64_t *>cnp.PyArray_DATA(axes)
    part.strides = part.shape + part.dimensions
    part.rows = <const int64_t *>cnp.PyArray_DATA(indices)
    cdef HeldArray held = HeldArray.__new__(HeldArray)
    held.array, held.hold = axes, (whole, indices)
    return (view.whole, held) if type(whole) is tuple else held
