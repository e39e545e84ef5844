"""The values of a graph that depend only on the model's weights."""

import operator
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from convtune.interop import tensors, torch_internals
from convtune.torch.graph.buffers import last_reads
from convtune.torch.graph.layer import Layer
from convtune.torch.graph.nodes import example, has_tag, is_on_cpu, nodes_in, operator_name
from convtune.torch.graph.step import Frozen

Filters = list[tuple[Layer, Frozen]]
_MOST_KEPT = 2**22  # bytes of one value that is computed once


class Constants:
    """Computes those values for ``optimize``, whose weights belong to a copy and never change.

    A compiled graph has none. PyTorch cannot tell reliably that a tensor has changed: a write
    through ``.data`` and an update of batch norm's statistics leave its version as it was.
    """

    def __init__(self, module: GraphModule, filters: Filters | None) -> None:
        """``filters`` are those that the model's graphs have frozen so far, or None if compiled."""
        self._module, self._filters = module, [] if filters is None else filters
        self._constant: set[Node] = set()
        for node in () if filters is None else module.graph.nodes:
            is_derived = _is_pure(node) and self._constant.issuperset(node.all_input_nodes)
            if node.op == "get_attr" or is_derived:
                self._constant.add(node)

    def is_constant(self, nodes: Any) -> bool:
        return self._constant.issuperset(nodes_in(nodes))

    def value(self, nodes: Any) -> Any:
        """Replace the nodes in a nest by their values. Return None if they may change."""
        if not self.is_constant(nodes):
            return None
        needed = nodes_in(nodes)
        found = set(needed)
        for node in needed:  # the list grows
            needed += [source for source in node.all_input_nodes if source not in found]
            found.update(node.all_input_nodes)
        values: dict[Node, Any] = {}
        for node in sorted(found):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            is_weight = node.op == "get_attr"
            values[node] = self.attribute(node) if is_weight else node.target(*args, **kwargs)  # type: ignore[operator]
        return map_arg(nodes, values.__getitem__)

    def keep_small_values(self) -> None:
        """Compute now what each call would compute anew, such as a table of position biases."""
        graph = self._module.graph
        ends, needed = last_reads(graph), set[Node]()
        for node in reversed(list(graph.nodes)):
            is_private = ends[node] < inf  # the caller may write to an output
            if node in self._constant and node not in needed:
                continue
            if node in self._constant and node.op != "get_attr" and is_private and is_on_cpu(node):
                self._keep_if_small(node, self.value(node))
            needed.update(node.all_input_nodes)

    def _keep_if_small(self, node: Node, value: Tensor) -> None:
        if value.untyped_storage().nbytes() <= _MOST_KEPT:
            self._module.register_buffer(name := f"convtune_{node.name}", value)
            with node.graph.inserting_before(node):
                kept = node.graph.get_attr(name)
            kept.meta["val"] = example(node)
            self._constant.add(kept)
            node.replace_all_uses_with(kept)
            node.graph.erase_node(node)

    def attribute(self, node: Node) -> Any:
        value = operator.attrgetter(str(node.target))(self._module)
        # torch.compile calls this in a mode that refuses all work on real tensors.
        return value.detach() if isinstance(value, Tensor) and node in self._constant else value

    def frozen(self, layer: Layer, w: Tensor, factors: Tensor | None = None) -> Frozen:
        """Return the filter ``w * factors``. Only equal layers share one: packing depends on them.

        A CPU multiplies as it packs, which spares a copy of the weights.
        """
        if factors is not None and (factors.dtype != w.dtype or tensors.gpu_index(w) is not None):
            w, factors = (w * factors).to(w.dtype), None
        layer = layer if layer.transposed else layer._replace(padding=())  # as for a FrozenConv
        for other, frozen in self._filters:
            if other == layer and _same(frozen.weight, w) and _same(frozen.factors, factors):
                return frozen
        self._filters.append((layer, Frozen(w, factors)))
        return self._filters[-1][1]


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return (a.dtype, a.device) == (b.dtype, b.device) and a.equal(b)


def _is_pure(node: Node) -> bool:
    is_random = has_tag(node, torch.Tag.nondeterministic_seeded)
    quantizes = torch_internals.operator_name(node.target).startswith("quantized_decomposed::")
    is_known = bool(operator_name(node)) or quantizes or node.target is operator.getitem
    return is_known and not (is_random or torch_internals.writes_arguments(node.target))
