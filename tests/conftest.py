import ctypes
import os
import random
import sys
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

import convtune as ct
from convtune import backends, config
from convtune.backends.cpu.compiled import library
from convtune.backends.cuda.cudnn.binding import load_library
from convtune.cache import shared, store, tiers
from convtune.core import notices
from convtune.tuning import announcements, run_queue
from convtune.tuning.tuner import tuner
from tests import devices, engines
from tests.emulation.kernels import COMPILER
from tests.places import lending, place, torch_gpu  # noqa: F401
from tests.support import NEVER

with suppress(ModuleNotFoundError):  # the tests marked gpu run without it
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=60,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


# No test, and no process that a test starts, sees the scheduler's real figures: to them the machine
# is quiet. The tests of busy machines replay figures, through tests/tuning/scheduler.py.
os.environ[run_queue.TASKS_VARIABLE] = os.devnull
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # PyTorch's exporter may import ONNX Runtime too


def pytest_addoption(parser):
    parser.addoption("--require-cudnn", action="store_true", help="fail, not skip, without cuDNN")
    parser.addoption(
        "--require-driver", action="store_true", help="fail, not skip, without libcuda.so.1"
    )


def pytest_configure():
    """Tests run side by side and start many processes, so idle threads must sleep, not spin."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # its shortest spin: 2**4 cycles


def pytest_terminal_summary(terminalreporter):
    """Say why tests were skipped, in one line for each reason."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section("why tests or whole files were skipped")
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:>5} {reason}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """``pytest -m gpu`` skips the modules that need a package of the test extra."""
    report = yield
    if report.failed and collector.config.getoption("markexpr") == "gpu":
        reason = str(report.longrepr).splitlines()[-1]
        if "ModuleNotFoundError" in reason:
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, reason)
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and len(ct.devices()) < 2:
        pytest.fail("the tests marked gpu need one; 'convtune doctor' says why there is none")
    if item.get_closest_marker("cudnn"):
        stop = pytest.fail if item.config.getoption("--require-cudnn") else pytest.skip
        try:
            load_library()
        except ct.DeviceError as error:
            stop(str(error))
        if COMPILER is None:
            stop("the emulated GPU needs g++ or clang++")
    if item.get_closest_marker("compiled"):
        stop = pytest.fail if item.config.getoption("--require-driver") else pytest.skip
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            stop(f"cuDNN compiles engines only with NVIDIA's driver library ({error})")


def _restart():
    tiers.opened.reset()
    tuner.reset()
    notices._given.clear()


@pytest.fixture
def restart():
    """A function that forgets all that a new process would not know."""
    return _restart


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Every test, and every process that it starts, has an empty cache of its own."""
    for name in [name for name in os.environ if name.startswith("CONVTUNE_")]:
        monkeypatch.delenv(name)
    folder = tmp_path / "cache"
    monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default"))
    monkeypatch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA", str(tmp_path / "default"))
    monkeypatch.setattr(config, "_configured", {})
    monkeypatch.setattr(config, "_process", None)
    _restart()
    # A back end that was made while a test hid some kernels would name those for ever.
    for threads, host in list(backends._hosts.items()):
        if host.environment["kernels"] != (library.instructions() or "none"):
            del backends._hosts[threads]
    yield folder
    _restart()


@pytest.fixture(autouse=True)
def nothing_by_chance(monkeypatch):
    """A slow disk or a stall runs out no wait and brings no notice, and all draws repeat."""
    monkeypatch.setattr(store, "LOCK_WAIT", NEVER)
    monkeypatch.setattr(shared, "SOURCE_WAIT", NEVER)
    monkeypatch.setattr(announcements, "time", SimpleNamespace(monotonic=float))
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def quick_searches(cache_dir, monkeypatch):
    """For tests that tune, here or in another process, but whose subject is not the search."""
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")


@pytest.fixture(autouse=True)
def watch_engines(request, monkeypatch):
    """On a real GPU, what a comparison allows depends on the engines that ran."""
    if request.node.get_closest_marker("gpu"):
        engines.watch(monkeypatch)


@pytest.fixture
def emulate(monkeypatch):
    """A function that gives this process emulated GPUs of the named models."""

    def install(*models, **options):
        emulated = devices.Emulated(*models, **options)
        monkeypatch.setattr(backends, "_gpus", emulated.gpus)
        return emulated

    return install


@pytest.fixture
def gpu(emulate):
    return emulate("h100")


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("emulated", marks=pytest.mark.cudnn),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def device(request):
    if request.param == "emulated":
        return request.getfixturevalue("gpu")
    return devices.Cpu() if request.param == "cpu" else devices.Real()
