"""One search: which candidates to try, their verification, and their timing."""

from collections import Counter
from contextlib import suppress

from convtune.backends.base import Backend, Candidate
from convtune.cache.entry import VERIFIER, Entry, Rejection, Search
from convtune.config import Settings
from convtune.errors import LaunchError, TuningError, UnsupportedError
from convtune.problem import Problem
from convtune.tuning.choice import Measurement
from convtune.tuning.selection import limit_for, nothing_fits
from convtune.tuning.timing import BUDGETS, measure
from convtune.tuning.trial import Trial

# How many families of candidates an effort tries, and how many of each.
_BREADTH = {"quick": (4, 1), "normal": (None, 3), "exhaustive": (None, None)}


def search(
    backend: Backend, problem: Problem, settings: Settings, known: Entry
) -> tuple[Search, list[Rejection]]:
    """Time what ``known`` has not seen, beside its leaders. Raise if nothing is left to choose."""
    effort, limit = settings.effort or "normal", limit_for(backend, problem, settings)
    offered = [
        c for c in backend.candidates(problem, effort, limit) if c.name not in known.rejected
    ]
    fitting = [candidate for candidate in offered if candidate.workspace <= limit]
    if offered and not fitting and settings.workspace_limit is None:
        limit = min(candidate.workspace for candidate in offered)
        fitting = [candidate for candidate in offered if candidate.workspace <= limit]
    if not fitting:
        raise nothing_fits(backend, problem, settings, offered)
    coverage = None if len(fitting) == len(offered) else limit
    entrants = _beside_leaders(backend, problem, shortlist(fitting, effort), known, limit)
    contest = _Contest(backend, problem, entrants + fitting)
    passed = [candidate for candidate in entrants if contest.verify(candidate)]
    # Where a whole shortlist is faulty, the rest of the list is better than an error.
    passed = passed or [c for c in fitting if c.name not in contest.faults and contest.verify(c)]
    measurements = measure(passed, contest.time, BUDGETS[effort], settings.tolerance)
    if not measurements:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in contest.faults.items())
        raise TuningError(f"every candidate failed for {problem} on {backend.name}:{reasons}")
    skipped = tuple(sorted(contest.skipped.items()))
    rejections = [Rejection(name, why, VERIFIER) for name, why in contest.wrong.items()]
    return Search(effort, coverage, tuple(measurements), skipped), rejections


def shortlist(candidates: list[Candidate], effort: str) -> list[Candidate]:
    """Return the best few of each family, and those that a stricter request would need."""
    families, each = _BREADTH[effort]
    taken: Counter[str] = Counter()
    chosen = []
    for candidate in candidates:
        new_family_fits = candidate.family in taken or families is None or len(taken) < families
        if new_family_fits and (each is None or taken[candidate.family] < each):
            taken[candidate.family] += 1
            chosen.append(candidate)
    repeatable = [candidate for candidate in candidates if candidate.deterministic]
    for group in (candidates, repeatable):
        if group:
            chosen += [group[0], min(group, key=lambda candidate: candidate.workspace)]
    return list(dict.fromkeys(chosen))


def _leaders(measurements: tuple[Measurement, ...]) -> set[str]:
    """Return those that nothing beats clearly in time with no more memory and no more notes."""
    return {
        m.algorithm
        for m in measurements
        if not any(
            rival.time * 1.25 < m.time
            and rival.workspace <= m.workspace
            and set(rival.notes) <= set(m.notes)
            for rival in measurements
        )
    }


def _beside_leaders(
    backend: Backend, problem: Problem, listed: list[Candidate], known: Entry, limit: int
) -> list[Candidate]:
    timed = {m.algorithm for old in known.searches for m in old.measurements}
    leaders = {name for old in known.searches for name in _leaders(old.measurements)}
    entrants = {c.name: c for c in listed if c.name in leaders or c.name not in timed}
    for name in sorted(leaders - known.rejected - entrants.keys()):
        with suppress(UnsupportedError):
            entrants[name] = backend.build(problem, name)
    return [candidate for candidate in entrants.values() if candidate.workspace <= limit]


class _Contest:
    """Runs candidates on a trial, and keeps the reason for each that drops out."""

    def __init__(self, backend: Backend, problem: Problem, candidates: list[Candidate]) -> None:
        self._backend = backend
        self._trial = Trial(backend, problem, max(c.workspace for c in candidates))
        self.wrong: dict[str, str] = {}
        self.skipped: dict[str, str] = {}

    @property
    def faults(self) -> dict[str, str]:
        return self.wrong | self.skipped

    def verify(self, candidate: Candidate) -> bool:
        try:
            if fault := self._trial.fault(candidate):
                self.wrong[candidate.name] = fault
        except (UnsupportedError, LaunchError) as error:
            self._skip(candidate, error)
        return candidate.name not in self.faults

    def time(self, candidate: Candidate, repeats: int) -> float | None:
        try:
            return self._backend.time(self._trial.runner(candidate), repeats)
        except (UnsupportedError, LaunchError) as error:
            self._skip(candidate, error)
            return None

    def _skip(self, candidate: Candidate, error: Exception) -> None:
        self.skipped[candidate.name] = " ".join(str(error).split())[:200]
