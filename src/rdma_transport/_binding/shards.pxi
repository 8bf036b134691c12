# A value to publish or to fetch into, whose tensors may be boxes of larger ones.

from rdma_transport import _shards

cdef extern from "rdma_transport_publish.h" nogil:
    ctypedef struct rt_placement:
        const int64_t *offset
        const int64_t *shape
        size_t twin

    ctypedef struct rt_value:
        rt_tensor tensor
        const rt_placement *placements
        const uintptr_t *streams

cdef type shard_type = _shards.Shard


cdef bint fits_box(const rt_part *part, tuple box) except -1:
    offset, shape, extent = box
    if len(shape) != part.dimensions:
        return False
    for axis in range(part.dimensions):
        if part.shape[axis] > <int64_t>shape[axis] - <int64_t>offset[axis]:
            return False
        if extent is not None and part.shape[axis] != extent[axis]:
            return False
    return True


@cython.final
@cython.internal
cdef class Value:
    cdef rt_value described
    # (name, tensor) as they were given; the names of a tree are its paths.
    cdef tuple leaves
    # (name, tensor) without shards' wrappers, and the box of each or None.
    cdef list locals
    cdef list boxes
    cdef list twins
    # What must live as long as the core uses the memory.
    cdef tuple kept
    cdef object structure
    cdef object arrays

    def __cinit__(self, value, bint writing):
        cdef FlatTree flat
        cdef rt_form form = RT_ARRAY
        self.leaves, self.structure = (("", value),), b""
        if value is DEAD and not writing:
            form, self.leaves = RT_DEAD, ()
        elif type(value) is Tree:
            flat = FlatTree(value)
            form, self.leaves, self.structure = RT_TREE, tuple(flat.leaves), flat.structure
        elif isinstance(value, Mapping):
            form, self.leaves = RT_MAPPING, tuple(value.items())
        self.unwrap(form)
        self.kept = fill_parts(&self.described.tensor, form, tuple(self.locals), writing)
        self.twins = find_twins(&self.described.tensor, self.locals, self.boxes)
        self.place()

    cdef int unwrap(self, rt_form form) except -1:
        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
        self.locals, self.boxes = [], []
        for leaf in self.leaves:
            name, tensor = leaf
            box = None
            if type(tensor) is shard_type:
                tensor, box = tensor._tensor, tensor._box
            elif type(tensor) is not np_ndarray and isinstance(tensor, dtensor):
                try:
                    tensor, box = _shards.split_dtensor(tensor)
                except TypeError as error:
                    raise located(error, form, str(name)) from None
            self.locals.append(leaf if box is None else (name, tensor))
            self.boxes.append(box)
        return 0

    cdef int place(self) except -1:
        """Completes what fill_parts has described."""
        cdef rt_tensor *tensor = &self.described.tensor
        cdef const rt_part *part
        cdef cnp.ndarray table = np.empty(tensor.count * sizeof(rt_placement), np.uint8)
        cdef rt_placement *placements = <rt_placement *>cnp.PyArray_DATA(table)
        cdef cnp.ndarray room = np.empty(
            sum([2 * len(box[1]) for box in self.boxes if box is not None]), np.int64)
        cdef int64_t *numbers = <int64_t *>cnp.PyArray_DATA(room)
        for index in range(tensor.count):
            part, box = &tensor.parts[index], self.boxes[index]
            placements[index] = rt_placement(NULL, NULL, self.twins[index])
            if box is None:
                continue
            if not fits_box(part, box):
                extent = tuple([part.shape[axis] for axis in range(part.dimensions)])
                raise located(ConfigError(_shards.explain_misfit(box, extent)), tensor.form,
                              self.leaves[index][0])
            placements[index].offset, placements[index].shape = numbers, numbers + part.dimensions
            for number in box[0] + box[1]:
                numbers[0] = number
                numbers += 1
        cdef cnp.ndarray streams = streams_of_parts(self.kept[2:])
        tensor.structure = (<Parts>self.kept[0]).keep(self.structure)
        self.described.placements, self.described.streams = placements, entries_of(streams)
        self.arrays = table, room, streams
        return 0

    cdef dict distinct(self):
        return {str(twin): self.locals[twin][1] for twin in self.twins}

    cdef int replace(self, dict copies) except -1:
        """Takes copies of the `distinct` tensors in their place."""
        cdef rt_tensor *tensor = &self.described.tensor
        self.locals = [(it[0], copies[str(twin)]) for it, twin in zip(self.locals, self.twins)]
        self.kept = fill_parts(tensor, tensor.form, tuple(self.locals), False)
        return self.place()
