"""A frozen linear layer on a CPU, as a 1x1 convolution over its rows.

Its candidate is the heuristic's. The cost model knows matrix products well, and so a linear layer
needs no search, has no entry in the cache and is never a miss.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from convtune.backends.cpu.compiled import launches
from convtune.core.problem import NCHW, NHWC, Problem, Shape, dense_strides
from convtune.interop import torch_internals
from convtune.torch import flags
from convtune.torch.graph import unfused
from convtune.torch.graph.layer import Layer
from convtune.torch.graph.nodes import arguments, example, is_on_cpu, operator_name
from convtune.torch.graph.run import Run
from convtune.torch.graph.step import Planned, Step
from convtune.torch.kernel import TensorPlan
from convtune.tuning.select.selection import Query
from convtune.tuning.tuner import tuner

LAYER = Layer(False, ((0, 0),), (1,), (1,), 1, (0,))


def read(node: Node) -> tuple[Layer, Node, Node, Node | None] | None:
    """Return a linear layer's convolution, x, w and bias, or None if a step cannot run the node."""
    if operator_name(node) != "linear" or not launches.has_layers("float32"):
        return None
    x, w, bias = arguments(node).values()
    first, second = example(x), example(w)
    is_plain = all(t.dtype == torch.float32 and t.layout == torch.strided for t in (first, second))
    if not (
        is_plain and is_on_cpu(node) and second.dim() == 2 and all(map(_is_size, second.shape))
    ):
        return None
    has_usual_bias = bias is None or str(example(bias).shape) == str(second.shape[:1])
    return (LAYER, x, w, bias) if has_usual_bias else None


def _is_size(size: Any) -> bool:
    return type(size) is int and size > 0


class LinearStep(Step):
    """Its filter has a third axis of size 1. Its x and z have the channels as their last axis."""

    def _convolve(self, run: Run, x: Tensor, z: Any, *weights: Any) -> Tensor:
        if x.numel() == 0:
            run.flush()
            return self._in_pytorch(x, self.weight, self._bias, z, self._scales)
        return super()._convolve(run, x, z)

    def _in_pytorch(self, x: Tensor, w: Tensor, bias: Any, z: Any, scales: Any) -> Tensor:
        y = torch.nn.functional.linear(x, w[:, :, 0], bias if scales is None else None)
        y = y if scales is None else y * scales + bias
        return unfused.activate(y if z is None else y + z, self.layer.activation, self.layer.slope)

    def _problem(self, x: Tensor, w: Tensor, bias: Any, z: Any, scales: Any) -> Problem:
        rows = w.new_empty(()).expand(1, x.shape[-1], x.shape[:-1].numel())
        return super()._problem(rows, w, bias, z, scales)

    def _plan(self, run: Run, x: Tensor, problem: Problem, index: int | None) -> Planned:
        shape = (*x.shape[:-1], len(self.weight))
        plan = tuner.plans(_UntunedPlan, problem, shape, run.conditions)
        return plan, shape, (dense_strides(tuple(x.shape), NCHW), (), dense_strides(shape, NCHW))


class _UntunedPlan(TensorPlan):
    def __init__(self, problem: Problem, shape: Shape, *_: Any) -> None:
        super().__init__(problem, NHWC, getattr(torch, problem.dtype), torch.device("cpu"), None)
        query = Query(self.call.backend, self.call.tuned, flags.settings())
        selection = query.by_heuristic(frozenset())
        self._choose = lambda: selection
        strides = dense_strides(shape, NCHW)
        self.new_result = partial(torch_internals.empty_on_cpu, shape, strides, self.result_dtype)
