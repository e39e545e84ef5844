"""Putting PyTorch's operators in other terms, for which there are kernels."""

from typing import Any

import torch
from torch.fx import Graph, Node

from convtune.torch.graph.between.step import are_float32, has_kernels
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import arguments, example, is_alike, nodes_in

aten = torch.ops.aten
_SHORT_SUMS = 2, 3, 4  # terms


def simplify_prelu(graph: Graph, weights: Constants) -> None:
    """A PReLU with one frozen slope is a leaky ReLU, which steps can absorb."""
    for node in graph.find_nodes(op="call_function", target=aten.prelu.default):
        x, weight = arguments(node).values()
        slope = weights.value(weight)
        if slope is not None and slope.numel() == 1 and has_kernels(node):
            node.target, node.args = aten.leaky_relu.default, (x, float(slope))
            node.kwargs = {}


def spell_out_sum(node: Node) -> None:
    """Add up a short axis's slices. PyTorch's own sum is slow in the steps' order of memory."""
    x, axes, keeps_axis, _ = arguments(node).values()
    if not are_float32(x, node) or len(axes or ()) != 1 or nodes_in(axes) or not example(x).dim():
        return
    if type(count := example(x).shape[axes[0]]) is int and count in _SHORT_SUMS:
        cut, length = (aten.narrow.default, [1]) if keeps_axis else (aten.select.int, [])
        with node.graph.inserting_before(node):
            total, *terms = (call(cut, x, axes[0], at, *length, like=node) for at in range(count))
            for term in terms:
                total = call(aten.add.Tensor, total, term, like=node)
        total.meta["reordered"] = True  # the additions may give another order in memory
        node.replace_all_uses_with(total)
        node.graph.erase_node(node)


def drop_idle_cast(node: Node) -> None:
    """A cast to a tensor's own dtype returns that tensor."""
    given = arguments(node)
    if is_alike(node, given["self"]) and not given["copy"] and given["memory_format"] is None:
        node.replace_all_uses_with(given["self"])
        node.graph.erase_node(node)


def call(operator: Any, *args: Any, like: Node) -> Node:
    node = like.graph.call_function(operator, args)
    node.meta["val"] = example(like)
    return node
