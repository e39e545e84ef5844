"""A quantized convolution or linear layer, with its residual and activation, as one step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from convtune.backends.cpu.compiled.launches import Coding
from convtune.core.problem import Problem
from convtune.core.quantization import Quantization, quantized
from convtune.torch.graph import layer as layers
from convtune.torch.graph import linear
from convtune.torch.graph.chain import Chain
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.layer import Layer
from convtune.torch.graph.quantized import coding
from convtune.torch.graph.quantized.coding import FLOAT, dequantized
from convtune.torch.graph.step import Frozen, Step

_MOST_TERMS = 2**31 // (255 * 128)  # of a sum that fits int32


class Codings(NamedTuple):
    x: Coding
    z: Coding
    y: Coding


def fuse(graph: Graph, weights: Constants, run: Node) -> None:
    for node in list(graph.nodes):
        found = layers.read(node) if layers.is_convolution(node) else linear.read(node)
        if not found or found[0].transposed or weights.is_constant(node):
            continue
        layer, x, w, bias = found
        held = coding.filter_of(w, weights) if dequantized(x)[1] != FLOAT else None
        if held and weights.is_constant(bias) and held[0][0].numel() <= _MOST_TERMS:
            _replace(Chain([node]), layer, x, (*held, weights.value(bias)), weights, run)


def _replace(
    chain: Chain, layer: Layer, x: Node, held: tuple[Any, ...], weights: Constants, run: Node
) -> None:
    """``held`` has the filter, its scales and the bias."""
    (x, source), (w, scales, bias), graph = dequantized(x), held, run.graph
    chain.absorb_identities()
    z = chain.absorb_residual()
    activation, slope = chain.absorb_activation()
    layer = layer._replace(activation=activation, slope=slope)
    codings = Codings(source, FLOAT, FLOAT)
    chain.absorb_identities()
    last = next(iter(chain[-1].users)) if len(chain[-1].users) == 1 else None
    if last and (result := coding.quantizing(last)) and _can_round(activation, z, result):
        z, residual = dequantized(z) if z else (None, FLOAT)
        codings = Codings(source, residual, result)
        layer = layer._replace(activation="relu" if activation == "relu6" else activation)
        chain.append(last)
    kind, w = (QuantizedLinear, w[:, :, None]) if w.dim() == 2 else (QuantizedStep, w)
    step = kind(layer, weights.frozen(layer, w), bias, scales, codings)
    with graph.inserting_after(chain[-1]):
        chain.replace_by(graph.call_function(step.convolve, (run, x, z)), step)


def _can_round(activation: str | None, z: Node | None, result: Coding) -> bool:
    """Tell whether the epilogue can give bytes. It activates after scaling to the result's steps,
    and saturates only at the ends of the dtype. Otherwise it gives float32, for a later step."""
    saturates_by_6 = round(6 / result.scale) + result.zero_point >= result.high
    commutes = activation in (None, "relu", "leaky_relu", "relu6" if saturates_by_6 else None)
    z_is_alike = z is None or dequantized(z)[1].dtype == result.dtype
    return commutes and z_is_alike and coding.has_full_range(result)


class QuantizedStep(Step):
    def __init__(
        self, layer: Layer, frozen: Frozen, bias: Tensor | None, scales: Tensor, codings: Codings
    ) -> None:
        """``bias`` is in float32, and ``scales`` are those of the filter."""
        x, z, y = self._codings = codings
        self._given = scales.float().view(-1, *[1] * (frozen.weight.dim() - 1)), bias
        shifts = torch.zeros_like(scales) if bias is None else bias.double()
        shifts = (shifts - z.zero_point * z.scale) / y.scale
        super().__init__(layer, frozen, shifts.float(), (scales * x.scale / y.scale).float())
        self._beta = z.scale / y.scale

    def _in_pytorch(self, x: Tensor, w: Tensor, bias: Any, z: Any, scales: Any) -> Tensor:
        (scales, bias), codings = self._given, self._codings
        x, z = coding.decode(x, codings.x), None if z is None else coding.decode(z, codings.z)
        return coding.encode(super()._in_pytorch(x, w * scales, bias, z, None), codings.y)

    def _problem(self, x: Tensor, w: Tensor, bias: Any, z: Any, scales: Any) -> Problem:
        source, _, result = self._codings
        x, w = (self._scales[0].expand(tensor.shape) for tensor in (x, w))  # as float32
        problem = super()._problem(x, w, self._bias, z, self._scales)._replace(dtype=source.dtype)
        return quantized(problem, Quantization(result.dtype, source.zero_point, result.zero_point))


class QuantizedLinear(QuantizedStep, linear.LinearStep):
    pass
