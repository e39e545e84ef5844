"""``convtune.signal`` against SciPy, on every device."""

import itertools
import re

import numpy as np
import pytest
import scipy.signal

import convtune as ct
from convtune import signal
from convtune.core.dtypes import numpy_dtype
from convtune.tuning.search import race
from tests.hard_data import pick
from tests.support import ROOT, counting, python, random

MODES, FUNCTIONS = ("full", "valid", "same"), ("convolve", "correlate")
DTYPES = ["bool", "int8", "uint8", "uint16", "int64", "uint64", "float16", "float32", "float64"]
DTYPES += ["complex64", "complex128"]


@pytest.fixture
def untuned():
    with ct.settings(on_miss="heuristic"):
        yield


def draw(rng, shape, dtype):
    kind = np.dtype(dtype).kind
    if kind in "biu":
        return rng.integers(-9 * (kind == "i"), 2 if kind == "b" else 10, shape).astype(dtype)
    return (rng.normal(size=shape) + (1j * rng.normal(size=shape) if kind == "c" else 0)).astype(
        dtype
    )


def draw_shapes(rng, mode, rank):
    """Either may be the larger, along each axis by itself unless the mode forbids that."""
    sizes = [1, 1, 2, 3, 4, 5, 8, 9] + [16, 17, 30] * (rank < 3) + [101, 256, 700] * (rank == 1)
    shapes = rng.choice(sizes, (2, rank))
    if mode == "valid":
        shapes = rng.permutation(np.sort(shapes, axis=0))
    return [tuple(shape.tolist()) for shape in shapes]


def wide(array):
    return array.astype(np.result_type(array, np.float64))


def assert_like(found, exact, in1, in2):
    """Compare with SciPy's result in 64 bits, and with its dtype."""
    dtype = np.result_type(in1, in2)
    whole = in1.dtype.kind in "biu" and in2.dtype.kind in "biu"
    assert found.dtype == (np.int64 if whole and dtype.kind != "b" else dtype)
    assert found.shape == exact.shape and found.flags.c_contiguous
    if whole:
        np.testing.assert_array_equal(found, exact.astype(found.dtype))
    else:
        bound = 50 * np.finfo(dtype).eps * max(1, np.abs(exact).max())
        np.testing.assert_allclose(found, exact, rtol=0, atol=bound / (50 if dtype == "e" else 1))


def run(device, name, in1, in2, *options, **more):
    given = device.array(in1), device.array(in2)
    found = device.host(getattr(signal, name)(*given, *options, **more))
    np.testing.assert_array_equal(device.host(given[0]), in1)
    np.testing.assert_array_equal(device.host(given[1]), in2)
    return found


