# A short way to an ordinary torch tensor's memory. Whatever is unusual takes the long way.

cdef struct DLExchange:
    uint32_t major
    uint32_t minor
    void *previous
    void *allocate
    void *export
    void *consume
    int (*view)(void *, DLTensor *) noexcept
    void *current_stream

cdef DLExchange *torch_exchange = NULL
cdef object torch_tensor = None
cdef object torch_parameter = None
cdef object torch_strided = None


cdef int meet_torch() except -1:
    global torch_exchange, torch_tensor, torch_parameter, torch_strided
    torch = sys.modules.get("torch")
    if not hasattr(torch, "nn"):
        return 0
    torch_tensor, torch_parameter, torch_strided = torch.Tensor, torch.nn.Parameter, torch.strided
    capsule = getattr(torch_tensor, "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        exchange = <DLExchange *>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        if exchange.major == 1 and exchange.view:
            torch_exchange = exchange
    return 0


cdef bint is_plain_torch(object tensor) except -1:
    if torch_tensor is None:
        meet_torch()
    return (torch_exchange != NULL
            and (type(tensor) is torch_tensor or type(tensor) is torch_parameter)
            and tensor.layout is torch_strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()))


cdef cnp.ndarray view_of_torch(object tensor):
    """None unless it is dense, not empty, in host memory, and within its storage."""
    cdef DLTensor view
    if not is_plain_torch(tensor):
        return None
    if torch_exchange.view(<void *>tensor, &view) != 0:
        PyErr_Clear()
        return None
    if view.device_type != DL_CPU or not view.data or not view.strides:
        return None
    cdef int64_t last = 0
    for index in range(view.ndim):
        if view.shape[index] == 0:
            return None
        last += (view.shape[index] - 1) * view.strides[index]
    # The storage keeps the memory even if the tensor is given another. The view is used up
    # before any further call into torch, which might let another thread reshape the tensor.
    cdef uintptr_t end = <uintptr_t>view.data + view.byte_offset + (last + 1) * (view.bits // 8)
    cdef cnp.ndarray array = array_from_view(&view, None, True)
    storage = tensor.untyped_storage()
    cdef uintptr_t start = storage.data_ptr()
    cdef size_t size = storage.nbytes()
    if not 0 < start <= <uintptr_t>cnp.PyArray_DATA(array) < end <= start + size:
        return None
    cnp.set_array_base(array, storage)
    return array
