"""Every candidate, not only the winner, agrees with the float64 reference."""

import pytest

import convtune as ct
from convtune.cache.store import open_store
from convtune.problem import PASSES
from tests.reference import Geometry
from tests.support import DTYPES, Case, assert_close, random_case


def check_every_candidate(device, case):
    expected = case.expected()
    with device.backend.active():
        names = [c.name for c in device.backend.candidates(case.problem, "normal", 2**40)]
    assert names
    for name in names:
        plan, found = case.run(device, name)
        assert (plan.algorithm, plan.source) == (name, "forced")
        assert_close(found, expected, f"{name} on {case}")


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("pass_", PASSES)
def test_random_geometry(device, pass_, seed):
    check_every_candidate(device, random_case(seed, pass_))


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pass_", PASSES)
def test_a_layer_that_the_fast_algorithms_take(device, pass_, dtype, order):
    case = Case(pass_, (2, 16, 17, 14), (24, 16, 3, 3), Geometry.plain(2, 1), dtype, order)
    check_every_candidate(device, case)


@pytest.mark.parametrize("seed", range(30, 42))
@pytest.mark.parametrize("pass_", PASSES)
def test_the_tuner_rejects_no_honest_candidate(device, cache_dir, pass_, seed):
    case = random_case(seed, pass_)
    plan, found = case.run(device)
    assert plan.source == "tuned"
    assert plan.algorithm == ct.choose(plan.measurements).algorithm
    assert_close(found, case.expected())
    (entry,) = open_store(str(cache_dir)).entries()
    assert entry.rejections == ()


def test_the_3d_shape_that_an_engine_once_got_wrong(device):
    geometry = Geometry(((1, 1), (0, 0), (0, 0)), (1, 1, 1), (1, 1, 1))
    check_every_candidate(
        device, Case("forward", (1, 8, 5, 7, 13), (8, 8, 3, 1, 1), geometry, "float16")
    )


@pytest.mark.parametrize("pass_", PASSES)
def test_unequal_padding_of_a_signal(device, pass_):
    check_every_candidate(
        device, Case(pass_, (2, 8, 20), (8, 8, 4), Geometry(((0, 3),), (1,), (1,)))
    )
