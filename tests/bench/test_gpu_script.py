"""The script for a real GPU: its steps, its time limit and its processes, without a GPU."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench import OUT_OF_TIME, gpu
from bench.gpu import Step
from tests.required import hidden_modules, run_with_required_only
from tests.support import NEVER, ROOT


@pytest.fixture
def run_all(tmp_path, monkeypatch):
    """A function that runs steps, which may be modules in ``tmp_path``."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return lambda todo, limit: gpu.run_all(todo, limit, tmp_path / "out", tmp_path)


def step_of(folder, name, code, share=1, **options):
    (folder / f"{name}.py").write_text("import os, signal, sys, time\n" + textwrap.dedent(code))
    return Step(name, (name,), share, **options)


def test_it_goes_on_after_a_failure_and_keeps_few_files(run_all, tmp_path):
    writes = "open(sys.argv[4], 'w').write(sys.argv[2])"
    todo = [
        step_of(tmp_path, "crashes", "print('about to'); os.abort()", share=10),
        step_of(tmp_path, "describes", "print('a card')", saved_as="device.json"),
        step_of(tmp_path, "unfinished", f"sys.exit({OUT_OF_TIME})"),
        step_of(tmp_path, "measures", writes, benchmark=True),
    ]
    verdicts = run_all(todo, 1000)
    assert list(verdicts.values()) == ["failed with -6", "passed", "out of time", "passed"]
    saved = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert (json.loads(saved["summary.json"]), saved["device.json"]) == (verdicts, "a card\n")
    assert saved.keys() == {"log.txt", "summary.json", "results.json", "device.json"}
    # The last step has all the time that the others left.
    assert 900 < json.loads(saved["results.json"])["measures"] < 1000 - gpu.GRACE
    for text in (saved["log.txt"], gpu.summary(verdicts, saved["log.txt"])):
        assert "about to" in text and 'crashes.py", line 2' in text
    assert set(run_all(todo, 0).values()) == {"not run"}


def wait_until(holds):
    deadline = time.monotonic() + NEVER
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_step_is_interrupted_and_then_killed_with_its_children(run_all, tmp_path, monkeypatch):
    code = f"""
        signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted "))
        if not os.fork():
            os.write(1, b"%d " % os.getpid())
        for _ in range({400 * NEVER}):
            time.sleep(0.01)
    """
    waits, wait = [], subprocess.Popen.wait

    def words():
        return (tmp_path / "out" / "log.txt").read_text().rpartition("\n")[2].split()

    def timed_out(process, seconds):
        """Let the step's time run out once it is ready, and its grace once it has answered."""
        waits.append(seconds)
        if len(waits) > 2:
            return wait(process, NEVER)
        wait_until(lambda: len(words()) >= (1, 3)[len(waits) - 1])
        return wait(process, 0)

    monkeypatch.setattr(subprocess.Popen, "wait", timed_out)
    assert run_all([step_of(tmp_path, "stubborn", code)], 1000) == {"stubborn": "out of time"}
    assert 900 < waits[0] <= 1000 - gpu.GRACE and waits[1] == gpu.GRACE
    child, *said = words()
    assert said == ["interrupted"] * 2
    wait_until(lambda: not is_running(child))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_an_interrupt_of_the_script_ends_its_step_and_begins_no_other(
    run_all, tmp_path, monkeypatch
):
    first, wait = [], subprocess.Popen.wait

    def interrupted(process, seconds):
        if not first:
            first.append(process)
            raise KeyboardInterrupt
        return wait(process, seconds)

    monkeypatch.setattr(subprocess.Popen, "wait", interrupted)
    monkeypatch.setattr(gpu, "GRACE", 0.1)  # a job in the background ignores the interrupt
    todo = [step_of(tmp_path, "first", f"time.sleep({2 * NEVER})"), step_of(tmp_path, "second", "")]
    assert list(run_all(todo, 1000).values()) == ["interrupted", "not run"]
    assert wait(first[0], NEVER) != 0


def test_the_summary_fits_the_end_of_the_output_and_has_every_steps_last_line():
    log = "".join(
        f"\n== {n}, for at most 9 s\n" + "a line\n" * 10**n + f"last of {n}\n" for n in range(6)
    )
    summary = gpu.summary({str(n): "passed" for n in range(6)}, log)
    assert len(summary) <= 11_000
    assert all(f"== {n}: passed" in summary and f"last of {n}" in summary for n in range(6))


def test_the_steps_share_a_cache_and_take_further_workloads(tmp_path):
    every = gpu.steps("cuda:0", tmp_path, tmp_path / "out", [Path("more.csv")])
    found = {step.name: step.command(1, tmp_path / "out") for step in every}
    assert gpu.LIMIT < 600 and "more.csv" in found["targets"]
    assert gpu.environment(tmp_path)["CONVTUNE_CACHE_DIR"] == str(tmp_path)
    for name in ("candidates", "targets", "models", "inductor", "converted", "convolution"):
        assert str(tmp_path) in found[name]


