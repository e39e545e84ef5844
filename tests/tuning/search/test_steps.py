"""A search in small steps, and on slices of its problem."""

import contextvars
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from convtune import backends
from convtune.cache.entry import Entry
from convtune.config import Settings
from convtune.core.problem import PASSES
from convtune.tuning.search import contest
from convtune.tuning.search.stages import search_steps
from convtune.tuning.select.selection import Query
from convtune.tuning.verify.trial import Trial, slice_of
from tests.reference import Geometry
from tests.support import Case, problem, random_case
from tests.tuning.scheduler import let_native_win, verify_in_no_time

LAYER = Case("forward", (2, 16, 12, 12), (16, 16, 3, 3), Geometry.plain(2, 1)).problem


def steps_of(backend, effort="normal"):
    blank = Entry.blank(backend.environment, LAYER.pass_, LAYER.key)
    return search_steps(Query(backend, LAYER, Settings(effort=effort, cache_dir="off")), blank)


@pytest.fixture
def pieces(monkeypatch):
    """The pieces of work that have been done."""
    done = []

    def noting(name):
        real = getattr(Trial, name)
        return lambda *arguments: done.append(name) or real(*arguments)

    for name in ("__init__", "fault", "time_slice"):
        monkeypatch.setattr(Trial, name, noting(name))
    monkeypatch.setattr(Trial, "time", lambda _, c, repeats: done.append("time") or 1e-4 * repeats)
    verify_in_no_time(monkeypatch)
    return done


@pytest.mark.parametrize("effort", ["quick", "normal"])
def test_each_step_is_one_piece_on_any_thread_and_in_any_context(device, pieces, effort):
    steps = steps_of(device.backend, effort)

    def advance():
        with device.backend.active():
            return next(steps)

    assert advance() == 0.0 and not pieces
    with pytest.raises(StopIteration) as end:
        while True:
            pieces.clear()
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(contextvars.Context().run, advance).result() >= 0
            assert len(pieces) <= 1
    found, rejections = end.value.value
    assert len(found.measurements) > 1 and not rejections


@pytest.mark.parametrize("count", [3, 4, 9])
def test_closing_frees_the_arrays(monkeypatch, count):
    let_native_win(monkeypatch)
    trials = weakref.WeakSet()
    monkeypatch.setattr(contest, "Trial", lambda *a: trials.add(made := Trial(*a)) or made)
    steps = steps_of(backends.host())
    estimates = [next(steps) for _ in range(count)]
    assert len(trials) == 1 and all(estimates[1:])
    steps.close()
    assert not trials


@pytest.mark.parametrize("pass_", PASSES)
def test_a_slice_fits_inside_the_whole_and_runs(pass_):
    host, sliced = backends.host(), 0
    for seed in range(700, 720):
        whole = random_case(seed, pass_).problem
        if part := slice_of(whole):
            assert all(0 < a <= b for a, b in zip(part.sizes, whole.sizes, strict=True))
            candidate = next(host.offers(part, "normal", 2**30))
            assert min(Trial(host, whole, candidate.workspace).time_slice(part, candidate)) > 0
            sliced += 1
    assert sliced >= 5


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ((32, 4, 66), (4, 4, 66)),
        ((1, 4, 66), (1, 4, 10)),
        ((2, 4, 66), (1, 4, 18)),
        ((1, 4, 4), None),
    ],
)
def test_a_slice_is_an_eighth(x, expected):
    part = slice_of(problem("forward", x, (4, 4, 3)))
    assert (part and part.x) == expected
