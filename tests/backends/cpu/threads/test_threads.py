"""The number of CPU threads follows the program, and the pool survives interrupts and exits."""

import gc
import json
import os
import signal
import sys
import threading
import time
from collections import Counter, deque
from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import convtune as ct
from convtune import backends
from convtune.backends.cpu import CpuBackend, cgroups, machine, threads
from convtune.backends.cpu.threads import openmp
from convtune.backends.cpu.threads.blas import BLAS
from convtune.warming.attempt import Action
from convtune.warming.server import Server, WorkRequest
from tests.support import NEVER, problem, python, random

CORES = threads.automatic_count()
several_cores = pytest.mark.skipif(CORES < 2, reason="needs two cores")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
X, W = random((2, 8, 12, 12)), random((8, 8, 3, 3))
COUNT = "print(ct.backends.host().threads)"


@pytest.fixture(params=["OpenMP's threads", "Python's threads"])
def either_pool(request, monkeypatch):
    if request.param == "Python's threads":
        monkeypatch.setattr(openmp, "available", lambda: False)
    elif not openmp.available():
        pytest.skip("needs the compiled kernels or oneDNN")


@pytest.fixture
def counts(monkeypatch):
    """The thread count of each back end that is asked for candidates, with nothing timed."""
    seen, candidates = [], CpuBackend.candidates

    def noting(backend, *arguments):
        seen.append(backend.threads)
        return candidates(backend, *arguments)

    monkeypatch.setattr(CpuBackend, "candidates", noting)
    ct.configure(on_miss="heuristic")
    return seen


def blas_threads():
    return {info["num_threads"] for info in threadpool_info() if info["filepath"] in BLAS.found}


def test_each_count_has_its_own_entries_and_a_change_holds_from_the_next_call(tmp_path):
    ct.configure(effort="quick")
    before, results = ct.stats().tuned, []
    for count in (1, 3, 1, 3):
        with ct.settings(threads=count):
            results.append(ct.conv_forward(X, W))
    assert ct.stats().tuned - before == 2
    np.testing.assert_allclose(results[0], results[1], atol=1e-4)
    ct.cache.export(tmp_path / "all.jsonl")
    lines = map(json.loads, (tmp_path / "all.jsonl").read_text().splitlines()[1:])
    assert sorted(line["environment"]["threads"] for line in lines) == ["1", "3"]


def test_a_worker_tunes_for_the_count_of_each_request():
    server, layer = Server("cpu"), problem("forward", (1, 2, 8), (2, 2, 3))
    for count in (1, 3):
        settings = ct.config.current()._replace(threads=count, effort="quick")
        reply = server.serve(WorkRequest(layer, settings, Action.TUNE, []))
        assert dict(reply.entry.environment)["threads"] == str(count)


@several_cores
@pytest.mark.parametrize("api", [None, "blas", "openmp"])
def test_threadpoolctl_limits_a_call(counts, api):
    if api == "openmp" and not openmp.available():
        pytest.skip("needs the compiled kernels or oneDNN")
    with threadpool_limits(1, api):
        ct.conv_forward(X, W)
        assert set(counts) == {1}
        with ct.settings(threads=3):
            assert backends.host().threads == 3
    ct.conv_forward(X, W)
    assert counts[-1] == CORES


@several_cores
@linux
def test_under_a_limit_set_before_the_first_call_one_thread_works():
    code = """
        import os, threadpoolctl
        x, w = np.ones((4, 32, 40, 40), "float32"), np.ones((32, 32, 3, 3), "float32")
        tasks = len(os.listdir("/proc/self/task"))
        with threadpoolctl.threadpool_limits(1), ct.settings(effort="quick"):
            ct.conv_forward(x, w)
            print(ct.backends.host().threads, len(os.listdir("/proc/self/task")) - tasks)
        print(ct.backends.host().threads)
    """
    assert python(code).split() == ["1", "0", str(CORES)]


@several_cores
@linux
def test_a_change_of_affinity_is_followed():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert backends.host().threads == 1
    finally:
        os.sched_setaffinity(0, cores)
    assert backends.host().threads == CORES


