"""Which parts of an image to copy, to give it a border without padding the whole of it.

A *box* is a range of the result along each axis. Its *patch* is a copy of the cells that it reads,
with the border where those lie outside the image.
"""

import functools
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convtune.core.problem import Shape
from convtune.filtering.stencil import Reach, result_shape

BORDERS = ("reflect", "constant", "nearest", "mirror", "wrap")
Box = tuple[tuple[int, int], ...]  # starts and stops
Index = tuple[slice, ...]

TILE_CELLS = 2**17  # so that a patch and its sums stay in the cache
_LEAST_TILE = 8  # times the kernel's length, so that few cells are copied twice
_LEAST_RUN = 512  # neighbouring cells of the result that a tile does not part
_CALL_CELLS = 2**16  # the cells that could be copied in the time of a patch's Python
_LEAST_ROW = 32  # cells; a shorter row takes as long to copy
_STRIPS_SHARE = 1 / 3  # of the image; strips are summed twice, so beyond this tiles are quicker


@functools.lru_cache(256)
def strips(image: Shape, kernel: Shape, reach: Reach) -> list[Box] | None:
    """Return boxes that cover the results which read the border, or None if those are many."""
    whole, boxes, cells = [(0, n) for n in result_shape(image, kernel, reach)], [], 0
    for axis, pair in enumerate(reach):
        (before, after), size = pair or (0, 0), whole[axis][1]
        thickness = min(size, max(before, after))  # one for both sides, which then share a plan
        for side in [(0, thickness)] * (before > 0) + [(size - thickness, size)] * (after > 0):
            boxes.append((*whole[:axis], side, *whole[axis + 1 :]))
            shape = _patch_shape(boxes[-1], kernel)
            cells += _CALL_CELLS + prod(shape[:axis]) * max(prod(shape[axis:]), _LEAST_ROW)
    return boxes if cells <= _STRIPS_SHARE * prod(image) else None


def tiles(result: Shape, kernel: Shape) -> Iterator[Box]:
    """Return boxes of one size that cover the result. Only the slowest axes are cut."""
    return product(*_cuts(result, kernel))


@functools.lru_cache(256)
def _cuts(result: Shape, kernel: Shape) -> list[list[tuple[int, int]]]:
    extent, cuts = list(result), []
    # Along an axis that is shorter than the kernel, a patch is mostly border.
    cells = TILE_CELLS // prod([max(1, m // n) for n, m in zip(result, kernel, strict=True)])
    for axis, (size, taps) in enumerate(zip(result, kernel, strict=True)):
        least = max(1, _LEAST_TILE * (taps - 1), _LEAST_RUN // prod(result[axis + 1 :]))
        fitting = max(least, cells * size // prod(extent))
        count = max(1, round(size / fitting))
        extent[axis] = length = -(-size // count)
        starts = (min(at, size - length) for at in range(0, size, length))
        cuts.append([(start, start + length) for start in starts])
    return cuts


@functools.lru_cache(256)
def patch(
    box: Box, image: Shape, kernel: Shape, reach: Reach, border: str
) -> tuple[Index, Shape, list[tuple[Index, Index | None]]]:
    """Return a box as an index, its patch's shape, and the (target, source) copies that fill that.

    The source of a constant border is None.
    """
    shape = _patch_shape(box, kernel)
    axes = zip(box, reach, shape, image, strict=True)
    runs = [
        list(_runs(at - (pair or (0, 0))[0], n, size, border)) for (at, _), pair, n, size in axes
    ]
    pieces = (zip(*piece, strict=True) for piece in product(*runs))
    copies = [(target, None if None in source else source) for target, source in pieces]
    return tuple([slice(*ends) for ends in box]), shape, copies


def _patch_shape(box: Box, kernel: Shape) -> Shape:
    return tuple([stop - start + m - 1 for (start, stop), m in zip(box, kernel, strict=True)])


def _runs(start: int, count: int, size: int, border: str) -> Iterator[tuple[slice, slice | None]]:
    """Yield (target, source) slices that copy ``count`` cells of an axis, from any ``start``."""
    done = 0
    while done < count:
        length, source = _run_at(start + done, count - done, size, border)
        yield slice(done, done + length), source
        done += length


def _run_at(at: int, most: int, size: int, border: str) -> tuple[int, slice | None]:
    """Return how many cells from ``at`` onwards are one slice of the image, and that slice."""
    if border == "constant" or border == "nearest" or size == 1:
        if not 0 <= at < size:  # a source of one cell is broadcast
            length, edge = (min(most, -at), 0) if at < 0 else (most, size - 1)
            return length, None if border == "constant" else slice(edge, edge + 1)
    else:
        at %= (period := _period(size, border))
        if at >= size:  # on the way back
            first, length = period - at - (border == "reflect"), min(most, period - at)
            return length, slice(first, first - length if first >= length else None, -1)
    length = min(most, size - at)
    return length, slice(at, at + length)


def _period(size: int, border: str) -> int:
    return {"wrap": size, "reflect": 2 * size, "mirror": max(1, 2 * size - 2)}[border]


def folded(line: NDArray[Any], size: int, border: str) -> NDArray[Any]:
    """Add up the weights that always read the same cell, where a centred kernel outgrows its axis.

    The weights must have one sign, or an infinity in that cell would no longer give NaN.
    """
    if not 0 < size < (radius := len(line) // 2):
        return line
    places = np.arange(-radius, radius + 1)
    if border == "constant" or border == "nearest":
        return np.bincount(places.clip(-size, size) + size, line)
    period = _period(size, border)
    return np.bincount((places + period // 2) % period, line)
