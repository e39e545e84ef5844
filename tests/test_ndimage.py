"""``convtune.ndimage`` against SciPy, on every device."""

import numpy as np
import pytest
import scipy.ndimage

import convtune as ct
from convtune import ndimage
from tests.hard_data import pick
from tests.support import ROOT, python, random

MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
DTYPES = ("float32", "float64", "complex64", "complex128", "uint8", "int16", "int32", "uint64")


def draw(rng, shape, dtype):
    kind = np.dtype(dtype).kind
    if kind in "iu":
        return rng.integers(-99 * (kind == "i"), 200, shape).astype(dtype)
    values = rng.normal(size=(2, *shape))
    return np.asarray(values[0] + 1j * values[1] if kind == "c" else values[0], dtype)


def draw_call(rng, name):
    """Return the input, the second argument, and the keywords."""
    rank = int(rng.integers(1, 5))
    image = draw(rng, rng.choice([1, 2, 3, 5, 8, 17][: 8 - rank], rank), pick(rng, *DTYPES))
    axes = (rng.permutation(rank)[: rng.integers(1, 4)] - rank * rng.integers(2)).tolist()
    options = {"mode": pick(rng, *MODES), "cval": pick(rng, 0, np.pi, -3)}
    if image.dtype.kind == "c":
        options["cval"] += pick(rng, 0, 2j)
    if name == "gaussian_filter":
        options |= {"mode": [pick(rng, *MODES) for _ in axes], "truncate": pick(rng, 4, 2.5)}
        options |= {"order": rng.integers(4, size=len(axes)), "axes": axes}
        options["radius"] = pick(rng, None, None, 2, [3, None, 0][: len(axes)])
        # Whole results are rare in noise, but SciPy's depend on its rounding: see below.
        options["output"] = "float64" if image.dtype.kind in "iu" else None
        return image, [pick(rng, 0, 0.6, 1, 3.3) for _ in axes], options
    axes = axes[:1] if name.endswith("1d") else axes
    taps = rng.choice([1, 2, 3, 4, 5, 6], len(axes))
    weights = draw(rng, taps, pick(rng, "float64", "float32", "int16", "complex128"))
    # With some axes, the origins are in their order, and the kernel's axes are not.
    lengths = taps[np.argsort(np.argsort(axes))] if len(axes) < rank else taps
    origin = [int(rng.integers(-(m // 2), (m + 1) // 2)) for m in lengths]
    if name.endswith("1d"):
        return image, weights, options | {"axis": axes[0], "origin": origin[0]}
    return image, weights, options | {"axes": axes, "origin": origin}


def assert_like(found, exact, message=""):
    assert (found.shape, found.dtype) == (exact.shape, exact.dtype), message
    if exact.dtype.kind in "biu":
        return np.testing.assert_array_equal(found, exact, message)
    top = np.abs(exact[np.isfinite(exact)]).max(initial=1)
    np.testing.assert_allclose(
        found, exact, 0, 200 * np.finfo(exact.dtype).eps * top, True, message
    )


@pytest.mark.parametrize("name", ndimage.__all__)
def test_against_scipy(device, name):
    for seed in range(200 if device.name == "cpu" else 10):
        image, second, options = draw_call(np.random.default_rng(seed), name)
        given = device.array(image)
        weights = device.array(second) if seed % 2 and name != "gaussian_filter" else second
        found = device.host(getattr(ndimage, name)(given, weights, **options))
        assert_like(found, getattr(scipy.ndimage, name)(image, second, **options), f"seed {seed}")
        np.testing.assert_array_equal(device.host(given), image)


@pytest.mark.parametrize("mode", MODES)
def test_a_kernel_many_times_as_large_as_the_image(mode):
    pad = {"reflect": "symmetric", "nearest": "edge", "mirror": "reflect"}.get(mode, mode)
    image, weights = random((2, 3), "float64"), random((21, 29), "float64")
    padded = np.pad(image, [(10, 10), (14, 14)], pad)
    exact = np.einsum(
        "ijkl,kl", np.lib.stride_tricks.sliding_window_view(padded, (21, 29)), weights
    )
    assert_like(ndimage.correlate(image, weights, mode=mode), exact)
    for shape in ((1, 2), (3, 4)):
        options = {"input": random(shape, "float64"), "sigma": 2.2, "mode": mode, "cval": 3}
        assert_like(ndimage.gaussian_filter(**options), scipy.ndimage.gaussian_filter(**options))


@pytest.mark.parametrize("name", ["correlate", "convolve", "correlate1d"])
def test_nan_and_infinity_under_zero_weights(device, name):
    for seed in range(60 if device.name == "cpu" else 4):
        rng = np.random.default_rng(seed)
        image = draw(rng, (12, 14), pick(rng, "float32", "float64", "complex128"))
        bad = pick(rng, [np.inf, -np.inf, np.nan], [np.inf, -np.inf], [np.nan])
        image.flat[rng.integers(image.size, size=15)] = rng.choice(bad, 15)
        weights = rng.choice([0, 0, 1e-17, 1.5, -2], (4,) if name.endswith("1d") else (3, 4))
        options = {"mode": pick(rng, *MODES), "cval": pick(rng, 0, np.nan, np.inf)}
        found = device.host(getattr(ndimage, name)(device.array(image), weights, **options))
        exact = getattr(scipy.ndimage, name)(image, weights, **options)
        for part in (np.real, np.imag):
            assert_like(part(found), part(exact), f"seed {seed}")


def test_tiny_and_huge_weights_keep_their_terms():
    for scale in (1e-20, 1e-45, 1e45):  # SciPy drops the first two; float32 holds only the first
        image = np.float32([1, 2, 3]) * np.float32(scale ** (-2 / 3))
        found = ndimage.correlate(image, [scale, scale], mode="constant")
        np.testing.assert_allclose(found, np.array([1, 3, 5]) * scale ** (1 / 3), 1e-6)


def test_integer_results_are_truncated_and_wrap_around(device):
    image = np.uint8([[0, 7, 255, 3]])
    for weights, output in [([[1, -2]], None), ([[-0.5, 0.25]], "int8"), ([[0.001]], bool)]:
        found = ndimage.correlate(device.array(image), weights, output and np.dtype(output))
        exact = scipy.ndimage.correlate(image, weights, output and np.dtype(output))
        assert_like(device.host(found), exact)
    large = np.uint64([2**63 + 2**12, 2**63 - 2**10, 2**53 - 1, 5])
    assert device.host(ndimage.correlate1d(device.array(large), [1])).tolist() == large.tolist()


def test_smoothing_keeps_equal_integers():
    """SciPy gives one less wherever its sum happens to round down."""
    levels = np.arange(256, dtype="uint8")[:, None, None] * np.ones((6, 6), "uint8")
    box = ndimage.convolve(levels, np.full((3, 3), 1 / 9), axes=(1, 2))
    assert_like(box, levels)
    assert_like(ndimage.gaussian_filter(levels, (0, 2, 1.3)), levels)
    noise = draw(np.random.default_rng(0), (40, 50), "uint8")
    assert_like(ndimage.gaussian_filter(noise, 1.5), scipy.ndimage.gaussian_filter(noise, 1.5))


@pytest.mark.parametrize("mode", ["constant", "wrap"])
@pytest.mark.parametrize("dtype", ["float64", "int16", "complex64"])
def test_an_output_may_be_any_view_and_overlap_the_input(device, dtype, mode):
    values = draw(np.random.default_rng(0), (9, 9, 4), dtype)
    calls = [("gaussian_filter", 1.2), ("gaussian_filter", 0), ("convolve", random((2, 3, 1)))]
    for name, second in calls:
        exact = getattr(scipy.ndimage, name)(values, second, mode=mode)
        for view in (lambda a: a, lambda a: a[::-1].transpose(1, 0, 2)):
            output = view(image := device.array(values))
            assert getattr(ndimage, name)(image, second, output=output, mode=mode) is output
            assert_like(device.host(output), exact)


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">c8", ">c16", ">i2", ">u8"])
def test_an_output_in_the_other_byte_order(dtype):
    image, weights = draw(np.random.default_rng(0), (5, 6), dtype), np.array([[1, 2, 5]])
    weights = weights * (1 + 2j) if image.dtype.kind == "c" else weights
    exact = scipy.ndimage.convolve(image, weights)
    for output in (np.empty_like(image), image):
        assert_like(ndimage.convolve(image, weights, output).astype(exact.dtype), exact)


def test_other_kinds_of_input():
    base = random((6, 8), "float64")
    for image in (base.T, base[::-2], base.astype(">f4"), base.tolist(), np.ones((0, 3)), base > 0):
        exact = scipy.ndimage.correlate(image, np.eye(2))
        assert_like(
            ndimage.correlate(image, np.eye(2)), exact if exact.dtype != bool else exact > 0
        )
    assert ndimage.correlate(3.0, 2.0) == 6 and ndimage.gaussian_filter(3, 1) == 3
    assert ndimage.convolve1d(np.float16([1, 2]), [1, 1]).tolist() == [3, 4]


def test_an_output_on_disk_is_returned_itself(tmp_path):
    output = np.memmap(tmp_path / "result", "float32", "w+", shape=3)
    assert ndimage.convolve1d([1, 2, 4], [1, 1], output=output) is output
    assert output.tolist() == [3, 6, 8]


def test_tensors():
    torch = pytest.importorskip("torch")
    image, output = torch.arange(3.0), torch.empty(3)
    assert torch.equal(ndimage.correlate1d(image, [1, 1]), torch.tensor([0.0, 1, 3]))
    assert ndimage.convolve1d(image, torch.ones(2), -1, output) is output
    assert output.tolist() == [1, 3, 4] and output._version > 0


@pytest.mark.parametrize(
    ("name", "second", "options", "message"),
    [
        ("correlate", [1, 2], {}, "expected 2 axes"),
        ("correlate", [[]], {}, "none of them empty"),
        ("correlate1d", [[1]], {}, "expected 1 axes"),
        ("correlate1d", [1], {"axis": 2}, "axis is"),
        ("correlate1d", [1], {"axis": 0.5}, "expected an integer"),
        ("convolve", [[1, 2]], {"origin": (0, 1)}, "lies outside"),
        ("convolve", [[1]], {"origin": (0, 0, 0)}, "each of 2 axes"),
        ("convolve", [[1]], {"mode": "symm"}, "mode is 'symm'"),
        ("convolve", [[1]], {"cval": 1j}, "cval is complex"),
        ("convolve", [[1]], {"output": np.ones(9)}, "output has the shape"),
        ("convolve", [[1]], {"output": np.broadcast_to(0.0, (3, 3))}, "read-only"),
        ("convolve", [[1]], {"output": "text"}, "an array or a dtype"),
        ("convolve", [[1]], {"output": [[0] * 3] * 3}, "an array or a dtype"),
        ("convolve", [[1j]], {"output": np.ones((3, 3))}, "the result is complex"),
        ("gaussian_filter", np.nan, {}, "sigma has nan"),
        ("gaussian_filter", 1, {"order": -1}, "order has -1"),
        ("gaussian_filter", 1, {"radius": 1.5}, "radius has 1.5"),
        ("gaussian_filter", 1, {"axes": (0, -2)}, "distinct axes"),
    ],
)
def test_bad_arguments(name, second, options, message):
    with pytest.raises((ct.ArgumentError, ct.ArgumentTypeError), match=message):
        getattr(ndimage, name)(np.ones((3, 3)), second, **options)


def test_a_gaussian_takes_any_number_of_axes_and_a_kernel_three():
    image = random((3, 4, 5, 6), "float64")
    assert_like(ndimage.gaussian_filter(image, 1), scipy.ndimage.gaussian_filter(image, 1))
    with pytest.raises(ct.ArgumentError, match="at most 3 axes"):
        ndimage.convolve(image, image)


@pytest.mark.cudnn
def test_what_a_gpu_refuses(gpu, monkeypatch):
    ones = gpu.array(np.ones(3))
    with pytest.raises(ct.ArgumentError, match="weights is on the device cuda:0"):
        ndimage.convolve(np.ones(3), ones)
    monkeypatch.setattr(gpu.backend, "capturing", lambda: True)
    with pytest.raises(ct.ArgumentError, match="CUDA graph cannot capture"):
        ndimage.gaussian_filter(ones, 1)


def test_the_example_finds_its_spots():
    code = "import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    printed = python(code, ROOT / "examples/spots.py", cwd=ROOT)
    assert printed.strip() == "found 8 of 8 spots"
