"""Upgrading from commit 0a0d49f. ``0a0d49f/make.py`` tells what its frozen files hold.

Commit 89daa13 wrote ``slow_choices/cache.sqlite``, on one thread with AVX2, by two calls of
``plan_forward``: those of ``SLOW``.
"""

import gzip
import json
import pickle
import runpy
import shutil

import numpy as np
import pytest

import convtune as ct
from convtune import backends, workloads
from convtune.backends.cpu.compiled.library import instructions
from convtune.backends.cpu.onednn.library import load
from convtune.cache import exchange
from convtune.cache.store import Store
from convtune.tuning.tuner import tuner
from tests.cache.support import stored
from tests.cli.support import counts, run
from tests.released import support
from tests.support import counting
from tests.tuning.scheduler import let_native_win

FOLDER = support.FOLDER / "0a0d49f"
BUNDLE = FOLDER / "bundle.jsonl.gz"
MAKE = runpy.run_path(str(FOLDER / "make.py"))
SLOW = [((1, 1, 100000), (1, 1, 15)), ((1, 1, 512, 512), (1, 1, 5, 5))]

compiled = pytest.mark.skipif(not instructions(), reason="the choices are compiled kernels")


@pytest.fixture(autouse=True)
def one_thread(cache_dir, monkeypatch):
    monkeypatch.setenv("CONVTUNE_THREADS", "1")
    let_native_win(monkeypatch)


def entries_of(cache, tmp_path):
    return list(Store(shutil.copytree(cache, tmp_path / "released")).entries())


def test_the_cache_the_bundle_and_the_recording_open_whole(tmp_path):
    entries = entries_of(FOLDER, tmp_path)
    assert entries == list(exchange.read(BUNDLE))
    with ct.settings(cache_dir=tmp_path / "released"):
        assert ct.cache.export(tmp_path / "again.jsonl") == 7
    assert (tmp_path / "again.jsonl").read_bytes() == gzip.decompress(BUNDLE.read_bytes())
    for source in (FOLDER / "recording.jsonl", BUNDLE):
        posed = {(job.problem.pass_, job.problem.key) for job in workloads.load(source)}
        assert posed == {(entry.pass_, entry.problem) for entry in entries}


def test_pickled_layers_give_their_results():
    ct.configure(on_miss="heuristic")
    for layer, x, y in pickle.loads((FOLDER / "frozen.pickle").read_bytes()):
        for again in (layer, pickle.loads(pickle.dumps(layer))):
            np.testing.assert_allclose(again(x), y, rtol=0, atol=1e-5 * abs(y).max())


@compiled
def test_an_upgrade_day(tmp_path, restart, monkeypatch):
    fleet, before = tmp_path / "fleet", {"numpy": "2.0.1", "blas": "openblas 0.3.27"}
    bundle = support.moved(exchange.read(BUNDLE), fleet / "tuned.jsonl.gz", **before)
    select = tuner.select

    def serve(name, environment=(), **settings):
        """Run the fleet's program on a machine, and return the time stored for each choice."""
        restart()
        chosen = []

        def noting(*arguments):
            selection = select(*arguments)
            chosen.extend(
                m for m in selection.measurements if m.algorithm == selection.candidate.name
            )
            return selection

        with monkeypatch.context() as patch, counting() as grown:
            patch.setattr(tuner, "select", noting)
            patch.setattr(
                backends.host(1), "environment", backends.host(1).environment | dict(environment)
            )
            with ct.settings(cache_dir=tmp_path / name, on_miss="error", **settings):
                MAKE["serve"]()
        assert (grown.hits, grown.misses, len(chosen)) == (7, 0, 7)
        return chosen

    # The servers take the new NumPy and the new convtune, and keep their choices.
    run("pull", fleet, "--cache-dir", tmp_path / "puller")
    old = serve("reader", shared=fleet)
    assert set(old) == {
        ct.choose(entry.searches[0].measurements) for entry in exchange.read(BUNDLE)
    }
    assert serve("puller") == serve("old NumPy", before, shared=fleet) == old
    assert counts("check", bundle, "--device", "cpu", "--shared", fleet) == (7, 0, 7, 0, 0)

    # One machine, which has nothing but the bundle, renews and pushes.
    assert "renewed 7 entries" in run("warm", bundle, "--device", "cpu").stdout
    assert counts("warm", bundle, "--device", "cpu") == (7, 0, 7, 0, 0)
    run("push", fleet)
    new = serve("cache")
    assert not set(new) & set(old)

    # A machine that still has the old entries pushes too, and even retunes them.
    retuned = (entry.renewed().renewed() for entry in exchange.read(bundle))
    exchange.write(retuned, fleet / "straggler.jsonl")
    run("push", fleet, "--cache-dir", tmp_path / "puller")
    assert serve("reader", shared=fleet) == serve("puller", shared=fleet) == new
    assert serve("old NumPy", before, shared=fleet) == new
    run("pull", fleet, "--cache-dir", tmp_path / "puller")
    assert serve("puller") == new
    options = ("--device", "cpu", "--cache-dir", tmp_path / "late", "--shared", fleet)
    assert counts("warm", fleet, *options) == (7, 0, 7, 0, 0)


