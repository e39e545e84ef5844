"""Inventing calls from the example: with other values, and at the edges of each free axis."""

from collections.abc import Callable, Iterable, Iterator
from itertools import combinations, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim

from convtune.core import installation
from convtune.errors import ArgumentError
from convtune.interop import torch_internals
from convtune.torch.capture import nests
from convtune.torch.capture.signature import Signature, Sizes, sizes_of, summary

_SEARCHED = 1024  # sizes, for one that a graph admits
_TOGETHER = 6  # pairs or triples of axes, at most


class CallSequence(NamedTuple):
    """Consecutive calls, from the model's first state."""

    first: Any  # (args, kwargs)
    then: Sizes | None = None  # the sizes of the later calls, if they differ from the first's
    new_graphs: int = 10  # at most, for the states that the calls go through
    arrange: Callable[[list[Any]], list[Any]] = list  # changes the leaves of the first call

    def start(self) -> Any:
        """Return a copy of the first call."""
        return nests.mapped(self.arrange, nests.cloned(self.first))

    def after(self, call: Any, number: int) -> Any:
        """Return the next call. It keeps what the model has written to the arguments."""
        call = with_other_values(call, number)
        return resized(call, self.then) if self.then and not number else call


def in_other_order(leaves: list[Any]) -> list[Any]:
    """Make contiguous tensors channels-last, and all others contiguous."""

    def other(x: Tensor) -> Tensor:
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.is_contiguous() else x.contiguous()

    return [other(x) if _is_strided(x) and x.dim() > 2 else x for x in leaves]


def merged(leaves: list[Any]) -> list[Any]:
    """Give one tensor for all that have the same shape, dtype and device."""
    first: dict[Any, Tensor] = {}
    return [first.setdefault(summary(x), x) if _is_strided(x) else x for x in leaves]


