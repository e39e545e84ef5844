"""The zeros that the direct method skips: in backward-filter, and with a frozen filter."""

import numpy as np
import pytest

import convtune as ct
from convtune.core.problem import BACKWARD_FILTER, FORWARD
from tests import devices, promise
from tests.backends.cpu.support import needs_kernels
from tests.promise import Layer, Tally
from tests.support import problem, random

pytestmark = needs_kernels
NAMES = [
    "native:direct,tile=9999,threads=1x1,filter=panel",
    "native:direct,tile=200,threads=1x1,filter=whole",
    "native:direct,tile=7,threads=1x1,filter=whole",
    "native:winograd2,tile=256,threads=1x1,filter=whole",
]
LAYERS = {
    "3x3": ((3, 70, 9, 13), (67, 70, 3, 3), {"padding": 1}),
    "flipped": ((2, 17, 12, 11), (64, 17, 2, 5), {"padding": 2, "flip": True}),
    "dilated groups": ((1, 32, 17, 19), (130, 16, 3, 3), {"dilation": (2, 2), "groups": 2}),
    "1-D": ((2, 19, 150), (64, 19, 7), {"padding": 5}),
    "3-D": ((1, 16, 5, 6, 9), (64, 16, 3, 3, 3), {"padding": 1}),
}


def operands(layer, dtype):
    """The channels range from all zeros to none."""
    x, dy = (random(shape, seed=at) for at, shape in enumerate(layer.problem.shapes[:2]))
    least = np.linspace(5, -5, x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))
    return np.where(x > least, x, 0).astype(dtype), dy.astype(dtype)


@pytest.mark.parametrize(("dtype", "order"), [("float32", "NCHW"), ("float64", "NHWC")])
@pytest.mark.parametrize("name", LAYERS)
def test_sums_keep_the_promise_also_beside_values_that_are_not_finite(name, dtype, order):
    x, w, options = LAYERS[name]
    layer = Layer(problem(BACKWARD_FILTER, x, w, dtype=dtype, order=order, **options))
    built, tally = [devices.Cpu().backend.build(layer.problem, name) for name in NAMES], Tally()
    x, dy = operands(layer, dtype)
    tally.check(devices.Cpu(), layer, built, "zeros", x, dy)
    x.reshape(*x.shape[:2], -1)[0, 2:4, -1] = np.inf, np.nan
    tally.check(devices.Cpu(), layer, built, "not finite", x, dy)
    assert tally.counts and not tally.violations


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_nan_in_dy_reaches_its_own_filter_and_changes_no_bit_of_another(each_build, name):
    layer = Layer(problem(BACKWARD_FILTER, (2, 24, 20, 21), (64, 24, 3, 3), padding=1))
    candidate, (x, dy) = devices.Cpu().backend.build(layer.problem, name), operands(layer, "f")
    skipping = promise.run(devices.Cpu(), layer, candidate, x, dy)
    dy[:, ::8, 1:-1] = np.nan
    dense = promise.run(devices.Cpu(), layer, candidate, x, dy)
    assert np.isnan(dense[::8]).all()
    dense[::8] = skipping[::8]
    np.testing.assert_array_equal(skipping, dense)


FROZEN = {
    "1x1": ((2, 96, 9, 13), (320, 96, 1, 1), {}),
    "two chunks": ((1, 656, 7, 7), (128, 656, 1, 1), {}),
    "strided 3x3": ((1, 80, 19, 20), (256, 80, 3, 3), {"padding": 1, "stride": 2}),
    "groups": ((1, 96, 70), (256, 48, 3), {"groups": 2, "dilation": (2,)}),
}
SCHEDULES = ["tile=9999,threads=1x1", "tile=30,threads=2x1", "tile=48,threads=1x2"]


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_filter_gives_the_bits_of_a_plain_one(each_build, name):
    """A filter that is not frozen takes the dense way."""
    x, w, options = FROZEN[name]
    plain = Layer(problem(FORWARD, x, w, order="NHWC", **options))
    frozen, cpu = Layer(plain.problem._replace(frozen=True)), devices.Cpu()
    x, w, z = (random(shape, seed=at) for at, shape in enumerate(plain.problem.shapes))
    x = np.where(x > 0.7, x, 0)
    x[0, :, :2], x[-1, 3, -1] = 0, np.nan
    for schedule in SCHEDULES:
        algorithm = f"native:direct,{schedule},filter=whole"
        expected, found = (
            promise.run(cpu, layer, cpu.backend.build(layer.problem, algorithm), x, w, z.copy())
            for layer in (plain, frozen)
        )
        assert 0 < np.isnan(found).mean() < 0.5
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("weight", [1.0, np.inf, np.nan])
def test_the_epilogue_runs_once_and_no_zero_hides_a_weight(each_build, activation, weight):
    x, w = np.maximum(random((1, 8, 9, 528)) - 0.5, 0), random((384, 1, 1, 528), seed=1)
    bias, z = random((384,), seed=2), random((1, 8, 9, 384), seed=3)
    w[200, 0, 0, 527] = weight
    options = {"bias": bias, "activation": activation, "layout": "NHWC"}
    with ct.settings(on_miss="heuristic", exclude="im2col* tap* onednn* native:[!d]*"):
        found = ct.FrozenConv(w, **options)(x, z=z)
        expected = ct.conv_forward(x, w, z=z, **options)
    assert np.isnan(found[..., 200]).any() == (weight != 1)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)
