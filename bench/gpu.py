"""Everything that needs a real GPU, in under ten minutes: ``python -m bench.gpu``.

Each step is a process of its own, so that a crash costs little. The steps share one scratch cache,
so a kernel that one has compiled serves the others. This module needs only Python itself.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from bench import OUT_OF_TIME

ROOT = Path(__file__).parent.parent
LIMIT = 560  # seconds, which leaves some of ten minutes for installing wheels
GRACE = 15.0  # seconds from the interrupt to the kill; xdist waits 10 for a worker that hangs
TEST_PACKAGES = ("pytest", "pytest-timeout", "pytest-xdist")
_WINDING_UP = 14  # seconds for a benchmark's imports, and for the case that is under way
_SUMMARY_CHARACTERS = 10_500  # some hosts return only the last 12,000 of a command's output
_MOST_WORKERS = 12  # each holds a CUDA context, of up to about 1 GiB


class Step(NamedTuple):
    name: str
    arguments: tuple[object, ...]  # of ``python -m``
    share: float  # of the time, against the other steps' shares
    benchmark: bool = False  # it takes ``--seconds`` and ``--output``
    saved_as: str | None = None  # a file for its standard output
    variables: tuple[tuple[str, str], ...] = ()

    def command(self, seconds: float, folder: Path) -> list[str]:
        budget = max(seconds - _WINDING_UP, seconds / 2)
        options = ["--seconds", f"{budget:.0f}", "--output", str(folder / f"{self.name}.json")]
        return [sys.executable, "-m", *map(str, self.arguments), *options * self.benchmark]


def tests(folder: Path, *more: object, seconds_each: int = 90) -> Step:
    """Return the step that runs the tests marked gpu. xdist replaces a worker that dies."""
    arguments = (
        *("pytest", "-m", "gpu", "-v", "--tb=short", f"--junitxml={folder / 'tests.xml'}"),
        *("-p", "xdist.plugin", "-p", "pytest_timeout", "-p", "tests.gpu_workers"),
        *("-n", min(_MOST_WORKERS, len(os.sched_getaffinity(0))), "--maxschedchunk=1"),
        *("--max-worker-restart=1000", "--continue-on-collection-errors"),
        # A signal would not end a call that hangs in the driver.
        *(f"--timeout={seconds_each}", "--timeout-method=thread"),
        *("-o", f"faulthandler_timeout={seconds_each - 1}"),  # prints where it hangs
        *("-W", "default"),  # a warning from another version of a library must not fail every test
        *("-p", "no:cacheprovider", "--ignore=tests/torch/test_resnet.py"),  # it downloads a model
    )
    variables = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "2",  # or each process would start a thread for every core
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX would take most of the GPU's memory
    }
    return Step("tests", (*arguments, *more), 155, variables=tuple(variables.items()))


def steps(device: str, cache: Path, folder: Path, workloads: list[Path]) -> list[Step]:
    """Shares are about seconds. The first three steps must finish, and should leave some over."""

    def benchmark(name: str, share: int, *arguments: object) -> Step:
        return Step(name, (f"bench.{name}", *arguments, "--device", device), share, benchmark=True)

    def models(name: str, share: int, second_case: str, *sides: str) -> Step:
        options = ("--cases", "resnet50_batch32_bfloat16", second_case, "--sides", *sides)
        return benchmark("whole_models", share, *options, *cached)._replace(name=name)

    cached = ("--cache-dir", cache)
    return [
        Step("device", ("convtune", "doctor", "--device-json", device), 40, saved_as="device.json"),
        Step("doctor", ("convtune", "doctor"), 60),
        benchmark("main_job", 195, *cached),
        tests(folder),
        benchmark("candidates", 50, *cached),
        benchmark("candidates", 50, "--eight-bits", *cached)._replace(name="eight_bits"),
        benchmark("targets", 80, *workloads, *cached),
        models("models", 60, "resnet50_bfloat16", "optimize", "pytorch"),
        models("inductor", 70, "resnet50_bfloat16", "optimize", "inductor"),
        models("converted", 40, "resnet50_batch32_training", "convert", "pytorch"),
        benchmark("convolution", 50, "--layout", "NHWC", "--dtype", "bfloat16", *cached),
        benchmark("linalg", 30),
    ]


def environment(cache: Path) -> dict[str, str]:
    """The checkout is on the path, so convtune need not be installed."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("CONVTUNE_")}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    ours = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTHONPATH": path}
    return inherited | ours | {"CONVTUNE_CACHE_DIR": str(cache)}


