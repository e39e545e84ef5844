"""The machinery of the benchmark of the GPU's targets. No test here judges a time."""

import json
import subprocess
import sys

import pytest

from bench import gpu
from tests.support import ROOT


def test_the_gpu_script_fits_its_limit_and_hands_workloads_on(tmp_path):
    steps = {step.name: step for step in gpu.steps(tmp_path, [tmp_path / "more.csv"])}
    assert sum(step.seconds for step in steps.values()) <= gpu.LIMIT < 480
    assert str(tmp_path / "more.csv") in steps["targets"].arguments


def test_the_summary_judges_each_target():
    pytest.importorskip("torch")
    from bench import targets

    def row(seconds, workspace, algorithm, fused=False):
        sides = ("convtune", "fastest", "pytorch")
        figures = {"seconds": seconds, "workspace": workspace}
        return {"algorithm": algorithm, "fastest_algorithm": "a", "fused": fused} | {
            name: dict(zip(sides, values, strict=True)) for name, values in figures.items()
        }

    rows = [
        row((1.1, 1, 1.2), (0, 131, 0), "b"),
        row((1.1, 1, 1.2), (2**20, 2**22, 2**20), "b"),
        row((1, 1, 1.25), (0, 0, 0), "a", fused=True),
    ]
    fastest, default, workspace, cost, trades, fused = targets.summary(rows)
    assert fastest.endswith("1.20 times as fast over 2 (target 1.1: met)")
    assert default.endswith("1.09 times as fast over 2 (target 1.0: met)")
    assert workspace.endswith("(target half: MISSED)")
    assert "+10.0% in time" in cost
    assert trades.endswith("in 2 of 2, and in 1 for under 1 MiB")
    assert fused.endswith("1.25 times as fast over 1 (target 1.3: MISSED)")


def test_a_table_gives_three_passes_and_a_fused_one_in_both_formats(tmp_path):
    pytest.importorskip("torch")
    table, output = tmp_path / "shapes.csv", tmp_path / "out.json"
    table.write_text("n,c,h,w,k,r,s,pad_h,pad_w,stride_h,stride_w\n2,4,9,9,4,3,3,1,1,1,1\n")
    options = ["--only", "--device", "cpu", "--rounds", "1", "--output", output]
    subprocess.run([sys.executable, "-m", "bench.targets", table, *options], cwd=ROOT, check=True)
    rows = json.loads(output.read_text())["rows"]
    assert len({(row["pass"], row["dtype"], row["fused"]) for row in rows}) == len(rows) == 8
    assert [row["wrong"] for row in rows] == [[]] * 8
