"""Defining ``torch.library`` operators, and deciding how a call reaches one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convtune.core import dtypes
from convtune.errors import ArgumentError, OutOfMemoryError
from convtune.interop import torch_internals
from convtune.torch import flags

_LIBRARY = torch.library.Library("convtune", "FRAGMENT")  # type: ignore[no-untyped-call]
PLAIN = (Tensor, torch.nn.Parameter)
_DTYPES = tuple(getattr(torch, name) for name in dtypes.DTYPES)


class TensorMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Both libraries' error: programs that search for a batch size catch PyTorch's."""


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., Any],
    backward: Callable[..., Any],
) -> Callable[..., Any]:
    """Register ``torch.ops.convtune.NAME``, and return a function that calls the operator.

    The function bypasses PyTorch's dispatcher when nothing is watching, because dispatching to an
    operator that is written in Python costs tens of microseconds.
    """
    name, run = schema.partition("(")[0], _guarded(kernel)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    operator = getattr(torch.ops.convtune, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.caller = flags.caller()
        save(ctx, inputs, output)

    def forward(ctx: Any, *inputs: Any) -> Any:
        setup(ctx, inputs, output := run(*inputs))
        return output

    def derive(ctx: Any, *gradients: Any) -> Any:
        return flags.as_caller(backward, ctx, *gradients)

    torch.library.register_autograd(operator, derive, setup_context=setup, lib=_LIBRARY)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(derive)}
    node: Any = type(f"convtune_{name}", (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> Any:
        is_watched = torch.compiler.is_compiling() or torch_internals.is_observed()
        if is_watched or any(map(_is_unusual, inputs)):
            _refuse_tangents(name, inputs)
            return operator(*inputs)
        if torch.is_grad_enabled() and torch_internals.any_requires_grad(*inputs):
            return node.apply(*inputs)
        return run(*inputs)

    return call


def save_operands(ctx: Any, first: Tensor, second: Tensor) -> None:
    """A product needs each operand only for the other's gradient: a frozen layer saves no input."""
    wanted = ctx.needs_input_grad
    ctx.save_for_backward(first if wanted[1] else None, second if wanted[0] else None)


def _guarded(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        try:
            return kernel(*inputs)
        except MemoryError as error:
            raise TensorMemoryError(str(error)) from error

    return torch_internals.hidden_from_compiler(run)


def _refuse_tangents(name: str, inputs: tuple[Any, ...]) -> None:
    """An operator would drop a tangent. Only a backward pass can bring it one."""
    if torch_internals.in_forward_mode() and any(
        isinstance(value, Tensor) and torch_internals.has_tangent(value) for value in inputs
    ):
        raise ArgumentError(
            f"a gradient with a forward-mode tangent reached convtune's {name}; "
            "run the forward pass inside the same dual_level or jvp as the backward pass"
        )


def _is_unusual(value: Any) -> bool:
    """Tell whether a value is a subclass or a tensor without data, which must see the operator."""
    if type(value) not in PLAIN:
        return isinstance(value, Tensor)
    return value.is_meta or not torch_internals.has_storage(value)


def serves(first: Any, *others: Any) -> bool:
    """Tell whether convtune can take a call. If not, PyTorch's own function gives the result."""
    if not has_kernels(first, *others):
        return False
    # Transforms and the ONNX exporter cannot handle an operator that is written in Python.
    to_onnx = torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
    return not (torch_internals.transform_is_active() or to_onnx)


def has_kernels(first: Any, *others: Any) -> bool:
    if not (_is_dense(first) and first.dtype in _DTYPES):
        return False
    if not (first.is_cpu or first.is_meta or (first.is_cuda and torch.version.hip is None)):
        return False
    return all(other is None or _is_dense(other) for other in others)


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    kind = type(value)
    if kind in PLAIN or kind in torch_internals.TRACING_TENSORS:
        return True
    # A subclass with a dispatch of its own, such as DTensor, knows only PyTorch's operators.
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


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
