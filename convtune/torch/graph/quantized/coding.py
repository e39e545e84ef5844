"""Reading the nodes that quantize and dequantize, and doing what they do."""

from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from convtune.backends.cpu.compiled import launches
from convtune.backends.cpu.compiled.launches import Coding
from convtune.core.dtypes import RANGES
from convtune.interop import torch_internals
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import arguments, example, is_on_cpu

FLOAT = Coding()


def _operator(node: Any) -> str:
    name = torch_internals.operator_name(node.target) if isinstance(node, Node) else ""
    return name.removeprefix("quantized_decomposed::")


def quantizing(node: Any) -> Coding | None:
    """Return the coding into which a node quantizes float32, if the kernels can do that."""
    return _coding(node, arguments(node)["input"]) if _is(node, "quantize_per_tensor") else None


def dequantized(node: Node) -> tuple[Node, Coding]:
    """Return the bytes that a node dequantizes, and their coding. Else return the node itself."""
    coding = _coding(node, node) if _is(node, "dequantize_per_tensor") else None
    return (arguments(node)["input"], coding) if coding else (node, FLOAT)


def _is(node: Any, name: str) -> bool:
    return _operator(node) == name and launches.has_layers("int8")


def _coding(node: Node, floats: Node) -> Coding | None:
    given, value = arguments(node), example(floats)
    dtype = str(given["dtype"]).removeprefix("torch.")
    scale, *integers = (given[key] for key in ("scale", "zero_point", "quant_min", "quant_max"))
    if dtype not in ("int8", "uint8") or value is None or value.dtype != torch.float32:
        return None
    low, high = RANGES[dtype]
    is_usual = all(type(number) is int and low <= number <= high for number in integers)
    is_usual = is_usual and type(scale) is float and 1e-30 < scale < 1e30
    return Coding(dtype, scale, *integers) if is_usual and is_on_cpu(floats) else None


def has_full_range(coding: Coding) -> bool:
    return (coding.low, coding.high) == RANGES[coding.dtype]


def filter_of(node: Node, weights: Constants) -> tuple[Tensor, Tensor] | None:
    """Return the int8 weights that a node dequantizes, and each filter's scale, if that is all."""
    names = "dequantize_per_channel", "dequantize_per_tensor"
    if _operator(node) not in names or not weights.is_constant(node):
        return None
    given = arguments(node)
    w, scale, zero_point = weights.value(tuple(given.values())[:3])
    is_symmetric = zero_point is None or not torch.as_tensor(zero_point).any()
    if w.dtype != torch.int8 or not is_symmetric or given.get("axis", 0) % w.dim():
        return None
    scales = torch.as_tensor(scale, dtype=torch.float64).expand(len(w))
    return (w, scales) if scales.abs().max() < inf else None


def decode(stored: Tensor, coding: Coding) -> Tensor:
    return stored if coding == FLOAT else (stored.float() - coding.zero_point) * coding.scale


def encode(values: Tensor, coding: Coding) -> Tensor:
    if coding == FLOAT:
        return values
    whole = (values * (1 / coding.scale)).round() + coding.zero_point
    return whole.clamp(coding.low, coding.high).to(getattr(torch, coding.dtype))
