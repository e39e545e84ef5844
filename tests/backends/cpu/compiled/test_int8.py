"""The kernels for 8-bit integers, in every build that this CPU can run."""

import numpy as np
import pytest

import convtune as ct
from convtune import backends
from convtune.backends.cpu.compiled import launches, library
from convtune.backends.cpu.compiled.candidates import Schedule
from convtune.backends.cpu.compiled.launches import Coding, Kernel, Sampling
from convtune.backends.cpu.pointers import address
from tests.backends.cpu.compiled.cases import WIDE, faults
from tests.backends.cpu.support import BUILDS
from tests.devices import Cpu
from tests.eight_bits import LIMITS, Layer, random_layer
from tests.reference import Geometry
from tests.support import Case

OWN = {build.instructions: build for build in BUILDS if build.dtype == "int8"}
SCHEDULES = [(999, 1, 1), (7, 3, 1), (30, 2, 3)]
LAYERS = WIDE | {
    "7x7 depthwise": ((1, 70, 9, 16), (70, 1, 7, 7), Geometry.plain(2, 3, groups=70)),
    "3x3 depthwise": ((2, 88, 5, 15), (88, 1, 3, 3), Geometry.plain(2, 1, groups=88)),
    "multiplier": ((1, 12, 7, 9), (24, 1, 3, 3), Geometry.plain(2, 1, groups=12)),
    "half a panel": ((1, 40, 9, 9), (24, 40, 1, 1), Geometry.plain(2)),
}


@pytest.fixture(params=OWN, autouse=True)
def each_build(request, monkeypatch):
    monkeypatch.setattr(library, "BUILDS", [OWN[request.param], *BUILDS])
    monkeypatch.setattr(backends.host(), "threads", 6)


class Typical(Layer):
    """Its x is like a network's: mostly near the zero point, and now and then far from it."""

    def _draw(self, shape, dtype, seed):
        if seed != 1:
            return super()._draw(shape, dtype, seed)
        rng = np.random.default_rng(shape)
        values = rng.normal(self.x_zero_point, 25, shape)
        values += (rng.random(shape) < 0.01) * rng.choice([-255, 255], shape)
        return values.clip(*LIMITS[dtype]).astype(dtype)


def names_for(case):
    is_depthwise = case.w[:2] == (case.geometry.groups, 1)
    methods = ("direct", "depthwise")[: 1 + is_depthwise]
    return [Schedule(method, *each, True).name for method in methods for each in SCHEDULES]


def check(layer):
    """Compare with the exact result, then run on a poisoned workspace between guards."""
    names = names_for(layer.case)
    for name in names:
        layer.assert_right(layer._replace(frozen=False).run(Cpu(), name)[1], f"{name} on {layer}")
    assert faults(layer.problem, names) == {}, layer


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_random_layers(dtype):
    for seed in range(200, 260):
        layer = random_layer(seed, dtype)
        if not layer.result.endswith("float16"):
            check(Typical(*layer) if seed % 2 else layer)


@pytest.mark.parametrize("name", LAYERS)
def test_many_channels(name):
    number = list(LAYERS).index(name)
    dtype, result = ("uint8", "int8")[number % 2], ("uint8", "int8", "float32")[number % 3]
    case, low = Case("forward", *LAYERS[name], dtype, "NHWC"), LIMITS[dtype][0]
    check(Typical(case, "int32", low, values="ends", frozen=True))
    check(Typical(case._replace(order="NCHW"), "int32", low + 130, values="ends"))
    case = case._replace(scales=True, bias=True, beta=0.6 * (number % 4 < 3), activation="relu")
    check(Typical(case, result, low + 5, 3 * (result != "float32")))