def missing_packages() -> list[str]:
    """Return the absent packages' names. Of the CUDA extras, the more complete one counts."""

    def absent(requirements: list[str]) -> list[str]:
        names = (re.split(r"[^\w.-]", requirement)[0] for requirement in requirements)
        return [name for name in names if not any(metadata.distributions(name=name))]

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    cuda = min(absent(extras["cu13"]), absent(extras["cu12"]), key=len)
    return [*absent(project["dependencies"]), *cuda, *absent([*extras["torch"], *TEST_PACKAGES])]


def run(step: Step, seconds: float, folder: Path, scratch: Path) -> str:
    """Run a step and return its verdict. One that overruns is interrupted, and then killed."""
    log = folder / "log.txt"
    saved = (folder / step.saved_as).open("w") if step.saved_as else log.open("a")
    with saved as output, log.open("a") as errors:
        process = subprocess.Popen(
            step.command(seconds, scratch),
            cwd=ROOT,
            env=environment(scratch / "cache") | dict(step.variables),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            process_group=0,
        )
    try:
        status = process.wait(seconds)
        return {0: "passed", OUT_OF_TIME: "out of time"}.get(status, f"failed with {status}")
    except subprocess.TimeoutExpired:
        return "out of time"
    except KeyboardInterrupt:
        return "interrupted"
    finally:
        # Signal the whole group, which includes what a finished step has left behind.
        for number, patience in ((signal.SIGINT, GRACE), (signal.SIGKILL, 0.5)):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(patience)


def run_all(todo: list[Step], limit: float, folder: Path, scratch: Path) -> dict[str, str]:
    """Give each step its share of the time that is left, and return the verdicts."""
    deadline, log = time.monotonic() + limit - GRACE, folder / "log.txt"
    verdicts, figures = {step.name: "not run" for step in todo}, {}
    folder.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    for index, step in enumerate(todo):
        seconds = (deadline - time.monotonic()) * step.share / sum(s.share for s in todo[index:])
        if seconds > 0:
            with log.open("a") as file:
                for stream in (file, sys.stdout):
                    print(f"\n== {step.name}, for at most {seconds:.0f} s", file=stream, flush=True)
            verdicts[step.name] = run(step, seconds, folder, scratch)
        with suppress(FileNotFoundError, json.JSONDecodeError):  # it may have ended too early
            figures[step.name] = json.loads((scratch / f"{step.name}.json").read_text())
        for name, value in (("summary.json", verdicts), ("results.json", figures)):
            (folder / name).write_text(json.dumps(value, indent=1))
        if verdicts[step.name] == "interrupted":
            break
    return verdicts


def summary(verdicts: dict[str, str], log: str) -> str:
    """Return every step's verdict, and the end of its part of the log."""
    _, *parts = re.split(r"\n== (\w+), for at most \d+ s\n", log)
    outputs = dict(zip(parts[::2], parts[1::2], strict=True))
    room = _SUMMARY_CHARACTERS // len(verdicts)
    return "\n".join(
        f"== {name}: {verdict}\n{outputs.get(name, '').strip()[-room:]}"
        for name, verdict in verdicts.items()
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "bench" / "out", help="a folder")
    parser.add_argument(
        "--only", nargs="+", metavar="WORD", help="run the steps whose names have one of these"
    )
    parser.add_argument(
        "--workloads", nargs="+", type=Path, default=[], help="for the targets, beside configs/"
    )
    parser.add_argument("--seconds", type=float, default=LIMIT, help="for all steps together")
    options = parser.parse_args()
    if missing := missing_packages():
        print(f"bench.gpu needs packages that are not installed: {' '.join(missing)}")
        return 1
    # The steps are in other process groups, which a signal to this one would leave running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        cache, folder = Path(scratch, "cache"), options.output.resolve()
        every = steps("cuda:0", cache, folder, [path.resolve() for path in options.workloads])
        todo = [step for step in every if any(word in step.name for word in options.only or [""])]
        if not todo:
            parser.error(f"--only matches none of {', '.join(step.name for step in every)}")
        verdicts = run_all(todo, options.seconds, folder, Path(scratch))
    log = folder / "log.txt"
    print(f"\nSummary. All of the output is in {log}.")
    print(summary(verdicts, log.read_text(errors="replace")))
    return int(set(verdicts.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
