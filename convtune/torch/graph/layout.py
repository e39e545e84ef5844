"""Keeping the steps' channels-last results from showing where the order in memory matters."""

import operator
import re
from collections import Counter

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convtune.core.problem import Shape
from convtune.interop import tensors, torch_internals
from convtune.torch.graph.between import sampling
from convtune.torch.graph.nodes import arguments, example, has_tag, is_on_cpu, operator_name
from convtune.torch.graph.run import Run, has_strides
from convtune.torch.graph.strided import strides_in

# Most operators take any strides. Internal ones may assume what their caller had arranged.
_INTERNAL = re.compile("_|native_|mkldnn_|cudnn_|miopen_")
_ANY_STRIDES = re.compile(
    "_(to_copy|(log_)?softmax|adaptive_avg_pool|native_batch_norm|unsafe_index|upsample)"
    "|native_layer_norm"
)
_READ_STRIDES = re.compile("view(_as_complex)?|sym_stride|sym_storage_offset|is_contiguous|set_")
_MANY_ELEMENTS = 2**14  # for a smaller tensor, PyTorch's own copy is quicker


def protect(graph: Graph, run: Node, reordered: set[Node]) -> None:
    """Restore PyTorch's order for outputs, and for each operator that depends on strides.

    ``reordered`` are the nodes whose strides may differ from those that were traced.
    """
    for origin in _shared_by_outputs(graph):
        _restore(run, origin, [user for user in origin.users if "step" not in user.meta])
    strict = _leading_to_as_strided(graph, reordered)
    for node in list(graph.nodes):
        sources = [source for source in node.all_input_nodes if source in reordered]
        if not sources or "step" in node.meta or node.target is in_order:
            continue
        if not (node in strict or _depends_on_strides(node)):
            if _makes_contiguous(node):
                _restore(run, sources[0], [node], tuple(range(example(node).dim())))
            reordered.add(node)
            continue
        for source in sources:
            _restore(run, source, [node])


def remove_views(graph: Graph) -> None:
    """Replace each view by a reshape, which is safe because nothing is written in place."""
    for node in list(graph.nodes):
        name = operator_name(node)
        if name in ("view", "_unsafe_view") and isinstance(node.args[1], list | tuple):
            node.target = torch.ops.aten.reshape.default
        elif name in ("view_as", "reshape_as"):
            node.target, shape = torch.ops.aten.reshape_as.default, list(example(node).shape)
            if all(type(size) is int for size in shape):  # the other tensor then loses a reader
                node.target, node.args = torch.ops.aten.reshape.default, (node.args[0], shape)
                node.kwargs = {}


def _leading_to_as_strided(graph: Graph, reordered: set[Node]) -> set[Node]:
    """Return the nodes that decide what ``as_strided`` finds: it reads a whole storage."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        passes_order_on = node not in reordered and not found.isdisjoint(node.users)
        if passes_order_on or operator_name(node).startswith("as_strided"):
            found.add(node)
    return found


def _shared_by_outputs(graph: Graph) -> list[Node]:
    """Return the tensors of which several outputs are views: copying each would part them.

    After a break in a compiled graph, the model may write to one view and read another.
    """
    origins = Counter(map(_origin, graph.output_node().all_input_nodes))
    return [node for node, count in origins.items() if count > 1 and node.op == "call_function"]


def _origin(node: Node) -> Node:
    """Return the node whose memory a view shows."""
    source = node.all_input_nodes[0] if node.all_input_nodes else None
    if source is None:
        return node
    view = source if node.target is operator.getitem else node  # split gives a list of views
    is_view = operator_name(view) and torch_internals.may_alias(view.target)
    return _origin(source) if is_view else node


def _depends_on_strides(node: Node) -> bool:
    name = operator_name(node)
    if not name:  # the output, another library's operator, or Python's own indexing of a tuple
        return getattr(node.target, "__name__", "") != "getitem"
    # A random operator draws its numbers in the order of memory.
    is_random = has_tag(node, torch.Tag.nondeterministic_seeded) and "attention" not in name
    is_internal = _INTERNAL.match(name) and not _ANY_STRIDES.match(name)
    reads_strides = is_random or is_internal or _READ_STRIDES.fullmatch(name)
    # Without a batch axis, channels-last is a format that this operator refuses.
    refuses = name.startswith("max_pool3d") and example(node.args[0]).dim() == 4
    return bool(reads_strides) or refuses or sampling.is_ambiguous(node) or _loses_accuracy(node)


def _makes_contiguous(node: Node) -> bool:
    """Tell whether an operator begins with a copy, which ``in_order`` makes faster."""
    name = operator_name(node).removeprefix("_").removeprefix("log_")
    return is_on_cpu(node) and (name == "softmax" or (name == "contiguous" and not node.kwargs))


def _loses_accuracy(node: Node) -> bool:
    """Tell whether an operator's channels-last kernel sums over positions less accurately."""
    name, given = operator_name(node), arguments(node)
    if name in ("norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm"):
        return given.get("dim") != [1]
    return name == "group_norm" or ("batch_norm" in name and bool(given.get("training")))


def _restore(run: Node, source: Node, users: list[Node], order: Shape = ()) -> None:
    if (value := example(source)) is None or value.layout != torch.strided:
        return
    with run.graph.inserting_before(min(users)):
        restored = run.graph.call_function(in_order, (run, source, order or order_of(value)))
    restored.meta["val"] = value
    for user in users:
        user.replace_input_with(source, restored)


def order_of(value: Tensor) -> Shape:
    """Return a tensor's axes, the outermost in memory first.

    An axis of size 1 may have any stride, but kernels recognize a format only by its usual one.
    """
    axes, strides = range(value.dim()), list(map(torch_internals.size_hint, value.stride()))
    order = sorted(axes, key=lambda axis: -strides[axis])
    long = [axis for axis in order if str(value.shape[axis]) != "1"]
    usual = [*axes], [*axes[:1], *axes[2:], *axes[1:2]]
    return tuple(next((o for o in usual if [a for a in o if a in long] == long), order))


def in_order(run: Run, tensor: Tensor, order: Shape) -> Tensor:
    """Return a dense tensor whose axes lie in memory in this order, copied only if it must be."""
    # A subclass may have symbolic sizes, and under vmap the strides are not the memory's.
    has_sizes = type(tensor) is Tensor and not torch_internals.transform_is_active()
    if has_sizes and tensor.stride() == strides_in(tensor.shape, order):
        return tensor
    if has_sizes and (copy := _copied(run, tensor, order)) is not None:
        run.flush()
        return copy
    dense = tensor.permute(order).contiguous()
    dense = dense.view(-1).view(dense.shape)  # this sets the strides of axes of size 1
    return dense.permute([order.index(axis) for axis in range(len(order))])


def _copied(run: Run, tensor: Tensor, order: Shape) -> Tensor | None:
    is_plain = not (run.observed or tensor.requires_grad) and tensor.numel() >= _MANY_ELEMENTS
    on_cpu = tensor.is_cpu and tensors.gpu_index(tensor) is None
    if not (is_plain and on_cpu) or has_strides(tensor, strides := strides_in(tensor.shape, order)):
        return None
    copy = tensor.new_empty_strided(tensor.shape, strides)
    return copy if run.queues_copy(tensor, copy) else None
