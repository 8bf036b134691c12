# cython: language_level=3, auto_pickle=False, binding=True
"""The work that collectives do on memory. Every array given here must be dense."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport SIZE_MAX
from libc.string cimport memcmp, memcpy

cnp.import_array()

cdef extern from "reduction.h" nogil:
    ctypedef enum rt_operator:
        RT_SUM, RT_PRODUCT, RT_MINIMUM, RT_MAXIMUM, RT_AND, RT_OR, RT_XOR
    ctypedef enum rt_element:
        RT_INT8, RT_INT16, RT_INT32, RT_INT64, RT_UINT8, RT_UINT16, RT_UINT32, RT_UINT64
        RT_FLOAT16, RT_BFLOAT16, RT_FLOAT32, RT_FLOAT64, RT_COMPLEX64, RT_COMPLEX128
    ctypedef struct rt_reduction:
        rt_operator operation
        rt_element element
        unsigned divisor
        bint portable
    void rt_reduce(const rt_reduction *, const char **, size_t, size_t, char *)

# Less than this takes about a microsecond, and the GIL can take milliseconds to get back.
cdef size_t WORTH_RELEASING = 32 << 10

cdef dict ARITHMETIC = {"sum": RT_SUM, "product": RT_PRODUCT, "min": RT_MINIMUM, "max": RT_MAXIMUM}
cdef dict BITWISE = {"and": RT_AND, "or": RT_OR, "xor": RT_XOR}
cdef dict LOGICAL = {"sum": RT_OR, "product": RT_AND, "min": RT_AND, "max": RT_OR}
cdef dict ON_INTEGERS = {**ARITHMETIC, **BITWISE}
cdef dict ON_REALS = {**ARITHMETIC, "mean": RT_SUM}
cdef dict ON_COMPLEX = {"sum": RT_SUM, "product": RT_PRODUCT, "mean": RT_SUM}

cdef dict DTYPES = {
    "bool": (RT_UINT8, {**LOGICAL, **BITWISE}),
    "int8": (RT_INT8, ON_INTEGERS),
    "int16": (RT_INT16, ON_INTEGERS),
    "int32": (RT_INT32, ON_INTEGERS),
    "int64": (RT_INT64, ON_INTEGERS),
    "uint8": (RT_UINT8, ON_INTEGERS),
    "uint16": (RT_UINT16, ON_INTEGERS),
    "uint32": (RT_UINT32, ON_INTEGERS),
    "uint64": (RT_UINT64, ON_INTEGERS),
    "float16": (RT_FLOAT16, ON_REALS),
    "bfloat16": (RT_BFLOAT16, ON_REALS),
    "float32": (RT_FLOAT32, ON_REALS),
    "float64": (RT_FLOAT64, ON_REALS),
    "complex64": (RT_COMPLEX64, ON_COMPLEX),
    "complex128": (RT_COMPLEX128, ON_COMPLEX),
}

OPERATIONS = ("sum", "mean", "min", "max", "product", "and", "or", "xor")


cdef inline size_t size_of(cnp.ndarray array) noexcept:
    return cnp.PyArray_NBYTES(array)


cdef inline char *start_of(cnp.ndarray array) except NULL:
    if array is None or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise ValueError("the array is not dense")
    return <char *>cnp.PyArray_DATA(array)


@cython.final
cdef class Reducer:
    """One operation on one dtype."""

    cdef rt_reduction how
    cdef bint averages

    def __init__(self, str op, str dtype, bint portable=False):
        if dtype not in DTYPES:
            raise TypeError(f"{dtype} cannot be reduced; convert it to a wider type")
        element, operators = DTYPES[dtype]
        if op not in operators:
            raise TypeError(f"{dtype} has no {op!r}, only {', '.join(operators)}")
        if op != "product":
            element = {RT_COMPLEX64: RT_FLOAT32, RT_COMPLEX128: RT_FLOAT64}.get(element, element)
        self.how = rt_reduction(operators[op], element, 1, portable)
        self.averages = op == "mean"

    def fold(self, list inputs not None, cnp.ndarray out not None, unsigned members):
        """Fills `out`, which may be an input, from the start of each. A mean is of `members`."""
        cdef rt_reduction how = self.how
        cdef tuple held = tuple(inputs)
        cdef size_t count = len(held)
        cdef size_t size = size_of(out)
        cdef char *target = start_of(out)
        if count < 2 or not cnp.PyArray_ISWRITEABLE(out):
            raise ValueError("a reduction takes two inputs or more, and a writable out")
        how.divisor = members if self.averages else 1
        cdef const char **sources = <const char **>PyMem_Malloc(count * sizeof(char *))
        if not sources:
            raise MemoryError
        try:
            for index in range(count):
                sources[index] = start_of(held[index])
                if size_of(held[index]) < size:
                    raise ValueError("an input of the reduction is shorter than its out")
            if size * count < WORTH_RELEASING:
                rt_reduce(&how, sources, count, size, target)
            else:
                with nogil:
                    rt_reduce(&how, sources, count, size, target)
        finally:
            PyMem_Free(sources)


def pack(cnp.ndarray payload, bytes signature not None):
    """The bytes of `payload`, if there is one, and then those of `signature`."""
    cdef size_t size = 0 if payload is None else size_of(payload)
    cdef cnp.npy_intp total = size + len(signature)
    cdef cnp.ndarray message = cnp.PyArray_EMPTY(1, &total, cnp.NPY_UINT8, 0)
    if size:
        memcpy(start_of(message), start_of(payload), size)
    memcpy(start_of(message) + size, <const char *>signature, len(signature))
    return message


def ends_with(cnp.ndarray message not None, bytes signature not None):
    cdef size_t size = size_of(message)
    cdef size_t length = len(signature)
    return size >= length and not memcmp(
        start_of(message) + size - length, <const char *>signature, length)


def coincide(cnp.ndarray left not None, cnp.ndarray right not None):
    return start_of(left) == start_of(right) and size_of(left) == size_of(right)


cdef inline size_t end_of(cnp.ndarray array) except 0:
    return <size_t>start_of(array) + size_of(array)


cdef inline bint meets(cnp.ndarray array, size_t start, size_t end) except -1:
    return max(<size_t>start_of(array), start) < min(end_of(array), end)


def overlap(list sources not None, list targets not None):
    """Whether any of the first shares a byte with any of the second. Either may hold None."""
    cdef cnp.ndarray source, target
    cdef size_t lowest = SIZE_MAX
    cdef size_t highest = 0
    for target in targets:
        if target is not None:
            lowest = min(lowest, <size_t>start_of(target))
            highest = max(highest, end_of(target))
    for source in sources:
        # Most lie clear of all the targets, which spares a large group the inner loop.
        if source is None or not meets(source, lowest, highest):
            continue
        for target in targets:
            if target is not None and meets(source, <size_t>start_of(target), end_of(target)):
                return True
    return False
