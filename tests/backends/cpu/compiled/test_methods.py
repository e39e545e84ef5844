"""The compiled kernels, in every build that this CPU can run."""

import numpy as np
import pytest

import convtune as ct
from convtune import backends
from convtune.backends.cpu.compiled import library
from convtune.backends.cpu.compiled.candidates import Schedule, countable, task_of
from convtune.core.problem import ACTIVATIONS, PASSES
from convtune.tuning.choice import MUCH_SLOWER
from tests.backends.cpu.compiled.cases import WIDE, check_candidates
from tests.backends.cpu.support import BUILDS, DTYPES, TILED, WINOGRADS, names_for, needs_kernels
from tests.devices import Cpu
from tests.reference import Geometry
from tests.support import ROOT, Case, needs_posix, problem, python, random_case

pytestmark = needs_kernels


def check(case):
    names = names_for(case)
    check_candidates(case, names)
    return {Schedule.parse(name).method for name in names}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pass_", PASSES)
def test_random_geometry(each_build, pass_, dtype):
    reached = set().union(*(check(random_case(seed, pass_, dtype)) for seed in range(500, 560)))
    lacking = set() if dtype == "bfloat16" and library.has_dot() else {"dot"}
    if dtype.endswith("16"):
        lacking |= {"pointwise"} if pass_ == "backward_data" else {"pointwise", "unfolded"}
    assert reached - {"sliding"} == set(TILED) - lacking - {"sliding"}  # test_thin.py has that one


@pytest.mark.skipif(not library.has_dot(), reason="the other tests use that build")
@pytest.mark.parametrize("pass_", PASSES)
def test_the_build_of_bfloat16_that_lacks_the_dot_product(monkeypatch, pass_):
    plain = [build for build in BUILDS if build.instructions == "avx512"]
    if not any(build.dtype == "bfloat16" for build in plain):
        pytest.skip("it was not made")
    monkeypatch.setattr(library, "BUILDS", plain)
    monkeypatch.setattr(backends.host(), "threads", 6)
    reached = set().union(*(check(random_case(seed, pass_, "bfloat16")) for seed in range(20)))
    assert "direct" in reached and "dot" not in reached


@pytest.mark.parametrize(
    ("order", "dtype"),
    [("NCHW", "float32"), ("NHWC", "float64"), ("NCHW", "bfloat16"), ("NHWC", "bfloat16")],
)
@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("layer", WIDE)
def test_many_channels(each_build, layer, pass_, order, dtype):
    case = Case(pass_, *WIDE[layer], dtype, order, alpha=0.5, beta=2.0)
    check(case._replace(bias=True, activation="relu") if pass_ == "forward" else case)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_value_is_activated_once(each_build, activation, order):
    case = Case("forward", (2, 2, 9, 11), (70, 2, 3, 3), Geometry.plain(2, 1), order=order)
    check(case._replace(activation=activation, bias=True, beta=1.0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_over_all_numbers(each_build, activation, dtype):
    limits = np.finfo(dtype)
    sizes = [0, np.inf, np.nan, *np.geomspace(limits.tiny, limits.max / 8, 999), *range(800)]
    values = np.array([*sizes, *np.negative(sizes), *np.linspace(-9, 9, 999)], dtype)
    x, w = values.reshape(1, 1, -1), np.ones((1, 1, 1), dtype)

    def activated(x, name):
        return ct.plan_forward(x, w.astype(x.dtype), activation=activation, algorithm=name)

    name = "{}tile=999,threads=1x1"
    found = activated(x, name.format("native:direct,") + ",filter=whole")(x, w)
    wide = x.astype("float64")
    expected = activated(wide, name.format("im2col:"))(wide, w.astype("float64"))
    np.testing.assert_allclose(found, expected, rtol=4 * limits.eps, atol=limits.eps / 2)


@pytest.mark.parametrize("method", ["direct", "winograd4"])
def test_a_packed_filter_serves_other_sizes_and_is_not_workspace(method):
    def built(size, tile, frozen=True):
        posed = problem("forward", (1, 256, size, size), (128, 256, 3, 3), frozen=frozen)
        return backends.host().build(posed, Schedule(method, tile, 1, 1, True).name)

    assert built(9, 16).packing == built(50, 999).packing is not None
    assert built(9, 16, frozen=False).packing is None
    assert built(9, 16).workspace + 4 * 128 * 256 * 9 <= built(9, 16, frozen=False).workspace


def frozen_offers(side, channels, effort="normal"):
    shapes = (1, channels, side, side), (channels, channels, 3, 3)
    posed = problem("forward", *shapes, order="NHWC", padding=1, frozen=True)
    offered = backends.host(2).candidates(posed, effort, 2**40)
    return [candidate for candidate in offered if candidate.name.startswith("native:")]


def test_a_few_positions_do_not_repay_the_memory_of_a_large_filters_spectra():
    def has_spectra(*layer):
        return any(candidate.notes for candidate in frozen_offers(*layer))

    assert not has_spectra(7, 512)
    assert has_spectra(7, 512, "exhaustive") and has_spectra(14, 512) and has_spectra(7, 96)


@pytest.mark.skipif(library.instructions() == "portable", reason="short vectors favour spectra")
@pytest.mark.parametrize("side", [8, 9, 10])
def test_a_slightly_larger_input_does_not_make_a_large_filter_pack_again(side):
    """A new size keeps the plain sum's packed filter, unless that seems much slower."""
    offered = frozen_offers(side, 512)
    plain = min(candidate.estimate for candidate in offered if not candidate.notes)
    assert plain < MUCH_SLOWER * min(candidate.estimate for candidate in offered)


@needs_posix
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("pass_", PASSES)
def test_nothing_is_read_beyond_an_operand(pass_, order):
    """Each operand ends where a page that cannot be read begins."""
    code = """
        import ctypes, mmap
        from functools import partial
        from convtune import backends
        from convtune.backends.device import Operands
        from convtune.backends.cpu.compiled import library
        from tests.backends.cpu.compiled.cases import KINDS, pointwise_case, thin_case
        from tests.backends.cpu.support import RUNNABLE, builds_of, names_for
        from tests.support import random_case

        def at_a_cliff(shape):
            size = 4 * int(np.prod(shape))
            room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
            memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
            cliff = ctypes.c_void_p(memory.ctypes.data + room)
            assert ctypes.CDLL(None).mprotect(cliff, mmap.PAGESIZE, 0) == 0
            return memory[room - size : room].view("float32")

        runs, backends.host().threads = 0, 6
        kinds = [random_case] * 60 + [partial(thin_case, kind) for kind in KINDS] * 6
        for seed, draw in enumerate(kinds + [pointwise_case] * 12):
            library.BUILDS = builds_of(RUNNABLE[seed // 6 % len(RUNNABLE)])
            case = draw(seed, sys.argv[1], "float32")._replace(order=sys.argv[2])
            shapes = case.problem.shapes
            bias = at_a_cliff(shapes[2][1]) if case.bias else None
            operands = Operands(*map(at_a_cliff, shapes), bias, at_a_cliff(shapes[2]), 1.0, 1.0)
            for name in names_for(case):
                candidate = backends.host().build(case.problem.bare, name)
                candidate.run(operands, np.empty(candidate.workspace, np.uint8))
                runs += 1
        print(runs)
    """
    assert int(python(code, pass_, order, cwd=ROOT)) >= 240


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ("3x3", {"direct", "unfolded", *WINOGRADS}),
        ("strided", {"direct", "unfolded", "winograd2", "winograd4", "winograd6"}),
        ("depthwise", {"depthwise", "rows"}),
    ],
)
def test_every_method_that_applies_is_offered(layer, expected):
    offered = backends.host().offers(Case("forward", *WIDE[layer]).problem, "exhaustive", 2**40)
    names = [offer.name for offer in offered if offer.name.startswith("native:")]
    assert {Schedule.parse(name).method for name in names} == expected


