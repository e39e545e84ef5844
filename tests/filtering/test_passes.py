"""Large images, which are cut into patches or separated, and the tuning of both modules."""

import tracemalloc
from functools import reduce

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import convtune as ct
from convtune import ndimage, signal
from convtune.filtering import borders, problems, separable
from convtune.filtering.stencil import Stencil
from convtune.tuning.search import gradual
from tests import hard_data
from tests.hard_data import pick
from tests.support import counting, random
from tests.test_ndimage import MODES, assert_like, draw


@pytest.fixture
def all_are_large(monkeypatch):
    """Treat small images as large ones are treated."""
    monkeypatch.setattr(borders, "TILE_CELLS", 300)
    monkeypatch.setattr(borders, "_LEAST_TILE", 2)
    monkeypatch.setattr(borders, "_LEAST_RUN", 8)
    monkeypatch.setattr(borders, "_CALL_CELLS", 0)
    monkeypatch.setattr(borders, "_LEAST_ROW", 1)
    monkeypatch.setattr(borders, "_STRIPS_SHARE", 1)
    monkeypatch.setattr(separable, "_LEAST_WORK", 0)
    for name in ("strips", "_cuts"):
        monkeypatch.setattr(borders, name, getattr(borders, name).__wrapped__)


def test_strips_and_tiles_against_scipy(all_are_large):
    by_strips = []
    for seed in range(90):
        rng = np.random.default_rng(seed)
        shape = pick(rng, (900,), (37, 45), (3, 30, 31), (25, 33, 3), (11, 12, 13))
        image = draw(rng, shape, pick(rng, "float64", "float32", "int16"))
        weights = rng.normal(size=rng.integers(1, 6, len(shape)))
        if image.dtype.kind == "f" and seed % 2:
            image.flat[rng.integers(image.size, size=9)], weights.flat[0] = np.nan, 0
        origin = [rng.integers(-(m // 2), (m + 1) // 2) for m in weights.shape]
        options = {"mode": MODES[seed % 5], "cval": 2.5, "origin": origin}
        exact = scipy.ndimage.correlate(image, weights, **options)
        output = image if seed % 3 == 0 else None
        assert_like(ndimage.correlate(image, weights, output, **options), exact, f"seed {seed}")
        reach = tuple((m // 2, (m - 1) // 2) for m in weights.shape)
        by_strips.append(bool(borders.strips(shape, weights.shape, reach)))
    assert 20 < sum(by_strips) < 70


@pytest.mark.parametrize(("dtype", "side"), [("float64", 3), ("float32", 45), ("uint8", 5)])
def test_a_border_takes_no_copy_of_the_image(dtype, side):
    image, weights = np.ones((2000, 2000), dtype), random((side, side))
    output = ndimage.convolve(image, weights)
    tracemalloc.start()
    ndimage.convolve(image, weights, output, "wrap")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * image.size / 2


def test_the_border_of_a_short_axis_takes_little_memory():
    image = np.ones((300, 300, 1))
    ndimage.convolve1d(image, np.full(256, 1 / 256), output=image)
    tracemalloc.start()
    ndimage.convolve1d(image, np.full(256, 1 / 256), output=image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * image.nbytes and np.allclose(image, 1)


def passes(kernel):
    stencil = Stencil(kernel, ((1, 1),) * kernel.ndim)
    with np.errstate(all="ignore"):
        return len(separable.separated(stencil, 10**7))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_which_kernels_are_separated(dtype):
    squares = (np.mgrid[-8:9, -8:9] ** 2).sum(axis=0).astype(dtype)
    bell, ramp = np.exp(-squares / 8), np.arange(1, 12, dtype=dtype)
    assert passes(bell) == passes(np.outer(3 * ramp, 7 * ramp - 14)) == 2
    assert passes(np.ones((7, 7, 7), dtype)) == 3
    for corner in (0, 1.01 * bell[0, 0], np.nan, np.inf):  # tiny beside the other weights
        bell[0, 0] = corner
        assert passes(bell) == 1
    large = np.full((11, 11), 2**20, dtype)
    large[3, 3] += 1
    assert passes(large) == passes(0 * large) == passes(np.ones((3, 3), dtype)) == 1


@pytest.mark.parametrize("kind", hard_data.DATA)
def test_the_accuracy_promise(all_are_large, kind):
    for seed in range(8):
        rng, dtype = np.random.default_rng(seed), ("float32", "float64")[seed % 2]
        shape, taps = pick(rng, ((14, 20), (11, 13)), ((4, 5, 9), (5, 7, 7)), ((700,), (71,)))
        _, image, weights = hard_data.operands(rng, kind, [(1, 1, *shape), (1, 1, *taps)], dtype)
        image, weights = image[0, 0], weights[0, 0]
        if seed % 4 > 1 or not np.isfinite(weights).all():
            line = pick(rng, hard_data.small_whole, hard_data.small_whole, hard_data.noise)
            weights = reduce(np.multiply.outer, [line(rng, (m,), dtype) for m in taps]).astype(
                dtype
            )
        padded = np.pad(image, [(m // 2, m // 2) for m in taps], "wrap").astype(np.longdouble)
        windows = np.lib.stride_tricks.sliding_window_view(padded, taps)
        is_whole = all((np.rint(values) == values).all() for values in (image, weights))
        found = signal.correlate(image, weights, "same", boundary="wrap")
        assert_promise(found, windows, weights, True, is_whole)
        found = ndimage.correlate(image, weights, mode="wrap")
        counted = np.isfinite(windows) | (abs(weights) > 2**-52)
        assert_promise(found, windows, weights, counted, is_whole)


@np.errstate(all="ignore")
def assert_promise(found, windows, weights, counted, is_whole):
    limits, axes = np.finfo(found.dtype), tuple(range(found.ndim, 2 * found.ndim))
    terms = np.where(counted, windows * weights, 0)
    exact, size = terms.sum(axes), np.abs(terms).sum(axes)
    assert not np.isfinite(found[~np.isfinite(exact)]).any()
    bound = 4096 * (limits.epsneg * size + limits.tiny)
    if is_whole:
        bound[size <= 1 / limits.epsneg] = 0
    assert (np.abs(found - exact) <= bound)[size < limits.max].all()


@pytest.mark.parametrize("function", [signal.fftconvolve, ndimage.convolve1d])
def test_only_shapes_that_recur_are_tuned_unless_on_miss_is_given(quick_searches, function):
    kernel = random((31,))
    with counting() as counts:
        for length in range(2000, 2020):
            function(random((length,)), kernel)
    assert (counts.tuned, counts.misses) == (0, 20)
    trace, before = random((20000,)), ct.stats()["tuned"]
    assert any(function(trace, kernel).size and ct.stats()["tuned"] > before for _ in range(10**5))
    with ct.settings(on_miss="tune"), counting() as counts:
        function(trace[:99], kernel)
    assert counts.tuned == 1
    with ct.settings(on_miss="error"), pytest.raises(ct.CacheMissError):
        function(trace[:98], kernel)


def test_the_tiles_of_one_image_are_no_recurrence(all_are_large, monkeypatch):
    steps = []
    monkeypatch.setattr(gradual, "SHARE", 1000)
    monkeypatch.setattr(gradual.Gradual, "_advance", lambda _: steps.append(1))
    image = np.ones((200, 60), "uint8")
    for calls in range(1, gradual.RECURS + 1):
        ndimage.convolve(image, np.ones((3, 3)))
        assert bool(steps) == (calls == gradual.RECURS)


def test_a_large_bank_of_complex_filters(monkeypatch):
    monkeypatch.setattr(problems, "_LARGE_RESULT", 0)
    rng = np.random.default_rng(0)
    image, bank = draw(rng, (1, 20, 30), "complex128"), draw(rng, (9, 4, 5), "complex128")
    exact = scipy.signal.fftconvolve(image, bank, axes=(1, 2))
    assert_like(signal.fftconvolve(image, bank, axes=(1, 2)), exact)


def test_a_recording_warms_them(quick_searches, tmp_path, restart):
    image = random((20, 30, 3))
    with ct.settings(record=tmp_path / "calls.jsonl"):
        exact = ndimage.gaussian_filter(image, (1, 1, 0))
    ct.warm(tmp_path / "calls.jsonl", device="cpu")
    restart()
    with ct.settings(on_miss="error"):
        assert_like(ndimage.gaussian_filter(image, (1, 1, 0)), exact)
