"""The convolutions of ``scipy.signal``, on NumPy and CuPy arrays."""

import functools
from math import inf, nan, prod
from typing import Any

import numpy as np

from convtune.backends.base import Backend
from convtune.backends.device import Array
from convtune.conv.complex import conjugate, parts
from convtune.conv.integers import exact_sums
from convtune.core.dtypes import DTYPES
from convtune.core.problem import Shape
from convtune.errors import ArgumentError
from convtune.filtering.arguments import as_array, as_number, check_word, checked_axes
from convtune.filtering.modes import BOUNDARIES, Options, check_shapes, recipe_for
from convtune.filtering.passes import apply_in_turn
from convtune.filtering.problems import one_call
from convtune.filtering.separable import separated
from convtune.filtering.stencil import Stencil
from convtune.interop.arrays import check_alike
from convtune.interop.foreign import takes_foreign_arrays

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve"]

_MODES, _METHODS = ("full", "valid", "same"), ("auto", "direct", "fft")
# The dtype of the sums, for each floating dtype of a result.
_SUMMED_IN = {name: dtype.compute for name, dtype in DTYPES.items()}


@takes_foreign_arrays
def convolve(
    in1: Any, in2: Any, mode: str = "full", method: str = "auto", *, boundary: str = "fill"
) -> Array:
    """Convolve two arrays, as ``scipy.signal.convolve`` does.

    Shapes that recur are tuned in small steps between calls, unless ``on_miss`` says otherwise.

    Parameters
    ----------
    in1, in2 : array_like
        Two arrays with the same number of axes, on one device. Along at most three axes, both may
        be longer than 1.
    mode : {"full", "valid", "same"}
        Which part of the result to return: all of it; the part where one input lies wholly inside
        the other; or the centre, with the shape of ``in1``.
    method : {"auto", "direct", "fft"}
        "auto" takes the fastest algorithm, and "fft" is another name for it. "direct" takes the
        fastest plain sum of products. Both are as accurate as a plain sum, but only with "direct"
        does each result depend on its own terms alone, to the last bit.
    boundary : {"fill", "wrap", "symm"}
        What lies beyond the edges of ``in1``, as in ``scipy.signal.convolve2d``: zeros, copies of
        ``in1``, or its mirror images.

    Returns
    -------
    array
        A new array of the inputs' kind, and of their common dtype. Two integer inputs give the
        exact result in int64, and two bools give bool.

    Raises
    ------
    ArgumentError
        If the result of two integer inputs does not fit in int64.

    Examples
    --------
    >>> import numpy as np
    >>> from convtune import signal
    >>> signal.convolve([1, 2, 3], [0, 1, 2])
    array([0, 1, 4, 7, 6])
    >>> image, box = np.ones((40, 50), "float32"), np.full((4, 4), 1 / 16, "float32")
    >>> smooth = signal.convolve(image, box, "same", boundary="symm")
    >>> smooth.shape, np.allclose(smooth, 1)
    ((40, 50), True)
    """
    return _compute(in1, in2, Options(mode, method, boundary))


@takes_foreign_arrays
def correlate(
    in1: Any, in2: Any, mode: str = "full", method: str = "auto", *, boundary: str = "fill"
) -> Array:
    """Cross-correlate two arrays, as ``scipy.signal.correlate`` does.

    This is ``convolve`` with ``in2`` reversed along every axis and conjugated.

    Parameters
    ----------
    in1, in2, mode, method, boundary
        As in ``convolve``.

    Returns
    -------
    array
        As in ``convolve``.

    Examples
    --------
    >>> from convtune import signal
    >>> trace, pulse = [0, 0, 1, 3, 2, 0], [1, 3, 2]
    >>> signal.correlate(trace, pulse, "valid")
    array([ 2,  9, 14,  9])
    """
    return _compute(in1, in2, Options(mode, method, boundary, correlates=True))


@takes_foreign_arrays
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Array:
    """Convolve two arrays along some axes, as ``scipy.signal.fftconvolve`` does.

    It takes the fastest algorithm, which need not be an FFT, and is as accurate as a plain sum.

    Parameters
    ----------
    in1, in2, mode
        As in ``convolve``.
    axes : int or sequence of int, optional
        The axes to convolve, by default all. Along the others, the inputs broadcast.

    Returns
    -------
    array
        As in ``convolve``, but always of floats: integers count as float64, and 16-bit floats as
        float32.

    Examples
    --------
    >>> from convtune import signal
    >>> signal.fftconvolve([[1, 2, 3]], [[1, 1], [1, -1]], axes=1)
    array([[ 1.,  3.,  5.,  3.],
           [ 1.,  1.,  1., -3.]])
    """
    return _compute(in1, in2, Options(mode, is_spectral=True), axes)