def cases(device, count):
    return range(count if device.name == "cpu" else count // 10)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("mode", MODES)
def test_against_scipy(device, untuned, name, mode):
    for seed in cases(device, 90):
        rng = np.random.default_rng([seed, MODES.index(mode), FUNCTIONS.index(name)])
        in1, in2 = (draw(rng, s, rng.choice(DTYPES)) for s in draw_shapes(rng, mode, 1 + seed % 3))
        exact = getattr(scipy.signal, name)(wide(in1), wide(in2), mode, "direct")
        found = run(device, name, in1, in2, mode, str(rng.choice(["auto", "direct", "fft"])))
        assert_like(found, exact, in1, in2)


@pytest.mark.parametrize("boundary", ["fill", "wrap", "symm"])
@pytest.mark.parametrize("mode", MODES)
def test_boundaries_against_convolve2d(device, untuned, mode, boundary):
    for seed in cases(device, 60):
        rng = np.random.default_rng([seed, MODES.index(mode)])
        in1, in2 = (draw(rng, s, rng.choice(DTYPES)) for s in draw_shapes(rng, mode, 2))
        name = ("correlate", "convolve2d", "correlate2d")[seed % 3]
        if name == "correlate":
            exact = scipy.signal.convolve2d(wide(in1), wide(np.flip(in2).conj()), mode, boundary)
            found = run(device, name, in1, in2, mode, boundary=boundary)
        else:
            fill = draw(rng, (), pick(rng, in1, in2).dtype) * (seed % 2)
            exact = getattr(scipy.signal, name)(wide(in1), wide(in2), mode, boundary, fill)
            found = run(device, name, in1, in2, mode, boundary, fill)
        assert_like(found, exact, in1, in2)


@pytest.mark.parametrize("mode", MODES)
def test_axes_against_fftconvolve(device, untuned, mode):
    for seed in cases(device, 150):
        rng = np.random.default_rng([seed, MODES.index(mode)])
        rank, name = 1 + seed % 5, ("fftconvolve", "oaconvolve")[seed % 2]
        axes = rng.permutation(rank)[: rng.integers(1, 4)]
        kept = np.where(rng.random((2, rank)) < 0.4, 1, rng.choice([2, 3, 17], rank))
        kept[:, axes] = (
            draw_shapes(rng, mode, len(axes)) if rank < 3 else [[5], [rng.integers(1, 8)]]
        )
        in1, in2 = (draw(rng, shape, rng.choice(DTYPES)) for shape in kept)
        axes = (axes - rank * rng.integers(2)).tolist()
        exact = scipy.signal.fftconvolve(wide(in1), wide(in2), mode, axes)
        like = [np.ones(2, array.dtype) for array in (in1, in2)]
        like = scipy.signal.fftconvolve(*like)
        assert_like(run(device, name, in1, in2, mode, axes), exact, like, like)


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 40, 50, 3), (1, 19, 17, 1)),  # colours, which a large kernel moves to the front
        ((2, 20, 30, 3), (1, 3, 3, 3)),
        ((6, 2, 7, 2, 8, 20), (2, 1, 3, 1, 2, 1)),
        ((5, 3000), (5, 700)),
        ((1, 3000), (19, 300)),
    ],
)
def test_stacks_and_banks(untuned, shapes):
    in1, in2 = (random(shape, "float64") for shape in shapes)
    axes = [axis for axis, (n, m) in enumerate(zip(*shapes, strict=True)) if n > m > 1]
    exact = scipy.signal.fftconvolve(in1, in2, axes=axes)
    assert_like(signal.fftconvolve(in1, in2, axes=axes), exact, in1, in2)


def test_fftconvolve_counts_bools_and_takes_empty_arrays(untuned):
    assert signal.fftconvolve([True, True, False], [True, True]).tolist() == [1, 2, 1, 0]
    assert signal.oaconvolve(np.ones((2, 0)), np.ones((3, 3))).shape == (0,)


def test_a_fill_is_exact_beside_integers(device, untuned):
    image, kernel = np.uint8([[255]]), np.int64([[1, 2]])
    for fill in (-3, 2**60 + 1):
        found = run(device, "convolve2d", image, kernel, fillvalue=fill)
        assert found.tolist() == [[255 + 2 * fill, 510 + fill]]


@pytest.mark.parametrize(
    ("name", "shapes", "options", "message"),
    [
        ("fftconvolve", [(3, 4), (2, 2)], {"axes": 1}, "broadcast along all axes but"),
        ("fftconvolve", [(3,), (2,)], {"axes": []}, "axes is empty"),
        ("oaconvolve", [(3,), (2,)], {"axes": [0, -1]}, "distinct axes"),
        ("oaconvolve", [(3,), (2,)], {"axes": 1}, "of an array with 1"),
        ("convolve2d", [(3,), (2,)], {}, "two axes each"),
        ("convolve2d", [(3, 3), (2, 2)], {"fillvalue": 1j}, "both inputs are real"),
        ("convolve2d", [(3, 3), (2, 2)], {"fillvalue": np.nan}, "no int64"),
        ("correlate2d", [(3, 3), (2, 2)], {"fillvalue": [1, 2]}, "one number"),
    ],
)
def test_bad_axes_and_fills(name, shapes, options, message):
    with pytest.raises(ct.ArgumentError, match=message):
        getattr(signal, name)(*(np.ones(shape, int) for shape in shapes), **options)


@pytest.mark.parametrize(("boundary", "theirs"), [("wrap", "wrap"), ("symm", "reflect")])
@pytest.mark.parametrize("shapes", [((50,), (7,)), ((6, 7, 8), (3, 5, 7)), ((9, 8, 3), (3, 5, 1))])
def test_boundaries_against_ndimage(device, untuned, shapes, boundary, theirs):
    from scipy import ndimage

    image, kernel = (random(shape, "float64") for shape in shapes)
    for name in FUNCTIONS:
        exact = getattr(ndimage, name)(image, kernel, mode=theirs)
        assert_like(
            run(device, name, image, kernel, "same", boundary=boundary), exact, image, kernel
        )


