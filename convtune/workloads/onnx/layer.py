"""Translating one convolution of ONNX into the keys of a layer."""

from collections.abc import Sequence
from typing import Any

from convtune.core.dtypes import ALL_DTYPES
from convtune.core.problem import Shape, span
from convtune.workloads.onnx.graph import Types, sizes_of

# ONNX's numbers for the element types.
DTYPE_NAMES = {dtype.onnx: name for name, dtype in ALL_DTYPES.items() if dtype.onnx}
# The positions of the filter and of the bias among each operator's inputs. ConvInteger has no bias.
_INPUTS = {"Conv": (1, 2), "ConvTranspose": (1, 2), "ConvInteger": (1, 4), "QLinearConv": (3, 8)}
_AUTO_PADS = {b"VALID": "valid", b"SAME_UPPER": "same", b"SAME_LOWER": "same_lower"}
SAME_PADS = (b"SAME_UPPER", b"SAME_LOWER")
# ONNX ignores attributes that begin with two underscores. A rewritten node has these.
OUTPUT_SHAPE = "__output_shape"
KEY = "__key_"  # followed by a key of a layer; the attribute holds its value as text


class UnresolvedError(Exception):
    """A convolution cannot be turned into a layer."""


class ShapeError(UnresolvedError):
    """The shapes of a convolution's input and weights do not fit each other, or are not known."""


class MisfitError(ShapeError):
    """The shapes are known, and the convolution cannot run on them."""


class UnknownShapeError(ShapeError):
    """A shape is not known. ``options`` are the names under which ``--dim`` can give it."""

    def __init__(self, reason: str, options: Sequence[str] = ()) -> None:
        super().__init__(reason)
        self.options = options


Found = dict[str, Any] | UnresolvedError  # a layer's keys, or why there are none


def is_convolution(node: Any) -> bool:
    """Deformable and vendors' convolutions count too, so that they are reported."""
    return "Conv" in node.op_type.replace("Convert", "")


def layer_of(node: Any, types: Types) -> Found:
    try:
        return _fields(node, types)
    except UnresolvedError as error:
        return error


def _fields(node: Any, types: Types) -> dict[str, Any]:
    kind, is_onnx = node.op_type, node.domain in ("", "ai.onnx")
    if node.domain == "com.microsoft.nchwc":
        raise UnresolvedError(
            "ONNX Runtime has padded its channels for one CPU; give the original model, or one "
            "that was optimized at the level ORT_ENABLE_EXTENDED"
        )
    if kind not in _INPUTS or not is_onnx or len(node.input) <= _INPUTS[kind][0]:
        raise UnresolvedError(f"{kind} is not supported, only ONNX's {', '.join(_INPUTS)}")
    w_at, bias_at = _INPUTS[kind]
    x, w = _shape(node.input[0], types), _shape(node.input[w_at], types)
    element_type = types[node.input[0]].tensor_type.elem_type
    if element_type not in DTYPE_NAMES:
        raise UnresolvedError(f"its element type, {element_type}, is not a dtype of convtune")
    lists = {a.name: list(a.ints) for a in node.attribute}
    rank, transposed = len(w) - 2, kind == "ConvTranspose"
    groups = next((a.i for a in node.attribute if a.name == "group"), 1)
    channels = w[0] if transposed else w[1] * groups
    if len(x) != len(w) or x[1] != channels:
        raise MisfitError(f"its input {x} does not fit its weights {w}")
    pads = lists.get("pads") or [0] * 2 * rank
    fields = {
        "batch": x[0],
        "dtype": DTYPE_NAMES[element_type],
        "input": x[1:],
        "filters": w[1] * groups if transposed else w[0],
        "kernel": w[2:],
        "stride": lists.get("strides") or [1] * rank,
        "dilation": lists.get("dilations") or [1] * rank,
        "padding": list(zip(pads[:rank], pads[rank:], strict=False)),
        "groups": groups,
        "transposed": transposed,
        "bias": any(node.input[bias_at : bias_at + 1]),
    }
    for attribute in node.attribute:
        if str(attribute.name).startswith(KEY):
            fields[attribute.name.removeprefix(KEY)] = attribute.s.decode(errors="replace")
    named = _AUTO_PADS.get(next((a.s for a in node.attribute if a.name == "auto_pad"), b""))
    if transposed:
        fields["output_padding"] = lists.get("output_padding") or [0] * rank
        output = lists.get(OUTPUT_SHAPE) or lists.get("output_shape")
        if output or named in ("same", "same_lower"):
            return fields | _to_reach(fields, output, named == "same")
    elif named in (None, "valid"):
        spans = map(span, w[2:], fields["dilation"])
        axes = zip(x[2:], fields["padding"], spans, strict=False)
        if any(size + sum(pair) < reach for size, pair, reach in axes):
            raise MisfitError(f"its input {x} is smaller than its filter {w}")
    return fields | {"padding": named or fields["padding"]}


def _shape(name: str, types: Types) -> Shape:
    shape = tuple(size or 0 for size in sizes_of(types.get(name)) or ())
    if len(shape) < 2 or 0 in shape:
        beyond = f" beyond ({', '.join(str(size or '?') for size in shape)})" if shape else ""
        raise UnknownShapeError(f"the shape of {name!r} cannot be inferred{beyond}")
    return shape


def _to_reach(fields: dict[str, Any], output: list[int] | None, odd_last: bool) -> dict[str, Any]:
    """Return the paddings with which a transposed layer gives ``output``.

    Without ``output``, the sizes to reach are the input's times the strides.
    """
    sizes, strides = fields["input"][1:], fields["stride"]
    scaled = [size * stride for size, stride in zip(sizes, strides, strict=False)]
    wanted = output[-len(sizes) :] if output else scaled
    spans = map(span, fields["kernel"], fields["dilation"])
    padding, extra = [], []
    for size, stride, reach, more, goal in zip(
        sizes, strides, spans, fields["output_padding"], wanted, strict=False
    ):
        total = stride * (size - 1) + more + reach - goal
        less = max(0, total) // 2
        pair = (less, max(0, total) - less)
        padding.append(pair if odd_last else pair[::-1])
        extra.append(more + max(0, -total))
    return {"padding": padding, "output_padding": extra}
