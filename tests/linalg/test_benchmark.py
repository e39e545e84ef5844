"""The benchmark runs. No test here judges a time."""

import json
import subprocess
import sys

from tests.support import ROOT


def test_the_benchmark_checks_and_saves_its_results(tmp_path):
    options = ["--device", "cpu", "--rounds", "1", "--only", "1,000", "--output", tmp_path / "out"]
    subprocess.run([sys.executable, "-m", "bench.linalg", *options], cwd=ROOT, check=True)
    rows = json.loads((tmp_path / "out").read_text())["rows"]
    assert [row["wrong"] for row in rows] == [[], []]
    assert all(0 < row["errors"]["convtune"] < 1e-5 for row in rows)
