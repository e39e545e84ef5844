"""ONNX Runtime's own operators, in files that it has optimized or quantized, as ONNX's operators.

Only shapes matter, except in a convolution: it keeps its epilogue and layout, in the attributes
that ``layer`` reads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from convtune.workloads.onnx import layer
from convtune.workloads.onnx.graph import Rewrite, rewrite

_ACTIVATIONS = {b"Relu": "relu", b"LeakyRelu": "leaky_relu", b"Sigmoid": "sigmoid", b"Tanh": "tanh"}
_ACTIVATIONS |= {b"HardSwish": "hardswish"}
# The operators whose first result is shaped like their first input.
_KEEPING_SHAPE = """BiasAdd BiasDropout BiasGelu BiasSoftmax FastGelu Gelu GroupNorm QuickGelu
    SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization Trilu
    QLinearLeakyRelu QLinearSigmoid QLinearSoftmax"""
_SUM_RESULT = {  # which further result is the sum of the inputs, of that shape too
    "SkipGroupNorm": 1,
    "SkipLayerNormalization": 3,
    "SkipSimplifiedLayerNormalization": 3,
}


def as_standard_operators(model: Any) -> None:
    rewrite(model, _rule_for)


def _rule_for(node: Any) -> Callable[[Rewrite], None] | None:
    if node.domain == "com.microsoft":
        return _RULES.get(node.op_type)
    return _keep_shape if node.op_type == "SimplifiedLayerNormalization" else None  # no domain


def _keep_shape(change: Rewrite) -> None:
    node, further = change.node, _SUM_RESULT.get(change.node.op_type, 0)
    for result in dict.fromkeys(
        filter(None, [node.output[0], *node.output[further : further + 1]])
    ):
        change.add("Neg", node.input[0], result=result)  # folding would rename an Identity's result


def _convolution(change: Rewrite) -> None:
    node, given = change.node, change.attributes
    is_nhwc = node.op_type.startswith("Nhwc")
    kind, values = given.get("activation"), given.get("activation_params", [])
    activation = "relu6" if (kind, values) == (b"Clip", [0, 6]) else _ACTIVATIONS.get(kind or b"")
    keys: dict[str, Any] = {"activation": activation, "residual": any(node.input[3:])}
    if activation == "leaky_relu" and values:
        keys["negative_slope"] = float(str(np.float32(values[0])))  # 0.1, as the program says it
    if is_nhwc:
        keys["layout"] = "NHWC"
    change.set(activation=None, activation_params=None)
    change.set(**{layer.KEY + key: str(value) for key, value in keys.items() if value})
    node.op_type, node.domain = "Conv", ""
    del node.input[3:]
    if is_nhwc:
        rank = len(given.get("kernel_shape") or given.get("strides") or (1, 1))
        spatial = range(1, rank + 1)
        for at, name in enumerate(node.input[:2]):
            node.input[at] = change.add("Transpose", name, perm=[0, rank + 1, *spatial])
        inner, result = change.keep_as_inner()
        change.add("Transpose", inner, result=result, perm=[0, *(a + 1 for a in spatial), 1])


def _gemm(change: Rewrite) -> None:
    flags = {name: change.attributes.get(name, 0) for name in ("transA", "transB")}
    change.add("Gemm", *change.node.input, result=change.node.output[0], **flags)


def _matmul(change: Rewrite) -> None:
    """Transpose an operand's last two axes by reshaping it, which serves any number of axes."""
    given, operands = change.attributes, []
    if given.get("transBatchA") or given.get("transBatchB"):
        return
    for name, side in zip(change.node.input, "AB", strict=False):
        if given.get(f"trans{side}"):
            shape = change.add("Shape", name)
            batch = change.add("Slice", shape, change.constant([0]), change.constant([-2]))
            swapped = change.add("Gather", shape, change.constant([-1, -2]))
            name = change.add("Reshape", name, change.add("Concat", batch, swapped, axis=0))
        operands.append(name)
    change.add("MatMul", *operands, result=change.node.output[0])


def _unquantized(operands: slice, change: Rewrite) -> None:
    """Leave out a quantized operator's scales and zero points."""
    node, given = change.node, dict(change.attributes)
    if not given.pop("channels_last", 0):
        kind = node.op_type.removeprefix("QLinear")
        change.add(kind, *node.input[operands], result=node.output[0], **given)


_RULES: dict[str, Callable[[Rewrite], None]] = {
    **dict.fromkeys(_KEEPING_SHAPE.split(), _keep_shape),
    **dict.fromkeys(("FusedConv", "NhwcConv", "NhwcFusedConv"), _convolution),
    **dict.fromkeys(("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul"), _matmul),
    "FusedGemm": _gemm,
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), partial(_unquantized, slice(0, 4, 3))),
    "QLinearAveragePool": partial(_unquantized, slice(1)),
    "QLinearGlobalAveragePool": partial(_unquantized, slice(1)),
    "QLinearConcat": partial(_unquantized, slice(2, None, 3)),
}
