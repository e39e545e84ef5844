"""One fused convolution of a program."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor

from convtune.conv.frozen_filter import FrozenFilter
from convtune.core.problem import NCHW, NHWC, Problem, Shape, dense_strides
from convtune.core.strides import ALIGNMENT
from convtune.interop import tensors
from convtune.torch import kernel
from convtune.torch.graph import unfused
from convtune.torch.graph.layer import Layer
from convtune.torch.graph.run import Prepared, Run
from convtune.torch.kernel import TensorPlan
from convtune.tuning.select.selection import Selection
from convtune.tuning.tuner import tuner

# ``workload`` sets this to a function that is told each step's name and problem.
listener: ContextVar[Callable[[str, Problem], None] | None] = ContextVar("steps", default=None)
# A plan, its result's shape, and the strides of x, of the filter and of the result.
Planned = tuple[TensorPlan, Shape, tuple[Shape, ...]]


class Frozen:
    """A filter that is packed once. Its plain form is ``weight``, times the factors if any."""

    def __init__(self, w: Tensor, factors: Tensor | None) -> None:
        loan = tensors.Loan(w)
        with loan.active():
            self.filter = FrozenFilter(tensors.as_array(w, "weight"), copy=False)
        self.weight: Tensor = loan.as_tensor(self.filter.w)
        self.factors = factors
        self.filter.factors = None if factors is None else factors.numpy()


class Step:
    """Computes ``activation(scales * conv(x, w) + z + bias)``. Any thread may use a step."""

    def __init__(
        self, layer: Layer, frozen: Frozen | None = None, bias: Any = None, scales: Any = None
    ) -> None:
        """Unless the step is frozen, each call brings the filter and all else."""
        self.layer, self.name = layer, "model"
        self.buffer: int | None = None
        self._filter: Any = frozen and frozen.filter
        self.weight: Any = frozen and frozen.weight
        self._factors: Any = frozen and frozen.factors
        self._bias = None if bias is None else bias.clone(memory_format=torch.contiguous_format)
        self._scales, self._beta = scales, 1.0
        self._any_size: Problem | None = None  # a checked problem, from which the others follow

    def convolve(self, run: Run, x: Tensor, z: Tensor | None, *weights: Any) -> Tensor:
        """A live step's ``weights`` are its filter, its bias and perhaps its scales."""
        if not run.is_profiled:
            return self._convolve(run, x, z, *weights)
        with run.profiled("conv_backward_data" if self.layer.transposed else "conv_forward"):
            return self._convolve(run, x, z, *weights)

    def _convolve(
        self, run: Run, x: Tensor, z: Any, w: Any = None, bias: Any = None, scales: Any = None
    ) -> Tensor:
        shapes: Any
        if w is None:
            w, bias, scales = self.weight, self._bias, self._scales
            second, shapes = self._filter, x.shape
        else:
            second, shapes = None, (x.shape, w.shape)
        if run.observed or type(scales) is tuple:
            run.flush()
            w = w if self._factors is None else w * self._factors
            return self._in_pytorch(x, w, bias, z, scales)
        prepared = run.prepared.get(self)
        if prepared is None or prepared.shapes != shapes:
            prepared = self._prepare(run, shapes, x, self._problem(x, w, bias, z, scales))
        _, plan, strides, alignment, _, out = prepared
        x = run.dense(x, strides[0], 0, alignment)
        z = None if z is None else run.dense(z, strides[2], 1, alignment)
        if second is None:
            second = run.dense(w, strides[1], 2, alignment)
            bias = None if bias is None else run.dense(bias, (1,), 3, alignment)
        alpha, beta = 1.0 if scales is None else scales, 0.0 if z is None else self._beta
        if alignment == 1:  # on a CPU
            out = plan.new_result() if out is None else out
            given = x, second, bias, z, out, alpha, beta
            if not (bound := plan.bind(given)):
                return _first_call(run, plan, given)
            run.enqueue(bound[0], given, bound)
            run.queue.selections.append(plan.selection)
            return out
        given = x, second, bias, z, out, alpha, beta
        result: Tensor | None = plan.launch(given)
        return plan.run_on_views(given) if result is None else result

    def _in_pytorch(self, x: Tensor, w: Tensor, bias: Any, z: Any, scales: Any) -> Tensor:
        if (tell := listener.get()) is not None:
            tell(self.name, self._problem(x, w, bias, z, scales))
        return unfused.convolve(self.layer, x, w, bias, z, scales)

    def _prepare(self, run: Run, shapes: Any, x: Tensor, problem: Problem) -> Prepared:
        index = tensors.gpu_index(x)
        plan, shape, strides = self._plan(run, x, problem, index)
        result = None
        if index is None and self.buffer is not None:
            result = run.result_of(self, self.buffer, shape, strides[2], plan.result_dtype)
        alignment = 1 if index is None else ALIGNMENT
        run.prepared[self] = Prepared(shapes, plan, strides, alignment, self.buffer, result)
        return run.prepared[self]

    def _plan(self, run: Run, x: Tensor, problem: Problem, index: int | None) -> Planned:
        order = NHWC if self.layer.channels_last else NCHW
        # Equal layers share a plan, which holds no weights.
        plan = tuner.plans(TensorPlan, problem, order, x.dtype, x.device, index, run.conditions)
        shapes = problem.shapes
        return plan, shapes[2], tuple([dense_strides(shape, order) for shape in shapes])

    def _problem(self, x: Tensor, w: Tensor, bias: Any, z: Any, scales: Any) -> Problem:
        layer = self.layer
        if self._any_size and (problem := self._any_size.resized(tuple(x.shape))):
            return problem
        problem = kernel.problem_of(layer.options(tuple(x.shape), tuple(w.shape)), x, w, bias)
        terms: Any = {} if scales is None else {"scales": True, "bias": True}
        terms |= {"beta": z is not None, "activation": layer.activation, "slope": layer.slope}
        epilogue = problem.epilogue._replace(**terms)
        problem = problem._replace(epilogue=epilogue, frozen=self._filter is not None)
        if problem.frozen and not layer.transposed:
            order = NHWC if layer.channels_last else NCHW
            self._any_size = problem._replace(padding=layer.padding, order=order)
        return problem


def _first_call(run: Run, plan: TensorPlan, given: Any) -> Tensor:
    """Make a CPU's choice, and queue it if it cannot fail.

    At a new size every step chooses. Kernels between the choices would leave Python's code cold.
    """
    selection = plan.select()
    candidate = selection.candidate
    if candidate.binder and run.has_room(candidate.workspace) and (bound := plan.bind(given)):
        run.enqueue(bound[0], given, bound)
        # Choosing has counted this call. No stretch may repeat it, since it would go uncounted.
        run.queue.selections.append(Selection(candidate, selection.source, ready=False))
        return cast(Tensor, given[4])
    run.flush()
    return plan.run_on_views(given, selection)
