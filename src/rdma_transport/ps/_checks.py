"""Checks of the numbers that users give."""

import math
import numbers
from typing import Any

import rdma_transport as rt


def whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise rt.ConfigError(f"{name} must be an integer of at least {least}, not {value!r:.80}")
    return int(value)


def real(name: str, value: Any, below: float = math.inf) -> float:
    """Also takes a 0-d array or tensor. A Python float leaves the dtype of arithmetic alone."""
    try:
        number = math.nan if isinstance(value, bool | str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < below:
        limit = "" if math.isinf(below) else f" and below {below:g}"
        raise rt.ConfigError(f"{name} must be a number of at least 0{limit}, not {value!r:.80}")
    return number
