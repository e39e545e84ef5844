"""What lies between convolutions, as steps that a CPU's compiled kernels run.

Such a step keeps its operands channels-last and writes into a buffer, so it can be queued with the
convolutions around it. Where a call's strides do not suit its kernel, PyTorch computes it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from convtune.torch.graph import attention
from convtune.torch.graph.between import (
    arithmetic,
    delegated,
    norms,
    pieces,
    rewrites,
    shuffle,
    spelled_norms,
)
from convtune.torch.graph.between.step import are_float32, has_kernels
from convtune.torch.graph.chain import VIEWS, Chain, with_result
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import (
    after_steps,
    example_size,
    is_alike,
    is_on_cpu,
    is_plain_view,
    operator_name,
)

aten = torch.ops.aten
_REWRITES: dict[Any, Callable[[Node], None]] = {
    aten.sum.dim_IntList: rewrites.spell_out_sum,
    aten.to.dtype: rewrites.drop_idle_cast,
}
_WORTH_A_STEP = 2**18  # bytes of a result. PyTorch keeps smaller ones that read no step


def fuse(graph: Graph, weights: Constants, run: Node) -> None:
    """Replace the nodes that have a kernel, and that read what a step has made."""

    def replace(node: Node, *readers: Any) -> None:
        chain = with_result(node) if operator_name(node) and node.users else None
        if chain and has_kernels(chain[-1]):
            steps = filter(None, (read(chain, weights) for read in readers))
            if step := next(steps, None):
                step.replace(chain, weights, run)

    for node, norm in spelled_norms.find(after_steps(graph)):
        if has_kernels(node):
            norm.replace(Chain([node]), weights, run)
    for node in after_steps(graph):
        if node.target in _REWRITES and has_kernels(node):
            _REWRITES[node.target](node)
    # From the end, so that a step takes in what it reads before that becomes a step too.
    for node in reversed(after_steps(graph)):
        replace(node, norms.read, pieces.read, shuffle.read)
    for node, density in attention.find(graph).items():
        node.meta["density"] = density
    for node in after_steps(graph):
        reads_step = any("step" in _viewed(source)[0].meta for source in node.all_input_nodes)
        if reads_step:
            replace(node, arithmetic.read, delegated.read)
        elif is_on_cpu(node) and example_size(node) >= _WORTH_A_STEP:
            replace(node, arithmetic.read)


def copy_slices(graph: Graph, weights: Constants, run: Node) -> None:
    """Copy a slice of a step's result into a buffer, for the steps that need it dense."""
    for node in list(graph.nodes):
        readers = list(filter(_needs_dense_operands, node.users))
        if readers and are_float32(node) and has_kernels(node) and _is_slice_of_step(node):
            with graph.inserting_before(min(readers)):
                copy = rewrites.call(aten.clone.default, node, like=node)
            for reader in readers:
                reader.replace_input_with(node, copy)
            arithmetic.Map(node, node).replace(Chain([copy]), weights, run)


def _needs_dense_operands(node: Node) -> bool:
    return "step" in node.meta and not getattr(node.meta["step"], "reads_slices", False)


def _is_slice_of_step(node: Node) -> bool:
    origin, is_cut = _viewed(node)
    return is_cut and "step" in origin.meta


def _viewed(node: Any) -> tuple[Node, bool]:
    """Return the node of which this is a view, and whether the view leaves some of it out."""
    is_cut = False
    while is_plain_view(node) or operator_name(node) in VIEWS:
        is_cut |= is_plain_view(node) and not is_alike(node, node.args[0])
        node = node.args[0]
    return node, is_cut
