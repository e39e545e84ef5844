"""convtune's settings, completed by PyTorch's own flags."""

import functools
import threading
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any

import torch

from convtune import backends, config
from convtune.config import Settings
from convtune.interop import torch_internals

if TYPE_CHECKING:
    from convtune.backends.cpu import CpuBackend

_MAIN_THREAD = threading.main_thread().ident


def settings() -> Settings:
    """Return the settings of the caller, made deterministic if PyTorch's flags ask for that."""
    current = config.current()
    # Autograd runs a GPU's backward passes on its own threads, outside the caller's block.
    if threading.get_ident() != _MAIN_THREAD:
        context = torch_internals.backward_context()
        if context is not None and _outside_blocks():
            current = context.copy().run(config.current)
    return _deterministic(current) if torch_internals.deterministic() else current


def host() -> "CpuBackend":
    """Return the CPU's back end, with the settings' threads or else with PyTorch's."""
    return backends.host(settings().threads or torch.get_num_threads())


def tf32_for(operation: str, given: Settings) -> bool:
    """Tell whether a float32 ``"conv"`` or ``"matmul"`` may use TF32."""
    if given.allow_tf32 is not None:
        return given.allow_tf32
    return torch_internals.fp32_precision("cuda", operation) == "tf32"


@functools.lru_cache(16)
def _deterministic(given: Settings) -> Settings:
    return given._replace(deterministic=True)


def _outside_blocks() -> bool:
    return config.current() is Context().run(config.current)


def caller() -> tuple[int, Context]:
    """Return what a forward pass keeps as ``ctx.caller``."""
    return threading.get_ident(), copy_context()


def as_caller(backward: Callable[..., Any], ctx: Any, *gradients: Any) -> Any:
    """Run a backward pass with its forward pass's settings, where PyTorch hands on no context."""
    thread, context = ctx.caller
    same_thread = threading.get_ident() == thread
    if same_thread or torch_internals.backward_context() is not None or not _outside_blocks():
        return backward(ctx, *gradients)
    return context.copy().run(backward, ctx, *gradients)
