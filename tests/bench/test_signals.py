"""The benchmark runs. No test here judges a time."""

import json

from tests.required import run_with_required_only


def test_the_benchmark_checks_and_saves_its_results(tmp_path):
    options = ["--rounds", "1", "--only", "128x128 with 15x15", "--output", tmp_path / "out"]
    run_with_required_only("-m", "bench.signals", *options)
    rows = json.loads((tmp_path / "out").read_text())["rows"]
    assert [row["wrong"] for row in rows] == [False, False]
    assert all(min(row["peak"].values()) >= 4 * 128 * 128 for row in rows)


def test_it_has_rows_for_hard_data(tmp_path):
    only = "31x31 float32, a few NaNs"
    options = ["--rounds", "1", "--checks", "--only", only, "--output", tmp_path / "out"]
    run_with_required_only("-m", "bench.signals", *options)
    (row,) = json.loads((tmp_path / "out").read_text())["rows"]
    assert not row["wrong"] and row["seconds"].keys() == {"hard", "noise", "direct"}


def test_it_has_rows_for_ndimage_and_for_new_shapes(tmp_path):
    only = "gaussian_filter 128x128 |new shapes: signal.oa"
    options = ["--rounds", "1", "--only", only, "--output", tmp_path / "out"]
    run_with_required_only("-m", "bench.signals", *options)
    warm, new = json.loads((tmp_path / "out").read_text())["rows"]
    assert warm["best"] == "ndimage" and new["new"] > 0
