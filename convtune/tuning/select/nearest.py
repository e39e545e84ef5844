"""Borrowing the choice of a similar problem: the same layer at another size or in another setup."""

import functools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import log, prod
from typing import NamedTuple

from convtune.cache import tiers
from convtune.cache.entry import Environment, Search, parts_of_key
from convtune.cache.fit import differences
from convtune.cache.similar import EACH_SIDE
from convtune.core.problem import Shape
from convtune.errors import TuningError
from convtune.tuning.choice import UNLIMITED, choose, eligible
from convtune.tuning.select.selection import (
    Query,
    Selection,
    is_much_slower,
)

_FARTHEST = log(4)  # the heuristic is a better guide than an input over 4 times larger or smaller
_MOST_TRIED = 4
_WORTH_CHECKING = 5e-4  # seconds. For a quicker call, asking the heuristic costs more than it wins
_DIVISION = re.compile(r"(tile|threads)=[\dx]+")  # the parts of a name that depend on the threads


class Donor(NamedTuple):
    """A stored entry that may lend its choice. Donors sort from the best to the worst."""

    other_threads: bool
    other_cells: bool
    distance: float
    other_versions: bool
    smaller: bool  # of two equally near batches, the larger is the safer guide
    key: str


def borrowed(query: Query, rejected: frozenset[str]) -> Selection | None:
    """Choose from a similar problem's search, among the candidates that can run this problem."""
    for donor in sorted(_donors(query))[:_MOST_TRIED]:
        entry = tiers.lookup(donor.key, query.settings) or query.stored.blank
        choose_from = _same_method if donor.other_threads else Query.from_search
        choices = (choose_from(query, s, entry.rejected | rejected) for s in entry.searches)
        if selection := next(filter(None, choices), None):
            if donor.other_cells and (selection.candidate.estimate or 0) > _WORTH_CHECKING:
                with suppress(TuningError):  # the settings may leave the heuristic nothing
                    heuristic = query.by_heuristic(rejected)
                    if is_much_slower(selection.candidate, heuristic.candidate):
                        return heuristic
            return replace(selection, source="nearest")
    return None


def stored_sizes(query: Query) -> tuple[set[Shape], bool]:
    """Return the nearest shapes of x at which a layer has entries, and whether those are all."""
    groups = [keys for _, keys in _similar(query)]
    is_whole = all(len(keys) < EACH_SIDE for keys in groups)
    return {_input_shape(key) for keys in groups for key in keys}, is_whole


def _similar(query: Query) -> Iterator[tuple[frozenset[str], set[str]]]:
    """Yield the keys of this layer, with or without its epilogue, on the same hardware.

    They come in groups, each with the fields in which its environment differs from ours.
    """
    own, settings = query.stored.blank, query.settings
    for environment in tiers.environments(settings):
        differing = _differing(own.environment, environment)
        if "device" not in differing and "multiprocessors" not in differing:
            for form in query.problem.with_simpler_forms():
                wanted = own._replace(environment=environment, problem=form.key).key
                yield differing, tiers.similar_keys(wanted, settings)


def _donors(query: Query) -> Iterator[Donor]:
    own = query.problem.x
    for differing, keys in _similar(query):
        for key in keys:
            x = _input_shape(key)
            other_cells = x[1:] != own[1:]
            ratio = abs(log(prod(x) / prod(own))) if x else float("inf")
            if not other_cells or ratio <= _FARTHEST:
                distance = ratio if other_cells else abs(x[0] - own[0])
                yield Donor(
                    "threads" in differing, other_cells, distance, bool(differing), x < own, key
                )


@functools.lru_cache(256)
def _differing(ours: Environment, theirs: Environment) -> frozenset[str]:
    return frozenset(differences(dict(ours), dict(theirs)))


@functools.lru_cache(1024)
def _input_shape(key: str) -> Shape:
    """Return the shape of x in a key, or an empty shape if the key is damaged."""
    match = re.match(r"x=((?:[1-9][0-9]{0,17}x){1,4}[1-9][0-9]{0,17}) ", parts_of_key(key)[2])
    return tuple(map(int, re.findall("[0-9]+", match[1]))) if match else ()


def _same_method(query: Query, search: Search, rejected: frozenset[str]) -> Selection | None:
    """Take the method that won at another thread count, with the heuristic's split of the work."""
    if not (table := eligible(search, rejected, query.settings, UNLIMITED)):
        return None
    method = _DIVISION.sub("", choose(table, query.settings.tolerance).algorithm)
    names = {offer.name for offer in query.backend.offers(query.problem, "normal", UNLIMITED)}
    others = {name for name in names if _DIVISION.sub("", name) != method}
    if names - others - rejected:
        with suppress(TuningError):
            # If this method cannot run after all, any other may take its place.
            ranking = functools.partial(query.heuristic, rejected)
            return replace(query.by_heuristic(rejected | others), ranking=ranking)
    return None
