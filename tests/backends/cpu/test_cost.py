"""The cost model, where its answer does not depend on the machine's speed."""

import itertools
import math

import numpy as np
import pytest

import convtune as ct
from bench.shapes import audio_layers, hard_layers, layer, random_problems
from convtune import backends
from convtune.backends.cpu import candidates
from convtune.backends.cpu.compiled import library
from convtune.backends.cpu.onednn import offers as onednn
from convtune.core.exclusion import method_of
from convtune.core.problem import BACKWARD_DATA, BACKWARD_FILTER, NHWC, PASSES
from tests import reference
from tests.backends.cpu.support import RUNNABLE, builds_of, needs_kernels
from tests.reference import Geometry
from tests.support import random, random_case

HARD = hard_layers()


def offers(problem, threads=2):
    return backends.host(threads).offers(problem, "normal", 2**40)


@pytest.mark.parametrize("threads", [1, 6])
def test_offers_come_by_estimate_and_a_name_gives_the_same_estimate(threads):
    small = [random_case(seed, pass_).problem for seed in range(10) for pass_ in PASSES]
    for problem in [*small, *itertools.islice(random_problems(0), 30)]:
        offered = list(offers(problem, threads))
        estimates = [offer.estimate for offer in offered]
        assert all(0 < estimate < math.inf for estimate in estimates)
        assert estimates == sorted(estimates), problem
        assert backends.host(threads).build(problem, offered[-1].name).estimate == estimates[-1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("512x512 with 63x63", {"fft"}),
        ("32x64x64 with 15x31x31", {"fft"}),
        ("5,000,000 with 1,001 taps", {"fft", "banded"}),
    ],
)
def test_wide_kernels_get_a_fast_algorithm(name, expected):
    assert next(offers(HARD[name])).family.removeprefix("native:").partition(":")[0] in expected


@needs_kernels
@pytest.mark.parametrize(
    ("problem", "method"),
    [
        (layer((1, 1, 10**5), 1, 15), "rows"),
        (layer((1, 1, 256, 256), 1, 5, pass_=BACKWARD_FILTER), "rows"),
        (layer((1, 3, 224, 224), 32, 3, 2, pass_=BACKWARD_DATA), "rows"),
        (layer((1, 64, 56, 56), 64, 3, groups=32)._replace(order=NHWC), "depthwise"),
        (HARD["a kernel as large as x"], "matrix"),
    ],
)
def test_a_thin_layer_gets_the_method_that_is_made_for_it(problem, method):
    assert next(offers(problem)).name.startswith(f"native:{method},")


@needs_kernels
@pytest.mark.parametrize("pass_", PASSES)
def test_taps_that_read_only_padding_are_not_counted(pass_):
    name = "native:direct,tile=9999,threads=1x1,filter=whole"
    small, large = (layer(x, 64, 7, pass_=pass_) for x in ((36, 64, 6, 6), (1, 64, 36, 36)))
    skipping, plain = (backends.host().build(posed, name).estimate for posed in (small, large))
    assert 0.5 * plain < skipping < 0.75 * plain


@needs_kernels
@pytest.mark.parametrize("pass_", PASSES)
def test_only_an_exhaustive_search_tries_oblong_squares_and_those_of_6(pass_):
    def squares(effort):
        batch = 512 if pass_ == "backward_filter" else 1  # its check needs long sums
        posed = [layer((batch, 256, n, n), 256, 3, pass_=pass_) for n in (4, 7, 28)]
        found = (c.name for each in posed for c in backends.host().offers(each, effort, 2**40))
        return {method_of(name)[len("native:winograd") :] for name in found if "winograd" in name}

    assert squares("normal") == {"2", "4"}
    assert squares("exhaustive") == {"2", "4", "6", "1x2", "1x4", "4x6"}


def test_onednn_is_not_asked_for_a_kernel_that_takes_minutes_to_create():
    names = [offer.name for offer in offers(HARD["transposed, 1,024 taps"])]
    assert names and not any("order=NHWC" in name for name in names)


@needs_kernels
@pytest.mark.parametrize("model", ["wav2vec2", "hifigan"])
def test_a_new_length_of_audio_generates_no_slow_code(model):
    for seconds in (0.7, 2.3, 11):
        for problem in set(audio_layers(model, seconds)):
            first = next(offers(problem))
            assert first.setup <= 0.005 + first.estimate, problem


@needs_kernels
def test_a_tiny_layer_gets_one_thread_and_estimates_nothing_else(monkeypatch):
    monkeypatch.delattr(onednn, "offers")
    monkeypatch.delattr(candidates.numpy, "offers")
    assert "threads=1x1" in next(offers(layer((1, 4, 8, 8), 4, 3), 16)).name


@needs_kernels
def test_threads_and_wider_vectors_shorten_the_estimate(monkeypatch):
    large = layer((8, 64, 56, 56), 64, 3)
    one, eight = (next(offers(large, threads)) for threads in (1, 8))
    assert one.estimate / 8 <= eight.estimate < one.estimate / 5
    if RUNNABLE == ["avx512", "avx2"]:
        monkeypatch.setattr(library, "BUILDS", builds_of("avx2"))
        assert backends.host(1).build(large, one.name).estimate > one.estimate


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_bands_zeros_do_not_spread_a_value_that_is_not_finite(value):
    x, w = random((2, 2, 9, 70)), random((2, 2, 3, 11))
    x[0, 1, 4, 33] = value
    found = ct.plan_forward(x, w, algorithm="banded")(x, w)
    expected = reference.forward(x, w, Geometry.plain(2))
    assert (~np.isfinite(expected)).sum() == 2 * 3 * 11
    np.testing.assert_allclose(found, expected, atol=1e-4)