@several_cores
@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("OMP_NUM_THREADS=1", 1),
        ("OMP_THREAD_LIMIT=1", 1),
        ("OMP_MAX_ACTIVE_LEVELS=0", 1 if openmp.available() else CORES),
        ("OMP_PROC_BIND=close", CORES),
        ("OPENBLAS_NUM_THREADS=1", CORES),  # as in earlier versions, whose caches must hit
        ("CONVTUNE_THREADS=5", 5),
    ],
)
def test_variables(variable, expected):
    environment = os.environ | dict([variable.split("=")])
    assert python(f"{COUNT}\n{COUNT}", env=environment).split() == [str(expected)] * 2


@several_cores
def test_our_own_hold_on_blas_is_not_taken_for_the_programs():
    seen = []
    threads.run_together([lambda: seen.append((blas_threads(), threads.automatic_count()))])
    assert seen == [({1}, CORES)]


@several_cores
def test_blas_is_restored_by_another_thread_than_the_one_that_limited_it():
    before, inside, may_leave = blas_threads(), threading.Event(), threading.Event()
    last = threading.Thread(target=BLAS.limited, args=(1, lambda: (inside.set(), may_leave.wait())))
    BLAS.limited(1, lambda: (last.start(), inside.wait()))
    during = blas_threads()
    may_leave.set()
    last.join()
    assert (during, blas_threads(), threads.automatic_count()) == ({1}, before, CORES)


@several_cores
def test_a_plan_keeps_within_a_lower_limit_without_a_search(counts):
    plan, expected = ct.plan_forward(X, W), ct.conv_forward(X, W)
    with ct.settings(threads=CORES):
        given = ct.plan_forward(X, W)
    searches = ct.stats().tuned
    counts.clear()
    with threadpool_limits(1), ct.settings(on_miss="tune"):
        given(X, W)
        assert not counts
        np.testing.assert_allclose(plan(X, W), expected, atol=1e-4)
    assert set(counts) == {1} and ct.stats().tuned == searches


@several_cores
@pytest.mark.parametrize("name", ["matmul", "inv", "lu_factor"])
def test_linear_algebra_holds_blas_to_the_count(monkeypatch, name):
    seen, limited, a = [], BLAS.limited, random((100, 100))
    function = partial(ct.matmul, a) if name == "matmul" else getattr(ct.linalg, name)

    def noting(count, work):
        return limited(count, lambda: (seen.append(blas_threads()), work())[1])

    function(a)
    before = blas_threads()
    monkeypatch.setattr(BLAS, "limited", noting)
    with ct.settings(threads=1):
        function(a)
    assert seen == [{1}] and blas_threads() == before


