"""The tuner's parts on the CPU: its reference, its timing, and its limits."""

import functools
import itertools
import operator
import random as randomness
import sys
import threading
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import convtune as ct
from convtune import backends
from convtune.backends.base import Candidate
from convtune.backends.cpu.numpy.runner import Runner
from convtune.cache import store, tiers
from convtune.core.problem import PASSES, parse_problem
from convtune.core.tables import WeakValues
from convtune.tuning.search.shortlist import shortlist
from convtune.tuning.steps import drained
from convtune.tuning.timing import BUDGETS, measure
from convtune.tuning.tuner import tuner
from convtune.tuning.verify.reference import Reference
from tests import reference
from tests.devices import Cpu
from tests.reference import Geometry
from tests.support import Case, assert_close, counting, problem, random, random_case


def whole(pattern):
    return pattern.at(list(np.indices(pattern.shape)))


@pytest.mark.parametrize("seed", range(300, 320))
@pytest.mark.parametrize("pass_", PASSES)
def test_the_sampled_reference_agrees_with_the_plain_one(pass_, seed):
    case = random_case(seed, pass_)
    sampled = Reference(case.problem, case.alpha, case.beta)
    shape = [] if pass_ == "forward" else [sampled.z.shape]
    sums = getattr(reference, pass_)(
        whole(sampled.first), whole(sampled.second), *shape, case.geometry
    )
    bias = whole(sampled.bias) if case.bias else None
    expected = reference.epilogue(
        sums, case.alpha, case.beta, whole(sampled.z), bias, case.activation
    )
    assert_close(sampled.expected, expected[tuple(sampled.index)])
    assert parse_problem(pass_, case.problem.key) == case.problem


def test_a_large_result_is_sampled_at_both_ends_and_on_every_border():
    large = problem("forward", (42, 3, 64, 224, 224), (64, 3, 1, 7, 7))
    sampled = Reference(large, 1, 0)
    assert sampled.positions[:2].tolist() == [0, np.prod(large.y) - 1]
    assert sampled.positions[1] > 2**32
    for axis, size in zip(sampled.index, large.y, strict=True):
        assert {0, size - 1} < set(axis[2:].tolist())


def test_the_key_is_the_stored_format():
    case = Case(
        "forward",
        (8, 4, 9, 9),
        (6, 2, 3, 3),
        Geometry(((0, 1), (1, 1)), (1, 2), (2, 1), 2),
        bias=True,
        activation="relu",
    )
    assert case.problem.key == (
        "x=8x4x9x9 w=6x2x3x3 dtype=float32 order=NCHW padding=0:1,1:1 stride=1x2 dilation=2x1 "
        "groups=2 mode=cross_correlation epilogue=bias+relu tf32=no aligned=yes"
    )


class Timed(Candidate):
    def __init__(self, name, seconds, workspace, family=None, notes=()):
        self.name, self.seconds, self.workspace = name, seconds, workspace
        self.family, self.notes = family or name, notes

    def run(self, operands, workspace):
        raise AssertionError("only timed")


def test_noise_and_drift_do_not_decide_the_choice():
    rivals = [Timed("fast", 1.00e-3, 9), Timed("near", 1.05e-3, 5), Timed("out", 1.16e-3, 1)]
    choices = Counter()
    for seed in range(100):
        noise, calls_so_far = randomness.Random(seed), itertools.count()

        def timer(candidate, repeats, noise=noise, calls_so_far=calls_so_far):
            hiccup = 3 if noise.random() < 0.1 else 1
            drift = 1 + 0.001 * next(calls_so_far)
            return candidate.seconds * repeats * hiccup * drift * noise.gauss(1, 0.02)

        choices[ct.choose(drained(measure(rivals, timer, BUDGETS["normal"], 0.1))).algorithm] += 1
    assert choices["near"] >= 97


def test_the_hopeless_are_dropped_early_and_near_ties_measured_longer():
    rivals = [
        Timed("a", 1e-3, 0),
        Timed("b", 1.1e-3, 0),
        Timed("behind", 1.8e-3, 0),
        Timed("hopeless", 0.2, 0),
    ]
    order = []

    def timer(candidate, repeats):
        order.append(candidate.name)
        return candidate.seconds * repeats

    table = drained(measure(rivals, timer, BUDGETS["normal"], 0.1))
    assert {m.algorithm: m.samples for m in table} == {"a": 15, "b": 15, "behind": 3, "hopeless": 1}
    assert sorted(order[:4]) == ["a", "b", "behind", "hopeless"]


def test_slow_rivals_do_not_use_up_the_time_for_near_ties():
    rivals = [Timed("a", 0.01, 0), Timed("b", 0.0105, 0), Timed("hopeless", 5.0, 0)]
    table = drained(measure(rivals, lambda c, repeats: c.seconds * repeats, BUDGETS["normal"], 0.1))
    assert [m.samples for m in table] == [15, 15, 1]


def test_a_hiccup_in_its_first_sample_does_not_cost_the_best_its_place():
    rivals = [Timed("best", 4e-3, 0), Timed("second", 6e-3, 0), Timed("hopeless", 0.2, 0)]
    hiccups = {"best": 0.015}

    def timer(candidate, repeats):
        return candidate.seconds * repeats + hiccups.pop(candidate.name, 0)

    assert ct.choose(drained(measure(rivals, timer, BUDGETS["normal"], 0.1))).algorithm == "best"


