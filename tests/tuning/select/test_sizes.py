"""A layer whose sizes keep changing: it looks little up, packs little, and misses no entry."""

import numpy as np
import pytest

import convtune as ct
from convtune.backends.cpu.compiled import library
from convtune.cache import tiers
from convtune.tuning.choice import MUCH_SLOWER
from convtune.tuning.select import lookup, sizes
from convtune.tuning.tuner import tuner
from tests import reference
from tests.support import assert_close, counting, python, random

pytestmark = pytest.mark.skipif(not library.load("float32"), reason="no compiled kernels")
W = random((32, 32, 3, 3))


@pytest.fixture(autouse=True)
def nearest(cache_dir):
    ct.configure(effort="quick", on_miss="nearest", threads=1)


def image(height, width=16):
    return random((1, 32, height, width))


def tune(layer, x):
    with ct.settings(on_miss="tune"):
        layer(x)


@pytest.mark.parametrize("on_miss", ["nearest", "gradual", "heuristic"])
def test_new_sizes_are_right_and_are_not_looked_up(on_miss, monkeypatch):
    tune(layer := ct.FrozenConv(W), image(20))
    ct.configure(on_miss=on_miss)
    layer(image(19))
    monkeypatch.setattr(tiers, "skim", lambda *_: pytest.fail("a size was looked up"))
    if on_miss != "heuristic":
        monkeypatch.setattr(lookup, "without_entry", lambda *_: pytest.fail("it chose anew"))
    with counting() as grown:
        for x in map(image, range(21, 26)):
            assert_close(layer(x), reference.forward(x, W, reference.Geometry.plain(2)))
    assert (grown.hits, grown.misses) == (0, 5)


@pytest.mark.parametrize("folder", [True, False])
def test_an_entry_that_comes_later_is_a_hit(folder):
    ct.configure(**{} if folder else {"cache_dir": "off"})
    w = np.ones((2, 2, 3), "float32")

    def source(length):
        return ct.plan_forward(np.ones((1, 2, length), "float32"), w).source

    assert [source(8), source(9)] == ["heuristic"] * 2
    if folder:
        python("with ct.settings(on_miss='tune', threads=1): " + TUNING)
    else:
        with ct.settings(on_miss="tune"):
            exec(TUNING)
    assert [source(11), source(10), source(12)] == ["nearest", "cache", "nearest"]


TUNING = "ct.conv_forward(np.ones((1, 2, 10), 'f'), np.ones((2, 2, 3), 'f'))"


@pytest.mark.parametrize(("patience", "reuses"), [(1e9, True), (1.0, False)])
def test_a_filter_is_packed_again_only_for_a_much_faster_candidate(patience, reuses, monkeypatch):
    monkeypatch.setattr(sizes, "is_much_slower", lambda a, b: a.estimate > patience * b.estimate)
    layer = ct.FrozenConv(W)
    for size in (3, 6, 12, 24, 48, 96):
        layer(image(size, size))
    assert (len(layer._filter.forms) == 1) == reuses


def test_a_choice_is_not_shared_with_a_size_that_it_suits_badly():
    def estimate(x):
        with ct.settings(exclude="onednn:*"):
            return ct.plan_forward(x, W, padding=1)._selection.candidate.estimate

    estimate(image(32, 32))
    shared = estimate(image(1, 1024))
    tuner.reset()
    assert shared <= MUCH_SLOWER * estimate(image(1, 1024))


def test_a_deterministic_choice_does_not_depend_on_earlier_calls():
    def results(order):
        tuner.reset()
        layer = ct.FrozenConv(W)
        return {size: layer(image(size, size)).tobytes() for size in order}

    ct.configure(deterministic=True)
    assert results([3, 6, 12, 13, 48]) == results([48, 13, 12, 6, 3])
