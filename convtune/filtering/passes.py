"""Applying stencils to an image, with any border, and with any dtypes of image and result."""

from collections.abc import Iterable, Sequence
from math import inf, nan
from typing import Any

import numpy as np

from convtune.backends.base import Backend
from convtune.backends.device import Array
from convtune.filtering import borders
from convtune.filtering.problems import correlate, dense
from convtune.filtering.stencil import Stencil, result_shape

# Adding this to a float64 and subtracting it again rounds to a multiple of 2**-30.
_SNAP = 1.5 * 2**22
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def apply_in_turn(
    backend: Backend, image: Array, stencils: Sequence[Stencil], out: Array, between: np.dtype[Any]
) -> None:
    """Apply each stencil to the results of the one before, which have the dtype ``between``."""
    for done, stencil in enumerate(stencils[:-1], 1):
        shape = result_shape(image.shape, stencil.kernel.shape, stencil.reach)
        is_free = (len(stencils) - done) % 2 == 0 and (out.shape, out.dtype) == (shape, between)
        target = out if is_free else backend.temporary(shape, between)
        apply(backend, image, stencil, target)
        image = target
    apply(backend, image, stencils[-1], out)


def apply(backend: Backend, image: Array, stencil: Stencil, out: Array) -> None:
    """Write a stencil's results to ``out``, which may overlap the image."""
    kernel, on_cpu = stencil.kernel, backend.name == "cpu"
    is_native = image.dtype == out.dtype == kernel.dtype
    if is_native and stencil.pads_with_zeros:
        return _write(backend, image, stencil, out)
    if not on_cpu:  # there a launch costs more than a copy
        return _by_patches(backend, image, stencil, out, [tuple([(0, n) for n in out.shape])])
    if backend.overlap(image, out):
        image = backend.dense_copy(image)
    strips = borders.strips(image.shape, kernel.shape, stencil.reach) if is_native else None
    if strips and image.flags.c_contiguous and out.flags.c_contiguous:
        _write(backend, image, stencil, out)  # with zeros for a border, which the strips correct
        return _by_patches(backend, image, stencil, out, strips)
    return _by_patches(backend, image, stencil, out, borders.tiles(out.shape, kernel.shape))


def _by_patches(
    backend: Backend, image: Array, stencil: Stencil, out: Array, boxes: Iterable[borders.Box]
) -> None:
    kernel, reach, border, fill, *_ = stencil
    inside = stencil._replace(reach=tuple([pair and (0, 0) for pair in reach]))
    for box in boxes:
        index, shape, copies = borders.patch(box, image.shape, kernel.shape, reach, border)
        patch = backend.temporary(shape, kernel.dtype)
        for target, source in copies:
            backend.assign(patch[target], fill if source is None else image[source])
        _write(backend, patch, inside, out[index])


def _write(backend: Backend, image: Array, stencil: Stencil, out: Array) -> None:
    """Write the results for zeros around an image that has the kernel's dtype."""
    sums = out if out.dtype == image.dtype else backend.temporary(out.shape, image.dtype)
    if stencil.signs is None or backend.all_finite((image := dense(backend, image)).reshape(-1)):
        correlate(backend, image, stencil, sums)
    else:
        _correlate_without_zero_weights(backend, image, stencil, sums)
    if sums is not out:
        backend.assign(out, _truncated(backend, sums, out) if out.dtype.kind in "biu" else sums)


def _correlate_without_zero_weights(
    backend: Backend, image: Array, stencil: Stencil, sums: Array
) -> None:
    """Sum the finite terms, and count the others to find which results they decide."""
    ufunc, values = backend.elementwise, backend.zeros(image.shape, image.dtype)

    def counted(marks: Array, weights: Array) -> Array:
        counts = backend.temporary(sums.shape, sums.dtype)
        correlate(backend, marks, stencil._replace(kernel=weights), counts)
        return counts

    finite, infinite = ufunc("isfinite", image), ufunc("isinf", image)
    backend.assign(values, ufunc("logical_not", finite))
    count, balance = counted(values, ufunc("absolute", stencil.signs)), None
    if backend.extremes(infinite)[1]:
        backend.fill_bytes(values, 0)
        backend.assign(values, ufunc("sign", image), where=infinite)
        balance = counted(values, stencil.signs)  # the terms of +inf, less those of -inf
    backend.fill_bytes(values, 0)
    backend.assign(values, image, where=finite)
    correlate(backend, values, stencil, sums)
    backend.assign(sums, nan, where=ufunc("greater", count, 0))
    if balance is not None:
        count = ufunc("maximum", count, 1)
        backend.assign(sums, inf, where=ufunc("equal", balance, count))
        backend.assign(sums, -inf, where=ufunc("equal", ufunc("negative", balance), count))


def _truncated(backend: Backend, sums: Array, out: Array) -> Array:
    """Drop the fractions, into integers that wrap around when they are assigned to ``out``.

    A sum that misses a whole number only by its rounding errors counts as that number. Otherwise
    the mean of equal pixels would be one less or not, by the order of its terms.
    """
    ufunc = backend.elementwise
    if sums.dtype == np.float64:  # sums in float32 get here only if they are exact
        snapped = ufunc("subtract", ufunc("add", sums, _SNAP), _SNAP)
        if out.dtype.itemsize == 8:  # from 2**52 on, the addition could drop a whole bit
            backend.assign(snapped, sums, where=ufunc("greater", ufunc("absolute", sums), _SNAP))
        sums = snapped
    if out.dtype == np.uint64 and backend.extremes(sums)[1] >= 2**63:
        high = ufunc("greater_equal", sums, 2.0**63)
        backend.assign(sums, ufunc("subtract", sums, 2.0**64), where=high)
    return backend.converted(sums, _INT32 if out.dtype.itemsize < 4 else _INT64)
