"""Choosing a candidate for a problem, and a substitute when the chosen candidate cannot run."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from convtune.backends.base import Backend, Candidate
from convtune.backends.device import Array, Operands
from convtune.cache.entry import Search
from convtune.cache.plan_files import PlanFiles
from convtune.cache.tiers import open_store
from convtune.config import OFF, Settings
from convtune.core.measurement import KEEPS_NAN, Measurement
from convtune.core.problem import Problem
from convtune.core.units import format_size
from convtune.errors import (
    ArgumentError,
    DeviceError,
    NotCompiledError,
    TuningError,
    UnsupportedError,
)
from convtune.tuning.choice import (
    MUCH_SLOWER,
    UNLIMITED,
    allows,
    eligible,
    excluding,
    leanest_within,
    limit_for,
)
from convtune.tuning.select.versions import Stored

# Yields the candidates within a workspace limit, the best first.
Ranking = Callable[[int], Iterator[Candidate]]


@dataclass(eq=False)
class Selection:
    """The candidate that was chosen for a problem, and where that choice came from."""

    candidate: Candidate
    source: str
    ranking: Ranking | None = None
    repeatable: bool = False
    measurements: tuple[Measurement, ...] = ()
    fastest: Measurement | None = None  # of those that the settings allow
    disturbed: bool = False  # the measurements come from a busy machine
    outdated: bool = False  # a faster candidate was passed over, as no search has tested it on NaN
    old: bool = False  # the search was made with earlier kernels, or with fewer libraries
    renewed: bool = False  # the search has just replaced an old one
    refused: set[str] = field(default_factory=set)  # the candidates that failed to launch
    current: bool = True  # False once the cache has changed, so that the tuner chooses again
    ready: bool = True  # False tells a plan to ask the tuner before its next launch
    count_call: Callable[[], object] = int  # adds one to the tuner's hits or misses
    book: Callable[[float], bool] | None = None  # under "gradual", is told each call's seconds
    is_final: Callable[[], bool] = field(default=lambda: True)  # no gradual search is to come

    def retire(self) -> None:
        """Make every plan that holds this choice ask the tuner for a new one."""
        self.current = False
        self.ready = False

    def resume(self) -> bool:
        """Let plans launch this choice again, unless it is retired. Tell whether they may."""
        self.ready = True  # first, so that it cannot undo another thread's ``retire``
        if not self.current:
            self.ready = False
        return self.current

    def pinned(self) -> "Selection":
        """Return a copy that the tuner neither replaces nor counts, for a user's ``Plan``."""
        return replace(self, ready=True, count_call=int, book=None)

    def metered(self, function: Callable[..., None]) -> Callable[..., None]:
        """Return ``function``, made to report its time if tuning is gradual."""
        if (book := self.book) is None:
            return function

        def timed(*arguments: object) -> None:
            start = perf_counter()
            function(*arguments)
            if book(perf_counter() - start):
                self.ready = False  # the next call goes through the tuner, which takes a step

        return timed

    def smaller_than(self, candidate: Candidate, error: MemoryError) -> Candidate:
        """Return a substitute for one call, after a candidate's workspace failed to allocate."""
        size = f"{candidate.name} needs a workspace of {format_size(candidate.workspace)}"
        if self.repeatable:
            raise MemoryError(
                f"{size}, and deterministic=True allows no other algorithm"
            ) from error
        smaller = self._next(candidate.workspace - 1)
        if smaller is None:
            raise MemoryError(f"{size}, and no other can take its place") from error
        return smaller

    def instead_of(self, candidate: Candidate, error: UnsupportedError) -> Candidate:
        """Replace a candidate that refused to launch: for good, unless it is still compiling."""
        if self.repeatable:
            raise DeviceError(f"{error}; deterministic=True allows no other algorithm") from error
        compiling = isinstance(error, NotCompiledError) and candidate is self.candidate
        if not compiling:
            self.refused.add(candidate.name)
        other = self._next(UNLIMITED)
        if other is None:
            raise DeviceError(f"{error}; no other algorithm can take its place") from error
        if candidate is self.candidate and not compiling:
            self.candidate = other
        return other

    def _next(self, limit: int) -> Candidate | None:
        ranked = () if self.ranking is None else self.ranking(limit)
        failed = {*self.refused, self.candidate.name}
        return next((other for other in ranked if other.name not in failed), None)


