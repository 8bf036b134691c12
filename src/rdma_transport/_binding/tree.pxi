# Trees: nested values as named tensors and a structure, and back.

cdef extern from "rdma_transport.h" nogil:
    enum:
        RT_MAX_DEPTH
        RT_MAX_VALUES
        RT_MAX_DESCRIPTION
        RT_MAX_PART_NAME

    ctypedef enum rt_node_kind:
        RT_NODE_DICT, RT_NODE_LIST, RT_NODE_TUPLE, RT_NODE_TENSOR, RT_NODE_NONE, RT_NODE_BOOL
        RT_NODE_INT, RT_NODE_FLOAT, RT_NODE_TEXT, RT_NODE_BYTES, RT_NODE_SCALAR

    ctypedef struct rt_node:
        rt_node_kind kind
        uint32_t number
        rt_bytes bytes

    bint rt_structure_next(rt_bytes *rest, rt_node *)
    bint rt_structure_check(rt_bytes structure, size_t parts)


@cython.final
cdef class Tree:
    """Dicts, lists and tuples around tensors and plain values, which travel as one transfer."""

    cdef readonly object value

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"<Tree of a {type(self.value).__name__}>"


cdef str path_step(object key):
    # Python refuses to write a very long integer in decimal.
    return f"[{key!r}]" if type(key) is str or key.bit_length() < 1000 else f"[{key:#x}]"


