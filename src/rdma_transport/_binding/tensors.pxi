# Python's tensors as the core's, and the core's results as arrays.

cdef type capsule_type = type(np.empty(0).__dlpack__())
cdef type gpu_view = _gpu.View


cdef object find_memory(object tensor, bint writing):
    if not is_torch(tensor):
        tensor = _tensors.expose(tensor, writing)
    if is_torch(tensor):
        return memory_of_torch(tensor, writing)
    if type(tensor) is capsule_type:
        tensor = array_from_capsule(tensor, tensor)
        if type(tensor) is np_ndarray:
            check_mapped(tensor)
    return tensor


cpdef object memory_of(object tensor, bint writing):
    """An array or a GPU's view of the tensor's memory, or for a source, perhaps of a copy.

    Of Rows, it is a RowsView.
    """
    if type(tensor) is not np_ndarray:
        if type(tensor) is rows_type:
            return memory_of_rows(tensor, writing)
        tensor = find_memory(tensor, writing)
        if type(tensor) is gpu_view:
            return tensor
    cdef cnp.ndarray array = <cnp.ndarray>tensor
    if writing and not cnp.PyArray_ISWRITEABLE(array):
        raise TypeError("out is read-only")
    if writing and not cnp.PyArray_IS_C_CONTIGUOUS(array) and _tensors.overlaps_itself(array):
        raise TypeError("out has elements that share memory, as a broadcast view does")
    return array


cpdef cnp.ndarray as_array(object tensor, bint writing):
    if type(tensor) is rows_type:
        raise TypeError("Rows cannot be viewed as one array; to_numpy copies them into one")
    memory = memory_of(tensor, writing)
    if type(memory) is gpu_view:
        raise TypeError("this call takes only tensors in host memory; move this one to the CPU")
    return memory


cdef object fill_part(rt_part *part, object tensor, bint writing):
    """Returns an array, what holds Rows, or for a tensor on a GPU a tuple."""
    memory = memory_of(tensor, writing)
    if writing:
        note_write(tensor, memory)
    return describe_part(part, memory, writing)


cdef object describe_part(rt_part *part, object memory, bint writing):
    if type(memory) is gpu_view:
        return fill_gpu_part(part, memory, writing)
    if type(memory) is rows_view:
        return describe_rows(part, memory, writing)
    cdef cnp.ndarray array = <cnp.ndarray>memory
    part.name = rt_bytes(NULL, 0)
    part.dtype = code_of(array)
    part.data = cnp.PyArray_DATA(array)
    part.dimensions = cnp.PyArray_NDIM(array)
    part.shape = <const int64_t *>cnp.PyArray_DIMS(array)
    part.strides = part.rows = NULL
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        part.strides = <const int64_t *>cnp.PyArray_STRIDES(array)
    return array


cdef inline object hold_part(object kept):
    return hold_array(<cnp.ndarray>kept) if cnp.PyArray_Check(kept) else kept


cdef object borrow_part(rt_part *part, object tensor, bint writing):
    """As fill_part, for a transfer that outlasts the call. Only a GPU's part gives a tuple."""
    return hold_part(fill_part(part, tensor, writing))


@cython.final
@cython.internal
cdef class Parts:
    cdef rt_part *parts
    cdef bytes structure

    def __cinit__(self, size_t count):
        self.parts = <rt_part *>PyMem_Malloc(count * sizeof(rt_part))
        if not self.parts:
            raise OutOfMemoryError(f"no memory to describe {count} tensors")

    def __dealloc__(self):
        PyMem_Free(self.parts)

    cdef rt_bytes keep(self, object structure) except *:
        self.structure = bytes(structure)
        return rt_bytes(self.structure, len(self.structure))


cdef inline rt_tensor tensor_of(rt_form form, size_t count, const rt_part *parts) noexcept:
    return rt_tensor(form, count, parts, rt_bytes(NULL, 0))


cdef object located(object error, rt_form form, str name):
    if form == RT_TREE:
        return type(error)(f"tree{name:.200}: {str(error).removesuffix(_tensors.TREE_ADVICE)}")
    return type(error)(f"{name!r:.200} in the mapping: {error}") if form == RT_MAPPING else error