@takes_foreign_arrays
def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Array:
    """Convolve two arrays along some axes, as ``scipy.signal.oaconvolve`` does.

    Parameters
    ----------
    in1, in2, mode, axes
        As in ``fftconvolve``, which is the same function here.

    Examples
    --------
    >>> from convtune import signal
    >>> signal.oaconvolve([1, 2, 3, 4], [0.5, 0.5], "valid")
    array([1.5, 2.5, 3.5])
    """
    return _compute(in1, in2, Options(mode, is_spectral=True), axes)


@takes_foreign_arrays
def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    """Convolve two arrays of two axes, as ``scipy.signal.convolve2d`` does.

    Parameters
    ----------
    in1, in2, mode, boundary
        As in ``convolve``, which also describes the result.
    fillvalue : number
        What lies beyond the edges of ``in1``, if ``boundary`` is "fill".

    Examples
    --------
    >>> from convtune import signal
    >>> signal.convolve2d([[1, 2], [3, 4]], [[1, 1]], fillvalue=10)
    array([[11,  3, 12],
           [13,  7, 14]])
    """
    return _compute(in1, in2, Options(mode, "auto", boundary, is_2d=True), fill=fillvalue)


@takes_foreign_arrays
def correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Array:
    """Cross-correlate two arrays of two axes, as ``scipy.signal.correlate2d`` does.

    Where ``in2`` has an even length, "same" begins one result later than in ``correlate``.

    Parameters
    ----------
    in1, in2, mode, boundary, fillvalue
        As in ``convolve2d``.

    Examples
    --------
    >>> from convtune import signal
    >>> signal.correlate2d([[1, 2, 4]], [[-1, 1]], "same", "wrap")
    array([[ 1,  2, -3]])
    """
    options = Options(mode, "auto", boundary, correlates=True, is_2d=True)
    return _compute(in1, in2, options, fill=fillvalue)


def _compute(in1: Any, in2: Any, options: Options, axes: Any = None, fill: Any = 0) -> Array:
    check_word(options.mode, "mode", _MODES)
    check_word(options.method, "method", _METHODS)
    check_word(options.boundary, "boundary", BOUNDARIES)
    (in1, backend), (in2, other) = as_array(in1, "in1"), as_array(in2, "in2")
    check_alike("in2", other.name, None, backend.name, None, "in1")
    dtype, summed_in = _dtypes(in1.dtype, in2.dtype, options.is_spectral)
    check_shapes(in1.shape, in2.shape, options)
    fill = _checked_fill(fill, dtype) if BOUNDARIES[options.boundary] == "constant" else 0
    with one_call(backend, "signal"):
        if not in1.size or not in2.size:
            return backend.empty((0,) if options.is_spectral else in1.shape, dtype)
        if scalars := not in1.ndim:
            in1, in2, axes = in1[None], in2[None], None
        axes = None if axes is None else checked_axes(axes, in1.ndim)
        recipe = recipe_for(in1.shape, in2.shape, options, axes, fill != 0)
        if summed_in is not None:
            in1, in2 = _summable(backend, in1, summed_in), _summable(backend, in2, summed_in)
        if options.correlates:
            in2 = in2[(slice(None, None, -1),) * in2.ndim]
            # In this one case, SciPy conjugates the other input.
            if options.is_2d and options.mode == "valid" and recipe.swapped:
                in1 = conjugate(backend, in1) if in1.dtype.kind == "c" else in1
            elif in2.dtype.kind == "c":
                in2 = conjugate(backend, in2)
        image, kernel = (in2, in1) if recipe.swapped else (in1, in2)
        border, plain = BOUNDARIES[options.boundary], options.method == "direct"
        stencil = Stencil(kernel[recipe.kernel], recipe.reach, border, fill, plain)
        convolve = _integers if summed_in is None else _any_floats
        result = _cast(
            backend, convolve(backend, image[recipe.image], stencil, recipe.result), dtype
        )
    return result[0] if scalars else result


@functools.lru_cache(256)
def _dtypes(
    first: np.dtype[Any], second: np.dtype[Any], is_spectral: bool
) -> tuple[np.dtype[Any], np.dtype[Any] | None]:
    """Return the dtypes of the result and of the sums. Exact sums of integers have None."""
    if is_spectral:
        first, second = (np.dtype(_SUMMED_IN.get(d.name, "float64")) for d in (first, second))
    if first.kind in "biu" and second.kind in "biu":
        logical = first.kind == second.kind == "b"
        return np.dtype(bool if logical else np.int64), None
    try:
        common = np.result_type(first, second)
    except TypeError:  # NumPy has no rule for bfloat16 beside most other dtypes
        common = np.result_type(*(_SUMMED_IN.get(d.name, d.name) for d in (first, second)))
    return np.dtype(common.type), np.dtype(_SUMMED_IN[common.name])


