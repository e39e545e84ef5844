"""Questions about a graph's nodes that several parts of the pass ask."""

import operator
import re
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from convtune.interop import tensors, torch_internals

# These work on each element alone, though not every release of PyTorch tags them as pointwise.
_ACTIVATIONS = re.compile("(relu6|hardtanh|hardswish|hardsigmoid|leaky_relu|elu|gelu)_?")
# The result of these operators, and of most pointwise ones, never shares memory with an argument.
_FRESH = re.compile(
    r"conv(_transpose)?\dd|convolution|linear|(add|b)?mm|matmul|cat|stack|mean|sum|amax|_?softmax"
    r"|(batch|instance|(native_)?(group|layer))_norm|_native_batch_norm_legit_no_training"
    r"|(max|avg|_?adaptive_avg)_pool\dd|max_pool2d_with_indices|constant_pad_nd|silu|prelu|sym_size"
    r"|upsample_(nearest|linear|bilinear|trilinear)\dd|linalg_vector_norm|scaled_dot_product_attention"
)
_CUTTING = ("slice", "narrow", "select", "split", "split_with_sizes", "chunk", "unbind")
_PLAIN_VIEWS = (*_CUTTING, "expand", "expand_as", "alias", "mT")
SIZES = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_MAY_RETURN_THEIR_ARGUMENT = ("conj_physical", "positive")


def operator_name(node: Node) -> str:
    """Return the name of a node's ATen operator, such as ``"relu"``, or else an empty string."""
    library, _, name = torch_internals.operator_name(node.target).partition("::")
    return name if library == "aten" else ""


def arguments(node: Node) -> dict[str, Any]:
    """Return an operator's arguments by name, with their defaults."""
    defaults = torch_internals.parameters(node.target)
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def example(node: Any) -> Any:
    """Return the tensor without data that stood for a node's value during tracing, or None."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) else None


def example_size(node: Node) -> int:
    """Return the bytes of a node's value for the example inputs."""
    value = example(node)
    return torch_internals.size_hint(value.numel()) * int(value.element_size())


def is_on_cpu(node: Any) -> bool:
    """Tell whether a node's value is an ordinary, strided tensor in a CPU's memory."""
    value = example(node)
    is_plain = value is not None and value.is_cpu and value.layout == torch.strided
    return is_plain and tensors.gpu_index(value) is None


def is_alike(a: Any, b: Any) -> bool:
    """Tell whether two nodes' values have the same dtype, device and shape, for every input."""
    first, second = example(a), example(b)
    if first is None or second is None:
        return False
    # Compare symbolic sizes as text: comparing their values would tie the graph to the example.
    return len({(t.dtype, t.device, str(t.shape)) for t in (first, second)}) == 1


def has_tag(node: Node, tag: Any) -> bool:
    return tag in getattr(node.target, "tags", ())


def draws_numbers(node: Node) -> bool:
    """Attention and recurrent layers are tagged as random even without dropout."""
    given = arguments(node) if has_tag(node, torch.Tag.nondeterministic_seeded) else None
    return given is not None and bool(given.get("dropout_p", given.get("train", True)))


def is_elementwise(node: Node) -> bool:
    name = operator_name(node)
    return bool(name and (has_tag(node, torch.Tag.pointwise) or _ACTIVATIONS.fullmatch(name)))


def is_plain_view(node: Node) -> bool:
    """Tell whether a node gives views of a tensor or of its parts, and never copies."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return isinstance(source, Node) and operator_name(source) in _PLAIN_VIEWS


def is_fresh(node: Node) -> bool:
    """Tell whether a node's result is known to share no memory with the node's arguments."""
    if "step" in node.meta or _FRESH.fullmatch(name := operator_name(node)):
        return True
    is_pointwise = is_elementwise(node) and name not in _MAY_RETURN_THEIR_ARGUMENT
    return is_pointwise and not torch_internals.may_alias(node.target)


def is_last_reader(node: Node, source: Any) -> bool:
    """Tell whether ``node`` may overwrite ``source``: nothing else can see that memory later."""
    if not isinstance(source, Node) or not (is_fresh(source) or source.meta.get("owned")):
        return False
    return all(user is node or (user < node and is_fresh(user)) for user in source.users)


def after_steps(graph: Graph) -> list[Node]:
    """Return the steps, and the nodes that depend on one."""
    found: dict[Node, None] = {}
    for node in graph.nodes:
        if "step" in node.meta or any(source in found for source in node.all_input_nodes):
            found[node] = None
    return list(found)


def nodes_in(value: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(value, found.append)
    return found


def function_of(graph: Graph, attributes: dict[str, Any]) -> Any:
    """Return a graph's code without the graph, whose cycles would keep the steps' memory alive."""
    module = GraphModule(attributes, graph)
    names = {target.partition(".")[0] for target in attributes}
    holder = SimpleNamespace(**{name: getattr(module, name) for name in names})
    return partial(type(module).forward, holder)