class Query(NamedTuple):
    """What an algorithm is chosen for. Its methods choose without running anything."""

    backend: Backend
    problem: Problem
    settings: Settings

    @property
    def limit(self) -> int:
        return limit_for(self.problem, self.settings, self.backend.total_memory)

    @property
    def stored(self) -> Stored:
        return Stored(self.backend.environment, self.problem, self.settings)

    def from_search(self, search: Search, rejected: frozenset[str]) -> Selection | None:
        """Choose from a stored table. Return None if nothing in it can run under the settings."""
        settings, unchecked = self.settings, []
        table = eligible(search, rejected, settings, self.limit)
        limit = max([self.limit, *(m.workspace for m in table)])

        def ranking(within: int) -> Iterator[Candidate]:
            left = [m for m in table if m.workspace <= within]
            while left:
                left.remove(best := leanest_within(left, settings.tolerance))
                try:
                    # Check the built candidate, not the stored row: the row may be out of date.
                    candidate = self.backend.build(self.problem, best.algorithm)
                except UnsupportedError:
                    continue
                # A second spelling of a name must not bring back a rejected candidate.
                is_same, keeps_nan = candidate.name == best.algorithm, KEEPS_NAN in best.notes
                if candidate.may_lose_nan and not keeps_nan:
                    unchecked.append(candidate.name)
                if is_same and self._adopts(candidate, min(within, limit), keeps_nan):
                    yield candidate

        if (first := next(ranking(limit), None)) is None:
            return None
        correct = tuple(m for m in search.measurements if m.algorithm not in rejected)
        fastest = leanest_within(table, 0)
        selection = Selection(first, "cache", ranking, settings.deterministic, correct, fastest)
        return replace(selection, disturbed=search.disturbed, outdated=bool(unchecked))

    def heuristic(self, rejected: frozenset[str], within: int = UNLIMITED) -> Iterator[Candidate]:
        """Yield the back end's suggestions that the settings allow, in the back end's own order."""
        within = min(within, self.limit)
        offered = self.backend.offers(self.problem, "normal", within)
        return (c for c in offered if c.name not in rejected and self._adopts(c, within))

    def by_heuristic(self, rejected: frozenset[str]) -> Selection:
        """Take the first suggestion. If none is within an automatic limit, take the leanest."""
        first, settings = next(self.heuristic(rejected), None), self.settings
        if first is None:
            offered = self.backend.offers(self.problem, "normal", self.limit)
            rest = [c for c in offered if allows(settings, c.name, c.notes)]
            rest = sorted((c for c in rest if c.name not in rejected), key=lambda c: c.workspace)
            if settings.workspace_limit is None:
                first = next((c for c in rest if self._adopts(c, UNLIMITED)), None)
            if first is None:
                raise self.nothing_fits([c for c in rest if c.workspace > self.limit])
        ranking = partial(self.heuristic, rejected)
        return Selection(first, "heuristic", ranking, repeatable=settings.deterministic)

    def forced(self, name: str) -> Selection:
        """Take the candidate of this name, or raise an ``ArgumentError`` that says why not."""
        backend, problem, settings = self
        try:
            candidate = backend.build(problem, name)
            if items := " ".join(excluding(settings, candidate.name, candidate.notes)):
                raise ArgumentError(f"algorithm {name!r} is kept out by exclude={items!r}")
            candidate.adopt(plan_shelf(settings))
        except UnsupportedError as error:
            offered = backend.offers(problem, "quick", UNLIMITED)
            names = ", ".join({c.family: c.name for c in reversed(list(offered))}.values())
            raise ArgumentError(
                f"algorithm {name!r} cannot run {problem}: {error}. These can: {names}"
            ) from None
        if settings.workspace_limit is not None and candidate.workspace > settings.workspace_limit:
            raise ArgumentError(
                f"algorithm {name!r} needs {candidate.workspace} bytes, more than the "
                f"workspace_limit of {settings.workspace_limit}"
            )
        if settings.deterministic and not candidate.deterministic:
            raise ArgumentError(f"algorithm {name!r} is not repeatable, and deterministic is on")
        return Selection(candidate, "forced")

    def nothing_fits(self, too_large: list[Candidate]) -> TuningError:
        backend, problem, settings = self
        if too_large:
            least = min(candidate.workspace for candidate in too_large)
            return TuningError(
                f"workspace_limit is {settings.workspace_limit} bytes, but {problem} needs at "
                f"least {least} ({format_size(least)}) on {backend.name}"
            )
        kind = "deterministic algorithm" if settings.deterministic else "algorithm"
        device = f"{backend.name} ({backend.environment['device']})"
        remedy = backend.limitation(problem) or "try another dtype or layout"
        if settings.exclude:
            remedy += f", or exclude less than {' '.join(settings.exclude)!r}"
        return TuningError(f"{device} has no {kind} for {problem}; {remedy}")

    def _adopts(self, candidate: Candidate, limit: int, keeps_nan: bool = False) -> bool:
        """Finish building a candidate if the settings allow it, and tell whether it can run.

        ``keeps_nan`` says that a search has seen a NaN pass through the candidate.
        """
        settings, is_safe = self.settings, keeps_nan or not candidate.may_lose_nan
        is_allowed = is_safe and allows(settings, candidate.name, candidate.notes)
        if is_allowed and candidate.workspace <= limit:
            with suppress(UnsupportedError):
                candidate.adopt(plan_shelf(settings), wait=not settings.tunes_gradually)
                return candidate.workspace <= limit  # only a finished plan knows for certain
        return False


def cache_folder(settings: Settings) -> str:
    return settings.cache_dir or str(open_store(None).folder)


def plan_shelf(settings: Settings) -> PlanFiles | None:
    folder = settings.plan_dir or cache_folder(settings)
    return None if folder == OFF else PlanFiles.beside(Path(folder))


def is_much_slower(candidate: Candidate, rival: Candidate) -> bool:
    """Tell whether the cost model puts a candidate far behind a rival. A GPU has no such model."""
    ours, theirs = candidate.estimate, rival.estimate
    return bool(ours and theirs and ours > MUCH_SLOWER * theirs)


class Empty(Candidate):
    """The candidate for an operand without elements: every sum is zero, so run the epilogue."""

    name = family = "empty"
    workspace = 0

    def __init__(self, backend: Backend, problem: Problem) -> None:
        self._backend, self._problem = backend, problem

    def run(self, operands: Operands, workspace: Array | None) -> None:
        if operands.result.size:
            self._backend.finish_without_sums(self._problem, operands)
