"""The search on a CPU, which uses the cost model to run only candidates that might be chosen.

1. The *opening* runs candidates in the order of their estimates, while one could still win.
2. *Reserves* are for later calls with stricter settings: the best one without FFT or Winograd,
   and those with much less workspace.
3. The *playoff* times the leaders in rounds, until one is ahead or the allowance is spent.

The race reads no clock. It knows only the estimates, and the seconds that the ``Contest`` reports.
"""

from collections.abc import Collection, Iterator, Mapping
from math import inf
from statistics import median_low
from typing import NamedTuple

from convtune.backends.base import Candidate
from convtune.core.measurement import Measurement
from convtune.tuning.search.contest import Contest
from convtune.tuning.search.shortlist import is_plain
from convtune.tuning.steps import Stepwise
from convtune.tuning.timing import HICCUP, Samples, repeats_for, summarized


class Allowance(NamedTuple):
    """A time limit: ``seconds``, plus ``calls`` times the run time of the fastest candidate."""

    seconds: float
    calls: int


class Rules(NamedTuple):
    """The most that the race may have spent in all by the end of each stage."""

    opening: Allowance
    reserves: Allowance
    playoff: Allowance
    most_rounds: int


RULES: Mapping[str, Rules] = {
    "quick": Rules(Allowance(0.03, 8), Allowance(0.06, 14), Allowance(0.06, 18), 5),
    "normal": Rules(Allowance(0.05, 13), Allowance(0.07, 17), Allowance(0.07, 23), 7),
}
# The opening runs a candidate that is predicted within this factor of the fastest. An algorithm
# that has not run yet gets more room, because each algorithm's estimates err in their own way.
_REACH, _REACH_UNTRIED = 1.25, 1.8
_BEHIND = 1.4  # a candidate that measures this many times the fastest cannot win
_NEAR = 0.1  # timing noise, as a share of the fastest time
_MOST_LEADERS = 4
_MOST_FAVOURED, _FAVOURED_ROUNDS = 2, 4
_STALL = 6  # a stall rarely slows a sample by more than this factor
_LEANER = 4  # a reserve needs at most a quarter of the least workspace measured
_CHEAP = 1e-3  # seconds; trying such a candidate costs less than doubting its estimate
_WORTH_SLICING = 0.01  # seconds
# A plain sum beyond this is not kept in reserve. Correlating two large images would take minutes.
_ENDLESS = Allowance(1.0, 40)


def race(
    candidates: list[Candidate],
    proven: Collection[str],
    contest: Contest,
    rules: Rules,
    tolerance: float,
) -> Stepwise[list[Measurement]]:
    """Return the measurements of the candidates that were worth running, the fastest first.

    ``proven`` names the leaders of earlier searches, which run whatever their estimates say.
    """
    state = _Race(sorted(candidates, key=_estimate), contest)
    yield from state.run_opening(proven, rules.opening, tolerance)
    yield from state.run_reserves(rules.reserves)
    yield from state.samples.take_rounds(state.playoff(rules.playoff, rules.most_rounds, tolerance))
    return summarized({c: _without_stalls(times) for c, times in state.samples.times.items()})


