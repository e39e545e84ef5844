"""A short way through the usual forward call: NumPy arrays, and perhaps a bias.

A small convolution takes less time than checking its arguments. So the look-up here takes them as
the caller gave them, and they are checked only when their plan is made.
"""

from typing import Any

from numpy import empty, ndarray

from convtune.backends import cpu_package, host
from convtune.backends.device import Array
from convtune.config import Settings, current, followed_threads
from convtune.conv.arguments import checked_activation, convolution, is_plain
from convtune.conv.calls import NAMES
from convtune.conv.plan import BareLaunch, array_plan
from convtune.core.problem import DEFAULT_SLOPE, FORWARD
from convtune.core.strides import check_layout
from convtune.tuning.tuner import tuner

# A result with this many elements takes the general launch, which aligns it to a cache line.
_LARGE = 2**14


def usual_forward(x: Array, w: Array, bias: Array, options: tuple[Any, ...]) -> Array | None:
    """Return the result, or None if the call is not a usual one after all.

    ``options`` are padding, stride, dilation, groups, mode, layout and activation.
    """
    if not is_plain(options) or not (bias is None or type(bias) is ndarray):
        return None
    settings, of_bias = current(), None if bias is None else (bias.shape, bias.strides, bias.dtype)
    plan: _Plan = tuner.plans(
        _Plan,
        options,
        settings,
        settings.threads or followed_threads() or cpu_package().automatic_count(),
        x.shape,
        x.strides,
        x.dtype,
        w.shape,
        w.strides,
        w.dtype,
        of_bias,
    )
    if bare := plan.bare:  # read it once, since another thread may clear it
        selection, launcher, shape, dtype = bare
        if selection.ready:
            y = empty(shape, dtype)
            launcher(x, w, y, bias, 0, 1.0, 0.0, 0, 0)  # z, alpha, beta, workspace and stream
            selection.count_call()
            return y
    return plan.run(x, w, bias)


class _Plan:
    """The general plan, and in ``bare`` the launch of its last choice, where that suffices."""

    def __init__(self, options: Any, settings: Settings, threads: int, *arrays: Any) -> None:
        *geometry, layout, activation = options
        conv, epilogue = convolution(None, *geometry), checked_activation(activation, DEFAULT_SLOPE)
        request = FORWARD, conv, check_layout(layout), None, False, False, *epilogue, NAMES[FORWARD]
        described: Any = [None] * 5  # x, w, bias, z and out
        for at, own in enumerate(filter(None, (arrays[:3], arrays[3:6], arrays[6]))):
            described[at] = (*own, host(1), True)
        self._general = array_plan(request, tuple(described), host(threads), settings)
        self.bare: BareLaunch | None = None

    def run(self, x: Array, w: Array, bias: Array) -> Array:
        y = self._general.run((x, w, bias, None, None, 1.0, 0.0))
        self.bare = self._general.bare_launch() if y.size < _LARGE else None
        return y