def test_every_pair_of_dtypes_and_byte_orders(untuned):
    rng = np.random.default_rng(0)
    for *dtypes, order in itertools.product(DTYPES, DTYPES, ("<<", "><", ">>")):
        first, second = map(np.dtype.newbyteorder, map(np.dtype, dtypes), order)
        in1, in2 = draw(rng, (9,), first), draw(rng, (4,), second)
        found = signal.correlate(in1, in2)
        assert_like(found, scipy.signal.correlate(wide(in1), wide(in2)), in1, in2)
        assert found.dtype.isnative


def test_bfloat16(untuned):
    image = np.arange(6).astype(numpy_dtype("bfloat16"))
    for other, dtype in [("bfloat16",) * 2, ("float16", "float32"), ("int64", "float64")]:
        found = signal.convolve(image, np.ones(2).astype(other), "valid")
        assert found.dtype == dtype and found.tolist() == [1, 3, 5, 7, 9]


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int16"])
def test_views_and_other_kinds_of_input(untuned, dtype):
    base = draw(np.random.default_rng(0), (24, 30), dtype)
    base.flags.writeable = False
    misaligned = np.frombuffer(b"\0" + base.tobytes(), dtype, offset=1).reshape(base.shape)
    views = [base.T, base[::-2, 3::3], np.broadcast_to(base[0], (5, 30)), base.real, misaligned]
    for in1, in2, name in itertools.product(views, (base[:4, :5], base[5:1:-1, ::7].T), FUNCTIONS):
        exact = getattr(scipy.signal, name)(wide(in1), wide(in2), "same", "direct")
        assert_like(getattr(signal, name)(in1, in2, "same"), exact, in1, in2)
    masked = np.ma.masked_array([1.0, 2.0, 3.0], [0, 1, 0])
    for in1 in ([1, 2, 3], (1.0, 2, 3), range(1, 4), masked):
        found = signal.convolve(in1, [1, -1])
        assert type(found) is np.ndarray and found.tolist() == [1, 1, 1, -3]


def test_tensors_give_a_tensor(untuned):
    torch = pytest.importorskip("torch")
    found = signal.convolve(torch.arange(4.0), torch.ones(2), "valid")
    assert torch.equal(found, torch.tensor([1.0, 3.0, 5.0]))


def test_scalars_and_an_empty_signal(device, untuned):
    for name, pair in itertools.product(FUNCTIONS, [(2.0, 3), (2 + 1j, np.complex64(3j))]):
        found, theirs = (getattr(module, name)(*pair) for module in (signal, scipy.signal))
        assert found == theirs and type(found) is theirs.dtype.type
    found = run(device, "convolve", np.ones((0, 3), "float32"), np.ones((2, 2), "float32"), "same")
    assert found.shape == (0, 3) and found.dtype == "float32"


@pytest.mark.parametrize(
    ("in1", "in2", "options", "message"),
    [
        (np.ones((2,) * 4), np.ones((2,) * 4), {}, "at most 3 axes at once"),
        (np.ones((2, 2)), [1], {}, "same number of axes"),
        ([], [1], {}, "no empty array"),
        ([1], [], {"mode": "same"}, "no empty array"),
        (np.ones((2, 5)), np.ones((3, 3)), {"mode": "valid"}, "at least as large"),
        ([[1], [1, 2]], [[1]], {}, "in1 is not an array"),
        ([1], [1], {"mode": "Same"}, "mode is 'Same'"),
        ([1], [1], {"mode": ["same"]}, "mode is"),
        ([1], [1], {"method": "oa"}, "method is 'oa'"),
        ([1], [1], {"boundary": "reflect"}, "boundary is 'reflect'"),
    ],
)
def test_bad_values(in1, in2, options, message):
    for name in FUNCTIONS:
        with pytest.raises(ct.ArgumentError, match=message):
            getattr(signal, name)(in1, in2, **options)


@pytest.mark.parametrize("in2", [["a"], [None], [2**70], np.ones(1, "m8[s]")])
def test_bad_dtypes(in2):
    with pytest.raises(ct.ArgumentTypeError, match="in2 has the dtype"):
        signal.convolve([1], in2)


