"""What a CPU search decides, on replayed timings."""

import random
from collections import Counter

import pytest

import convtune as ct
from convtune.backends.base import Candidate
from convtune.tuning.search.race import RULES, race
from convtune.tuning.steps import drained

MS = 1e-3


class Replayed(Candidate):
    """Takes ``seconds`` where ``estimate`` was expected. Its name is "algorithm:parameters"."""

    def __init__(self, name, estimate, seconds=None, workspace=2**20, notes=(), setup=0.0):
        self.name = self.family = name
        self.estimate, self.seconds = estimate, seconds or estimate
        self.workspace, self.notes, self.setup = workspace, notes, setup

    def run(self, operands, workspace):
        raise AssertionError("only replayed")


class Judge:
    checking = MS

    def __init__(self, noise=lambda: 1.0, wrong=()):
        self.noise, self.wrong = noise, wrong
        self.spent, self.runs = 0.0, Counter()
        self.verified, self.sliced = [], []

    def first_run(self, candidate):
        self.verified.append(candidate.name)
        cold, seconds = self.time(candidate, 1) + candidate.setup, self.time(candidate, 1)
        self.spent += candidate.setup + self.checking
        return cold + seconds + self.checking, None if candidate.name in self.wrong else seconds

    def time(self, candidate, repeats):
        self.runs[candidate.name] += 1
        seconds = candidate.seconds * repeats * self.noise()
        self.spent += seconds
        return seconds

    def time_slice(self, candidate):
        self.sliced.append(candidate.name)
        cost = candidate.seconds / 4 + candidate.setup
        self.spent += cost
        return cost, candidate.seconds * self.noise()


def replay(candidates, judge=None, proven=(), tolerance=0.1):
    judge = judge or Judge()
    table = drained(race(candidates, proven, judge, RULES["normal"], tolerance))
    assert {m.algorithm for m in table} <= set(judge.verified)
    return {m.algorithm: m for m in table}, judge


def test_the_hopeless_and_the_slow_to_build_never_run():
    candidates = [
        Replayed("a:1", 20 * MS),
        Replayed("slow:1", 200 * MS),
        Replayed("compiled:1", 21 * MS, 10 * MS, setup=90),
    ]
    _, judge = replay(candidates)
    assert set(judge.runs) == {"a:1"} and not judge.sliced


def test_a_doubtful_algorithm_is_dropped_after_one_slice():
    candidates = [Replayed("a:1", 50 * MS), *(Replayed(f"b:{n}", 60 * MS, 2.0) for n in range(3))]
    _, judge = replay(candidates)
    assert (judge.sliced, judge.verified) == (["b:0"], ["a:1"])


def test_an_algorithm_that_beats_its_estimate_brings_in_its_other_parameters():
    candidates = [
        Replayed("a:1", 20 * MS),
        Replayed("b:1", 30 * MS, 15 * MS),
        Replayed("b:2", 36 * MS, 12 * MS),
    ]
    assert next(iter(replay(candidates)[0])) == "b:2"


def test_a_first_choice_that_disappoints_does_not_end_the_search():
    candidates = [Replayed("a:1", 5 * MS, 100 * MS), Replayed("b:1", 20 * MS)]
    assert next(iter(replay(candidates)[0])) == "b:1"


@pytest.mark.parametrize("slower", [0.2, 1, 5])
def test_the_speed_of_the_machine_does_not_change_who_competes(slower):
    estimates = {"a:1": 4, "a:2": 4.4, "b:1": 6, "c:1": 16}
    candidates = [Replayed(name, n * MS, n * MS * slower) for name, n in estimates.items()]
    _, judge = replay(candidates)
    assert {*judge.verified, *judge.sliced} == {"a:1", "a:2", "b:1"}


def test_the_best_plain_sum_is_timed_beyond_the_allowance():
    candidates = [
        Replayed("fft:1", 5 * MS, notes=("fft",)),
        Replayed("plain:1", 1.0),
        Replayed("worse:1", 3.0),
    ]
    table, judge = replay(candidates)
    assert list(table) == ["fft:1", "plain:1"] and judge.runs["plain:1"] == 2


def test_an_endless_plain_sum_is_timed_only_where_nothing_else_is_allowed():
    fft, plain = Replayed("fft:1", 50 * MS, notes=("fft",)), Replayed("plain:1", 600.0)
    assert list(replay([fft, plain])[0]) == ["fft:1"]
    assert list(replay([plain])[0]) == ["plain:1"]


