"""Keeping a CPU's steps in one queue for as long as nothing else reads their results."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from convtune.core.problem import NCHW, dense_strides
from convtune.interop import tensors, torch_internals
from convtune.torch.graph.chain import VIEWS
from convtune.torch.graph.nodes import SIZES, example, is_plain_view, operator_name
from convtune.torch.graph.run import Run
from convtune.torch.graph.stretch import gather


def skip_copies(graph: Graph) -> None:
    """Remove the copies that only steps read: a step makes one itself if it needs it."""
    for node in list(graph.nodes):
        if operator_name(node) in ("contiguous", "clone") and _only_steps_read(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _only_steps_read(node: Node) -> bool:
    return all(
        _is_queued(user) or (_takes_any_strides(user) and _only_steps_read(user))
        for user in node.users
        if operator_name(user) != "sym_size"
    )


def _takes_any_strides(node: Node) -> bool:
    """A view as another dtype needs a dense last axis."""
    is_view = operator_name(node) in VIEWS and example(node).dtype == example(node.args[0]).dtype
    return is_view or is_plain_view(node)


def arrange(graph: Graph, run: Node) -> None:
    """Gather the nodes that work only on buffers into stretches, and flush the queue before each
    node that may read or write a tensor's values."""
    fixed, stretch, is_waiting = {run}, list[Node](), False  # fixed: in a buffer, or a size
    for node in list(graph.nodes):
        is_view = "spare" in node.meta and node.args[0] in fixed and not node.kwargs
        is_size = operator_name(node) == "sym_size" or _is_arithmetic(node)
        if is_view:
            node.target, node.args = _View(node.target, node.meta["spare"]).of, (run, *node.args)
            is_waiting = True  # it may queue a copy
        is_view = is_view or (is_plain_view(node) and node.args[0] in fixed)
        if is_view or is_size or (_is_queued(node) and node.meta["step"].buffer is not None):
            fixed.add(node)
        if node.op == "call_function" and fixed.issuperset((node, *node.all_input_nodes)):
            stretch.append(node)
        else:
            fixed.update(gather(stretch, run))
            stretch = []
        if _is_queued(node):
            is_waiting = True
        elif is_waiting and not (is_view or is_size or node.op == "get_attr"):
            with graph.inserting_before(node):
                graph.call_method("flush", (run,))
            is_waiting = False


def _is_queued(node: Node) -> bool:
    return "step" in node.meta and tensors.gpu_index(example(node)) is None


def _is_arithmetic(node: Node) -> bool:
    """Tell whether a node computes with sizes alone."""
    values = [source.meta.get("val") for source in (node, *node.all_input_nodes)]
    return all(isinstance(value, SIZES) for value in values)


class _View:
    """An operator that gives a view if it can. If it must copy, that has to wait its turn."""

    def __init__(self, operator: Any, buffer: int) -> None:
        self._operator, self._buffer = operator, buffer
        self._copies = False  # it has had to copy before

    def of(self, run: Run, x: Tensor, *options: Any) -> Tensor:
        if self._copies and not (run.observed or x.is_contiguous()):
            x = run.copied(x, dense_strides(tuple(x.shape), NCHW), self._buffer)
        y: Tensor = self._operator(x, *options)
        if run.observed or torch_internals.aliases(x, y):
            return y
        self._copies = True
        return self.of(run, x, *options)
