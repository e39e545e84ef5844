"""Both FFTs are as accurate as a plain sum, on data that an unchecked FFT gets wrong."""

import itertools

import numpy as np
import pytest

import convtune as ct
from convtune.backends.cpu.compiled import library
from convtune.backends.cpu.numpy import fft
from tests.backends.cpu.compiled.cases import fft_case
from tests.backends.cpu.support import needs_kernels
from tests.devices import Cpu
from tests.reference import Geometry
from tests.stress import fft_errors, support
from tests.support import Case, random_case

KINDS = ("hole", "sparse", "stars", "not finite", "mostly NaN", "wide", "fading", "offset")
KINDS += ("mask", "whole", "large whole", "whole stars", "tiny", "huge", "bad filter")
DTYPES = ("float32", "float64")


def hard_operands(rng, kind, x_shape, w_shape, dtype):
    info, x, w = np.finfo(dtype), rng.standard_normal(x_shape), rng.standard_normal(w_shape)
    along, chance = np.linspace(0, 1, x_shape[-1]), rng.random(x_shape)
    hole, few = abs(along - rng.random()) < 0.3, chance < 0.003
    bell = np.exp(-np.minimum(9 * w**2, 40))  # no term underflows
    w = [w, abs(w), w * (rng.random(w_shape) < 0.2), bell][rng.integers(4)]
    if kind in ("mask", "whole", "large whole", "whole stars"):
        w = np.rint(2 * w)
    bits = rng.uniform(-8, 0) + info.nmant + 1 - np.log2(1 + abs(w[0]).sum())
    x = {
        "hole": np.where(hole, 0, abs(x)),
        "sparse": x * (chance < 10 ** rng.uniform(-3, -0.5)),
        "stars": np.where(few, x * 10 ** rng.uniform(1, 12, x_shape), x),
        "not finite": np.where(few, rng.choice([np.nan, np.inf, -np.inf], x_shape), x),
        "mostly NaN": np.where(hole, np.nan, x),
        "wide": x * 10 ** rng.uniform(-9, 9, x_shape),
        "fading": x * 1e-12**along,
        "offset": x + 1e4 * ~hole,
        "mask": 1.0 * ~hole + 0 * x,
        "whole": np.rint(9 * x),
        "large whole": np.rint(x * 2**bits),
        "whole stars": np.rint(x * np.where(few, 2**bits, 3)),
        "tiny": (1 + abs(x)) * 100 * info.tiny,
        "huge": x * (info.max / 8 / (1 + abs(w).sum())),
        "bad filter": x,
    }[kind]
    if kind == "tiny":  # no term underflows
        w = np.copysign(0.1 + abs(w) % 1, w)
    if kind == "bad filter":
        w.flat[rng.integers(w.size)] = np.inf
    return x.astype(dtype), w.astype(dtype)


def plain_sums(x, w, case):
    """Return the results and their S, in long double."""
    g, x, w = case.geometry, x.astype(np.longdouble), w.astype(np.longdouble)
    axes = range(2, x.ndim)
    spans = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], g.dilation, strict=True)]
    x = np.pad(x, ((0, 0), (0, 0), *g.padding))
    w = np.flip(w, axes) if g.mode == "convolution" else w
    steps = tuple(slice(None, None, step) for step in g.stride + g.dilation)
    cells, taps = "dhw"[: len(spans)], "ijk"[: len(spans)]
    for values, weights in ((x, w), (abs(x), abs(w))):
        windows = np.lib.stride_tricks.sliding_window_view(values, spans, axes)[(..., *steps)]
        windows = windows.reshape(len(x), g.groups, -1, *windows.shape[2:])
        weights = weights.reshape(g.groups, -1, *w.shape[1:])
        sums = np.einsum(f"ngc{cells}{taps},gfc{taps}->ngf{cells}", windows, weights)
        yield sums.reshape(case.problem.y)


@np.errstate(all="ignore")
def broken_clauses(case, name, kind, seed):
    x, w = hard_operands(np.random.default_rng(seed), kind, case.x, case.w, case.dtype)
    operands = Cpu().in_order(x, case.order), Cpu().in_order(w, case.order)
    found = ct.plan_forward(*operands, algorithm=name, **case.geometry._asdict())(*operands)
    exact, sizes = plain_sums(x, w, case)
    roundoff, finite = np.finfo(case.dtype).eps / 2, np.isfinite(exact)
    whole = (x == np.rint(x)).all() and (w == np.rint(w)).all()
    clauses = {
        "bound": abs(found - exact) > max(4096, w[0].size) * roundoff * sizes,
        # An infinite tap may or may not meet the padding.
        "finite": (finite != np.isfinite(found)) & (finite | (kind != "bad filter")),
        "whole": whole & (sizes <= 1 / roundoff) & (found != exact),
    }
    return {clause for clause, broken in clauses.items() if broken.any()}


def compiled_cases(dtype, seeds):
    for seed in seeds:
        case, name = fft_case(seed, dtype)
        x = (*case.x[:-1], min(case.x[-1], 1200))
        case = Case("forward", x, case.w, case.geometry, dtype, case.order)
        if case.problem.multiplications < 2e6:
            yield case, name, seed


def numpy_cases(dtype, seeds):
    for seed in seeds:
        case = random_case(6 * seed + 4, "forward", dtype)
        if len(case.x) > 2:
            x = (*case.x[:-1], case.x[-1] + 40)
            name = f"fft:tile={(9999, 64)[seed % 2]},threads=1x1"
            yield Case("forward", x, case.w, case.geometry, dtype, case.order), name, seed


