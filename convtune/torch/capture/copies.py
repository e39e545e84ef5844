"""Copying a model, so that running the copy cannot change the original.

``copy.deepcopy`` refuses models with a lock or with the older weight norm, and leaves their
closures pointing at the original.
"""

import copy
import functools
import types
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, jit, nn

from convtune.errors import ArgumentError
from convtune.interop import torch_internals
from convtune.torch.capture import nests

_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)


class Copier:
    """Copies what a model owns. What only its hooks and closures reach is shared with the copy."""

    def __init__(self, model: Any, copy_tensor: Callable[[Tensor], Tensor] | None = None) -> None:
        self.owned = owned_by(model)
        self._copy_tensor = copy_tensor or self._clone
        self._copies: dict[int, Any] = {}
        self._memo: dict[int, Any] = {}  # copy.deepcopy's own
        self.model = self._copy(model)
        # Each of the model's modules, with its copy.
        modules = [module for module in self.owned.values() if isinstance(module, nn.Module)]
        self.twins = [(module, self._copies[id(module)]) for module in modules]

    def _copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, _CALLABLES):
            self._copies[id(value)] = value  # a function may refer to itself
            made = self._rebound(value)
        elif id(value) not in self.owned:
            return value
        elif isinstance(value, Tensor):
            if nn.parameter.is_lazy(value):
                raise ArgumentError("the model has lazy layers without sizes; run it once first")
            made = self._copy_tensor(value)
        elif nests.is_opaque(value):
            made = _copy_opaque(value)
        else:
            made = self._copy_container(value)
        self._copies[id(value)] = made
        return made

    def _clone(self, tensor: Tensor) -> Tensor:
        """Keep tensors that share memory sharing it."""
        if type(tensor) is nn.Parameter:  # its own copy would get its own memory
            return nn.Parameter(self._clone(tensor.detach()), tensor.requires_grad)
        return copy.deepcopy(tensor if tensor.is_leaf else tensor.detach(), self._memo)

    def _copy_container(self, value: Any) -> Any:
        form, contents = nests.read(value)
        if isinstance(value, tuple):
            return nests.new_tuple(form, list(map(self._copy, contents)))
        made = self._copies[id(value)] = nests.blank(form)
        if isinstance(value, dict):
            form = form._replace(keys=tuple(map(self._copy, form.keys)))
        nests.fill(made, form, list(map(self._copy, contents)))
        if isinstance(made, nn.Module):
            torch_internals.drop_compiled_call(made)
        return made

    def _rebound(self, function: Any) -> Any:
        """Return a function that refers to the copy wherever this one refers to the original."""
        if isinstance(function, types.MethodType):
            return types.MethodType(self._copy(function.__func__), self._copy(function.__self__))
        made: Any
        if isinstance(function, functools.partial):
            keywords = {name: self._copy(value) for name, value in function.keywords.items()}
            inner, *given = map(self._copy, (function.func, *function.args))
            made = functools.partial(inner, *given, **keywords)
        else:
            cells = tuple(map(self._cell, function.__closure__ or ()))
            defaults = tuple(map(self._copy, function.__defaults__ or ()))
            before = *(function.__closure__ or ()), *(function.__defaults__ or ())
            if nests.are_same(before, cells + defaults):
                return function
            made = types.FunctionType(
                function.__code__, function.__globals__, None, defaults, cells
            )
            made.__kwdefaults__ = function.__kwdefaults__
        vars(made).update(vars(function))
        return made

    def _cell(self, cell: types.CellType) -> types.CellType:
        with suppress(ValueError):  # the variable has no value yet
            if (value := self._copy(cell.cell_contents)) is not cell.cell_contents:
                return types.CellType(value)
        return cell


def owned_by(model: Any) -> dict[int, Any]:
    """Return, by id, all that a model's attributes reach without passing through a hook."""
    owned, waiting = {}, [model]
    while waiting:
        if id(value := waiting.pop()) in owned or nests.is_plain(value):
            continue
        owned[id(value)] = value
        if nests.is_opaque(value):
            continue
        if type(value).__dictoffset__:
            owned[id(vars(value))] = vars(value)
        form, contents = nests.read(value)
        for key, item in zip((*form.keys, *form.attributes), contents, strict=True):
            if isinstance(value, nn.Module) and torch_internals.is_hook_table(str(key)):
                owned[id(item)] = item
            else:
                waiting.append(item)
    return owned


def _copy_opaque(value: Any) -> Any:
    """Share what cannot be copied, such as a lock, and convtune's own objects."""
    if isinstance(value, jit.ScriptModule):
        made = copy.deepcopy(value)
        for part in made.modules():  # its copy has plain tensors for parameters
            for name, tensor in part.named_parameters(recurse=False):
                setattr(part, name, nn.Parameter(tensor.detach(), tensor.requires_grad))
        return made
    if not type(value).__module__.startswith("convtune."):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            return copy.deepcopy(value)
    return value
