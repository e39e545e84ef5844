"""The linear filters of ``scipy.ndimage``, on NumPy and CuPy arrays."""

import functools
from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convtune.backends.base import Backend
from convtune.backends.device import Array, running
from convtune.conv.complex import parts
from convtune.core.problem import Shape
from convtune.errors import ArgumentError, ArgumentTypeError
from convtune.filtering.arguments import (
    as_array,
    as_integer,
    as_number,
    check_dtype,
    check_reach,
    check_word,
    checked_axes,
)
from convtune.filtering.borders import BORDERS
from convtune.filtering.passes import apply_in_turn
from convtune.filtering.separable import separated
from convtune.filtering.stencil import Reach, Stencil
from convtune.interop.arrays import check_alike
from convtune.interop.foreign import takes_foreign_arrays

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter"]

_MODES = {name: name for name in BORDERS}
_MODES |= {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_ZERO_WEIGHT = 2.0**-52  # SciPy's filters of several axes take a weight up to this for zero
_LEAST_SIGMA = 1e-15
_PROMISED = 4096  # the roundoffs by which one pass of an FFT may err


@takes_foreign_arrays
def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """Cross-correlate an array with a kernel, as ``scipy.ndimage.correlate`` does.

    Parameters
    ----------
    input : array_like
        An array with any number of axes.
    weights : array_like
        The kernel, which is longer than 1 along at most three axes. A complex one is conjugated.
        A NaN or an infinity in ``input`` does not pass through a weight of zero.
    output : array or dtype, optional
        Where to write the result, or its dtype, which by default is that of ``input``. Integer
        results are truncated, and wrap around.
    mode : {"reflect", "constant", "nearest", "mirror", "wrap"}
        What lies beyond the edges. Before ``a b c``, these give ``c b a``, ``cval``, ``a a a``,
        ``b c b`` and ``a b c``.
    cval : number
        The value of a constant border.
    origin : int or sequence of int
        How far the kernel's centre lies from its middle, along each of ``axes``.
    axes : int or sequence of int, optional
        The axes of ``input`` that ``weights`` has. The default is all.

    Returns
    -------
    array
        ``output``, or a new array of the kind and shape of ``input``.

    Examples
    --------
    >>> import numpy as np
    >>> from convtune import ndimage
    >>> ndimage.correlate([[1, 2, 4], [0, 0, 9]], [[-1, 0, 1]], mode="nearest")
    array([[1, 3, 2],
           [0, 9, 9]])
    >>> photos = np.ones((8, 40, 50, 3), "uint8")
    >>> ndimage.correlate(photos, np.full((3, 3), 1 / 9), axes=(1, 2)).min()
    np.uint8(1)
    """
    return _filter(input, weights, output, mode, cval, origin, axes, flips=False)


@takes_foreign_arrays
def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """Convolve an array with a kernel, as ``scipy.ndimage.convolve`` does.

    Parameters
    ----------
    input, weights, output, mode, cval, origin, axes
        As in ``correlate``, but the kernel is reversed about its centre, and is not conjugated.

    Examples
    --------
    >>> from convtune import ndimage
    >>> ndimage.convolve([0, 0, 1, 0, 0], [1, 2, 3])
    array([0, 1, 2, 3, 0])
    """
    return _filter(input, weights, output, mode, cval, origin, axes, flips=True)


@takes_foreign_arrays
def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """Cross-correlate an array along one axis, as ``scipy.ndimage.correlate1d`` does.

    Parameters
    ----------
    input, weights, output, mode, cval, origin
        As in ``correlate``, but ``weights`` has one axis, and a NaN passes through its zeros too.
    axis : int
        The axis of ``input`` to filter.

    Examples
    --------
    >>> from convtune import ndimage
    >>> ndimage.correlate1d([[1, 2, 4], [0, 0, 9]], [1, 1], axis=0, mode="constant")
    array([[ 1,  2,  4],
           [ 1,  2, 13]])
    """
    axes = [as_integer(axis, "axis")]
    return _filter(input, weights, output, mode, cval, origin, axes, flips=False, is_1d=True)


@takes_foreign_arrays
def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """Convolve an array along one axis, as ``scipy.ndimage.convolve1d`` does.

    Parameters
    ----------
    input, weights, axis, output, mode, cval, origin
        As in ``correlate1d``, but the kernel is reversed about its centre, and is not conjugated.

    Examples
    --------
    >>> from convtune import ndimage
    >>> ndimage.convolve1d([1, 0, 0, 0], [1, 2, 3], mode="wrap")
    array([2, 3, 0, 1])
    """
    axes = [as_integer(axis, "axis")]
    return _filter(input, weights, output, mode, cval, origin, axes, flips=True, is_1d=True)


@takes_foreign_arrays
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Array:
    """Smooth or differentiate an array, as ``scipy.ndimage.gaussian_filter`` does.

    Each axis is filtered in turn, and the results in between have the dtype of the output.
    ``sigma``, ``order``, ``mode`` and ``radius`` take one value, or one for each of ``axes``.

    Parameters
    ----------
    input, output, mode, cval
        As in ``correlate``.
    sigma : float
        The Gaussian's standard deviation, in cells. An axis with 0 is left as it is.
    order : int
        Which derivative of the Gaussian to convolve with.
    truncate : float
        The kernel's radius, in standard deviations.
    radius : int, optional
        The kernel's radius in cells, in place of ``truncate``.
    axes : int or sequence of int, optional
        The axes to filter. The default is all.

    Examples
    --------
    >>> import numpy as np
    >>> from convtune import ndimage
    >>> ndimage.gaussian_filter(np.array([0.0, 0, 1, 0, 0]), 1, mode="constant").round(2)
    array([0.05, 0.24, 0.4 , 0.24, 0.05])
    """
    image, backend = as_array(input, "input")
    axes, cval = checked_axes(axes, image.ndim), as_number(cval, "cval")
    named = {"sigma": sigma, "order": order, "radius": radius, "mode": mode}
    columns = [_each(value, name, len(axes)) for name, value in named.items()]
    stencils = []
    for axis, deviation, derivative, cells, word in zip(axes, *columns, strict=True):
        check_word(word, "mode", _MODES)
        if (deviation := _real(deviation, "sigma")) > _LEAST_SIGMA:
            cells = int(_real(truncate, "truncate") * deviation + 0.5) if cells is None else cells
            line = _gaussian(deviation, _count(derivative, "order"), _count(cells, "radius"))
            stencils.append(Stencil(*_placed(line, (axis,), [0], image.ndim), _MODES[word], cval))
    # The passes' errors add up, so an FFT may run only if the whole kernel is allowed that much.
    taps = prod([stencil.kernel.size for stencil in stencils])
    if len(stencils) > 1 and taps < _PROMISED * (len(stencils) + 1):
        stencils = [stencil._replace(plain=True) for stencil in stencils]
    return _run(backend, image, stencils, output, skips_zeros=False)


@functools.lru_cache(64)
def _gaussian(sigma: float, order: int, radius: int) -> NDArray[Any]:
    """Return the weights to cross-correlate with. A derivative is the bell times a polynomial."""
    places = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-(places**2) / 2)
    hermite = np.polynomial.hermite_e.hermeval(places, [0] * order + [1]) if order else 1
    weights: NDArray[Any] = bell / bell.sum() * hermite / sigma**order
    return weights


