"""Winograd's check, on what the property test's small layers do not reach."""

import numpy as np
import pytest

import convtune as ct
from convtune.backends.cpu.compiled import library
from convtune.core.problem import BACKWARD_DATA, BACKWARD_FILTER, FORWARD, PASSES
from tests import devices, hard_data, promise
from tests.promise import Layer, Tally
from tests.support import problem, random

pytestmark = pytest.mark.skipif(not library.instructions(), reason="there are no compiled kernels")

SCHEDULES = [
    "tile=32,threads=1x1,filter=whole",
    "tile=64,threads=1x1,filter=panel",
    "tile=16,threads=2x1,filter=whole",
    "tile=512,threads=1x2,filter=whole",
]
WINOGRAD = f"native:winograd4,{SCHEDULES[0]}"


def candidates(layer, methods=("2", "4")):
    backend = devices.Cpu().backend
    schedules = SCHEDULES if int(backend.environment["threads"]) > 1 else SCHEDULES[:2]
    names = [f"native:winograd{method},{schedule}" for method in methods for schedule in schedules]
    return [backend.build(layer.problem, name) for name in names]


def check(layer, operands):
    tally, built = Tally(), candidates(layer)
    for name, first, second in operands:
        tally.check(devices.Cpu(), layer, built, name, first, second)
    assert tally.counts and not tally.violations


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("pass_", PASSES)
def test_more_channels_than_a_panel_holds(pass_, stride, order):
    channels, filters = (19, 280) if pass_ == BACKWARD_DATA else (280, 19)
    given = problem(pass_, (2, channels, 9, 10), (filters, channels, 3, 3))
    given = given._replace(padding=((1, 1),) * 2, stride=(stride,) * 2, order=order)
    layer = Layer(given._replace(frozen=pass_ != BACKWARD_FILTER and order == "NHWC"))
    seed = 2 * stride + (order == "NHWC")
    check(layer, (promise.draw(layer, seed, kind) for kind in hard_data.DATA))


