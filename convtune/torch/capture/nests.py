"""Taking nested values apart into leaves, and putting them together again.

Unlike PyTorch's pytrees, this opens any object that is written in Python, such as a cache, and
remembers which containers it met. So what a call does to a container can be done to it again.
"""

import enum
import functools
import numbers
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from convtune.errors import ArgumentTypeError

_BASES = (tuple, OrderedDict, defaultdict, dict, list, deque, set, types.SimpleNamespace)
_PLAIN: tuple[type, ...] = (types.NoneType, int, float, str, numbers.Number, bytes, range)
_PLAIN += (slice, enum.Enum, types.EllipsisType)
_PLAIN += (torch.dtype, torch.device, torch.layout, torch.memory_format)
# The insides of these packages' objects are no model's state.
_CLOSED = {"asyncio", "concurrent", "logging", "multiprocessing", "pathlib", "threading", "typing"}
_CLOSED |= {"convtune", "numpy", "torch"}
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C


@functools.lru_cache(1024)
def base_of(kind: type) -> Any:
    """Return the built-in type through which objects of a class are read, or None if opaque."""
    if base := next((base for base in _BASES if issubclass(kind, base)), None):
        return base
    if issubclass(kind, (*_PLAIN, type, torch.Tensor, torch.jit.ScriptModule)):
        return None
    if issubclass(kind, (nn.Module, torch.distributions.Distribution)):
        return object
    is_compiled = kind is object or any(map(_is_compiled, kind.__mro__[:-1]))
    return None if is_compiled or kind.__module__.partition(".")[0] in _CLOSED else object


def is_opaque(value: Any) -> bool:
    kind: Any = type(value)
    return base_of(kind) is None


def _is_compiled(kind: type) -> bool:
    allocator = vars(kind).get("__new__")
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or type(allocator) is types.BuiltinFunctionType


@functools.lru_cache(1024)
def slot_names(kind: type) -> tuple[str, ...]:
    """Return the attributes that a class declares in ``__slots__``."""
    members = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    is_slot = types.MemberDescriptorType.__instancecheck__
    return tuple(name for own in members for name, member in own.items() if is_slot(member))


class Container(NamedTuple):
    """A container, apart from what it holds."""

    kind: type
    setting: Any  # a deque's maxlen, or a defaultdict's factory
    keys: tuple[Any, ...] | range  # of its items
    attributes: tuple[str, ...]


def read(value: Any) -> tuple[Container, list[Any]]:
    """Return a container's form, and its items followed by its attributes."""
    kind: Any = type(value)
    base = base_of(kind)
    keys: Any
    if issubclass(base, dict):
        keys, items = tuple(base.keys(value)), list(base.values(value))
    else:
        items = list(base.__iter__(value)) if hasattr(base, "__iter__") else []
        keys = range(len(items))
    if kind in (tuple, list, dict):
        return Container(kind, None, keys, ()), items
    attributes = dict(getattr(value, "__dict__", ()) if kind.__dictoffset__ else ())
    attributes |= {name: getattr(value, name) for name in slot_names(kind) if hasattr(value, name)}
    setting = value.maxlen if base is deque else base is defaultdict and value.default_factory
    return Container(kind, setting, keys, tuple(attributes)), [*items, *attributes.values()]


def blank(form: Container) -> Any:
    """Return an empty container, other than a tuple, without running its class's own code."""
    base = base_of(form.kind)
    value = base.__new__(form.kind)
    if base in (deque, defaultdict):
        base.__init__(value, *[()] * (base is deque), form.setting)
    return value


def new_tuple(form: Container, contents: list[Any]) -> Any:
    is_compiled = form.kind is torch.Size or hasattr(form.kind, "n_sequence_fields")
    return form.kind(contents) if is_compiled else tuple.__new__(form.kind, contents)