def failures(cases, kind):
    found = (
        (case, name, seed, broken_clauses(case, name, kind, seed)) for case, name, seed in cases
    )
    return [row for row in found if row[-1]]


def seeds_for(kind):
    return [1000 * KINDS.index(kind) + seed for seed in support.seeds(9, 300)]


@needs_kernels
@pytest.mark.parametrize(("kind", "dtype"), list(itertools.product(KINDS, DTYPES)))
def test_the_compiled_fft(each_build, kind, dtype):
    cases = list(compiled_cases(dtype, seeds_for(kind)))
    assert cases and failures(cases, kind) == []


@pytest.mark.parametrize(("kind", "dtype"), list(itertools.product(KINDS, DTYPES)))
def test_numpys_fft(kind, dtype):
    assert failures(numpy_cases(dtype, seeds_for(kind)), kind) == []


@needs_kernels
@pytest.mark.parametrize(
    ("kind", "clause"), [("hole", "bound"), ("not finite", "finite"), ("whole", "whole")]
)
def test_without_its_check_the_compiled_fft_fails(each_build, monkeypatch, kind, clause):
    monkeypatch.setattr(library, "CHECKED", False)
    found = failures(compiled_cases("float32", seeds_for(kind)), kind)
    assert any(clause in row[-1] for row in found)


def test_without_its_check_numpys_fft_fails(monkeypatch):
    monkeypatch.setattr(fft, "SAFETY", 0)
    assert failures(numpy_cases("float32", seeds_for("hole")), "hole")


@needs_kernels
@pytest.mark.parametrize("method", fft_errors.METHODS)
def test_the_estimates_of_the_error_have_a_margin(monkeypatch, method):
    monkeypatch.setattr(library, "CHECKED", False)
    shares = [fft_errors.share(seed, "float32", method)[0] for seed in range(40)]
    assert 0.1 < max(shares) < 0.5


@pytest.mark.parametrize(
    "name", ["fft", pytest.param("native:fft,lengths=1x100x160,threads=1x1", marks=needs_kernels)]
)
def test_a_faint_patch_among_flat_channels_that_cancel(name):
    """The results are all small, but the errors are those of each channel's large sum."""
    x, w = np.empty((1, 2, 100, 160), "float32"), np.empty((1, 2, 31, 31), "float32")
    x[0, 0], x[0, 1], w[0, 0], w[0, 1] = 0.974, 1.147, 1.021, -0.881
    x[0, 0, :31, :46] *= np.float32(2.05 / 31**2)
    x[0, 1, :31, :46] = 0
    exact = 31**2 * float(x.flat[0]) * float(w.flat[0])
    found = ct.plan_forward(x, w, algorithm=name)(x, w)[0, 0, 0, :16]
    np.testing.assert_allclose(found, exact, rtol=4096 * 2**-24)


@pytest.mark.parametrize(
    "name", ["fft", pytest.param("native:fft,lengths=1x96x96,threads=1x1", marks=needs_kernels)]
)
def test_a_square_under_a_box_filter_is_counted_exactly(name):
    x, w = np.zeros((1, 1, 512, 512), "float32"), np.ones((1, 1, 31, 31), "float32")
    x[..., 200:220, 300:320] = 1
    y = ct.plan_forward(x, w, padding=15, algorithm=name)(x, w)
    assert ((y > 0).sum(), (y < 0).sum(), y.sum(dtype=float)) == (2500, 0, 400 * 31 * 31)


@needs_kernels
@pytest.mark.parametrize(
    ("cells", "taps", "lengths"),
    [
        ((900,), (99,), "1x1x1024"),
        ((64, 128), (9, 41), "1x96x192"),
        ((16, 16, 64), (5,) * 3, "24x24x96"),
    ],
)
def test_padding_vouches_for_no_result(each_build, cells, taps, lengths):
    """In memory, the bright end of one row or sample lies just before the next one's dark start."""
    w = np.random.default_rng(0).uniform(1, 2, (1, 1, *taps)).astype("float32")
    w[..., [0, -1]] = 3  # the check tries the largest taps
    options = {"padding": [size // 2 for size in taps]}
    for axis, size in enumerate(cells):
        x = np.zeros((3, 1, *cells), "float32")
        x.swapaxes(2 + axis, -1)[..., size * 3 // 4 :] = 0.7
        for given in x, np.flip(x).copy():
            name = f"native:fft,lengths={lengths},threads=1x1"
            found = ct.plan_forward(given, w, algorithm=name, **options)(given, w)
            plain = ct.plan_forward(given, w, algorithm="tap", **options)(given, w)
            np.testing.assert_array_equal(found == 0, plain == 0)


@pytest.mark.parametrize(
    "name", ["fft", pytest.param("native:fft,lengths=1x32x48,threads=1x1", marks=needs_kernels)]
)
@pytest.mark.parametrize("kind", ["hole", "stars", "not finite"])
def test_repairs_come_before_the_epilogue_when_z_is_the_result(name, kind):
    case = Case("forward", (2, 2, 50, 70), (3, 2, 7, 9), Geometry.plain(2, 3))
    x, w = hard_operands(np.random.default_rng(0), kind, case.x, case.w, "float32")
    sums = ct.plan_forward(x, w, padding=3, algorithm=name)(x, w)
    z = np.random.default_rng(1).standard_normal(sums.shape, "float32")
    expected = np.maximum(-2 * sums + z, 0)
    options = {"alpha": -2.0, "beta": 1.0, "activation": "relu", "padding": 3, "algorithm": name}
    ct.plan_forward(x, w, z=z, **options)(x, w, z=z, out=z)
    np.testing.assert_array_equal(z, expected)