def _each(value: Any, name: str, count: int) -> list[Any]:
    """Return a value for each axis."""
    if isinstance(value, str | int | float | None) or not np.iterable(value):
        return [value] * count
    if len(values := list(value)) != count:
        raise ArgumentError(
            f"{name} is {value!r}; expected one value, or one for each of {count} axes"
        )
    return values


def _real(value: Any, name: str) -> float:
    if isinstance(number := as_number(value, name), complex) or not abs(number) < inf:
        raise ArgumentError(f"{name} has {value!r}; expected a finite real number")
    return float(number)


def _count(value: Any, name: str) -> int:
    if (count := as_integer(value, name)) < 0:
        raise ArgumentError(f"{name} has {count}; expected 0 or more")
    return count


def _filter(
    input: Any,
    weights: Any,
    output: Any,
    mode: str,
    cval: Any,
    origin: Any,
    axes: Any,
    flips: bool,
    is_1d: bool = False,
) -> Array:
    (image, backend), (weights, holder) = as_array(input, "input"), as_array(weights, "weights")
    if holder.name != "cpu":
        check_alike("weights", holder.name, None, backend.name, None, "input")
        with holder.active():
            _refuse_capture(holder)
            weights = holder.download(weights)
    check_word(mode, "mode", _MODES)
    axes = checked_axes(axes, image.ndim, "axis" if is_1d else "axes")
    if weights.ndim != len(axes) or not weights.size:
        raise ArgumentError(
            f"weights has the shape {weights.shape}; expected {len(axes)} axes, none of them empty"
        )
    # As in SciPy, the kernel's axes are in ascending order, and so is an origin for all axes.
    origins = [as_integer(shift, "origin") for shift in _each(origin, "origin", len(axes))]
    if len(axes) < image.ndim:
        origins = [origins[axes.index(axis)] for axis in sorted(axes)]
    if any(not -(m // 2) <= o <= (m - 1) // 2 for m, o in zip(weights.shape, origins, strict=True)):
        raise ArgumentError(f"origin is {origin!r}, which lies outside weights of {weights.shape}")
    if flips:
        weights = np.flip(weights)
        origins = [m % 2 - 1 - shift for m, shift in zip(weights.shape, origins, strict=True)]
    elif weights.dtype.kind == "c":
        weights = weights.conj()
    kernel, reach = _placed(weights, tuple(sorted(axes)), origins, image.ndim)
    check_reach(reach, weights.shape, "weights")
    stencil = Stencil(kernel, reach, _MODES[mode], as_number(cval, "cval"))
    return _run(backend, image, [stencil], output, skips_zeros=not is_1d)


def _placed(
    weights: NDArray[Any], axes: Shape, origins: list[int], rank: int
) -> tuple[NDArray[Any], Reach]:
    """Return the weights with all of an image's axes, and how far they reach beyond that."""
    shape, reach = [1] * rank, list[tuple[int, int] | None]([None] * rank)
    for axis, taps, origin in zip(axes, weights.shape, origins, strict=True):
        if taps > 1:
            shape[axis], reach[axis] = taps, (taps // 2 + origin, (taps - 1) // 2 - origin)
    return weights.reshape(shape), tuple(reach)


def _refuse_capture(backend: Backend) -> None:
    if backend.capturing():
        raise ArgumentError(
            "a CUDA graph cannot capture ndimage, which prepares its weights on the host; "
            "use convtune.signal"
        )


def _run(
    backend: Backend, image: Array, stencils: list[Stencil], output: Any, skips_zeros: bool
) -> Array:
    """Apply stencils whose kernels are still as the caller gave them, and on the host."""
    is_complex = "c" in (image.dtype.kind, *(stencil.kernel.dtype.kind for stencil in stencils))
    if image.dtype.kind != "c" and any(isinstance(stencil.fill, complex) for stencil in stencils):
        raise ArgumentError("cval is complex, but input is real")
    with running(backend, "ndimage"), np.errstate(all="ignore"):
        _refuse_capture(backend)
        out = _destination(backend, image, output, is_complex)
        if out.size and not stencils:
            backend.assign(out, backend.dense_copy(image) if backend.overlap(image, out) else image)
        elif out.size and not out.ndim:
            lifted = [s._replace(kernel=s.kernel[None], reach=(None,)) for s in stencils]
            _run(backend, image[None], lifted, out[None], skips_zeros)
        elif out.size:
            (_complex if is_complex else _real_valued)(backend, image, stencils, out, skips_zeros)
    return out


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
    if backend.overlap(image, out) or not image.dtype.isnative:
        image = backend.converted(image, np.dtype(image.dtype.type))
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
