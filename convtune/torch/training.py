"""Batch norm and max pooling in training, on the CPU's compiled kernels.

Only their forward passes in channels-first order gain. PyTorch's other kernels are as fast as
memory allows, so the gradients are PyTorch's, to any order. But PyTorch copies the input of an
in-place ReLU6. After a batch norm, a mask replaces that copy, and the two share one gradient.

Programs pick these layers by their exact types, so their classes must stay. A hook instead hands
the layer's ``forward`` its input as a ``_Marked`` tensor, which takes over that method's call of
``torch.nn.functional``. Nothing is switched on meanwhile, so an exception leaves nothing to undo.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn import functional

from convtune import backends
from convtune.backends.cpu.compiled import launches
from convtune.backends.cpu.compiled.launches import Kernel, Sampling
from convtune.interop import torch_internals
from convtune.interop.tensors import address
from convtune.torch import flags
from convtune.torch.operators import PLAIN

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.MaxPool2d, nn.MaxPool3d)
_TIMM_NORM = "timm.layers.norm_act", "BatchNormAct2d"
LEAST_ELEMENTS = 1 << 18  # with fewer, Python's time outweighs the gain
LEAST_WIDTH = 4  # of a pooled line, which fills the lanes of a vector
_MASK_WORDS = 16  # of a run, in csrc/layers/masked_norm.h
# PyTorch numbers hooks from 0 in each process, so a new number could replace an unpickled hook.
_HOOK_KEY = -0xC0417


class UnscriptedHooks(OrderedDict[int, Any]):
    """A layer's pre-hooks. A call runs their ``items``, and TorchScript compiles their ``values``.

    A compiled hook would refuse an input that is given by keyword. Pickles name this class.
    """

    def values(self) -> Any:
        return [hook for key, hook in self.items() if key != _HOOK_KEY]

    def __reduce__(self) -> Any:
        if _HOOK_KEY not in self:
            return OrderedDict, (), None, None, iter(self.items())
        return type(self), (), list(self.items())  # ``weights_only`` sets no items in a subclass

    def __setstate__(self, items: list[tuple[int, Any]]) -> None:
        self.update(items)


def attach(module: nn.Module) -> None:
    if _has_known_forward(module):
        torch_internals.pre_hooks(module, UnscriptedHooks)[_HOOK_KEY] = mark_input


def detach(module: nn.Module) -> None:
    torch_internals.pre_hooks(module).pop(_HOOK_KEY, None)


def mark_input(layer: Any, args: tuple[Tensor]) -> tuple[Tensor]:
    """The hook. Pickles name this function: keep it here.

    TorchScript compiles it only if the layer had other hooks when it was converted.
    """
    if not is_scripting():
        args = _marked(layer, args)
    return args


def _marked(layer: nn.Module, args: Any) -> Any:
    if not (layer.training and len(args) == 1 and _suits(args[0])):
        return args
    # Other code could tell the marked tensor from the input, so it must never get one.
    if not _has_known_forward(layer) or torch_internals.count_hooks(layer) > 1:
        return args
    if any(vars(functional).get(function.__name__) is not function for function in _FUNCTIONS):
        return args  # a program has wrapped it, and PyTorch would call the wrapper twice
    marked = args[0].as_subclass(_Marked)
    marked.original = args[0]
    return (marked,)


def _has_known_forward(layer: nn.Module) -> bool:
    """Tell whether a layer only checks its input's rank, and passes it to one of ``_FUNCTIONS``."""
    kind = type(layer)
    is_known = kind in _LAYERS or (kind.__module__, kind.__name__) == _TIMM_NORM
    is_known |= kind is nn.ReLU6 and bool(layer.inplace)
    return is_known and "forward" not in vars(layer)


def _suits(x: Any) -> bool:
    """Tell whether the kernels may take a layer's input."""
    if not (_is_plain(x) and x.numel() >= LEAST_ELEMENTS and x.dim() > 2):
        return False
    # With one channel or one cell, the tensor is channels-last as well.
    return 1 < x.shape[1] < prod(x.shape[1:]) and launches.has_layers("float32")


