# Views a DLPack capsule as an array. The capsule stays unconsumed, so it frees the tensor itself.

from libc.errno cimport ENOMEM, errno
from posix.mman cimport MS_ASYNC, msync

cdef struct DLTensor:
    void *data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset

cdef struct DLVersioned:
    uint32_t major
    uint32_t minor
    void *context
    void *deleter
    uint64_t flags
    DLTensor tensor

cdef enum:
    DL_READ_ONLY = 1
    DL_IS_COPY = 2
    DL_CPU = 1
    DL_CUDA = 2
    DL_CUDA_HOST = 3
    DL_ROCM_HOST = 11
    DL_CUDA_MANAGED = 13

cdef dict dlpack_families = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
cdef dict dlpack_bytes = dict(enumerate(
    ["bool"] + [name for name in dtype_names if name.startswith("float8_")], start=6))


cdef dict dlpack_dtypes = {}


cdef object dlpack_dtype(DLTensor *tensor):
    kind = tensor.code | tensor.bits << 8 | <uint32_t>tensor.lanes << 16
    dtype = dlpack_dtypes.get(kind)
    if dtype is None:
        dtype = dlpack_dtypes[kind] = find_dlpack_dtype(tensor)
    return dtype


cdef object find_dlpack_dtype(DLTensor *tensor):
    name = dlpack_bytes.get(tensor.code) if tensor.bits == 8 else None
    # DLPack packs types of under a byte, and does not say which extended float it means.
    if name is None and 8 <= tensor.bits <= (128 if tensor.code == 5 else 64):
        name = f"{dlpack_families.get(tensor.code)}{tensor.bits}"
    dtype = dtype_of(dtype_names.index(name)) if name in dtype_names else None
    if dtype is None or tensor.lanes != 1:
        raise TypeError(
            f"DLPack type {tensor.code} of {tensor.bits} bits and {tensor.lanes} lanes cannot be "
            "transferred; view it as bytes")
    return dtype


cdef inline char *start_of(const DLTensor *tensor) noexcept:
    return <char *>tensor.data + tensor.byte_offset


cdef size_t page_size = os.sysconf("SC_PAGESIZE")


cdef int check_mapped(cnp.ndarray array) except -1:
    """A wrapper that has no memory exports a null pointer plus its offset."""
    cdef uintptr_t start, end
    if not cnp.PyArray_SIZE(array):
        return 0
    start, end = np.lib.array_utils.byte_bounds(array)
    start -= start % page_size
    if msync(<void *>start, end - start, MS_ASYNC) != 0 and errno == ENOMEM:
        raise TypeError("the tensor has no memory behind it; if it wraps another, use that one")
    return 0


cdef object array_from_capsule(object capsule, object owner):
    """`owner` keeps the capsule alive."""
    cdef DLTensor *tensor
    cdef DLVersioned *versioned
    cdef bint writable = True
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <DLVersioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.major != 1:
            raise TypeError(f"DLPack version {versioned.major} is not supported")
        tensor = &versioned.tensor
        writable = not versioned.flags & (DL_READ_ONLY | DL_IS_COPY)
    elif PyCapsule_IsValid(capsule, "dltensor"):
        tensor = <DLTensor *>PyCapsule_GetPointer(capsule, "dltensor")
    else:
        raise TypeError("__dlpack__ did not return an unused DLPack capsule")
    if tensor.device_type in (DL_CUDA, DL_CUDA_MANAGED) and 0 <= tensor.ndim <= RT_MAX_DIMENSIONS:
        return view_of_dlpack(tensor, owner, writable)
    return array_from_view(tensor, owner, writable)


cdef cnp.ndarray array_from_view(DLTensor *tensor, object owner, bint writable):
    if tensor.device_type not in (DL_CPU, DL_CUDA_HOST, DL_ROCM_HOST):
        raise TypeError(_torch_tensors.UNKNOWN_DEVICE)
    if not 0 <= tensor.ndim <= RT_MAX_DIMENSIONS:
        raise ConfigError(
            f"a tensor has {tensor.ndim} dimensions; the limit is {RT_MAX_DIMENSIONS}")

    dtype = dlpack_dtype(tensor)
    if not tensor.data:
        shape = [tensor.shape[index] for index in range(tensor.ndim)]
        if 0 not in shape:
            raise TypeError("the tensor has no memory behind it")
        return np.empty(shape, dtype)
    cdef int64_t strides[RT_MAX_DIMENSIONS]
    if tensor.strides:
        for index in range(tensor.ndim):
            strides[index] = tensor.strides[index] * (tensor.bits // 8)
    return array_over(owner, start_of(tensor), dtype, tensor.ndim,
                      tensor.shape, strides if tensor.strides else NULL, writable)
