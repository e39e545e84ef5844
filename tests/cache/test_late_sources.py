"""A shared source that fails at first is asked again, and then serves running programs."""

import gc
import queue
import threading
import time
from types import SimpleNamespace

import pytest

import convtune as ct
from convtune import config
from convtune.cache import exchange, shared, tiers
from convtune.cache.places import local
from convtune.tuning.tuner import tuner
from tests.cache.support import CHILD, W, plan, source, write
from tests.support import NEVER, counting, needs_posix, python, random


@pytest.fixture
def clock(monkeypatch):
    """Holds a source's thread in each pause. ``retry`` ends one, and returns its length."""
    pauses, go, arrived = queue.SimpleQueue(), threading.Semaphore(0), threading.Event()

    def sleep(seconds):
        if seconds:
            pauses.put(seconds)
            go.acquire()

    def retry(meanwhile=int):
        seconds = pauses.get(timeout=NEVER)
        meanwhile()
        go.release()
        return seconds

    monkeypatch.setattr(shared, "time", SimpleNamespace(sleep=sleep, monotonic=time.monotonic))
    listeners = [*tiers.opened._listeners, lambda *late: arrived.set()]
    monkeypatch.setattr(tiers.opened, "_listeners", listeners)
    yield SimpleNamespace(retry=retry, arrived=arrived)
    tiers.opened.reset()
    go.release()


def test_a_busy_server_comes_to_serve_the_calls_that_had_missed(tuned, web, clock):
    web.busy, x = 4, random((1, 2, 8))
    ct.configure(shared=f"{web.url}/tuned.jsonl", on_miss="heuristic")
    with pytest.warns(ct.CacheWarning, match="503"), counting() as before:
        ct.conv_forward(x, W)
    clock.retry()
    assert clock.arrived.wait(NEVER)
    with counting() as after:
        ct.conv_forward(x, W)
    assert (before.hits, after.hits, after.misses) == (0, 1, 0)
    assert (tiers.troubles(config.current()), len(web.requests)) == ([], 5)


def test_the_pause_grows_to_a_limit_until_a_bundle_is_published(tuned, tmp_path, clock):
    ct.configure(shared=tmp_path / "late.jsonl", on_miss="error")
    with pytest.warns(ct.CacheWarning), pytest.raises(ct.CacheMissError, match="no such bundle"):
        source(8)
    assert [clock.retry() for _ in range(12)] == [*(2**n / 2 for n in range(10)), 300, 300]
    clock.retry(meanwhile=lambda: tuned.rename(tmp_path / "late.jsonl"))
    assert (clock.arrived.wait(NEVER), source(8)) == (True, "cache")


def test_a_retry_loses_no_bundle_that_had_come(tuned, tmp_path, clock, monkeypatch):
    for name, known in zip("ab", exchange.read(tuned), strict=True):
        write(tmp_path / "fleet" / f"{name}.jsonl", [known])
    failing, read = ["b.jsonl"], local._open

    def flaky(path):
        if path.endswith(failing[0]):
            raise OSError("Stale file handle")
        return read(path)

    monkeypatch.setattr(local, "_open", flaky)
    ct.configure(shared=tmp_path / "fleet", on_miss="heuristic")
    with pytest.warns(ct.CacheWarning, match="Stale"):
        assert [source(8), source(9)] == ["cache", "heuristic"]
    failing[0] = "a.jsonl"
    clock.arrived.clear()
    clock.retry()
    assert clock.arrived.wait(NEVER)
    assert [source(8), source(9)] == ["cache", "cache"]


@needs_posix
def test_a_forked_worker_goes_on_asking(tuned, tmp_path):
    code = """
    import os, signal, time
    ct.configure(shared=sys.argv[2], on_miss="heuristic")
    print(source(8), flush=True)
    if os.fork() == 0:
        signal.alarm(60)
        os.rename(sys.argv[1], sys.argv[2])
        while source(8) != "cache":
            time.sleep(0.02)
        os._exit(0)
    print(os.wait()[1])
    """
    assert python(CHILD + code, tuned, tmp_path / "late.jsonl").split() == ["heuristic", "0"]


def unlike_the_heuristic(bundle):
    """Return a bundle's entries, cut down to an algorithm that the heuristic does not choose."""
    with ct.settings(deterministic=True, cache_dir="off"):
        usual = {plan(width).algorithm for width in (8, 9)}
    for known in exchange.read(bundle):
        (search,) = known.searches
        others = tuple(m for m in search.measurements if m.algorithm not in usual)
        yield known._replace(searches=(search._replace(measurements=others),))


@pytest.mark.parametrize("evicted", [False, True])
def test_a_late_source_changes_no_deterministic_choice(tuned, tmp_path, clock, evicted):
    entries, late = list(unlike_the_heuristic(tuned)), tmp_path / "late.jsonl"
    ct.configure(shared=late, deterministic=True)
    with pytest.warns(ct.CacheWarning):
        first = plan(8).algorithm
    clock.arrived.clear()
    clock.retry(meanwhile=lambda: write(tmp_path / "new.jsonl", entries).rename(late))
    assert clock.arrived.wait(NEVER)
    if evicted:
        tuner.plans.cache_clear()
        gc.collect()
    assert (plan(8).algorithm, source(8), source(9)) == (first, "heuristic", "cache")
    ct.cache.load(late)  # the program itself changes the cache
    assert (plan(8).algorithm != first, source(8)) == (True, "cache")


def test_another_calls_search_changes_no_deterministic_choice():
    with ct.settings(deterministic=True):
        first = plan(8).algorithm
    assert source(8) == "tuned"
    with ct.settings(deterministic=True):
        assert (plan(8).algorithm, source(8)) == (first, "heuristic")
