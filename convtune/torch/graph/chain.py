"""A node, and the nodes after it that one step will replace together with it."""

import operator
from typing import Any

from torch.fx import Node

from convtune.core.problem import DEFAULT_SLOPE
from convtune.torch.graph.nodes import arguments, example, is_alike, nodes_in, operator_name

# Each operator's activation, and the arguments that the operator must have to be that activation.
_ACTIVATIONS: list[tuple[str, str, dict[str, Any]]] = [
    *[(name, name, {}) for name in ("relu", "relu6", "hardswish", "sigmoid", "tanh", "silu")],
    ("leaky_relu", "leaky_relu", {}),
    ("gelu", "gelu", {"approximate": "none"}),
    ("elu", "elu", {"alpha": 1, "scale": 1, "input_scale": 1}),
    ("hardtanh", "relu6", {"min_val": 0, "max_val": 6}),
    ("clamp", "relu6", {"min": 0, "max": 6}),
    ("clamp", "relu", {"min": 0, "max": None}),
    ("clamp_min", "relu", {"min": 0}),
]
RESHAPING = ("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
VIEWS = ("permute", "transpose", "t", "contiguous", *RESHAPING)  # some of them may copy
# These change no value if their result has the shape, dtype and device of their argument.
_CONVERTING = ("to", "_to_copy", "type_as", "contiguous", "clone", "alias", "detach", "slice")


class Chain(list[Node]):
    """Nodes in the graph's order. Only the last one's result has readers outside the chain."""

    def next(self) -> Node | None:
        """Return the only node that reads the chain's result, if the chain can end there."""
        node = _only_reader(self[-1])
        return node if node is not None and self._can_wait_for(node) else None

    def absorb_identities(self) -> None:
        while (node := self.next()) is not None and _keeps_values(node):
            if node.args[0] is not self[-1] or not is_alike(node, self[-1]):
                break
            self.append(node)

    def absorb_residual(self) -> Node | None:
        """Take in the sum that follows, if any. Return its other operand."""
        node = self.next()
        if node is None or operator_name(node) != "add" or arguments(node).get("alpha", 1) != 1:
            return None
        others: list[Node] = [x for x in list(arguments(node).values())[:2] if x is not self[-1]]
        if len(others) != 1 or not is_alike(others[0], self[-1]):
            return None
        self.append(node)
        self.absorb_identities()
        return others[0]

    def absorb_activation(self) -> tuple[str | None, float]:
        """Take in the activation that follows, if any. Return its name and negative slope."""
        result = source = self[-1]
        node = _only_reader(result)
        # An activation gives the same values before a permutation or a reshape as after it.
        while node is not None and _rearranges(node, result):
            source, node = node, _only_reader(node)
        if node is not None and is_alike(node, source) and (found := activation_of(node)):
            node.replace_all_uses_with(source)
            node.graph.erase_node(node)
            return found
        if [operator_name(user) for user in _readers(result)] == ["sigmoid", "mul"]:
            gate, product = _readers(result)  # SiLU, written as x * sigmoid(x)
            if list(gate.users) == [product] and self._can_wait_for(product):
                self.extend([gate, product])
                return "silu", DEFAULT_SLOPE
        return None, DEFAULT_SLOPE

    def replace_by(self, fused: Node, step: Any) -> None:
        """Erase the chain. ``fused`` calls ``step``, which gives the chain's result."""
        step.name = _module_name(self[0])
        fused.meta.update(val=example(self[-1]), step=step)
        self[-1].replace_all_uses_with(fused)
        for node in reversed(self):
            for size in list(filter(_reads_size, node.users)):
                size.replace_input_with(node, fused)
                fused.append(size)
            node.graph.erase_node(node)

    def _can_wait_for(self, node: Node) -> bool:
        """Tell whether the result's sizes are needed only later, when the step has given them."""
        sizes = [user for link in self for user in link.users if _reads_size(user)]
        return all(user > node for size in sizes for user in size.users)


def with_result(node: Node) -> Chain | None:
    """Return a node, and the one that picks its result if it also returns statistics or indices.

    Return None if those are read too.
    """
    if example(node) is not None:
        return Chain([node])
    reads = [(user.target, user.args[-1]) for user in node.users]
    return Chain([node, *node.users]) if reads == [(operator.getitem, 0)] else None


def _keeps_values(node: Node) -> bool:
    name = operator_name(node)
    by_one = name in ("mul", "div") and node.args[1] == 1 and not node.kwargs
    return by_one or name in _CONVERTING


def activation_of(node: Node) -> tuple[str, float] | None:
    given = arguments(node)
    slope = given.get("negative_slope", DEFAULT_SLOPE)
    for name, activation, required in _ACTIVATIONS:
        if name == operator_name(node) and all(given[key] == required[key] for key in required):
            return None if nodes_in(slope) else (activation, float(slope))
    return None


def _reads_size(node: Node) -> bool:
    return operator_name(node) == "sym_size"


def _readers(node: Node) -> list[Node]:
    """Return the nodes that read a node's values, and not only its size, in their order."""
    return sorted(user for user in node.users if not _reads_size(user))


def _only_reader(node: Node) -> Node | None:
    readers = _readers(node)
    return readers[0] if len(readers) == 1 and operator_name(readers[0]) else None


def _rearranges(node: Node, source: Node) -> bool:
    moves = operator_name(node) in ("permute", "transpose", *RESHAPING)
    return moves and example(node).dtype == example(source).dtype


def _module_name(node: Node) -> str:
    """Return the name of the innermost module that ran a node."""
    modules = list(node.meta.get("nn_module_stack", {}).values())
    return str(modules[-1][0] if modules else "").removeprefix("model.") or "model"
