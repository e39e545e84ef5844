"""The machinery of the benchmark of the host's time. No test here judges a time."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.cudnn


def rows_of(module, folder):
    pytest.importorskip("torch")
    output, environment = folder / "rows.json", os.environ | {"CUPY_CACHE_DIR": str(folder)}
    command = [sys.executable, "-m", module, "--rounds", "1", "--repeats", "2", "--output", output]
    subprocess.run(command, check=True, env=environment, cwd=ROOT)
    return json.loads(output.read_text())


def test_every_form_runs_and_the_model_is_replayed(tmp_path):
    pytest.importorskip("transformers")
    *forms, model = rows_of("bench.host_forms", tmp_path)
    assert {"gemm", "cufft:whole"} < {row["algorithm"] for row in forms}
    assert (model["plain_launches"], model["replayed_launches"]) == (53, 0)


def test_every_row_reaches_cudnns_launch(tmp_path):
    rows = rows_of("bench.host_time", tmp_path)
    assert [row["addresses"] for row in rows] == ["recur", "never recur"] * 3
    assert [row["ratio"] for row in rows] == [
        pytest.approx(row["us"] / row["pytorch_us"]) for row in rows
    ]
