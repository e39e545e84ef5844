"""Convolutions in 8 bits: every candidate is exact on integers, and rounds as ONNX does."""

import pickle
from functools import partial

import numpy as np
import pytest

import convtune as ct
from convtune import backends
from convtune.cache.tiers import open_store
from convtune.core.dtypes import FP8, numpy_dtype
from convtune.tuning.select.selection import Query
from convtune.tuning.tuner import tuner
from tests import devices
from tests.eight_bits import Layer, random_layer
from tests.reference import Geometry
from tests.support import Case

SAME = Geometry.plain(2, 1)
RESIDUAL = Layer(
    Case(
        "forward", (2, 32, 9, 7), (48, 32, 3, 3), SAME, "int8", "NHWC", 1, 0.7, True, "relu", True
    ),
    "int8",
)


def skip_if_refused(device, layer):
    """Float8 has only engines that are compiled at run time, and not for every card or layer."""
    if device.name != "cpu" and layer.case.dtype == FP8:
        problem = layer.problem
        if reason := device.backend.limitation(problem):
            pytest.skip(reason)
        if isinstance(device, devices.Emulated) and not device.cudnn.compiled:
            pytest.skip("float8 needs compiled engines, which other tests emulate")
        with device.backend.active():
            if device.backend.planner.withheld(problem):
                pytest.skip("float8 needs NVIDIA's driver library")


@pytest.fixture
def check_every_candidate(device, monkeypatch):
    def check(layer):
        skip_if_refused(device, layer)
        with device.backend.active():
            offers = list(device.backend.offers(layer.problem, "normal", 2**40))
            if device.name != "cpu":  # each configuration of a compiled engine takes seconds
                kinds = {c.family if c.offer.compiled else c.name: c for c in reversed(offers)}
                offers = list(kinds.values())
            names = [c.name for c in device.backend.built(offers, None)]
        assert names
        for name in names:
            tuner.reset()  # a frozen layer takes no algorithm, so the tuner's choice is forced
            monkeypatch.setattr(tuner, "select", lambda *query, n=name: Query(*query).forced(n))
            layer.assert_right(layer.run(device)[1], f"{name} on {layer}")

    return check


@pytest.mark.parametrize("seed", range(24))
def test_random_layers(check_every_candidate, seed):
    check_every_candidate(random_layer(seed))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("seed", range(24, 72))
def test_more_random_layers_on_the_cpu(check_every_candidate, seed):
    check_every_candidate(random_layer(seed))


@pytest.mark.parametrize(
    ("dtype", "zero_point", "channels"),
    [("int8", 0, 131071), ("int8", 127, 65793), ("uint8", 0, 65793), ("uint8", 128, 131071)],
)
def test_the_longest_sums_are_exact_and_longer_ones_are_refused(
    check_every_candidate, device, dtype, zero_point, channels
):
    def layer(count):
        case = Case("forward", (1, count, 1, 2), (2, count, 1, 1), Geometry.plain(2), dtype, "NHWC")
        return Layer(case, "int32", zero_point, values="end")

    check_every_candidate(layer(channels))
    x, w = (device.array(np.zeros((1, channels + 1, 1), kind)) for kind in (dtype, "int8"))
    with pytest.raises(ct.ArgumentError, match=f"could pass int32; at most {channels:,} are"):
        ct.conv_forward(x, w, x_zero_point=zero_point)


@pytest.mark.parametrize("zero_point", [0, 1, -3])
def test_ties_go_to_even_before_the_zero_point_is_added(device, zero_point):
    x = np.zeros((1, 16, 1, 256), "int8")
    x[0, 0, 0] = np.arange(-128, 128)
    w = np.zeros((16, 16, 1, 1), "int8")
    w[:, 0] = 3
    x, w = (device.in_order(array, "NHWC") for array in (x, w))
    options = {"alpha": 0.5, "dtype": "int8", "y_zero_point": zero_point}
    expected = [min(127, max(-128, round(1.5 * n) + zero_point)) for n in range(-128, 128)]
    for measured in ct.plan_forward(x, w, **options).measurements:
        y = ct.plan_forward(x, w, algorithm=measured.algorithm, **options)(x, w)
        assert device.host(y)[0, 5, 0].tolist() == expected


@pytest.mark.parametrize(("activation", "least"), [(None, -128), ("relu", 5), ("leaky_relu", -128)])
def test_infinity_saturates_and_nan_gives_the_least_integer_on_a_cpu(activation, least):
    x, w = np.ones((1, 1, 2), "int8"), np.ones((9, 1, 1), "int8")
    alpha = np.array([np.nan, np.inf, -np.inf] * 3, "float32")
    options = {"alpha": alpha, "activation": activation, "dtype": "int8", "y_zero_point": 5}
    for algorithm in (None, "tap"):
        y = ct.plan_forward(x, w, algorithm=algorithm, **options)(x, w)
        assert y[0, :, 1].tolist() == [least, 127, least] * 3


