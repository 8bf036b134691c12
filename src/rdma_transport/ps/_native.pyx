# cython: language_level=3
"""The parameter server's C: updates, tables and the look-up service."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

import numpy as np

from rdma_transport import _core

cnp.import_array()

cdef extern from "pthread.h" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t *, void *)

cdef extern from "updates.h" nogil:
    ctypedef enum ps_rule:
        PS_SGD, PS_MOMENTUM, PS_ADAM, PS_ADAGRAD

    ctypedef struct ps_numbers:
        double rate, decay, shrink, beta1, beta2, eps
        bint nesterov

    void ps_update(ps_rule, const ps_numbers *, bint wide, size_t count, void *param,
                   const void *grad, void *first, void *second)
    double ps_sum_of_squares(bint wide, size_t count, const void *values)
    void ps_add_rows(bint wide, size_t count, size_t width, const int64_t *places, const void *rows,
                     void *sums)

cdef extern from "lookups.h" nogil:
    ctypedef struct ps_table:
        int64_t rows, server, servers
        size_t width
        uint64_t seed
        float deviation
        pthread_mutex_t lock
        uint32_t *places
        int64_t *ids
        float *values
        uint32_t count

    int64_t ps_owner(int64_t id, int64_t servers)
    bint ps_deduplicate(size_t count, const int64_t *ids, int64_t servers, int64_t *distinct,
                        int64_t *places, int64_t *bounds)
    bint ps_table_holds(const ps_table *, size_t count, const int64_t *ids)
    void ps_table_read(ps_table *, size_t count, const int64_t *ids, float *rows)
    void ps_table_write(ps_table *, size_t count, const int64_t *ids, const float *rows)
    void ps_table_place(ps_table *, size_t count, const int64_t *ids, int64_t *places)

    ctypedef struct rt_table_of_functions
    ctypedef struct rt_engine
    ctypedef struct ps_lookups
    ps_lookups *ps_lookups_open(const rt_table_of_functions *, rt_engine *, const char *scope,
                                int64_t job, ps_table **tables, size_t table_count)
    void ps_lookups_serve(ps_lookups *)
    void ps_lookups_advance(ps_lookups *, int64_t step)
    void ps_lookups_stop(ps_lookups *)
    void ps_lookups_close(ps_lookups *)


cdef void *data_of(cnp.ndarray array, int kind, Py_ssize_t size, bint writing) except NULL:
    if array is None or not (cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), kind)
                             and cnp.PyArray_SIZE(array) == size and cnp.PyArray_ISCARRAY_RO(array)
                             and (not writing or cnp.PyArray_ISWRITEABLE(array))):
        raise TypeError(f"a dense{', writable' if writing else ''} array of {size} "
                        f"{cnp.PyArray_DescrFromType(kind)} is needed here, not {array!r:.80}")
    return cnp.PyArray_DATA(array)


cdef inline int real_kind(cnp.ndarray array) noexcept:
    return cnp.NPY_FLOAT64 if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64 else cnp.NPY_FLOAT32


cdef inline const int64_t *ids_of(cnp.ndarray ids) except NULL:
    return <const int64_t *>data_of(ids, cnp.NPY_INT64, cnp.PyArray_SIZE(ids), False)


# ---- Updates ----

cdef dict rules = {"sgd": PS_SGD, "momentum": PS_MOMENTUM, "adam": PS_ADAM, "adagrad": PS_ADAGRAD}


def update(str rule, cnp.ndarray param not None, cnp.ndarray grad not None, cnp.ndarray first=None,
           cnp.ndarray second=None, *, double rate, double decay=0, double shrink=1,
           double beta1=0, double beta2=0, double eps=0, bint nesterov=False):
    cdef ps_rule chosen = rules[rule]
    cdef ps_numbers numbers = ps_numbers(rate, decay, shrink, beta1, beta2, eps, nesterov)
    cdef int kind = real_kind(param)
    cdef Py_ssize_t size = cnp.PyArray_SIZE(param)
    cdef void *values = data_of(param, kind, size, True)
    cdef void *gradient = data_of(grad, kind, size, False)
    cdef void *one = NULL
    cdef void *other = NULL
    if chosen != PS_SGD:
        one = data_of(first, kind, size, True)
    if chosen == PS_ADAM:
        other = data_of(second, kind, size, True)
    with nogil:
        ps_update(chosen, &numbers, kind == cnp.NPY_FLOAT64, size, values, gradient, one, other)


def sum_of_squares(cnp.ndarray values not None):
    cdef int kind = real_kind(values)
    cdef Py_ssize_t size = cnp.PyArray_SIZE(values)
    cdef void *data = data_of(values, kind, size, False)
    cdef double total
    with nogil:
        total = ps_sum_of_squares(kind == cnp.NPY_FLOAT64, size, data)
    return total


def deduplicate(cnp.ndarray ids not None, int64_t servers):
    """The distinct ids by their servers, each id's place among them, and each server's bounds."""
    cdef const int64_t *given = ids_of(ids)
    cdef size_t count = cnp.PyArray_SIZE(ids)
    cdef cnp.ndarray distinct = np.empty(count, np.int64), places = np.empty(count, np.int64)
    cdef cnp.ndarray bounds = np.empty(servers + 1, np.int64)
    if servers < 1 or not ps_deduplicate(count, given, servers, <int64_t *>cnp.PyArray_DATA(distinct),
                                         <int64_t *>cnp.PyArray_DATA(places),
                                         <int64_t *>cnp.PyArray_DATA(bounds)):
        raise MemoryError(f"no memory to share {count} ids among {servers} servers")
    return distinct[:bounds[servers]], places, bounds.tolist()


def sum_rows(cnp.ndarray ids not None, cnp.ndarray rows not None, int64_t servers=1):
    """As `deduplicate`, with the sum of each distinct id's rows, in their order, for the places."""
    distinct, inverse, bounds = deduplicate(ids, servers)
    cdef int kind = real_kind(rows)
    cdef size_t count = len(ids), width = (<object>rows).shape[1]
    sums = np.zeros((len(distinct), width), rows.dtype)
    cdef const int64_t *places = <const int64_t *>data_of(inverse, cnp.NPY_INT64, count, False)
    cdef void *source = data_of(rows, kind, count * width, False)
    cdef void *target = cnp.PyArray_DATA(sums)
    with nogil:
        ps_add_rows(kind == cnp.NPY_FLOAT64, count, width, places, source, target)
    return distinct, sums, bounds


