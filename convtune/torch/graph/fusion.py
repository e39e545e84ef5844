"""Replacing each convolution, and the neighbours that it can absorb, by one step."""

from typing import Any

from torch.fx import Graph, Node

from convtune.torch import functional
from convtune.torch.graph import layer as layers
from convtune.torch.graph import linear, live
from convtune.torch.graph.chain import Chain, with_result
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.folding import Scaling, are_finite, batch_norm_of, fold, scale_and_bias
from convtune.torch.graph.nodes import arguments, example, is_alike, nodes_in, operator_name
from convtune.torch.graph.step import Step


def fuse(graph: Graph, weights: Constants, run: Node) -> None:
    """``run`` is the graph's input that gives each step the state of the current call."""
    for node in list(graph.nodes):
        if operator_name(node) == "_assert_tensor_metadata":  # export adds it to each cast
            graph.erase_node(node)
    terms = live.TermNodes(graph, run)
    for node in list(graph.nodes):
        if weights.is_constant(node):
            continue  # it may convolve constants, to make a later layer's filter
        if not layers.is_convolution(node):
            if (found := linear.read(node)) and weights.is_constant(found[2:]):
                _Fusion(node, found, weights).replace(graph, run, terms)
        elif found := layers.read(node):
            _Fusion(node, found, weights).replace(graph, run, terms)
        elif (name := operator_name(node)).endswith("d"):  # conv2d and its kin
            node.target = getattr(functional, name)  # no step can run it, but it is still tuned


class _Fusion:
    """One convolution, and the chain of nodes after it that have been absorbed so far."""

    def __init__(
        self, node: Node, found: tuple[layers.Layer, Node, Node, Any], weights: Constants
    ) -> None:
        self._layer, self._x, self._w, self._bias = found
        self._weights, self._chain = weights, Chain([node])
        self._operands = weights.value((self._w, self._bias))
        self._is_linear = operator_name(node) == "linear"
        if self._is_linear:
            self._operands = self._operands[0][:, :, None], self._operands[1]
        self._scalings: list[Scaling] = []
        self._z: Node | None = None

    def replace(self, graph: Graph, run: Node, terms: live.TermNodes) -> None:
        chain = self._chain
        if not self._is_linear:
            self._absorb_padding()
        chain.absorb_identities()
        unscaled = len(chain)
        while self._absorb_scaling():
            chain.absorb_identities()
        self._z = chain.absorb_residual()
        activation, slope = chain.absorb_activation()
        self._layer = self._layer._replace(activation=activation, slope=slope)
        chain.absorb_identities()
        with graph.inserting_before(chain[-1].next):
            step, weights = self._step(terms, unscaled)
        with graph.inserting_before(max([chain[-1], *nodes_in(weights)]).next):
            fused = graph.call_function(step.convolve, (run, self._x, self._z, *weights))
        fused.meta["saved_launches"] = self._saved_launches()
        chain.replace_by(fused, step)

    def _saved_launches(self) -> int:
        """PyTorch has a launch for each thing absorbed, and a step at most one for all."""
        absorbed = [*self._scalings, *filter(None, (self._bias, self._z, self._layer.activation))]
        return len(absorbed[1:])

    def _step(self, terms: live.TermNodes, unscaled: int) -> tuple[Step, tuple[Any, ...]]:
        """Return the step, and the weights that each call brings it."""
        layer = self._layer
        if self._operands is not None:
            w, bias = self._operands
            factors, bias, scales = fold(layer, w, bias, self._weights.value(self._scalings))
            kind = linear.LinearStep if self._is_linear else Step
            return kind(layer, self._weights.frozen(layer, w, factors), bias, scales), ()
        if self._scalings:
            weights = self._w, self._bias, tuple(self._scalings)
            if found := terms.add(layer, weights, self._chain[-1], self._saved_launches()):
                return Step(layer), (self._w, found[1], found[0])
            # They do not pay for their launch, so nothing else was absorbed. Leave them to PyTorch.
            del self._chain[unscaled:], self._scalings[:]
        return Step(layer), (self._w, self._bias)

    def _absorb_padding(self) -> None:
        while operator_name(self._x) in ("pad", "constant_pad_nd") and not self._layer.transposed:
            given = arguments(self._x)
            sides, rank = given["pad"], len(self._layer.padding)
            is_zero = given.get("mode", "constant") == "constant" and given["value"] in (0, None)
            is_fixed = is_zero and not nodes_in(sides)
            if not is_fixed or min(sides, default=0) < 0 or any(sides[2 * rank :]):
                return
            sides = [*sides, *[0] * 2 * rank]  # they start at the last axis
            pairs = [sides[2 * axis : 2 * axis + 2] for axis in reversed(range(rank))]
            both = zip(self._layer.padding, pairs, strict=True)
            padding = tuple((old[0] + more[0], old[1] + more[1]) for old, more in both)
            self._layer, self._x = self._layer._replace(padding=padding), given["self"]

    def _absorb_scaling(self) -> bool:
        if (node := self._chain.next()) is None:
            return False
        chain = with_result(node) or Chain()
        if chain and (scaling := batch_norm_of(node)):
            if self._is_linear and example(chain[-1]).dim() != 2:  # the channels are not its own
                return False
        elif chain and self._is_per_channel(operand := self._other_operand(node)):
            scaling = (operator_name(node), operand)
        else:
            return False
        if is_alike(chain[-1], self._chain[0]) and self._can_fold([*self._scalings, scaling]):
            self._scalings.append(scaling)
            self._chain += chain
        return self._chain[-1] is chain[-1]

    def _can_fold(self, scalings: list[Scaling]) -> bool:
        if self._operands is None:
            return live.can_absorb(self._w, self._bias, scalings)
        values = self._weights.value(scalings)  # a frozen filter takes only constants
        w, bias = self._operands
        return values is not None and are_finite(*scale_and_bias(self._layer, w, bias, values))

    def _other_operand(self, node: Node) -> Any:
        """Return what the chain's result is multiplied by, divided by or shifted by, or None."""
        if (name := operator_name(node)) not in ("mul", "add", "div", "sub"):
            return None
        given = arguments(node)
        a, b = given["self"], given["other"]
        if a is b or given.get("alpha", 1) != 1 or given.get("rounding_mode"):
            return None
        return b if a is self._chain[-1] else a if name in ("mul", "add") else None

    def _is_per_channel(self, operand: Any) -> bool:
        if (value := example(operand)) is None:
            return not isinstance(operand, Node | None)  # a plain number
        channel_axis = value.dim() - 1 - (0 if self._is_linear else len(self._layer.stride))
        return all(str(size) == "1" or at == channel_axis for at, size in enumerate(value.shape))