def _is_plain(x: Any) -> bool:
    """Tell whether a value is dense float32 on the CPU, and nothing must see its operators."""
    if torch.compiler.is_compiling() or type(x) not in PLAIN or not x.is_cpu:
        return False
    if torch_internals.is_intercepted() or x.dtype != torch.float32 or x.is_nested:
        return False
    has_values = torch_internals.has_storage(x) and x.data_ptr() != 0 and not x.is_neg()
    return has_values and x.is_contiguous()


class _Marked(Tensor):
    """A view of a layer's input."""

    original: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _FUNCTIONS:
            return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        args = args[0].original, *args[1:]
        y = _FUNCTIONS[func](*args, **kwargs)
        return func(*args, **kwargs) if y is None else y


def _run(routine: str, x: Tensor, y: Tensor, **fields: Any) -> None:
    samples, channels, *cells = x.shape
    kernel = Kernel(
        routine, samples, prod(cells), channels, y.data_ptr(), 0, x.data_ptr(), **fields
    )
    call, size = kernel.bound("float32", flags.host().threads)
    _owner, workspace = backends.host(1).scratch(size)
    launches.run([call], workspace)


def _batch_norm(
    x: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Tensor | None:
    if training is not True or not {type(momentum), type(eps)} <= {int, float} or not eps > 0:
        return None
    vectors = weight, bias, running_mean, running_var
    if not all(t is None or (_is_plain(t) and t.shape == x.shape[1:2]) for t in vectors):
        return None
    running = [t for t in (running_mean, running_var) if t is not None]
    if len(running) == 1 or torch_internals.any_requires_grad(*running):
        return None
    if x.shape[1] < flags.host().threads:  # each thread takes whole channels
        return None
    y: Tensor = torch_internals.direct_apply(_BatchNorm)(x, *vectors, momentum, eps)
    return y


class _BatchNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
        *running, momentum, ctx.eps = rest
        y, mean, inverse = x.new_empty(x.shape), x.new_empty(x.shape[1]), x.new_empty(x.shape[1])
        gain, shift, *statistics = map(address, (weight, bias, mean, inverse, *running))
        fields = {"gain": gain, "shift": shift, "statistics": tuple(statistics)}
        _run("batch_norm", x, y, momentum=momentum, epsilon=ctx.eps, **fields)
        # What PyTorch saves, in its order: a checkpoint's two runs may not both come here.
        ctx.save_for_backward(x, *running, weight, mean, inverse)
        ctx.set_materialize_grads(False)
        if not torch_internals.packs_saved_tensors():  # reading those would rerun a checkpoint
            ctx.convtune_bias, ctx.convtune_states = bias, _states(x, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:  # ``_Relu6`` has done the work
            return (None,) * 7
        x, *running, weight, mean, inverse = ctx.saved_tensors
        given = grad, x, weight, *running, mean, inverse, True, ctx.eps, ctx.needs_input_grad[:3]
        return *torch.ops.aten.native_batch_norm_backward(*given), None, None, None, None


def _hardtanh(y: Tensor, min_val: Any, max_val: Any, inplace: Any = False) -> Tensor | None:
    """Only in place: otherwise a program could still ask for the gradient of ``y`` itself."""
    norm: Any = y.grad_fn
    if not (inplace and (min_val, max_val) == (0, 6) and hasattr(norm, "convtune_bias")):
        return None
    if not (torch.is_grad_enabled() and torch_internals.is_as_made(y)):
        return None
    if torch_internals.packs_saved_tensors():  # a checkpoint's two runs may not both come here
        return None
    try:
        x, _, _, weight, *statistics = norm.saved_tensors
    except RuntimeError:  # they have been changed or freed, which only a backward pass may report
        return None
    inputs = x, weight, norm.convtune_bias
    if x.shape != y.shape or _states(*inputs) != norm.convtune_states:
        return None
    return cast(Tensor, torch_internals.direct_apply(_Relu6)(y, *inputs, statistics))


def _states(*inputs: Tensor | None) -> list[tuple[bool, int]]:
    """Return what decides where these tensors' gradients go."""
    return [(t.requires_grad, torch_internals.version(t)) for t in inputs if t is not None]


class _Relu6(Function):
    """Its gradient goes straight to the inputs of the batch norm that made ``y``."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Any, _bias: Any, statistics: Any) -> Tensor:
        runs = -(-prod(y.shape[2:]) // (32 * _MASK_WORDS))
        mask = y.new_empty((*y.shape[:2], runs, 1, _MASK_WORDS), dtype=torch.int32)
        _run("masked_relu6", y, y, mask=mask.data_ptr())
        ctx.mark_dirty(y)
        ctx.save_for_backward(x, weight, mask, *statistics)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, mask, mean, inverse = ctx.saved_tensors
        grad = grad.contiguous()
        operands = (grad, x.shape), (x, x.shape), (weight, mean.shape)
        is_usual = all(t is None or (_is_plain(t) and t.shape == shape) for t, shape in operands)
        if torch.is_grad_enabled() or not is_usual:  # the norm's own gradient does the rest
            bits = (mask >> torch.arange(32, device="cpu")[:, None].int()) & 1
            passed = bits.flatten(2)[..., : prod(grad.shape[2:])].reshape(grad.shape) != 0
            return torch.where(passed, grad, 0), None, None, None, None
        dx, *sums = found = x.new_empty(x.shape), torch.empty_like(mean), torch.empty_like(mean)
        z, gain, words = map(address, (grad, weight, mask))
        statistics = tuple(map(address, (mean, inverse, None, None, *sums)))
        _run("masked_norm_gradient", x, dx, z=z, gain=gain, mask=words, statistics=statistics)
        wanted = zip(found, ctx.needs_input_grad[1:], strict=False)
        return None, *(each if is_wanted else None for each, is_wanted in wanted), None


def _max_pool(
    rank: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Tensor | None:
    if x.dim() != rank + 2 or prod(x.shape[2:]) >= 1 << 31:
        return None
    given = kernel_size, kernel_size if stride is None else stride, padding, dilation
    options = [(value,) * rank if type(value) is int else value for value in given]
    if not all(type(o) in (tuple, list) and list(map(type, o)) == [int] * rank for o in options):
        return None
    if return_indices or type(ceil_mode) is not bool:
        return None
    axes = [_pooled(ceil_mode, *axis) for axis in zip(x.shape[2:], *options, strict=True)]
    if not (all(axes) and axes[-1] and axes[-1].output >= LEAST_WIDTH):
        return None
    y: Tensor = torch_internals.direct_apply(_MaxPool)(x, axes, (*options, ceil_mode))
    return y


def _pooled(
    ceil_mode: bool, size: int, kernel: int, stride: int, padding: int, dilation: int
) -> Sampling | None:
    is_usual = 0 < kernel <= size and 0 < stride <= size and 0 <= 2 * padding <= kernel
    if dilation != 1 or not is_usual:
        return None
    steps = (size + 2 * padding - kernel + (stride - 1) * ceil_mode) // stride
    steps -= ceil_mode and steps * stride >= size + padding  # no window starts in the padding
    return Sampling(size, steps + 1, kernel, stride, 1, padding)


class _MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: list[Sampling], options: Any) -> Tensor:
        y = x.new_empty((*x.shape[:2], *(axis.output for axis in axes)))
        indices = torch.empty_like(y, dtype=torch.int64)
        three_axes = (Sampling(kernel=1), *axes)[-3:]
        _run("indexed_maximum", x, y, indices=indices.data_ptr(), axes=three_axes)
        ctx.save_for_backward(x, indices)
        ctx.options = options
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, indices = ctx.saved_tensors
        derive = getattr(torch.ops.aten, f"max_pool{x.dim() - 2}d_with_indices_backward")
        return derive(grad, x, *ctx.options, indices), None, None


# Each returns None to leave a call to PyTorch, which raises any error.
_FUNCTIONS: dict[Any, Callable[..., Tensor | None]] = {
    functional.batch_norm: _batch_norm,
    functional.hardtanh: _hardtanh,
    functional.max_pool2d: partial(_max_pool, 2),
    functional.max_pool3d: partial(_max_pool, 3),
}
