"""Making a model's convolution layers run through convtune.

A layer stays the same object: only its class changes, to a subclass. So the layer keeps its
parameters, hooks, parametrizations and place in the model. Batch norms, max pools and ReLU6s keep
their classes too, and get a hook from ``training``.
"""

import functools
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from convtune.errors import ArgumentError, ArgumentTypeError
from convtune.interop import torch_internals
from convtune.torch import training
from convtune.torch.functional import convolution

_Model = TypeVar("_Model", bound=nn.Module)

_FORWARD = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LAYERS = (*_FORWARD, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class ConversionWarning(UserWarning):
    """Part of a model was left out. ``left_alone`` has the reason for each such layer's name."""

    def __init__(self, message: str, left_alone: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.left_alone = left_alone or {}


def convert(model: _Model) -> _Model:
    """Make a model's convolution layers run through convtune, for training and for inference.

    Its batch norms and max pools keep their classes, and use convtune to train on a CPU.

    Parameters
    ----------
    model : torch.nn.Module
        The model, which is changed in place. Its parameters, hooks and ``state_dict`` stay.

    Returns
    -------
    torch.nn.Module
        The same model. One ``ConversionWarning`` names any layers that were left alone, and why.

    Examples
    --------
    >>> import torch, convtune.torch
    >>> model = convtune.torch.convert(torch.nn.Conv2d(3, 4, 3))
    >>> tuple(model(torch.ones(1, 3, 8, 8)).shape)
    (1, 4, 6, 6)
    """
    check_model(model)
    left_alone = {}
    for name, module in model.named_modules():
        if reason := convert_layer(module):
            left_alone[name or "the model"] = reason
    has_converted = any(isinstance(module, _Converted) for module in model.modules())
    if has_converted:
        for module in model.modules():
            training.attach(module)
    if left_alone:
        listing = "".join(f"\n  {name}: {reason}" for name, reason in left_alone.items())
        message = f"these layers still run through PyTorch:{listing}"
        warnings.warn(ConversionWarning(message, left_alone), stacklevel=2)
    elif not has_converted:
        message = (
            "the model has no convolution layer, so nothing was converted. For calls of "
            'torch.nn.functional, use convtune.torch.optimize or torch.compile(backend="convtune")'
        )
        warnings.warn(ConversionWarning(message), stacklevel=2)
    return model


def revert(model: _Model, layers: Iterable[str] | None = None) -> _Model:
    """Undo ``convert``, so that layers run through PyTorch again.

    Parameters
    ----------
    model : torch.nn.Module
        The model, which is changed in place and returned.
    layers : list of str, optional
        The layers to revert, by their names in ``model.named_modules()``. The name of a container
        stands for all the layers in it. The default is every layer.

    Examples
    --------
    >>> import torch, convtune.torch
    >>> model = convtune.torch.convert(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3)))
    >>> type(convtune.torch.revert(model, ["0"])[0]) is torch.nn.Conv2d
    True
    """
    check_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    is_list = isinstance(layers, Iterable) and not isinstance(layers, str)
    names: list[Any] = [""] if layers is None else list(layers) if is_list else [layers]
    for name in names:  # check them all before changing any
        if not isinstance(name, str) or name not in modules:
            raise ArgumentError(f"layers has {name!r}, which is not in model.named_modules()")
    for name in names:
        for module in modules[name].modules():
            revert_layer(module)
            training.detach(module)
    return model


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


class _Converted:
    _unconverted: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle finds classes by name, and this class was made at run time.
        return restore, (self._unconverted,), self.__getstate__()

    def extra_repr(self: Any) -> str:
        return f"{super().extra_repr()}, convtune"  # type: ignore[misc]


def restore(unconverted: type) -> Any:
    """Return a converted layer without its state. Pickles name this function: keep it here."""
    return object.__new__(_converted_class(unconverted))


class _Convolution(_Converted):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = torch_internals.padded_input(self, input), 0
        options = self._spatial_axes, self.stride, padding, self.dilation, self.groups
        return convolution(False, input, weight, bias, options)


class _Transposed(_Converted):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            return super().forward(input, output_size)  # type: ignore[misc,no-any-return]
        rank, extra = self._spatial_axes, self.output_padding
        if output_size is not None:
            extra = torch_internals.output_padding(self, input, output_size, rank)
        options = rank, self.stride, self.padding, extra, self.groups, self.dilation
        return convolution(True, input, self.weight, self.bias, options)


@functools.cache
def _converted_class(kind: type) -> type:
    """Return a subclass whose methods override PyTorch's, but not those of a user's subclass."""
    members: dict[str, Any] = {"_unconverted": kind, "__module__": __name__}
    if kind in _LAYERS:
        members["_spatial_axes"] = _LAYERS.index(kind) % 3 + 1
        methods = _Convolution if kind in _FORWARD else _Transposed
        return type(kind.__name__, (methods, kind), members)
    if (later := getattr(kind, "cls_to_become", None)) is not None:  # a lazy layer
        members["cls_to_become"] = later if _own_computation(later) else _converted_class(later)
    return type(kind.__name__, (kind, _converted_class(_pytorch_class(kind))), members)


def _pytorch_class(kind: type) -> type:
    return next(base for base in kind.__mro__ if base in _LAYERS)


def convert_layer(module: nn.Module) -> str | None:
    """Convert a module if it is a convolution, or return why that cannot be done."""
    if isinstance(module, _Converted):
        return None
    if not isinstance(module, _LAYERS):
        return _foreign_convolution(module)
    if replaced := {"forward", "_conv_forward"} & vars(module).keys():
        return f"its {min(replaced)} was replaced on the object"
    kind = parametrize.type_before_parametrizations(module)
    if reason := _own_computation(kind):
        return reason
    try:
        _change_class(module, _converted_class(kind))
    except TypeError as error:
        return f"{kind.__name__} cannot be subclassed ({error})"
    return None


def revert_layer(module: nn.Module) -> None:
    if isinstance(module, _Converted):
        _change_class(module, module._unconverted)


def _change_class(module: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):
        # Keep the class that holds the parametrizations. Removing them restores its first base.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


def _own_computation(kind: type) -> str | None:
    """Return a reason if a subclass overrides a method without calling PyTorch's method."""
    for base in kind.__mro__[: kind.__mro__.index(_pytorch_class(kind))]:
        for method in {"forward", "_conv_forward"} & vars(base).keys():
            names = set(getattr(getattr(vars(base)[method], "__code__", None), "co_names", ()))
            calls_layer = method == "forward" and "_conv_forward" in names
            if not (calls_layer or {"super", method} <= names):
                return (
                    f"{base.__name__}.{method} does not call the method that it overrides; "
                    "call convtune.torch's functions there"
                )
    return None


def _foreign_convolution(module: nn.Module) -> str | None:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    if is_scripted and getattr(module, "original_name", "") in [k.__name__ for k in _LAYERS]:
        return "it is compiled to TorchScript; convert does not reach into that"
    if torch_internals.is_convolution_layer(module):
        return f"{type(module).__name__} is quantized, or not one of torch.nn's convolutions"
    return None
