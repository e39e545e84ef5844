"""oneDNN's candidates, beyond what every candidate is tested for."""

import weakref

import numpy as np
import pytest

import convtune as ct
from convtune import backends
from convtune.backends.cpu.machine import cpu_flags
from convtune.backends.cpu.onednn import library, offers
from convtune.backends.cpu.onednn.candidate import Parameters
from convtune.backends.cpu.threads import openmp
from convtune.backends.device import Operands
from convtune.core.problem import ACTIVATIONS, PASSES
from convtune.tuning.verify.trial import Trial
from tests.devices import Cpu
from tests.reference import Geometry
from tests.support import Case, assert_close, problem, python, random_case

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs oneDNN: the extra cpu")

LAYER = Case("forward", (4, 16, 20, 20), (32, 16, 3, 3), Geometry.plain(2, 1))


def offered(case, effort="exhaustive"):
    names = (c.name for c in backends.host().candidates(case.problem, effort, 2**40))
    return [name for name in names if name.startswith("onednn:")]


def check_in_parts(case):
    """Run every implementation a sample at a time, and count those that take the problem so."""
    expected, count = case.expected(), 0
    for parameters in {Parameters.parse(name)._replace(batch=1) for name in offered(case)}:
        try:
            _, found = case.run(Cpu(), parameters.name)
        except ct.ArgumentError:
            continue
        assert_close(found, expected, f"{parameters.name} on {case}")
        count += 1
    return count


@pytest.mark.parametrize("pass_", PASSES)
def test_random_geometry_a_sample_at_a_time(pass_):
    cases = [random_case(seed, pass_) for seed in range(400, 460)]
    plain = [
        case._replace(geometry=case.geometry._replace(mode="cross_correlation")) for case in cases
    ]
    assert sum(map(check_in_parts, plain)) >= 20


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "epilogue",
    [
        {"bias": True},
        {"bias": True, "activation": "relu"},
        {"bias": True, "alpha": 0.5, "beta": 2.0, "activation": "silu"},
        {"pass_": "backward_data", "beta": 1.0},
        {"pass_": "backward_filter", "alpha": 2.0, "beta": 1.0},
    ],
)
def test_epilogues_a_sample_at_a_time(epilogue, order, dtype):
    assert check_in_parts(LAYER._replace(order=order, dtype=dtype, **epilogue))


@pytest.mark.parametrize(
    ("activation", "slope"), [*((a, 0.01) for a in ACTIVATIONS), ("leaky_relu", 0)]
)
def test_a_post_op_treats_nan_and_infinity_as_numpy_does(activation, slope):
    x, w = np.zeros((1, 16, 2, 4), "float32"), np.zeros((16, 16, 1, 1), "float32")
    x[0, 0], w[:, 0] = [[np.nan, np.inf, -np.inf, -1e30], [1e30, -5, -1e-5, 2]], 1
    options = {"activation": activation, "negative_slope": slope}
    expected = ct.plan_forward(x, w, algorithm="tap", **options)(x, w)
    for name in offered(Case("forward", x.shape, w.shape, Geometry.plain(2))):
        found = ct.plan_forward(x, w, algorithm=name, **options)(x, w)
        np.testing.assert_allclose(found, expected, rtol=1e-5, err_msg=name)


def test_a_frozen_layer_with_post_ops_needs_no_room_for_its_filter_or_its_epilogue():
    case = LAYER._replace(order="NHWC", bias=True, beta=1.0, activation="hardswish")
    name = next(name for name in offered(case) if "NHWC,batch=all" in name)
    frozen, bare = case.problem._replace(frozen=True), case.problem.bare
    saved = (
        backends.host().build(bare, name).workspace - backends.host().build(frozen, name).workspace
    )
    assert saved >= frozen.sizes[1]


def test_a_packed_filter_serves_a_call_that_gets_no_team(monkeypatch):
    (x, w, _, _), backend = LAYER.data(), backends.host()
    candidates = [
        backend.build(LAYER.problem._replace(frozen=True), name) for name in offered(LAYER)
    ]
    monkeypatch.setattr(library.load(), "gets_team", lambda threads: threads == 1)
    for candidate in candidates:
        y = np.empty(LAYER.problem.y, "float32")
        candidate.run(Operands(x, candidate.pack(w), y), np.empty(candidate.workspace, "uint8"))
        assert_close(y, LAYER.expected(), candidate.name)


def test_the_version_is_part_of_the_key_and_float64_is_left_to_numpy():
    assert backends.host().environment["onednn"].startswith("3.")
    assert offered(LAYER, "normal")
    assert offered(LAYER._replace(dtype="float64")) == []


