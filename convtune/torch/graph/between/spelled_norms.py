"""Layer norms that a model spells out, as many do to normalize over the channels:

    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    y = (x - mean) / torch.sqrt(variance + eps) * weight[:, None, None] + bias[:, None, None]

Each node gets a role from its operator and from its operands' roles, until one is the norm.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from convtune.torch.graph.between.norms import LayerNorm, correction_of
from convtune.torch.graph.between.step import are_float32
from convtune.torch.graph.nodes import arguments, example, operator_name

_LEAST_LENGTH = 8  # a shorter axis leaves the kernel's vectors mostly empty
# An operator and its operands' roles, and the role of its result.
_RULES = {
    ("sub", "x", "mean"): "deviation",
    ("pow", "deviation", "two"): "square",
    ("square", "deviation"): "square",
    ("mul", "deviation", "deviation"): "square",
    ("mean", "square"): "variance",
    ("add", "variance", "number"): "padded",
    ("sqrt", "padded"): "root",
    ("rsqrt", "padded"): "inverse",
    ("div", "deviation", "root"): "norm",
    ("mul", "deviation", "inverse"): "norm",
    ("mul", "inverse", "deviation"): "norm",
}


class _Part(NamedTuple):
    role: str
    x: Node
    axis: int
    nodes: frozenset[Node]  # that compute it from x
    epsilon: float = 0.0


def find(nodes: list[Node]) -> Iterator[tuple[Node, LayerNorm]]:
    """Yield each norm's last node and its step. The caller may replace it before the next."""
    parts: dict[Node, _Part] = {}
    for node in nodes:
        if not (node.users and _is_plain(node) and are_float32(node, *node.all_input_nodes)):
            continue
        if part := _derived(node, parts) or _statistic(node):
            parts[node] = part
        if part and part.role == "norm":
            scaled, gain = _with_term(node, "mul", part)
            last, shift = _with_term(scaled, "add", part)
            earlier = [*part.nodes, scaled]
            yield last, LayerNorm(part.x, (gain, shift), part.epsilon, part.axis, earlier)


def _is_plain(node: Node) -> bool:
    given = arguments(node) if operator_name(node) else {}
    return "self" in given and given.get("alpha", 1) == 1 and not given.get("rounding_mode")


def _reduced_axis(node: Node) -> int | None:
    """Return the one axis that a reduction takes and keeps."""
    given = arguments(node)
    axes, shape = list(given.get("dim") or ()), example(given["self"]).shape
    if not (given.get("keepdim") and shape and list(map(type, axes)) == [int]):
        return None
    is_long = type(length := shape[axes[0]]) is int and length >= _LEAST_LENGTH
    return axes[0] % len(shape) if is_long else None


def _statistic(node: Node) -> _Part | None:
    name, given = operator_name(node), arguments(node)
    is_variance = name == "var" and correction_of(given) == 0
    if not (is_variance or name == "mean") or (axis := _reduced_axis(node)) is None:
        return None
    return _Part("variance" if is_variance else "mean", given["self"], axis, frozenset([node]))


def _derived(node: Node, parts: dict[Node, _Part]) -> _Part | None:
    name, given = operator_name(node), arguments(node)
    operands = [given[key] for key in ("self", "other", "exponent") if key in given]
    known = [parts[each] for each in operands if each in parts]
    if not known or (name == "mean" and _reduced_axis(node) != known[-1].axis):
        return None
    x, axis = known[-1].x, known[-1].axis

    def role_of(operand: Any) -> str:
        if not isinstance(operand, Node):
            return "two" if name == "pow" and operand == 2 else "number"
        part = parts.get(operand)
        return "x" if operand is x else part.role if part and part[1:3] == (x, axis) else ""

    if (role := _RULES.get((name, *map(role_of, operands)))) is None:
        return None
    own = [parts[each] for each in operands if each in parts and each is not x]
    epsilon = given["other"] if role == "padded" else sum(part.epsilon for part in own)
    return _Part(role, x, axis, frozenset([node]).union(*(part.nodes for part in own)), epsilon)


def _with_term(node: Node, name: str, part: _Part) -> tuple[Node, Node | None]:
    """Return the reader that applies a term along the axis, and that term. Or else the node."""
    reader, *others = node.users
    if others or operator_name(reader) != name or not _is_plain(reader):
        return node, None
    terms = [source for source in reader.all_input_nodes if source is not node]
    if not (terms and are_float32(*terms)) or terms[0] in part.nodes:
        return node, None
    shape, given = example(node).shape, [str(size) for size in example(terms[0]).shape]
    wanted = [str(size) if axis == part.axis else "1" for axis, size in enumerate(shape)]
    is_along_axis = ["1"] * (len(wanted) - len(given)) + given == wanted
    return (reader, terms[0]) if is_along_axis else (node, None)