def _checked_fill(value: Any, dtype: np.dtype[Any]) -> Any:
    if not (fill := as_number(value, "fillvalue")):
        return 0
    if isinstance(fill, complex) and dtype.kind != "c":
        raise ArgumentError(f"fillvalue is {fill}, but both inputs are real")
    if dtype.kind in "bi" and not -(2**63) <= fill < 2**63:
        raise ArgumentError(f"fillvalue is {fill}, which is no int64; convert an input to float64")
    return dtype.type(fill).item() if dtype.kind in "bi" else fill


def _any_floats(backend: Backend, image: Array, stencil: Stencil, shape: Shape) -> Array:
    """Keep a kernel's NaN or infinity out of the results in which it meets only the padding."""
    kernel = stencil.kernel
    # Looking at a kernel on a GPU would wait for that.
    if backend.name != "cpu" or np.isfinite(kernel).all() or not stencil.pads_with_zeros:
        return _floats(backend, image, stencil, shape)

    def sums(x: Array, w: Array) -> Array:
        return _floats(backend, x, stencil._replace(kernel=w), shape)

    marks = ~np.isfinite(kernel)
    signs = marks * np.sign(np.nan_to_num(kernel.real))
    result = sums(image, np.where(marks, signs, kernel))
    count, balance = sums(np.ones(image.shape), marks.astype(float)), 0
    if result.dtype.kind != "c":  # the terms of +inf, less those of -inf
        balance = sums(np.sign(np.nan_to_num(image), dtype=float), signs.astype(float))
    result += np.where(count, np.where(abs(balance) == count, balance * inf, nan), 0)
    return result


def _floats(backend: Backend, image: Array, stencil: Stencil, shape: Shape) -> Array:
    kernel = stencil.kernel
    dtype = np.result_type(image.dtype, kernel.dtype, stencil.fill)
    out = result = backend.empty(shape, dtype)
    is_real = image.dtype != dtype, kernel.dtype != dtype
    # A complex array beside a real one is a real array with one more axis, for half the work.
    if any(is_real) and (stencil.pads_with_zeros or (is_real[1] and stencil.fill == 0)):
        image, kernel, out = (
            parts(a) if a.dtype == dtype else a[..., None] for a in (image, kernel, out)
        )
        stencil = stencil._replace(kernel=kernel, reach=(*stencil.reach, None))
    elif is_real[1]:
        stencil = stencil._replace(kernel=backend.converted(kernel, dtype))
    may_separate = backend.name == "cpu" and not stencil.plain
    stencils = separated(stencil, image.size) if may_separate else [stencil]
    apply_in_turn(backend, image, stencils, out, out.dtype)
    return result


def _integers(backend: Backend, image: Array, stencil: Stencil, shape: Shape) -> Array:
    if stencil.fill:  # the border must be cut into limbs along with the image
        image, stencil = _filled(backend, image, stencil)

    def convolve(x: Array, w: Array) -> Array:
        return _floats(backend, x, stencil._replace(kernel=w), shape)

    terms = prod([m for m, pair in zip(stencil.kernel.shape, stencil.reach, strict=True) if pair])
    return exact_sums(backend, convolve, image, stencil.kernel, terms)


def _filled(backend: Backend, image: Array, stencil: Stencil) -> tuple[Array, Stencil]:
    """Return integers inside their constant border, and the stencil for that array."""
    axes = [(n, *(pair or (0, 0))) for n, pair in zip(image.shape, stencil.reach, strict=True)]
    dtype = np.promote_types(image.dtype, np.min_scalar_type(stencil.fill))
    if dtype.kind == "f":  # uint64 beside a signed integer
        if stencil.fill < 0 and backend.extremes(image)[1] >= 2**63:
            raise ArgumentError("in1 and fillvalue fit in no one integer dtype; convert to float64")
        dtype = np.dtype(np.int64)
    padded = backend.temporary(tuple(map(sum, axes)), dtype)
    backend.assign(padded, stencil.fill)
    backend.assign(padded[tuple(slice(before, before + n) for n, before, _ in axes)], image)
    return padded, stencil._replace(reach=tuple(pair and (0, 0) for pair in stencil.reach), fill=0)


def _summable(backend: Backend, array: Array, dtype: np.dtype[Any]) -> Array:
    """Return an array in the precision of the sums. A real one stays real."""
    is_part = dtype.kind == "c" and array.dtype.kind != "c"
    return _cast(backend, array, np.finfo(dtype).dtype if is_part else dtype)


def _cast(backend: Backend, array: Array, dtype: np.dtype[Any]) -> Array:
    return array if array.dtype == dtype else backend.converted(array, dtype)