def test_what_stale_memory_holds_never_reaches_a_result():
    """Blocked layouts pad the channels, and the padding lies in the workspace."""
    case = Case("backward_data", (2, 3, 12, 12), (5, 3, 3, 3), Geometry.plain(2, 1))
    assert offered(case)
    with ct.settings(effort="exhaustive"):
        timed = {m.algorithm for m in case.run(Cpu())[0].measurements}
    assert set(offered(case)) <= timed


@pytest.mark.skipif(not openmp.available(), reason="needs a oneDNN with OpenMP")
def test_the_callers_number_of_threads_is_left_as_it_was():
    runtime = library.load().native

    def count_after_a_run():
        LAYER.run(Cpu(), offered(LAYER)[0])
        return runtime.omp_get_max_threads()

    assert openmp.limited(5, count_after_a_run) == 5


@pytest.mark.parametrize(
    "name",
    [
        "onednn:",
        "onednn:none,order=any,batch=1,threads=1",
        "onednn:jit,order=any,batch=0,threads=1",
    ],
)
def test_a_name_that_is_no_candidate(name):
    with pytest.raises(ct.ArgumentError, match="cannot run"):
        LAYER.run(Cpu(), name)


def test_a_forked_child_does_not_hang_on_the_parents_pool():
    code = """
        import os, signal, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        x, w = np.ones((4, 16, 20, 20), "float32"), np.ones((32, 16, 3, 3), "float32")
        plan = ct.plan_forward(x, w, padding=1, algorithm=sys.argv[1])
        plan(x, w)
        for generation in range(2):
            if child := os.fork():
                os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            signal.alarm(60)
            print(int(plan(x, w).max()), round(ct.conv_forward(x, w).max()), flush=True)
    """
    assert python(code, offered(LAYER)[0]).split() == ["144"] * 4


def test_without_onednn_the_rest_works():
    code = """
        from convtune.backends.cpu.onednn import library
        library._places = lambda: iter(["no such library"])
        x = np.ones((8, 16, 40, 40), "float32")
        plan = ct.plan_forward(x, x[:1, :, :3, :3])
        print(ct.backends.host().environment["onednn"], int(plan(x, x[:1, :, :3, :3]).max()))
    """
    assert python(code).split() == ["none", "144"]


def test_it_is_found_under_a_prefix_that_is_not_pythons(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libdnnl.so.3").touch()
    monkeypatch.syspath_prepend(tmp_path / "lib/python3.11/dist-packages")
    assert str(tmp_path / "lib/libdnnl.so.3") in library._places()


def test_read_only_operands():
    x, w, _, _ = LAYER.data()
    x.flags.writeable = w.flags.writeable = False
    plan = ct.plan_forward(x, w, padding=1, algorithm=offered(LAYER)[0])
    assert_close(plan(x, w), LAYER.expected())


@pytest.mark.skipif("avx512_bf16" not in cpu_flags(), reason="needs bfloat16 instructions")
@pytest.mark.parametrize("pass_", ["forward", "backward_data"])
def test_its_own_bfloat16_competes_where_the_cpu_has_matrix_units(monkeypatch, pass_):
    case = LAYER._replace(pass_=pass_, dtype="bfloat16", order="NHWC")

    def in_bfloat16():
        return [name for name in offered(case, "normal") if name.endswith(",dtype=bfloat16")]

    monkeypatch.setattr(offers, "has_dot", lambda: True)
    monkeypatch.setattr(offers, "has_matrix_units", lambda: False)
    assert not in_bfloat16()
    monkeypatch.setattr(offers, "has_matrix_units", lambda: True)
    name = in_bfloat16()[0]
    assert_close(case.run(Cpu(), name)[1], case.expected())
    with pytest.raises(ct.ArgumentError, match="does not take float32"):
        case._replace(dtype="float32").run(Cpu(), name)


def test_a_run_keeps_a_primitive_that_another_thread_replaces():
    """From Python 3.12, threads that meet in a cached property each compute it."""
    posed = problem("forward", (1, 8, 9, 9), (8, 8, 3, 3))
    offered = backends.host().candidates(posed, "exhaustive", 2**30)
    candidate = next(each for each in offered if each.name.startswith("onednn:"))
    trial = Trial(backends.host(), posed, candidate.workspace)
    assert trial.fault(candidate) is None
    used = [weakref.ref(vars(step.operation).pop("primitive")) for step in candidate.each]
    assert used and all(primitive() is not None for primitive in used)
    assert trial.fault(candidate) is None
