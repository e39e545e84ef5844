"""The float32 kernels between convolutions, in every build and without PyTorch.

So these tests also run under the sanitizers. Each array ends where its allocation does.
"""

import numpy as np
import pytest

from convtune.backends.cpu.compiled import launches, library
from convtune.backends.cpu.compiled.launches import Kernel, Operand, Piece, Sampling
from convtune.backends.cpu.pointers import address
from tests.backends.cpu.support import RUNNABLE, builds_of

SIZES = 1, 2, 3, 4, 5, 16, 17, 43, 70, 300
NUMPY_BORDERS = dict(constant="constant", reflect="reflect", replicate="edge", circular="wrap")


@pytest.fixture(params=RUNNABLE)
def rng(request, monkeypatch):
    monkeypatch.setattr(library, "BUILDS", builds_of(request.param))
    return np.random.default_rng(0)


def inputs(rng, count=40):
    """Yield arrays of samples, positions and channels."""
    for _ in range(count):
        yield noise(rng, (rng.integers(1, 4), *rng.choice(SIZES, 2)))


def noise(rng, shape):
    return rng.standard_normal(shape, dtype="float32")


def run(routine, rows, y, **fields):
    """``y`` is the result, or its shape. Arrays among the fields stand for their addresses."""
    y = y if isinstance(y, np.ndarray) else np.full(y, np.nan, "float32")
    given = {k: address(v) if isinstance(v, np.ndarray) else v for k, v in fields.items()}
    kernel = Kernel(routine, *map(int, rows), address(y), y.shape[-1], **given)
    call, size = kernel.bound("float32", 3)
    workspace = np.empty(size + 1, "uint8")
    launches.run([call], address(workspace))
    return y


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5 * abs(expected).max() + 1e-6)


def operand(array):
    steps = (step // 4 * (size > 1) for size, step in zip(array.shape, array.strides, strict=True))
    return Operand(array.ctypes.data, *steps)


def test_random_maps_of_slices_and_broadcast_terms(rng):
    for whole in inputs(rng, 100):
        x = whole[..., rng.integers(whole.shape[2]) :]
        gain, shift = (noise(rng, [rng.choice([1, size]) for size in x.shape]) for _ in range(2))
        pieces, terms = (Piece(operand(x), 0, x.shape[2]),), (operand(gain), operand(shift))
        y = run("map", x.shape, x.shape, pieces=pieces, terms=terms, activation="relu")
        assert_close(y, np.maximum(x.astype(float) * gain + shift, 0))


def test_random_reductions(rng):
    for x in inputs(rng):
        x += 1
        wide = x.astype(float)
        exact = {"mean": wide.mean(1), "sum": wide.sum(1), "norm": np.linalg.norm(wide, axis=1)}
        for routine, expected in exact.items():
            assert_close(run(routine, x.shape, expected.shape, x=x), expected)


def test_the_workspace_of_a_mean_does_not_grow_with_the_samples(rng):
    assert Kernel("mean", 1_000_001, 2, 2, 0, 2).bound("float32", 3)[1] < 1000
    x = noise(rng, (10_001, 2, 2))
    assert_close(run("mean", x.shape, (10_001, 2), x=x), x.mean(1))


def test_random_transpositions(rng):
    for expected in inputs(rng, 100):
        y = run("transpose", expected.shape, expected.shape, x=expected.swapaxes(1, 2).copy())
        np.testing.assert_array_equal(y, expected)


def test_random_copies(rng):
    for _ in range(300):
        rank = rng.integers(2, launches.COPY_AXES + 1)
        whole = noise(rng, [*rng.integers(1, 4, rank - 1), rng.choice(SIZES)])
        x = whole[tuple(slice(None, None, rng.choice([1, 1, 2])) for _ in range(rank))]
        x = x.transpose(
            [*rng.permutation(rank - 1), -1] if rng.integers(2) else rng.permutation(rank)
        )
        sizes, steps = x.shape[::-1], tuple(step // 4 for step in x.strides[::-1])
        rows = np.prod(sizes[2:]), *x.shape[-2:]
        y = run("copy", rows, x.shape, x=x.ctypes.data, sizes=sizes, steps=steps)
        np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize("border", NUMPY_BORDERS)
def test_random_padding(rng, border):
    for x in inputs(rng):
        size = x.shape[1]
        before, after = map(int, rng.integers(size + (border != "reflect"), size=2))
        expected = np.pad(x, ((0, 0), (before, after), (0, 0)), NUMPY_BORDERS[border])
        padded = Sampling(size, before + size + after, padding=before, border=border)
        y = run("pad", x.shape, expected.shape, x=x, axes=(Sampling(), Sampling(), padded))
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(("routine", "axes"), [("layer_norm", 2), ("group_norm", (1, 2))])
def test_random_norms(rng, routine, axes):
    for x in inputs(rng):
        gain, wide = noise(rng, x.shape[2]), x.astype(float)
        centred = wide - wide.mean(axes, keepdims=True)
        expected = centred / np.sqrt(wide.var(axes, keepdims=True) + 0.01) * gain
        assert_close(run(routine, x.shape, x.shape, x=x, gain=gain, epsilon=0.01), expected)


def test_random_training_steps_of_a_batch_norm_and_relu6(rng):
    def mean(values):
        return values.mean((0, 2), keepdims=True)

    for x in inputs(rng):  # here the channels come before the positions
        samples, channels, positions = x.shape
        rows, gain, dy = (
            (samples, positions, channels),
            noise(rng, channels) * 4,
            noise(rng, x.shape),
        )
        statistics = np.zeros((6, channels), "float32")
        fields = {"x": x, "gain": gain, "statistics": tuple(row.ctypes.data for row in statistics)}
        y = run("batch_norm", rows, x.shape, epsilon=0.01, **fields)
        centred = x - mean(x.astype(float))
        inverse = (mean(centred**2) + 0.01) ** -0.5
        normal = centred * inverse
        assert_close(y, normal * gain[:, None])

        slope, clipped = dy * ((y > 0) & (y < 6)).astype(float), y.clip(0, 6)
        mask = np.empty((samples, channels, 16), "uint32")
        np.testing.assert_array_equal(run("masked_relu6", rows, y, x=y, mask=mask), clipped)
        dx = run("masked_norm_gradient", rows, x.shape, z=dy, mask=mask, **fields)
        expected = slope - mean(slope) - normal * mean(slope * normal)
        assert_close(dx, expected * inverse * gain[:, None])