def fill(value: Any, form: Container, contents: list[Any]) -> None:
    """Replace all that a container holds."""
    base, items = base_of(form.kind), contents[: len(form.keys)]
    if hasattr(base, "clear"):
        base.clear(value)
    if issubclass(base, dict):
        for key, item in zip(form.keys, items, strict=True):
            base.__setitem__(value, key, item)
    elif items:
        (set.update if base is set else base.extend)(value, items)
    own = vars(value) if form.kind.__dictoffset__ else {}
    own.clear()
    for name, item in zip(form.attributes, contents[len(items) :], strict=True):
        if name in slot_names(form.kind):
            object.__setattr__(value, name, item)
        else:
            own[name] = item


class Branch(NamedTuple):
    form: Container
    children: tuple["Layout", ...]


# A container, the number of a container that was met before, or None for a leaf.
Layout = Branch | int | None


class Flattener:
    """Collects the leaves of values, and their containers other than tuples."""

    def __init__(self, known: Iterable[Any] = ()) -> None:
        self.leaves: list[Any] = []
        self.containers = list(known)
        self._numbers = {id(container): at for at, container in enumerate(self.containers)}

    def layout(self, value: Any) -> Layout:
        kind: Any = type(value)
        base = base_of(kind)
        if base is None or isinstance(value, nn.Module):
            self.leaves.append(value)
            return None
        if base is not tuple:
            if id(value) in self._numbers:
                return self._numbers[id(value)]
            self._numbers[id(value)] = len(self.containers)
            self.containers.append(value)
        return self.branch(value)

    def branch(self, container: Any) -> Branch:
        form, contents = read(container)
        return Branch(form, tuple(map(self.layout, contents)))


class Builder:
    """The reverse of a ``Flattener``."""

    def __init__(self, leaves: Iterable[Any], known: Iterable[Any] = ()) -> None:
        self._leaves, self.containers = iter(leaves), list(known)

    def build(self, layout: Layout) -> Any:
        if not isinstance(layout, Branch):
            return next(self._leaves) if layout is None else self.containers[layout]
        if issubclass(layout.form.kind, tuple):
            return new_tuple(layout.form, list(map(self.build, layout.children)))
        self.containers.append(container := blank(layout.form))
        self.refill(container, layout)
        return container

    def refill(self, container: Any, branch: Branch) -> None:
        fill(container, branch.form, list(map(self.build, branch.children)))


def flatten(value: Any) -> tuple[list[Any], Any]:
    """Return a value's leaves and its layout."""
    layout = (flattener := Flattener()).layout(value)
    return flattener.leaves, layout


def unflatten(leaves: list[Any], layout: Layout) -> Any:
    return Builder(leaves).build(layout)


def leaf_names(layout: Layout, name: str) -> Iterator[str]:
    """Name each leaf, as Python would reach it."""
    if layout is None:
        yield name
    elif isinstance(layout, Branch):
        labels = [f"{name}[{key!r}]" for key in layout.form.keys]
        labels += [f"{name}.{attribute}" for attribute in layout.form.attributes]
        for child, label in zip(layout.children, labels, strict=True):
            yield from leaf_names(child, label)


def mapped(change: Callable[[list[Any]], Any], value: Any, kept: Sequence[Any] = ()) -> Any:
    """Return a nest whose leaves are ``change(leaves)``. Containers but for ``kept`` are copies."""
    flattener = Flattener(kept)
    layout = flattener.layout(value)
    return Builder(change(flattener.leaves), kept).build(layout)


def with_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return mapped(lambda leaves: [change(x) if torch.is_tensor(x) else x for x in leaves], value)


def cloned(value: Any) -> Any:
    """Return a nest with copies of its containers and tensors."""
    return with_tensors(lambda x: x.detach().clone(), value)


def is_plain(value: Any) -> bool:
    """Tell whether a value never changes, and is told from any other by its type and repr."""
    return isinstance(value, _PLAIN)


def check_leaves(leaves: list[Any], names: Iterable[str], allowed: tuple[type, ...]) -> None:
    """Refuse a leaf whose contents may change unseen."""
    for leaf, name in zip(leaves, names, strict=True):
        if not (is_plain(leaf) or isinstance(leaf, (type, *allowed))):
            raise ArgumentTypeError(
                f"{name} is a {type(leaf).__name__}; optimize expects tensors, numbers and text, "
                "or containers and Python objects that hold those"
            )


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
