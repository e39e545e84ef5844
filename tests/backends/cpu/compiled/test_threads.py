"""The compiled kernels' threads, which are libgomp's or else a pool of their own."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from convtune.backends.cpu.compiled import library
from tests.backends.cpu.compiled.cases import WIDE
from tests.backends.cpu.support import needs_kernels
from tests.devices import Cpu
from tests.support import ROOT, Case, needs_posix, python

pytestmark = needs_kernels


def test_a_team_smaller_than_was_asked_for_gives_the_same_bits():
    code = """
        import zlib
        from convtune.core.problem import PASSES
        from tests.backends.cpu.compiled.cases import WIDE
        from tests.backends.cpu.support import names_for
        from tests.devices import Cpu
        from tests.support import Case

        ct.backends.host().threads = 6
        for case in (Case(pass_, *WIDE["3-D"]) for pass_ in PASSES):
            for name in names_for(case):
                print(zlib.crc32(case.run(Cpu(), name)[1].tobytes()))
    """
    few, enough = (python(code, cwd=ROOT, env=os.environ | {"OMP_THREAD_LIMIT": n}) for n in "16")
    assert few == enough and len(few.split()) >= 48


def test_threads_repeat_their_bits(each_build):
    case = Case("backward_filter", *WIDE["few channels"])
    name = "native:winograd4,tile=32,threads=3x2,filter=whole"
    results = [case.run(Cpu(), name)[1] for _ in range(3)]
    assert all(np.array_equal(results[0], other) for other in results[1:])


def test_callers_that_run_at_once_get_the_same_bits(each_build):
    case = Case("forward", *WIDE["strided"])
    names = [f"native:direct,tile=20,threads={count}x1,filter=whole" for count in (2, 3, 6)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda name: case.run(Cpu(), name)[1], names * 12))
    assert all(np.array_equal(results[0], other) for other in results[1:])


@pytest.mark.skipif(sys.platform != "linux", reason="lists the threads in /proc")
@pytest.mark.parametrize("name", ["native:direct,{},filter=panel", "im2col:{}"])
def test_layers_with_fewer_threads_leave_the_pool_as_it_is(name):
    code = """
        import os
        ct.configure(threads=6)
        x, w = np.ones((6, 8, 20, 20), "float32"), np.ones((8, 8, 3, 3), "float32")
        names = [sys.argv[1].format(f"tile=99,threads={count}x1") for count in (2, 6)]
        for name in names * 3:
            ct.plan_forward(x, w, algorithm=name)(x, w)
            print(*sorted(os.listdir("/proc/self/task")))
    """
    assert len(set(python(code, name).splitlines()[1:])) == 1


@needs_posix
def test_a_forked_child_does_not_hang_without_onednn():
    code = """
        import os, signal, warnings
        from convtune.backends.cpu.onednn import library
        library._places = lambda: iter([])
        warnings.simplefilter("ignore", DeprecationWarning)
        ct.backends.host().threads = 2
        x, w = np.ones((4, 16, 20, 20), "float32"), np.ones((32, 16, 3, 3), "float32")
        plan = ct.plan_forward(x, w, algorithm="native:direct,tile=99,threads=2x1,filter=whole")
        plan(x, w)
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        signal.alarm(60)
        print(int(plan(x, w).max()), flush=True)
    """
    assert python(code).split() == ["144"]


@pytest.mark.skipif(sys.platform != "linux", reason="it moves threads between cores")
def test_threads_that_share_a_core_leave_libgomps_spinning_for_the_own_pool():
    if not library.extension.OPENMP or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs libgomp and two cores")
    code = """
        import os
        x, w = np.ones((2, 16, 20, 20), "f"), np.ones((16, 16, 3, 3), "f")
        ct.configure(threads=2)
        plan = ct.plan_forward(x, w, algorithm="native:direct,tile=64,threads=2x1,filter=whole")
        plan(x, w)
        before, core = os.listdir("/proc/self/task"), min(os.sched_getaffinity(0))
        for thread in before:
            os.sched_setaffinity(int(thread), [core])
        print(all((plan(x, w) == 144).all() for _ in range(20)))
        print(len(os.listdir("/proc/self/task")) - len(before))
    """
    assert python(code).split() == ["True", "1"]


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer needs more")
@pytest.mark.parametrize("method", ["direct", "winograd4"])
def test_the_kernels_fit_a_small_stack(method):
    code = f"""
        x, w = np.ones((2, 32, 20, 20), "f"), np.ones((32, 32, 3, 3), "f")
        ct.configure(threads=2)
        plan = ct.plan_forward(x, w, algorithm="native:{method},tile=64,threads=2x1,filter=whole")
        print(int(plan(x, w).max()))
    """
    assert python(code, env=os.environ | {"OMP_STACKSIZE": "32K"}).split() == ["288"]
