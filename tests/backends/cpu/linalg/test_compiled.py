"""The compiled linear algebra, in every build that this CPU can run, beside LAPACK alone."""

import itertools
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.linalg

import convtune as ct
from convtune import linalg
from convtune.backends.cpu.compiled import library
from convtune.backends.cpu.linalg import matrices
from convtune.backends.cpu.linalg.shortcuts import SHORTCUTS
from convtune.linalg import operands, system
from tests.backends.cpu.support import RUNNABLE, builds_of, needs_kernels
from tests.linalg.support import FACTORED, TOLERANCE, conditioned, definite, random
from tests.support import needs_posix, python

pytestmark = needs_kernels
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


@contextmanager
def only(instructions):
    """Use one build of the kernels, or none."""
    caches = matrices.kernel_for, operands.prepare, system.prepare_solver
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "BUILDS", builds_of(instructions))
        try:
            [cache.cache_clear() for cache in caches]
            yield
        finally:
            [cache.cache_clear() for cache in caches]


@pytest.fixture(params=RUNNABLE)
def doubts(request, monkeypatch):
    """Use each build, and list how many matrices each call leaves to LAPACK, or None for all."""
    counts, run = [], matrices.run

    def counting(*arguments, **numbers):
        doubtful = run(*arguments, **numbers)
        counts.append(None if doubtful is None else int(doubtful.sum()))
        return doubtful

    monkeypatch.setattr(matrices, "run", counting)
    with only(request.param):
        yield counts


CALLS = {
    "inv": lambda a, b: linalg.inv(a, check=False),
    "solve": lambda a, b: linalg.solve(a, b, check=False),
    "lu_factor": lambda a, b: linalg.lu_factor(a, check=False),
    "lu_solve": lambda a, b: linalg.lu_solve(linalg.lu_factor(a, check=False), b, check=False),
    "upper": lambda a, b: linalg.solve_triangular(a, b, check=False),
    "lower": lambda a, b: linalg.solve_triangular(a, b, lower=True, check=False),
    "cho_solve": lambda a, b: linalg.cho_solve(a, b, check=False),
    "cholesky": lambda a, b: linalg.cholesky(a, check=False),
    "qr": lambda a, b: linalg.qr(a),
    "det": lambda a, b: linalg.det(a),
    "slogdet": lambda a, b: linalg.slogdet(a),
}
TRIANGULAR = ("upper", "lower", "cho_solve", "cholesky")
each_call = pytest.mark.parametrize("name", CALLS)


def suitable(name, shape, dtype):
    return (definite if name in TRIANGULAR else conditioned)(shape, dtype)


def assert_like_lapack(call, a, *others):
    found = call(a, *others)
    with only(None):
        assert_alike(found, call(a, *others), a.dtype)


def assert_alike(found, expected, dtype):
    """Compare each matrix's results, to the tolerance times their largest finite value."""
    pairs = zip(*(x if isinstance(x, tuple) else (x,) for x in (found, expected)), strict=True)
    for ours, lapacks in pairs:
        assert (ours.dtype, ours.shape) == (lapacks.dtype, lapacks.shape)
        sizes = np.where(np.isfinite(lapacks), abs(lapacks), 0).astype(float)
        scale = sizes.max(tuple(range(1, sizes.ndim)), keepdims=True)
        scale = np.where(scale, scale, 1) if sizes.ndim > 1 else np.maximum(scale, 1)
        tolerance = TOLERANCE[dtype.name]
        np.testing.assert_allclose(ours / scale, lapacks / scale, rtol=0, atol=tolerance)


@each_call
@each_dtype
def test_every_size_is_computed_by_the_kernels(doubts, monkeypatch, name, dtype):
    monkeypatch.setitem(SHORTCUTS, name, lambda *shapes: None)
    for size in (*range(1, 18), 32):
        count, columns = 5 + size * 7 % 31, 1 + size * 3 % 11
        a, b = suitable(name, (count, size, size), dtype), random((count, size, columns), dtype)
        doubts.clear()
        CALLS[name](a, b)
        assert set(doubts) == {0}, size
        assert_like_lapack(CALLS[name], a, b)


