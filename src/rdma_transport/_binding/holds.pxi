# Keeps a tensor's pages in place while a transfer borrows them, or they are registered.

from cpython.buffer cimport PyObject_CheckBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.object cimport PyObject
from cpython.weakref cimport PyWeakref_NewRef
from libc.string cimport memcmp

# Where the `resizable` flag lies in torch's StorageImpl. Python can clear it, but never set it
# again. Swapping in a storage that has it cleared would also swap the deleter, by which torch
# knows shared memory and CUDA's blocks: `is_shared` and `record_stream` would go wrong meanwhile.
cdef Py_ssize_t resizable_offset = 0
cdef enum:
    STORAGE_IMPL_HEAD = 80
cdef str CANNOT_HOLD = "this release of torch cannot keep a storage in place; use tensor.numpy()"


cdef inline uint8_t *storage_impl(object storage) except NULL:
    return <uint8_t *><uintptr_t>storage._cdata


cdef Py_ssize_t find_resizable_offset() except -1:
    """Compares a storage with a slice of it, which is not resizable, and then proves the flag."""
    whole = sys.modules["torch"].UntypedStorage(8, device="cpu")
    part = whole[0:8]
    cdef uint8_t *of_whole = storage_impl(whole)
    cdef uint8_t *of_part = storage_impl(part)
    cdef Py_ssize_t offset
    for offset in reversed(range(STORAGE_IMPL_HEAD)):
        if of_whole[offset] == 1 and of_part[offset] == 0:
            of_whole[offset] = 0
            try:
                if not whole.resizable():
                    return offset
            finally:
                of_whole[offset] = 1
    raise TypeError(CANNOT_HOLD)


cdef dict storage_locks = {}

# `Tensor.numpy` clears that flag for good, which leaves no trace while a lock has it cleared. So
# its C function is wrapped. The method stays the same object, by which torch's tracers know it.
cdef extern from "Python.h":
    ctypedef object (*PyCFunctionWithKeywords)(PyObject *, PyObject *, PyObject *)
    ctypedef struct PyMethodDef:
        void *ml_meth
        int ml_flags
    ctypedef struct PyMethodDescrObject:
        PyMethodDef *d_method
    enum:
        METH_VARARGS
        METH_KEYWORDS

cdef PyCFunctionWithKeywords torch_numpy = NULL


cdef object numpy_noting_export(PyObject *tensor, PyObject *arguments, PyObject *keywords):
    array = torch_numpy(tensor, arguments, keywords)
    if not (storage_locks and type(array) is np_ndarray and is_torch(array.base)):
        return array
    with sys.modules["torch"]._C.DisableTorchFunction():
        storage = array.base.untyped_storage()
    cdef uint8_t *resizable = storage_impl(storage) + resizable_offset
    cdef StorageLock lock = storage_locks.get(storage)
    if lock is not None:
        lock.was_resizable = 0
    # Another thread may have ended the last hold since the export.
    resizable[0] = 0
    return array


cdef int wrap_torch_numpy() except -1:
    global torch_numpy
    method = sys.modules["torch"]._C.TensorBase.numpy
    if (type(method) is not type(str.join)
            or (<PyMethodDescrObject *>method).d_method.ml_flags != METH_VARARGS | METH_KEYWORDS):
        raise TypeError(CANNOT_HOLD)
    if torch_numpy == NULL:
        torch_numpy = <PyCFunctionWithKeywords>(<PyMethodDescrObject *>method).d_method.ml_meth
        (<PyMethodDescrObject *>method).d_method.ml_meth = <void *>numpy_noting_export
    return 0


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(8)
cdef class StorageLock:
    """Stops `resize_` and `share_memory_` from freeing a storage's pages while it has holds."""

    cdef object storage
    cdef uint8_t *resizable
    cdef uint8_t was_resizable
    # The newest of a linked list. These references are borrowed: a hold unlinks itself.
    cdef void *holds

    def share_fd(self):
        self.prepare_to_share()
        return type(self.storage)._share_fd_cpu_(self.storage)

    def share_filename(self):
        self.prepare_to_share()
        return type(self.storage)._share_filename_cpu_(self.storage)

    cdef list list_holds(self):
        cdef list holds = []
        cdef void *hold = self.holds
        while hold:
            holds.append(<Hold>hold)
            hold = (<Hold>hold).older
        return holds

    cdef int prepare_to_share(self) except -1:
        """Sharing moves the storage, which ends its registrations."""
        cdef Hold hold
        if self.storage.is_shared():
            return 0
        cdef list holds = self.list_holds()
        for hold in holds:
            if not hold.adoption:
                raise RuntimeError(
                    "the tensor cannot be moved to shared memory while a transfer borrows it; "
                    "wait for the transfer first")
        for hold in holds:
            if hold.adoption:
                (<Adoption>hold.adoption).close()
        return 0


