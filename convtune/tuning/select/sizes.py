"""Choosing quickly for a layer whose input sizes keep changing, where no search is to run.

After a layer's first miss, this remembers at which sizes the cache has it, so that any other size
is known to miss without a look-up. On a CPU, sizes of one *class* also share their choice: those
with the same batch, whose counts of cells lie between the same powers of two.
"""

import functools
from collections.abc import Hashable
from dataclasses import replace
from itertools import takewhile
from math import prod

from convtune.backends.base import Candidate
from convtune.cache import tiers
from convtune.core.problem import Problem, Shape
from convtune.errors import UnsupportedError
from convtune.tuning.choice import MUCH_SLOWER
from convtune.tuning.select import lookup, nearest
from convtune.tuning.select.selection import Query, Selection, is_much_slower

_MOST_LAYERS = 1024
_NONE = frozenset[str]()  # of the candidates are rejected for a problem that has no entry


class _Layer:
    """What is known of one layer, for as long as the cache does not change."""

    def __init__(self) -> None:
        self.has_missed = False
        # The cache's stamp, the sizes that it has (None if too many to list), and for each class a
        # choice with its estimated seconds for one multiplication.
        self.known: tuple[Hashable, set[Shape] | None, dict[Shape, tuple[Selection, float]]]
        self.known = None, None, {}


class NewSizes:
    """Any thread may use this. Two threads may both make a choice, and one is remembered."""

    def __init__(self) -> None:
        self._layers = functools.lru_cache(_MOST_LAYERS)(lambda *key: _Layer())
        # For each frozen layer, the forms into which its choices so far pack its filter.
        self._packings = functools.lru_cache(_MOST_LAYERS)(lambda *key: set[Hashable]())

    def note_packing(self, query: Query, selection: Selection) -> None:
        if query.problem.frozen:
            self._packings(_any_size(query.problem)).add(selection.candidate.packing)

    def after_miss(self, query: Query, changes: int) -> Selection:
        """Choose for a problem that is not in the cache, which has changed ``changes`` times."""
        self._layer(query).has_missed = True
        if selection := self.if_sure_to_miss(query, changes):
            return selection
        selection = lookup.untuned(query)
        return self._prepared(query, selection, False) if _may_adapt(query) else selection

    def if_sure_to_miss(self, query: Query, changes: int) -> Selection | None:
        """Choose, if the layer has missed before, and the cache has no entry of this size."""
        layer, (_, problem, settings) = self._layer(query), query
        if not layer.has_missed:
            return None
        stamp = tiers.open_store(settings.cache_dir).stamp(), changes
        old, stored, classes = layer.known
        if old != stamp or stored is None:
            stored, is_whole = nearest.stored_sizes(query)
            classes = classes if old == stamp else {}
            layer.known = stamp, stored if is_whole else None, classes
        if problem.x in stored:
            return None
        if not _may_adapt(query):
            return lookup.without_entry(query, _NONE)
        key = problem.x[0], prod(problem.x[2:]).bit_length()
        if key in classes and (selection := self._like(query, *classes[key])):
            return selection
        selection = self._prepared(query, lookup.without_entry(query, _NONE), True)
        if estimate := selection.candidate.estimate:
            classes[key] = replace(selection), estimate / problem.multiplications
        return selection

    def _layer(self, query: Query) -> _Layer:
        return self._layers(query.backend, _any_size(query.problem), query.settings)

    def _like(self, query: Query, other: Selection, rate: float) -> Selection | None:
        """Take another size's choice, unless it suits this size much less, or packs anew."""
        backend, problem, _ = query
        try:
            candidate = backend.build(problem, other.candidate.name)
        except UnsupportedError:
            return None
        is_slow = (candidate.estimate or 0) > MUCH_SLOWER * rate * problem.multiplications
        repacks = problem.frozen and candidate.packing != other.candidate.packing
        if is_slow or repacks or candidate.workspace > query.limit:
            return None
        ranking = functools.partial(query.heuristic, _NONE)
        return Selection(candidate, other.source, ranking, measurements=other.measurements)

    def _prepared(self, query: Query, selection: Selection, is_new_size: bool) -> Selection:
        """Prefer a candidate whose filter is packed already, and that has no code to generate."""
        chosen = selection.candidate
        packings = self._packings(_any_size(query.problem)) if query.problem.frozen else ()

        def is_quick(candidate: Candidate) -> bool:
            return not (is_new_size and candidate.setup)

        def is_ready(candidate: Candidate) -> bool:
            return is_quick(candidate) and (not packings or candidate.packing in packings)

        if chosen.estimate is None or selection.ranking is None or is_ready(chosen):
            return selection
        others = [] if not is_quick(chosen) else [chosen]
        for other in takewhile(
            lambda c: not is_much_slower(c, chosen), selection.ranking(query.limit)
        ):
            if is_ready(other):
                return replace(selection, candidate=other)
            others += [other] * is_quick(other)
        return replace(selection, candidate=others[0]) if others else selection


def _any_size(problem: Problem) -> tuple[object, ...]:
    """Return a problem's fields without ``x``."""
    return problem[:1] + problem[2:]


def _may_adapt(query: Query) -> bool:
    """Tell whether a choice may depend on the calls before it."""
    return query.settings.borrows and not query.settings.deterministic
