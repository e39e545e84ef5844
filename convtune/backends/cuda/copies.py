"""Describing a copy between two dense tensors to the kernel of kernels/copy.cu."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from convtune.backends.cuda.device import CudaDevice
from convtune.backends.cuda.kernels import VECTOR_BYTES
from convtune.core.dtypes import ITEMSIZE
from convtune.core.problem import Shape, dense_strides

_AXES = 5

# Enqueues a copy, given a stream and the addresses of the target, the source and a flag (or 0).
Copy = Callable[[int, int, int, int], None]


class Steps(NamedTuple):
    """The function ``start + cell * self.cell + phase * self.phase`` of an index along an axis."""

    start: int
    cell: int
    phase: int = 0

    def times(self, factor: int) -> "Steps":
        return Steps(self.start * factor, self.cell * factor, self.phase * factor)


class Axis(NamedTuple):
    """One axis of a copy. Each index below ``extent`` is ``cell * phases + phase``.

    ``source`` and ``target`` give the index's offsets, in elements. The target gets a zero where
    ``place``, the position along the source's axis, is outside ``range(size)``.
    """

    extent: int
    phases: int
    size: int
    place: Steps
    source: Steps
    target: Steps


class Dense(NamedTuple):
    """A tensor's shape, with the axes N, C, spatial, and its strides in elements."""

    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, shape: Shape, order: str) -> "Dense":
        return cls(shape, dense_strides(shape, order))


def window(target: Dense, source: Dense, before: Shape = (), stride: Shape = ()) -> list[Axis]:
    """Return a copy in which the target's cell i is the source's ``i * stride - before``."""
    rank = len(target.shape)
    starts = (0,) * (rank - len(before)) + tuple(-cells for cells in before)
    places = map(Steps, starts, (1,) * (rank - len(stride)) + stride)
    return [
        Axis(extent, 1, size, place, place.times(source_step), Steps(0, target_step))
        for extent, target_step, size, source_step, place in zip(
            *target, *source, places, strict=True
        )
    ]


def spread(target: Dense, source: Dense, stride: Shape) -> list[Axis]:
    """Return a copy that puts the source's cell i at ``i * stride``, and zeros in between."""
    return [
        # Any phase but the first moves the place beyond the source.
        Axis(extent, n, size, Steps(0, 1, size), Steps(0, step), Steps(0, n * own, own))
        for extent, own, size, step, n in zip(*target, *source, (1, 1, *stride), strict=True)
    ]


def bind(
    device: CudaDevice,
    dtype: str,
    axes: Sequence[Axis],
    aligned: bool = True,
    toggle: int = 0,
    fill: int = 0,
) -> Copy:
    """Return the function that makes a copy. ``aligned`` says that its target always is.

    A copy of bytes inverts the bits ``toggle`` of each, and writes ``fill`` in place of zeros.
    """
    # Neighbouring threads read neighbouring elements.
    axes = sorted(axes, key=lambda axis: abs(axis.source.phase or axis.source.cell))
    axes += [Axis(1, 1, 1, *[Steps(0, 0)] * 3)] * (_AXES - len(axes))
    at, run = _run(axes, VECTOR_BYTES // ITEMSIZE[dtype] if aligned else 1)
    along = axes[at]
    if run > 1:
        place, source, target = (steps._replace(cell=steps.cell * run) for steps in along[3:])
        axes[at] = Axis(along.extent // run, 1, along.size, place, source, target)
    threads = prod(axis.extent for axis in axes)
    walk = [threads, run, at, along.size, along.place.cell, along.source.cell, toggle, fill]
    for axis in axes:
        walk += [*axis[:3], *axis.place, *axis.source, *axis.target]
    return device.kernel(dtype, "copy", threads, "PPP", *walk)


def _run(axes: Sequence[Axis], lanes: int) -> tuple[int, int]:
    """Return the axis along which a thread can write a whole or half a vector, and how much."""
    for at, axis in enumerate(axes):
        for run in (lanes, lanes // 2):
            if run > 1 and (axis.phases, axis.target.cell, axis.extent % run) == (1, 1, 0):
                return at, run
    return 0, 1
