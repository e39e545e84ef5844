"""The compiled Winograd methods on kernels that they cut into lattices, phases and pieces."""

import itertools
import random

import numpy as np
import pytest

import convtune as ct
from convtune import backends
from convtune.backends.cpu.compiled.candidates import Schedule
from convtune.core.problem import PASSES
from convtune.tuning.verify.trial import Trial
from tests.backends.cpu.support import WINOGRADS, applies, needs_kernels
from tests.devices import Cpu
from tests.reference import Geometry
from tests.support import Case, assert_close, problem

pytestmark = needs_kernels
SCHEDULES = [(9999, 1, 1, False), (7, 3, 1, True), (130, 2, 3, True), (400, 1, 2, True)]
STEPS = [(1, 1), (1, 1), (2, 1), (2, 1), (3, 1), (1, 2), (1, 3), (2, 2), (2, 4)]  # stride, dilation


def check(case, methods, schedules):
    """Compare with float64, then run on a poisoned workspace between guards."""
    methods = [method for method in methods if applies(method, case.problem)]
    names = [Schedule(m, *schedule).name for m, schedule in zip(methods, schedules, strict=False)]
    expected, host = case.expected(), backends.host()
    for name in names:
        assert_close(case.run(Cpu(), name)[1], expected, f"{name} on {case}")
    posed = case.problem._replace(frozen=case.pass_ != "backward_filter")
    if candidates := [host.build(posed, name) for name in names]:
        trial = Trial(host, posed, max(candidate.workspace for candidate in candidates))
        assert {c.name: fault for c in candidates if (fault := trial.fault(c))} == {}, case
        assert all("winograd" in candidate.notes for candidate in candidates)
    return methods


