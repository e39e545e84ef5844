"""The benchmark runs. No test here judges a time."""

import json

from tests.required import run_with_required_only


def test_each_kind_of_row_is_checked_and_saved(tmp_path):
    only = "128 with 15x15 float32|filter 128x128 |31x31 float32, a few NaNs|shapes: signal.oa"
    options = ["--rounds", "1", "--checks", "--only", only, "--output", tmp_path / "out"]
    run_with_required_only("-m", "bench.signals", *options)
    plain, smooth, hard, new = rows = json.loads((tmp_path / "out").read_text())["rows"]
    assert not any(row["wrong"] for row in rows)
    assert min(plain["peak"].values()) >= 4 * 128 * 128 and smooth["best"] == "ndimage"
    assert hard["seconds"].keys() == {"hard", "noise", "direct"} and new["new"] > 0
