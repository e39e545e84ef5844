"""Defining ``torch.library`` operators, and deciding how a call reaches one."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from convtune.errors import OutOfMemoryError
from convtune.torch.flags import Caller

_LIBRARY = torch.library.Library("convtune", "FRAGMENT")  # type: ignore[no-untyped-call]
_PLAIN = (Tensor, torch.nn.Parameter)
_DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.complex64,
    torch.complex128,
)


class _OutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Programs that search for a batch size catch PyTorch's error."""


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., Any]:
    """Register ``torch.ops.convtune.NAME``, and return a function that calls it.

    That function passes the dispatcher by when nothing could notice: an operator written in
    Python costs tens of microseconds a call.
    """
    name, run = schema.partition("(")[0], _guarded(kernel)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    operator = getattr(torch.ops.convtune, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.caller = Caller()
        save(ctx, inputs, output)

    def derive(ctx: Any, *gradients: Any) -> Any:
        return ctx.caller.run(backward, ctx, *gradients)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        setup(ctx, inputs, output)
        return output

    torch.library.register_autograd(operator, derive, setup_context=setup, lib=_LIBRARY)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(derive)}
    recorded: Any = type(f"convtune_{name}", (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> Any:
        if torch.compiler.is_compiling() or _watched(inputs):
            return operator(*inputs)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
            return recorded.apply(*inputs)
        return run(*inputs)

    return call


def _guarded(kernel: Callable[..., Any]) -> Callable[..., Any]:
    untraced = _disable_dynamo(kernel)

    def run(*inputs: Any) -> Any:
        try:
            # Hiding the kernel from the compiler would import it, which takes seconds.
            return untraced(*inputs) if "torch._dynamo" in sys.modules else kernel(*inputs)
        except MemoryError as error:
            raise _OutOfMemoryError(str(error)) from error

    return run


def _watched(inputs: tuple[Any, ...]) -> bool:
    """Tell whether a mode, a subclass or a tensor without data needs to see the operator."""
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
        return True
    for value in inputs:
        if isinstance(value, Tensor) and (
            type(value) not in _PLAIN or value.is_meta or not torch._C._has_storage(value)
        ):
            return True
    return False


def serves(first: Any, *others: Any) -> bool:
    """Tell whether convtune can take a call. If not, PyTorch's own function gives the result."""
    if not (_is_dense(first) and first.dtype in _DTYPES):
        return False
    if not (first.is_cpu or first.is_meta or (first.is_cuda and torch.version.hip is None)):
        return False
    for other in others:
        if other is not None and not _is_dense(other):
            return False
    # These have no rule for an operator written in Python, or could not run it afterwards.
    return not (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        or _exporting_to_onnx()
    )


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    kind = type(value)
    if kind in _PLAIN or kind in (FakeTensor, FunctionalTensor):
        return True
    # A subclass with a dispatch of its own, such as DTensor, knows only PyTorch's operators.
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _exporting_to_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def autocast(*tensors: Any, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
    """Cast as autocast does for PyTorch's own functions: to its dtype, unless one is given."""
    device = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device) or tensors[0].is_meta:
        return tensors
    dtype = dtype or torch.get_autocast_dtype(device)
    return tuple(
        t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in tensors
    )
