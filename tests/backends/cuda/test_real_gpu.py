"""What only a real GPU can show, beside the conformance tests."""

import json

import numpy as np
import pytest

import convtune as ct
from convtune.backends.cuda.cudnn.models import offline_planner
from convtune.core.dtypes import FP8
from tests.devices import Real
from tests.eight_bits import Layer
from tests.reference import Geometry
from tests.support import Case, assert_close, random

pytestmark = pytest.mark.gpu

LAYER = Case(
    "forward",
    (8, 64, 28, 28),
    (64, 64, 3, 3),
    Geometry.plain(2, 1),
    "float16",
    bias=True,
    activation="silu",
)


@pytest.fixture
def card():
    return Real()


def test_work_is_ordered_on_the_current_stream(card):
    x, w, _, bias = map(card.array, LAYER.data())
    ct.conv_forward(x, w, bias=bias, activation="silu", padding=1)
    late, busy = card.cupy.zeros_like(x), card.cupy.ones((4096, 4096), "float32")
    card.cupy.cuda.Device().synchronize()
    with card.cupy.cuda.Stream(non_blocking=True):
        for _ in range(20):
            busy @ busy
        late[...] = x
        found = card.host(ct.conv_forward(late, w, bias=bias, activation="silu", padding=1))
    assert_close(found, LAYER.expected())


def test_a_miss_during_capture_and_its_replay(card, cache_dir):
    x, w, _, bias = map(card.array, LAYER.data())
    with ct.settings(on_miss="heuristic"):  # a thread's handle cannot be made during a capture
        ct.conv_forward(x[:1], w, bias=bias, activation="silu")
    card.cupy.cuda.Device().synchronize()
    with card.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.warns(ct.TuningWarning, match="capture"):
            y = ct.conv_forward(x, w, bias=bias, activation="silu", padding=1)
        graph = stream.end_capture()
        bystanders = [card.cupy.full(2**size, 7, "uint8") for size in range(9, 24)]
        graph.launch()
        assert_close(card.host(y), LAYER.expected())
        assert all((card.host(array) == 7).all() for array in bystanders)
    assert not (cache_dir / "cache.sqlite").exists()


def test_a_large_inverse_is_captured_after_one_call(card):
    a = card.array(2 * np.eye(64))
    ct.linalg.inv(a, check=False)
    card.cupy.cuda.Device().synchronize()
    with card.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        inverse = ct.linalg.inv(a, check=False)
        stream.end_capture().launch()
        assert_close(card.host(inverse), np.eye(64) / 2)


def test_cholesky_and_a_determinant_are_captured_after_one_call(card):
    a = card.array(np.tile([[4.0, 2], [2, 10]], (5, 1, 1)))
    ct.linalg.cholesky(a, check=False), ct.linalg.det(a)
    card.cupy.cuda.Device().synchronize()
    with card.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        factor, determinants = ct.linalg.cholesky(a, check=False), ct.linalg.det(a)
        stream.end_capture().launch()
        assert_close(card.host(factor), np.tile([[2.0, 0], [1, 3]], (5, 1, 1)))
        assert_close(card.host(determinants), np.full(5, 36.0))


def test_gemm_repeats_its_bits_on_two_streams(card):
    x, dy = (card.array(random((32, 28, 28, 64), "float16", seed)) for seed in (0, 1))
    with ct.settings(deterministic=True):
        plan = ct.plan_backward_filter(x, dy, (64, 1, 1, 64), layout="NHWC", algorithm="gemm")
    expected, results = card.host(plan(x, dy)), []
    for stream in [card.cupy.cuda.Stream(non_blocking=True) for _ in range(2)] * 20:
        with stream:
            results.append(plan(x, dy))
    card.cupy.cuda.Device().synchronize()
    assert all((card.host(found) == expected).all() for found in results)


def test_tuning_gives_its_memory_back(card):
    pool = card.cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    xd, wd = (
        ct.TensorDescriptor((32, 128, 1, 128), "float32"),
        ct.FilterDescriptor((128, 128, 7, 7), "float32"),
    )
    assert ct.plan_forward(xd, wd, padding=3, device="cuda:0").source == "tuned"
    assert pool.total_bytes() <= before


def test_the_cards_own_description_plans_without_it(card, tmp_path):
    with card.backend.active():
        (tmp_path / "card.json").write_text(card.backend.planner.target.as_json())
        on_card = {c.name for c in card.backend.candidates(LAYER.problem, "normal", 2**40)}
    assert (
        json.loads((tmp_path / "card.json").read_text())["deviceVer"]
        == 10 * card.backend.platform.capability
    )
    offers = offline_planner(str(tmp_path / "card.json")).offers(LAYER.problem)
    assert on_card & {offer.name for offer in offers}


def test_past_2_to_the_31_elements(card):
    if card.backend.total_memory < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    x = card.cupy.ones((42, 3, 64, 224, 224), "float16")
    w, bias = (
        card.cupy.ones((64, 3, 1, 7, 7), "float16"),
        card.array(np.arange(64, dtype="float16")),
    )
    with ct.settings(on_miss="heuristic"):
        y = ct.conv_forward(x, w, bias=bias, activation="silu", stride=(1, 2, 2), padding=(0, 3, 3))
    assert card.host(y[-1, :, -1, 50, 50]).tolist() == list(range(147, 211))


@pytest.mark.parametrize(("dtype", "result"), [("uint8", "int8"), ("int8", "int32"), (FP8, FP8)])
def test_a_layer_in_8_bits_runs_fused(card, dtype, result):
    case = LAYER._replace(x=(4, 256, 14, 14), w=(64, 256, 3, 3), dtype=dtype, order="NHWC")
    if result == "int32":
        layer = Layer(case._replace(bias=False, activation=None), result, values="end")
    else:
        layer = Layer(case._replace(scales=True, beta=0.7), result, *[0 if dtype == FP8 else 3] * 2)
    if card.backend.platform.capability < (89 if dtype == FP8 else 80):
        pytest.skip("this card has no fused engine for that dtype")
    with card.backend.active():
        if card.backend.planner.withheld(layer.problem):
            pytest.skip("the fused engines need NVIDIA's driver library")
    with ct.settings(on_miss="heuristic"):
        plan, found = layer.run(card)
    assert plan.algorithm.startswith("fused:")
    layer.assert_right(found)
