"""The benchmark of whole models. No test here judges a time."""

import json
import re
import sys

import pytest

from tests.required import run_with_required_only

pytest.importorskip("torch")

SMALL = ["--rounds", "1", "--cases", "small", "small_training", "--sides"]


def test_it_checks_and_saves_every_result(tmp_path, quick_searches, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    output, sides = tmp_path / "out.json", ["optimize", "convert", "pytorch", "inductor"]
    run_with_required_only("-m", "bench.whole_models", *SMALL, *sides, "--output", output)
    rows = json.loads(output.read_text())["rows"]
    assert [list(row["seconds"]) for row in rows] == [sides, ["convert", "pytorch"]]


def test_a_wrong_result_fails_its_case_and_no_other(monkeypatch, tmp_path):
    from bench import whole_models

    output = tmp_path / "out.json"
    monkeypatch.setattr(sys, "argv", ["", *SMALL, "optimize", "pytorch", "--output", str(output)])
    monkeypatch.setitem(whole_models.SIDES, "optimize", lambda model, x: lambda: 2 * model(x))
    assert whole_models.main() == 1
    saved = json.loads(output.read_text())
    assert [row["case"] for row in saved["rows"]] == ["small_training"]
    assert "optimize is wrong on small" in saved["failures"][0]


@pytest.mark.parametrize(
    ("case", "device", "lines"),
    [
        ("resnet50_batch32_bfloat16", "cuda:0", ["(target 1.5: met)", "(target 1: MISSED)"]),
        ("resnet50_bfloat16", "cuda:0", ["(target 3: MISSED)", "(target 1: MISSED)"]),
        ("resnet50_bfloat16", "cpu", []),
        ("resnet50", "cuda:0", []),
    ],
)
def test_only_the_gpu_targets_own_cases_are_judged(capsys, case, device, lines):
    from bench.whole_models import print_row

    seconds = {"inductor": 0.9, "optimize": 1, "pytorch": 2}
    print_row({"case": case, "seconds": seconds}, list(seconds), device)
    assert re.findall(r"\(.*\)", capsys.readouterr().out) == lines