def coherent(rng, shape):
    """Yield filters and inputs whose products add up over the channels, and do not cancel."""
    channels = np.arange(shape[1]).reshape(-1, 1, 1)
    positive, signs = rng.uniform(0.5, 1, (2, *shape)), rng.choice([-1, 1], channels.shape)
    yield "positive", *positive
    yield "matched", *(positive * signs)
    yield "halves", positive[0] * np.where(channels < shape[1] // 2, 1, -1), positive[1]
    yield "dominant", *(positive * np.where(channels == 0, 1, 1e-3))
    yield "repeated", *np.broadcast_to(positive[:, :, :1], positive.shape)


@pytest.mark.parametrize("contrast", [30, 300, 3000])
def test_faint_windows_beside_sums_that_add_up(contrast):
    rng, shape = np.random.default_rng(contrast), (8, 256, 12, 12)
    layer = Layer(problem(FORWARD, shape, (8, 256, 3, 3)))
    is_bright = rng.random((8, 1, 12, 12)) < 0.05
    faint = (rng.random(shape) < rng.choice([0.01, 1], (8, 1, 1, 1))) / contrast
    operands = (
        (name, (x * np.where(is_bright, 1, faint)).astype("f"), w[..., :3, :3].astype("f"))
        for name, w, x in coherent(rng, shape)
    )
    check(layer, operands)


def provoking(rng, count):
    """Yield a pixel's channels and their weights, whose sums round the same way again and again."""
    ones, tiny = np.ones(count), rng.uniform(1.5e-4, 2.4e-4, (2, count - 2))
    late = np.r_[rng.uniform(0.8, 1, 8), ones[8:]]
    yield "terms that are lost", np.r_[1, tiny[0], 0], np.r_[1, tiny[1], 0]
    yield "and then cancel", np.r_[1, tiny[0], -1], np.r_[1, tiny[1], 1]
    yield "weights that repeat late", ones, late
    yield "a plateau", np.r_[ones[:40], ones[80:] / 100, -ones[:40]], late


@pytest.mark.parametrize("corner", [0, 300])
def test_one_faint_channel_beside_a_pixel_whose_errors_add_up(corner):
    """A few terms are then all of S. A bright corner reaches only one of the square's results."""
    rng, (samples, count) = np.random.default_rng(0), (96, 256)
    layer, operands = Layer(problem(FORWARD, (samples, count, 6, 6), (8, count, 3, 3))), []
    for name, pixel, weights in provoking(rng, count):
        x = np.zeros(layer.problem.x, "f")
        x[:, 0] = (
            rng.uniform(0.5, 1, (samples, 6, 6)) * np.geomspace(1e-4, 3, samples)[:, None, None]
        )
        x[:, :, 0, 0] += corner * rng.standard_normal((samples, count))
        for sample in x:
            sample[:, rng.integers(1, 5), rng.integers(1, 5)] = pixel * rng.uniform(1, 2)
        w = rng.uniform(0.5, 1, (8, 1, 3, 3)) * weights[:, None, None]
        operands.append((name, x, w.astype("f")))
    check(layer, operands)


def test_whole_numbers_under_weights_that_repeat_late():
    rng, samples = np.random.default_rng(0), np.arange(64).reshape(-1, 1, 1, 1)
    w = np.ones((64, 256, 1, 1), "f") * rng.integers(1, 12, (64, 1, 3, 3)).astype("f")
    w[:, :8] += np.arange(1, 9).reshape(-1, 1, 1)
    x = np.repeat(rng.integers(0, 2 + samples // 2, (64, 1, 6, 6)), 256, 1).astype("f")
    check(Layer(problem(FORWARD, x.shape, w.shape)), [("", x, w)])


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_mended_results_pass_once_through_the_epilogue(layout, activation):
    x, w, z = random((1, 16, 16, 16)), random((16, 16, 3, 3)), random((1, 16, 16, 16), seed=1)
    x[0, 3, 5, 6], x[0, 7, 12, 1] = 1e8, np.nan
    if layout == "NHWC":
        x, w, z = (np.ascontiguousarray(a.transpose(0, 2, 3, 1)) for a in (x, w, z))
    terms = {"alpha": np.linspace(1, 2, 16, dtype="f"), "bias": random((16,)), "beta": 0.5}
    options = {"padding": 1, "layout": layout, "activation": activation, **terms}
    found, expected = z.copy(), z.copy()
    for name, out in ((WINOGRAD, found), (WINOGRAD.replace("winograd4", "direct"), expected)):
        plan = ct.plan_forward(x, w, algorithm=name, z=out, out=out, **options)
        plan(x, w, z=out, out=out, bias=terms["bias"])
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)
    assert np.isnan(found).sum() == 9 * 16


def summed_plainly(layer, name, source, w):
    """Tell, for each position, whether its first few results have the bits of a plain sum.

    A NaN in a filter sends its whole block there. Winograd's own results differ in some bit.
    """
    candidate, poisoned = devices.Cpu().backend.build(layer.problem, name), w.copy()
    np.moveaxis(poisoned, int(layer.problem.pass_ == BACKWARD_DATA), 0)[3] = np.nan
    found, plain = (promise.run(devices.Cpu(), layer, candidate, source, v) for v in (w, poisoned))
    return (found == plain)[:, :3].all(1)


def test_only_a_hole_is_summed_plainly():
    layer = Layer(problem(FORWARD, (1, 32, 34, 34), (32, 32, 3, 3)))
    x, w = (random(shape) for shape in layer.problem.shapes[:2])
    x[..., 10:14, 10:14] *= np.float32(1e-4)
    is_plain = summed_plainly(layer, WINOGRAD.replace("32", "512"), x, w)
    assert is_plain[:, 10:12, 10:12].all() and is_plain.mean() < 0.02


@pytest.mark.parametrize("pass_", [FORWARD, BACKWARD_DATA])
@pytest.mark.parametrize("low", [0, 0.005, 1e-6])
def test_ordinary_data_is_left_to_winograd(pass_, low):
    """A check that summed everything plainly would keep the promise too.

    Where a ReLU leaves zeros, a batch norm's gradient and a GELU leave faint values.
    """
    layer = Layer(problem(pass_, (2, 32, 34, 34), (32, 32, 3, 3)))
    source, w = (random(shape) for shape in layer.problem.shapes[:2])
    source *= np.where(source > 0, 1, np.float32(low))
    assert summed_plainly(layer, WINOGRAD.replace("32", "512"), source, w).mean() < 0.1


def left_to_winograd(monkeypatch, layer, name, x, dy):
    """Tell, for each channel of x, whether its gradient has the bits of the unchecked method."""
    results = []
    for checked in (True, False):
        monkeypatch.setattr(library, "CHECKED", checked)
        candidate = devices.Cpu().backend.build(layer.problem, name)
        results.append(promise.run(devices.Cpu(), layer, candidate, x, dy))
    return (results[0] == results[1]).all((0, 2, 3))


@pytest.mark.parametrize(("side", "stride"), [(2, 1), (2, 2), (4, 1), (4, 2)])
@pytest.mark.parametrize("low", [1, 0.005, 0])
def test_an_ordinary_gradient_is_left_to_winograd(monkeypatch, side, stride, low):
    """Between ReLUs, half of x is zeros, and half of dy is zeros or, after a batch norm, faint."""
    x = (8, 16, 58 * stride, 58 * stride)
    layer = Layer(problem(BACKWARD_FILTER, x, (16, 16, 3, 3), stride=stride))
    x, dy = (random(shape, seed=seed) for seed, shape in enumerate(layer.problem.shapes[:2]))
    dy *= np.where(random(dy.shape, seed=2) > 0, 1, np.float32(low))
    name = f"native:winograd{side},tile=1024,threads=1x1,filter=whole"
    assert left_to_winograd(monkeypatch, layer, name, np.maximum(x, 0), dy).all()


@pytest.mark.parametrize("held", ["whole", "panel"])
def test_a_gradients_terms_pay_only_once(monkeypatch, held):
    """One channel of x meets dy only in the first sample, which pays for a few more."""
    layer = Layer(problem(BACKWARD_FILTER, (64, 16, 18, 18), (16, 16, 3, 3)))
    x, dy = (random(shape, seed=seed) for seed, shape in enumerate(layer.problem.shapes[:2]))
    x[1:, 3, :, 6:] = dy[1:, :, :, :6] = 0
    name = f"native:winograd4,tile=256,threads=1x1,filter={held}"
    assert np.flatnonzero(~left_to_winograd(monkeypatch, layer, name, x, dy)).tolist() == [3]


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("level", [0, 1e-7, 1e-3])
@pytest.mark.parametrize("tap", [(0, 0), (1, 1), (2, 1)])
def test_one_tap_of_one_filter_whose_terms_are_faint(tap, level, order):
    """All other results have plenty of S."""
    given = problem(BACKWARD_FILTER, (6, 12, 42, 42), (19, 12, 3, 3))
    layer, (rows, columns) = Layer(given._replace(order=order)), np.ogrid[:42, :42]
    x, dy = (random(shape, seed=seed) for seed, shape in enumerate(layer.problem.shapes[:2]))
    dy[:, 17] *= (rows % 3 + columns % 3 == 0)[:40, :40]
    x[:, 5, tap[0] :: 3, tap[1] :: 3] *= np.float32(level)
    names = [f"native:winograd4,{each}".replace("=32", "=512") for each in SCHEDULES[:2]]
    built, tally = [devices.Cpu().backend.build(layer.problem, name) for name in names], Tally()
    tally.check(devices.Cpu(), layer, built, "a faint tap", x, dy)
    assert tally.counts and not tally.violations


@pytest.mark.parametrize("held", ["whole", "panel"])
@pytest.mark.parametrize(
    ("channels", "taps", "stride"), [(64, 7, 1), (64, 5, 2), (32, 3, 1), (16, 11, 1)]
)
def test_uniform_weights_are_ordinary_data(channels, taps, stride, held):
    """PyTorch's layers start with such weights, and a search times them."""
    layer = Layer(
        problem(FORWARD, (1, channels, 23, 23), (96, channels, taps, taps), stride=stride)
    )
    rng = np.random.default_rng(0)
    x, w = (rng.uniform(-1, 1, shape).astype("f") for shape in layer.problem.shapes[:2])
    name = f"native:winograd4,tile=512,threads=1x1,filter={held}"
    assert summed_plainly(layer, name, x, w).mean() < 0.02


def large_around_small(large, small_x, small_w, last_sign, weak):
    """Return x and w whose first and last few channels are large, and swallow those between.

    A bright row lies among dim cells, which have only the weak channels. Its place, and their
    level, change along the batch.
    """
    rng = np.random.default_rng(0)
    x_of, w_of = np.full(64, small_x), small_w * rng.normal(1, 0.02, 64)
    x_of[:large], x_of[-large:] = 1, last_sign or small_x
    w_of[:large] = w_of[-large:] = rng.normal(1, 1e-5, large)
    w_of[20 : 20 + weak] = 0.14 * w_of[:16].mean()
    levels = np.geomspace(0.002, 0.5, 24)[:, None] * (w_of <= w_of[20] * 1.1)
    x = np.zeros((4, 4, 24, 64, 8, 8)) + levels[..., None, None]
    for row in range(4):
        x[:, row, :, :, row + 2] = x_of[:, None]
    x *= np.linspace(1, 2, 4, endpoint=False).reshape(4, 1, 1, 1, 1, 1)
    return x.reshape(-1, 64, 8, 8), 0.77 * w_of[:, None, None] * np.ones((8, 1, 3, 3))


@pytest.mark.parametrize("signs", ["equal", "mixed"])
@pytest.mark.parametrize(
    "channels",
    [
        (1, 1e-3, 1e-4, 0, 0),
        (2, 4e-6, 0.035, -1, 0),
        (8, 5e-4, 0.01, -1, 0),
        (2, 3e-7, 0.37, -1, 12),
    ],
)
def test_small_terms_that_large_ones_swallow(channels, signs):
    sign = np.random.default_rng(1).choice([1, -1 if signs == "mixed" else 1], (64, 1, 1))
    x, w = ((each * sign).astype("float32") for each in large_around_small(*channels))
    layer, tally = Layer(problem(FORWARD, x.shape, w.shape)), Tally()
    names = (f"native:winograd{side},tile=1024,threads=1x1,filter=whole" for side in (2, 4, 6))
    built = [devices.Cpu().backend.build(layer.problem, name) for name in names]
    tally.check(devices.Cpu(), layer, built, "swallowed", x, w)
    assert tally.counts and not tally.violations


@pytest.mark.parametrize(("small_x", "small_w"), [(3e-7, 0.067), (3.4e-4, 0.046), (7e-4, 0.047)])
@pytest.mark.parametrize("taps", [3, 5])
def test_a_dominant_channel_whose_taps_line_up_with_a_transform(small_x, small_w, taps):
    """Waves of several lengths surround a dim window, whose level changes along the batch."""
    rng, size = np.random.default_rng(0), taps + 5
    is_first = (np.arange(64) == 0).reshape(64, 1, 1)
    rows, columns = np.ogrid[:size, :size]
    turns = rng.uniform(0, np.pi, (2, 40, 1, 1, 1, 1))
    x = np.cos(turns[0] * rows + turns[1] * columns) * np.where(is_first, 1.7, 1.7 * small_x)
    levels = np.geomspace(0.002, 0.1, 12).reshape(12, 1, 1, 1) * ~is_first
    window = (abs(rows - 3 - taps // 2) <= taps // 2) & (abs(columns - 3 - taps // 2) <= taps // 2)
    x = np.where(window, levels, x).reshape(-1, 64, size, size).astype("float32")
    checks = (-1.0) ** (np.arange(2).reshape(2, 1, 1, 1) * (rows + columns)[:taps, :taps])
    w = 0.77 * np.where(is_first, 1, small_w * rng.normal(1, 1e-5, (64, 1, 1))) * checks
    layer, tally = Layer(problem(FORWARD, x.shape, w.shape)), Tally()
    sides = (4, 6) if taps == 3 else (4,)
    names = (f"native:winograd{side},tile=1024,threads=1x1,filter=whole" for side in sides)
    built = [devices.Cpu().backend.build(layer.problem, name) for name in names]
    tally.check(devices.Cpu(), layer, built, "dominant", x, w.astype("float32"))
    assert tally.counts and not tally.violations


@pytest.mark.parametrize(
    ("large", "small_x", "small_w", "spread"),
    [
        (24, 1.4e-3, 0.09, 3e-4),
        (8, 1.4e-3, 0.2, 1e-3),
        (2, 8e-4, 0.14, 0.3),
        (1, 6e-5, 0.075, 3e-4),
    ],
)
def test_a_sum_that_the_sources_signs_make_rise_and_fall(large, small_x, small_w, spread):
    """The dim window has only the channels whose weights are weakest."""
    layer, tally = Layer(problem(FORWARD, (192, 64, 8, 8), (8, 64, 3, 3))), Tally()
    names = (f"native:winograd{side},tile=1024,threads=1x1,filter=whole" for side in (4, 6))
    built = [devices.Cpu().backend.build(layer.problem, name) for name in names]
    rows, columns = np.ogrid[:8, :8]
    window, is_weak = (abs(rows - 4) <= 1) & (abs(columns - 4) <= 1), np.arange(64) // 4 == 7
    levels = np.geomspace(0.002, 0.5, 12).reshape(12, 1, 1, 1) * is_weak[:, None, None]
    for rng in map(np.random.default_rng, range(6)):
        x_of, w_of = np.full(64, small_x), small_w * abs(rng.normal(1, spread, 64))
        w_of[:8] *= rng.uniform(0.5, 1.5, 8)
        x_of[:large], x_of[-large:] = 1, -1
        w_of[:large] = w_of[-large:] = rng.uniform(0.6, 1.4, large)
        w_of[is_weak] = 0.14 * w_of[:8].mean()
        turns = rng.uniform(0, np.pi, (2, 16, 1, 1, 1, 1))
        waves = np.cos(turns[0] * rows + turns[1] * columns) * x_of[:, None, None]
        x = np.where(window, levels, waves * rng.uniform(1, 2)).reshape(layer.problem.x)
        w = w_of[:, None, None] * np.ones((3, 3)) * rng.uniform(0.5, 1, (8, 1, 1, 1))
        tally.check(devices.Cpu(), layer, built, "rise and fall", x.astype("f"), w.astype("f"))
    assert tally.counts and not tally.violations


def test_a_window_that_reads_only_weights_at_the_floor():
    """No weight is under the floor, and alternating taps line up with the transform."""
    layer, tally = Layer(problem(FORWARD, (192, 64, 8, 8), (8, 64, 3, 3))), Tally()
    rng, (rows, columns) = np.random.default_rng(287123996), np.ogrid[:8, :8]
    x_of = 0.000159233763718292 * abs(rng.normal(1, 0.3, 64))
    w_of = 0.12707537877260283 * abs(rng.normal(1, 0.18498944222501815, 64))
    w_of[:8] *= rng.uniform(0.5, 1.5, 8)
    x_of[:4], x_of[-4:] = 1, -1
    w_of[:4] = w_of[-4:] = rng.uniform(0.6, 1.4, 4)
    is_weak = np.arange(64) // 4 == 7
    w_of[is_weak] = 0.14 * w_of[:8].mean()
    rng.choice(3)  # this keeps the later draws at the values that provoke the error
    turns = rng.uniform(0, np.pi, (2, 16, 1, 1, 1, 1))
    waves = np.cos(turns[0] * rows + turns[1] * columns) * x_of[:, None, None] * rng.uniform(1, 2)
    levels = np.geomspace(0.002, 0.5, 12).reshape(12, 1, 1, 1) * is_weak[:, None, None]
    x = np.where((abs(rows - 4) <= 1) & (abs(columns - 4) <= 1), levels, waves)
    signs, taps = rng.choice([1, -1], (64, 1, 1)), (-1.0) ** (rows + columns)[:3, :3]
    w = w_of[:, None, None] * taps * signs * rng.uniform(0.5, 1, (8, 1, 1, 1))
    names = (f"native:winograd{side},tile=1024,threads=1x1,filter=whole" for side in (4, 6))
    built = [devices.Cpu().backend.build(layer.problem, name) for name in names]
    x = (x.reshape(layer.problem.x) * signs).astype("f")
    tally.check(devices.Cpu(), layer, built, "at the floor", x, w.astype("f"))
    assert tally.counts and not tally.violations


def check_square(x_of, w_of, dim, rows, columns, taps=(1, 1, 1), at=0):
    """Check one square, whose cells and taps are outer products with each channel's size.

    The window of result (at, at) has only the dim channels. Its level changes along the batch.
    Each filter has its own scale, so each rounds in its own way.
    """
    x = np.repeat([np.multiply.outer(x_of, np.outer(rows, columns))], 192, 0)
    x[..., at : at + 3, at : at + 3] = 0
    x[:, dim, at : at + 3, at : at + 3] = np.geomspace(1e-2, 30, len(x)).reshape(-1, 1, 1, 1)
    w = np.multiply.outer(w_of, np.outer(taps, [1, 1, 1])).astype("f")
    w = np.multiply.outer(np.random.default_rng(0).uniform(1, 2, 128).astype("f"), w)
    layer, tally = Layer(problem(FORWARD, x.shape, w.shape)), Tally()
    candidate = devices.Cpu().backend.build(layer.problem, WINOGRAD.replace("32", "16"))
    tally.check(devices.Cpu(), layer, [candidate], "one square", x.astype("f"), w)
    assert tally.counts and not tally.violations


@pytest.mark.parametrize(("period", "small_x", "small_w"), [(2, 1.78e-4, 0.118), (3, 1.1e-4, 0.13)])
def test_weights_that_repeat_with_a_period(period, small_x, small_w):
    """Their terms round the same way, in a sum that then cancels. S has only a few weak weights."""
    x_of, w_of = np.full(64, small_x), np.resize(small_w * 1.25 ** np.arange(period), 64)
    x_of[:4], x_of[-4:] = 1, -1
    w_of[:4] = w_of[-4:] = 0.7, 1.2, 0.85, 1
    w_of[28:32] = 0.0155
    check_square(
        x_of, w_of, slice(28, 32), [0, -1, 1, 1, -1, -1], [0, -1, -1, 1, 1, -1], [1, -1, 1]
    )


def test_terms_that_are_lost_for_their_weights_alone():
    """They all lie in one run of four, and the source has no faint channels."""
    x_of, w_of = np.zeros(256), np.resize(0.075 * 1.4 ** np.arange(5), 256)
    x_of[:64], w_of[:64] = 2**-8, 1.72e-5 * np.resize([1, 1.2, 1.45], 64)
    x_of[:2], x_of[62:64] = 1, -1
    w_of[:2] = w_of[62:64] = 0.8, 1.1
    w_of[:8] += np.arange(8) * 0.001
    check_square(x_of, w_of, [0], [0, -1, -1, 1, 1, 0], [-1, 1, 0, -1, -1, 0], at=3)


@pytest.mark.parametrize("scale", [1, 2**-70])
def test_few_channels_and_a_window_that_reads_only_the_weakest(scale):
    """The bound of S is then exact. The squares of the smaller weights underflow."""
    x_of, w_of = np.full(8, 1.24), 1 + 0.68 * np.arange(8) % 0.7
    x_of[7], w_of[7] = 0, 0.074
    check_square(x_of, w_of * scale, [7], [0, 1, 1, -1, -1, 0], [1, 0, 1, -1, -1, 0])


@pytest.mark.parametrize("term", [1.2e-3, 3e-5])
def test_a_source_that_is_the_reciprocal_of_its_weights(term):
    """Neither operand has equal channels, but their terms are equal."""
    w_of = 0.018 * 2 ** np.random.default_rng(0).uniform(-0.9, 0.9, 64)
    x_of = term / w_of
    x_of[[0, -1]], w_of[[0, -1]] = 1.18, (1, -1)
    check_square(x_of, w_of, [0], [-0.7, 1, -1, -1, 1, 1], [1, 1, 1, -1, -1, 1], [-1, 1, -1], at=3)


@pytest.mark.parametrize("faint", ["source", "weights"])
def test_faint_slices_between_bright_ones_that_cancel(faint):
    """If the taps in depth were summed in one register, the middle ones' terms would be lost."""
    rows, columns = np.array([[-0.7, 1, -1, -1, 1, 1], [1, 1, 1, -1, -1, 1]])
    x_of, w_of = np.r_[np.ones(8), -1], np.ones(9)
    (x_of if faint == "source" else w_of)[1:-1] = 2**-19
    x = np.multiply.outer(x_of, np.outer(rows, columns)) + np.zeros((32, 32, 1, 1, 1))
    x[..., 3:, 3:] = 0
    x[:, 0, 0, 3:, 3:] = np.geomspace(1, 300, len(x)).reshape(-1, 1, 1)
    w = np.multiply.outer(w_of, np.outer([-1, 1, -1], [1, 1, 1]))
    w = np.random.default_rng(0).uniform(1, 2, (64, 1, 1, 1, 1)) * w + np.zeros((32, 1, 1, 1))
    layer, tally = Layer(problem(FORWARD, x.shape, w.shape)), Tally()
    candidate = devices.Cpu().backend.build(layer.problem, WINOGRAD.replace("32", "16"))
    tally.check(devices.Cpu(), layer, [candidate], "a faint slice", x.astype("f"), w.astype("f"))
    assert tally.counts and not tally.violations


def test_equal_slices_after_a_bright_one():
    """The products of the later taps in depth all round alike as they join the first.

    One window has a single term, whose level changes along the batch.
    """
    rng, levels = np.random.default_rng(0), np.r_[1, [0.008] * 99].reshape(-1, 1, 1)
    x_of, w_of = rng.uniform(0.5, 1, (2, 4, 1, 1, 1)) * levels
    x = np.repeat([x_of * np.outer([1, 1, 0, 1, 1, 1], [-1, 0, -1, 1, 1, 1])], 24, 0)
    x[..., :3, 3:] = 0
    x[:, 0, 50, 1, 4] = np.geomspace(0.1, 10, len(x))
    w = w_of * np.outer([1, -1, -1], [1, 1, 1])
    w[0, 50, 1, 1] = 0.3
    w = rng.uniform(1, 2, (32, 1, 1, 1, 1)) * w
    layer, tally = Layer(problem(FORWARD, x.shape, w.shape)), Tally()
    candidate = devices.Cpu().backend.build(layer.problem, WINOGRAD.replace("32", "16"))
    tally.check(devices.Cpu(), layer, [candidate], "equal slices", x.astype("f"), w.astype("f"))
    assert tally.counts and not tally.violations


def test_a_gradient_whose_first_tile_swallows_the_others():
    """Each sample is one square, in which the large cells of x and dy seldom meet.

    Each channel of x has its own contrast between the first tile and the rest.
    """
    layer = Layer(problem(BACKWARD_FILTER, (1024, 64, 4, 4), (16, 64, 3, 3)))
    rng, square = np.random.default_rng(0), np.outer([0, 1, -0.31, 0], [1, -0.12, -0.9, 0])
    x = np.where(square, square, 0.005) * rng.uniform(1, 2, (64, 1, 1)) + np.zeros(layer.problem.x)
    x[16:] *= np.geomspace(2**-20, 2**-12, 64).reshape(-1, 1, 1)
    dy = np.array([[0.088, 0.088], [-0.92, -1]]) * rng.uniform(1, 2, (16, 1, 1))
    dy, tally = dy + np.zeros(layer.problem.shapes[1]), Tally()
    name = "native:winograd2,tile=64,threads=1x1,filter=whole"
    candidate = devices.Cpu().backend.build(layer.problem, name)
    tally.check(devices.Cpu(), layer, [candidate], "a bright tile", x.astype("f"), dy.astype("f"))
    assert tally.counts and not tally.violations


def test_a_gradient_whose_middle_tap_takes_many_additions_from_each_tile():
    """At a stride of 2 that tap is its own spectrum, so 16 points add their products to it."""
    layer = Layer(problem(BACKWARD_FILTER, (1024, 64, 7, 7), (8, 64, 3, 3), stride=2))
    line, of_dy = [-0.478, 0.933, -0.834, 0.931, -0.852, -0.127, -1.12], [0.366, 0.366, -0.828]
    x = np.outer(line, line) + np.zeros(layer.problem.x)
    x[0] *= 1.01 / np.dot(line[1::2], of_dy) ** 2
    x[1:] *= np.geomspace(2**-26, 2**-19, 64).reshape(-1, 1, 1)
    dy, tally = np.outer(of_dy, of_dy) + np.zeros(layer.problem.shapes[1]), Tally()
    candidate = devices.Cpu().backend.build(layer.problem, WINOGRAD.replace("32", "16"))
    tally.check(devices.Cpu(), layer, [candidate], "a middle tap", x.astype("f"), dy.astype("f"))
    assert tally.counts and not tally.violations
