"""A stencil with zeros around its image, as one of convtune's forward convolutions.

An axis along which the kernel does not slide has one of three roles:

- *samples*, if the kernel has the length 1 there;
- *groups*, if the image and the kernel have the same length;
- *filters*, if the image has the length 1.

A convolution wants those axes first, in that order. Samples can mostly stay where they are, as a
spatial axis with one tap, which saves transposing the image and the result.
"""

import functools
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convtune import backends, config
from convtune.backends.base import Backend
from convtune.backends.device import Array, running
from convtune.config import Settings
from convtune.conv.calls import NAMES
from convtune.conv.plan import array_plan
from convtune.core.problem import DEFAULT_SLOPE, FORWARD, NCHW, Shape
from convtune.descriptors import ConvolutionDescriptor
from convtune.filtering.stencil import MOST_AXES, Reach, Stencil, result_shape
from convtune.interop.arrays import describe
from convtune.tuning.search.gradual import outer_call
from convtune.tuning.tuner import tuner

_SAMPLES, _GROUPS, _FILTERS, _SPATIAL = range(4)
_SHORT_AXIS = 16  # a last axis that is shorter, such as one of colours, cannot fill a vector
_SHORT_SIGNAL = 256  # shorter signals are quicker as the rows of one image than as samples
_MOST_DILATED_TAPS = 256  # for more, an FFT is worth a transposition: it takes no dilation
# Complex results are made with their filters last, and then transposed. A large result is made
# a few filters at a time, so that it is transposed from the cache.
_COMPLEX_FILTERS, _LARGE_RESULT = 4, 2**24


class _Axis(NamedTuple):
    """A spatial axis of the convolution."""

    size: int
    taps: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1


class _Recipe(NamedTuple):
    order: Shape | None  # the transposition of all three arrays, if any is needed
    x: Shape
    w: Shape
    y: Shape
    conv: ConvolutionDescriptor


class one_call(running):
    """The context of a public function, in which a shape counts once and NumPy gives no warning."""

    def __enter__(self) -> None:
        super().__enter__()
        self._token, self._silence = outer_call.set(object()), np.errstate(all="ignore")
        self._silence.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._silence.__exit__(*error)
        outer_call.reset(self._token)
        super().__exit__(*error)


def correlate(backend: Backend, image: Array, stencil: Stencil, out: Array) -> None:
    """Write the sums to ``out``, whatever the stencil's border. All arrays have one dtype."""
    kernel = stencil.kernel
    order, x_shape, w_shape, y_shape, conv = _recipe(image.shape, kernel.shape, stencil.reach)
    if order:
        image, kernel, out = (array.transpose(order) for array in (image, kernel, out))
    sums = out if out.flags.c_contiguous else backend.temporary(out.shape, out.dtype)
    x, w = dense(backend, image).reshape(x_shape), dense(backend, kernel).reshape(w_shape)
    y, given = sums.reshape(y_shape), config.current()
    settings = _settings(given, given.gives_on_miss, stencil.plain)
    is_large_bank = y.nbytes > _LARGE_RESULT and x_shape[:2] == (1, 1)
    if is_large_bank and y.dtype.kind == "c" and backend.name == "cpu":
        for at in range(0, len(w), _COMPLEX_FILTERS):
            some = slice(at, at + _COMPLEX_FILTERS)
            _forward(backend, x, w[some], y[:, some], conv, settings)
    else:
        _forward(backend, x, w, y, conv, settings)
    if sums is not out:
        backend.copy(out, sums)


def _forward(
    backend: Backend, x: Array, w: Array, y: Array, conv: ConvolutionDescriptor, settings: Settings
) -> None:
    request = (FORWARD, conv, NCHW, None, False, False, None, DEFAULT_SLOPE, NAMES[FORWARD])
    arrays = describe(x, "x"), describe(w, "w"), None, None, describe(y, "out")
    chooser = backends.for_call(backend, settings.threads)
    plan = tuner.plans(array_plan, request, arrays, chooser, settings)
    plan.run((x, w, None, None, y, 1.0, 0.0))


def dense(backend: Backend, array: Array) -> Array:
    return array if array.flags.c_contiguous else backend.dense_copy(array)


@functools.lru_cache(64)
def _settings(settings: Settings, gives_on_miss: bool, plain: bool) -> Settings:
    """Signals come in many shapes, so by default only a shape that recurs is tuned."""
    if not gives_on_miss:
        settings = settings._replace(on_miss="gradual")
    if plain:
        excluded = sorted({"fft", "winograd", *(settings.exclude or ())})
        settings = settings._replace(exclude=tuple(excluded))
    return settings


@functools.lru_cache(256)
def _recipe(image: Shape, kernel: Shape, reach: Reach) -> _Recipe:
    roles = [
        _SPATIAL if pair else _SAMPLES if m == 1 else _GROUPS if n == m else _FILTERS
        for n, m, pair in zip(image, kernel, reach, strict=True)
    ]
    first = roles.index(_SPATIAL) if _SPATIAL in roles else 0
    if roles.count(_SPATIAL) == 1 and prod(image[first:]) < _SHORT_SIGNAL:
        first = 0
    axes = _in_place(image[first:], kernel[first:], reach[first:])
    if axes is None or _GROUPS in roles[first:] or _FILTERS in roles[first:]:
        axes = [_Axis(n, m, pair) for n, m, pair in zip(image, kernel, reach, strict=True) if pair]
    else:
        roles[first:] = [_SPATIAL] * (len(roles) - first)
    result = result_shape(image, kernel, reach)
    samples, groups, filters = (
        prod([n for n, role in zip(result, roles, strict=True) if role == wanted])
        for wanted in (_SAMPLES, _GROUPS, _FILTERS)
    )
    sizes, taps, padding, dilation = zip(*axes or [_Axis(1)], strict=True)
    outputs = [a.size + sum(a.padding) - (a.taps - 1) * a.dilation for a in axes or [_Axis(1)]]
    return _Recipe(
        None if roles == sorted(roles) else tuple(sorted(range(len(roles)), key=roles.__getitem__)),
        (samples, groups, *sizes),
        (groups * filters, 1, *taps),
        (samples, groups * filters, *outputs),
        ConvolutionDescriptor(padding, 1, dilation, groups),
    )


def _in_place(image: Shape, kernel: Shape, reach: Reach) -> list[_Axis] | None:
    """Return spatial axes that include the samples, or None if those are better moved."""
    axes: list[_Axis] = []
    for slides, run in groupby(zip(image, kernel, reach, strict=True), lambda a: bool(a[2])):
        if slides:
            axes += [_Axis(n, m, pair) for n, m, pair in run if pair]
        elif (size := prod([n for n, _, _ in run])) > 1:
            axes.append(_Axis(size))
    if len(axes) > 1 and axes[-1].taps == 1 and axes[-1].size < _SHORT_AXIS:
        if prod(kernel) > _MOST_DILATED_TAPS:
            return None
        # Join the short axis to the one before it, whose neighbours then lie `step` cells apart.
        step, (size, taps, (before, after), _) = axes.pop().size, axes.pop()
        axes.append(_Axis(size * step, taps, (before * step, after * step), step))
    return axes if len(axes) <= MOST_AXES else None
