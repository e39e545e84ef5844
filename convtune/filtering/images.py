"""Running ``ndimage``'s filters: the result's array, complex parts, and the dtype of the sums."""

from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convtune.backends.base import Backend
from convtune.backends.device import Array
from convtune.conv.complex import parts
from convtune.errors import ArgumentError, ArgumentTypeError
from convtune.filtering.arguments import as_array, check_dtype
from convtune.filtering.passes import apply_in_turn
from convtune.filtering.separable import separated
from convtune.filtering.stencil import Stencil
from convtune.interop.arrays import check_alike

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_ZERO_WEIGHT = 2.0**-52  # SciPy's filters of several axes take a weight up to this for zero


def refuse_capture(backend: Backend) -> None:
    if backend.capturing():
        raise ArgumentError(
            "a CUDA graph cannot capture ndimage, which prepares its weights on the host; "
            "use convtune.signal"
        )


def filtered(
    backend: Backend, image: Array, stencils: list[Stencil], output: Any, skips_zeros: bool
) -> Array:
    """Apply stencils whose kernels are still as the caller gave them, and on the host."""
    is_complex = "c" in (image.dtype.kind, *(stencil.kernel.dtype.kind for stencil in stencils))
    if image.dtype.kind != "c" and any(isinstance(stencil.fill, complex) for stencil in stencils):
        raise ArgumentError("cval is complex, but input is real")
    refuse_capture(backend)
    out = _destination(backend, image, output, is_complex)
    if out.size and not stencils:
        backend.assign(out, backend.dense_copy(image) if backend.overlap(image, out) else image)
    elif out.size and not out.ndim:
        lifted = [s._replace(kernel=s.kernel[None], reach=(None,)) for s in stencils]
        filtered(backend, image[None], lifted, out[None], skips_zeros)
    elif out.size:
        (_complex if is_complex else _real_valued)(backend, image, stencils, out, skips_zeros)
    return output if isinstance(output, np.ndarray) else out  # perhaps of a subclass


def _destination(backend: Backend, image: Array, output: Any, is_complex: bool) -> Array:
    if output is None or isinstance(output, type | np.dtype | str):
        try:
            dtype = np.dtype(image.dtype.type if output is None else output)
        except TypeError:
            raise ArgumentTypeError(f"output is {output!r}; expected an array or a dtype") from None
        check_dtype(dtype, "output")
        return backend.empty(image.shape, np.promote_types(dtype, "F") if is_complex else dtype)
    if not hasattr(output, "strides"):
        raise ArgumentTypeError(
            f"output is a {type(output).__name__}; expected an array or a dtype"
        )
    out, holder = as_array(output, "output")
    check_alike("output", holder.name, None, backend.name, None, "input")
    if out.shape != image.shape:
        raise ArgumentError(f"output has the shape {out.shape}; expected {image.shape}")
    if is_complex and out.dtype.kind != "c":
        raise ArgumentTypeError(f"output has the dtype {out.dtype}, but the result is complex")
    if not getattr(out.flags, "writeable", True):
        raise ArgumentError("output is read-only; expected an array that can be written")
    return out


def _complex(
    backend: Backend, image: Array, stencils: list[Stencil], out: Array, skips_zeros: bool
) -> None:
    """Filter each part of the image with each part of the weights. These have zeros of their own.

    Only a single stencil may have complex weights.
    """
    if backend.overlap(image, out):
        image = backend.dense_copy(image)
    pieces = [parts(image)[..., i] for i in (0, 1)] if image.dtype.kind == "c" else [image]
    takes, is_written = (np.real, np.imag), [False, False]
    for j in range(2 if stencils[0].kernel.dtype.kind == "c" else 1):
        for i, piece in enumerate(pieces):
            own = [s._replace(kernel=takes[j](s.kernel), fill=takes[i](s.fill)) for s in stencils]
            total = parts(out)[..., i ^ j]
            term = backend.temporary(total.shape, total.dtype) if is_written[i ^ j] else total
            _real_valued(backend, piece, own, term, skips_zeros)
            if term is not total:
                backend.assign(total, backend.elementwise("subtract" if i else "add", total, term))
            is_written[i ^ j] = True


def _real_valued(
    backend: Backend, image: Array, stencils: list[Stencil], out: Array, skips_zeros: bool
) -> None:
    stencils = [_prepared(s, image.dtype, out.dtype, skips_zeros, len(stencils)) for s in stencils]
    between = out.dtype
    if len(stencils) == 1:
        stencils, between = separated(stencils[0], image.size), stencils[0].kernel.dtype
    if backend.name != "cpu":
        stencils = [_uploaded(backend, stencil) for stencil in stencils]
    apply_in_turn(backend, image, stencils, out, between)


def _prepared(
    stencil: Stencil, source: np.dtype[Any], result: np.dtype[Any], skips_zeros: bool, passes: int
) -> Stencil:
    """Give a kernel the dtype of its sums, and its signs if it must stop NaN at its zeros."""
    weights, signs = stencil.kernel.astype(np.float64, order="C"), None
    fill = stencil.fill if stencil.border == "constant" else 0
    sizes = np.abs(weights)
    if skips_zeros and not sizes.min() > _ZERO_WEIGHT:
        weights[np.isnan(weights)] = 0  # SciPy skips these too
        if source.kind not in "biu" or not abs(fill) < inf:
            signs = np.sign(weights) * (sizes > _ZERO_WEIGHT)
    dtype = _SINGLE if _single_suffices(source, result, sizes, abs(fill), passes) else _DOUBLE
    signs = None if signs is None else signs.astype(dtype)
    return stencil._replace(kernel=weights.astype(dtype, copy=False), fill=fill, signs=signs)


def _single_suffices(
    source: np.dtype[Any], result: np.dtype[Any], sizes: NDArray[Any], fill: float, passes: int
) -> bool:
    """Tell whether to sum in float32, given the magnitudes of the weights and of the border."""
    if source.itemsize > (2 if source.kind in "biu" else 4):
        return False
    if result.kind not in "biu" and result.itemsize <= 4:
        return all(
            _is_single(size) for size in (fill, sizes.max(), sizes.min(initial=1, where=sizes > 0))
        )
    # Otherwise only where the sums are exact.
    is_whole = source.kind in "biu" and passes == 1 and not fill % 1 and not (sizes % 1).any()
    return bool(is_whole and max(fill, 256**source.itemsize) * sizes.sum() <= 2**24)


def _is_single(size: float) -> bool:
    """Tell whether float32 holds a magnitude with its full precision."""
    return not (0 < size < 2.0**-126 or 2.0**127 < size < inf)


def _uploaded(backend: Backend, stencil: Stencil) -> Stencil:
    signs = None if stencil.signs is None else backend.upload(stencil.signs)
    return stencil._replace(kernel=backend.upload(stencil.kernel), signs=signs)
