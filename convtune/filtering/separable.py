"""A kernel that is an outer product, as one pass for each axis, where that is quicker.

The passes keep the accuracy promise between them. Each is a plain sum of few terms, and the product
of their kernels is within a few roundoffs of every single weight, and is exact for whole weights.
"""

from math import frexp, isclose, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convtune.filtering.stencil import Stencil

_ROUNDOFFS = 128  # by which a weight may differ. A Gaussian's tails need dozens
_PASS_TAPS = 56  # the taps that take as long as one more pass through memory
_MOST_TAPS = 160  # of all passes together; beyond this an FFT is as quick
_LEAST_WORK = 2**23  # multiplications; less takes no longer than finding the factors


def separated(stencil: Stencil, cells: int) -> list[Stencil]:
    """Return the passes for an image of ``cells``: the stencil's factors, or else itself.

    The kernel is a NumPy array.
    """
    kernel = stencil.kernel
    if cells * kernel.size < _LEAST_WORK or kernel.dtype.kind == "c" or stencil.signs is not None:
        return [stencil]
    axes = [axis for axis, pair in enumerate(stencil.reach) if pair]
    taps = [kernel.shape[axis] for axis in axes]
    saves = sum(taps) + _PASS_TAPS * (len(axes) - 1) < prod(taps) and sum(taps) <= _MOST_TAPS
    # After the first pass, a constant border would have another value.
    keeps_border = stencil.border != "constant" or stencil.fill == 0
    if not (len(axes) > 1 and saves and keeps_border and prod(taps) == kernel.size):
        return [stencil]
    if not _may_be_product(kernel.reshape(taps[0], -1)):
        return [stencil]
    return [
        stencil._replace(
            kernel=factor,
            reach=tuple(pair if at == axis else None for at, pair in enumerate(stencil.reach)),
            plain=True,
        )
        for axis, factor in _factors(kernel, axes).items()
    ] or [stencil]


def _may_be_product(rows: NDArray[Any]) -> bool:
    """Look at four weights in the middle, which is enough to rule out most kernels."""
    row, column = (length // 2 for length in rows.shape)
    (a, b), (c, d) = rows[row - 1 : row + 1, column - 1 : column + 1].tolist()
    return isclose(a * d, b * c, rel_tol=1e-4)


def _factors(kernel: NDArray[Any], axes: list[int]) -> dict[int, NDArray[Any]]:
    """Return a kernel for each axis, or nothing if their product would not be ``kernel``."""
    weights = kernel.astype(np.float64)
    top = np.unravel_index(np.abs(weights).argmax(), weights.shape)
    if not 0 < (peak := abs(weights[top])) < np.inf:
        return {}
    is_whole = peak < 2**53 and not (weights % 1).any()
    through_top = [slice(at, at + 1) for at in top]
    lines = {a: weights[(*through_top[:a], slice(None), *through_top[a + 1 :])] for a in axes}
    *early, last = axes
    for axis in early:
        line = lines[axis]
        line = line / (np.gcd.reduce(line.astype(np.int64), None) if is_whole else peak)
        # With magnitudes that add up to at most 1, no pass but the last can overflow.
        lines[axis] = line * 2.0 ** -frexp(np.abs(line).sum())[1]
        lines[last] = lines[last] / lines[axis].flat[top[axis]]
    factors = {axis: line.astype(kernel.dtype) for axis, line in lines.items()}
    errors = np.abs(prod([factor.astype(np.float64) for factor in factors.values()]) - weights)
    allowed = 0 if is_whole else _ROUNDOFFS * float(np.finfo(kernel.dtype).epsneg)
    return factors if (errors <= allowed * np.abs(weights)).all() else {}