def test_a_shortlist_has_what_stricter_requests_need():
    listed = [
        Timed(f"e{i}.{j}", 1, 100, f"e{i}", ("nondeterministic",))
        for i in range(6)
        for j in range(5)
    ]
    listed += [
        Timed("repeatable", 1, 90),
        Timed("lean", 1, 0, "e0", ("nondeterministic",)),
        Timed("both", 1, 50),
    ]
    quick = [candidate.name for candidate in shortlist(listed, "quick")]
    assert quick == ["e0.0", "e1.0", "e2.0", "e3.0", "lean", "repeatable", "both"]
    assert len(shortlist(listed, "normal")) == 6 * 3 + 3
    assert shortlist(listed, "exhaustive") == listed


def test_a_wrong_cpu_algorithm_is_rejected(monkeypatch, cache_dir):
    honest = Runner.run

    def run(self, operands, workspace):
        honest(self, operands, workspace)
        if self.name.startswith("im2col"):
            operands.result[-1, -1, -1] *= 1.5

    monkeypatch.setattr(Runner, "run", run)
    case = Case("forward", (8, 16, 40, 40), (16, 16, 3, 3), Geometry.plain(2, 1))
    with ct.settings(exclude="native:* onednn:* winograd"):
        plan, found = case.run(Cpu())
    assert_close(found, case.expected())
    assert not any(m.algorithm.startswith("im2col") for m in plan.measurements)
    (entry,) = tiers.open_store(str(cache_dir)).entries()
    assert entry.rejections
    assert all("disagrees with float64" in rejection.reason for rejection in entry.rejections)


def test_the_limit_holds_during_tuning_and_after():
    x, w, limit = random((32, 128, 1, 128)), random((128, 128, 7, 7)), 2**20
    ct.conv_forward(x[:1, :1], w[:1, :1, :1])  # imports, which are not under test
    with ct.settings(workspace_limit=limit):
        tracemalloc.start()
        plan = ct.plan_forward(x, w, padding=3)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    reference_and_patterns = 6 * 2**20
    guards = 0 if sys.platform == "linux" else 4 * 2**20  # Linux maps them, unseen by tracemalloc
    assert peak <= 2 * x.nbytes + w.nbytes + limit + reference_and_patterns + guards
    assert max(m.workspace for m in plan.measurements) <= limit
    assert_close(plan(x, w)[:1], reference.forward(x[:1], w, Geometry.plain(2, 3)))


def test_a_limit_below_the_table_searches_again_and_an_impossible_one_is_an_error():
    case = Case("forward", (4, 16, 30, 30), (16, 16, 3, 3), Geometry.plain(2, 1))
    least = min(m.workspace for m in case.run(Cpu())[0].measurements)
    with ct.settings(workspace_limit=least // 4):
        plan, found = case.run(Cpu())
    assert plan.workspace <= least // 4
    assert_close(found, case.expected())
    for on_miss in ("tune", "heuristic"):
        with (
            ct.settings(workspace_limit=0, on_miss=on_miss),
            pytest.raises(ct.TuningError, match="needs at least"),
        ):
            case.run(Cpu())


@pytest.fixture
def no_choices(monkeypatch):
    """Leave out the choices of any plans that earlier tests have kept alive."""
    monkeypatch.setattr(tuner, "choices", WeakValues())


def test_shapes_that_keep_changing(monkeypatch, no_choices):
    monkeypatch.setattr(tuner, "plans", functools.lru_cache(4)(operator.call))
    monkeypatch.setattr(store, "_MOST_REMEMBERED", 4)
    w = random((2, 3, 3, 3))
    shapes = [(n, 3, 48, width) for n in (1, 8) for width in range(90, 481, 78)]
    with ct.settings(effort="quick"), counting() as grown:
        for shape in shapes * 2:
            ct.conv_forward(np.zeros(shape, "float32"), w)
    assert grown.tuned == len(shapes)
    assert len(tuner.choices) <= 4


def test_many_shapes_with_the_heuristic_leave_memory_bounded(no_choices):
    w = ct.FilterDescriptor((2, 3, 3, 3), "float32")
    with ct.settings(on_miss="heuristic"), counting() as grown:
        for n, width in itertools.product(range(1, 9), range(90, 481)):
            ct.plan_forward(ct.TensorDescriptor((n, 3, 48, width), "float32"), w)
    assert (grown.tuned, grown.misses) == (0, 3128)
    assert max(len(tuner.choices), tuner.plans.cache_info().currsize) <= 2048


def test_hits_do_not_wait_for_a_search(monkeypatch, restart):
    x, w = random((1, 2, 8)), random((2, 2, 3))
    ct.conv_forward(x, w)
    restart()
    searching, hit, honest = threading.Event(), threading.Event(), backends.host().time

    def slow_time(run, repeats):
        searching.set()
        assert hit.wait(60)
        return honest(run, repeats)

    monkeypatch.setattr(backends.host(), "time", slow_time)
    other = threading.Thread(target=ct.conv_forward, args=(x, w), kwargs={"padding": 1})
    other.start()
    assert searching.wait(60)
    assert ct.plan_forward(x, w).source == "cache"
    hit.set()
    other.join()
