"""Attention stays PyTorch's. On a CPU, it gets operands that its fused kernel runs quickly."""

from math import sqrt
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from convtune.backends.cpu import machine
from convtune.torch.graph.between.step import are_float32
from convtune.torch.graph.nodes import arguments, draws_numbers, example

# On AMD's processors, MKL takes longer for narrower heads than for heads of this width.
_QUICK_WIDTH = 16
_WORTH_PADDING = 2**16  # scores of one head


def find(graph: Graph) -> list[Node]:
    """Return the nodes that ``attend`` can compute. It gives other strides than they did."""
    target = torch.ops.aten.scaled_dot_product_attention.default
    return list(filter(_suits, graph.find_nodes(op="call_function", target=target)))


def _suits(node: Node) -> bool:
    operands = [arguments(node)[name] for name in ("query", "key", "value")]
    widths = {str(example(each).shape[-1]) for each in operands}
    is_alike = len(widths) == 1 and all(example(each).dim() == 4 for each in operands)
    return is_alike and are_float32(node, *operands) and not draws_numbers(node)


def replace(nodes: list[Node]) -> None:
    """Call this last: the pass knows what PyTorch's operator does with memory, and not ours."""
    for node in nodes:
        node.args, node.kwargs, node.target = (), arguments(node), attend


def attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, **options: Any
) -> Tensor:
    width = query.shape[-1]
    if attn_mask is not None and attn_mask.dim() == 3:  # the fused kernel takes two axes or four
        attn_mask = attn_mask[None]
    operands = [x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value)]
    if 0 < width < _QUICK_WIDTH and _gains_from_padding(query.shape[-2] * key.shape[-2]):
        operands = [functional.pad(x, (0, _QUICK_WIDTH - width)) for x in operands]
        if options["scale"] is None:
            options["scale"] = 1 / sqrt(width)
    query, key, value = operands
    y = functional.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    return y if y.shape[-1] == width else y[..., :width]


def _gains_from_padding(scores: int) -> bool:
    has_mkl = torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
    return scores >= _WORTH_PADDING and has_mkl and "AMD" in machine.processor()
