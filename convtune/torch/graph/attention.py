"""Attention stays PyTorch's. On a CPU, this chooses which of its two kernels runs.

PyTorch takes the fused kernel if the last axes are dense and a mask has two axes or four. That one
is quicker, but it differs under a causal mask, and it loses a NaN where there are few keys. There
the model's own kernel must run, whatever order in memory the steps have given the operands.
"""

from math import sqrt
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from convtune.backends.cpu import machine
from convtune.torch.graph.nodes import after_steps, arguments, draws_numbers, example, is_on_cpu

_FEW_KEYS = 16  # fewer do not fill a vector
# On AMD's processors, MKL takes longer for narrower heads than for heads of this width.
_QUICK_WIDTH = 16
_WORTH_PADDING = 2**16  # scores of one head
# For query, key and value: whether the model had its last axis dense. None stands for an operand
# that follows no step, and so comes with the model's own strides in each call.
Density = tuple[bool | None, ...]


def find(graph: Graph) -> dict[Node, Density]:
    """Return the nodes that ``attend`` can compute."""
    found, target = {}, torch.ops.aten.scaled_dot_product_attention.default
    reordered = set(after_steps(graph))
    for node in graph.find_nodes(op="call_function", target=target):
        operands = list(arguments(node).values())[:3]
        values = list(map(example, operands))
        if not is_on_cpu(node) or draws_numbers(node) or any(x.dim() != 4 for x in values):
            continue
        if len({str(x.shape[-1]) for x in values}) == 1:
            found[node] = tuple(
                str(example(x).stride(-1)) == "1" if x in reordered else None for x in operands
            )
    return found


def replace(nodes: dict[Node, Density]) -> None:
    """Call this last, or make the node a step: the pass knows only PyTorch's own operator."""
    for node, density in nodes.items():
        node.args, node.kwargs, node.target = (density,), arguments(node), attend


def attend(density: Density, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """The result may have other strides than in the model."""
    mask, pairs = options["attn_mask"], zip((query, key, value), density, strict=True)
    was_dense = all(x.stride(-1) == 1 if known is None else known for x, known in pairs)
    lacks_axis = mask is not None and mask.dim() == 3
    was_fused = was_dense and not lacks_axis
    is_float32, width, keys = query.dtype == torch.float32, query.shape[-1], key.shape[-2]
    if not was_fused and (options["is_causal"] or keys < _FEW_KEYS or not is_float32):
        spaced = torch.stack([query, query], -1)[..., 0]  # which the fused kernel refuses
        return functional.scaled_dot_product_attention(spaced, key, value, **options)
    if lacks_axis:
        options["attn_mask"] = mask[None]
    operands = [x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value)]
    if is_float32 and 0 < width < _QUICK_WIDTH and _gains_from_padding(query.shape[-2] * keys):
        operands = [functional.pad(x, (0, _QUICK_WIDTH - width)) for x in operands]
        if options["scale"] is None:
            options["scale"] = 1 / sqrt(width)
    query, key, value = operands
    y = functional.scaled_dot_product_attention(query, key, value, **options)
    return y if y.shape[-1] == width else y[..., :width]


def _gains_from_padding(scores: int) -> bool:
    has_mkl = torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
    return scores >= _WORTH_PADDING and has_mkl and "AMD" in machine.processor()
