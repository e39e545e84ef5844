"""The plan of a convolution on tensors, and the one look-up that finds it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from convtune import backends
from convtune.backends.base import Backend
from convtune.backends.device import Operands
from convtune.conv.arguments import Given
from convtune.conv.calls import NAMES, Call, Request, find_problem
from convtune.conv.execution import run
from convtune.conv.plan import CallPlan, Memory
from convtune.core.problem import FORWARD, NCHW, NHWC, Problem, dense_strides
from convtune.core.strides import ALIGNMENT
from convtune.descriptors import ConvolutionDescriptor
from convtune.errors import ArgumentError
from convtune.interop import tensors, torch_internals
from convtune.interop.arrays import Spec, check_alike
from convtune.torch import flags
from convtune.torch.operators import TensorMemoryError
from convtune.tuning.select.selection import Selection
from convtune.tuning.tuner import tuner

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# A pass, followed by its operator's arguments after the tensors: the result's shape (or None for
# the forward pass), padding (before and after each axis), stride, dilation, groups, channels_last.
Options = tuple[Any, ...]


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    if channels_last and rank not in _CHANNELS_LAST:
        raise ArgumentError(f"channels_last is true for {rank} axes; PyTorch has it for 4 and 5")
    return _CHANNELS_LAST[rank] if channels_last else torch.contiguous_format


def check_operands(pass_: str, first: Tensor, second: Tensor, bias: Tensor | None) -> None:
    for name, other in ((NAMES[pass_][1], second), ("bias", bias)):
        if other is not None:
            check_alike(name, other.device, other.dtype, first.device, first.dtype)


def problem_of(options: Options, first: Tensor, second: Tensor, bias: Tensor | None) -> Problem:
    """Check an operator's arguments, and return its problem with TF32 and alignment still unset."""
    pass_, shape, padding, stride, dilation, groups, channels_last = options
    check_operands(pass_, first, second, bias)
    if len(padding) % 2:
        raise ArgumentError(f"padding is {padding}; expected a before and an after for each axis")
    if shape is None and pass_ != FORWARD:
        raise ArgumentError(f"shape is None; expected the shape of the result of {pass_}")
    pairs = tuple(zip(padding[::2], padding[1::2], strict=True))
    conv = ConvolutionDescriptor(pairs, stride, dilation, groups)
    request = Request(pass_, conv, NCHW, shape and tuple(shape), names=NAMES[pass_])
    # Leave out the strides: ``channels_last`` alone sets the order in memory.
    rest: Any = tensors.dtype_of(first.dtype), None, True
    specs = [Spec(tuple(t.shape), (0,) * t.dim(), *rest) for t in (first, second)]
    problem, batched = find_problem(request, specs[0], specs[1], bias is not None)
    if not batched:
        raise ArgumentError(f"{NAMES[pass_][0]} has shape {specs[0].shape}; expected a batch axis")
    if bias is not None and bias.shape != (channels := problem.shapes[2][1:2]):
        raise ArgumentError(f"bias has shape {tuple(bias.shape)}; expected {channels}")
    return problem._replace(order=NHWC if channels_last else NCHW).canonical()