@pytest.mark.parametrize("method", ["direct", "depthwise"])
def test_a_channels_first_batch_is_reordered_in_parts(method):
    rng, name = np.random.default_rng(0), Schedule(method, 400, 2, 1, True).name
    x = rng.integers(256, size=(6, 8, 100_000), dtype="uint8")
    w, z = rng.integers(-128, 128, (8, 1, 1), "int8"), x[::-1, :, 1::2].astype("float32")
    plan = ct.plan_forward(x, w, z=z, stride=2, groups=8, dtype="float32", algorithm=name)
    assert plan.workspace < (x.nbytes + z.nbytes) / 2
    np.testing.assert_array_equal(plan(x, w, z=z), x[..., ::2] * w[:, 0].astype("float32") + z)


@pytest.mark.parametrize("zero_point", [0, 128])
@pytest.mark.parametrize("weight", [-128, 127])
def test_no_sum_of_16_bits_saturates(weight, zero_point):
    """Every pattern of eight large and small bytes, each among enough bytes that are harmless."""
    sizes = np.array([0, 64, 65, 128, 129, 255], "uint8")
    patterns = sizes[np.random.default_rng(0).integers(len(sizes), size=(4000, 8))]
    patterns[: len(sizes)] = sizes[:, None]
    x = np.full((1, len(patterns), 32, 8), zero_point, "uint8")
    x[0, np.arange(len(patterns)), np.arange(len(patterns)) % 32] = patterns
    x, w = x.reshape(1, -1, 256), np.full((64, 1, 256), weight, "int8")
    name = Schedule("direct", 50, 1, 1, True).name
    plan = ct.plan_forward(x, w, layout="NHWC", x_zero_point=zero_point, algorithm=name)
    expected = (patterns.astype(int) - zero_point).sum(1, keepdims=True) * weight
    np.testing.assert_array_equal(plan(x, w)[0], np.broadcast_to(expected, (len(patterns), 64)))


def test_depthwise_sums_stay_within_the_whole_numbers_of_float32():
    def layer(taps):
        case = Case("forward", (1, 9, 520), (9, 1, taps), Geometry.plain(1, groups=9), "uint8")
        return Layer(case, "int32", values="end")

    check(layer(514))
    with pytest.raises(ct.ArgumentError, match="does not apply"):
        layer(515).run(Cpu(), names_for(layer(514).case)[-1])


def run(routine, x, y, rows, **fields):
    kernel = Kernel(routine, *rows, address(y), rows[2], address(x), **fields)
    launches.run([kernel.bound("int8", 3)[0]], address(np.empty(1)))
    return y


@pytest.mark.parametrize("count", [1, 31, 20_011])
def test_a_map_rounds_to_even_and_saturates_at_its_bounds(count):
    x = np.random.default_rng(0).integers(-600, 600, count).astype("float32") / 4
    x[:1], z = np.inf, np.random.default_rng(1).integers(256, size=count).astype("uint8")
    codings = Coding(), Coding("uint8", 0.25, 100), Coding("int8", 0.5, -3, -100, 120)
    y = run("map", x, np.empty(count, "int8"), (1, count, 1), z=address(z), codings=codings)
    np.testing.assert_array_equal(y, (np.rint(2 * x + (z - 100.0) / 2) - 3).clip(-100, 120))


@pytest.mark.parametrize("channels", [3, 20, 1100])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_maximum_and_average(dtype, channels):
    x = np.random.default_rng(0).integers(256, size=(2, 4, 6, channels)).astype(dtype)
    windows, shape = x.reshape(2, 2, 2, 3, 2, channels), (2, 2, 3, channels)
    coding, rows = Coding(dtype, 0.5, 7, *LIMITS[dtype]), (2, 24, channels)
    axes = Sampling(), Sampling(4, 2, 2, 2), Sampling(6, 3, 2, 2)
    most = run("maximum", x, np.empty(shape, dtype), rows, axes=axes, codings=(coding,) * 3)
    np.testing.assert_array_equal(most, windows.max((2, 4)))
    codings = coding, coding, Coding()
    mean = run("average", x, np.empty(shape, "float32"), rows, axes=axes, codings=codings)
    np.testing.assert_array_equal(mean, (windows.mean((2, 4)) - 7) / 2)