class _Race:
    """The candidates that have not run, the samples of those that have, and the time spent."""

    def __init__(self, candidates: list[Candidate], contest: Contest) -> None:
        self.samples = Samples(contest.time)
        self._waiting, self._contest, self._times = candidates, contest, self.samples.times
        self._slowdowns: dict[str, float] = {}  # by algorithm: the least time per estimated time
        self._stall = 0.0  # seconds of ``samples.spent`` that no allowance counts

    def run_opening(
        self, proven: Collection[str], allowance: Allowance, tolerance: float
    ) -> Stepwise[None]:
        while self._waiting and not self._times:
            yield from self._enter(self._waiting[0])
        for candidate in [c for c in self._waiting if c.name in proven]:
            yield from self._enter(candidate)
        # Each run corrects the predictions, so the next candidate is chosen anew each time.
        while hopeful := [c for c in self._waiting if self._may_win(c, allowance, tolerance)]:
            candidate = min(hopeful, key=lambda c: self._predicted(c) / self._reach(c))
            if self._doubtful(candidate):
                yield from self._try_slice(candidate)
            if self._may_win(candidate, allowance, tolerance):
                yield from self._enter(candidate)

    def run_reserves(self, allowance: Allowance) -> Stepwise[None]:
        while plain := sorted(filter(is_plain, self._waiting), key=self._predicted):
            best = min((min(self._times[c]) for c in self._times if is_plain(c)), default=inf)
            better = self._predicted(plain[0]) < best and self._affords(plain[0], allowance)
            if self._endless(plain[0]) or (best < inf and not better):
                break
            yield from self._enter(plain[0])
        leanest = min(self._waiting, key=lambda c: c.workspace, default=None)
        for candidate in sorted(self._waiting, key=self._predicted):
            least = min((c.workspace for c in self._times), default=inf)
            leaner = candidate.workspace * (1 if candidate is leanest else _LEANER) < least
            if leaner and self._affords(candidate, allowance):
                yield from self._enter(candidate)

    def playoff(
        self, allowance: Allowance, most_rounds: int, tolerance: float
    ) -> Iterator[list[Candidate]]:
        """Yield the candidates to time in each round."""
        for round_ in range(1, most_rounds):
            # The first round also gives a second chance to those whose one sample was unlucky.
            reach = max(tolerance, _NEAR) + (_BEHIND - 1 - _NEAR if round_ == 1 else _NEAR)
            running = self._leaders(1 + reach)
            if round_ <= _FAVOURED_ROUNDS:
                running = list(dict.fromkeys([*self._leaders(1)[:1], *self._favoured(), *running]))
            while running and sum(map(self.samples.cost, running)) > self._left(allowance):
                running.pop()
            if len(running) < 2 and round_ > 2:
                return
            yield running

    def _favoured(self) -> list[Candidate]:
        """Return the best by estimate. They may seem slow only because their samples stalled."""
        likeliest = sorted(self._times, key=_estimate)[:_MOST_FAVOURED]
        return [c for c in likeliest if self.samples.least(c) < _STALL * self.samples.fastest()]

    def _leaders(self, reach: float) -> list[Candidate]:
        """Of those within ``reach`` times the fastest, return the first few and any leaner ones."""
        leaders: list[Candidate] = []
        for candidate in sorted(self._times, key=self.samples.least):
            leaner = all(candidate.workspace < other.workspace for other in leaders)
            within = self.samples.least(candidate) <= reach * self.samples.fastest()
            if within and (leaner or len(leaders) < _MOST_LEADERS):
                leaders.append(candidate)
        return leaders

    def _enter(self, candidate: Candidate) -> Stepwise[None]:
        """Verify a candidate. Its last run is its first sample, unless too short or disturbed."""
        self._waiting.remove(candidate)
        yield 2 * self._predicted(candidate) + candidate.setup + self._contest.checking
        before = self.samples.spent
        cost, first = self._contest.first_run(candidate)
        self.samples.spent += cost
        if first is None:
            return
        hopeless = first > _BEHIND * self.samples.fastest() + HICCUP
        self._times[candidate] = times = [first]
        # A warm run that is much slower than the cold one before it was disturbed.
        disturbed = first > _BEHIND * (cost - first - self._contest.checking - candidate.setup)
        if not hopeless and (disturbed or repeats_for(times) > 1):
            yield from self.samples.take(candidate)
        if candidate in self._times:
            times[:] = [min(times[1:], default=first)]
            self._note(candidate, times[0])
            self._forgive_stall(candidate, self.samples.spent - before)

    def _forgive_stall(self, candidate: Candidate, spent: float) -> None:
        """Keep one stall from ending the race. Forgiving them all would leave it with no limit."""
        usual = 2 * self.samples.least(candidate) + candidate.setup + self._contest.checking
        if spent > _BEHIND * usual + HICCUP:
            self._stall = max(self._stall, spent - usual)

    def _try_slice(self, candidate: Candidate) -> Stepwise[None]:
        yield self._predicted(candidate) / 2 + candidate.setup
        if found := self._contest.time_slice(candidate):
            self.samples.spent += found[0]
            self._note(candidate, found[1])

    def _note(self, candidate: Candidate, seconds: float) -> None:
        slowdown, algorithm = seconds / _estimate(candidate), _algorithm(candidate)
        self._slowdowns[algorithm] = min(slowdown, self._slowdowns.get(algorithm, inf))

    def _predicted(self, candidate: Candidate) -> float:
        """Return the estimate, corrected by how its algorithm, or else the others, have fared."""
        known = list(self._slowdowns.values())
        if len(known) < 2:
            known.append(1.0)  # one slow algorithm does not show that the machine is slow
        return _estimate(candidate) * self._slowdowns.get(_algorithm(candidate), median_low(known))

    def _reach(self, candidate: Candidate) -> float:
        return _REACH if _algorithm(candidate) in self._slowdowns else _REACH_UNTRIED

    def _may_win(self, candidate: Candidate, allowance: Allowance, tolerance: float) -> bool:
        bar = self.samples.fastest() * (self._reach(candidate) + max(0.0, tolerance - _NEAR))
        cheap = _estimate(candidate) + candidate.setup < _CHEAP
        return (cheap or self._predicted(candidate) <= bar) and self._affords(candidate, allowance)

    def _doubtful(self, candidate: Candidate) -> bool:
        untried = _algorithm(candidate) not in self._slowdowns
        return untried and self._predicted(candidate) > _WORTH_SLICING + 4 * candidate.setup

    def _affords(self, candidate: Candidate, allowance: Allowance) -> bool:
        cost = 2 * self._predicted(candidate) + candidate.setup + self._contest.checking
        return cost <= self._left(allowance)

    def _endless(self, candidate: Candidate) -> bool:
        return (
            self._predicted(candidate) > _ENDLESS.seconds + _ENDLESS.calls * self.samples.fastest()
        )

    def _left(self, allowance: Allowance) -> float:
        spent = self.samples.spent - self._stall
        return allowance.seconds + allowance.calls * self.samples.fastest() - spent


def _without_stalls(times: list[float]) -> list[float]:
    """Drop samples far above a candidate's least. A virtual machine's host stalls it unseen."""
    return [seconds for seconds in times if seconds <= _BEHIND * min(times)]


def _estimate(candidate: Candidate) -> float:
    assert candidate.estimate
    return candidate.estimate


def _algorithm(candidate: Candidate) -> str:
    """Return the family without its last part, which is the division among threads."""
    return candidate.family.rpartition(":")[0] or candidate.family
