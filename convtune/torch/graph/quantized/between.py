"""What lies between quantized convolutions, as steps on bytes.

Whatever has no kernel here stays in float32, between steps that dequantize and quantize.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from convtune.backends.cpu.compiled.launches import Coding, Kernel, Sampling
from convtune.core.problem import NCHW, NHWC, dense_strides
from convtune.interop.tensors import address
from convtune.torch.graph.between import sampling
from convtune.torch.graph.between.step import (
    KernelStep,
    Values,
    Work,
    are_float32,
    is_channels_last,
)
from convtune.torch.graph.chain import RESHAPING, Chain, activation_of
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import arguments, example, is_alike, operator_name
from convtune.torch.graph.quantized.coding import FLOAT, dequantized, has_full_range, quantizing
from convtune.torch.graph.run import Run, rows_of

# These only move elements, so they can move bytes instead.
_MOVING = ("cat", "permute", "transpose", "t", "contiguous", "clone", "slice", *RESHAPING)


def fuse(graph: Graph, weights: Constants, run: Node) -> None:
    for node in list(graph.nodes):
        result = None if weights.is_constant(node) else quantizing(node)
        if result and not _move_bytes(node, result):
            _ending_in(node, result).replace(Chain([node]), weights, run)
    for node in reversed(list(graph.nodes)):
        is_needed = node.users and not weights.is_constant(node)
        if is_needed and (step := _pooling(node, FLOAT) or _dequantizing(node)):
            step.replace(Chain([node]), weights, run)


def _move_bytes(last: Node, result: Coding) -> bool:
    """Remove a quantization that only gives back the bytes that went in, perhaps rearranged."""
    node = arguments(last)["input"]
    moves = operator_name(node) in _MOVING and len(node.users) == 1
    sources = [n for n in node.all_input_nodes if example(n) is not None] if moves else [node]
    if not has_full_range(result) or any(dequantized(n)[1] != result for n in sources):
        return False
    if not all("step" in user.meta or dequantized(user)[1] != FLOAT for user in last.users):
        return False  # the caller must not be given a view where the model makes a copy
    if moves:
        node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda n: dequantized(n)[0])
        node.meta["val"] = example(last)
    last.replace_all_uses_with(dequantized(node)[0])
    last.graph.erase_node(last)
    return True


def _ending_in(last: Node, result: Coding) -> KernelStep:
    """Return the step for a quantization, and for as much before it as nothing else needs."""
    node, earlier, function = arguments(last)["input"], [], None
    if len(node.users) == 1 and (step := _pooling(node, result)):
        return step
    if len(node.users) == 1 and operator_name(node) and (function := activation_of(node)):
        node, earlier = node.args[0], [node]
    operands = [node]
    if len(node.users) == 1 and operator_name(node) == "add":
        *pair, alpha = arguments(node).values()
        if alpha == 1 and all(is_alike(operand, node) for operand in pair):
            operands, earlier = pair, [*earlier, node]
    return _Map(operands, earlier, function, result)


def _dequantizing(node: Node) -> KernelStep | None:
    return _Map([node], [], None, FLOAT) if dequantized(node)[1] != FLOAT else None


def _pooling(node: Node, result: Coding) -> KernelStep | None:
    how = sampling.read(node) if are_float32(node) and operator_name(node) else None
    source = dequantized(how.x)[1] if how else FLOAT
    if how is None or source == FLOAT:
        return None
    keeps_bytes = how.routine == "maximum" and source == result and has_full_range(result)
    return _Pooling(node, how, result) if keeps_bytes or how.routine == "average" else None


class _CodedStep(KernelStep):
    absorbs_activation = False

    def __init__(self, operands: list[Node], earlier: list[Node], result: Coding) -> None:
        """``operands`` are in float32. The step reads those that are dequantized as bytes."""
        super().__init__()
        nodes, codings = zip(*map(dequantized, operands), strict=True)
        self._operands, self._codings = nodes, (codings[0], codings[-1], result)
        self._earlier = earlier + [node for node in operands if node not in nodes]
        self.dtype = getattr(torch, result.dtype)


class _Map(_CodedStep):
    def __init__(
        self, operands: list[Node], earlier: list[Node], function: Any, result: Coding
    ) -> None:
        """Add the operands, if there are two. ``function`` is an activation with its slope."""
        super().__init__(operands, earlier, result)
        self.label = "dequantize" if result == FLOAT else "quantize"
        self._function = dict(zip(self._activation, function or (), strict=False))

    def _work(self, run: Run, values: Values) -> Work | None:
        x, *others = values(self._operands)
        if not (x.is_contiguous() or is_channels_last(x)):
            x = run.dense(x, dense_strides(tuple(x.shape), NCHW), 0)
        z = run.dense(others[0], x.stride(), 1) if others else None
        y = self._result(run, x, x.shape, x.stride())
        places = y.data_ptr(), 1, x.data_ptr(), address(z)
        kernel = Kernel("map", 1, x.numel(), 1, *places, codings=self._codings, **self._function)
        return Work(y, [kernel])


class _Pooling(_CodedStep):
    def __init__(self, node: Node, how: sampling.Resampling, result: Coding) -> None:
        super().__init__([how.x], [node], result)
        self.label, self._how = how.routine, how

    def _work(self, run: Run, values: Values) -> Work | None:
        (x,) = values(self._operands)
        if (axes := self._how.axes(x.shape[2:], values(self._how.given))) is None:
            return None
        x = run.dense(x, dense_strides(tuple(x.shape), NHWC), 0)
        y = self._result(run, x, (*x.shape[:2], *(axis.output for axis in axes)))
        places = y.data_ptr(), y.shape[1], x.data_ptr()
        every = (*[Sampling()] * (3 - len(axes)), *axes)
        return Work(
            y, [Kernel(self.label, *rows_of(x), *places, axes=every, codings=self._codings)]
        )