CONTAINERS = {
    "version 2, nested": (
        "0::/pods/a/b",
        {
            "pods/cpu.max": "800000 100000",
            "pods/a/cpu.max": "250000 100000",
            "pods/a/b/cpu.max": "max 100000",
            "pods/other/cpu.max": "1000 100000",
            "pods/memory.max": "9000",
            "pods/memory.current": "8500",
            "pods/memory.stat": "anon 8200\nactive_file 100\ninactive_file 200",
            "pods/a/memory.max": "max",
            "pods/a/b/memory.max": "5000",
            "pods/a/b/memory.current": "1000",
            "pods/a/b/memory.stat": "anon 1000",
        },
    ),
    "version 1": (
        "5:cpuset:/\n4:memory:/job/step\n3:cpu,cpuacct:/job\n0::/",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "-1",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "cpu,cpuacct/job/cpu.cfs_quota_us": "150000",
            "cpu,cpuacct/job/cpu.cfs_period_us": "50000",
            "memory/job/memory.limit_in_bytes": "5000",
            "memory/job/memory.usage_in_bytes": "4500",
            "memory/job/memory.stat": "inactive_file 7\ntotal_inactive_file 300",
            "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
        },
    ),
    "version 1, with only the container's part mounted": (
        "4:memory:/docker/abc/inner\n3:cpu,cpuacct:/docker/abc",
        {
            "cpu/cpu.cfs_quota_us": "300000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/inner/memory.limit_in_bytes": "5000",
            "memory/inner/memory.usage_in_bytes": "4200",
            "memory/inner/memory.stat": "",
        },
    ),
}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A function that puts this process, with 64 cores, under stand-ins for the system's files."""

    def enter(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text and text + "\n")
        threads._limits.cache_clear()

    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(openmp, "query", lambda name: lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    yield enter
    threads._limits.cache_clear()


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_least_limit_along_the_processs_own_path_counts(container, name):
    container(*CONTAINERS[name])
    backend = CpuBackend(threads.automatic_count())
    assert (backend.threads, backend.total_memory, machine.available_memory()) == (3, 5000, 800)
    backend.require_memory(800)
    with pytest.raises(MemoryError):
        backend.require_memory(801)


@pytest.mark.parametrize("membership", ["", "nonsense", "0::/../../elsewhere"])
def test_files_that_say_nothing_set_no_limit(container, membership):
    container(membership, {"cpu.max": "5 0", "memory.max": "", "elsewhere/memory.max": "max"})
    assert threads.automatic_count() == 64 and machine.total_memory() > 2**27


def test_each_job_runs_once(either_pool):
    done = []
    with ct.settings(threads=3):
        threads.run_together([partial(done.append, number) for number in range(24)])
    assert Counter(done) == Counter(range(24))


def test_many_threads_take_each_job_from_one_queue_once():
    done = []
    waiting = deque(partial(done.append, number) for number in range(20_000))
    takers = [threading.Thread(target=threads._drain, args=(waiting,)) for _ in range(4)]
    for thread in takers:
        thread.start()
    for thread in takers:
        thread.join()
    assert sorted(done) == list(range(20_000))


@linux
def test_an_interrupt_at_any_moment_is_raised_and_leaves_blas_and_numpy_as_they_were(either_pool):
    ct.configure(threads=2)
    plan = ct.plan_forward(X, W, algorithm="im2col:tile=100,threads=2x1")
    expected, state, sent = plan(X, W), (blas_threads(), np.geterr(), np.getbufsize()), []

    def interrupt(*_):
        sent.append(True)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    gc.disable()  # Hypothesis has a callback in the collector, where an interrupt would be lost
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 400):
            sent.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while not sent:
                    plan(X, W)
            except KeyboardInterrupt:
                assert not BLAS.holds and not any(found.saved for found in BLAS.found.values())
            else:
                pytest.fail("an interrupt was swallowed")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        gc.enable()
    assert (blas_threads(), np.geterr(), np.getbufsize()) == state
    assert np.array_equal(plan(X, W), expected)


def test_no_job_is_still_running_when_an_error_is_raised(either_pool):
    started, ended = threading.Event(), []

    def slow():
        started.set()
        time.sleep(0.05)
        ended.append(True)

    def failing():
        started.wait(NEVER)
        raise KeyboardInterrupt

    with ct.settings(threads=2), pytest.raises(KeyboardInterrupt):
        threads.run_together([failing, slow])
    assert ended


@linux
@pytest.mark.parametrize("state", ["used", "unused", "refused"])
def test_convolutions_run_while_a_forked_child_exits(state):
    code = """
        import atexit, os, signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        ct.configure(threads=2)
        x, w = np.ones((4, 16, 20, 20), "float32"), np.ones((32, 16, 3, 3), "float32")
        problem = ct.plan_forward(x, w, algorithm="im2col")._call.problem
        names = {c.name.partition(":")[0]: c.name
                 for c in reversed(list(ct.backends.host().candidates(problem, "normal", 2**40)))}
        plans = [ct.plan_forward(x, w, algorithm=name) for name in names.values()]
        plans.append(ct.plan_forward(x, w, algorithm="im2col:tile=99,threads=2x1"))

        class Late:
            def __call__(self, plans=plans, x=x, w=w, write=os.write):
                write(1, b"%d\\n" % all(abs(plan(x, w) - 144).max() < 0.01 for plan in plans))
            __del__ = __call__

        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        [plan(x, w) for plan in plans]
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        signal.alarm(60)
        if sys.argv[1] == "used":
            [plan(x, w) for plan in plans]
        if sys.argv[1] == "refused":  # as Python 3.12 does in an atexit handler
            threading.Thread.start = refuse
        atexit.register(Late.__call__, None)
        sys.modules["late"] = Late()  # deleted once no other thread can run
    """
    assert python(code, state).split() == ["1", "1"]