class TensorPlan(CallPlan):
    """The plan of a problem on tensors, whose results have ``order`` in memory."""

    def __init__(self, problem: Problem, order: str, dtype: Any, device: Any, index: Any, *_: Any):
        """``index`` is the GPU's, or None. Further arguments serve only as a look-up's key."""
        settings, shape, pass_ = flags.settings(), tuple(problem.shapes[2]), problem.pass_
        strides = dense_strides(shape, order)
        result = self.result_dtype = getattr(torch, problem.result) if problem.result else dtype
        memory: Memory
        backend: Backend
        if index is None:
            backend = flags.host()
            memory = backends.host(1)
            empty = partial(torch_internals.empty_on_cpu, shape, strides, result)
        else:
            backend, memory = backends.gpus().backends[index], tensors.CudaMemory(device, index)
            empty = partial(torch.empty_strided, shape, strides, dtype=result, device=device)
            tf32 = backend.has_tf32 and flags.tf32_for("conv", settings)
            problem = problem._replace(tf32=tf32).canonical()
        call = Call(backend, problem, NCHW, True, tensors.dtype_of(dtype), NAMES[pass_])
        choose = partial(tuner.select, backend, call.tuned, settings)
        super().__init__(call, choose, Tensor.data_ptr, memory, empty)

    def run_on_views(self, given: Given, selection: Selection | None = None) -> Tensor:
        """The slower branch, which runs the candidate on NumPy or CuPy views of dense tensors."""
        first, second, bias, z, out, alpha, beta = given
        result: Tensor = self.new_result() if out is None else out
        problem, dtypes = self.call.problem, map(self.call.dtype_at, (0, 1, 2, 3, 2))
        shapes = list(map(problem.in_memory, problem.shapes))
        shapes += [problem.shapes[2][1:2], shapes[2]]  # of the bias and of z
        arrays = first, second, result, bias, z
        with tensors.Loan(first).active():
            views: list[Any] = [
                tensors.dense_view(value, shape, dtype) if isinstance(value, Tensor) else value
                for value, shape, dtype in zip(arrays, shapes, dtypes, strict=True)
            ]
            if problem.epilogue.scales:
                alpha = tensors.as_array(alpha, "alpha")
            try:
                selection = selection or self.select()
                run(self.call, selection, Operands._make([*views, alpha, beta]))
            except MemoryError as error:
                raise TensorMemoryError(str(error)) from error
        return result


class OperatorPlan(TensorPlan):
    """The plan of one operator's call, which also knows whether its operands must be copied."""

    def __init__(self, options: Options, first: Tensor, second: Tensor, bias: Tensor | None):
        problem, index = problem_of(options, first, second, bias), tensors.gpu_index(first)
        self.options, self.shapes = options, (first.shape, second.shape)
        self.format = memory_format(first.dim(), options[-1])
        in_place = [t for t in (first, second) if t.is_contiguous(memory_format=self.format)]
        self._copies = len(in_place) < 2 or not (bias is None or bias.is_contiguous())
        self.has_values = all(t is None or _signature(t)[-1] >= 0 for t in (first, second, bias))
        if index is not None:  # only a GPU needs alignment, and a copy has it
            problem = problem._replace(aligned=not any(t.data_ptr() % ALIGNMENT for t in in_place))
            self._copies |= bias is not None and bool(bias.data_ptr() % ALIGNMENT)
        super().__init__(problem, NHWC if options[-1] else NCHW, first.dtype, first.device, index)

    def run(self, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
        if self._copies:
            first = first.contiguous(memory_format=self.format)
            second = second.contiguous(memory_format=self.format)
            bias = None if bias is None else bias.clone(memory_format=torch.contiguous_format)
        given = (first, second, bias, None, None, 1.0, 0.0)
        result: Tensor | None = self.launch(given) if self.has_values else None
        return self.run_on_views(given) if result is None else result


def find_plan(make: Any, options: Any, first: Tensor, second: Any, third: Any) -> Any:
    """Return ``make(options, first, second, third)``, which runs once for each signature."""
    settings, on_cpu = flags.settings(), tensors.gpu_index(first) is None
    flag = torch.get_num_threads() if on_cpu else flags.tf32_for("conv", settings)
    a, b = _signature(first), None if second is None else _signature(second)
    c = None if third is None else _signature(third)
    slot = tuner.plans(_new_slot, make, options, a, b, c, settings, flag)
    if not slot:
        slot.append(make(options, first, second, third))
    return slot[0]


def _new_slot(*signature: Any) -> list[Any]:
    """A plan is made from tensors, which a key must not keep alive. So the key finds a slot."""
    return []


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    """The last item is the address's misalignment, or -1 if memory does not hold the values."""
    pointer = tensor.data_ptr()
    offset = pointer % ALIGNMENT if pointer and not tensor.is_neg() else -1
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu or tensor.device, offset


def hashable(*options: Any) -> Options:
    """The dispatcher gives lists, and a look-up needs tuples."""
    return tuple(tuple(value) if isinstance(value, list) else value for value in options)


def convolve(pass_: str, first: Tensor, second: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """The kernel of the three operators."""
    first, second = tensors.resolved(first), tensors.resolved(second)
    bias = None if bias is None else tensors.resolved(bias)
    plan: OperatorPlan = find_plan(OperatorPlan, hashable(pass_, *rest), first, second, bias)
    return plan.run(first, second, bias)
