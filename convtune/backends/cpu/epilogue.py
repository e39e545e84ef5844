"""Scaling, bias and activations on NumPy arrays, in place, and the activations' slopes."""

from collections.abc import Callable
from functools import partial
from math import pi, sqrt

import numpy as np

from convtune.backends.cpu.task import Floats, ceil_div, cuts
from convtune.backends.cpu.threads import run_together
from convtune.backends.device import Operands
from convtune.core.dtypes import FP8, RANGES
from convtune.core.problem import NHWC, Epilogue, Problem

_ELEMENTS_A_THREAD = 2**16
_USE_SPARE = ("elu", "gelu", "silu", "hardswish", "leaky_relu")


def needs_spare(epilogue: Epilogue) -> bool:
    return epilogue.beta or epilogue.activation in _USE_SPARE


def finish(values: Floats, parts: Operands, epilogue: Epilogue, spare: Floats) -> None:
    """Apply the epilogue to ``values``, which it overwrites, and store them in the result.

    The result, z, bias and any scales of ``parts`` are views that match ``values``.
    """
    if parts.scales is not None or parts.alpha != 1:
        np.multiply(values, parts.alpha, out=values)
    if parts.z is not None:
        np.multiply(parts.z, parts.beta, out=spare, dtype=spare.dtype)
        np.add(values, spare, out=values)
    if parts.bias is not None:
        np.add(values, parts.bias, out=values)
    _activate(values, epilogue, spare)
    if parts.result.itemsize == 1:
        _saturate(values, parts.result.dtype.name, epilogue)
    if values is not parts.result:
        parts.result[...] = values


def finish_dense(problem: Problem, parts: Operands, spare: Floats | None, threads: int) -> None:
    """Like ``finish``, for a whole dense result. The values are ``parts.first``."""
    shape, last = problem.shapes[2], problem.order == NHWC
    # A row holds all channels of one position (NHWC), or one channel of one sample (NCHW).
    rows = (-1, shape[1]) if last else (shape[0] * shape[1], -1)
    values, result, z, scratch = (
        None if array is None else array.reshape(rows)
        for array in (parts.first, parts.result, parts.z, parts.first if spare is None else spare)
    )
    assert values is not None and result is not None and scratch is not None

    def for_rows(by_channel: Floats, run: slice) -> Floats:
        flat = by_channel.reshape(-1)
        return flat if last else np.tile(flat, shape[0])[run, None]

    def job(run: slice) -> None:
        own = values[run]
        target = own if parts.first is parts.result else result[run]
        views = parts._replace(result=target, z=None if z is None else z[run])
        views = views.by_channel(partial(for_rows, run=run))
        finish(own, views, problem.epilogue, scratch[run])

    count = min(threads, 1 + values.size // _ELEMENTS_A_THREAD)
    runs = cuts(len(values), ceil_div(len(values), count))
    run_together([partial(job, run) for run in runs], threads)


def _saturate(values: Floats, dtype: str, epilogue: Epilogue) -> None:
    """Float8 keeps a NaN. An integer becomes the least that the activation allows."""
    low, high = RANGES[dtype]
    if dtype != FP8:
        low = epilogue.zero_point if epilogue.activation in ("relu", "relu6") else low
        np.rint(values, out=values)
        np.add(values, epilogue.zero_point, out=values)
        np.fmax(values, low, out=values)
    np.clip(values, low, high, out=values)


def _activate(values: Floats, epilogue: Epilogue, spare: Floats) -> None:
    if epilogue.activation == "leaky_relu":
        _leaky_relu(values, epilogue.slope, spare)
    elif epilogue.activation is not None:
        _ACTIVATIONS[epilogue.activation](values, spare)


def _leaky_relu(values: Floats, slope: float, spare: Floats) -> None:
    np.minimum(values, 0, out=spare)
    np.multiply(spare, slope, out=spare)
    np.maximum(values, 0, out=values)
    np.add(values, spare, out=values)


def _relu6(values: Floats, spare: Floats) -> None:
    np.clip(values, 0, 6, out=values)


def _hardswish(values: Floats, spare: Floats) -> None:
    np.add(values, 3, out=spare)
    np.clip(spare, 0, 6, out=spare)
    np.divide(spare, 6, out=spare)
    np.multiply(values, spare, out=values)


def _relu(values: Floats, spare: Floats) -> None:
    np.maximum(values, 0, out=values)


def _tanh(values: Floats, spare: Floats) -> None:
    np.tanh(values, out=values)


def _one_plus_exp_of_minus(values: Floats, out: Floats) -> Floats:
    np.multiply(values, -1, out=out)  # NumPy 2.4's negative misreads some strided arrays
    np.exp(out, out=out)
    np.add(out, 1, out=out)
    return out


def _sigmoid(values: Floats, spare: Floats) -> None:
    np.reciprocal(_one_plus_exp_of_minus(values, values), out=values)


def _silu(values: Floats, spare: Floats) -> None:
    np.divide(values, _one_plus_exp_of_minus(values, spare), out=values)


def _elu(values: Floats, spare: Floats) -> None:
    np.minimum(values, 0, out=spare)
    np.expm1(spare, out=spare)
    np.maximum(values, 0, out=values)
    np.add(values, spare, out=values)


def _gelu(values: Floats, spare: Floats) -> None:
    from scipy.special import ndtr

    np.multiply(values, ndtr(values, out=spare), out=values)


_ACTIVATIONS: dict[str, Callable[[Floats, Floats], None]] = {
    "relu": _relu,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "elu": _elu,
    "gelu": _gelu,
    "silu": _silu,
    "relu6": _relu6,
    "hardswish": _hardswish,
}


def times_slope(epilogue: Epilogue, saved: Floats, dy: Floats) -> Floats:
    """Return ``dy`` times the slope, as ``Device.activation_gradient`` describes.

    At a kink the slope is PyTorch's.
    """
    slope: Floats
    activation = epilogue.activation
    if activation == "relu6":
        return np.where((saved <= 0) | (saved >= 6), 0, dy)
    if activation == "hardswish":
        return np.where(saved <= -3, 0, np.where(saved < 3, dy * (saved / 3 + 0.5), dy))
    if activation == "leaky_relu":
        return np.where(saved > 0, dy, dy * epilogue.slope)
    if activation == "relu":
        return np.where(saved <= 0, 0, dy)
    if activation == "sigmoid":
        slope = saved * (1 - saved)
    elif activation == "tanh":
        slope = 1 - saved * saved
    elif activation == "elu":
        slope = np.minimum(saved, 0) + 1
    elif activation == "silu":
        sigmoid = 1 / (1 + np.exp(-saved))
        slope = sigmoid * (1 + saved * (1 - sigmoid))
    else:
        from scipy.special import ndtr

        slope = ndtr(saved) + saved * np.exp(-saved * saved / 2) / sqrt(2 * pi)
    product: Floats = dy * slope
    return product
