"""Group norm, instance norm, layer norm, and means, sums, norms and variances over some axes.

PyTorch's channels-last group norm computes a variance as a difference of large numbers, and loses
it on nearly uniform images. Its accurate kernel needs a copy to channels-first and another back.
"""

import re
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from convtune.backends.cpu.compiled.launches import Kernel
from convtune.core.problem import NCHW, Shape, dense_strides
from convtune.interop.tensors import address
from convtune.torch.graph.between.step import (
    KernelStep,
    Values,
    Work,
    are_float32,
    is_channels_last,
)
from convtune.torch.graph.chain import Chain
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import arguments, example, is_alike, nodes_in, operator_name
from convtune.torch.graph.run import Run, rows_of
from convtune.torch.graph.strided import Three, as_reduction, strides_in

_LONGEST_ROW = 16384  # of a layer norm, whose sums are in single precision
# Operators, and their kernels.
_REDUCTIONS = {"mean": "mean", "sum": "sum", "linalg_vector_norm": "norm", "var": "variance"}


def read(chain: Chain, weights: Constants) -> KernelStep | None:
    name, given = operator_name(chain[0]), arguments(chain[0])
    x: Any = given.get("input", given.get("self"))
    if example(x) is None or nodes_in(given.get("eps")):
        return None
    shape = example(x).shape
    if name in ("group_norm", "native_group_norm", "instance_norm") and len(shape) > 2:
        groups = given.get("num_groups") or given.get("group") or shape[1]
        is_plain = type(groups) is int and given.get("running_mean") is None
        step = _GroupNorm(x, (given["weight"], given["bias"]), given["eps"], groups)
        return step if is_plain and is_alike(chain[-1], x) else None
    if not are_float32(x, chain[-1], *nodes_in([given.get("weight"), given.get("bias")])):
        return None
    if name in ("layer_norm", "native_layer_norm") and len(given["normalized_shape"]) == 1:
        return LayerNorm(x, (given["weight"], given["bias"]), given["eps"], len(shape) - 1)
    is_reduction = name in _REDUCTIONS and given.get("ord", 2) == 2
    if is_reduction and shape and (axes := given.get("dim")) and not nodes_in(axes):
        reduced = tuple(axis % len(shape) for axis in axes)
        if name == "var":
            return _Variance(x, reduced, given["keepdim"], correction_of(given))
        return _Reduction(_REDUCTIONS[name], x, reduced, given["keepdim"])
    if re.fullmatch(r"_?adaptive_avg_pool\dd", name):
        is_global = list(given["output_size"]) == [1] * (len(shape) - 2)
        return _Reduction("mean", x, tuple(range(2, len(shape))), True) if is_global else None
    return None


def correction_of(given: dict[str, Any]) -> Any:
    """Return what ``var`` takes off the count, from either of its signatures."""
    correction = given.get("unbiased", given.get("correction"))
    return 1 if correction is None else correction


class _Norm(KernelStep):
    def __init__(self, x: Node, terms: tuple[Any, Any], epsilon: Any, groups: int = 1) -> None:
        """``terms`` are the gain and the shift, either of which may be None."""
        super().__init__()
        self.overwrites, self._terms = x, terms
        self._options = {"epsilon": epsilon, "groups": groups}

    def _normalized(self, run: Run, values: Values, x: Tensor, y: Tensor, rows: Three) -> Work:
        terms = enumerate(values(self._terms), 1)
        gain, shift = (None if t is None else _dense_floats(run, t, at) for at, t in terms)
        arrays: Any = {"x": x.data_ptr(), "gain": address(gain), "shift": address(shift)}
        options = arrays | self._options | self._activation
        return Work(y, [Kernel(self.label, *rows, y.data_ptr(), rows[2], **options)], (gain, shift))