@pytest.mark.parametrize("cuda", ["12", "13"])
def test_one_line_names_every_missing_package(tmp_path, cuda):
    present = "fsspec ml_dtypes numpy PyYAML requests rich scipy threadpoolctl torch cuda_bindings"
    for name in f"{present} cuda_pathfinder cupy_cuda{cuda}x".split():
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
    done = subprocess.run(
        [sys.executable, "-S", "-m", "bench.gpu", "--output", tmp_path / "out"],  # no site-packages
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr, (tmp_path / "out").exists()) == (1, "", False)
    assert done.stdout == (
        "bench.gpu needs packages that are not installed: charset-normalizer platformdirs "
        f"portalocker psutil typer urllib3 nvidia-cudnn-cu{cuda} nvmath-python pytest "
        "pytest-timeout pytest-xdist\n"
    )


def test_every_benchmark_starts_with_only_the_required_packages(tmp_path):
    """The tests of each benchmark run it to its end with the same packages."""
    pytest.importorskip("torch")
    assert {"hypothesis", "sqlitedict"} <= set(hidden_modules())
    every = gpu.steps("cpu", tmp_path / "cache", tmp_path, [])
    every = [step for step in every if step.name not in ("tests", "main_job")]  # tested below
    commands = {s.name: s.command(0, tmp_path)[2:] for s in every}
    code = """if True:
        import json, runpy, sys
        ends = {}
        for name, sys.argv in json.loads(sys.argv[1]).items():
            try:
                runpy.run_module(sys.argv[0], run_name="__main__")
            except SystemExit as end:
                ends[name] = end.code
        print(json.dumps(ends))
    """
    environment = gpu.environment(tmp_path / "cache")
    done = run_with_required_only("-c", code, json.dumps(commands), environment=environment)
    ends = json.loads(done.stdout.splitlines()[-1])
    assert ends.pop("device") and "cpu" in done.stderr  # only a GPU has a description
    assert not ends.pop("doctor"), done.stdout
    assert set(ends.values()) <= {0, OUT_OF_TIME} and len(ends) == len(every) - 2, done.stderr


def test_the_main_job_runs_with_only_the_required_packages(tmp_path):
    workload, figures = tmp_path / "layer.toml", tmp_path / "main_job.json"
    workload.write_text("[[conv]]\ninput = [4, 9, 9]\nfilters = 4\nkernel = 3\n")
    (step,) = (step for step in gpu.steps("cpu", tmp_path, tmp_path, []) if step.name == "main_job")
    command = [*step.command(300, tmp_path)[1:], "--workload", workload, "--batch", 1]
    run_with_required_only(*command, environment=gpu.environment(tmp_path))
    assert json.loads(figures.read_text())["problems"] == 3


def run_tests(step, folder):
    environment = gpu.environment(folder) | dict(step.variables)
    return run_with_required_only(
        *step.command(0, folder)[1:], environment=environment, check=False
    )


def test_every_gpu_test_is_collected_with_only_the_required_packages(tmp_path):
    pytest.importorskip("torch")
    done = run_tests(gpu.tests(tmp_path, "--collect-only", "--verbosity=-1"), tmp_path)
    assert done.returncode == 0 and done.stdout.count("::") > 800, done.stdout + done.stderr
    cases = ElementTree.parse(tmp_path / "tests.xml").iter("testcase")
    skipped = [case.get("name").replace(".", "/") + ".py" for case in cases]
    assert "tests/cache/test_store.py" in skipped
    collect = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "-q", *skipped]
    done = subprocess.run(collect, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED, done.stdout


FAULTY_TESTS = """
import os, time, warnings
import pytest
from convtune import backends
from convtune.errors import DeviceLostError

pytestmark = pytest.mark.gpu
patient = pytest.mark.timeout(600)  # so that a stall ends no test but the one that hangs

def lost():
    raise DeviceLostError("an illegal access")

@patient
def test_fails():
    assert 1 + 1 == 3

@patient
def test_loses_the_context():
    backends.host().require_alive = lost
    lost()

@patient
def test_crashes():
    os.abort()

def test_hangs():
    time.sleep(300)

@patient
def test_skips():
    pytest.skip()

@pytest.mark.parametrize("case", range(20))
@patient
def test_passes(case):
    warnings.warn("a library is old", DeprecationWarning)
    backends.host().require_alive()
    open(f"{__file__}.{case}", "x").close()
"""


def test_a_crash_a_hang_or_a_lost_context_costs_one_test(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu\nfilterwarnings = error\n")
    (tmp_path / "test_it.py").write_text(FAULTY_TESTS)
    (tmp_path / "test_broken.py").write_text("1 / 0")
    done = run_tests(gpu.tests(tmp_path, tmp_path, "-n", 2, seconds_each=3), tmp_path)
    assert done.returncode == 1 and " 20 passed, 1 skipped" in done.stdout, done.stdout
    failed = set(re.findall(r"^FAILED \S*::test_(\w+)", done.stdout, re.MULTILINE))
    assert failed == {"fails", "loses_the_context", "crashes", "hangs"}
    for words in ("in test_crashes", "in test_hangs", "DeprecationWarning: a library is old"):
        assert words in done.stdout + done.stderr
    for words in ("assert (1 + 1) == 3", "an illegal access", "ZeroDivisionError"):
        assert words in (tmp_path / "tests.xml").read_text()
