"""A graph of ATen operators as plain data, from which the graph pass can start again.

Saved modules hold listings, so their form must not change: see ``saving``.

Each node keeps its example value's shape, strides, dtype and device. A size that may vary becomes a
numbered symbol with the example's value. So sizes that were always equal still are, and other
relations between sizes are lost, which can only make a rewrite more cautious.
"""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from convtune.interop import torch_internals

Listing = dict[str, Any]
_SEQUENCES = {"list": list, "tuple": tuple}


def listed(module: GraphModule) -> Listing:
    """Describe a graph. The listing shares the module's weights."""
    symbols: dict[Any, int] = {}
    nodes = [
        {
            "name": node.name,
            "op": node.op,
            "target": node.target,
            "arguments": _described((node.args, node.kwargs), symbols),
            "example": _described(node.meta.get("val"), symbols),
            "modules": [str(path) for path, _ in node.meta.get("nn_module_stack", {}).values()],
            "reads_values": bool(node.meta.get("unbacked_bindings")),
        }
        for node in module.graph.nodes
    ]
    names = [node["target"] for node in nodes if node["op"] in ("get_attr", "call_module")]
    held = {name: attrgetter(name)(module) for name in names}
    subgraphs = {name: listed(part) for name, part in held.items() if isinstance(part, GraphModule)}
    values = {k: v.detach() if torch.is_tensor(v) else v for k, v in held.items()}
    constants = {name: value for name, value in values.items() if name not in subgraphs}
    return {"nodes": nodes, "constants": constants, "subgraphs": subgraphs}


def _described(value: Any, symbols: dict[Any, int]) -> tuple[Any, ...]:
    """Return a node's argument or example as a tuple that begins with its kind."""

    def each(*parts: Any) -> list[Any]:
        return [_described(part, symbols) for part in parts]

    match value:
        case Node():
            return "node", value.name
        case list() | tuple():
            return "list" if isinstance(value, list) else "tuple", *each(*value)
        case dict():
            return "dict", *each(*value.items())
        case slice():
            return "slice", *each(value.start, value.stop, value.step)
        case Tensor() if value.layout == torch.strided and not value.is_nested:
            return "tensor", *each(value.shape, value.stride(), value.dtype, value.device)
        case torch.SymInt():
            formula = torch_internals.formula(value)
            if formula.is_Integer:
                return "value", int(formula)
            number = symbols.setdefault(formula, len(symbols))
            return "size", number, torch_internals.size_hint(value)
        case torch.SymFloat() | torch.SymBool():
            return "number", isinstance(value, torch.SymBool)
    return "value", None if isinstance(value, Tensor) else value


def graph_module(listing: Listing) -> GraphModule:
    """Return a new graph, which shares the listing's weights."""
    graph, examples = Graph(), torch_internals.Examples()
    nodes: dict[str, Node] = {}

    def built(described: tuple[Any, ...]) -> Any:
        kind, *parts = described
        match kind:
            case "node":
                return nodes[parts[0]]
            case "list" | "tuple":
                return _SEQUENCES[kind](map(built, parts))
            case "dict":
                return dict(map(built, parts))
            case "slice":
                return slice(*map(built, parts))
            case "tensor":
                return examples.tensor(*map(built, parts))
            case "size" | "number":
                return getattr(examples, kind)(*parts)
        return parts[0]

    for entry in listing["nodes"]:
        name, target = entry["name"], entry["target"]
        args, kwargs = built(entry["arguments"])
        node = nodes[name] = graph.create_node(entry["op"], target, args, kwargs, name)
        node.meta["val"] = built(entry["example"])
        node.meta["nn_module_stack"] = {path: (path, "") for path in entry["modules"]}
        if entry["reads_values"]:
            node.meta["unbacked_bindings"] = {name: ()}
    subgraphs = {name: graph_module(part) for name, part in listing["subgraphs"].items()}
    return GraphModule(listing["constants"] | subgraphs, graph)
