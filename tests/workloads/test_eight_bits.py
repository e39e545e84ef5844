"""8-bit layers in workloads, recordings and the commands that read them."""

import numpy as np
import pytest

import convtune as ct
from convtune import workloads
from convtune.core.dtypes import FP8
from tests import devices
from tests.cli.support import counts, run
from tests.eight_bits import Layer
from tests.reference import Geometry
from tests.support import Case

pytestmark = pytest.mark.usefixtures("quick_searches")

TEXT = "[[conv]]\ninput = [8, 6, 5]\nfilters = 4\nkernel = 3\nbias = true\nactivation = 'relu'\n"
CASE = Case("forward", (1, 8, 6, 5), (4, 8, 3, 3), Geometry.plain(2), bias=True, scales=True)


@pytest.fixture
def write(tmp_path):
    def written(more=""):
        (tmp_path / "net.toml").write_text(TEXT + more)
        return tmp_path / "net.toml"

    return written


def test_a_dtype_means_that_type_in_and_out(write, tmp_path):
    arguments = write(), "--dtype", "int8,fp8", "--device", "cpu"
    assert counts("warm", *arguments) == (4, 4, 0, 0, 0)  # with and without the epilogue
    assert counts("check", *arguments) == (4, 0, 4, 0, 0)
    with ct.settings(on_miss="error"):
        for dtype in ("int8", FP8):
            layer = Layer(
                CASE._replace(dtype=dtype, activation="relu"),
                dtype,
                0,
                -9 * (dtype == "int8"),
            )
            layer.assert_right(layer.run(devices.Cpu())[1])
    assert "result=int8" in run("show").stdout
    run("report", *arguments, "--output", tmp_path / "report.html")
    assert f"Batch 1, {FP8}, NCHW" in (tmp_path / "report.html").read_text("utf-8")
    run("export", tmp_path / "bundle.jsonl")
    assert counts("check", tmp_path / "bundle.jsonl", "--device", "cpu") == (4, 0, 4, 0, 0)


def test_the_keys_of_a_quantized_layer(write):
    path = write(
        "dtype = 'int8'\nresult = 'bf16'\nalpha = 'number'\nx_zero_point = true\nfrozen = true"
    )
    (job,) = workloads.load(path)
    case = CASE._replace(dtype="int8", activation="relu", scales=False, alpha=2)
    assert job.problem.key == Layer(case, "bfloat16", 55, frozen=True).problem.key


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("dtype = 'int8'\npasses = 'dgrad'", "int8 is only for the forward convolution"),
        ("dtype = 'fp8'\nresult = 'int8'", "for an x of float8_e4m3fn"),
        ("dtype = 'uint8'\nresult = 'int32'", "an int32 result is the exact sums"),
        ("dtype = 'int8'\ntransposed = true\nfrozen = true", "only for the forward"),
        ("dtype = 'int32'", "dtype"),
    ],
)
def test_bad_layers(write, more, message):
    with pytest.raises(ct.ArgumentError, match=f"net.toml.*{message}"):
        workloads.load(write(more))


def test_a_recording_is_warmed_and_may_change_its_dtype(tmp_path, restart):
    layer, path = Layer(CASE._replace(dtype="uint8", beta=0.5), "int8", 3, 4), tmp_path / "seen"
    with ct.settings(record=path, on_miss="heuristic"):
        layer.run(devices.Cpu())
        ct.conv_backward_data(np.ones((1, 1, 4)), np.ones((1, 1, 1)), (1, 1, 4))
    assert counts("warm", path, "--device", "cpu") == (2, 2, 0, 0, 0)
    restart()
    with ct.settings(on_miss="error"):
        layer.assert_right(layer.run(devices.Cpu())[1])
    (narrow,), (wide, _) = (workloads.load(path, {"dtype": name}) for name in (FP8, "float16"))
    assert (narrow.problem.dtypes, wide.problem.dtypes) == ((FP8,) * 3, ("float16",) * 3)
    path.write_text(path.read_text().replace('"forward"', '"backward_data"'))
    with pytest.raises(ct.ArgumentError, match="line 1: uint8 is only for the forward"):
        workloads.load(path)


@pytest.mark.cudnn
def test_planning_for_a_gpu(write):
    assert "eng" in run("plan", write(), "--dtype", "int8", "--gpu", "a100").stdout
    refusal = run("plan", write(), "--dtype", "fp8", "--gpu", "a100", code=1).stderr
    assert "float8 needs sm_89" in " ".join(refusal.split())