@cython.final
@cython.internal
cdef class FlatTree:
    # (path, tensor) for each tensor, whose node has its index here.
    cdef list leaves
    cdef bytearray structure
    # Where each of those nodes has its number.
    cdef list numbers_at
    # The keys that lead to the value being walked.
    cdef list keys
    cdef Py_ssize_t values
    cdef Py_ssize_t size

    def __cinit__(self, Tree tree not None):
        self.leaves, self.numbers_at, self.keys, self.structure = [], [], [], bytearray()
        self.walk(tree)

    cdef str path(self):
        return "".join([path_step(key) for key in self.keys])

    cdef str where(self):
        path = self.path()
        return f"tree{path if len(path) <= 200 else path[:150] + '...' + path[-50:]}"

    cdef int reserve(self, Py_ssize_t size) except -1:
        self.size += size
        if self.size > RT_MAX_DESCRIPTION:
            raise ConfigError(
                f"a tree's keys, paths and plain values may take {RT_MAX_DESCRIPTION} bytes, which "
                f"is passed at {self.where()}; a memoryview or an array does not count")
        return 0

    cdef int put(self, rt_node_kind kind, uint32_t number) except -1:
        cdef char head[5]
        head[0] = kind
        memcpy(&head[1], &number, 4)
        self.reserve(5)
        self.structure += head[:5]
        return 0

    cdef int put_bytes(self, rt_node_kind kind, bytes data) except -1:
        self.reserve(len(data))
        self.put(kind, len(data))
        self.structure += data
        return 0

    cdef bint put_plain(self, object value) except -1:
        cdef double real
        if value is None:
            self.put(RT_NODE_NONE, 0)
        elif type(value) is bool:
            self.put(RT_NODE_BOOL, value)
        elif type(value) is int:
            self.put_bytes(RT_NODE_INT,
                           value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
        elif type(value) is float:
            real = value
            self.put_bytes(RT_NODE_FLOAT, (<char *>&real)[:8])
        elif type(value) is str:
            self.put_bytes(RT_NODE_TEXT, value.encode("utf-8", "surrogatepass"))
        elif type(value) is bytes:
            self.put_bytes(RT_NODE_BYTES, value)
        else:
            return False
        return True

    cdef int put_scalar(self, object value) except -1:
        array = np.asarray(value)
        try:
            return self.put_bytes(RT_NODE_SCALAR, bytes([code_of(array)]) + array.tobytes())
        except TypeError as error:
            raise TypeError(f"{self.where()}: {error}") from None

    cdef int put_tensor(self, object tensor) except -1:
        path = self.path()
        if len(path) > RT_MAX_PART_NAME // 4 and len(path.encode()) > RT_MAX_PART_NAME:
            raise ConfigError(
                f"a tensor's path may take {RT_MAX_PART_NAME} bytes, and {self.where()} takes more")
        if len(self.leaves) == RT_MAX_PARTS:
            raise ConfigError(f"the tree has more tensors than the limit of {RT_MAX_PARTS}")
        self.reserve(len(path))
        self.put(RT_NODE_TENSOR, len(self.leaves))
        self.numbers_at.append(len(self.structure) - 4)
        self.leaves.append((path, tensor))
        return 0

    cdef object key_of(self, object key):
        if isinstance(key, str):
            return str.__str__(key)
        if isinstance(key, (int, np.integer)) and type(key) is not bool:
            return int(key)
        raise TypeError(
            f"{self.where()} has the key {key!r:.80}, and a tree's keys are text or integers")

    cdef int put_container(self, rt_node_kind kind, object container) except -1:
        if len(self.keys) == RT_MAX_DEPTH:
            raise ConfigError(f"{self.where()} is deeper than the limit of {RT_MAX_DEPTH} levels; "
                              "does the tree contain itself?")
        cdef tuple children = tuple(container.items() if kind == RT_NODE_DICT else container)
        self.count(len(children))
        self.put(kind, len(children))
        for key, child in enumerate(children):
            if kind == RT_NODE_DICT:
                key, child = self.key_of(child[0]), child[1]
                self.put_plain(key)
            self.keys.append(key)
            self.walk(child)
            self.keys.pop()
        return 0

    cdef int count(self, Py_ssize_t children) except -1:
        self.values += children
        if self.values >= RT_MAX_VALUES:
            raise ConfigError(f"the tree has more values than the limit of {RT_MAX_VALUES}")
        return 0

    cdef int walk(self, object value) except -1:
        for _ in range(RT_MAX_DEPTH):
            if type(value) is not Tree:
                break
            value = (<Tree>value).value
        if type(value) is np_ndarray or type(value) is torch_tensor:
            return self.put_tensor(value)
        if self.put_plain(value):
            return 0
        if isinstance(value, (list, tuple)):
            return self.put_container(
                RT_NODE_LIST if isinstance(value, list) else RT_NODE_TUPLE, value)
        if isinstance(value, Mapping):
            return self.put_container(RT_NODE_DICT, value)
        if isinstance(value, np.generic):
            return self.put_scalar(value)
        if isinstance(value, (int, float, complex, str, bytes)):
            raise TypeError(f"{self.where()} is a {type(value).__name__}, and a tree's plain "
                            "values are None, bool, int, float, str and bytes; convert it to one")
        return self.put_tensor(value)

    cdef void renumber(self, Py_ssize_t index, uint32_t number) noexcept:
        memcpy(<char *>self.structure + <Py_ssize_t>self.numbers_at[index], &number, 4)


cdef object identity_of(const rt_part *part, object tensor, object box):
    """What is equal for the same view of the same memory, or else for the same object."""
    if part.rows or not all([part.shape[axis] for axis in range(part.dimensions)]):
        return id(tensor), box
    return (<uintptr_t>part.data, part.dtype, box, (<char *>part.shape)[:8 * part.dimensions],
            (<char *>part.strides)[:8 * part.dimensions] if part.strides else None)


cdef list find_twins(const rt_tensor *tensor, object items, list boxes):
    """For each part, the first that is the same object, or the same view of the same memory."""
    cdef dict by_address = {}, by_identity = {}, by_object = {}
    cdef list twins = []
    cdef size_t index, first
    for index in range(tensor.count):
        first = by_address.setdefault(<uintptr_t>tensor.parts[index].data, index)
        # Most parts have an address of their own, and need no closer look.
        for it in (first, index) if first != index else ():
            identity = identity_of(&tensor.parts[<size_t>it], items[it][1], boxes and boxes[it])
            first = by_identity.setdefault(identity, it)
        # A tensor that had to be copied has other memory each time.
        twins.append(by_object.setdefault(id(items[index][1]), first) if boxes is None else first)
    return twins


cdef str tied_name(list paths):
    """The name under which tied tensors travel, so that `out` fits only if it is tied alike."""
    if len(paths) == 1:
        return paths[0]
    paths.sort()
    digest = hashlib.sha256("\n".join(paths).encode()).hexdigest()[:16]
    if len(paths) == 2 and len(paths[0]) + len(paths[1]) < 1000:
        return f"{paths[0]} tied to {paths[1]}"
    return f"{paths[0][:1000]} tied to {len(paths) - 1} more ({digest})"


cdef tuple fill_tree(rt_tensor *into, Tree tree, bint writing):
    """As fill_parts, with one part for each set of tied tensors, in the order of their names."""
    cdef FlatTree flat = FlatTree(tree)
    cdef tuple kept = fill_parts(into, RT_TREE, tuple(flat.leaves), writing)
    cdef dict tied = {}
    for index, twin in enumerate(find_twins(into, flat.leaves, None)):
        tied.setdefault(twin, []).append(index)
    cdef list named = sorted([(tied_name([flat.leaves[it][0] for it in indices]), indices)
                              for indices in tied.values()])
    cdef Parts parts = Parts(len(named))
    cdef Py_ssize_t number
    for number, (name, indices) in enumerate(named):
        parts.parts[number] = into.parts[<Py_ssize_t>indices[0]]
        parts.parts[number].name = utf8_of(name, "a path")
        for index in indices:
            flat.renumber(index, number)
    into[0] = rt_tensor(RT_TREE, len(named), parts.parts, parts.keep(flat.structure))
    return (parts, tuple([(name, flat.leaves[indices[0]][1]) for name, indices in named]),
            *[kept[2 + indices[0]] for _, indices in named])


cdef object build_scalar(rt_bytes value):
    dtype = dtype_of(<uint8_t>value.data[0])
    data = value.data[1:value.length]
    # This machine's NumPy may lack the sender's long double.
    return data if dtype is None else np.frombuffer(data, dtype)[0]


cdef object build_text(rt_bytes text):
    try:
        return PyUnicode_DecodeUTF8(text.data, text.length, "surrogatepass")
    except UnicodeDecodeError:
        return text_of(text)


cdef object build_container(rt_bytes *rest, const rt_node *node, list tensors):
    if node.kind == RT_NODE_DICT:
        return dict([(build_node(rest, tensors), build_node(rest, tensors))
                     for _ in range(node.number)])
    values = [build_node(rest, tensors) for _ in range(node.number)]
    return values if node.kind == RT_NODE_LIST else tuple(values)


cdef object build_node(rt_bytes *rest, list tensors):
    cdef rt_node node
    cdef double real
    rt_structure_next(rest, &node)
    if node.kind <= RT_NODE_TUPLE:
        return build_container(rest, &node, tensors)
    if node.kind == RT_NODE_TENSOR:
        return tensors[node.number]
    if node.kind == RT_NODE_BOOL:
        return node.number != 0
    if node.kind == RT_NODE_INT:
        return int.from_bytes(node.bytes.data[:node.bytes.length], "little", signed=True)
    if node.kind == RT_NODE_FLOAT:
        memcpy(&real, node.bytes.data, 8)
        return real
    if node.kind == RT_NODE_TEXT:
        return build_text(node.bytes)
    if node.kind == RT_NODE_BYTES:
        return node.bytes.data[:node.bytes.length]
    return build_scalar(node.bytes) if node.kind == RT_NODE_SCALAR else None


cdef object build_tree(rt_bytes structure, list tensors):
    """From a structure that the core has checked, and its tensors by position."""
    return build_node(&structure, tensors)


cdef rt_bytes structure_of(rt_bytes description) noexcept:
    cdef rt_reader reader
    rt_reader_open(&reader, description)
    return reader.structure


def tensors_of(value):
    """Each tensor of a tree or a mapping, or else the value itself."""
    if type(value) is not Tree:
        return list(value.values()) if isinstance(value, Mapping) else [value]
    cdef FlatTree flat = FlatTree(value)
    return [tensor for _, tensor in flat.leaves]
