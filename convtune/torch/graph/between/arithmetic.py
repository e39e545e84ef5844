"""Sums, products, activations and copies that no convolution has absorbed."""

from ctypes import addressof, c_float
from typing import Any

from torch import Tensor
from torch.fx import Node

from convtune.backends.cpu.compiled.launches import Kernel, Operand, Piece
from convtune.core.problem import Shape
from convtune.interop.tensors import address
from convtune.torch.graph.between.step import KernelStep, Values, Work, are_float32
from convtune.torch.graph.chain import Chain, activation_of
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import arguments, is_alike, nodes_in, operator_name
from convtune.torch.graph.run import Run
from convtune.torch.graph.strided import Three, as_map


def read(chain: Chain, weights: Constants) -> KernelStep | None:
    node = chain[0]
    name = operator_name(node)
    if found := (name, 0.0) if name in ("hardsigmoid", "mish") else activation_of(node):
        return _Activation(node.args[0], *found) if are_float32(node, node.args[0]) else None
    operands = _operands(name, arguments(node))
    whole = [operand for operand in nodes_in(operands) if is_alike(operand, node)]
    if not whole or not are_float32(*nodes_in(operands)):
        return None
    first = min(whole, key=node.all_input_nodes.index)
    if name == "mul" and (after := _sum_after(node)):
        chain[0], shift = after
        return _ProductAndSum(node, first, *operands[:2], shift)
    return Map(first, *operands)


def _sum_after(product: Node) -> tuple[Node, Any] | None:
    """Return a product's only reader if that is a sum, and its other operand."""
    total, *others = product.users
    if others or operator_name(total) != "add" or not is_alike(total, product):
        return None
    a, b, alpha = arguments(total).values()
    is_plain = alpha == 1 and a is not b and are_float32(*nodes_in([a, b]))
    return (total, b if a is product else a) if is_plain else None


def _operands(name: str, given: dict[str, Any]) -> tuple[Any, ...]:
    """Return an operator's x, gain and shift, if it computes ``x * gain + shift``."""
    if name == "mul":
        return given["self"], given["other"], None
    if name == "square" or (name == "pow" and given["exponent"] == 2):
        return given["self"], given["self"], None
    if name in ("add", "sub") and given["alpha"] == 1:
        return given["other"], -1 if name == "sub" else None, given["self"]
    if name == "addcmul" and given["value"] == 1:
        return given["tensor1"], given["tensor2"], given["self"]
    return ()


class Map(KernelStep):
    """Computes ``x * gain + shift``. Each may be a number or broadcast, and the last two None."""

    label, reads_slices = "map", True

    def __init__(self, whole: Node, x: Any, gain: Any = None, shift: Any = None) -> None:
        """``whole`` is the operand whose shape and order in memory the result takes."""
        super().__init__()
        self.overwrites = whole
        self._operands = [v if isinstance(v, Node | None) else c_float(v) for v in (x, gain, shift)]

    def _work(self, run: Run, values: Values) -> Work | None:
        whole, operands = values(self.overwrites), values(self._operands)
        if not (found := _as_map(whole, operands)) and (alone := _as_map(whole, [whole])):
            # Such as the sum of a channels-last tensor and one of PyTorch's.
            operands = [
                run.dense(v, alone[0], at) if getattr(v, "shape", None) == whole.shape else v
                for at, v in enumerate(operands)
            ]
            found = _as_map(whole, operands)
        if found is None:
            return None
        strides, rows, steps = found
        x, *terms = (Operand(_address(v), *own) for v, own in zip(operands, steps, strict=True))
        y = self._result(run, whole, whole.shape, strides)
        kernel = Kernel("map", *rows, y.data_ptr(), rows[2], **self._function())
        return Work(y, [kernel._replace(pieces=(Piece(x, 0, rows[2]),), terms=tuple(terms))])

    def _function(self) -> dict[str, Any]:
        return self._activation


class _ProductAndSum(Map):
    """Rounds twice, as the model does: ``x * x + -(x * x)`` stays 0."""

    def __init__(self, product: Node, *operands: Any) -> None:
        super().__init__(*operands)
        self._earlier = [product]

    def _function(self) -> dict[str, Any]:
        return self._activation | {"rounds_product": True}


class _Activation(Map):
    absorbs_activation = False

    def __init__(self, x: Any, activation: str, slope: float) -> None:
        super().__init__(x, x)
        self.label, self._own = activation, {"activation": activation, "slope": slope}

    def _function(self) -> dict[str, Any]:
        return self._own


def _as_map(whole: Tensor, operands: list[Any]) -> tuple[Shape, Three, list[Three]] | None:
    forms = [(v.shape, v.stride()) if isinstance(v, Tensor) else ((), ()) for v in operands]
    return as_map((whole.shape, whole.stride()), *forms)


def _address(value: Tensor | c_float | None) -> int:
    return addressof(value) if isinstance(value, c_float) else address(value)
