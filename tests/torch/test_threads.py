"""Calls on tensors have PyTorch's threads, and on a CPU no FFT unless it is allowed."""

import os
import subprocess
import sys
import textwrap

import pytest

import convtune as ct
from convtune.backends.cpu import CpuBackend, threads
from convtune.backends.cpu.threads import openmp
from tests.support import counting, python

torch = pytest.importorskip("torch")
import convtune.torch  # noqa: E402
from convtune.tuning.tuner import tuner  # noqa: E402
from tests.support import needs_posix  # noqa: E402

needs_openmp = pytest.mark.skipif(
    sys.platform != "linux" or not openmp.available(), reason="needs Linux and OpenMP"
)


@pytest.fixture(autouse=True)
def pytorchs_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("function", [ct.conv_forward, convtune.torch.conv2d])
def test_tensors_have_pytorchs_count_unless_one_is_given(monkeypatch, function):
    seen, candidates = [], CpuBackend.candidates

    def noting(backend, *arguments):
        seen.append((backend.threads, threads.thread_count()))
        return candidates(backend, *arguments)

    monkeypatch.setattr(CpuBackend, "candidates", noting)
    x, w = torch.ones(2, 4, 9, 9), torch.ones(4, 4, 3, 3)
    for pytorchs, given in [(1, None), (5, None), (5, 3)]:
        torch.set_num_threads(pytorchs)
        with ct.settings(on_miss="heuristic", threads=given):
            assert (function(x, w) == 36).all()
        assert seen[-1] == (given or pytorchs,) * 2


@needs_openmp
@needs_posix
def test_pytorch_and_convtune_keep_one_pool():
    code = """
        import os, torch, convtune.torch
        torch.set_num_threads(len(os.sched_getaffinity(0)) + 2)
        ct.configure(on_miss="heuristic")
        x, w = torch.ones(4, 32, 40, 40), torch.ones(32, 32, 3, 3)
        for _ in range(4):
            y = convtune.torch.conv2d(x, w)
            print(*sorted(os.listdir("/proc/self/task")))
            y.relu_()
            print(*sorted(os.listdir("/proc/self/task")))
    """
    assert len(set(python(code).splitlines()[2:])) == 1


@needs_openmp
@needs_posix
def test_pytorch_runs_in_the_children_of_a_process_that_has_only_used_numpy_arrays():
    code = """
        import os, signal, warnings, torch
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.set_num_threads(2)
        ct.configure(threads=2, on_miss="heuristic")
        x, w = np.ones((4, 32, 40, 40), "float32"), np.ones((32, 32, 3, 3), "float32")

        def worker():
            if not os.fork():
                signal.alarm(60)
                print((torch.ones(2**21) + 1).mean().item(), torch.get_num_threads(), flush=True)
                assert (ct.conv_forward(x, w) == 288).all()
                os._exit(0)
            assert os.wait()[1] == 0

        ct.conv_forward(x, w)
        worker()
        ct.linalg.inv(np.tile(np.eye(8), (20000, 1, 1)))
        worker()
        assert (ct.conv_forward(x, w) == 288).all() and torch.get_num_threads() == 2
    """
    assert python(code).split() == ["2.0", "2"] * 2


@needs_openmp
def test_a_warmed_cache_hits_after_pytorch_has_pinned_the_main_thread():
    code = """
        import torch, numpy as np, convtune as ct
        ct.configure(on_miss="error")
        ct.conv_forward(np.ones((1, 2, 9), "float32"), np.ones((2, 2, 3), "float32"))
        print(ct.backends.host().threads)
    """
    ct.conv_forward(torch.ones(1, 2, 9).numpy(), torch.ones(2, 2, 3).numpy())
    # Imported before NumPy, whose BLAS then starts with a single thread.
    command = [sys.executable, "-c", textwrap.dedent(code)]
    printed = subprocess.check_output(command, env=os.environ | {"OMP_PROC_BIND": "close"})
    assert int(printed) == ct.backends.host().threads


def test_a_moving_average_of_squares_is_never_negative():
    average = torch.nn.Conv1d(1, 1, 1024, bias=False).requires_grad_(False)
    torch.nn.init.constant_(average.weight, 1 / 1024)
    signal = torch.randn(1, 1, 48_000, generator=torch.Generator().manual_seed(0))
    signal[..., 20_000:30_000] = 0
    model, power = convtune.torch.convert(average), signal**2
    torch.set_num_threads(threads.automatic_count() + 1)
    ct.warm(convtune.torch.workload(model, power), device="cpu")
    with ct.settings(on_miss="error"), counting() as grown:
        y = model(power)
    assert not y.sqrt().isnan().any() and not y[..., 20_000:28_000].any()
    assert (grown.hits, grown.misses) == (1, 0)


def test_a_large_kernel_gets_an_fft(monkeypatch):
    seen, select = [], tuner.select
    monkeypatch.setattr(tuner, "select", lambda *a: (seen.append(select(*a)), seen[-1])[1])
    with ct.settings(on_miss="heuristic"):
        convtune.torch.conv1d(torch.ones(1, 1, 48_000), torch.ones(1, 1, 4001))
    assert [selection.candidate.notes for selection in seen] == [("fft",)]


@pytest.mark.parametrize("groups", [1.0, True])
def test_groups_that_only_equal_an_integer_are_refused_whatever_came_before(groups):
    x, w = torch.ones(1, 1, 9), torch.ones(1, 1, 3)
    ct.configure(on_miss="heuristic")
    convtune.torch.conv1d(x, w, groups=1)
    with pytest.raises(ct.ArgumentTypeError, match="groups"):
        convtune.torch.conv1d(x, w, groups=groups)