def test_lean_candidates_are_timed_for_smaller_limits():
    sizes = {"a:1": (10, 2**24), "b:1": (22, 2**23), "c:1": (25, 2**20), "d:1": (40, 2**19)}
    table, _ = replay([Replayed(name, n * MS, workspace=size) for name, (n, size) in sizes.items()])
    assert list(table) == ["a:1", "c:1", "d:1"]
    assert ct.choose(table.values(), workspace_limit=2**19).algorithm == "d:1"


def test_a_wide_tolerance_admits_slower_candidate():
    candidates = [Replayed("a:1", 5 * MS, workspace=9), Replayed("a:2", 9 * MS, workspace=8)]
    candidates.append(Replayed("a:3", 1.0, workspace=7))
    assert list(replay(candidates)[0]) == ["a:1"]
    assert list(replay(candidates, tolerance=1.0)[0]) == ["a:1", "a:2"]


def test_an_earlier_leader_runs_whatever_its_estimate():
    candidates = [Replayed("a:1", 20 * MS), Replayed("b:1", 200 * MS, 10 * MS)]
    assert next(iter(replay(candidates, proven={"b:1"})[0])) == "b:1"


def test_wrong_candidates_set_no_bar():
    candidates = [Replayed("a:1", 2 * MS), Replayed("a:2", 2 * MS), Replayed("b:1", 1.0)]
    assert list(replay(candidates, Judge(wrong={"a:1", "a:2"}))[0]) == ["b:1"]


def test_noise_does_not_decide_the_choice():
    candidates = [
        Replayed("a:fast", 2 * MS, workspace=9),
        Replayed("a:near", 2 * MS, 2.1 * MS, workspace=5),
        Replayed("a:out", 2 * MS, 2.35 * MS, workspace=1),
    ]
    choices = Counter()
    for seed in range(100):
        draw = random.Random(seed)
        judge = Judge(lambda d=draw: d.gauss(1, 0.02) * (3 if d.random() < 0.1 else 1))
        choices[ct.choose(replay(candidates, judge)[0].values()).algorithm] += 1
    assert choices["a:near"] >= 95


def test_a_stall_during_the_first_samples_does_not_cost_the_best_its_place():
    stalls = iter([3, 3, 1, 1, 1, 3])
    candidates = [Replayed("a:1", 5 * MS), Replayed("b:1", 8 * MS)]
    table, _ = replay(candidates, Judge(lambda: next(stalls, 1)))
    assert [m.time for m in table.values()] == [5 * MS, 8 * MS]


@pytest.mark.parametrize("stall", [0.07, 3.0])
@pytest.mark.parametrize("run", [0, 1])
def test_a_stall_in_the_first_verification_does_not_end_the_search(run, stall):
    stalls = iter([1] * run + [1 + stall / (2 * MS)])
    candidates = [Replayed("a:1", 1.5 * MS, 2 * MS), Replayed("b:1", 2 * MS, MS)]
    table, _ = replay(candidates, Judge(lambda: next(stalls, 1)))
    assert [m.time for m in table.values()] == [MS, 2 * MS]


def test_candidates_that_are_all_slow_to_start_still_use_up_the_allowance():
    class Slow(Judge):
        def first_run(self, candidate):
            cost, seconds = super().first_run(candidate)
            return cost + 0.1, seconds

    _, judge = replay([Replayed(f"a:{n}", 2 * MS) for n in range(9)], Slow())
    assert len(judge.verified) == 2


def test_random_fields_cost_little_and_find_the_best():
    losses = []
    for seed in range(200):
        draw, candidates = random.Random(seed), []
        scale = 10 ** draw.uniform(-4.5, -0.5)
        for algorithm in range(7):
            typical, error = scale * 10 ** draw.random(), draw.lognormvariate(0, 0.25)
            for number in range(3):
                seconds = typical * draw.uniform(1, 1.3)
                estimate = seconds * error * draw.lognormvariate(0, 0.08)
                size = round(2 ** draw.uniform(16, 24))
                candidates.append(Replayed(f"{algorithm}:{number}", estimate, seconds, size))
        table, judge = replay(candidates, Judge(lambda d=draw: d.gauss(1, 0.02)))
        found = next(c.seconds for c in candidates if c.name == next(iter(table)))
        assert judge.spent <= 0.2 + 40 * found
        losses.append(found / min(c.seconds for c in candidates))
    assert sum(losses) / len(losses) <= 1.02
