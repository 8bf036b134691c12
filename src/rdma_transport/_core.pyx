# cython: language_level=3, auto_pickle=False, binding=True
"""The boundary with the C core: convert, release the GIL, call, check."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_CheckSignals, PyErr_Clear
from cpython.long cimport PyLong_AsLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcpy

import functools
import hashlib
import importlib.metadata
import itertools
import math
import operator
import os
import sys
from collections.abc import Mapping
from time import monotonic

import numpy as np

from rdma_transport import (
    _arguments,
    _awaiting,
    _call_failures,
    _delivery,
    _exit,
    _frameworks,
    _gpu,
    _tensors,
)
from rdma_transport._diagnosis import Diagnosis, Ending, Subject, TreeOutline
from rdma_transport._errors import (
    ConfigError,
    OutOfMemoryError,
    TensorMismatchError,
    TransferCancelledError,
    TransferTimeoutError,
    TransportError,
    logger,
)
from rdma_transport._members import list_names
from rdma_transport._tensors import DEAD
from rdma_transport._tracing import Record

cnp.import_array()

include "_binding/declarations.pxi"
include "_binding/common.pxi"
include "_binding/dtypes.pxi"
include "_binding/memory.pxi"
include "_binding/dlpack.pxi"
include "_binding/torch.pxi"
include "_binding/gpu.pxi"
include "_binding/tensors.pxi"
include "_binding/rows.pxi"
include "_binding/tree.pxi"
include "_binding/shards.pxi"
include "_binding/ofi.pxi"
include "_binding/links.pxi"
include "_binding/engine.pxi"
include "_binding/totals.pxi"
include "_binding/transfer.pxi"
include "_binding/delivery.pxi"
include "_binding/waiting.pxi"
include "_binding/completion_queue.pxi"
include "_binding/scope.pxi"
include "_binding/publication.pxi"
include "_binding/fetch.pxi"
include "_binding/call.pxi"
include "_binding/collectives.pxi"
include "_binding/plugin.pxi"
