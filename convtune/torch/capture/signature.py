"""The calls for which a graph gives the model's results."""

import functools
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convtune.errors import ArgumentError, ArgumentTypeError, ConvtuneError
from convtune.interop import torch_internals
from convtune.torch.capture import nests
from convtune.torch.capture.export import Traced
from convtune.torch.graph.layout import order_of

AGAIN = "optimize the model again with such an example"

Sizes = list[tuple[Any, ...]]  # for each leaf: a tensor's shape, an integer alone, or nothing


class FlatCall(NamedTuple):
    """The flat form of (args, kwargs, state)."""

    leaves: list[Any]
    layout: Any
    containers: list[Any]

    @classmethod
    def of(cls, arguments: tuple[Any, Any], state: dict[str, Any]) -> "FlatCall":
        """``arguments`` are the positional ones and those by keyword."""
        args, kwargs = arguments
        # The usual call needs no walk, which would be 1% of a small network's time.
        if type(args) is tuple and not (kwargs or state) and all(type(x) is Tensor for x in args):
            return cls(list(args), _layout_of_tensors(len(args)), [kwargs, state])
        flattener = nests.Flattener()
        layout = flattener.layout((*arguments, state))
        return cls(flattener.leaves, layout, flattener.containers)

    def names(self, positional: list[str]) -> list[str]:
        """Name each leaf, given the names of the positional arguments."""
        args, kwargs, state = self.layout.children
        names = *positional, *kwargs.form.keys, *state.form.keys
        parts = zip(args.children + kwargs.children + state.children, names, strict=True)
        return [leaf for part, name in parts for leaf in nests.leaf_names(part, name)]


@functools.cache
def _layout_of_tensors(count: int) -> Any:
    return nests.flatten(((None,) * count, {}, {}))[1]


def sizes_of(leaves: list[Any]) -> Sizes:
    integers = (int, torch.SymInt)
    return [
        tuple(x.shape) if isinstance(x, Tensor) else (x,) * (type(x) in integers) for x in leaves
    ]


def summary(leaf: Any) -> Any:
    """Return all about a leaf that can decide which graph serves it."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device, leaf.layout
    return (type(leaf), repr(leaf)) if nests.is_plain(leaf) else id(leaf)


def autocast_of(devices: list[str]) -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None for d in devices
    )


class Signature:
    """Its ``terms`` are plain data, and are part of a saved module."""

    symbolic: Sizes  # the sizes as the trace had them. Only ``of`` sets this

    def __init__(self, terms: dict[str, Any]) -> None:
        self.terms, self._layout, self.names = terms, terms["layout"], terms["names"]
        # Each leaf is ("tensor", dtype, device, layout), ("integer",) or ("value", the value).
        self._expected = terms["leaves"]
        self.sizes: Sizes = terms["sizes"]  # None stands for a free size
        self.free = _free(self.sizes)
        self._conditions = [
            (text, compile(text, "<sizes>", "eval")) for text in terms["conditions"]
        ]
        self._functions = torch_internals.condition_functions() if self._conditions else {}
        autocast = {device.type: dtype for device, dtype in terms["autocast"]}
        self.devices = sorted(filter(torch.amp.is_autocast_available, autocast))
        self._autocast = tuple(map(autocast.get, self.devices))

    @classmethod
    def of(cls, traced: Traced, call: FlatCall, names: list[str]) -> "Signature":
        leaves = list(call.leaves)
        inputs = traced.module.graph.find_nodes(op="placeholder")
        for at, node in zip(traced.places, inputs, strict=True):
            leaves[at] = node.meta["val"]
        symbolic = sizes_of(leaves)
        sizes = [tuple(n if type(n) is int else None for n in shape) for shape in symbolic]
        conditions = torch_internals.size_conditions([symbolic[at][n] for at, n in _free(sizes)])
        devices = {x.device for x in call.leaves if isinstance(x, Tensor)} or {torch.device("cpu")}
        casting = [device for device in devices if torch.amp.is_autocast_available(device.type)]
        autocast = [(device, *autocast_of([device.type])) for device in casting]
        terms = {"layout": call.layout, "names": names, "leaves": list(map(_expectation, leaves))}
        signature = cls(terms | {"sizes": sizes, "conditions": conditions, "autocast": autocast})
        signature.symbolic = symbolic
        return signature

    def objection(self, call: FlatCall) -> tuple[int, ConvtuneError] | None:
        """Return how many tests a call passes and the error of the next, or None if all pass."""
        errors = chain(self._form_errors(call), self._size_errors(sizes_of(call.leaves)))
        return next(((passed, error) for passed, error in enumerate(errors) if error), None)

    def admits_but_for_sizes(self, call: FlatCall) -> bool:
        return not any(self._form_errors(call))

    def admits_sizes(self, sizes: Sizes) -> bool:
        return not any(self._size_errors(sizes))

    def _form_errors(self, call: FlatCall) -> Iterator[ConvtuneError | None]:
        """Yield an error or None for each test. A test assumes that those before it passed."""
        (*given, state), (*expected, old) = call.layout.children, self._layout.children
        yield None if given == expected else _arguments_error(given, expected)
        parts = zip(state.form.keys, state.children, old.children, strict=True)
        name = next((name for name, now, before in parts if now != before), None)
        yield name and ArgumentError(f"{name} has a structure that was not captured")
        yield _autocast_error(autocast_of(self.devices), self._autocast)
        yield from map(_leaf_error, call.leaves, self._expected, self.sizes, self.names)

    def _size_errors(self, sizes: Sizes) -> Iterator[ConvtuneError | None]:
        yield next(filter(None, map(_shape_error, self.names, sizes, self.sizes)), None)
        values = {str(n): sizes[at][axis] for n, (at, axis) in enumerate(self.free)}
        for text, condition in self._conditions:
            with suppress(ZeroDivisionError):
                if eval(condition, self._functions, {"L": values}):
                    continue
            yield self._condition_error(text, values)

    def _condition_error(self, condition: str, values: dict[str, int]) -> ArgumentError:
        def label(found: re.Match[str]) -> str:
            at, axis = self.free[int(found[1])]
            place = f".shape[{axis}]" if self._expected[at][0] == "tensor" else ""
            return f"{self.names[at]}{place}"

        pattern = re.compile(r"L\['(\d+)'\]")
        facts = {f"{label(size)} is {values[size[1]]}": 0 for size in pattern.finditer(condition)}
        return ArgumentError(
            f"{' and '.join(facts)}, but what was captured holds only if "
            f"{pattern.sub(label, condition)}. If that is your own bound, widen dynamic_shapes; "
            f"otherwise the model's code depends on it, so {AGAIN}"
        )


def _free(sizes: Sizes) -> list[tuple[int, int]]:
    """Return the leaf and the axis of each size that may vary."""
    return [
        (at, n) for at, shape in enumerate(sizes) for n, size in enumerate(shape) if size is None
    ]


def _expectation(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return "tensor", *summary(leaf)[1:]
    return ("integer",) if isinstance(leaf, torch.SymInt) else ("value", leaf)


class Arrangement(NamedTuple):
    """Refuses calls that differ from the example in a way that only the model would notice."""

    names: list[str]
    orders: dict[int, tuple[int, ...]]  # of the leaves whose order in memory matters
    apart: list[int]  # the leaves that must be different tensors

    @classmethod
    def of(cls, leaves: list[Any], names: list[str], by_order: bool, apart: bool) -> "Arrangement":
        """The results may depend on the inputs' order in memory, or on their being apart."""
        tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        orders = {at: order_of(leaves[at]) for at in tensors if by_order}
        return cls(names, orders, tensors if apart else [])

    def check(self, leaves: list[Any]) -> None:
        for at, order in self.orders.items():
            if not leaves[at].permute(order).is_contiguous():
                raise ArgumentError(
                    f"the model's results depend on the strides of {self.names[at]}, and they are "
                    "not the example's; give it the example's memory format, as with .contiguous()"
                )
        if self.apart and len({id(leaves[at]) for at in self.apart}) < len(self.apart):
            raise ArgumentError(
                "one tensor is given twice, which the model notices; pass a .clone() of it, or use "
                "convtune.torch.convert(model)"
            )


