"""The array API namespace, so that one piece of code serves NumPy and CuPy."""

from typing import Any, TypeAlias

import numpy as np
from array_api_compat import array_namespace, device

Array: TypeAlias = Any
"""A NumPy or CuPy array, or any other that follows the array API standard."""


def namespace(array: Array) -> Any:
    return array_namespace(array)


def on_device_of(values: np.ndarray, array: Array, dtype: Any = None) -> Array:
    """Copy host values to the device that holds `array`."""
    return namespace(array).asarray(values, dtype=dtype, device=device(array))


def zeros_on_device_of(shape: tuple[int, ...], array: Array) -> Array:
    return namespace(array).zeros(shape, dtype=array.dtype, device=device(array))


def arange_on_device_of(stop: int, array: Array) -> Array:
    return namespace(array).arange(stop, dtype=array.dtype, device=device(array))


def row_products(first: Array, second: Array) -> Array:
    """Return the dot products along the last axis."""
    if isinstance(first, np.ndarray):
        return np.vecdot(first, second)
    # CuPy has no vecdot, and its stand-in is a matrix product for each row.
    return namespace(first).sum(first * second, axis=-1)
