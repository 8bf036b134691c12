# A torch tensor's memory: an ordinary one's by torch's C interface, and any other's by DLPack.

from rdma_transport import _torch_tensors

include "holds.pxi"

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
cdef object torch_increment_version = None


cdef int meet_torch() except -1:
    global torch_exchange, torch_tensor, torch_parameter, torch_strided, torch_increment_version
    torch = sys.modules.get("torch")
    if not hasattr(torch, "nn"):
        return 0
    torch_increment_version = torch._C._increment_version
    torch_tensor, torch_parameter, torch_strided = torch.Tensor, torch.nn.Parameter, torch.strided
    capsule = getattr(torch_tensor, "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        exchange = <DLExchange *>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        if exchange.major == 1 and exchange.view:
            torch_exchange = exchange
    return 0


cdef bint is_torch(object tensor) except -1:
    if torch_tensor is None:
        meet_torch()
    return torch_tensor is not None and isinstance(tensor, torch_tensor)


cdef bint is_plain_torch(object tensor) except -1:
    return ((type(tensor) is torch_tensor or type(tensor) is torch_parameter)
            and tensor.layout is torch_strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()))


cdef bint describe_torch(object tensor, DLTensor *view) noexcept:
    """The view is good until the next call into torch, which may let another thread reshape it."""
    if torch_exchange == NULL:
        return False
    if torch_exchange.view(<void *>tensor, view) != 0:
        PyErr_Clear()
        return False
    return view.data != NULL and view.strides != NULL


cdef bint lies_within(const DLTensor *view, object storage) except -1:
    """False too if it is empty, or if the storage has no memory."""
    cdef int64_t last = 0
    for index in range(view.ndim):
        if view.shape[index] == 0:
            return False
        last += (view.shape[index] - 1) * view.strides[index]
    cdef uintptr_t first = <uintptr_t>start_of(view)
    cdef uintptr_t end = first + (last + 1) * (view.bits // 8)
    cdef uintptr_t start
    try:
        start = storage.data_ptr()
    except RuntimeError:
        return False
    return 0 < start <= first and end <= start + <size_t>storage.nbytes()


cdef cnp.ndarray view_of_torch(object tensor):
    """None unless it is dense, not empty, in host memory, and within its storage."""
    cdef DLTensor view
    if not (is_plain_torch(tensor) and describe_torch(tensor, &view)):
        return None
    cdef Hold hold = hold_torch(tensor)
    if not describe_torch(tensor, &view) or view.device_type != DL_CPU:
        return None
    cdef cnp.ndarray array = array_from_view(&view, hold, True)
    return array if lies_within(&view, hold.storage) else None


cdef object memory_of_torch(object tensor, bint writing):
    """An array or a GPU's view, which holds the storage in place for as long as it lives."""
    memory = view_of_torch(tensor)
    if memory is not None:
        return memory
    cdef Hold hold
    with _tensors.refusing(tensor), sys.modules["torch"]._C._DisableFuncTorch():
        tensor = _torch_tensors.resolve(tensor, writing)
        hold = hold_torch(tensor)
        if tensor.is_cuda:
            return _gpu.of_torch(tensor, hold)
        hold.capsule = sys.modules["torch"].utils.dlpack.to_dlpack(tensor.detach())
    return array_from_capsule(hold.capsule, hold)


cdef int note_write(object tensor, object memory) except -1:
    """Tells autograd, if `memory` is a torch tensor's. That may be behind a wrapper."""
    if cnp.PyArray_Check(tensor):
        return 0
    if type(memory) is rows_view:
        return note_write(tensor.tensor, memory.whole)
    owner = memory.base if type(memory) is np_ndarray else memory.owner
    if type(owner) is Hold:
        inner = (<Hold>owner).tensor
        torch_increment_version(
            (tensor, inner) if inner is not tensor and is_torch(tensor) else (inner,))
    return 0


cdef tuple torch_parts(object out, list leaves):
    if torch_tensor is None or out is None or type(out) is np_ndarray:
        return ()
    parts = (out,) if type(out) is torch_tensor else leaves or tensors_of(out)
    parts = [part.tensor if type(part) is rows_type else part for part in parts]
    return tuple([part for part in parts if is_torch(part)])


cdef void note_written(tuple tensors) noexcept:
    torch_increment_version(tensors)
