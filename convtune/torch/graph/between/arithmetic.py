"""Sums, gates and activations that no convolution has absorbed."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from convtune.backends.cpu.compiled.launches import Kernel, Piece
from convtune.torch.graph.between.step import (
    KernelStep,
    Values,
    Work,
    are_float32,
    is_channels_last,
)
from convtune.torch.graph.chain import Chain, activation_of
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import arguments, example, is_alike, operator_name
from convtune.torch.graph.run import Run, has_strides, rows_of

_ROW = 256  # at most so many elements stand for a row, where the channels are all treated alike


def read(chain: Chain, weights: Constants) -> KernelStep | None:
    node = chain[0]
    name, given = operator_name(node), arguments(node)
    if name not in ("add", "mul") or given.get("alpha", 1) != 1:
        return None
    operands = given["self"], given["other"]
    if not are_float32(node, *operands):
        return None
    for x, other in (operands, operands[::-1]):
        if is_alike(x, node) and name == "add" and is_alike(other, node):
            return _Map(x, z=other)
        if is_alike(x, node) and _is_per_channel(other, x):
            return _Map(x, **{"shift" if name == "add" else "gain": other})
    return None


def read_activation(chain: Chain, weights: Constants) -> KernelStep | None:
    node = chain[0]
    found = ("hardsigmoid", 0.0) if operator_name(node) == "hardsigmoid" else activation_of(node)
    return _Activation(node.args[0], *found) if found and are_float32(node, node.args[0]) else None


def _is_per_channel(operand: Node, x: Node) -> bool:
    """Tell whether an operand has a value for each channel, and perhaps for each sample."""
    sizes, whole = (list(map(str, example(node).shape)) for node in (operand, x))
    ones = ["1"] * (len(whole) - 2)
    return bool(ones) and sizes in [[*n, whole[1], *ones] for n in ([], ["1"], whole[:1])]


class _Map(KernelStep):
    label = "map"

    def __init__(self, x: Any, **operand: Node) -> None:
        """The operand, if any, is named for its field of ``Kernel``."""
        super().__init__()
        self.overwrites, self._operand = x, operand

    def _work(self, run: Run, values: Values) -> Work | None:
        x, operand = values(self.overwrites), values(self._operand)
        found = _by_element(x, **operand) if operand.keys() <= {"z"} else _by_channel(x, operand)
        if found is None:
            return None
        rows, term_pitch = found
        y, pieces = self._result(run, x, x.shape, x.stride()), (Piece(x.data_ptr(), 0, rows[2]),)
        fields = {key: value.data_ptr() for key, value in operand.items()} | self._function()
        kernel = Kernel("map", *rows, y.data_ptr(), rows[2], pieces=pieces, **fields)
        return Work(y, [kernel._replace(term_pitch=term_pitch)])

    def _function(self) -> dict[str, Any]:
        return self._activation


class _Activation(_Map):
    absorbs_activation = False

    def __init__(self, x: Any, activation: str, slope: float) -> None:
        super().__init__(x)
        self.label, self._own = activation, {"activation": activation, "slope": slope}

    def _function(self) -> dict[str, Any]:
        return self._own


def _by_element(x: Tensor, z: Tensor | None = None) -> tuple[tuple[int, int, int], int] | None:
    """Any order in memory will do, if the operands are dense and share it."""
    order = sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)
    if x.dim() == 0 or not x.permute(order).is_contiguous():
        return None
    size = x.numel()
    row = min(size & -size, _ROW)
    return ((1, size // row, row), 0) if z is None or has_strides(z, x.stride()) else None


def _by_channel(x: Tensor, operand: dict[str, Tensor]) -> tuple[tuple[int, int, int], int] | None:
    (terms,) = operand.values()
    if not (is_channels_last(x) and terms.is_contiguous()):
        return None
    return rows_of(x), x.shape[1] * (terms.numel() > x.shape[1])
