"""What lies between convolutions, as steps that a CPU's compiled kernels run.

Such a step keeps its operands channels-last and writes into a buffer, so it can be queued with the
convolutions around it. Where a call's strides do not suit its kernel, PyTorch computes it.
"""

import torch
from torch.fx import Graph, Node

from convtune.backends.cpu.compiled import launches
from convtune.interop import tensors
from convtune.torch.graph.between import arithmetic, norms, pieces
from convtune.torch.graph.chain import with_result
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import arguments, example, operator_name

# The first of these absorb the activations that follow them, so the last gets only the others.
_ROUNDS = (norms.read, pieces.read, arithmetic.read), (arithmetic.read_activation,)


def fuse(graph: Graph, weights: Constants, run: Node) -> None:
    """Replace the nodes that have a kernel, and that read what a step has made."""
    for readers in _ROUNDS:
        # From the end, so that a step takes in what it reads before that becomes a step too.
        for node in reversed(_after_steps(graph)):
            chain = with_result(node) if operator_name(node) and node.users else None
            if chain and _has_kernels(example(chain[-1])):
                for read in readers:
                    if step := read(chain, weights):
                        step.replace(chain, weights, run)
                        break


def simplify_prelu(graph: Graph, weights: Constants) -> None:
    """A PReLU with one frozen slope is a leaky ReLU, which steps can absorb."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.prelu.default):
        x, weight = arguments(node).values()
        slope = weights.value(weight)
        if slope is not None and slope.numel() == 1 and _has_kernels(example(node)):
            node.target, node.args = torch.ops.aten.leaky_relu.default, (x, float(slope))
            node.kwargs = {}


def _after_steps(graph: Graph) -> list[Node]:
    found: dict[Node, None] = {}
    for node in graph.nodes:
        if "step" in node.meta or any(source in found for source in node.all_input_nodes):
            found[node] = None
    return list(found)


def _has_kernels(value: torch.Tensor | None) -> bool:
    if value is None or not value.is_cpu or tensors.gpu_index(value) is not None:
        return False
    is_plain = value.layout == torch.strided
    return is_plain and launches.has_layers(str(value.dtype).removeprefix("torch."))
