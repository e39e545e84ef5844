"""8-bit convolutions on cuDNN's own engines, which it compiles for described cards."""

import numpy as np
import pytest

import convtune as ct
from convtune.backends.cuda import kernels
from convtune.core.dtypes import FP8
from convtune.tuning.verify.trial import Trial
from tests.backends.cuda.support import assert_compiles, engine_of, first_engine, planner_for
from tests.eight_bits import Layer
from tests.reference import Geometry
from tests.support import Case

pytestmark = pytest.mark.cudnn

CASE = Case("forward", (2, 32, 9, 7), (48, 32, 3, 3), Geometry.plain(2, 1), "int8", "NHWC")
FUSED = CASE._replace(scales=True, bias=True, beta=0.7, activation="relu")
STEM = FUSED._replace(x=(2, 3, 15, 14), w=(16, 3, 7, 7), geometry=Geometry.plain(2, 3, 2), beta=0)
FLOAT8 = Layer(FUSED._replace(dtype=FP8, activation="silu"), FP8)


def first_named(gpu, layer, prefix):
    offers = gpu.backend.offers(layer.problem, "normal", 2**40)
    return next(offer.name for offer in offers if offer.name.startswith(f"{prefix}eng"))


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("model", "layer", "own_kernels"),
    [
        ("a100", Layer(FUSED, "int8", 0, -7), []),
        ("l4", FLOAT8, []),
        ("b200", Layer(FUSED._replace(dtype="uint8"), "uint8", 9, 101, frozen=True), ["copy"]),
        ("h100", FLOAT8, []),
        ("h100", Layer(FUSED._replace(activation="hardswish"), "int8", 0, 5), []),
        ("b200", Layer(CASE, "int32", values="end"), []),
    ],
)
def test_the_heuristics_choice_is_one_launch_on_the_cards_own_kernel(
    emulate, model, layer, own_kernels
):
    planner_for(model)  # skips what this cuDNN cannot plan
    gpu = emulate(model, compiled=True)
    ct.configure(on_miss="heuristic")
    made, found = layer.run(gpu)
    layer.assert_right(found)
    if layer.frozen:  # the first call has packed the filter, with its corrections
        del gpu.runtime.launches[:], gpu.cudnn.launches[:]
        made(*(gpu.in_order(array, "NHWC") for array in layer.data()[:3:2]))
    (launch,) = gpu.cudnn.launches
    assert gpu.runtime.launches == own_kernels
    assert "payload" in launch.plan["engine"]
    assert model not in ("h100", "b200") or launch.engine not in (1, 7)  # those are for sm_80


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("layer", "prefix"),
    [
        (Layer(STEM, "int8", -128, 3), "fused:s2d:"),
        (Layer(STEM._replace(order="NCHW", beta=1), "uint8", 5), "fused:nhwc:padded:channels16:"),
        (
            Layer(CASE._replace(geometry=Geometry.plain(2, mode="convolution")), "int32", 5),
            "fused:",
        ),
        (FLOAT8._replace(result="float16"), ""),
    ],
)
def test_forms(emulate, layer, prefix):
    gpu = emulate("h100", compiled=True)
    name = first_named(gpu, layer, prefix)
    layer.assert_right(layer.run(gpu, name)[1])
    candidate = gpu.backend.build(layer.problem, name)
    assert Trial(gpu.backend, layer.problem, candidate.workspace).fault(candidate) is None


@pytest.mark.compiled
def test_one_kernel_serves_every_zero_point(emulate):
    gpu = emulate("a100", compiled=True)
    ct.configure(on_miss="heuristic")
    for x_zero_point, y_zero_point in ((1, 0), (-128, 127)):
        layer = Layer(FUSED, "int8", x_zero_point, y_zero_point)
        layer.assert_right(layer.run(gpu)[1])
    assert len(gpu.cudnn.compilations) == 1


@pytest.mark.compiled
def test_float8_is_compiled_at_once_under_gradual_tuning(emulate):
    gpu = emulate("l4", compiled=True)
    ct.configure(on_miss="gradual")
    FLOAT8.assert_right(FLOAT8.run(gpu)[1])


@pytest.mark.parametrize(
    ("model", "groups", "cause"),
    [("a100", 1, "float8 needs sm_89 or later"), ("h100", 16, "no float8 engine for depthwise")],
)
def test_what_cudnn_lacks_is_refused_by_name(emulate, model, groups, cause):
    geometry = Geometry.plain(2, groups=groups)
    case = CASE._replace(x=(1, 16, 4, 4), w=(16, 16 // groups, 3, 3), geometry=geometry, dtype=FP8)
    with pytest.raises(ct.TuningError, match=cause):
        Layer(case, FP8).run(emulate(model, compiled=True))


def test_an_engine_that_passes_its_sums_through_float32_is_rejected(gpu):
    def round_them(launch, result, workspace):
        if launch.engine == faulty:
            result[...] = result.astype(np.float32)

    gpu.cudnn.tamper = round_them
    layer = Layer(CASE._replace(x=(1, 256, 3, 3), w=(16, 256, 3, 3)), "int32", values="end")
    faulty = first_engine(gpu, layer)
    plan, found = layer.run(gpu)
    layer.assert_right(found)
    assert faulty not in [engine_of(measured.algorithm) for measured in plan.measurements]


def test_a_batch_is_split_to_fit_the_workspace(gpu):
    layer = Layer(FUSED._replace(x=(8, 32, 8, 8), dtype="uint8"), "int8", 77, 5)
    ct.configure(on_miss="heuristic", workspace_limit=40_000)
    plan, found = layer.run(gpu)
    assert "split" in plan.algorithm
    layer.assert_right(found)


def test_a_frozen_layer_is_replayed_from_a_graph(gpu, quick_searches):
    layer = Layer(FUSED, "int8", 3, -5, frozen=True)
    frozen, _ = layer.run(gpu)
    x, z = (gpu.in_order(array, "NHWC") for array in layer.data()[:3:2])
    with gpu.runtime.capture() as graph:
        y = frozen(x, z)
    for step in graph:
        step()
    layer.assert_right(gpu.host(y))


def test_nvrtc_compiles_the_kernels_for_float8():
    pytest.importorskip("cuda.bindings.nvrtc")
    assert_compiles([kernels.source(FP8)], 89)
