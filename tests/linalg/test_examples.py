"""The manual's examples and the benchmark run. No test here judges a time."""

import json
import re
import subprocess
import sys

from tests.support import ROOT, python


def test_the_examples_of_the_manual():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/linalg.md").read_text(), re.DOTALL)
    assert len(examples) >= 3
    python("\n".join(examples))


def test_the_benchmark_checks_and_saves_its_results(tmp_path):
    options = ["--device", "cpu", "--rounds", "1", "--only", "1,000", "--output", tmp_path / "out"]
    subprocess.run([sys.executable, "-m", "bench.linalg", *options], cwd=ROOT, check=True)
    rows = json.loads((tmp_path / "out").read_text())["rows"]
    assert [row["wrong"] for row in rows] == [[], []]
    assert all(0 < row["errors"]["convtune"] < 1e-5 for row in rows)
