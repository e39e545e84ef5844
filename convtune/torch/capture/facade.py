"""What lets an optimized module stand in for the model: its attributes and its parameters."""

import inspect
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from convtune.torch.capture import nests
from convtune.torch.capture.signature import summary
from convtune.torch.capture.subject import Subject

_PROPERTIES = ("config", "device", "dtype")


def attributes_of(subject: Subject, inputs: list[Any]) -> dict[str, Any]:
    """Return ``config``, ``device``, ``dtype``, and the public attributes that are plain data."""
    model, found = subject.model, {}
    tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, inputs)]
    for tensor in sorted(tensors, key=lambda t: not t.is_floating_point())[:1]:
        found = {"device": tensor.device, "dtype": tensor.dtype}
    names = {*dir(type(model)), *vars(model)}.difference(dir(nn.Module()), _PROPERTIES)
    for name in () if isinstance(model, torch.fx.GraphModule) else sorted(names):
        value = inspect.getattr_static(model, name, model)
        if not name.startswith("_") and all(map(nests.is_plain, nests.flatten(value)[0])):
            found[name] = value
    for name in _PROPERTIES:
        with suppress(AttributeError, StopIteration):  # a model without parameters has no first
            if not isinstance(value := getattr(model, name), nn.Module):
                found[name] = value
    changing = {id(slot.holder) for slot in subject.slots.values()}
    keys = {slot.key for slot in subject.slots.values() if slot.holder is vars(model)}
    return {
        name: value
        for name, value in found.items()
        if name not in keys and changing.isdisjoint(_holders(value))
    }


def _holders(value: Any) -> list[int]:
    """Return the ids of the containers in a nest, and of the dicts of their attributes."""
    (flattener := nests.Flattener()).layout(value)
    return [id(x) for own in flattener.containers for x in (own, getattr(own, "__dict__", own))]


class Parameters(NamedTuple):
    """The parameters of a model's ``forward``, and how the example gave them."""

    names: list[str]  # of those that may be given by position
    defaults: dict[str, Any]  # those that are plain values, unless the example gave another
    positional: list[str]  # the example's arguments
    keywords: list[str]

    @classmethod
    def of(cls, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Parameters":
        """Arguments that ``*args`` takes are named as its items."""
        names, defaults, count = list[str](), {}, len(args)
        for name, parameter in inspect.signature(model.forward).parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                names += [f"{name}[{at}]" for at in range(count - len(names))]
            elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                names.append(name)
            if nests.is_plain(parameter.default):
                defaults[name] = parameter.default
        positional = [*names, *(f"argument {at + 1}" for at in range(len(names), count))][:count]
        given = dict(zip(positional, args, strict=True)) | kwargs
        defaults = {k: v for k, v in defaults.items() if summary(given.get(k, v)) == summary(v)}
        return cls(names, defaults, positional, list(kwargs))

    def as_example(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Spell a call as the example was spelled, as far as it means the same."""
        count = len(self.positional)
        further = dict(zip(self.names[count:], args[count:], strict=False))
        if len(further) < len(args[count:]) or not kwargs.keys().isdisjoint(
            self.names[: len(args)]
        ):
            return args, kwargs
        args, given = args[:count], self.defaults | further | kwargs
        for name in self.positional[len(args) :]:
            if name not in given:
                break
            args += (given[name],)
        rest = {
            name: value
            for name, value in (further | kwargs).items()
            if name not in self.positional[: len(args)] and not self.is_default(name, value)
        }
        return args, {name: given[name] for name in self.keywords if name in given} | rest

    def is_default(self, name: str, value: Any) -> bool:
        return name in self.defaults and summary(value) == summary(self.defaults[name])

    def other_spellings(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return the call with every default given and with none, where those differ from it."""
        full = {k: v for k, v in self.defaults.items() if k not in self.positional} | kwargs
        bare = {name: value for name, value in kwargs.items() if not self.is_default(name, value)}
        fewer = args
        while fewer and self.is_default(self.positional[len(fewer) - 1], fewer[-1]):
            fewer = fewer[:-1]
        calls = (args, full), (fewer, bare)
        return [call for call in calls if sum(map(len, call)) != len(args) + len(kwargs)]