@pytest.mark.parametrize("name", ["alpha", "bias"])
def test_a_frozen_layer_refuses_a_nan_that_its_result_would_hide(device, name):
    w, values = np.ones((2, 1, 1), "int8"), np.array([1, np.nan], "float32")
    with pytest.raises(ct.ArgumentError, match=f"{name} has a NaN .* uint8 cannot show"):
        ct.FrozenConv(device.array(w), dtype="uint8", **{name: device.array(values)})


def test_float8_saturates_and_keeps_nan(device):
    skip_if_refused(device, Layer(RESIDUAL.case._replace(dtype=FP8), FP8))
    x = np.zeros((1, 16, 1, 4), "float32")
    x[0, 0, 0] = 448, -448, np.nan, 2**-9
    x, w = (a.astype(numpy_dtype(FP8)) for a in (x, np.full((16, 16, 1, 1), 2)))
    y = ct.conv_forward(device.in_order(x, "NHWC"), device.in_order(w, "NHWC"), dtype=FP8)
    found = device.host(y).astype("float32")[0, 3, 0]
    np.testing.assert_array_equal(found, [448, -448, np.nan, 2**-8])


@pytest.mark.parametrize("seed", range(72, 84))
def test_the_tuner_rejects_no_honest_candidate(device, cache_dir, seed):
    skip_if_refused(device, layer := random_layer(seed))
    layer.assert_right(layer.run(device)[1])
    (entry,) = open_store(str(cache_dir)).entries()
    assert entry.rejections == ()


def test_one_search_serves_every_zero_point(device, quick_searches, restart):
    sources = []
    for x_zero_point, y_zero_point in ((5, 0), (-128, -7), (0, 0)):
        restart()
        layer = RESIDUAL._replace(x_zero_point=x_zero_point, y_zero_point=y_zero_point)
        plan, found = layer.run(device)
        layer.assert_right(found)
        sources.append(plan.source)
    assert sources == ["tuned", "cache", "tuned"]  # without one in x, a GPU needs no copy


def test_a_frozen_layer_is_pickled_and_takes_either_sign_of_x(device, quick_searches):
    signed = RESIDUAL._replace(x_zero_point=9, y_zero_point=-100, frozen=True)
    layer = pickle.loads(pickle.dumps(signed.run(device)[0]))
    for each in (signed, signed._replace(case=signed.case._replace(dtype="uint8"))):
        x, _, z = (device.in_order(array, "NHWC") for array in each.data()[:3])
        each.assert_right(device.host(layer(x, z)))
        assert layer(x, z, out=z) is z
        each.assert_right(device.host(z))


@pytest.mark.parametrize(("dtype", "result"), [("uint8", "int8"), (FP8, "bfloat16")])
def test_views_and_empty_arrays(device, quick_searches, dtype, result):
    case = RESIDUAL.case._replace(dtype=dtype, beta=0.0)
    layer = Layer(case, result, 3 * (dtype != FP8), -5 * (dtype != FP8))
    skip_if_refused(device, layer)
    x, w, z, bias, alpha = layer.data()
    options = {"bias": device.array(bias), "alpha": device.array(alpha), "activation": "relu"}
    options |= {"dtype": result, "x_zero_point": layer[2], "y_zero_point": layer[3], "padding": 1}
    out = device.array(np.repeat(z, 2, 3))[..., ::2]
    ct.conv_forward(device.array(x[..., ::-1])[..., ::-1], device.array(w), out=out, **options)
    layer.assert_right(device.host(out))
    layer.assert_right(device.host(ct.conv_forward(*map(device.misaligned, (x, w)), **options)))
    y = device.host(ct.conv_forward(device.array(x[:, :0]), device.array(w[:, :0]), **options))
    only_bias = np.maximum(bias, 0) if dtype == FP8 else np.rint(np.maximum(bias, 0)) - 5
    np.testing.assert_array_equal(y.astype("float32")[1, :, 2, 3], only_bias)
    assert ct.conv_forward(device.array(x[:0]), device.array(w), **options).dtype.name == result


def test_a_batch_is_widened_in_parts():
    case = Case("forward", (6, 4, 200, 200), (4, 4, 1, 3), Geometry.plain(2), "uint8", "NHWC", 2, 1)
    layer = Layer(case, "uint8", 7, 100)
    assert backends.host().build(layer.problem, "tap").workspace < 5 * sum(layer.problem.sizes)
    layer.assert_right(layer.run(devices.Cpu(), "tap")[1])


@pytest.mark.parametrize("name", ["alpha", "beta"])
def test_a_number_beyond_float32_is_refused_for_an_integer_result(name):
    x, w = np.ones((1, 1, 2), "int8"), np.ones((1, 1, 1), "int8")
    calls = partial(ct.conv_forward, x, z=x), partial(ct.plan_forward, x, z=x), ct.FrozenConv
    for call in calls:
        with pytest.raises(ct.ArgumentError, match=f"{name} is infinite in float32"):
            call(w, dtype="int8", **{name: 1e300})
