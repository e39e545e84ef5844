"""One layer of a workload: its keys, their defaults, and the values that each takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from convtune.core.dtypes import ALL_DTYPES, DTYPES, EIGHT_BITS, ITEMSIZE, PARTS
from convtune.core.geometry import NAMED_PADDINGS
from convtune.core.problem import ACTIVATIONS, DEFAULT_SLOPE, NCHW, NHWC, PASSES, Shape
from convtune.descriptors import MODES
from convtune.errors import ArgumentError, suggestion
from convtune.workloads import spelling
from convtune.workloads.spelling import Check, flag, one_of, per_axis, several, shown, whole, word

LONGEST_NAME = 200  # characters; each of a layer's problems carries a copy of the name


class LayerSpec(NamedTuple):
    input: Shape  # channels, then the spatial sizes
    filters: int
    kernel: int | Shape
    name: str = ""
    channels: int = 0  # repeats the first of input, to say that an unusual input is meant
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    mode: str = "cross_correlation"
    transposed: bool = False
    output_padding: int | Shape = 0
    bias: bool = False
    activation: str | None = None
    negative_slope: float = DEFAULT_SLOPE
    residual: bool = False
    alpha: str | None = None  # the default depends on the dtype
    result: str | None = None  # only an 8-bit dtype reads these two
    x_zero_point: bool = False
    frozen: bool = False
    allow_tf32: bool | None = None
    batch: tuple[int, ...] = (1,)
    dtype: tuple[str, ...] = ("float32",)
    layout: tuple[str, ...] = (NCHW,)
    passes: tuple[str, ...] = PASSES


_DTYPE_ALIASES = {
    prefix + alias: name
    for name in ITEMSIZE
    for alias in (name, *ALL_DTYPES[name].aliases.split())
    for prefix in ("", "torch.")
}
_OPERAND_ALIASES = {alias: name for alias, name in _DTYPE_ALIASES.items() if name != "int32"}
_LAYOUT_ALIASES = {"channels_first": NCHW, "channels_last": NHWC}
_PASS_ALIASES = {"fprop": "forward", "dgrad": "backward_data", "wgrad": "backward_filter"}
_ACTIVATION_ALIASES = {
    "none": "identity",
    "swish": "silu",
    "leakyrelu": "leaky_relu",
    "hard_swish": "hardswish",
}
_activation = one_of(("identity", *ACTIVATIONS), _ACTIVATION_ALIASES)
_named_padding = one_of(NAMED_PADDINGS, {"same_upper": "same"})


def _name(value: Any, key: str) -> str:
    if not isinstance(value, str | int | float) or shown(value) == "a huge number":
        raise ArgumentError(f"name is {shown(value)}; expected text")
    return str(value).strip()[:LONGEST_NAME]


def _input(value: Any, key: str) -> Shape:
    shape = per_axis(value, key)
    if not isinstance(shape, tuple) or not shape:
        raise ArgumentError(f"input is {shown(value)}; expected [channels, then 0 to 3 sizes]")
    return shape


def _padding(value: Any, key: str) -> Any:
    if isinstance(value, str) and value.strip()[:1].isalpha():
        return _named_padding(value, key)
    if not spelling.is_list(value):
        return whole(value, key, 0)
    if len(value) > 3:
        raise ArgumentError(
            f"padding has {len(value)} values; expected one, or [before, after], an axis"
        )
    return tuple(per_axis(axis, key, 0) for axis in value)


CHECKS: dict[str, Check] = {
    "name": _name,
    "input": _input,
    "channels": whole,
    "filters": whole,
    "groups": whole,
    **dict.fromkeys(("kernel", "stride", "dilation"), per_axis),
    "padding": _padding,
    "output_padding": lambda value, key: per_axis(value, key, 0),
    "mode": one_of(MODES),
    "activation": lambda value, key: _activation(value, key).replace("identity", "") or None,
    **dict.fromkeys(("transposed", "bias", "residual", "frozen", "allow_tf32"), flag),
    "alpha": one_of(("none", "number", "per_filter")),
    "result": one_of(list(ITEMSIZE), _DTYPE_ALIASES),
    "x_zero_point": flag,
    "negative_slope": spelling.real,
    "batch": spelling.batch_sizes,
    "dtype": several(one_of([*DTYPES, *EIGHT_BITS], _OPERAND_ALIASES)),
    "layout": several(one_of((NCHW, NHWC), _LAYOUT_ALIASES)),
    "passes": several(one_of(PASSES, _PASS_ALIASES)),
}


def layer_key(given: Any) -> str:
    """Return a key in its standard spelling. An unknown key is an error, never ignored."""
    if not isinstance(given, str) or word(given) not in CHECKS:
        hint = suggestion(str(given)[:80], CHECKS)
        raise ArgumentError(f"{shown(given)} is not a key of a layer; {hint}")
    return word(given)


def checked(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Check a layer's keys and values, and convert the values to the types of ``LayerSpec``."""
    return {layer_key(key): CHECKS[layer_key(key)](value, key) for key, value in fields.items()}


def make_layer(fields: Mapping[str, Any]) -> LayerSpec:
    """Return the layer with these ``checked`` fields, after checking that they fit together."""
    if missing := [key for key in ("input", "filters", "kernel") if key not in fields]:
        raise ArgumentError(f"{' and '.join(missing)} must be given")
    layer = LayerSpec(**fields)
    for key, count in (("input", layer.input[0]), ("filters", layer.filters)):
        if count % layer.groups:
            raise ArgumentError(
                f"groups is {layer.groups}, which does not divide the {count} channels of {key}"
            )
    if layer.transposed and not layer.frozen and (layer.activation or layer.residual):
        raise ArgumentError(
            "a transposed layer takes a bias, but no activation or residual unless frozen = true"
        )
    if layer.transposed and not layer.frozen and layer.alpha not in (None, "none"):
        raise ArgumentError("a transposed layer takes no alpha unless frozen = true")
    if layer.frozen and PARTS.keys() & layer.dtype:
        raise ArgumentError("a complex layer cannot be frozen")
    if layer.activation and PARTS.keys() & layer.dtype:
        raise ArgumentError("a complex layer takes no activation")
    extra = layer.output_padding
    if not layer.transposed and any(extra if isinstance(extra, tuple) else [extra]):
        raise ArgumentError("output_padding needs transposed = true")
    return layer