def checksum_rows(cnp.ndarray octets not None, cnp.ndarray ids=None):
    """The sum, modulo 2**64, of a hash of each row's id and bytes. By default the ids count up."""
    cdef size_t count = len(octets), width = (<object>octets).shape[1], at, start
    cdef const char *row = <const char *>data_of(octets, cnp.NPY_UINT8, count * width, False)
    cdef const int64_t *given = NULL
    cdef uint64_t total = 0, state, word
    if ids is not None:
        given = <const int64_t *>data_of(ids, cnp.NPY_INT64, count, False)
    with nogil:
        for at in range(count):
            state = mix(<uint64_t>given[at] if given else at)
            for start in range(0, width - width % 8, 8):
                memcpy(&word, row + start, 8)
                state = mix(state ^ word)
            word = 0
            memcpy(&word, row + width - width % 8, width % 8)
            total += mix(state ^ word)
            row += width
    return total


cdef inline uint64_t mix(uint64_t bits) noexcept nogil:
    bits = (bits + 1) * 0x9e3779b97f4a7c15ULL
    return bits ^ bits >> 32


# ---- Tables ----

def owners(cnp.ndarray ids not None, int64_t servers):
    """The server of each of a table's ids."""
    cdef const int64_t *given = ids_of(ids)
    cdef cnp.ndarray found = np.empty(len(ids), np.int64)
    cdef int64_t *servers_found = <int64_t *>cnp.PyArray_DATA(found)
    if servers < 1:
        raise ValueError("there must be a server")
    for index in range(<Py_ssize_t>len(ids)):
        servers_found[index] = ps_owner(given[index], servers)
    return found