@cython.final
@cython.internal
@cython.no_gc_clear
cdef class Hold:
    """One user's share of a StorageLock. It is the base of that user's array."""

    cdef object tensor
    cdef object storage
    cdef object capsule
    cdef StorageLock lock
    cdef void *older
    cdef void *newer
    cdef void *adoption
    # The tensor's address, and its extents followed by its strides.
    cdef char *data
    cdef bytes axes

    def __del__(self):
        self.release()

    cdef int release(self) except -1:
        cdef StorageLock lock = self.lock
        if lock is None:
            return 0
        # Until the lock is consistent again, nothing may run Python code or allocate.
        self.lock = None
        if self.older:
            (<Hold>self.older).newer = self.newer
        if self.newer:
            (<Hold>self.newer).older = self.older
        else:
            lock.holds = self.older
        if not lock.holds:
            lock.resizable[0] = lock.was_resizable
            del storage_locks[self.storage]
            attributes = <dict>self.storage.__dict__
            attributes.pop("_share_fd_cpu_", None)
            attributes.pop("_share_filename_cpu_", None)
        return self.undo_refused_resize()

    cdef int undo_refused_resize(self) except -1:
        """torch sets the new shape before it refuses, and would skip a second `resize_` to it."""
        cdef DLTensor view
        if self.axes is None or not describe_torch(self.tensor, &view):
            return 0
        cdef const int64_t *axes = <const int64_t *><const char *>self.axes
        cdef int count = len(self.axes) // (2 * sizeof(int64_t))
        if start_of(&view) != self.data or (
                view.ndim == count and memcmp(view.shape, axes, count * sizeof(int64_t)) == 0):
            return 0
        if not lies_within(&view, self.storage):
            _torch_tensors.restore_shape(self.tensor, [axes[at] for at in range(count)],
                                         [axes[count + at] for at in range(count)])
        return 0


cdef Hold hold_torch(object tensor):
    global resizable_offset
    cdef DLTensor view
    cdef size_t size
    if not resizable_offset:
        wrap_torch_numpy()
        resizable_offset = find_resizable_offset()
    cdef Hold hold = Hold.__new__(Hold)
    storage = tensor.untyped_storage()
    hold.tensor, hold.storage = tensor, storage
    if describe_torch(tensor, &view):
        hold.data = start_of(&view)
        size = view.ndim * sizeof(int64_t)
        hold.axes = PyBytes_FromStringAndSize(NULL, 2 * size)
        memcpy(<char *>hold.axes, view.shape, size)
        memcpy(<char *>hold.axes + size, view.strides, size)

    # An allocation may collect garbage and so switch threads, so all come before the look-up.
    cdef StorageLock fresh = StorageLock.__new__(StorageLock)
    fresh.storage = storage
    fresh.resizable = storage_impl(storage) + resizable_offset
    share_fd, share_filename = (<object>fresh).share_fd, (<object>fresh).share_filename
    cdef dict attributes = storage.__dict__
    cdef StorageLock lock = storage_locks.setdefault(storage, fresh)
    if lock is fresh:
        lock.was_resizable = lock.resizable[0]
        lock.resizable[0] = 0
        # Every way of sharing a storage calls one of these methods, which its attributes hide.
        attributes["_share_fd_cpu_"] = share_fd
        attributes["_share_filename_cpu_"] = share_filename
    else:
        hold.older = lock.holds
        (<Hold>hold.older).newer = <void *>hold
    lock.holds = <void *>hold
    hold.lock = lock
    return hold


def _release_borrowed_storages():
    """The parent's transfers do not go on in a forked child. Its registrations do."""
    cdef Hold hold
    for lock in list(storage_locks.values()):
        for hold in (<StorageLock>lock).list_holds():
            if not hold.adoption:
                hold.release()


os.register_at_fork(after_in_child=_release_borrowed_storages)


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(16)
cdef class HeldArray:
    cdef cnp.ndarray array
    cdef object hold


cdef object hold_array(cnp.ndarray array):
    """Returns what keeps the array alive, and stops the owner of its memory from moving it."""
    owner = array
    while True:
        if cnp.PyArray_Check(owner) and cnp.PyArray_BASE(owner):
            owner = <object>cnp.PyArray_BASE(owner)
        elif type(owner) is memoryview and cnp.PyArray_Check(owner.obj):
            owner = owner.obj
        else:
            break
    if type(owner) is Hold or type(owner) is Block:
        return array
    cdef HeldArray held = HeldArray.__new__(HeldArray)
    held.array = array
    if cnp.PyArray_Check(owner):
        # NumPy does not resize an array that has a weak reference, even with refcheck=False.
        held.hold = PyWeakref_NewRef(owner, None)
    elif is_torch(owner):
        held.hold = hold_torch(owner)
    elif PyObject_CheckBuffer(owner):
        # An exported buffer can be neither resized nor unmapped.
        try:
            held.hold = memoryview(owner)
        except (ValueError, BufferError) as error:
            raise TypeError(f"the array has no memory behind it: {error}") from None
    return held


@cython.final
@cython.no_gc_clear
cdef class Adoption:
    """Lets links keep an array's span registered, and holds its pages in place meanwhile."""

    cdef rt_region *region
    cdef object held
    cdef Hold hold

    def __cinit__(self, cnp.ndarray array not None):
        # Only the hold is kept of a torch tensor, so that a cycle through it can be collected.
        base = (<object>array).base
        if type(base) is Hold:
            self.hold = base
        else:
            self.held = hold_array(array)
            if type(self.held) is HeldArray and type((<HeldArray>self.held).hold) is Hold:
                self.hold = (<HeldArray>self.held).hold
        start, end = np.lib.array_utils.byte_bounds(array)
        self.region = rt_region_adopt(<void *><uintptr_t>start, end - start,
                                      cnp.PyArray_ISWRITEABLE(array))
        if not self.region:
            raise OutOfMemoryError("no memory for a registration")
        if self.hold is not None:
            self.hold.adoption = <void *>self

    def __del__(self):
        self.close()

    cpdef void close(self) noexcept:
        cdef rt_region *region = self.region
        cdef Hold hold = self.hold
        if not region:
            return
        self.region = NULL
        rt_region_forget(region)
        if hold is not None:
            hold.adoption = NULL
            hold.release()
        self.hold = self.held = None
