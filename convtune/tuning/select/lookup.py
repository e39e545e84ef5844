"""Choosing an algorithm from the cache, and what to run instead after a miss."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import tee

from convtune.cache.entry import Entry
from convtune.config import Settings
from convtune.core.exclusion import is_removed
from convtune.tuning.choice import eligible
from convtune.tuning.select.nearest import borrowed
from convtune.tuning.select.selection import Query, Selection, is_much_slower
from convtune.tuning.select.versions import Found, in_full


def cached(query: Query, lenient: bool) -> Selection | None:
    """Return the cache's choice, if it has one. ``lenient`` is for a caller who will not tune."""
    found, again = tee(query.stored.searches(lenient))
    if (selection := _first_usable(query, found)) or not lenient:
        return selection
    # If a search has only algorithms that no longer exist, count the heuristic's choice as a hit.
    for entry, search in again:
        table = eligible(search, entry.rejected, query.settings, query.limit)
        if any(is_removed(m.algorithm) for m in table):
            return replace(query.by_heuristic(entry.rejected), source="cache", old=True)
    return None


def before_search(query: Query) -> tuple[Entry, Selection | None]:
    """Reread the cache. Return the entry that a search would start from, and the stored choice."""
    own = query.stored.entry(refresh=True)
    found = query.stored.ranked(own, in_full(query.settings), lenient=False)
    return query.stored.with_rejections(own), _first_usable(query, found)


def needs_search(query: Query, selection: Selection) -> bool:
    """Tell whether a call that may tune should do so, although the cache has a choice."""
    if selection.outdated or not (selection.old and selection.candidate.estimate):
        return selection.outdated
    best = next(query.heuristic(frozenset()), None)
    return best is not None and is_much_slower(selection.candidate, best)


def from_entry(query: Query, entry: Entry) -> Selection | None:
    """Choose from the widest search that covers the settings and has a usable candidate."""
    choices = (
        query.from_search(s, entry.rejected) for s in entry.covering(in_full(query.settings))
    )
    return next(filter(None, choices), None)


def untuned(query: Query) -> Selection:
    """Choose after a miss: from a narrower search, from a similar problem, or by the heuristic."""
    stored, problem = query.stored, query.problem
    forms = [stored._replace(problem=form) for form in dict.fromkeys([problem, problem.bare])]
    entries = [form.with_rejections(form.entry()) for form in forms]
    selection = _first_usable(query, stored.ranked(entries[0], Settings(), lenient=True))
    rejected = frozenset(name for entry in entries for name in entry.rejected)
    return selection or without_entry(query, rejected)


def without_entry(query: Query, rejected: frozenset[str]) -> Selection:
    selection = borrowed(query, rejected) if query.settings.borrows else None
    return selection or query.by_heuristic(rejected)


def _first_usable(query: Query, found: Iterable[Found]) -> Selection | None:
    for entry, search in found:
        if selection := query.from_search(search, entry.rejected):
            selection.old = query.stored.is_old(entry, search)
            return selection
    return None
