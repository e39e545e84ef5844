"""The compiled kernels on thin layers: few channels in a group, or a kernel as large as x."""

import numpy as np
import pytest

import convtune as ct
from convtune import backends
from convtune.backends.cpu.compiled.candidates import Schedule
from convtune.backends.device import Operands
from convtune.core.problem import PASSES, Epilogue
from tests import promise, reference
from tests.backends.cpu.compiled.cases import KINDS, faults, thin_case
from tests.backends.cpu.support import names_for, needs_kernels
from tests.devices import Cpu
from tests.support import assert_close, problem, random

pytestmark = [needs_kernels, pytest.mark.usefixtures("each_build")]


def thin_names(kind, case):
    methods = (KINDS[kind][1], "dot" if kind == "mostly padding" else "rows")
    return [name for name in names_for(case) if Schedule.parse(name).method in methods]


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("kind", KINDS)
def test_random_layers(kind, pass_, dtype):
    reached = set()
    for seed in range(10):
        case = thin_case(kind, seed, pass_, dtype)
        expected, names = case.expected(), thin_names(kind, case)
        for name in names:
            assert_close(case.run(Cpu(), name)[1], expected, f"{name} on {case}")
            reached.add(Schedule.parse(name).method)
        frozen = pass_ != "backward_filter" and seed % 2 == 1
        assert faults(case.problem._replace(frozen=frozen), names) == {}, case
    assert KINDS[kind][1] in reached or (kind == "mobile" and dtype != "float32")


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_transposed_layer_with_its_bias_and_activation(kind, activation):
    for seed in range(4):
        case = thin_case(kind, seed, "backward_data")._replace(bias=True, activation=activation)
        posed = case._replace(alpha=1.0, beta=0.0).problem._replace(frozen=True)
        assert faults(posed, thin_names(kind, case)) == {}, case


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("kind", KINDS)
def test_infinity_reaches_just_the_sums_that_read_it(kind, pass_):
    """It crosses neither into another group, nor over a row's end, nor into a spare lane."""
    for seed in range(6):
        case = thin_case(kind, seed, pass_)
        first, second, result, _ = map(np.ones_like, case.data())
        shape, options = [result.shape] * (pass_ != "forward"), case.geometry._asdict()
        marks = np.zeros_like(first)
        marks[(-1,) * marks.ndim] = marks[(0, 0, *[n // 2 for n in marks.shape[2:-1]], 0)] = 1
        reached = getattr(reference, pass_)(marks, second, *shape, case.geometry) > 0
        first[marks > 0] = np.inf
        arrays = [Cpu().in_order(array, case.order) for array in (first, second)]
        for name in thin_names(kind, case):
            plan = getattr(ct, f"plan_{pass_}")(*arrays, *shape, algorithm=name, **options)
            found = plan(*arrays)
            assert np.array_equal(np.isinf(found), reached), f"{name} on {case}"
            assert not np.isnan(found).any(), f"{name} on {case}"


@pytest.mark.parametrize("channels", [17, 21, 33])
def test_a_thread_that_has_only_a_partial_vector_leaves_the_others_channels_alone(channels):
    """It would overwrite results to which another thread has applied the activation."""
    shapes, epilogue = ((1, channels, 9, 14), (channels, 1, 3, 3)), Epilogue(activation="tanh")
    posed = problem("forward", *shapes, order="NHWC", padding=1, groups=channels, epilogue=epilogue)
    x, w, results = random((1, 9, 14, channels)), random((channels, 3, 3, 1), seed=1), []
    for parts in [1, *[2, 3, 5] * 5]:
        name = f"native:sliding,tile=14,threads=1x{parts},filter=whole"
        built, y = backends.host(parts).build(posed, name), np.empty_like(x)
        built.run(Operands(x, w, y, None, None, 1.0, 0.0), np.empty(built.workspace, np.uint8))
        results.append(y)
    np.testing.assert_array_equal(results, results[:1] * len(results))


@pytest.mark.parametrize("in_place", [False, True])
def test_overlapping_vectors_add_z_once(in_place):
    shapes, epilogue = ((1, 21, 9, 14), (21, 1, 3, 3)), Epilogue(beta=True)
    posed = problem("forward", *shapes, order="NHWC", padding=1, groups=21, epilogue=epilogue)
    built = backends.host(1).build(posed, "native:sliding,tile=14,threads=1x1,filter=whole")
    x, z, w = random((1, 9, 14, 21)), random((1, 9, 14, 21), seed=1), np.zeros((21, 3, 3, 1), "f")
    w[:, 1, 1], y = 1, z.copy()
    operands = Operands(x, w, y, None, y if in_place else z, 1.0, 0.5)
    built.run(operands, np.empty(built.workspace, np.uint8))
    assert_close(y, x + 0.5 * z)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("taps", [3, 5])
def test_columns_of_every_height_and_windows_of_every_width(each_build, pass_, taps):
    cpu, splits = Cpu(), ("1x1", "2x1", "1x2")
    for height, width in zip(range(6, 20), range(14, 0, -1), strict=True):
        shapes = (2, 53, height, width), (53, 1, taps, taps)
        posed = problem(pass_, *shapes, order="NHWC", padding=taps // 2, groups=53)
        first, second = (np.rint(3 * random(shape)) for shape in posed.shapes[:2])
        names = ["tap", *(f"native:sliding,tile=999,threads={t},filter=whole" for t in splits)]
        built = [backends.host(2).build(posed, name) for name in names]
        results = [promise.run(cpu, promise.Layer(posed), each, first, second) for each in built]
        np.testing.assert_array_equal(results, results[:1] * len(results), str(posed))