@cython.final
cdef class TableRows:
    """One server's rows of a table. `ids` and `values` have those that are stored, by place."""

    cdef ps_table table
    cdef cnp.ndarray places, all_ids, all_values
    cdef readonly Py_ssize_t capacity

    def __cinit__(self, int64_t rows, size_t width, float deviation, uint64_t seed, int64_t server,
                  int64_t servers):
        self.capacity = -(-rows // servers)
        if self.capacity >= 2**32:
            raise MemoryError("a server holds less than 2**32 rows of one table")
        self.all_values = np.empty((self.capacity, width), np.float32)
        self.all_ids = np.empty(self.capacity, np.int64)
        self.places = np.zeros(self.capacity, np.uint32)
        self.table.rows, self.table.width = rows, width
        self.table.deviation, self.table.seed = deviation, seed
        self.table.server, self.table.servers = server, servers
        self.table.places = <uint32_t *>cnp.PyArray_DATA(self.places)
        self.table.ids = <int64_t *>cnp.PyArray_DATA(self.all_ids)
        self.table.values = <float *>cnp.PyArray_DATA(self.all_values)
        pthread_mutex_init(&self.table.lock, NULL)

    @property
    def ids(self):
        return self.all_ids[:self.table.count]

    @property
    def values(self):
        return self.all_values[:self.table.count]

    cdef const int64_t *checked(self, cnp.ndarray ids) except NULL:
        if not ps_table_holds(&self.table, cnp.PyArray_SIZE(ids), ids_of(ids)):
            raise IndexError("an id is out of range, or is another server's")
        return ids_of(ids)

    def read(self, cnp.ndarray ids not None, cnp.ndarray out not None):
        cdef const int64_t *given = self.checked(ids)
        cdef size_t count = cnp.PyArray_SIZE(ids)
        cdef float *rows = <float *>data_of(out, cnp.NPY_FLOAT32, count * self.table.width, True)
        with nogil:
            ps_table_read(&self.table, count, given, rows)

    def place(self, cnp.ndarray ids not None):
        """Returns the rows' places, after storing those that are new."""
        cdef const int64_t *given = self.checked(ids)
        cdef size_t count = cnp.PyArray_SIZE(ids)
        cdef cnp.ndarray places = np.empty(count, np.int64)
        cdef int64_t *found = <int64_t *>cnp.PyArray_DATA(places)
        with nogil:
            ps_table_place(&self.table, count, given, found)
        return places

    def write(self, cnp.ndarray ids not None, cnp.ndarray values not None):
        """For rows that have been placed."""
        cdef const int64_t *given = self.checked(ids)
        cdef size_t count = cnp.PyArray_SIZE(ids)
        cdef float *rows = <float *>data_of(values, cnp.NPY_FLOAT32, count * self.table.width, False)
        with nogil:
            ps_table_write(&self.table, count, given, rows)


@cython.final
@cython.no_gc_clear
cdef class LookupService:
    cdef ps_lookups *handle
    # What it borrows.
    cdef object engine, tables
    cdef bytes scope
    cdef cnp.ndarray pointers

    def __cinit__(self, endpoint, str scope, int64_t job, tables):
        self.engine, self.tables = _core.engine_of_scope(endpoint), tuple(tables)
        self.scope, self.pointers = scope.encode(), np.empty(len(self.tables), np.uintp)
        cdef ps_table **pointers = <ps_table **>cnp.PyArray_DATA(self.pointers)
        for index in range(<Py_ssize_t>len(self.tables)):
            pointers[index] = &(<TableRows?>self.tables[index]).table
        self.handle = ps_lookups_open(
            <rt_table_of_functions *>PyCapsule_GetPointer(_core.function_table(),
                                                          "rt_table_of_functions"),
            <rt_engine *>PyCapsule_GetPointer(_core.engine_handle(self.engine), "rt_engine"),
            self.scope, job, pointers, len(self.tables))
        if not self.handle:
            raise MemoryError("no memory to serve look-ups")

    def __dealloc__(self):
        ps_lookups_close(self.handle)

    def serve(self):
        """Returns after `stop`, or once the endpoint has closed."""
        with nogil:
            ps_lookups_serve(self.handle)

    def advance(self, int64_t step):
        with nogil:
            ps_lookups_advance(self.handle, step)

    def stop(self):
        with nogil:
            ps_lookups_stop(self.handle)
