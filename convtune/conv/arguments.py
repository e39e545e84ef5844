"""Checks of the arguments that the functions and the plans share."""

import functools
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any, cast

from convtune.backends.device import Array
from convtune.core.dtypes import ALL_DTYPES, checked_dtype
from convtune.core.problem import ACTIVATIONS, DEFAULT_SLOPE
from convtune.core.quantization import Quantization
from convtune.descriptors import ConvolutionDescriptor
from convtune.errors import ArgumentError, ArgumentTypeError, suggestion
from convtune.interop.arrays import Description, describe
from convtune.interop.foreign import call_on_views, is_foreign


class _DefaultInt(int):
    """A default value, whose type shows that the caller did not give the argument."""


class _DefaultStr(str):
    """A default value, whose type shows that the caller did not give the argument."""


ZERO, ONE = _DefaultInt(0), _DefaultInt(1)
MODE, LAYOUT = _DefaultStr("cross_correlation"), _DefaultStr("NCHW")

# A call's two operands, bias, z, out, alpha and beta, as the caller gave them. Unpack it by those
# names. It is a plain tuple because any class with named fields adds 4% to a small call.
Given = tuple[Array, Array, Array, Array, Array, Any, float]
# The descriptions of those five arrays, and then of alpha if that is an array.
Descriptions = tuple[Description, Description, *tuple[Description | None, ...]]

_remembered = functools.lru_cache(256)(ConvolutionDescriptor)
_PLAIN = frozenset({int, str, type(None), _DefaultInt, _DefaultStr})


def is_plain(values: tuple[Any, ...]) -> bool:
    """Tell whether options are safe in a look-up's key: only integers, strings, None and tuples.

    2.0 and True are refused as options, but as keys they would match the integers 2 and 1.
    """
    for value in values:
        if type(value) not in _PLAIN and not (type(value) is tuple and is_plain(value)):
            return False
    return True


def convolution(
    conv: Any, padding: Any, stride: Any, dilation: Any, groups: Any, mode: Any
) -> ConvolutionDescriptor:
    """Return the descriptor that was given, or the one that the keywords describe."""
    if conv is None:
        options = (padding, stride, dilation, groups, mode)
        return _remembered(*options) if is_plain(options) else ConvolutionDescriptor(*options)
    if not isinstance(conv, ConvolutionDescriptor):
        raise ArgumentTypeError(
            f"conv is a {type(conv).__name__}; expected a ConvolutionDescriptor "
            "(bias, padding and the other options are keywords)"
        )
    if padding is ZERO and stride is ONE and dilation is ONE and groups is ONE and mode is MODE:
        return conv
    keywords = dict(padding=padding, stride=stride, dilation=dilation, groups=groups, mode=mode)
    given = [k for k, v in keywords.items() if not isinstance(v, _DefaultInt | _DefaultStr)]
    raise ArgumentError(
        f"conv was given together with {', '.join(given)}; put that in the descriptor"
    )


def scalar(value: Any, name: str) -> float:
    if type(value) is not float and (not isinstance(value, Real) or isinstance(value, bool)):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}; expected a real number")
    if not math.isfinite(value):
        raise ArgumentError(f"{name} is {value}; expected a finite number")
    return float(value)


def scalar_or_scales(alpha: Any) -> float | Array:
    """Return alpha as a float, or else as the array that it is. A plan checks such an array."""
    if type(alpha) is not float and getattr(alpha, "ndim", 0) > 0:
        return alpha
    if isinstance(alpha, list | tuple):
        raise ArgumentTypeError(f"alpha is a {type(alpha).__name__}; expected a number or an array")
    return scalar(alpha, "alpha")


def is_scaling_number(alpha: float | Array) -> bool:
    return type(alpha) is float and alpha != 1


def residual_scale(beta: Any, z: Array | None) -> float:
    if beta is None:
        return 0.0 if z is None else 1.0
    return scalar(beta, "beta")


def checked_activation(activation: Any, negative_slope: Any) -> tuple[str | None, float]:
    """Return the activation's name, or None for the identity, and leaky ReLU's slope."""
    name = None if activation is None else _activation_name(activation)
    if negative_slope is DEFAULT_SLOPE:
        return name, DEFAULT_SLOPE
    slope = scalar(negative_slope, "negative_slope")
    if name != "leaky_relu" and slope != DEFAULT_SLOPE:
        raise ArgumentError(
            f"negative_slope is {slope}, but activation is {activation!r}; "
            "only 'leaky_relu' has a slope"
        )
    return name, slope


def _activation_name(activation: Any) -> str | None:
    if isinstance(activation, str) and activation == "identity":
        return None
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        names = ("identity", *ACTIVATIONS)
        raise ArgumentError(f"activation is {activation!r}; {suggestion(activation, names)}")
    return activation


def quantization(
    dtype: Any, x_zero_point: Any, y_zero_point: Any, alpha: Any = 1, beta: Any = 1
) -> Quantization | None:
    """Check these options. Return None if none of the first three is given."""
    if dtype is None and x_zero_point is y_zero_point is ZERO:
        return None
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    result = None if dtype is None else checked_dtype(dtype, "dtype", ALL_DTYPES)
    for name, value in (("alpha", alpha), ("beta", beta)):
        if result in ("int8", "uint8") and isinstance(value, Real) and abs(float(value)) > 3.4e38:
            raise ArgumentError(f"{name} is infinite in float32, which {result} cannot show")
    return Quantization(
        result,
        _zero_point(x_zero_point, "x_zero_point"),
        _zero_point(y_zero_point, "y_zero_point"),
    )


def _zero_point(value: Any, name: str) -> int:
    """Quantizers keep a zero point as any library's integer, or as an array with one element."""
    if not isinstance(value, bool):
        with suppress(TypeError):
            return operator.index(value[0] if getattr(value, "shape", ()) == (1,) else value)
    raise ArgumentTypeError(f"{name} is {value!r}; expected one integer, for the whole array")


def describe_all(names: tuple[str, str], given: Given) -> Descriptions | None:
    """Describe a call's arrays. Return None if any is a tensor or another DLPack array."""
    first, second, bias, z, out, alpha, _ = given
    try:
        arrays = (
            describe(first, names[0]),
            describe(second, names[1]),
            None if bias is None else describe(bias, "bias"),
            None if z is None else describe(z, "z"),
            None if out is None else describe(out, "out"),
        )
        return arrays if type(alpha) is float else (*arrays, describe(alpha, "alpha"))
    except ArgumentTypeError:
        if any(map(is_foreign, given)):
            return None
        raise


def with_native_arrays(
    run: Callable[[Given], Array], names: tuple[str, str], given: Given
) -> Array:
    """Run a call on NumPy or CuPy views of its foreign arrays, and return the caller's kind."""
    *arrays, beta = given

    def on_views(**views: Array) -> Array:
        return run(cast(Given, (*views.values(), beta)))

    named = zip((*names, "bias", "z", "out", "alpha"), arrays, strict=True)
    return call_on_views(on_views, **dict(named))


def check_destination(out: Array | None, z: Array | None, beta: float) -> None:
    if out is None:
        if beta and z is None:
            raise ArgumentError(f"beta is {beta}, but there is no out (or z) for it to scale")
    elif not getattr(out.flags, "writeable", True):
        raise ArgumentError("out is read-only; expected an array that can be written")