class _GroupNorm(_Norm):
    label = "group_norm"

    def _work(self, run: Run, values: Values) -> Work | None:
        x = values(self.overwrites)
        if not is_channels_last(x):
            return None
        return self._normalized(run, values, x, self._result(run, x, x.shape), rows_of(x))

    def _in_pytorch(self, known: dict[Node, Any]) -> Any:
        x, gain, shift = map(known.get, (self.overwrites, *self._terms))  # type: ignore[arg-type]
        groups, epsilon = self._options["groups"], self._options["epsilon"]
        return torch.group_norm(x.contiguous(), groups, gain, shift, epsilon)  # type: ignore[union-attr]


class LayerNorm(_Norm):
    label = "layer_norm"

    def __init__(
        self, x: Node, terms: tuple[Any, Any], epsilon: Any, axis: int, earlier: Sequence[Node] = ()
    ) -> None:
        super().__init__(x, terms, epsilon)
        self._axis, self._earlier = axis, list(earlier)

    def _work(self, run: Run, values: Values) -> Work | None:
        x = values(self.overwrites)
        if (length := x.shape[self._axis]) > _LONGEST_ROW:
            return None
        strides = _with_innermost(x.shape, (self._axis,))
        x, y = run.dense(x, strides, 0), self._result(run, x, x.shape, strides)
        return self._normalized(run, values, x, y, (1, x.numel() // length, length))


class _Reduction(KernelStep):
    absorbs_activation = False

    def __init__(self, routine: str, x: Node, axes: Shape, keeps_axes: bool) -> None:
        super().__init__()
        self.label, self._x, self._axes, self._keeps_axes = routine, x, axes, keeps_axes

    def _work(self, run: Run, values: Values) -> Work | None:
        x = values(self._x)
        if (found := as_reduction((x.shape, x.stride()), self._axes)) is None:
            return None
        strides, rows = found
        if self.label == "norm" and rows[1] == 1:  # PyTorch squares nothing, so nothing overflows
            return None
        left = [axis for axis in range(x.dim()) if self._keeps_axes or axis not in self._axes]
        shape = [1 if axis in self._axes else x.shape[axis] for axis in left]
        y = self._result(run, x, shape, tuple(strides[axis] for axis in left))
        return Work(y, [Kernel(self.label, *rows, y.data_ptr(), rows[2], x.data_ptr())])

    def _in_pytorch(self, known: dict[Node, Any]) -> Any:
        if self.label == "norm":  # PyTorch sums squares accurately only along the innermost axes
            last = tuple(range(-len(self._axes), 0))
            x = known[self._x].movedim(self._axes, last)
            known[self._x] = x.contiguous().movedim(last, self._axes)
        return super()._in_pytorch(known)


class _Variance(KernelStep):
    label, absorbs_activation = "variance", False

    def __init__(self, x: Node, axes: Shape, keeps_axes: bool, correction: Any) -> None:
        super().__init__()
        self._x, self._axes, self._keeps_axes, self._correction = x, axes, keeps_axes, correction

    def _work(self, run: Run, values: Values) -> Work | None:
        x, correction = values((self._x, self._correction))
        if (count := prod(x.shape[axis] for axis in self._axes)) <= correction:
            return None
        left = [axis for axis in range(x.dim()) if self._keeps_axes or axis not in self._axes]
        shape = tuple(1 if axis in self._axes else x.shape[axis] for axis in left)
        x = run.dense(x, _with_innermost(x.shape, self._axes), 0)
        y = self._result(run, x, shape, dense_strides(shape, NCHW))
        kernel = Kernel(self.label, 1, y.numel(), count, y.data_ptr(), 1, x.data_ptr())
        return Work(y, [kernel._replace(correction=float(correction))])


def _with_innermost(shape: Shape, axes: Shape) -> Shape:
    """Return the dense strides that make some axes a row."""
    return strides_in(shape, tuple(sorted(range(len(shape)), key=axes.__contains__)))


def _dense_floats(run: Run, tensor: Tensor, operand: int) -> Tensor:
    if tensor.dtype != torch.float32:
        run.flush()
        tensor = tensor.float()
    return run.dense(tensor.squeeze() if tensor.dim() > 1 else tensor, (1,), operand)
