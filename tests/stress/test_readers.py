"""Whatever a file holds, it is read or refused by name, within a cap on time and memory."""

import json
import os
import subprocess
import sys

import pytest

import convtune as ct
from convtune import workloads
from tests.stress import samples
from tests.stress.extremes import EXTREMES
from tests.stress.support import seeds, sized
from tests.support import ROOT

pytest.importorskip("onnx")
psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")

CACHES = ("bundle.jsonl", "bundle.jsonl.gz", "cache.sqlite", "layers.jsonl")
WORKLOADS = tuple(kind for kind in samples.KINDS if kind not in CACHES)
QUICK_EXTREMES = (
    "a dotted key",
    "a dotted header",
    "accents in a key",
    "accents in a number",
    "aliases as a section",
    "aliases as a key",
    "many columns",
    "many axes",
    "many measurements",
    "doubled functions",
)


@pytest.fixture
def fuzz(tmp_path, monkeypatch, counts):
    monkeypatch.setenv("CONVTUNE_CACHE_DIR", "off")

    def run(sources, span=range(0)):
        result = tmp_path / "result.json"
        arguments = map(str, (result, span.start, span.stop, *sources))
        done = subprocess.run(
            [sys.executable, "-m", "tests.stress.fuzzing", *arguments],
            cwd=ROOT,
            # Each thread's own arena would reserve 64 MiB of the capped address space.
            env=os.environ | {"MALLOC_ARENA_MAX": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=1800,
        )
        label = tmp_path / "current/label"
        assert done.returncode == 0, (label.exists() and label.read_text(), done.stderr[-3000:])
        found = json.loads(result.read_text())
        assert not found["faults"], "\n".join(found["faults"])
        counts.update({f"files {outcome}": count for outcome, count in found["counts"].items()})
        return found["counts"]

    return run


@pytest.mark.parametrize(
    ("kinds", "span"),
    [(WORKLOADS, seeds(30, 3000)), (CACHES, seeds(5, 500))],
    ids=["workloads", "caches"],
)
def test_damaged_files(fuzz, kinds, span):
    found = fuzz(kinds, span)
    assert found["read"] + found["refused"] == len(kinds) * len(span)
    assert min(found.values()) > len(span) / 2, "the damage is too light or too heavy"


def test_extreme_files(fuzz):
    names = sized(QUICK_EXTREMES, EXTREMES)
    assert sum(fuzz(names).values()) == len(names)


@pytest.mark.parametrize("kind", WORKLOADS)
def test_the_samples_are_sound(tmp_path, kind):
    ((_, name, data),) = samples.damaged(kind, 0, 1)
    (tmp_path / name).write_bytes(data)
    workload = workloads.load(tmp_path / name)
    assert len(workload) >= 5
    assert not workload.unresolved


def test_a_model_that_exhausts_onnx_ends_only_its_own_process(tmp_path):
    before = psutil.Process().children()
    (tmp_path / "m.onnx").write_bytes(EXTREMES["a doubled shape"][1]())
    with pytest.raises(
        ct.ArgumentError, match=r"m\.onnx cannot be read: .*more than 60 s or 1 GiB"
    ):
        workloads.load(tmp_path / "m.onnx")
    assert set(psutil.Process().children()) <= set(before)
