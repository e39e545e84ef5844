"""What oneDNN is never given: the problems in its errata, and builds for other runtimes."""

import os
import shutil
import subprocess

import pytest

import convtune as ct
from convtune import backends
from convtune.backends.cpu.onednn import library
from convtune.cache.store import Store
from convtune.core.problem import PASSES
from convtune.errors import UnsupportedError
from convtune.tuning.verify.trial import Trial
from tests.backends.cpu.onednn.support import OVERRUN
from tests.devices import Cpu
from tests.reference import Geometry
from tests.support import ROOT, Case, assert_close, problem, python

pytestmark = pytest.mark.skipif(library.load() is None, reason="needs oneDNN: the extra cpu")

# Commit 89daa13 wrote this cache for OVERRUN, on one thread, and crashes when it reads it.
RELEASED_CACHE = ROOT / "tests/released/faulty_kernel/cache.sqlite"


def offered(posed):
    names = (c.name for c in backends.host().candidates(posed, "exhaustive", 2**40))
    return [name for name in names if name.startswith("onednn:")]


def one_by_one_kernel():
    """Return this CPU's jit_1x1, which is still offered where the channels fill its vectors."""
    names = offered(OVERRUN._replace(x=(8, 16, 128, 128), w=(64, 16, 1, 1)).problem)
    kernel = next(name.partition(",")[0] for name in names if "jit_1x1" in name)
    return f"{kernel},order=NHWC,batch=all,threads=1"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels", [1, 3, 15, 20])
def test_the_overrunning_kernel_is_neither_offered_nor_built(channels, order, dtype):
    x, w = (8, channels, 128, 128), (64, channels, 1, 1)
    posed = OVERRUN._replace(x=x, w=w, order=order, dtype=dtype).problem
    assert not [name for name in offered(posed) if "jit_1x1" in name]
    with pytest.raises(UnsupportedError, match="writes past its scratchpad"):
        backends.host().build(posed, one_by_one_kernel())


@pytest.mark.parametrize(("dtype", "deterministic"), [("float32", False), ("bfloat16", True)])
def test_the_overrun_s_problem_is_right(dtype, deterministic):
    case = OVERRUN._replace(dtype=dtype)
    with ct.settings(deterministic=deterministic):
        assert_close(case.run(Cpu())[1], case.expected())


def test_a_released_cache_that_names_the_overrunning_kernel_hits_and_is_right(tmp_path):
    shutil.copy(RELEASED_CACHE, tmp_path)
    (entry,) = Store(tmp_path).entries()
    assert "jit_1x1" in ct.choose(entry.searches[0].measurements).algorithm
    code = """
        from pathlib import Path
        from convtune.cache.store import Store
        from tests.backends.cpu.onednn.support import OVERRUN
        from tests.devices import Cpu
        from tests.support import assert_close
        store = Store(Path(sys.argv[1]))
        (entry,) = store.entries()
        store.put(entry._replace(environment=tuple(sorted(ct.backends.host().environment.items()))))
        with ct.settings(cache_dir=sys.argv[1], on_miss="error"):
            plan, found = OVERRUN.run(Cpu())
        assert_close(found, OVERRUN.expected())
        print(plan.source, plan.algorithm)
    """
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    source, algorithm = python(code, tmp_path, env=one_thread, cwd=ROOT).split()
    assert source == "cache"
    assert "jit_1x1" not in algorithm


def test_verification_would_see_the_overrun_without_the_errata():
    code = """
        from convtune.backends.cpu.onednn import errata
        from convtune.tuning.verify.trial import Trial
        from tests.backends.cpu.onednn.support import OVERRUN
        errata.known_fault = lambda *_: None
        host = ct.backends.host()
        faulty = host.build(OVERRUN.problem, sys.argv[1])
        print(Trial(host, OVERRUN.problem, faulty.workspace).fault(faulty))
    """
    assert python(code, one_by_one_kernel(), cwd=ROOT).strip() == "wrote outside its workspace"


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_a_volume_as_shallow_as_its_kernel(order):
    """The stem of a 3-D ResNet, on a short clip."""
    geometry = Geometry.plain(3, 3, 2)
    case = Case("backward_filter", (2, 3, 7, 8, 8), (32, 3, 7, 7, 7), geometry, order=order)
    assert not [name for name in offered(case.problem) if "jit:avx512" in name]
    with pytest.raises(UnsupportedError, match="reads past x"):
        backends.host().build(case.problem, "onednn:jit:avx512_core,order=any,batch=all,threads=1")
    assert_close(case.run(Cpu())[1], case.expected())


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("far", [2**30, 2**32 + 1])
def test_what_overflows_32_bits_is_not_offered(pass_, far):
    near = problem(pass_, (2, 16, 9, 9), (16, 16, 9, 9), padding=4)
    dilated = near._replace(dilation=(far, far), padding=((4 * far, 4 * far),) * 2)
    assert offered(near)
    assert offered(dilated) == offered(near._replace(stride=(far, 1))) == []


@pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")
@pytest.mark.parametrize(
    ("cpu_runtime", "gpu_runtime", "usable"),
    [(2, 0, True), (4, 0, False), (8, 0, False), (512, 512, False), (2, 512, False)],
    ids=["OpenMP", "TBB", "thread pool", "SYCL", "OpenMP with SYCL"],
)
def test_a_build_for_another_runtime_is_passed_over(
    tmp_path, monkeypatch, cpu_runtime, gpu_runtime, usable
):
    """The stand-in tells its own version, and has every other function from the real library."""
    real, stand_in = library.load().native._name, str(tmp_path / "other.so")
    source = f"""
        static struct {{ int release[3]; char* commit; unsigned cpu, gpu; }} version =
            {{ {{3, 99, 0}}, "", {cpu_runtime}, {gpu_runtime} }};
        void* dnnl_version(void) {{ return &version; }}
    """
    linked = ["-Wl,--no-as-needed", real if os.path.isabs(real) else f"-l:{real}"]
    command = ["gcc", "-shared", "-fPIC", "-o", stand_in, *linked, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setattr(library, "_places", lambda: iter([stand_in, real]))
    assert library.load.__wrapped__().native._name == (stand_in if usable else real)


def test_the_bfloat16_kernel_with_wrong_strided_gradients_is_not_built():
    case = Case("backward_filter", (1, 20, 3), (7, 20, 9), Geometry.plain(1, 3, 5), "bfloat16")
    name = "onednn:jit_bf16:avx512_core_bf16,order=NHWC,batch=all,threads=1,dtype=bfloat16"
    with pytest.raises(UnsupportedError, match="wrong gradient"):
        backends.host().build(case.problem, name)


@pytest.mark.parametrize(("pass_", "w"), [("forward", (8, 3, 3)), ("backward_data", (6, 4, 3))])
def test_bfloat16_kernels_get_no_odd_number_of_channels(pass_, w):
    posed = problem(pass_, (1, 2 * w[1], 9), w, dtype="bfloat16", groups=2)
    name = "onednn:brgconv:avx512_core_bf16,order=NHWC,batch=all,threads=1,dtype=bfloat16"
    with pytest.raises(UnsupportedError, match="spreads its NaN"):
        backends.host().build(posed, name)


def test_a_candidate_keeps_its_own_kernel_after_others_have_run():
    backend, posed = backends.host(), problem("forward", (1, 1, 5, 7), (16, 1, 1, 1), order="NHWC")
    trial = Trial(backend, posed, 2**20)
    for early in [backend.build(posed, name) for name in offered(posed)]:
        assert trial.fault(backend.build(posed, early.name)) is None
        assert trial.fault(early) is None
