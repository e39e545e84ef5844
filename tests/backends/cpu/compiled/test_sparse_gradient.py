"""Backward-filter on channels with many zeros, which it skips."""

import numpy as np
import pytest

from convtune.core.problem import BACKWARD_FILTER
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
