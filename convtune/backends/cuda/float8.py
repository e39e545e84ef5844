"""CuPy has no float8, so such an array is one of bytes that reports another dtype.

Only convtune sees these arrays, as its views of PyTorch's tensors and as its own temporaries.
"""

import functools
from typing import Any

import numpy as np

from convtune.backends.device import Array
from convtune.core.dtypes import FP8, numpy_dtype

BYTE = np.dtype(np.uint8)


def is_float8(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == FP8


def of_bytes(array: Array) -> Array:
    """View CuPy's array of bytes as float8. Slices and other views of the result keep its type."""
    return array.view(type=_array_type())


def as_bytes(array: Array) -> Array:
    """Return what CuPy can work on: the bytes of a float8 array, and any other array as it is."""
    return array.view(type=type(array).__base__) if is_float8(array.dtype) else array


@functools.cache
def _array_type() -> type:
    import cupy

    return type("Float8Array", (cupy.ndarray,), {"dtype": numpy_dtype(FP8)})
