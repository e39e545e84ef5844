"""Tensors, filters and convolutions, described without data: checked once, and immutable."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np

from convtune.backends.device import Array
from convtune.core.dtypes import ALL_DTYPES, checked_dtype
from convtune.core.geometry import NAMED_PADDINGS, check_ranks, forward_problem
from convtune.core.problem import NCHW, Shape
from convtune.core.strides import check_layout, from_logical, read_order, to_logical
from convtune.errors import ArgumentError, ArgumentTypeError, suggestion
from convtune.interop.arrays import spec_of
from convtune.interop.foreign import as_native

MODES = ("cross_correlation", "convolution")


def integer(value: Any, name: str, least: int) -> int:
    # The usual type is tried first: an abstract one is slow to check.
    if type(value) is not int and (not isinstance(value, Integral) or isinstance(value, bool)):
        raise ArgumentTypeError(f"{name} has {value!r}; expected an integer of {least} or more")
    if not least <= int(value) < 2**62:
        raise ArgumentError(f"{name} has {value}; expected an integer from {least} to 2**62")
    return int(value)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def integers(value: Any, name: str, least: int) -> int | Shape:
    """Check one integer for all spatial axes, or one for each."""
    if _is_sequence(value):
        return tuple(integer(item, name, least) for item in value)
    return integer(value, name, least)


def checked_shape(value: Any, name: str) -> Shape:
    if type(value) is not tuple and (not _is_sequence(value) or getattr(value, "ndim", 1) > 1):
        hint = "; pass its shape" if hasattr(value, "shape") else ""
        raise ArgumentTypeError(
            f"{name} is {type(value).__name__}; expected a tuple of integers{hint}"
        )
    return tuple([integer(item, name, 0) for item in value])


def _checked_padding(value: Any) -> Any:
    if isinstance(value, str):
        if value not in NAMED_PADDINGS:
            raise ArgumentError(f"padding is {value!r}; {suggestion(value, NAMED_PADDINGS)}")
        return value
    if not _is_sequence(value):
        return integer(value, "padding", 0)
    axes = [integers(axis, "padding", 0) for axis in value]
    if any(isinstance(axis, tuple) and len(axis) != 2 for axis in axes):
        raise ArgumentError(f"padding is {value!r}; each axis takes an integer or (before, after)")
    return tuple(axis if isinstance(axis, tuple) else (axis, axis) for axis in axes)


@dataclass(frozen=True, init=False)
class _ArrayDescriptor:
    shape: Shape
    dtype: str
    layout: str
    order: str

    def __init__(
        self, shape: Any, dtype: Any, layout: str = NCHW, order: str | None = None
    ) -> None:
        checked = checked_shape(shape, "shape")
        least = 2 if isinstance(self, FilterDescriptor) else 1
        if not least <= len(checked) <= 5:
            raise ArgumentError(f"shape is {checked}; expected {least} to 5 axes")
        layout = check_layout(layout)
        order = layout if order is None else check_layout(order, "order")
        dtype = checked_dtype(dtype, "dtype", ALL_DTYPES)
        vars(self).update(shape=checked, dtype=dtype, layout=layout, order=order)

    @classmethod
    def of(cls, array: Array, layout: str = NCHW) -> Self:
        """Describe an array, with the memory order that its strides show."""
        spec = spec_of(as_native(array, "array"), "array")
        plain = cls(spec.shape, spec.dtype, layout)
        if len(spec.shape) < 3:
            return plain
        logical = to_logical(spec.shape, layout), to_logical(spec.strides, layout)
        return cls(
            spec.shape, spec.dtype, layout, read_order([logical], spec.dtype.itemsize, layout)
        )


@dataclass(frozen=True, init=False)
class TensorDescriptor(_ArrayDescriptor):
    """An input or an output. ``layout`` is the order of its axes, ``order`` that in memory."""


@dataclass(frozen=True, init=False)
class FilterDescriptor(_ArrayDescriptor):
    """A filter. ``layout`` is the order of its axes, ``order`` that in memory."""


@dataclass(frozen=True)
class ConvolutionDescriptor:
    """The geometry of a convolution, at any rank that its per-axis values allow."""

    padding: Any = 0
    stride: Any = 1
    dilation: Any = 1
    groups: int = 1
    mode: str = "cross_correlation"
    allow_tf32: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.mode, str) or self.mode not in MODES:
            raise ArgumentError(f"mode is {self.mode!r}; {suggestion(self.mode, MODES)}")
        if not isinstance(self.allow_tf32, bool | None):
            raise ArgumentTypeError(f"allow_tf32 is {self.allow_tf32!r}; expected a bool or None")
        vars(self).update(
            padding=_checked_padding(self.padding),
            stride=integers(self.stride, "stride", 1),
            dilation=integers(self.dilation, "dilation", 1),
            groups=integer(self.groups, "groups", 1),
            mode=str(self.mode),
        )

    def output_shape(self, x: TensorDescriptor, w: FilterDescriptor) -> Shape:
        """Return the shape of the forward pass's result, in the layout of ``x``."""
        for name, given, kind in (("x", x, TensorDescriptor), ("w", w, FilterDescriptor)):
            if not isinstance(given, kind):
                raise ArgumentTypeError(
                    f"{name} is a {type(given).__name__}; expected a {kind.__name__}"
                )
        batched = check_ranks(x.shape, w.shape, "x", "w")
        shapes = to_logical(x.shape, x.layout, batched), to_logical(w.shape, w.layout)
        return from_logical(forward_problem(*shapes, self, x.dtype).y, x.layout, batched)