@each_dtype
def test_qr_of_every_shape(doubts, dtype):
    for rows, columns in np.random.default_rng(0).integers(1, 33, (25, 2)).tolist():
        doubts.clear()
        assert_like_lapack(linalg.qr, conditioned((11, rows, columns), dtype))
        assert doubts[0] == 0


@each_dtype
def test_products_of_every_shape_and_view(doubts, dtype):
    sizes = np.random.default_rng(0).integers(1, 9, (30, 3)).tolist()
    wide = [(7, 3, 5), (16, 16, 16), (5, 9, 17), (3, 2, 40)]
    for seed, (m, k, n) in enumerate(sizes + wide * 2):
        a, b = random((3, 1, m, k), dtype), random((1, 171, k, n), dtype, 1)
        a = a.mT.copy().mT if seed % 2 else a[..., ::-1]
        c, beta = random((3, 171, m, n), dtype, 2), seed % 5
        b, c = (x.mT.copy().mT if seed < 30 and seed % step else x for x, step in ((b, 3), (c, 2)))
        out = c.copy("K") if beta else np.full_like(c, np.nan)
        ct.matmul(a, b, alpha=0.5, beta=beta, out=out)
        np.testing.assert_allclose(out, 0.5 * a @ b + beta * c, rtol=0, atol=TOLERANCE[dtype])
    assert doubts == [0] * 38


@each_call
@each_dtype
def test_extreme_values_give_lapacks_results(doubts, name, dtype):
    info, generator = np.finfo(dtype), np.random.default_rng(0)
    a, b = suitable(name, (120, 4, 4), dtype), random((120, 4, 2), dtype)
    for start, value in enumerate((np.nan, np.inf, -np.inf)):
        a[(np.arange(start, 60, 3), *generator.integers(0, 4, (2, 20)))] = value
        b[60 + start, start, 1] = value
    scales = (
        info.max / 8,
        info.max**0.6,
        info.max**0.4,
        info.tiny**0.4,
        info.tiny**0.6,
        info.tiny * 99,
    )
    a[70:76] *= np.array(scales, dtype)[:, None, None] ** (0.5 if name == "cho_solve" else 1)
    a[80], a[81, 2], a[82, :, 3], a[83, 1:, 0] = 0, 0, 0, a[83, 1:, 0] * info.tiny**0.6
    assert_like_lapack(CALLS[name], a, b)


def small_integers(size, dtype):
    a = np.random.default_rng(size).integers(-2, 3, (600, size, size)).astype(dtype)
    a[::4, -1], a[1::8] = a[::4, 0] - a[::4, 1], -a[1::8]  # singular ones, and negative zeros
    return a


def precise_qr(a, like):
    """Return QR by reflections in long double, with the signs of the columns of ``like``."""
    r = a.astype(np.longdouble)
    q = np.zeros_like(r) + np.eye(a.shape[-1])
    for k in range(a.shape[-1] - 1):
        v = r[:, :, k : k + 1].copy()
        v[:, :k] = 0
        v[:, k] += np.copysign(np.sqrt((v * v).sum(1)), v[:, k])
        v /= np.sqrt(np.maximum(v.mT @ v / 2, 1e-300))
        q, r = q - q @ v @ v.mT, r - v @ (v.mT @ r)
    signs = np.sign((q * like).sum(1, keepdims=True))
    return (q * signs).astype(a.dtype), (r * signs.mT).astype(a.dtype)


@each_dtype
@pytest.mark.parametrize("size", [2, 3, 5, 9])
def test_small_integers_get_lapacks_signs_in_qr(doubts, monkeypatch, size, dtype):
    """On the nearly singular ones, some CPUs' LAPACK errs by most of the tolerance itself."""
    a, run, masks = small_integers(size, dtype), matrices.run, []
    with only(None):
        q, r = linalg.qr(a)
    monkeypatch.setattr(matrices, "run", lambda *a, **k: masks.append(run(*a, **k)) or masks[-1])
    found = linalg.qr(a)
    computed = ~masks[0].astype(bool)
    q[computed], r[computed] = precise_qr(a[computed], q[computed])
    assert computed.sum() > 100
    assert_alike(found, (q, r), a.dtype)