cdef tuple fill_parts(rt_tensor *into, rt_form form, tuple items, bint writing):
    """Takes (name, tensor) pairs. Returns the parts, those pairs, and what each part borrows."""
    if len(items) > RT_MAX_PARTS:
        raise ConfigError(f"the mapping has {len(items)} tensors; the limit is {RT_MAX_PARTS}")
    cdef Parts parts = Parts(len(items))
    cdef list kept = [parts, items]
    cdef Py_ssize_t index
    for index in range(len(items)):
        name, tensor = items[index]
        if not isinstance(name, str):
            raise TypeError(f"the names in a mapping must be text, and {name!r:.80} is not; "
                            "rt.Tree takes integers too")
        try:
            kept.append(borrow_part(&parts.parts[index], tensor, writing))
        except (TypeError, ConfigError) as error:
            raise located(error, form, str(name)) from None
        parts.parts[index].name = utf8_of(name, "a name in a mapping")
    into[0] = tensor_of(form, len(items), parts.parts)
    # A tuple, since the garbage collector may empty a list while its owner still lives.
    return tuple(kept)


cdef object fill_tensor(rt_tensor *into, rt_part *only, object tensor, bint writing):
    """Returns what must live as long as the core uses the memory."""
    if type(tensor) is not np_ndarray and type(tensor) is not torch_tensor:
        if tensor is DEAD and not writing:
            into[0] = tensor_of(RT_DEAD, 0, NULL)
            return None
        if type(tensor) is Tree:
            return fill_tree(into, tensor, writing)
        if isinstance(tensor, Mapping):
            return fill_parts(into, RT_MAPPING, tuple(tensor.items()), writing)
    into[0] = tensor_of(RT_ARRAY, 1, only)
    return borrow_part(only, tensor, writing)


cdef cnp.ndarray streams_of(const rt_tensor *tensor, object kept):
    """One for each part, from what fill_tensor returned. None if all are in host memory."""
    if type(kept) is not tuple:
        return None
    return streams_of_parts((kept,) if tensor.form == RT_ARRAY else (<tuple>kept)[2:])


cdef cnp.ndarray streams_of_parts(tuple parts):
    for part in parts:
        if type(part) is tuple:
            streams = [it[0].stream if type(it) is tuple else RT_ON_HOST for it in parts]
            return np.array(streams, np.uintp)
    return None


cdef inline const uintptr_t *entries_of(cnp.ndarray streams) noexcept:
    if streams is None:
        return NULL
    return <const uintptr_t *>cnp.PyArray_DATA(streams)


cdef object next_array(rt_reader *reader, Block block, object convert):
    cdef char *payload = <char *>rt_region_data(block.region)
    block.size = reader.offset + reader.size
    array = array_over(block, payload + reader.offset, dtype_of(reader.part.dtype),
                       reader.part.dimensions, reader.part.shape, NULL, True)
    return array if convert is None else convert(array)


cdef object build_result(rt_bytes description, Block block, object convert):
    cdef rt_reader reader
    rt_reader_open(&reader, description)
    if reader.form == RT_DEAD:
        return DEAD
    if reader.form == RT_ARRAY:
        rt_reader_next(&reader)
        return next_array(&reader, block, convert)
    cdef list items = [None] * <Py_ssize_t>reader.count
    while rt_reader_next(&reader):
        items[reader.position] = (text_of(reader.part.name), next_array(&reader, block, convert))
    if reader.form == RT_TREE:
        return build_tree(reader.structure, [tensor for _, tensor in items])
    return dict(items)


cdef object outline(rt_bytes description):
    """(dtype name, shape), or a dictionary of those, for messages."""
    cdef rt_reader reader
    if not rt_reader_open(&reader, description):
        return None
    parts = TreeOutline() if reader.form == RT_TREE else {}
    while rt_reader_next(&reader):
        shape = tuple([reader.part.shape[index] for index in range(reader.part.dimensions)])
        parts[text_of(reader.part.name)] = (name_of_dtype(reader.part.dtype), shape)
    return parts if reader.form in (RT_MAPPING, RT_TREE) else parts.get("")
