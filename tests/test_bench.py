"""The benchmarks' machinery. No test here judges a time."""

import json
import subprocess
import sys

import pytest

from bench import gpu, harness, plot
from tests.support import ROOT


def test_rivals_take_turns_and_are_judged_by_medians():
    turns, slow = [], iter([1, 1, 9, 9, 2, 2])

    def rival(name, seconds):
        return lambda repeats: turns.append(name) or seconds() * repeats

    timers = {"a": rival("a", lambda: next(slow)), "b": rival("b", lambda: 1e-3)}
    assert harness.interleaved(timers, 3, on_cpu=False) == pytest.approx({"a": 2, "b": 1e-3})
    assert "".join(turns[::2]) == "abbaab"


def test_the_table_and_the_plot_have_every_problem():
    def row(pass_, *seconds):
        sides = ("convtune", "fastest", "pytorch")
        return {"pass": pass_, "seconds": dict(zip(sides, seconds, strict=True))}

    rows = [row("forward", 2, 1, 8), row("forward", 2, 2, 1), row("backward_data", 4, 4, 8)]
    assert plot.table_row("a", rows) == "| a | 3 | 2.00 | 2.00 |  | 2.00 | 1.59 | 0.50 | 1 |"
    assert plot.drawing({"a": rows}).count("h0") == 3


def test_the_gpu_script_goes_on_after_a_failure_and_stops_at_its_limit(tmp_path):
    todo = [
        gpu.Step("fails", ("convtune", "--unknown"), 60),
        gpu.Step("passes", ("convtune", "--version"), 60, "version.txt"),
        gpu.Step("hangs", ("timeit", "import time; time.sleep(99)"), 0.2),
    ]
    outcomes = gpu.run_all(todo, tmp_path, 200)
    assert list(outcomes.values()) == ["failed with 2", "passed", "out of time"]
    assert json.loads((tmp_path / "summary.json").read_text()) == outcomes
    assert (tmp_path / "version.txt").read_text().startswith("convtune ")
    assert set(gpu.run_all(todo, tmp_path, 0).values()) == {"not run"}


def test_the_convolution_benchmark_checks_and_saves_every_result(tmp_path):
    pytest.importorskip("torch")
    workload, output = tmp_path / "w.toml", tmp_path / "out.json"
    workload.write_text(
        "[[conv]]\ninput = [4, 9, 9]\nfilters = 4\nkernel = 3\nbias = true\nactivation = 'silu'\n"
        "residual = true\nlayout = 'NHWC'\ndtype = ['float32', 'bfloat16']\n"
    )
    options = ["--device", "cpu", "--rounds", "1", "--output", output]
    subprocess.run(
        [sys.executable, "-m", "bench.convolution", workload, *options], cwd=ROOT, check=True
    )
    rows = json.loads(output.read_text())["rows"]
    assert [row["wrong"] for row in rows] == [[]] * 8
    assert all(0 < row["errors"]["convtune"] < 0.02 for row in rows)
