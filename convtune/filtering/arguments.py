"""Checks of the arguments that ``signal`` and ``ndimage`` share."""

import functools
import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from convtune import backends
from convtune.backends.base import Backend
from convtune.backends.device import Array
from convtune.core.dtypes import DTYPES
from convtune.core.problem import Shape
from convtune.errors import ArgumentError, ArgumentTypeError, suggestion
from convtune.filtering.stencil import MOST_AXES, Reach
from convtune.interop.arrays import describe


def as_array(value: Any, name: str) -> tuple[Array, Backend]:
    """Return an array of numbers, and its device."""
    if type(value) is not np.ndarray and backends.gpus_holding(value) is None:
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ArgumentError(f"{name} is not an array: {error}") from None
    check_dtype(value.dtype, name)
    return value, describe(value, name)[3]


@functools.lru_cache(256)
def check_dtype(dtype: np.dtype[Any], name: str) -> None:
    if dtype.kind not in "biu" and dtype.name not in DTYPES:
        raise ArgumentTypeError(
            f"{name} has the dtype {dtype}; expected bool, an integer or one of {', '.join(DTYPES)}"
        )


def check_word(word: Any, name: str, words: Collection[str]) -> None:
    if not isinstance(word, str) or word not in words:
        raise ArgumentError(f"{name} is {word!r}; {suggestion(word, words)}")


def as_integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} has {value!r}; expected an integer") from None


def as_number(value: Any, name: str) -> Any:
    """Return the Python number that a scalar or an array of one element holds."""
    if type(value) is float or type(value) is int:
        return value
    array, backend = as_array(value, name)
    if array.size != 1:
        raise ArgumentError(f"{name} has the shape {array.shape}; expected one number")
    return backend.download(array).item()


def checked_axes(axes: Any, rank: int, name: str = "axes") -> Shape:
    """Return axes as numbers from 0, in the order in which they were given. None means all."""
    if axes is None:
        return tuple(range(rank))
    listed = [as_integer(axis, name) for axis in (axes if np.iterable(axes) else [axes])]
    found = tuple([axis % rank for axis in listed if -rank <= axis < rank])
    if len(set(found)) < len(listed):
        raise ArgumentError(f"{name} is {axes!r}; expected distinct axes of an array with {rank}")
    return found


def check_reach(reach: Reach, kernel: Shape, name: str) -> None:
    if (count := len(reach) - reach.count(None)) > MOST_AXES:
        raise ArgumentError(
            f"{name} has the shape {kernel}, and would slide along {count} axes; "
            f"convtune convolves at most {MOST_AXES} axes at once"
        )
