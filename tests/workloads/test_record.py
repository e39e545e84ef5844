"""Production with ``on_miss="nearest"`` and ``record``, and warming offline afterwards."""

import json
import subprocess

import pytest

import convtune as ct
from convtune import workloads
from convtune.core.problem import Epilogue
from tests.cli.support import counts, run
from tests.reference import Geometry
from tests.support import Case, assert_close, counting, problem, python, python_command, random

PROGRAM = """
    w, shared = np.ones((2, 2, 3), "float32"), list(range(5, 25))
    for width in shared + [int(sys.argv[1])] + shared:
        ct.conv_forward(np.ones((1, 2, width), "float32"), w, activation="relu")
    out = np.ones((1, 2, 5), "float32")
    ct.conv_backward_data(out[..., :3].copy(), w, out.shape, alpha=2, beta=1, out=out)
    ct.conv_forward(out[:0], w)
    print(ct.stats().misses)
"""


def test_many_processes_leave_exactly_the_problems_they_met(tmp_path, monkeypatch):
    path = tmp_path / "new folder" / "met.toml"
    with monkeypatch.context() as patch:
        patch.setenv("CONVTUNE_RECORD", str(path))
        patch.setenv("CONVTUNE_ON_MISS", "nearest")
        programs = [
            subprocess.Popen(python_command(PROGRAM, 30 + n), stdout=subprocess.DEVNULL)
            for n in range(4)
        ]
        assert [program.wait() for program in programs] == [0] * 4
    relu = Epilogue(activation="relu")
    expected = {
        problem("forward", (1, 2, n), (2, 2, 3), epilogue=relu)
        for n in (*range(5, 25), 30, 31, 32, 33)
    }
    expected.add(
        problem("backward_data", (1, 2, 5), (2, 2, 3), epilogue=Epilogue(alpha=True, beta=True))
    )
    assert {job.problem for job in workloads.load(path)} == expected
    assert len(path.read_text().splitlines()) == 25
    assert counts("warm", path, "--device", "cpu") == (25, 25, 0, 0, 0)
    assert python(PROGRAM, 33).strip() == "0"


def test_hits_and_refused_misses_are_recorded_and_options_apply(tmp_path):
    x, w = random((1, 2, 8)), random((2, 2, 3))
    ct.conv_forward(x, w)
    with ct.settings(record=tmp_path / "r", on_miss="error"):
        ct.conv_forward(x, w)
        with pytest.raises(ct.CacheMissError):
            ct.conv_backward_filter(x, x, w.shape, padding=1)
    assert [job.problem.pass_ for job in workloads.load(tmp_path / "r")] == [
        "forward",
        "backward_filter",
    ]
    changed = workloads.load(tmp_path / "r", {"batch": "2,3", "passes": "forward", "dtype": "half"})
    assert [job.problem for job in changed] == [
        problem("forward", (n, 2, 8), (2, 2, 3), "float16") for n in (2, 3)
    ]


@pytest.mark.cudnn
def test_tf32_and_alignment_are_recorded_as_they_were(gpu, tmp_path):
    x, w = gpu.misaligned(random((1, 8, 8))), gpu.array(random((8, 8, 3)))
    with ct.settings(record=tmp_path / "r", on_miss="heuristic", allow_tf32=True):
        ct.conv_forward(x, w)
    assert ct.warm(tmp_path / "r")["problems"] == 1
    with ct.settings(on_miss="error", allow_tf32=True):
        assert ct.plan_forward(x, w).source == "cache"


def test_a_line_cut_short_costs_only_itself(tmp_path):
    path = tmp_path / "r"
    ct.configure(record=path, on_miss="heuristic")
    ct.conv_forward(random((1, 2, 8)), random((2, 2, 3)))
    with path.open("a") as file:
        file.write('{"pass": "forw')
    ct.conv_forward(random((1, 2, 9)), random((2, 2, 3)))
    with pytest.warns(ct.TuningWarning, match="line 2"):
        assert len(workloads.load(path)) == 2


@pytest.mark.parametrize("target", ["mine.toml", "mine.toml/below"])
def test_trouble_with_the_file_fails_nothing_and_overwrites_nothing(tmp_path, target):
    (tmp_path / "mine.toml").write_text("[[conv]]\n")
    ct.configure(record=tmp_path / target)
    with pytest.warns(ct.CacheWarning, match="cannot be recorded") as caught:
        for width in (8, 9):
            ct.conv_forward(random((1, 2, width)), random((2, 2, 3)))
    assert len(caught) == 1
    assert (tmp_path / "mine.toml").read_text() == "[[conv]]\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("groups=1", "groups=3"), "groups is 3"),
        (("x=1x2x8", "x=-1x-2x8"), "do not describe"),
        (("x=1x2x8", f"x={2**50}x2x8"), "too large for any device"),
        (("x=1x2x8 w=2x2x3", "x=1x2x8 w=2x-2x-3"), "no call poses"),
        (("stride=1", "stride=0"), "do not describe"),
        (("stride=1", "stride=1x1"), "do not describe"),
        (('"problem"', '"problems"'), "did you mean 'problem'"),
    ],
)
def test_an_edited_recording_is_checked(tmp_path, change, message):
    line = json.dumps({"pass": "forward", "problem": problem("forward", (1, 2, 8), (2, 2, 3)).key})
    (tmp_path / "r").write_text(f"{line}\n{line.replace(*change)}\n")
    errors = run("warm", tmp_path / "r", code=2).stderr
    assert "line 2" in errors
    assert message in errors


def test_a_saved_workload_loads_as_it_was(tmp_path):
    whole = workloads.load("unet3d")
    whole.save(tmp_path / "saved.json")
    assert workloads.load(tmp_path / "saved.json").jobs == whole.jobs


LAYER = Case("forward", (1, 16, 12, 12), (16, 16, 3, 3), Geometry.plain(2, 1))


def at(batch, **more):
    return LAYER._replace(x=(batch, *LAYER.x[1:]), **more)


def test_nearest_borrows_the_nearest_batchs_choice(device):
    with ct.settings(on_miss="nearest"):
        assert at(3).run(device)[0].source == "heuristic"
    warmed = {batch: at(batch).run(device)[0] for batch in (1, 9)}
    with ct.settings(on_miss="nearest"), counting() as grown:
        for batch, nearest in ((3, 1), (5, 9), (12, 9)):
            plan, found = at(batch).run(device)
            assert (plan.source, plan.measurements) == ("nearest", warmed[nearest].measurements)
            assert plan.algorithm == warmed[nearest].algorithm
            assert_close(found, at(batch).expected())
        fused = at(2, bias=True, activation="silu")
        assert_close(fused.run(device)[1], fused.expected())
        assert fused.run(device)[0].source == "nearest"
        assert at(2, dtype="float64").run(device)[0].source == "heuristic"
    assert (grown.tuned, grown.hits) == (0, 0)


def test_a_borrowed_choice_respects_the_limit_at_its_own_batch(device):
    table = at(1, order="NHWC", dtype="float16").run(device)[0].measurements
    limit = max(m.workspace for m in table)
    with ct.settings(on_miss="nearest", workspace_limit=limit):
        plan, found = at(24, order="NHWC", dtype="float16").run(device)
    assert plan.workspace <= limit
    assert_close(found, at(24, order="NHWC", dtype="float16").expected())