def _is_strided(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided


def declared(model: nn.Module, call: Any, dynamic_shapes: Any) -> list[Any]:
    """Return the ``dynamic_shapes`` of each leaf of (args, kwargs): a tensor's is a dict by axis.

    They cannot reach into an object such as a cache, so there all axes are free.
    """
    leaves, layout = nests.flatten(call)
    free: list[Any] = [None] * len(leaves)
    if dynamic_shapes is None:
        return free
    numbered = nests.Builder(map(slice, range(len(leaves)))).build(layout)
    try:
        pairs = torch_internals.with_dynamic_shapes(model, call, numbered, dynamic_shapes)
    except Exception as error:
        text = installation.first_line(error)
        raise ArgumentError(f"dynamic_shapes does not fit the example inputs: {text}") from error
    for part, axes in pairs:
        for at in (number.stop for number in nests.flatten(part)[0]):
            if not isinstance(part, slice):
                free[at] = all_free(leaves[at]) if isinstance(leaves[at], Tensor) else None
            elif isinstance(leaves[at], Tensor):
                given = axes.items() if isinstance(axes, dict) else enumerate(axes or ())
                free[at] = {axis % leaves[at].dim(): dim for axis, dim in given if _varies(dim)}
            elif _varies(axes):
                free[at] = axes
    return [axes or None for axes in free]


def _varies(dim: Any) -> bool:
    return not (dim is None or type(dim) is int or dim == Dim.STATIC)


def all_free(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return dict.fromkeys(range(leaf.dim()), Dim.AUTO) or None
    return Dim.AUTO if type(leaf) is int else None


def free_axes(free: list[Any]) -> dict[tuple[int, int], Any]:
    """Return each free axis's ``Dim``, by its leaf and axis. An integer counts as an axis 0."""
    by_axis = ({0: axes} if axes and not isinstance(axes, dict) else axes or {} for axes in free)
    return {(at, axis): dim for at, axes in enumerate(by_axis) for axis, dim in axes.items()}


def with_other_values(value: Any, seed: int) -> Any:
    """Return a nest with new values, of the same range, in its floating-point tensors."""

    def other(x: Tensor) -> Tensor:
        if not (x.is_floating_point() and x.layout == torch.strided):
            return x
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        return x.clone().copy_(0.75 * x.roll(1) + 0.25 * noise.to(x))

    return nests.with_tensors(other, value)


def resized(value: Any, sizes: Sizes) -> Any:
    """Return a nest whose tensors are cut or repeated to these sizes."""

    def resize(x: Any, shape: tuple[int, ...]) -> Any:
        if not isinstance(x, Tensor):
            return shape[0] if shape else x
        if not x.numel():
            return x.new_zeros(shape)
        for axis, size in enumerate(shape):
            if size != x.shape[axis]:
                x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
        return x

    return nests.mapped(lambda leaves: map(resize, leaves, sizes), value)


class FreeSize:
    """One of a graph's free sizes, and with it the sizes that follow from it."""

    def __init__(self, signature: Signature, at: int, axis: int) -> None:
        self._signature = signature
        formula = torch_internals.formula(signature.symbolic[at][axis])
        self._symbols = torch_internals.example_values(signature.symbolic[at][axis])
        self.symbol = min(formula.free_symbols, key=str, default=None)
        self.size: int = self._symbols.get(self.symbol, 0)

    def at(self, size: int, others: Iterable[Any] = ()) -> Sizes:
        """Return all sizes, if this axis's symbol and the ``others`` have the given one."""
        values = self._symbols | dict.fromkeys((self.symbol, *others), size)
        formula, shapes = torch_internals.formula, self._signature.symbolic
        return [
            tuple(n if type(n) is int else int(formula(n).xreplace(values)) for n in shape)
            for shape in shapes
        ]

    def first_admitted(self, sizes: Iterable[int]) -> int | None:
        return next((size for size in sizes if self._signature.admits_sizes(self.at(size))), None)

    def edges(self) -> list[int]:
        """Return 1, the least admitted size and the one below it, and one above the example's."""
        least = self.first_admitted(range(1, min(self.size + 1, _SEARCHED))) or 1
        larger = self.first_admitted(range(self.size + 1, self.size + _SEARCHED))
        return sorted({1, least - 1, least, larger or 1} - {0, self.size})

    def is_wide(self) -> bool:
        """Tell whether the graph admits sizes that are far from the example's."""
        below, above = min(self.size // 2, _SEARCHED), 2 * self.size
        far = *range(2, below), *range(above, above + _SEARCHED)
        return self.symbol is not None and self.first_admitted(far) is not None


def edges(signature: Signature, leaves: list[Any], free: list[Any]) -> Iterator[Sizes]:
    """Yield the sizes to try."""
    example, dims = sizes_of(leaves), free_axes(free)
    found = [FreeSize(signature, *place) for place in signature.free if place in dims]
    axes = {axis.symbol: axis for axis in found if axis.symbol is not None}
    tried = [axis.at(size) for axis in axes.values() for size in axis.edges()]
    # Axes that are 1 together may need a graph that none of them needs alone.
    for count in sorted({2, 3, max(len(axes), 2)}):
        for symbols in islice(combinations(axes, count), _TOGETHER):
            sizes = axes[symbols[0]].at(1, symbols)
            tried += [] if signature.admits_sizes(sizes) else [sizes]
    for sizes in tried:
        moved = [(at, n) for at, n in dims if sizes[at][n] != example[at][n]]
        if all(sizes[at][n] >= (dims[at, n].min or 1) for at, n in moved):
            yield sizes[: len(leaves)]
    if ones := [(at, n) for at, n in dims if example[at][n] == 1]:
        # A graph for an example of size 1 may hold for no other size.
        yield [
            tuple(2 if (at, n) in ones else size for n, size in enumerate(s))
            for at, s in enumerate(example)
        ]


def extrapolated(before: Sizes, now: Sizes, leaves: list[Any]) -> Iterator[Sizes]:
    """Yield the sizes of later calls, if a state goes on changing as it has just done."""
    if before != now and list(map(len, before)) == list(map(len, now)):
        # A counter may be taken far, but a growing tensor would not fit in memory.
        grows = any(torch.is_tensor(x) and before[at] != now[at] for at, x in enumerate(leaves))
        for calls in (*range(_SEARCHED), *(() if grows else (2**n for n in range(10, 21)))):
            pairs = (zip(*both, strict=True) for both in zip(before, now, strict=True))
            sizes = [tuple(new + calls * (new - old) for old, new in pair) for pair in pairs]
            if min(size for shape in sizes for size in shape) < 0:
                return
            yield sizes
