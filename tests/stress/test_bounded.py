"""However long a process convolves, what it holds stops growing."""

import json
import subprocess
import sys

import pytest

from tests.stress.support import sized
from tests.support import ROOT

pytest.importorskip("psutil")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figures")

# What depends on the shapes that are held at the moment may vary by a fraction and an amount.
NOISE = {
    "resident bytes": (0.08, 0),
    "malloc bytes": (0.02, 2**20),
    "heap blocks": (0.002, 500),
    "oneDNN objects": (0.01, 100),
}


@pytest.fixture
def soak(monkeypatch, counts):
    def run(work, count, shrink):
        monkeypatch.setenv("CONVTUNE_EFFORT", "quick")
        command = [sys.executable, "-m", "tests.stress.soak", work, str(count), str(shrink)]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1800)
        assert done.returncode == 0, done.stderr
        *_, middle, _, last = json.loads(done.stdout)
        tuned = last.pop("tuned")
        for name, held in last.items():
            fraction, amount = NOISE.get(name, (0, 0))
            assert held <= middle[name] * (1 + fraction) + amount, f"{name} keep growing"
            if name in NOISE:
                counts[f"{name} after {count:,} {work}, with caches of 1/{shrink}"] = held
        return tuned

    return run


def test_warm_calls(soak):
    assert soak("calls", sized(1000, 100_000), shrink=1) == 8


def test_new_shapes_by_the_heuristic(soak, monkeypatch):
    monkeypatch.setenv("CONVTUNE_ON_MISS", "heuristic")
    assert soak("shapes", sized(200, 10_000), shrink=sized(128, 1)) == 0


def test_new_shapes_that_are_tuned(soak):
    count = sized(25, 3000)
    assert soak("shapes", count, shrink=sized(256, 4)) == count
