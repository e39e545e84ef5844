"""One layer of a workload: its keys, their defaults, and the values that each takes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from convtune.arguments import activation_name
from convtune.arrays import check_layout
from convtune.descriptors import ConvolutionDescriptor, checked_shape, integer, integers
from convtune.dtypes import ITEMSIZE
from convtune.errors import ArgumentError, ConvtuneError, suggestion
from convtune.problem import NCHW, PASSES, Shape


class Layer(NamedTuple):
    input: Shape  # channels, then the spatial sizes
    filters: int
    kernel: int | Shape
    name: str = ""
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    mode: str = "cross_correlation"
    transposed: bool = False
    output_padding: int | Shape = 0
    bias: bool = False
    activation: str | None = None
    residual: bool = False
    allow_tf32: bool | None = None
    batch: tuple[int, ...] = (1,)
    dtype: tuple[str, ...] = ("float32",)
    layout: tuple[str, ...] = (NCHW,)
    passes: tuple[str, ...] = PASSES


Check = Callable[[Any, str], Any]


def _of_type(kind: type, expected: str) -> Check:
    def check(value: Any, key: str) -> Any:
        if not isinstance(value, kind):
            raise ArgumentError(f"{key} is {value!r}; expected {expected}")
        return value

    return check


def _one_of(*words: str) -> Check:
    def check(value: Any, key: str) -> str:
        if not isinstance(value, str) or value not in words:
            raise ArgumentError(f"{key} has {value!r}; {suggestion(value, words)}")
        return value

    return check


def _several(check: Check) -> Check:
    def check_all(value: Any, key: str) -> tuple[Any, ...]:
        values = value if isinstance(value, list | tuple | range) else [value]
        if not values:
            raise ArgumentError(f"{key} is empty; expected at least one value")
        return tuple(dict.fromkeys(check(item, key) for item in values))

    return check_all


def _geometry(value: Any, key: str) -> Any:
    return getattr(ConvolutionDescriptor(**{key: value}), key)


def _positive(value: Any, key: str) -> int:
    return integer(value, key, 1)


def _input(value: Any, key: str) -> Shape:
    shape = checked_shape(value, key)
    if not 1 <= len(shape) <= 4 or 0 in shape:
        raise ArgumentError(
            f"input is {value}; expected the channels, then 0 to 3 sizes, all above 0"
        )
    return shape


_flag = _of_type(bool, "true or false")
_CHECKS: dict[str, Check] = {
    "name": _of_type(str, "text"),
    "input": _input,
    "filters": _positive,
    "kernel": lambda value, key: integers(value, key, 1),
    **dict.fromkeys(("stride", "padding", "dilation", "groups", "mode"), _geometry),
    "output_padding": lambda value, key: integers(value, key, 0),
    "activation": lambda value, key: activation_name(value),
    **dict.fromkeys(("transposed", "bias", "residual", "allow_tf32"), _flag),
    "batch": _several(_positive),
    "dtype": _several(_one_of(*ITEMSIZE)),
    "layout": _several(check_layout),
    "passes": _several(_one_of(*PASSES)),
}


def checked(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields in ``Layer``'s own types. An unknown key is an error."""
    for key in fields:
        if key not in _CHECKS:
            raise ArgumentError(f"{key!r} is not a key of a layer; {suggestion(key, _CHECKS)}")
    try:
        return {key: _CHECKS[key](value, key) for key, value in fields.items()}
    except ConvtuneError as error:
        raise ArgumentError(str(error)) from None


def make_layer(fields: Mapping[str, Any]) -> Layer:
    """Return the layer of some ``checked`` fields."""
    if missing := [key for key in ("input", "filters", "kernel") if key not in fields]:
        raise ArgumentError(f"{' and '.join(missing)} must be given")
    layer = Layer(**fields)
    for key, count in (("input", layer.input[0]), ("filters", layer.filters)):
        if count % layer.groups:
            raise ArgumentError(
                f"groups is {layer.groups}, which does not divide the {count} channels of {key}"
            )
    if layer.transposed and (layer.activation or layer.residual):
        raise ArgumentError("a transposed layer takes a bias, but no activation or residual")
    extra = layer.output_padding
    if not layer.transposed and any(extra if isinstance(extra, tuple) else [extra]):
        raise ArgumentError("output_padding needs transposed = true")
    return layer