@each_dtype
@pytest.mark.parametrize("size", [2, 3, 5, 9])
def test_small_integers_get_lapacks_pivots_and_verdicts(doubts, size, dtype):
    a = small_integers(size, dtype)

    def discrete():
        refused = np.isnan(linalg.inv(a, check=False)).all((1, 2))
        indefinite = np.isnan(linalg.cholesky(a @ a.mT, check=False)).all((1, 2))
        return refused, indefinite, linalg.slogdet(a).sign

    found, (lu, _) = discrete(), linalg.lu_factor(a, check=False)
    with only(None):
        np.testing.assert_equal(found, discrete())
    each = [scipy.linalg.get_lapack_funcs("getrf", dtype=dtype)(matrix) for matrix in a]
    assert (lu.diagonal(0, -2, -1) == 0).any(-1).tolist() == [info > 0 for *_, info in each]
    # Many ties at once are broken by NumPy's steps, which round otherwise than LAPACK does.
    pivots = np.concatenate([linalg.lu_factor(few, check=False)[1] for few in np.split(a, 20)])
    assert pivots.tolist() == [rows.tolist() for _, rows, _ in each]


@pytest.mark.parametrize("dtype", FACTORED)
@pytest.mark.parametrize("name", ["cholesky", "det", "slogdet"])
def test_matrices_that_go_along_their_rows(doubts, monkeypatch, name, dtype):
    monkeypatch.setitem(SHORTCUTS, name, lambda *shapes: None)
    for size in (*range(1, 20), 41):
        doubts.clear()
        a = suitable(name, (3, size, size), dtype)
        assert_like_lapack(CALLS[name], a, None)
        assert doubts[0] == 0
    for size, value in itertools.product((3, 10), (np.nan, np.inf)):
        for place in np.ndindex(size, size):
            a = suitable(name, (1, size, size), dtype)
            a[0][place] = value
            doubts.clear()
            CALLS[name](a, None)
            assert doubts == [name != "cholesky" or place[0] >= place[1]], place


def test_float32_is_inverted_in_double_precision_as_numpy_does(doubts):
    a = (scipy.linalg.hilbert(5) + 1e-7 * random((20, 5, 5))).astype("float32")
    np.testing.assert_allclose(linalg.inv(a), np.linalg.inv(a), rtol=2e-7)
    assert doubts == [0]


def test_a_pivot_may_name_an_earlier_row(doubts):
    for size, columns in ((3, 1), (12, 5)):
        lu, b = definite((9, size, size)), random((9, size, columns))
        pivots = np.random.default_rng(0).integers(0, size, (9, size))
        doubts.clear()
        assert_like_lapack(lambda lu, rows, b: linalg.lu_solve((lu, rows), b), lu, pivots, b)
        assert doubts[0] == 0


def test_many_batch_axes(doubts):
    for axes in (8, 9):
        a, b = conditioned((*[2] * axes, 2, 2)).swapaxes(0, 3), random((2, 1, 1, 2, 1))
        np.testing.assert_allclose(linalg.solve(a, b), np.linalg.solve(a, b), atol=1e-13)
    assert doubts == [0, None]


@each_call
def test_the_results_do_not_depend_on_the_threads(doubts, name):
    a, b = suitable(name, (701, 5, 5), "float32"), random((701, 5, 1), "float32")
    a[[3, 650], 2, 2], results = np.nan, []
    for threads in (1, 3):
        with ct.settings(threads=threads):
            results.append(CALLS[name](a, b))
    np.testing.assert_equal(*results)
    assert doubts[0] == doubts[-1] == 2


@needs_posix
def test_the_thread_count_is_followed_and_a_forked_child_can_go_on():
    python("""
import os, signal

a = np.tile(2 * np.eye(4), (5000, 1, 1))
def threads_after(threads):
    with ct.settings(threads=threads):
        assert (ct.linalg.inv(a) == a / 4).all()
    return len(os.listdir("/proc/self/task"))

ct.linalg.inv(a[0])
before = len(os.listdir("/proc/self/task"))
assert (threads_after(1), threads_after(3)) == (before, before + 2)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(threads_after(3) < 3)
assert os.waitpid(child, 0)[1] == 0
""")
