"""The tuner: it finds each problem's algorithm in memory, in the cache, or by a search."""

import functools
import operator
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from convtune import config
from convtune.backends.base import Backend
from convtune.cache import tiers
from convtune.cache.entry import Entry, Searched, with_search
from convtune.config import OFF, Settings
from convtune.core.forking import after_fork
from convtune.core.interrupts import if_free
from convtune.core.measurement import Measurement
from convtune.core.notices import warn_once
from convtune.core.problem import Problem
from convtune.core.recording import record
from convtune.core.tables import WeakValues
from convtune.counters import Counters, Stats
from convtune.errors import CacheMissError, TuningWarning
from convtune.tuning import announcements
from convtune.tuning.search import claims
from convtune.tuning.search.gradual import Gradual
from convtune.tuning.select import lookup
from convtune.tuning.select.misses import cause_of_miss
from convtune.tuning.select.selection import Empty, Query, Selection, cache_folder
from convtune.tuning.select.sizes import NewSizes
from convtune.tuning.select.versions import in_full
from convtune.tuning.steps import Stepwise

MOST_PLANS = 2048
_STORING_SECONDS = 0.01


class _FirstChoice(NamedTuple):
    """A deterministic call's choice by name, so that keeping it holds no device's resources."""

    algorithm: str
    source: str
    measurements: tuple[Measurement, ...]


