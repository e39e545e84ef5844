"""One graph of a model, ready to serve the calls that its signature admits."""

from collections.abc import Hashable
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from convtune.errors import ArgumentError
from convtune.interop import torch_internals
from convtune.torch.capture import functional, listing, nests
from convtune.torch.capture.export import OutputMap, Traced
from convtune.torch.capture.signature import FlatCall, Signature
from convtune.torch.graph.constants import Filters
from convtune.torch.graph.cuda_graphs import CudaGraphs, replayable_on
from convtune.torch.graph.nodes import draws_numbers
from convtune.torch.graph.program import Program


class Variant:
    def __init__(
        self, traced: Traced, signature: Signature, filters: Filters, cuda_graphs: bool | None
    ) -> None:
        graph = traced.module.graph
        # All that is needed to make the variant again, taken before the program rewrites the graph.
        self.source = {
            "graph": listing.listed(traced.module),
            "places": traced.places,
            "outcome": traced.outcome._asdict(),
            "signature": signature.terms,
        }
        self.signature, self._places, self._outcome = signature, traced.places, traced.outcome
        self.draws_numbers = any(map(draws_numbers, graph.nodes))
        targets = {node.args[0] for node in functional.writes(graph)}
        inputs = zip(self._places, graph.find_nodes(op="placeholder"), strict=True)
        self._written = {at for at, node in inputs if node in targets}
        with torch_internals.without_autocast():
            self.program = Program(traced.module, filters)
        index = replayable_on(graph) if cuda_graphs is not False and self.program.steps else None
        self._graphs = None if index is None else CudaGraphs(self.program, index, bool(cuda_graphs))

    @classmethod
    def restored(cls, source: Any, filters: Filters, cuda_graphs: bool | None) -> "Variant":
        module, outcome = listing.graph_module(source["graph"]), OutputMap(**source["outcome"])
        traced = Traced(module, source["places"], outcome)
        return cls(traced, Signature(source["signature"]), filters, cuda_graphs)

    def run(self, call: FlatCall, key: Hashable | None, has_state: bool) -> Any:
        """Make a call, whose summary is ``key``. Without a key, only rehearse it."""
        leaves, outcome = call.leaves, self._outcome
        if self.signature.free and torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise ArgumentError(
                "torch.jit.trace would fix the free sizes of an optimized module, and give wrong "
                "results at other sizes; trace the model, or optimize it without dynamic_shapes"
            )
        if self._written:
            self._check_apart(leaves)
        inputs = [leaves[at] for at in self._places]
        with torch_internals.without_autocast():  # the graph already has the example's casts
            if key is None:
                outputs = self.program.rehearse(*inputs)
            elif self._graphs is None:
                outputs = self.program(*inputs)
            else:
                outputs = self._graphs(inputs, key)
        values = [*leaves, *outcome.constants, *outputs]
        picked = [values[at] for at in outcome.picks]
        if has_state:  # a later call may write to what the result shares with the state
            picked[: outcome.result_leaves] = nests.cloned(picked[: outcome.result_leaves])
        builder = nests.Builder(picked, call.containers)
        result = builder.build(outcome.layout)
        for number, branch in outcome.refills:
            builder.refill(call.containers[number], branch)
        return result

    def _check_apart(self, leaves: list[Any]) -> None:
        """The graph reads all its inputs before it writes to any, and the model does not."""
        places = [at for at in self._places if isinstance(leaves[at], Tensor)]
        for pair in combinations(places, 2):
            if not self._written.isdisjoint(pair) and _overlap(*(leaves[at] for at in pair)):
                first, second = (self.signature.names[at] for at in pair)
                raise ArgumentError(
                    f"{first} and {second} share memory, and the model writes to one of them; "
                    "give each its own, as with .clone()"
                )


def _overlap(a: Tensor, b: Tensor) -> bool:
    if not (torch_internals.aliases(a, b) and a.numel() and b.numel()):
        return False
    (start, end), (other_start, other_end) = _extent(a), _extent(b)
    return start < other_end and other_start < end


def _extent(x: Tensor) -> tuple[int, int]:
    """Return the first byte of a tensor in its storage, and the byte after its last."""
    span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    first = int(x.storage_offset())
    return first * x.itemsize, (first + span) * x.itemsize


def choose(variants: list[Variant], call: FlatCall) -> Variant:
    """Return the first variant that serves a call, or raise the objection of the nearest."""
    objections = []
    for variant in variants:
        if (objection := variant.signature.objection(call)) is None:
            return variant
        objections.append(objection)
    raise max(objections, key=lambda objection: objection[0])[1]
