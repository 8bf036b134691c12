"""Finds a dtype by name, without importing ml_dtypes for the ones that NumPy has."""

import importlib
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


def find_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        return np.dtype(dtype)
    except TypeError:
        # That teaches NumPy names such as bfloat16.
        importlib.import_module("ml_dtypes")
        return np.dtype(dtype)
