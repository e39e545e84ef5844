"""Seeing tensors of any rank and strides as the three axes that the compiled kernels take.

Those are samples, rows and channels. Axes that follow each other in memory count as one.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from convtune.core.problem import Shape

Three = tuple[int, int, int]
Form = tuple[Shape, Shape]  # a tensor's shape and strides
_ROW = 256  # at most so many elements stand for a row, where the channels are all treated alike


class _Axis(NamedTuple):
    size: int
    steps: list[int]  # of each operand


@lru_cache(1024)
def as_map(whole: Form, *operands: Form) -> tuple[Shape, Three, list[Three]] | None:
    """Return dense strides in the order of ``whole``, the three sizes, and each operand's steps."""
    shape, strides = whole
    axes = _merged(shape, strides, [_broadcast(shape, *form) for form in operands])
    if len(axes) < 2:  # threads share rows
        size, steps = axes[0] if axes else _Axis(1, [0] * len(operands))
        row = min(size & -size, _ROW)
        axes = [_Axis(size // row, [step * row for step in steps]), _Axis(row, steps)]
    if len(axes) > 3 or max(axes[-1].steps) > 1:
        return None
    sizes, by_axis = zip(*[_Axis(1, [0] * len(operands)), *axes][-3:], strict=True)
    return _dense(shape, strides), sizes, list(zip(*by_axis, strict=True))


@lru_cache(1024)
def as_transposition(shape: Shape, strides: Shape, wanted: Shape) -> Three | None:
    """Return the three sizes, if a dense tensor gets the wanted strides by swapping two axes."""
    axes = _merged(shape, wanted, [strides])
    samples, rows, channels = [1, 1, 1, *(axis.size for axis in axes)][-3:]
    steps = [axis.steps[0] for axis in axes]
    is_swapped = steps in ([1, rows], [rows * channels, 1, rows])
    return (samples, rows, channels) if is_swapped else None


@lru_cache(1024)
def as_copy(shape: Shape, strides: Shape, wanted: Shape) -> tuple[Shape, Shape]:
    """Return the sizes and steps of two axes or more. The wanted order's innermost is the first."""
    axes = [*reversed(_merged(shape, wanted, [strides])), _Axis(1, [0]), _Axis(1, [0])]
    sizes, steps = zip(*axes[: max(2, len(axes) - 2)], strict=True)
    return sizes, tuple(step for (step,) in steps)


@lru_cache(1024)
def as_reduction(x: Form, reduced: Shape) -> tuple[Shape, Three] | None:
    """Return the result's strides with all axes kept, and the three sizes, if the rows can be the
    reduced axes of a dense tensor."""
    shape, strides = x
    kept = tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
    result = _dense(kept, strides)
    axes = _merged(shape, strides, [strides, _broadcast(shape, kept, result)])
    sizes = [axis.size for axis in axes]
    # The reduced axes must have merged into one, sizes[at:end]. It is absent if it has one element.
    at = next((at for at, axis in enumerate(axes) if axis.steps[1] == 0), 0)
    end = at + (prod(kept) < prod(shape))
    is_dense = all(axis.steps[0] == prod(sizes[i + 1 :]) for i, axis in enumerate(axes))
    rows = prod(sizes[:at]), prod(sizes[at:end]), prod(sizes[end:])
    return (result, rows) if is_dense and rows[0] * rows[2] == prod(kept) else None


@lru_cache(256)
def strides_in(shape: Shape, order: Shape) -> Shape:
    """Return the strides of a dense tensor whose axes lie in this order, the outermost first."""
    inner = (order[order.index(axis) + 1 :] for axis in range(len(order)))
    return tuple(prod(shape[axis] for axis in axes) for axes in inner)


def _merged(shape: Shape, order: Shape, operands: Sequence[Sequence[int]]) -> list[_Axis]:
    """Return the axes that are longer than 1, with the largest stride in ``order`` first."""
    axes: list[_Axis] = []
    for at in reversed(_innermost_first(shape, order)):
        size, steps = shape[at], [strides[at] for strides in operands]
        if size > 1:
            follows = axes and axes[-1].steps == [step * size for step in steps]
            axes.append(_Axis(size * (axes.pop().size if follows else 1), steps))
    return axes


def _dense(shape: Shape, order: Shape) -> Shape:
    strides, size = list(order), 1
    for axis in _innermost_first(shape, order):
        strides[axis], size = size, size * shape[axis]
    return tuple(strides)


def _innermost_first(shape: Shape, strides: Shape) -> list[int]:
    return sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis], -axis))


def _broadcast(shape: Shape, sizes: Shape, strides: Shape) -> list[int]:
    own = [stride * (size > 1) for size, stride in zip(sizes, strides, strict=True)]
    return [0] * (len(shape) - len(sizes)) + own
