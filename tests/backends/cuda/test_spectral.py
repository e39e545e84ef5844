"""The cuFFT candidate, on the emulated GPU and on a real one."""

import gc
import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.signal

import convtune as ct
from convtune import signal
from convtune.backends.cuda import cufft, spectral
from convtune.backends.cuda.spectral import CUFFT
from convtune.tuning.verify.trial import Trial
from tests.backends.cuda.support import assert_compiles, on_gpus
from tests.reference import Geometry
from tests.support import Case, assert_close, problem, random, random_case

IMAGE = Case("forward", (1, 1, 40, 50), (1, 1, 11, 12), Geometry.plain(2, 5))


@on_gpus
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_random_problems(device, dtype):
    cases = (random_case(seed, "forward", dtype) for seed in range(60))
    for case in (case for case in cases if len(case.x) > 2):
        if max(case.geometry.stride + case.geometry.dilation) > 1:
            continue
        assert_close(case.run(device, CUFFT)[1], case.expected(), str(case))
        # Again between guards, in exactly the workspace that it reports.
        candidate = device.backend.build(case.problem, CUFFT)
        candidate.adopt(None)
        assert Trial(device.backend, case.problem, candidate.workspace).fault(candidate) is None


@on_gpus
@pytest.mark.parametrize("effort", ["quick", "normal"])
def test_it_competes_for_large_kernels(device, effort):
    with ct.settings(effort=effort):
        plan, found = IMAGE.run(device)
        small, _ = IMAGE._replace(w=(1, 1, 7, 7)).run(device)
    assert_close(found, IMAGE.expected())
    table = {m.algorithm: m for m in plan.measurements}
    assert table[CUFFT].notes == ("fft",) and len(table) > 1
    assert table[CUFFT].workspace == IMAGE.run(device, CUFFT)[0].workspace
    assert CUFFT not in {m.algorithm for m in small.measurements}


@on_gpus
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_signal_with_a_large_kernel(device, quick_searches, dtype):
    image, kernel = (random(shape).astype(dtype) for shape in ((60, 70), (21, 20)))
    exact = scipy.signal.convolve(image.astype(complex), kernel, "same")
    for excluded in ("*eng*", None):  # first cuFFT is left alone
        with ct.settings(exclude=excluded):
            found = signal.convolve(device.array(image), device.array(kernel), "same")
        np.testing.assert_allclose(device.host(found), exact, atol=1e-3)


@on_gpus
def test_each_thread_has_its_own_plans(device):
    plan = IMAGE.run(device, CUFFT)[0]
    x, w = map(device.array, IMAGE.data()[:2])
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: device.host(plan(x, w)), range(9)):
            assert_close(found, IMAGE.expected())


@pytest.mark.cudnn
def test_a_call_holds_only_its_result_and_its_workspace(gpu):
    plan = IMAGE.run(gpu, CUFFT)[0]
    x, w = map(gpu.array, IMAGE.data()[:2])
    gc.collect()
    gpu.memory.peak = before = gpu.memory.used
    with gpu.runtime.use_stream(0x51):
        y = plan(x, w)
    assert gpu.memory.peak - before == y.nbytes + plan.workspace
    assert gpu.memory.used - before == y.nbytes
    assert plan.workspace > max(p.work_size for p in gpu.cufft.plans.values()) > 0


@pytest.mark.cudnn
def test_direct_and_exclude_keep_it_out(gpu):
    image, kernel = gpu.array(random((40, 40))), gpu.array(random((32, 32)))
    signal.convolve(image, kernel[:11, :11])  # the heuristic takes it only for the large kernel
    signal.convolve(image, kernel, method="direct")
    with ct.settings(exclude="fft"):
        signal.convolve(image, kernel, "same")
    assert not gpu.cufft.calls
    signal.convolve(image, kernel)
    assert "exec_r2c" in gpu.cufft.calls


@pytest.mark.cudnn
@pytest.mark.parametrize("function", ["make_plan_many64", "exec_c2r"])
def test_a_search_goes_on_without_it(gpu, quick_searches, function):
    gpu.cufft.failing.add(function)
    plan, found = IMAGE.run(gpu)
    assert function in gpu.cufft.calls and CUFFT not in {m.algorithm for m in plan.measurements}
    assert_close(found, IMAGE.expected())


@pytest.mark.cudnn
def test_old_plans_are_destroyed_unless_a_graph_uses_them(gpu):
    plan = IMAGE.run(gpu, CUFFT)[0]
    x, w = map(gpu.array, IMAGE.data()[:2])
    with gpu.runtime.capture() as graph:
        y = plan(x, w)
    captured = set(gpu.cufft.plans)
    for batch in range(1, 50):
        gpu.backend.build(problem("forward", (batch, 1, 9), (1, 1, 3)), CUFFT).adopt(None)
    assert len(gpu.cufft.plans) == 32 + 2 and captured < set(gpu.cufft.plans)
    for step in graph:
        step()
    assert_close(gpu.host(y), IMAGE.expected())


@pytest.mark.cudnn
def test_the_double_and_the_constants_match_the_real_binding(gpu):
    real = cufft.load_library()
    names = [name for name in vars(type(gpu.cufft)) if name[0] != "_" and name != "cuFFTError"]
    assert len(names) == 10 and issubclass(real.cuFFTError, Exception)
    for name in names:
        ours, theirs = (inspect.signature(getattr(side, name)) for side in (gpu.cufft, real))
        assert list(ours.parameters) == list(theirs.parameters), name
    assert {kind: real.Type[kind.upper()] for kind in cufft.TYPES} == cufft.TYPES


@pytest.mark.cudnn
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_kernels_compile(dtype):
    assert_compiles([spectral.source(dtype)], 80)