def test_rounding_to_16_bits_is_silent(untuned):
    large, small = np.float16([6e4, 6e4]), np.float16([1e-5])
    with np.errstate(all="raise"):
        assert signal.convolve(large, np.float16([1, 1])).tolist() == [6e4, np.inf, 6e4]
        assert signal.convolve(small, small).tolist() == [0]


@pytest.mark.parametrize(("dtype", "boundary"), [("i1", "fill"), ("f8", "fill"), ("f8", "wrap")])
def test_no_memory_for_a_cast_a_result_or_a_border(untuned, dtype, boundary):
    huge = np.broadcast_to(np.ones((), dtype), (2**28, 2**28))
    with pytest.raises(ct.OutOfMemoryError, match="cpu has no room"):
        signal.convolve(huge, np.ones((2, 2)), boundary=boundary)


@pytest.mark.cudnn
def test_arrays_on_two_devices(gpu):
    with pytest.raises(ct.ArgumentError, match="in2 is on the device cpu, but in1 is on cuda:0"):
        signal.convolve(gpu.array(np.ones(3)), np.ones(3))


def test_one_search_serves_both_functions_and_the_plain_sum(quick_searches, restart):
    ct.configure(on_miss="tune")
    image, kernel = random((90, 100)), random((31, 31))
    exact = scipy.signal.convolve(wide(image), wide(kernel), "same")
    with counting() as counts:
        assert_like(signal.convolve(image, kernel, "same"), exact, image, kernel)
        restart()
        assert_like(signal.correlate(image, np.flip(kernel), "same"), exact, image, kernel)
    assert counts.tuned == 1
    assert_like(signal.convolve(image, kernel, "same", "direct"), exact, image, kernel)


def test_a_search_without_a_plain_sum_is_repeated_for_direct(quick_searches, monkeypatch):
    monkeypatch.setattr(race, "_ENDLESS", race.Allowance(0, 0))
    ct.configure(on_miss="tune")
    image = np.ones((150, 150), "float32")
    with counting() as counts:
        signal.correlate(image, image, "same")
        assert signal.correlate(image, image, "same", "direct").max() == image.size
    assert counts.tuned == 2


def test_direct_depends_on_a_results_own_terms_alone(untuned):
    trace, kernel = random((20000,)), random((6001,))  # so long that "auto" takes an FFT
    other = np.concatenate([trace[:10000], trace[:10000]])
    for method, same in [("direct", True), ("auto", False)]:
        first, second = (signal.convolve(x, kernel, method=method) for x in (trace, other))
        assert np.array_equal(first[:10000], second[:10000]) == same


@pytest.mark.parametrize("side", [9, 31])
def test_one_nan_reaches_only_its_own_sums(untuned, side):
    image = random((512, 512), "float64")
    image[200, 300] = np.nan
    found = signal.convolve(image, random((side, side), "float64"), "same")
    assert np.isnan(found).sum() == side**2


@np.errstate(invalid="ignore")
def test_nan_and_infinity_in_either_input_reach_only_their_own_sums(untuned):
    for seed in range(60):
        rng, dtype = np.random.default_rng(seed), ("float32", "float64", "complex128")[seed % 3]
        in1, in2 = (rng.integers(-2, 3, rng.integers(2, 12)).astype(dtype) for _ in range(2))
        for array in (in1, in2, in2)[: rng.integers(1, 4)]:
            array[rng.integers(array.size)] = pick(rng, np.nan, np.inf, -np.inf)
        exact = np.zeros(in1.size + in2.size - 1, dtype)
        for at, value in enumerate(in1):
            exact[at : at + in2.size] += value * in2
        found = signal.convolve(in1, in2)
        if exact.dtype.kind == "c":
            found, exact = (np.where(np.isfinite(z), z, np.nan) for z in (found, exact))
        np.testing.assert_array_equal(found, exact, f"seed {seed}", strict=True)


