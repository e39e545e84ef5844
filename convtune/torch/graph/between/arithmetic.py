"""Sums, products, activations and copies that no convolution has absorbed."""

from ctypes import addressof, c_float
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.fx import Node

from convtune.backends.cpu.compiled.launches import Kernel, Operand, Piece
from convtune.core.problem import Shape
from convtune.torch.graph.between.step import KernelStep, Values, Work, address, are_float32
from convtune.torch.graph.chain import Chain, activation_of
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import arguments, is_alike, nodes_in, operator_name
from convtune.torch.graph.run import Run

_ROW = 256  # at most so many elements stand for a row, where the channels are all treated alike
# A result's strides, its samples, rows and channels, and each operand's steps along those three.
_Rows = tuple[Shape, tuple[int, int, int], list[tuple[int, int, int]]]


def read(chain: Chain, weights: Constants) -> KernelStep | None:
    node = chain[0]
    operands = _operands(operator_name(node), arguments(node))
    whole = [operand for operand in nodes_in(operands) if is_alike(operand, node)]
    if not whole or not are_float32(*nodes_in(operands)):
        return None
    return Map(min(whole, key=node.all_input_nodes.index), *operands)


def read_activation(chain: Chain, weights: Constants) -> KernelStep | None:
    node = chain[0]
    found = ("hardsigmoid", 0.0) if operator_name(node) == "hardsigmoid" else activation_of(node)
    return _Activation(node.args[0], *found) if found and are_float32(node, node.args[0]) else None


def _operands(name: str, given: dict[str, Any]) -> tuple[Any, ...]:
    """Return an operator's x, gain and shift, if it computes ``x * gain + shift``."""
    if name == "mul":
        return given["self"], given["other"], None
    if name in ("add", "sub") and given["alpha"] == 1:
        return given["other"], -1 if name == "sub" else None, given["self"]
    if name == "addcmul" and given["value"] == 1:
        return given["tensor1"], given["tensor2"], given["self"]
    return ()


class Map(KernelStep):
    """Computes ``x * gain + shift``. Each may be a number or broadcast, and the last two None."""

    label, reads_slices = "map", True

    def __init__(self, whole: Node, x: Any, gain: Any = None, shift: Any = None) -> None:
        """``whole`` is one of them. The result has its shape, and its order in memory."""
        super().__init__()
        self.overwrites = whole
        self._operands = [v if isinstance(v, Node | None) else c_float(v) for v in (x, gain, shift)]

    def _work(self, run: Run, values: Values) -> Work | None:
        whole, operands = values(self.overwrites), values(self._operands)
        forms = [(v.shape, v.stride()) if isinstance(v, Tensor) else ((), ()) for v in operands]
        if (found := _as_rows(whole.shape, whole.stride(), *forms)) is None:
            return None
        strides, rows, steps = found
        x, *terms = (Operand(_address(v), *own) for v, own in zip(operands, steps, strict=True))
        y = self._result(run, whole, whole.shape, strides)
        kernel = Kernel("map", *rows, y.data_ptr(), rows[2], **self._function())
        return Work(y, [kernel._replace(pieces=(Piece(x, 0, rows[2]),), terms=tuple(terms))])

    def _function(self) -> dict[str, Any]:
        return self._activation


class _Activation(Map):
    absorbs_activation = False

    def __init__(self, x: Any, activation: str, slope: float) -> None:
        super().__init__(x, x)
        self.label, self._own = activation, {"activation": activation, "slope": slope}

    def _function(self) -> dict[str, Any]:
        return self._own


def _address(value: Tensor | c_float | None) -> int:
    return addressof(value) if isinstance(value, c_float) else address(value)


@lru_cache(1024)
def _as_rows(shape: Shape, strides: Shape, *forms: tuple[Shape, Shape]) -> _Rows | None:
    """Merge a result's axes into samples, rows and channels. Return None if that cannot be done.

    ``forms`` has each operand's shape and strides. The result is dense in the order of ``strides``.
    """
    operands = [_broadcast(shape, *form) for form in forms]
    dense, size = list(strides), 1
    merged: list[tuple[int, list[int]]] = []  # sizes and steps, the innermost first
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis])):
        dense[axis], size = size, size * shape[axis]
        steps = [operand[axis] for operand in operands]
        if merged and steps == [step * merged[-1][0] for step in merged[-1][1]]:
            merged[-1] = merged[-1][0] * shape[axis], merged[-1][1]
        elif shape[axis] > 1:
            merged.append((shape[axis], steps))
    if len(merged) == 1:  # threads share rows
        row, steps = min(size & -size, _ROW), merged[0][1]
        merged = [(row, steps), (size // row, [step * row for step in steps])]
    if not 0 < len(merged) <= 3 or max(merged[0][1]) > 1:
        return None
    sizes, by_axis = zip(*[*merged, (1, [0] * len(forms))][2::-1], strict=True)
    return tuple(dense), sizes, list(zip(*by_axis, strict=True))


def _broadcast(shape: Shape, sizes: Shape, strides: Shape) -> list[int]:
    own = [stride * (size > 1) for size, stride in zip(sizes, strides, strict=True)]
    return [0] * (len(shape) - len(sizes)) + own