@pytest.mark.parametrize(
    ("name", "dtype", "reason"),
    [
        ("native:fft,tile=9,threads=1x1,filter=whole", "float32", "does not name"),
        ("native:direct,tile=0,threads=1x1,filter=whole", "float32", "does not name"),
        ("native:direct,tile=9,threads=999x1,filter=whole", "float32", "threads in use"),
        ("native:direct,tile=9,threads=2x1,filter=panel", "float32", "whole filter"),
        ("native:winograd4x6,tile=9,threads=1x1,filter=whole", "float32", "does not apply"),
        ("native:depthwise,tile=9,threads=1x1,filter=whole", "float32", "does not apply"),
        ("native:direct,tile=9,threads=1x1,filter=panel", "float16", "whole filter"),
    ],
)
def test_a_name_that_cannot_run(each_build, name, dtype, reason):
    with pytest.raises(ct.ArgumentError, match=reason):
        Case("backward_filter", *WIDE["strided"], dtype).run(Cpu(), name)


def test_a_stride_whose_tiles_would_overflow_is_left_to_others():
    x = np.ones((1, 1, 3, 3, 3), "float32")
    huge = {"stride": 2**30, "padding": 2**30}
    with pytest.raises(ct.ArgumentError, match="does not apply"):
        ct.plan_forward(x, x, algorithm="native:direct,tile=99,threads=1x1,filter=whole", **huge)


@pytest.mark.parametrize(
    ("x", "w", "stride"),
    [
        ((1, 4, 1), (4, 4, 1), 2**62 - 1),
        ((1, 2**40, 1), (2**40, 2**40, 1), 1),
        ((2, 0, 3), (1, 0, 2), 1),
        ((2, 1, 3), (0, 1, 2), 1),
        ((0, 1, 3), (1, 1, 2), 1),
    ],
)
def test_sizes_that_the_kernels_cannot_count_never_reach_them(x, w, stride):
    assert not countable(task_of(problem("backward_data", x, w, stride=stride)))


@pytest.mark.parametrize(
    "huge",
    [
        problem("forward", (1, 8, 1), (1, 8, 2), padding=2**43, dilation=(2**44,)),
        problem("backward_filter", (2**13, 2**24, 1), (2**24, 2**24, 1)),
    ],
    ids=["buffers", "sums of the filter"],
)
def test_the_workspace_of_many_threads_does_not_wrap_around(monkeypatch, huge):
    monkeypatch.setattr(backends.host(), "threads", 2**26)
    splits = ((1, 1), (8192, 1), (8192, 8192))
    names = [Schedule("direct", 1, *split, True).name for split in splits]
    sizes = [backends.host().build(huge, name).workspace for name in names]
    assert 2**48 < sizes[0] < sizes[1] <= sizes[2]
