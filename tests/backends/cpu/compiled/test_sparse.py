"""The zeros that the direct method skips: in backward-filter, and with a frozen filter."""

from random import Random

import numpy as np
import pytest

import convtune as ct
from convtune.backends.device import Operands
from convtune.core.problem import BACKWARD_FILTER, FORWARD, Epilogue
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


def random_layer(draw, pass_):
    """Counts of channels and filters fall on both sides of a vector, a panel and a chunk."""
    rank, groups = draw.choice((1, 2, 2, 3)), draw.choice((1, 1, 1, 2))
    kernel = [draw.choice((1, 1, 2, 3, 3, 7 if rank < 3 else 1)) for _ in range(rank)]
    if pass_ == BACKWARD_FILTER:
        kernel[-1] = draw.choice((6, 7, 11) if rank == 1 else (3, 5))
    dilation = tuple(draw.choice((1, 1, 2)) for _ in kernel)
    spans = [gap * (taps - 1) for gap, taps in zip(dilation, kernel, strict=True)]
    sizes = [span + draw.randint(*[(30, 120), (4, 14), (2, 6)][rank - 1]) for span in spans]
    channels = draw.choice((32, 36, 40, 48, 96, 656 if max(kernel) == 1 else 80))
    filters = draw.choice((64, 72, 80, 96, 112, 128, 130, 144, 192, 256, 320))
    return problem(
        pass_,
        (draw.randint(1, 2), groups * channels, *sizes),
        (groups * filters, channels, *kernel),
        order="NHWC" if pass_ == FORWARD else draw.choice(("NCHW", "NHWC")),
        padding=draw.choice((0, 1, 3)),
        stride=draw.choice((1, 1, 2)) if pass_ == FORWARD else 1,
        dilation=dilation,
        groups=groups,
        flip=draw.random() < 0.3,
    )


def random_schedule(draw):
    tile, threads = draw.choice((30, 96, 9999)), draw.choice(("1x1", "2x1", "1x2", "1x3", "2x2"))
    return f"native:direct,tile={tile},threads={threads},filter=whole"


def run(posed, name, *arrays):
    cpu = devices.Cpu()
    return promise.run(cpu, Layer(posed), cpu.backend.build(posed, name), *arrays)


@pytest.mark.parametrize("seed", range(4))
def test_a_frozen_filter_gives_the_bits_of_a_plain_one(each_build, seed):
    """A filter that is not frozen takes the dense way."""
    draw = Random(seed)
    for posed, name in ((random_layer(draw, FORWARD), random_schedule(draw)) for _ in range(30)):
        x, w, z = (random(shape, seed=at) for at, shape in enumerate(posed.shapes))
        x = np.where(x > 0.7, x, 0)
        x[0, :, :1], x.flat[-1] = 0, np.nan
        found = run(posed._replace(frozen=True), name, x, w, z.copy())
        assert np.isnan(found).mean() < 0.5
        np.testing.assert_array_equal(found, run(posed, name, x, w, z.copy()), f"{name}, {posed}")


@pytest.mark.parametrize("alpha", [1.0, 1.3, random((128,))], ids=["one", "number", "scales"])
@pytest.mark.parametrize("bias", [None, random((128,), seed=1)], ids=["no bias", "bias"])
@pytest.mark.parametrize("beta", [0.0, 0.7])
def test_every_epilogue_rounds_as_after_a_dense_sum(each_build, alpha, bias, beta):
    """The compiler decides in each kernel which products it fuses with an addition."""
    x, w = np.maximum(random((1, 5, 7, 528)) - 1, 0), random((128, 1, 1, 528), seed=2)
    z, scales = random((1, 5, 7, 128), seed=3) if beta else None, np.ndim(alpha) > 0
    epilogue = Epilogue(not scales and alpha != 1, beta != 0, bias is not None, scales=scales)
    posed = problem(FORWARD, (1, 528, 5, 7), (128, 528, 1, 1), order="NHWC", epilogue=epilogue)
    results = np.empty((2, 1, 5, 7, 128), "f")
    for frozen, y in zip((False, True), results, strict=True):
        built = devices.Cpu().backend.build(posed._replace(frozen=frozen), NAMES[1])
        operands = Operands(x, built.pack(w), y, bias, z, alpha, beta)
        built.run(operands, np.empty(built.workspace, np.uint8))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("seed", range(2))
def test_a_nan_in_dy_reaches_its_own_filter_and_changes_no_bit_of_another(each_build, seed):
    """With a NaN in each vector of dy, the gradient takes the dense way."""
    draw = Random(seed)
    for _ in range(20):
        posed, name = random_layer(draw, BACKWARD_FILTER), random_schedule(draw)
        x, dy = operands(Layer(posed), "f")
        skipping = run(posed, name, x, dy)
        dy[:, ::4] = np.nan
        dense = run(posed, name, x, dy)
        assert np.isnan(dense[::4]).all() and np.isfinite(skipping).all()
        dense[::4] = skipping[::4]
        np.testing.assert_array_equal(skipping, dense, f"{name}, {posed}")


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


@pytest.mark.parametrize("activation", [None, "relu", "relu6", "leaky_relu", "silu"])
@pytest.mark.parametrize("filters", [80, 192, 320])
def test_each_way_through_a_1x1_layer_gives_the_same_bits(each_build, filters, activation):
    """Zeros are skipped only with a frozen filter, and only without z is a product plain."""
    x, w = np.maximum(random((1, 7, 7, 40)) - 0.5, 0), random((filters, 1, 1, 40), seed=1)
    x[0, 3, 3, 0], bias, results = np.nan, random((filters,), seed=2), []
    for frozen, z in ((False, None), (True, None), (False, np.zeros((1, 7, 7, filters), "f"))):
        epilogue = Epilogue(False, z is not None, True, activation)
        shapes = (1, 40, 7, 7), (filters, 40, 1, 1)
        posed = problem(FORWARD, *shapes, order="NHWC", epilogue=epilogue, frozen=frozen)
        built, y = devices.Cpu().backend.build(posed, NAMES[1]), np.empty((1, 7, 7, filters), "f")
        operands = Operands(x, built.pack(w), y, bias, z, 1.0, float(z is not None))
        built.run(operands, np.empty(built.workspace, np.uint8))
        results.append(y)
    assert np.isnan(results[0]).sum() == filters
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


@pytest.mark.parametrize("cells", [2**16 - 1, 2**16 + 9])
def test_a_tile_whose_places_barely_fit_16_bits_and_one_whose_places_do_not(cells):
    posed = problem(BACKWARD_FILTER, (1, 16, cells), (64, 16, 9), order="NHWC")
    x, dy = np.zeros(posed.x, "f"), np.rint(random(posed.y))
    places = [9, 2**15, 2**15 + 77, *range(cells - 12, cells - 8)]
    x[0, :, places] = 1
    windows = [dy[0][:, [at - tap for at in places]].sum(1) for tap in range(9)]
    found = run(posed, "native:direct,tile=99999,threads=1x1,filter=whole", x, dy)
    np.testing.assert_array_equal(found, np.stack(windows, 1)[:, None].repeat(16, 1))