@compiled
def test_a_call_that_may_tune_keeps_an_old_choice_that_is_still_good(tmp_path):
    ct.cache.load(support.moved(exchange.read(BUNDLE), tmp_path / "old.jsonl"))
    x, w = MAKE["noise"](1, 12, 12, 16), MAKE["noise"](16, 5, 5, 1)
    assert ct.plan_forward(x, w, groups=16, stride=2, layout="NHWC").source == "cache"


@pytest.mark.parametrize("setting", [{"on_miss": "error"}, {"deterministic": True}])
def test_a_search_of_only_removed_algorithms_hits_until_a_call_may_tune(tmp_path, setting):
    def cut_down(entry):
        (search,) = entry.searches
        table = tuple(m for m in search.measurements if m.algorithm.startswith("depthwise:"))
        return entry._replace(searches=(search._replace(measurements=table),))

    entries = map(cut_down, entries_of(support.FOLDER / "slow_choices", tmp_path))
    ct.cache.load(bundle := support.moved(entries, tmp_path / "old.jsonl"))
    x, w = (np.ones(shape, "float32") for shape in SLOW[0])
    with ct.settings(**setting), counting() as grown:
        assert (ct.conv_forward(x, w) == 15).all()
    assert (grown.hits, grown.misses) == (1, 0)
    assert counts("check", bundle, "--device", "cpu", "--on-miss", "error") == (2, 0, 2, 0, 0)
    assert ct.plan_forward(x, w).source == "tuned"


@compiled
class TestSlowChoices:
    # Both searches chose depthwise, which is gone.
    NEXT_BEST = frozenset([("cache", "onednn" if load() else "im2col")])

    @pytest.fixture(autouse=True)
    def bundle(self, tmp_path, one_thread):
        entries = entries_of(support.FOLDER / "slow_choices", tmp_path)
        ct.cache.load(bundle := support.moved(entries, tmp_path / "old.jsonl"))
        return bundle

    def choices(self):
        plans = [ct.plan_forward(*(np.ones(shape, "float32") for shape in pair)) for pair in SLOW]
        return {(plan.source, plan.algorithm.partition(":")[0]) for plan in plans}

    @pytest.mark.parametrize(
        "setting", [{"on_miss": "error"}, {"on_miss": "nearest"}, {"deterministic": True}]
    )
    def test_they_hit_where_no_call_may_tune(self, setting):
        with ct.settings(**setting):
            assert self.choices() == self.NEXT_BEST

    def test_a_call_renews_them_once(self, restart):
        assert self.choices() == {("tuned", "native")}
        restart()
        assert self.choices() == {("cache", "native")}

    def test_they_serve_if_a_search_does_not_fit_in_memory(self, monkeypatch):
        monkeypatch.setattr("convtune.backends.cpu.machine.available_memory", lambda: 0)
        assert self.choices() == self.NEXT_BEST

    def test_gradual_tuning_renews_them(self, monkeypatch):
        monkeypatch.setattr("convtune.tuning.search.gradual.SHARE", 1e9)
        ct.configure(on_miss="gradual")
        x, w = (np.ones(shape, "float32") for shape in SLOW[0])
        with counting() as grown:
            for _ in range(300):
                ct.conv_forward(x, w)
        assert (grown.tuned, grown.misses) == (1, 0)
        assert ct.plan_forward(x, w).algorithm.startswith("native:")

    def test_check_counts_them_and_warm_renews_them(self, bundle):
        printed = run("check", bundle, "--device", "cpu").stdout
        assert "2 of the cached are from an earlier convtune" in printed
        assert run("show").stdout.count("(old)") == 2
        result = run("warm", bundle, "--device", "cpu", "--json")
        assert json.loads(result.stdout)["tuned"] == 2
        assert "[2/2] renewed forward" in result.stderr
        assert "(old)" not in run("show").stdout
        assert "earlier" not in run("check", bundle, "--device", "cpu").stdout
        assert self.choices() == {("cache", "native")}
        # Convtune 0.1 ranks by generation alone, so it too takes the new search.
        assert {(entry.generation, len(entry.searches)) for entry in stored()} == {(1, 1)}