def _arguments_error(given: Any, expected: Any) -> ArgumentError:
    return ArgumentError(
        f"the arguments are not arranged as the example inputs were: {_outline(*given)}, where "
        f"the example had {_outline(*expected)}; pass the same, or {AGAIN}"
    )


def _outline(args: Any, kwargs: Any) -> str:
    """Describe the layouts of a call's arguments, such as ``(_, list[_, _], mask=_)``."""

    def items(branch: Any) -> list[str]:
        keys = [*branch.form.keys, *branch.form.attributes]
        pairs = zip(keys, branch.children, strict=True)
        return [f"{key}=" * (type(key) is str) + item(child) for key, child in pairs]

    def item(layout: Any) -> str:
        if not isinstance(layout, nests.Branch):
            return "_"
        return f"{layout.form.kind.__name__}[{', '.join(items(layout))}]"

    return f"({', '.join(items(args) + items(kwargs)):.300})"


def _autocast_error(now: tuple[Any, ...], before: tuple[Any, ...]) -> ArgumentError | None:
    if now == before:
        return None
    first, second = (next(filter(None, each), "off") for each in (now, before))
    return ArgumentError(
        f"autocast is {first}, but was {second} for the example; call optimize and the optimized "
        "module under the same torch.autocast"
    )


def _leaf_error(leaf: Any, expectation: Any, sizes: Any, name: str) -> ConvtuneError | None:
    kind, *expected = expectation
    if kind != "tensor":
        if type(leaf) is int if kind == "integer" else summary(leaf) == summary(expected[0]):
            return None
        found = "a tensor" if isinstance(leaf, Tensor) else f"{leaf!r:.60}"
        example = repr(expected[0]) if expected else "an integer"
        return ArgumentError(f"{name} is {found}, but the example was {example}; {AGAIN}")
    if not isinstance(leaf, Tensor):
        return ArgumentTypeError(f"{name} is a {type(leaf).__name__}; expected a tensor")
    if (given := list(summary(leaf)[1:])) != expected:
        kinds = f"{name} is {_kind(*given)}, but the example was {_kind(*expected)}"
        return ArgumentError(f"{kinds}; convert it, or {AGAIN}")
    return None if leaf.dim() == len(sizes) else _shape_error(name, leaf.shape, sizes)


def _kind(dtype: torch.dtype, device: torch.device, layout: torch.layout) -> str:
    return f"{dtype} on {device}{', sparse' * (layout != torch.strided)}"


def _shape_error(name: str, found: Any, expected: Any) -> ArgumentError | None:
    pairs = zip(found, expected, strict=True)
    if len(found) == len(expected) and all(type(b) is not int or a == b for a, b in pairs):
        return None
    sizes = ", ".join(str(size) if type(size) is int else "any" for size in expected)
    return ArgumentError(
        f"{name} has shape {tuple(found)}; expected ({sizes}). To let an axis vary, give optimize "
        "dynamic_shapes, such as ({0: torch.export.Dim.AUTO},). Where optimize has warned that the "
        f"model fixes the axis, {AGAIN}"
    )
