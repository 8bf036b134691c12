# What a plug-in in C or C++ needs to use the core that is inside this module.

from cpython.pycapsule cimport PyCapsule_New

cdef extern from "rdma_transport_table.h":
    """
    static rt_table_of_functions plugin_functions = {
        RT_TABLE_VERSION, RT_TABLE_FUNCTIONS(RT_TABLE_ENTRY)};
    """
    ctypedef struct rt_table_of_functions:
        pass
    rt_table_of_functions plugin_functions


def function_table():
    return PyCapsule_New(&plugin_functions, "rt_table_of_functions", NULL)


def engine_of_scope(Scope scope not None):
    return scope.live_engine()


def engine_handle(Engine engine not None):
    """It is valid while `engine` is referenced, also after it has been closed."""
    return PyCapsule_New(engine.handle, "rt_engine", NULL)


def resolve_transfer(Scope scope not None, bint sending, key, peer, step, timeout):
    """Checks a transfer's arguments as the scope's own methods do, and fills in the defaults."""
    cdef rt_key name
    cdef int rank
    cdef Transfer transfer = scope.prepare(sending, key, peer, step, &name, &rank)
    subject = Subject(
        "send" if sending else "recv",
        scope.label,
        transfer.text,
        name.step if name.has_step else None,
        None if rank == RT_ANY_PEER else rank,
        guest="" if transfer.guest is None else transfer.guest.name,
    )
    engine = scope.engine
    return engine, subject, transfer.guest, engine.timeout_of(timeout), engine.stall_warning