class Tuner:
    """All that a process remembers about its convolutions: plans, choices and counts."""

    def __init__(self) -> None:
        self.counters = Counters()
        # ``plans(make, *signature)`` returns ``make(*signature)``, and remembers the result.
        self.plans: Any = functools.lru_cache(MOST_PLANS)(operator.call)
        # A choice lives only while a plan uses it, so MOST_PLANS bounds the choices too.
        self.choices: WeakValues[Query, Selection] = WeakValues()
        # Each deterministic call's first choice. It outlives the plan, so that the bits repeat.
        self._first_choices: dict[Query, _FirstChoice] = {}
        self._sizes = NewSizes()
        self._changes = 0  # the calls of ``forget`` so far
        self.on_forget: list[Callable[[], None]] = []  # these drop copies of retired choices
        self._choosing = threading.RLock()  # held to add or retire a choice
        self._turns: dict[str, threading.RLock] = {}
        self._delay = announcements.Delay()
        self._gradual = functools.cache(lambda backend: Gradual(self._tune_in_steps))

    def after_fork(self) -> None:
        """A forked child has none of the threads that held a lock or were taking a step."""
        self._turns.clear()
        self._choosing = threading.RLock()
        if self._gradual.cache_info().currsize:
            sizes = self._sizes  # it knows which packed filters the child shares with its parent
            self.reset()
            self._sizes = sizes
        self.counters.lock = threading.Lock()

    def reset(self) -> None:
        """Forget every plan and choice, as a new process would."""
        self.forget()
        self.plans.cache_clear()
        self._sizes = NewSizes()
        self._delay = announcements.Delay()
        self._gradual.cache_clear()

    def forget(self, problem: Problem | None = None, unasked: bool = False) -> None:
        """Make plans choose again: all plans, or those that a new entry for ``problem`` affects.

        ``unasked`` marks a change that the program did not request: a shared source that came late,
        or the search of a call that missed. Deterministic calls then keep their algorithms.
        """
        with self._choosing:
            self._changes += 1
            for query in () if unasked else list(self._first_choices):
                if problem is None or query.problem.w == problem.w:
                    del self._first_choices[query]
            for query, selection in self.choices.items():
                # A problem may borrow the entry of any other problem with the same filter.
                if problem is None or query.problem.w == problem.w:
                    selection.retire()
            for drop in self.on_forget:
                drop()

    def select(self, backend: Backend, problem: Problem, settings: Settings) -> Selection:
        """Return the choice for one call, and count that call as a hit or a miss."""
        # A user's Plan keeps the settings that it was made with, so check the current ones too.
        if settings.tunes_gradually and not config.current().deterministic:
            self._take_step(backend)
        selection = self.choices.get(query := Query(backend, problem, settings))
        if selection is not None and selection.resume():
            selection.source = "cache" if selection.source == "tuned" else selection.source
            selection.count_call()
            return selection
        if problem.empty:
            return Selection(Empty(backend, problem), "heuristic")
        if settings.record not in (None, OFF):
            record(str(settings.record), problem)
        return self._choose(query)

    def _choose(self, query: Query) -> Selection:
        """Make a new choice, and remember it for later calls."""
        changes, capturing, settings = self._changes, query.backend.capturing(), query.settings
        selection = (self._repeat if settings.deterministic else self._find)(query, capturing)
        self._sizes.note_packing(query, selection)
        is_tuned = selection.source in ("cache", "tuned")
        if is_tuned and selection.disturbed:
            announcements.serving_disturbed(query.problem)
        selection.count_call = self.counters.hit if is_tuned else self.counters.miss
        if settings.tunes_gradually:
            measured = selection.fastest.time if is_tuned and selection.fastest else None
            selection.book = self._gradual(query.backend).meter(query, measured)
            selection.is_final = functools.partial(self._gradual(query.backend).has_finished, query)
        with self._choosing:
            if other := self.choices.get(query):  # another thread's, which ``forget`` would miss
                other.retire()
            self.choices[query] = selection
            # Choose again at the next call if the cache changed meanwhile, or if a capture kept
            # this call from tuning.
            is_outdated = self._changes != changes and selection.source != "tuned"
            if is_outdated or (capturing and settings.tunes_on_miss):
                selection.retire()
        return selection

    def tune(self, query: Query, retune: bool = False, renew: bool = False) -> Selection:
        """Search and store, unless another thread or process has done so while this one waited.

        ``retune`` searches whatever is stored, and ``renew`` if that is old or was disturbed.
        """

        def suffices(selection: Selection) -> bool:
            is_wanted = retune or (renew and (selection.old or selection.disturbed))
            return not is_wanted and not lookup.needs_search(query, selection)

        if query.settings.tunes_gradually:
            query = query._replace(settings=query.settings._replace(on_miss="tune"))
        with self.turn(query.backend):
            known, selection = lookup.before_search(query)
            if selection and suffices(selection):
                return selection
            with claims.claimed(cache_folder(query.settings), known.key):
                known, selection = lookup.before_search(query)
                if selection and suffices(selection):
                    return selection
                serving = _if_usable(query, known)
                if retune or (selection and selection.outdated and not selection.old):
                    # Do so for a blank entry too: the entry to replace may be on another machine.
                    known = known.renewed()._replace(searches=(), rejections=())
                tuned = self._store(query, known, serving, *_search(query, known))
                tuned.renewed = bool(selection and selection.old)
                return tuned

    def turn(self, backend: Backend) -> "threading.RLock":
        """Return the lock that lets only one search at a time run on a device."""
        return self._turns.setdefault(backend.name, threading.RLock())

    def _take_step(self, backend: Backend) -> None:
        """Take a step of gradual tuning if one is due, unless another thread is tuning."""
        gradual = self._gradual(backend)
        if gradual.is_due() and not backend.capturing():
            if_free(self.turn(backend), gradual.step)

    def _tune_in_steps(self, query: Query, may_skip: bool) -> Stepwise[bool]:
        """Search and store. With ``may_skip``, return False if another process is doing so."""
        from convtune.tuning.search.stages import compile_choice, search_between_calls

        known = query.stored.entry(refresh=True)
        for search in known.covering(in_full(query.settings))[:1]:
            yield from compile_choice(query, search, known.rejected)
        known, stored = lookup.before_search(query)
        if stored and not (stored.old and lookup.needs_search(query, stored)):
            now = self.choices.get(query)
            # Another process may have tuned it, or the stored choice was not compiled until now.
            if now is None or now.source != "cache" or now.candidate.name != stored.candidate.name:
                self.forget(query.problem, unasked=True)
            return True
        # A gradual search takes a separate claim, so it never blocks a process that tunes at once.
        with claims.claimed(cache_folder(query.settings), known.key, wait=False) as is_ours:
            if may_skip and not is_ours:
                return False
            outcome, seconds = yield from search_between_calls(query, known)
            yield _STORING_SECONDS
            self._store(query, known, _if_usable(query, known), outcome, seconds)
        return True

    def _repeat(self, query: Query, capturing: bool) -> Selection:
        """Find a deterministic call's choice the first time, and return that one from then on."""
        key = query._replace(settings=query.settings._replace(record=None))
        if first := self._first_choices.get(key):
            (self.counters.hit if first.source == "cache" else self.counters.miss)()
        else:
            found = self._find(query, capturing)
            ours = _FirstChoice(found.candidate.name, found.source, found.measurements)
            if (first := self._first_choices.setdefault(key, ours)) is ours:  # or another thread's
                return found
        same = query.forced(first.algorithm)
        return replace(same, source=first.source, repeatable=True, measurements=first.measurements)

    def _find(self, query: Query, capturing: bool) -> Selection:
        may_search = query.settings.tunes_on_miss and not capturing
        if not may_search and (selection := self._sizes.if_sure_to_miss(query, self._changes)):
            self.counters.miss()
            announcements.missed(query, selection)
            return selection
        selection = lookup.cached(query, lenient=not may_search)
        if selection and not (may_search and lookup.needs_search(query, selection)):
            self.counters.hit()
            return selection
        self.counters.miss()
        if query.settings.on_miss == "error":
            raise _miss_error(query)
        if may_search:
            try:
                with self._delay.counting():
                    return self.tune(query)
            except MemoryError as error:
                reason = f"tuning does not fit in memory ({error})"
            query.backend.release_memory()
            if selection:  # it was only to be renewed
                return selection
            _warn_untuned("memory", reason, query)
        elif query.settings.tunes_on_miss:
            _warn_untuned("capture", "nothing can be tuned during CUDA graph capture", query)
        selection = self._sizes.after_miss(query, self._changes)
        announcements.missed(query, selection)
        return selection

    def _store(
        self, query: Query, known: Entry, serving: Entry | None, outcome: Searched, seconds: float
    ) -> Selection:
        """Count, store and log a finished search, and return the choice that now holds."""
        (backend, problem, settings), (found, rejections) = query, outcome
        self.counters.add_search(seconds)
        own = with_search(known, found, rejections, serving)
        merged = tiers.open_store(settings.cache_dir).put(own)
        self.forget(problem, unasked=True)
        selection = lookup.from_entry(query, merged) or query.from_search(found, own.rejected)
        if selection is None:
            raise query.nothing_fits([])
        selection.disturbed |= found.disturbed  # a stored quiet search may have kept its place
        choice = selection.candidate.name
        announcements.searched(backend.name, problem, choice, seconds, found.disturbed)
        return replace(selection, source="tuned")


