"""Making the calls that show which graphs a model needs, and that those give its results."""

import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import set_stance

from convtune.core import installation
from convtune.errors import ArgumentError, ConvtuneError
from convtune.torch.capture import nests, trials
from convtune.torch.capture.agreement import Rounding, difference
from convtune.torch.capture.export import correct_orders, trace
from convtune.torch.capture.facade import Parameters
from convtune.torch.capture.signature import (
    Arrangement,
    FlatCall,
    Signature,
    Sizes,
    sizes_of,
    summary,
)
from convtune.torch.capture.subject import OTHER_WAYS, MoreState, Subject
from convtune.torch.capture.trials import CallSequence
from convtune.torch.capture.variant import Variant, choose
from convtune.torch.conversion import ConversionWarning
from convtune.torch.graph.constants import Filters

_MOST_CALLS = 40
_RESTARTS = 4
_DRAWS = 16  # calls that show whether NumPy's or Python's random numbers reach the result


class Rehearsal:
    """Finds a model's ``variants``, or raises an error that says why there are none."""

    def __init__(self, model: nn.Module, call: Any, dynamic_shapes: Any, cuda_graphs: Any) -> None:
        self._example, self._cuda_graphs = call, cuda_graphs
        self.parameters = Parameters.of(model, *call)
        self.positional = self.parameters.positional
        flat = FlatCall.of(call, {})
        self._leaves, self._names = flat.leaves, flat.names(self.positional)
        nests.check_leaves(self._leaves, self._names, (Tensor,))
        if any(isinstance(x, Tensor) and x.is_meta for x in self._leaves):
            raise ArgumentError("optimize needs real weights and inputs, not the meta device's")
        self._free = trials.declared(model, call, dynamic_shapes)
        self.subject = Subject(model)
        for _ in range(_RESTARTS):
            self.variants: list[Variant] = []
            self._filters: Filters = []
            with suppress(MoreState):
                self._try_all()
                return
        raise self._endless(list(self.subject.slots)[-1])

    def _try_all(self) -> None:
        self._try(CallSequence(self._example), is_example=True)
        edges = list(trials.edges(self.variants[0].signature, self._leaves, self._free))
        for sizes in edges:
            self._try_invented(CallSequence(trials.resized(self._example, sizes)))
        if self.subject.slots:  # the state may be a table that is made again for each new size
            for sizes in edges:
                self._try_invented(CallSequence(self._example, then=sizes))
        self._warn_of_fixed_axes()
        # A model can notice what a graph cannot: its inputs' strides, and that two are one tensor.
        by_order, apart = self._notices(trials.in_other_order), self._notices(trials.merged)
        self.arrangement = Arrangement.of(self._leaves, self._names, by_order, apart)
        if self._notices_defaults():
            self.parameters = self.parameters._replace(defaults={})

    def _notices_defaults(self) -> bool:
        """A decorator or a hook can tell an argument that is left out from its default."""
        if not (others := self.parameters.other_spellings(*self._example)):
            return False
        runs = [
            self._through_model(CallSequence(call), [None]) for call in (self._example, *others)
        ]
        results = [{"the result": run[0]["the result"]} for run in runs if run]
        return len(results) < len(runs) or any(difference(r, results[0]) for r in results[1:])

    def _notices(self, arrange: Callable[[list[Any]], list[Any]]) -> bool:
        own = nests.cloned(self._leaves)
        if not nests.are_same(arrange(own), own):
            try:
                self._try(CallSequence(self._example, new_graphs=0, arrange=arrange))
            except ArgumentError:
                return True
        return False

    def _try_invented(self, trial: CallSequence) -> None:
        """If the graphs that are made for such calls are wrong, refuse only such calls."""
        count = len(self.variants)
        try:
            self._try(trial)
        except ArgumentError:
            if len(self.variants) == count:
                raise
            del self.variants[count:]
            self._try(trial._replace(new_graphs=0))

    def _try(self, trial: CallSequence, is_example: bool = False) -> None:
        """Make consecutive calls through the graphs, then through the model, and compare them."""
        # The model runs first. It may reject an invented call, and it may fill caches that are out
        # of reach, such as an lru_cache, where a trace would leave tensors without data.
        plain: list[Sizes | None] = [None] * (2 if trial.then else 1)
        generators = _other_generators()
        if len(expected := self._through_model(trial, plain, must_run=is_example)) < len(plain):
            return
        made, count = [], len(self.variants)
        jumps: list[Sizes | None] = [None]
        failure: Exception | None = None
        with self._same_random_numbers():
            try:
                least, first = 2 if is_example else 1, expected[0]["the result"]
                for results in self._through_graphs(trial, jumps, least, first):
                    made.append(results)
            except MoreState:
                raise
            except ConvtuneError as error:
                # Without a graph for an invented call, only calls like it need be refused.
                is_needed = is_example and (not made or self.subject.slots)
                failure = error if is_needed else None
            except Exception as error:
                failure = self._refusal(trial, len(made), f"it raises {_described(error)}")
                failure.__cause__ = error
        if jumps != plain or len(self.variants) > count:
            expected = self._through_model(trial, jumps)
        if failure and len(expected) > len(made):  # an invented call may be wrong for the model too
            raise failure
        if generators != _other_generators():
            self._check_repeats(trial, jumps[:1], expected, _DRAWS)
        self._compare(trial, jumps, made, expected)

    def _through_graphs(
        self, trial: CallSequence, jumps: list[Any], least: int, expected: Any
    ) -> Iterator[Any]:
        """Call until the state is one that the graphs know, and will go on being so.

        Yield each result with its arguments. Before each further call, add to ``jumps`` the sizes
        to which the state is taken first, or None. ``expected`` is the model's first result.
        """
        state, count = self.subject.first_state(), len(self.variants)
        first = FlatCall.of(trial.first, state)
        start = dict(zip(first.names(self.positional), map(summary, first.leaves), strict=True))
        settled, call = 0, trial.start()
        for number in range(_MOST_CALLS):
            flat, known = FlatCall.of(call, state), len(self.variants)
            before = sizes_of(nests.flatten(state)[0])
            may_trace = known < count + trial.new_graphs
            variant = self._variant(flat, start, may_trace, None if number else expected)
            yield self._results(variant.run(flat, None, bool(state)), call)
            call = trial.after(call, number)
            settled = settled + 1 if len(self.variants) == known else 0
            may_grow = settled > 1 and not trial.then
            if jump := may_grow and self._first_unknown(call, state, before):
                state = trials.resized(state, jump)
            elif number + 1 >= least and (settled > 1 or not state):
                return
            jumps.append(jump or None)

    def _variant(
        self, call: FlatCall, start: dict[str, Any], may_trace: bool, expected: Any
    ) -> Variant:
        """Find or make a call's graph. A new one frees all that has changed since the start."""
        if self.variants:
            try:
                return choose(self.variants, call)
            except ConvtuneError as error:
                if not may_trace:
                    raise self._endless(str(error).split()[0]) from None
        names, free = call.names(self.positional), dict(zip(self._names, self._free, strict=True))
        shapes = [
            free.get(name) if summary(leaf) == start.get(name) else trials.all_free(leaf)
            for name, leaf in zip(names, call.leaves, strict=True)
        ]
        traced = trace(self.subject, call.leaves, call.layout, shapes)
        signature = Signature.of(traced, call, names)
        correct_orders(traced, call.leaves, expected)
        self.variants.append(Variant(traced, signature, self._filters, self._cuda_graphs))
        return self.variants[-1]

    def _first_unknown(self, call: Any, state: dict[str, Any], before: Sizes) -> Sizes | None:
        """Return the first sizes that a counting or growing state will reach, and no graph has."""
        flat, leaves = FlatCall.of(call, state), nests.flatten(state)[0]
        own = sizes_of(nests.flatten(call)[0])
        signatures = [v.signature for v in self.variants if v.signature.admits_but_for_sizes(flat)]
        for sizes in trials.extrapolated(before, sizes_of(leaves), leaves):
            if not any(signature.admits_sizes(own + sizes) for signature in signatures):
                return sizes
        return None

    def _through_model(
        self, trial: CallSequence, jumps: list[Any], must_run: bool = False
    ) -> list[Any]:
        """Return the results of consecutive calls, up to the first that the model rejects."""
        results: list[Any] = []
        slots, call = self.subject.slots, trial.start()
        with self._same_random_numbers(), self.subject.running(), set_stance("force_eager"):
            for number, jump in enumerate(jumps):
                if jump is not None:
                    state = trials.resized({name: slot.get() for name, slot in slots.items()}, jump)
                    for name, slot in slots.items():
                        slot.put(state[name])
                try:
                    results.append(self._results(self.subject.model(*call[0], **call[1]), call))
                except Exception as error:
                    if must_run and not results:
                        text = f"the model fails on the example inputs ({_described(error)})"
                        raise ArgumentError(text) from error
                    break
                call = trial.after(call, number)
        return results

    def _compare(
        self, trial: CallSequence, jumps: Any, made: list[Any], expected: list[Any]
    ) -> None:
        pairs = list(zip(made, expected, strict=False))
        if not any(difference(found, wanted) for found, wanted in pairs):
            return
        self._check_repeats(trial, jumps, expected, 1)
        disturbed = []
        for sign in (1, -1):  # the model may be one that magnifies rounding errors
            with Rounding(sign):
                disturbed.append(self._through_model(trial, jumps))
        for number, (found, wanted) in enumerate(pairs):
            others = [results[number] for results in disturbed if number < len(results)]
            if text := difference(found, wanted, others):
                raise self._refusal(trial, number, text)

    def _check_repeats(
        self, trial: CallSequence, jumps: Any, expected: list[Any], count: int
    ) -> None:
        for _ in range(count):
            for found, wanted in zip(self._through_model(trial, jumps), expected, strict=False):
                if text := difference(found, wanted):
                    raise ArgumentError(
                        f"the model's results do not repeat ({text}): it reads NumPy's or Python's "
                        "random numbers, a clock, an iterator or the like. Use PyTorch's random "
                        "numbers, pass such values as inputs, or use convtune.torch.convert(model)"
                    )

    def _results(self, result: Any, call: Any) -> Any:
        named = dict(zip(self.positional, call[0], strict=False)) | call[1]
        return nests.cloned({"the result": result} | named)

    @contextmanager
    def _same_random_numbers(self) -> Iterator[None]:
        """Rewind PyTorch's generators afterwards if the model draws. Other threads may draw too."""
        gpus = {x.get_device() for x in self._leaves if isinstance(x, Tensor) and x.is_cuda}
        generators = [torch.default_generator, *self.subject.snapshot.generators]
        generators += [torch.cuda.default_generators[index] for index in gpus]
        states = [generator.get_state() for generator in generators]
        try:
            yield
        finally:
            if self.subject.has_drawn or any(variant.draws_numbers for variant in self.variants):
                for generator, state in zip(generators, states, strict=True):
                    generator.set_state(state)

    def _warn_of_fixed_axes(self) -> None:
        wide = {
            (variant.signature.names[at], axis)
            for variant in self.variants
            for at, axis in variant.signature.free
            if trials.FreeSize(variant.signature, at, axis).is_wide()
        }
        fixed = [
            f"axis {axis} of {self._names[at]}"
            for (at, axis), dim in trials.free_axes(self._free).items()
            if dim.max is None and (self._names[at], axis) not in wide
        ]
        if fixed:
            message = (
                f"the model's code fixes {', '.join(fixed)} at or near the example's size, as a "
                "recurrent layer or len() does, so other sizes will be refused. For those, "
                f"optimize it again, or {OTHER_WAYS}"
            )
            warnings.warn(ConversionWarning(message), stacklevel=5)

    def _refusal(self, trial: CallSequence, number: int, text: str) -> ArgumentError:
        call = trial.after(trial.first, 0) if number else trial.first
        shapes = [tuple(x.shape) for x in nests.flatten(call)[0] if isinstance(x, Tensor)]
        return ArgumentError(
            f"the captured graph is not the same model: in call {number + 1} on inputs of shapes "
            f"{shapes}, {text}. Use convtune.torch.convert(model), or optimize its submodules one "
            "by one"
        )

    def _endless(self, name: str) -> ArgumentError:
        return ArgumentError(
            f"the model changes {name} in a new way at every call, which a graph cannot follow; "
            f"keep such state in a tensor or an integer, return what you collect, or {OTHER_WAYS}"
        )


def _other_generators() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {installation.first_line(error)}"