@pytest.mark.parametrize("shape", [(20000,), (70, 90)])
def test_an_autocorrelation_is_accurate_beside_its_peak(untuned, shape):
    noise = random(shape) * np.linspace(0, 1, shape[-1], dtype="float32") ** 8
    exact, size = (
        scipy.signal.correlate(x, x, method="fft") for x in (wide(noise), wide(abs(noise)))
    )
    error = np.abs(signal.correlate(noise, noise) - exact)
    assert (error <= 4096 * 2.0**-24 * size + 1e-14 * size.max()).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_normalized_convolution_is_nan_inside_a_hole(untuned, dtype):
    image, known = np.random.default_rng(0).integers(0, 256, (512, 512)), np.ones((512, 512), dtype)
    known[200:300, 150:250] = 0
    bell = np.exp(-(np.arange(-8, 9) ** 2) / 8)
    bell = np.outer(bell, bell).astype(dtype)
    sums, weights = (signal.convolve(x, bell, "same") for x in (image.astype(dtype) * known, known))
    with np.errstate(invalid="ignore"):
        found = sums / weights
    assert np.isnan(found[208:292, 158:242]).all() and np.isnan(found).sum() == 84**2
    assert np.nanmin(found) >= 0 and np.nanmax(found) < 255.2


def exactly(in1, in2):
    """Convolve in Python's integers."""
    return np.convolve(in1.astype(object), in2.astype(object)).tolist()


def test_long_runs_of_integers_are_exact(untuned):
    in1, in2 = np.random.default_rng(0).integers(0, 2**21, (2, 4096))
    assert np.array_equal(signal.convolve(in1, in2), np.convolve(in1, in2))
    assert signal.convolve([314159265], [314159265]).tolist() == [314159265**2]


def unless_refused(device, *arguments):
    """Return the convolution, or an array of None if it does not fit in int64."""
    try:
        return run(device, "convolve", *arguments)
    except ct.ArgumentError as error:
        assert "does not fit in int64" in str(error)
        return np.array(None)


def test_integers_of_any_size_are_exact_or_refused(device, untuned):
    refused = []
    for seed in cases(device, 200):
        rng = np.random.default_rng(seed)
        bits = int(rng.integers(1, 64))
        tops = 2**bits, 2 ** max(1, min(63, int(rng.integers(57, 66)) - bits))
        in1, in2 = (
            rng.integers(-top * (dtype == "int64"), top, rng.choice([1, 3, 40]), dtype)
            for top, dtype in zip(tops, rng.choice(["int64", "uint64"], 2).tolist(), strict=True)
        )
        exact = exactly(in1, in2)
        refused.append(not -(2**63) <= min(exact) <= max(exact) < 2**63)
        assert unless_refused(device, in1, in2).tolist() == (None if refused[-1] else exact), seed
    assert any(refused) and not all(refused)


def test_integers_at_the_limits_of_int64(device, untuned):
    top = 2**63
    for in1, in2, expected in [
        (np.int64([-top, top - 1]), np.int8([1]), [-top, top - 1]),
        (np.uint64([top, 0]), np.int64([-1]), [-top, 0]),
        (np.uint64([2 * top - 1, 2 * top - 2]), np.int64([top - 1, 1 - top]), [1 - top]),
        (np.int64([-top]), np.int8([-1]), None),
        (np.uint64([top]), np.bool_([True]), None),
        (np.int64([-top, -1]), np.int8([1, 1]), None),
        (np.int64([2**32]), np.int64([2**32]), None),  # it would wrap around to zero
    ]:
        assert unless_refused(device, in1, in2, "valid").tolist() == expected


@pytest.mark.cudnn
def test_wide_integers_cannot_be_captured(gpu, monkeypatch):
    ones = gpu.array(np.ones(3, "int64"))
    monkeypatch.setattr(gpu.backend, "capturing", lambda: True)
    with pytest.raises(ct.ArgumentError, match="CUDA graph cannot capture"):
        signal.convolve(ones, ones)


def test_it_is_imported_only_on_demand_and_needs_no_scipy():
    code = """
        assert not {"convtune.signal", "convtune.ndimage"} & set(sys.modules)
        from convtune import ndimage, signal
        ndimage.gaussian_filter(np.ones(500), 2, 1)
        signal.convolve(np.ones(500), np.ones(50))
        print([name for name in sys.modules if name.startswith("scipy")])
    """
    assert python(code, cwd=ROOT).strip() == "[]"


def test_the_example_sharpens_an_image(quick_searches):
    code = "import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    printed = python(code, ROOT / "examples/deconvolve.py", "--size", 96, cwd=ROOT)
    blurred, restored = map(float, re.findall(r"error ([\d.]+)", printed))
    assert restored < blurred / 3
