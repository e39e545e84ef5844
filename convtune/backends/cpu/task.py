"""A convolution as the CPU algorithms see it, and its division into tiles.

Activations are viewed with axes (group, channel, sample, *spatial) and filters with axes
(group, filter, channel, *kernel), whatever their order in memory. A *position* is one sample
at one spatial index, and a *box* is a slice of each of those axes.
"""

import functools
import itertools
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convtune.core.dtypes import compute_dtype
from convtune.core.problem import (
    BACKWARD_DATA,
    FORWARD,
    NHWC,
    Problem,
    Shape,
    same_in_both_orders,
    span,
)

Floats = NDArray[Any]
Box = tuple[slice, ...]
ALL = (slice(None), slice(None))


class Task(NamedTuple):
    """A problem's geometry, with the samples as a first spatial axis whose kernel size is 1."""

    pass_: str
    groups: int
    channels: int  # of x, in one group
    filters: int  # channels of y, in one group
    input: Shape
    output: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape  # padding; negative where the input is cropped
    channels_last: bool
    dtype: np.dtype[Any]  # of the arithmetic
    plain_filter: bool  # w can go to BLAS as it is
    stored: str  # the operands' dtype, except that the filter of a uint8 x is int8
    flips: bool  # the filter
    result: str  # the dtype of the result and of z. It differs from ``stored`` only with 8 bits
    x_zero_point: int
    y_zero_point: int

    @staticmethod
    @functools.lru_cache(maxsize=8)  # every algorithm asks for the problem in hand
    def of(problem: Problem) -> "Task":
        x, w, y = problem.x, problem.w, problem.y
        extra = (1,) if len(x) == 2 else ()
        dtype = compute_dtype(problem.dtype)
        return Task(
            problem.pass_,
            problem.groups,
            w[1],
            w[0] // problem.groups,
            (x[0], *x[2:], *extra),
            (x[0], *y[2:], *extra),
            (1, *w[2:], *extra),
            (1, *problem.stride, *extra),
            (1, *problem.dilation, *extra),
            (0, *[before for before, _ in problem.padding], *[0] * len(extra)),
            problem.order == NHWC or all(map(same_in_both_orders, (x, w, y))),
            np.dtype(dtype),
            dtype == problem.dtype and not problem.flip,
            problem.dtype,
            problem.flip,
            problem.dtypes[2],
            problem.x_zero_point,
            problem.epilogue.zero_point,
        )

    @property
    def converts(self) -> bool:
        """Whether the operands have another dtype than the arithmetic."""
        return self.stored != compute_dtype(self.stored)

    @property
    def taps(self) -> int:
        return prod(self.kernel)

    @property
    def spans(self) -> Shape:
        return tuple(map(span, self.kernel, self.dilation))

    @property
    def unit_stride(self) -> bool:
        return max(self.stride) == 1

    @property
    def tiled(self) -> Shape:
        """The positions that tiles divide: those of dx for backward-data, else those of y."""
        return self.input if self.pass_ == BACKWARD_DATA else self.output

    @property
    def written_channels(self) -> int:
        return self.channels if self.pass_ == BACKWARD_DATA else self.filters

    @property
    def filter_size(self) -> int:
        return self.groups * self.filters * self.channels * self.taps

    @property
    def activation_bytes(self) -> int:
        """The bytes of x and y together, in the dtype of the arithmetic."""
        elements = prod(self.input) * self.channels + prod(self.output) * self.filters
        return elements * self.groups * self.dtype.itemsize

    def as_forward(self) -> "Task":
        """Restate backward-data at stride 1: dy meets the flipped, transposed filter."""
        return self._replace(
            pass_=FORWARD,
            channels=self.filters,
            filters=self.channels,
            input=self.output,
            output=self.input,
            before=tuple(size - 1 - pad for size, pad in zip(self.spans, self.before, strict=True)),
            plain_filter=False,
        )

    def input_extent(self, extent: Shape) -> Shape:
        """Return the extent of the padded input that an extent of the output reads."""
        axes = zip(extent, self.stride, self.kernel, self.dilation, strict=True)
        return tuple([(n - 1) * stride + (taps - 1) * gap + 1 for n, stride, taps, gap in axes])

    def input_start(self, box: Box) -> Shape:
        axes = zip(box, self.stride, self.before, strict=True)
        return tuple(part.start * stride - before for part, stride, before in axes)

    def output_extent(self, extent: Shape) -> Shape:
        """Return the largest extent of the output that reads an extent of the input."""
        axes = zip(extent, self.input, self.output, self.stride, self.spans, strict=True)
        return tuple(
            outputs if length == inputs else min(outputs, ceil_div(length + size - 1, stride))
            for length, inputs, outputs, stride, size in axes
        )

    def output_box(self, box: Box, extent: Shape) -> Box:
        """Return a box of y, of ``extent``, that holds every position which reads ``box`` of x."""
        axes = zip(box, extent, self.output, self.stride, self.spans, self.before, strict=True)
        starts = (
            min(max(0, ceil_div(part.start + before - size + 1, stride)), outputs - length)
            for part, length, outputs, stride, size, before in axes
        )
        return tuple(slice(start, start + n) for start, n in zip(starts, extent, strict=True))

    def tap_offsets(self) -> list[tuple[Shape, Shape]]:
        """Return each tap's index in the kernel, and how far it reads from a window's start."""
        taps = itertools.product(*map(range, self.kernel))
        return [
            (tap[1:], tuple(t * d for t, d in zip(tap, self.dilation, strict=True))) for tap in taps
        ]

    def is_matrix(self, extent: Shape, whole: Shape) -> bool:
        """Tell whether BLAS can take a box of an operand as (channel, position) without a copy."""
        first = next((axis for axis, length in enumerate(extent) if length > 1), len(extent))
        run = extent[first + 1 :] == whole[first + 1 :]
        return run and not self.converts and (self.channels_last or extent[0] == 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def extent_of(box: Box) -> Shape:
    return tuple([part.stop - part.start for part in box])


def tile_extent(whole: Shape, positions: int, parts: int, block: Shape) -> Shape:
    """Return the extent of even tiles of about ``positions``, for ``parts`` threads to share.

    Only the slowest axes are cut, so that a tile is one run of positions, and cuts fall on
    multiples of ``block``.
    """
    counts = list(map(ceil_div, whole, block))
    if parts == 1 and prod(counts) <= positions // prod(block):
        return whole
    room = max(1, min(positions // prod(block), ceil_div(prod(counts), parts)))
    axis = next(axis for axis in range(len(counts)) if prod(counts[axis + 1 :]) <= room)
    pieces = ceil_div(counts[axis], room // prod(counts[axis + 1 :]))
    while prod(counts[:axis]) * pieces % parts and pieces < counts[axis]:
        pieces += 1
    blocks = [1] * axis + [ceil_div(counts[axis], pieces), *counts[axis + 1 :]]
    return tuple(min(n * size, total) for n, size, total in zip(blocks, block, whole, strict=True))


class Boxes:
    """Consecutive tiles of an array, made on demand: a huge problem has too many to list."""

    def __init__(self, whole: Shape, extent: Shape, run: slice) -> None:
        self._axes = list(zip(whole, extent, strict=True))[::-1]
        self._numbers = range(run.start, run.stop)
        self._listed = list(map(self._box, self._numbers)) if len(self._numbers) <= 16 else None

    def __iter__(self) -> Iterator[Box]:
        return iter(self._listed or map(self._box, self._numbers))

    def _box(self, number: int) -> Box:
        box = []
        for size, length in self._axes:
            number, index = divmod(number, ceil_div(size, length))
            box.append(slice(index * length, min(size, (index + 1) * length)))
        return tuple(reversed(box))


def cuts(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def overlap(start: Shape, count: Shape, step: Shape, whole: Shape) -> tuple[Box, Box] | None:
    """Clip the grid ``start + step * i``, ``i < count``, to an array of shape ``whole``.

    Return the ``i`` that fall inside and their places in the array, or None if none does.
    """
    inside, places = [], []
    for first, length, stride, size in zip(start, count, step, whole, strict=True):
        low = -(first // stride) if first < 0 else 0
        high = min(length, -((first - size) // stride))
        if low >= high:
            return None
        inside.append(slice(low, high))
        places.append(slice(first + low * stride, first + (high - 1) * stride + 1, stride))
    return tuple(inside), tuple(places)
