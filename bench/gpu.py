"""Everything that needs a real GPU, in under eight minutes: ``python -m bench.gpu``.

The steps run in the order of what they tell, each in a process of its own, so that a crash
costs one step. Each writes to the output folder as it goes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

LIMIT = 470  # seconds
_ROOT = Path(__file__).parent.parent
_PYTEST = ("pytest", "-m", "gpu", "-q", "--tb=short", "--maxfail=40", "-p", "no:cacheprovider")
_EVERY_CANDIDATE = "tests/conformance/test_candidates.py"


class Step(NamedTuple):
    name: str
    arguments: tuple[str, ...]  # of ``python -m``
    seconds: float
    output: str = "log.txt"


def benchmark(name: str, folder: Path, seconds: int, *arguments: str) -> Step:
    """The last 15 seconds are for the imports, and for the case that is under way."""
    options = ("--device", "cuda:0", "--seconds", str(seconds - 15))
    output = ("--output", str(folder / f"{name}.json"))
    return Step(name, (f"bench.{name}", *arguments, *options, *output), seconds)


def steps(folder: Path, workloads: list[Path]) -> list[Step]:
    resnet = ("--batch", "32", "--layout", "NHWC")
    return [
        Step("device", ("convtune", "doctor", "--device-json", "cuda:0"), 30, "device.json"),
        Step("doctor", ("convtune", "doctor"), 20),
        Step("tests", (*_PYTEST, "--ignore", _EVERY_CANDIDATE), 105),
        benchmark("targets", folder, 110, *map(str, workloads)),
        Step("tests of every candidate", (*_PYTEST, _EVERY_CANDIDATE), 60),
        benchmark("models", folder, 65, *resnet, "--autocast"),
        benchmark("linalg", folder, 45),
        benchmark("convolution", folder, 35, *resnet, "--dtype", "bfloat16"),
    ]


def run(step: Step, folder: Path, seconds: float) -> str:
    command = [sys.executable, "-m", *step.arguments]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "CONVTUNE_CACHE_DIR": "off"}
    with (folder / "log.txt").open("a") as log:
        print(f"\n== {step.name}", file=log, flush=True)
        with (folder / step.output).open("a") as output:
            try:
                done = subprocess.run(
                    command, cwd=_ROOT, env=environment, stdout=output, stderr=log, timeout=seconds
                )
            except subprocess.TimeoutExpired:
                return "out of time"
    return "passed" if done.returncode == 0 else f"failed with {done.returncode}"


def run_all(todo: list[Step], folder: Path, limit: float) -> dict[str, str]:
    folder.mkdir(parents=True, exist_ok=True)
    for name in {step.output for step in todo} | {"log.txt"}:
        (folder / name).write_text("")
    deadline, outcomes = time.monotonic() + limit, {step.name: "not run" for step in todo}
    for step in todo:
        start = time.monotonic()
        if start < deadline:
            outcomes[step.name] = run(step, folder, min(step.seconds, deadline - start))
        (folder / "summary.json").write_text(json.dumps(outcomes, indent=1))
        print(f"{step.name}: {outcomes[step.name]} ({time.monotonic() - start:.0f} s)", flush=True)
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=_ROOT / "bench" / "out", help="a folder")
    parser.add_argument(
        "--only", nargs="+", metavar="WORD", help="run the steps whose names have one of these"
    )
    parser.add_argument(
        "--workloads", nargs="+", type=Path, default=[], help="for the targets, beside configs/"
    )
    options = parser.parse_args()
    folder = options.output.resolve()
    every = steps(folder, [path.resolve() for path in options.workloads])
    todo = [step for step in every if any(word in step.name for word in options.only or [""])]
    return int(set(run_all(todo, folder, LIMIT).values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
