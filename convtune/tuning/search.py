"""One search: which candidates to try, their verification, and their timing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest

from convtune.backends import watch
from convtune.backends.base import Backend, Candidate
from convtune.cache.entry import VERIFIER, Entry, Rejection, Search
from convtune.config import Settings
from convtune.errors import DeviceLostError, LaunchError, TuningError, UnsupportedError
from convtune.problem import Problem
from convtune.tuning.choice import HEURISTIC, Measurement, choose
from convtune.tuning.climb import climb
from convtune.tuning.selection import limit_for, nothing_fits
from convtune.tuning.timing import BUDGETS, SCREENING, measure
from convtune.tuning.trial import Trial

# How many families of candidates an effort tries, and how many of each.
_BREADTH = {"quick": (4, 1), "normal": (None, 3), "exhaustive": (None, None)}
_MOST_INHERITED = 12  # candidates from other library versions


def search(
    backend: Backend,
    problem: Problem,
    settings: Settings,
    known: Entry,
    others: Sequence[Entry] = (),
) -> tuple[Search, list[Rejection]]:
    """Time what ``known`` has not seen, beside its leaders. Raise if nothing is left to choose.

    ``others`` are this problem's entries under other library versions. Their best are timed too,
    since a new version's heuristics may no longer suggest a good engine that it still has.
    """
    backend.require_alive()
    effort, limit = settings.effort or "normal", limit_for(backend, problem, settings)
    suggested = list(backend.candidates(problem, effort, limit))
    offered = [candidate for candidate in suggested if candidate.name not in known.rejected]
    if suggested and not offered:
        raise TuningError(
            f"the cache says that every candidate gave wrong results for {problem} on "
            f"{backend.name}; 'convtune warm --retune' verifies them again"
        )
    fitting = [candidate for candidate in offered if candidate.workspace <= limit]
    if offered and not fitting and settings.workspace_limit is None:
        limit = min(candidate.workspace for candidate in offered)
        fitting = [candidate for candidate in offered if candidate.workspace <= limit]
    if not fitting:
        raise nothing_fits(backend, problem, settings, offered)
    listed = shortlist(fitting, effort)
    entrants = _beside_leaders(backend, problem, listed, known, _best_of(others, settings), limit)
    contest = _Contest(backend, problem, entrants + fitting, limit)
    passed = [candidate for candidate in entrants if contest.verify(candidate)]
    # Where a whole shortlist is faulty, the rest of the list is better than an error.
    passed = passed or [c for c in fitting if c.name not in contest.faults and contest.verify(c)]
    measurements = measure(passed, contest.time, BUDGETS[effort], settings.tolerance)
    if measurements and effort == "exhaustive":
        table = {c: m for m in measurements for c in passed if c.name == m.algorithm}
        if climbers := contest.climb(table, known.rejected, settings.tolerance):
            # Those that lead after one quick look may have been lucky, so all start afresh.
            finalists = [*table, *climbers]
            measurements = measure(finalists, contest.time, BUDGETS[effort], settings.tolerance)
    crashed, avoided = watch.findings()
    if not measurements:
        faults = contest.faults | crashed
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in faults.items())
        raise TuningError(f"every candidate failed for {problem} on {backend.name}:{reasons}")
    coverage = limit if len(fitting) < len(offered) or contest.limited else None
    skipped = tuple(sorted(s for s in (contest.skipped | avoided).items() if s[0] not in crashed))
    rejections = [Rejection(name, why, VERIFIER) for name, why in (contest.wrong | crashed).items()]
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
            and set(rival.notes) <= {*m.notes, HEURISTIC}
            for rival in measurements
        )
    }


def _best_of(others: Sequence[Entry], settings: Settings) -> set[str]:
    """Return what each search chose and its fastest leaders, taking turns up to a fixed number."""
    ranked = []
    for entry in others:
        for old in entry.searches:
            if table := tuple(m for m in old.measurements if m.algorithm not in entry.rejected):
                fastest = sorted(table, key=lambda m: (m.time, m.algorithm))[:_MOST_INHERITED]
                leaders = _leaders(tuple(fastest))
                best = [choose(table, settings.tolerance)]
                ranked.append(best + [m for m in fastest if m.algorithm in leaders])
    names = dict.fromkeys(m.algorithm for rank in zip_longest(*ranked) for m in rank if m)
    return set(list(names)[:_MOST_INHERITED])


def _beside_leaders(
    backend: Backend,
    problem: Problem,
    listed: list[Candidate],
    known: Entry,
    inherited: set[str],
    limit: int,
) -> list[Candidate]:
    timed = {m.algorithm for old in known.searches for m in old.measurements}
    leaders = {name for old in known.searches for name in _leaders(old.measurements)}
    leaders |= inherited - timed
    entrants = {c.name: c for c in listed if c.name in leaders or c.name not in timed}
    for name in sorted(leaders - known.rejected - entrants.keys()):
        with suppress(UnsupportedError):
            built = backend.build(problem, name)  # under its full name, if the stored one is short
            entrants.setdefault(built.name, built)
    return [c for c in entrants.values() if c.workspace <= limit and c.name not in known.rejected]


class _Contest:
    """Runs candidates on a trial, and keeps the reason for each that drops out."""

    def __init__(
        self, backend: Backend, problem: Problem, candidates: list[Candidate], limit: int
    ) -> None:
        self._backend, self._problem, self._limit = backend, problem, limit
        self._trial = Trial(backend, problem, max(c.workspace for c in candidates), limit)
        self.limited = False  # the limit has kept a neighbour out
        self.wrong: dict[str, str] = {}
        self.skipped: dict[str, str] = {}

    @property
    def faults(self) -> dict[str, str]:
        return self.wrong | self.skipped

    def verify(self, candidate: Candidate) -> bool:
        try:
            with self._running(candidate):
                if fault := self._trial.fault(candidate):
                    self.wrong[candidate.name] = fault
        except (UnsupportedError, LaunchError) as error:
            self._skip(candidate, error)
        return candidate.name not in self.faults

    def time(self, candidate: Candidate, repeats: int) -> float | None:
        try:
            with self._running(candidate):
                return self._trial.time(candidate, repeats)
        except (UnsupportedError, LaunchError) as error:
            self._skip(candidate, error)
            return None

    def climb(
        self, table: dict[Candidate, Measurement], rejected: frozenset[str], tolerance: float
    ) -> list[Candidate]:
        """Return those of the leaders' neighbours, and of theirs, that could be chosen."""

        def neighbours(leader: Candidate) -> Iterator[Candidate]:
            barred = rejected | self.faults.keys()
            return (
                c for c in self._backend.neighbours(self._problem, leader) if c.name not in barred
            )

        found = climb(table, neighbours, self._assess, tolerance)
        leaders = _leaders((*table.values(), *found.values())) if found else set()
        return [candidate for candidate in found if candidate.name in leaders]

    def _assess(self, candidate: Candidate) -> Measurement | None:
        if candidate.workspace > self._limit:
            self.limited = True
        elif self._trial.make_room(candidate.workspace) and self.verify(candidate):
            return next(iter(measure([candidate], self.time, SCREENING, 0.0)), None)
        return None

    @contextmanager
    def _running(self, candidate: Candidate) -> Iterator[None]:
        """After an illegal access everything fails, and no later candidate must take the blame."""
        with watch.attempting(watch.Step(candidate.name, candidate.family, runs=True)):
            try:
                yield
            except Exception:
                try:
                    self._backend.require_alive()
                except DeviceLostError as error:
                    raise DeviceLostError(
                        f"{error} as {candidate.name} ran {self._problem}; 'convtune warm "
                        "--effort exhaustive' searches in another process, and skips what crashes"
                    ) from error
                raise

    def _skip(self, candidate: Candidate, error: Exception) -> None:
        self.skipped[candidate.name] = " ".join(str(error).split())[:200]
