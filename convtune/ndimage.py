"""The linear filters of ``scipy.ndimage``, on NumPy and CuPy arrays."""

import functools
from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convtune.backends.device import Array
from convtune.core.problem import Shape
from convtune.errors import ArgumentError
from convtune.filtering.arguments import (
    as_array,
    as_integer,
    as_number,
    check_reach,
    check_word,
    checked_axes,
)
from convtune.filtering.borders import BORDERS, folded
from convtune.filtering.images import filtered, refuse_capture
from convtune.filtering.problems import one_call
from convtune.filtering.stencil import Reach, Stencil
from convtune.interop.arrays import check_alike
from convtune.interop.foreign import takes_foreign_arrays

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter"]

_MODES = {name: name for name in BORDERS}
_MODES |= {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}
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
            line = line if derivative else folded(line, image.shape[axis], _MODES[word])
            stencils.append(Stencil(*_placed(line, (axis,), [0], image.ndim), _MODES[word], cval))
    # The passes' errors add up, so an FFT may run only if the whole kernel is allowed that much.
    taps = prod([stencil.kernel.size for stencil in stencils])
    if len(stencils) > 1 and taps < _PROMISED * (len(stencils) + 1):
        stencils = [stencil._replace(plain=True) for stencil in stencils]
    with one_call(backend, "ndimage"):
        return filtered(backend, image, stencils, output, skips_zeros=False)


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
            refuse_capture(holder)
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
    with one_call(backend, "ndimage"):
        return filtered(backend, image, [stencil], output, skips_zeros=not is_1d)


def _placed(
    weights: NDArray[Any], axes: Shape, origins: list[int], rank: int
) -> tuple[NDArray[Any], Reach]:
    """Return the weights with all of an image's axes, and how far they reach beyond that."""
    shape, reach = [1] * rank, list[tuple[int, int] | None]([None] * rank)
    for axis, taps, origin in zip(axes, weights.shape, origins, strict=True):
        if taps > 1:
            shape[axis], reach[axis] = taps, (taps // 2 + origin, (taps - 1) // 2 - origin)
    return weights.reshape(shape), tuple(reach)