def random_layer(draw, pass_, dtype):
    rank = draw.choice((1, 2, 2, 2, 3))
    kernel = [
        draw.choice((1, 2, 3, 3, 4, 5, 6, 7, 9, 11)[: 30 // rank**2 + 2]) for _ in range(rank)
    ]
    steps = [draw.choice(STEPS) for _ in kernel]
    stride, dilation = zip(*steps, strict=True)
    padding = tuple((draw.randint(0, size), draw.randint(0, size)) for size in kernel)
    axes = zip(kernel, dilation, padding, strict=True)
    sizes = [max(1, d * (k - 1) + 1 - sum(p)) + draw.randint(0, 80 // rank**2) for k, d, p in axes]
    groups, channels, filters = draw.choice(((1, 16, 32), (2, 3, 5), (2, 16, 7), (1, 20, 16)))
    mode = draw.choice(("cross_correlation", "convolution"))
    return Case(
        pass_,
        (draw.randint(1, 2), groups * channels, *sizes),
        (groups * filters, channels, *kernel),
        Geometry(padding, stride, dilation, groups, mode),
        dtype,
        draw.choice(("NCHW", "NHWC")),
        *draw.choice(((1.0, 0.0), (0.5, 2.0))),
        *draw.choice(((False, None), (True, "relu"), (True, "tanh"))) * (pass_ == "forward"),
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("pass_", PASSES)
def test_random_layers(each_build, pass_, dtype):
    draw, reached = random.Random(pass_ + dtype), set()
    schedules = SCHEDULES[dtype == "bfloat16" :]  # whose gradient must not be summed in dw itself
    for _ in range(16):
        turns = draw.choices(schedules, k=len(WINOGRADS))
        reached.update(check(random_layer(draw, pass_, dtype), WINOGRADS, turns))
    assert reached >= set(WINOGRADS) - {"winograd4x6"}


@pytest.mark.parametrize("pass_", PASSES)
def test_every_short_kernel_with_every_stride_and_padding(pass_):
    for size, stride in itertools.product(range(2, 14), (1, 2, 3)):
        for before in range(stride):
            geometry = Geometry(((before, 1),), (stride,), (1,), 1, "cross_correlation")
            case = Case(pass_, (1, 1, 41), (8, 1, size), geometry, "float64")
            checked = check(case, WINOGRADS, itertools.repeat((9999, 1, 1, True)))
            assert ("winograd4" in checked) == (size > stride)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(("kernel", "stride"), [(5, 1), (3, 2), (7, 1)])
def test_long_rows_and_many_channels(kernel, stride, pass_, order):
    """Several batches of squares in a row, and several blocks and chunks of channels."""
    geometry = Geometry.plain(2, kernel // 2, stride)
    case = Case(pass_, (1, 80, 5, 45), (70, 80, kernel, kernel), geometry, order=order)
    check(case, WINOGRADS, itertools.cycle([(9999, 1, 1, False), (200, 1, 1, True)]))


@pytest.mark.parametrize(
    ("w", "options", "spectra"),
    [
        ((5, 5), {}, 8 * 8),
        ((7, 7), {}, 13 * 13),
        ((3, 3), {"stride": 2, "padding": 1}, 6 * 6),  # a lone tap is its own spectrum
        ((3, 3), {"dilation": (5, 5)}, 6 * 6),
        ((4, 4), {"stride": 2, "padding": 1}, 10 * 10),
        ((1, 11), {}, 20),
    ],
)
@pytest.mark.parametrize("pass_", ["forward", "backward_data"])
def test_no_spectrum_of_zeros_is_packed(pass_, w, options, spectra):
    posed = problem(pass_, (1, 8, 60, 60), (8, 8, *w), frozen=True, **options)
    names = (Schedule(method, 9, 1, 1, True).name for method in ("winograd4", "direct"))
    fast, plain = (backends.host().build(posed, name).packing[2] for name in names)
    taps = w[0] * w[1]
    summary = fast * taps / plain - spectra - taps  # the check keeps that, and the taps
    assert summary in (1, 2, 3, 4)  # it depends on the lanes; a row of zeros would add five


@pytest.mark.parametrize(
    ("method", "size", "options"),
    [
        ("winograd4", 3, {"stride": 2, "dilation": 3}),
        ("winograd4", 2, {"stride": 2}),
        ("winograd6", 5, {}),
        ("winograd2", 99, {}),
    ],
)
def test_layers_that_a_method_refuses(method, size, options):
    x, w = np.ones((1, 1, 99, 99), "float32"), np.ones((1, 1, size, size), "float32")
    with pytest.raises(ct.ArgumentError, match="does not apply"):
        ct.plan_forward(x, w, algorithm=Schedule(method, 99, 1, 1, True).name, **options)


def test_a_packed_transposed_filter_depends_on_the_padding():
    def packing(padding):
        shapes = (1, 8, 30), (8, 8, 3)
        posed = problem("backward_data", *shapes, stride=2, padding=padding, frozen=True)
        return backends.host().build(posed, Schedule("winograd2", 9, 1, 1, True).name).packing

    assert packing(0) == packing(2) != packing(1)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((1, 64, 40, 40), (64, 64, 5, 5), {}),
        ((1, 64, 40, 40), (64, 64, 3, 3), {"dilation": 2}),
        ((4, 64, 40, 40), (64, 64, 4, 4), {"stride": 2}),
        ((1, 64, 4000), (64, 64, 7), {"dilation": 3}),
    ],
)
def test_the_heuristic_chooses_them_unless_they_are_excluded(x, w, options):
    x, w = np.zeros(x, "float32"), np.zeros(w, "float32")
    ct.configure(on_miss="heuristic")
    assert ct.plan_forward(x, w, **options).algorithm.startswith("native:winograd")
    ct.configure(exclude="winograd")
    assert "winograd" not in ct.plan_forward(x, w, **options).algorithm


def test_excluding_the_largest_squares_leaves_the_next_size():
    x, w = np.zeros((1, 64, 96, 96), "float32"), np.zeros((64, 64, 3, 3), "float32")
    ct.configure(on_miss="heuristic", exclude="native:winograd*6,*")
    assert ct.plan_forward(x, w, padding=1).algorithm.startswith("native:winograd4,")


@pytest.mark.parametrize(("side", "squares"), [(8, "native:winograd2"), (28, "native:winograd4")])
def test_a_frozen_filter_for_few_positions_gets_the_small_squares(side, squares):
    posed = problem("forward", (1, 256, side, side), (256, 256, 3, 3), "float32", "NHWC", 1)
    offered = backends.host().candidates(posed._replace(frozen=True), "normal", 2**40)
    methods = {candidate.name.partition(",")[0] for candidate in offered}
    assert max(method for method in methods if "winograd" in method) == squares


@pytest.mark.parametrize(("filters", "divisions"), [(128, {"1x2"}), (20, {"2x1"})])
def test_threads_divide_a_frozen_filter_that_outweighs_the_squares(filters, divisions):
    posed = problem("forward", (1, 128, 14, 14), (filters, 128, 3, 3), "float32", "NHWC", 1)
    offered = backends.host(2).candidates(posed._replace(frozen=True), "normal", 2**40)
    names = [candidate.name for candidate in offered if "native:winograd4" in candidate.name]
    assert {name.partition("threads=")[2][:3] for name in names} == divisions