def _search(query: Query, known: Entry) -> tuple[Searched, float]:
    from convtune.tuning.search.stages import search  # a process with a warm cache never needs it

    start = time.perf_counter()
    try:
        outcome = search(query, known)
    finally:
        query.backend.release_memory()
    return outcome, time.perf_counter() - start


def _if_usable(query: Query, known: Entry) -> Entry | None:
    """Return the stored entry, or None if none of its searches has a usable candidate."""
    return known if not known.searches or lookup.from_entry(query, known) else None


def _miss_error(query: Query) -> CacheMissError:
    start = f"{query.problem} is not in the cache for {query.backend.name}, and on_miss is 'error'."
    cause, troubles = cause_of_miss(query.stored), tiers.troubles(query.settings)
    left_out = "".join(f" A shared source is left out: {why}." for why in troubles[:3])
    return CacheMissError(f"{start} {cause}{left_out}")


def _warn_untuned(kind: str, reason: str, query: Query) -> None:
    message = (
        f"{reason}, so {query.problem} runs on {query.backend.name} with the heuristic's "
        "algorithm, as will any other such problem; warm the cache beforehand"
    )
    warn_once((kind, query.backend.name), message, TuningWarning)


tuner = Tuner()
after_fork(tuner.after_fork)
tiers.on_change(lambda late: tuner.forget(unasked=late))


def stats() -> Stats:
    """Return what the tuner has done in this process.

    Returns
    -------
    Stats
        ``hits`` and ``misses`` count the calls that did and did not find a tuned algorithm.
        ``tuned`` counts the searches, and ``tuning_seconds`` is their total time.

    Examples
    --------
    >>> import convtune as ct
    >>> sorted(ct.stats())
    ['hits', 'misses', 'tuned', 'tuning_seconds']
    """
    return tuner.counters.snapshot()
