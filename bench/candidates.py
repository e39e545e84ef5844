"""Each candidate's notes, real error and times: ``python -m bench.candidates``.

The error is the worst of the tuner's sample of elements, against float64. The times are the
device's, with L2 cold, as the tuner takes them, and with L2 hot. ``--eight-bits`` runs frozen
layers of a quantized network instead, beside the same layer in bfloat16.
"""

import argparse
import itertools
import random
import sys
import time
from collections import defaultdict
from functools import partial
from statistics import median
from typing import Any

import convtune as ct
from bench.harness import Results, add_run_options, pick_device
from convtune import backends
from convtune.backends.base import Backend, Candidate
from convtune.core.dtypes import FP8
from convtune.core.problem import FORWARD, PASSES, Epilogue, Problem
from convtune.core.units import format_time
from convtune.errors import DeviceLostError, LaunchError, UnsupportedError
from convtune.tuning.verify.trial import Trial, error_bound

# Channels, size, filters, kernel and groups. cuDNN has its largest Winograd tiles for 5x5.
_LAYERS = {
    "3x3": (64, 28, 64, 3, 1),
    "5x5": (32, 28, 32, 5, 1),
    "1x1": (256, 14, 64, 1, 1),
    "depthwise": (96, 28, 96, 3, 96),
}
_FORMATS = (
    ("bfloat16", "NHWC", False),
    ("float32", "NCHW", False),
    ("float16", "NCHW", False),
    ("float32", "NHWC", True),
)
_WORK = [(pass_, Epilogue()) for pass_ in PASSES]
_WORK += [(FORWARD, Epilogue(bias=True, activation="silu"))]
_EIGHT_BITS = (("int8", "int8"), ("uint8", "uint8"), (FP8, FP8), ("int8", "int32"))
_WORKSPACE_LIMIT = 2**31
_REPEATS = 3

Row = dict[str, Any]


def problems(batch: int, has_tf32: bool) -> list[tuple[str, Problem]]:
    """They come shuffled, the same way each time, so a run cut short is still a fair sample."""
    listed = []
    for name, (dtype, order, tf32), (pass_, epilogue) in itertools.product(
        _LAYERS, _FORMATS, _WORK
    ):
        problem = _layer(name, batch)._replace(pass_=pass_, dtype=dtype, order=order)
        problem = problem._replace(epilogue=epilogue, tf32=tf32 and has_tf32)
        listed.append((name, problem.canonical()))
    random.Random(0).shuffle(listed)
    return listed


def eight_bit_problems(backend: Backend, batch: int) -> list[tuple[str, Problem]]:
    """Each layer's dtypes come together. int32 results show whether an engine's sums are exact."""
    listed, scaled = [], Epilogue(bias=True, activation="relu", scales=True)
    for name in ("3x3", "1x1", "depthwise", "long"):
        for dtype, result in (("bfloat16", None), *_EIGHT_BITS):
            problem = _layer(name, batch)._replace(dtype=dtype, result=result, frozen=True)
            problem = problem._replace(epilogue=Epilogue() if result == "int32" else scaled)
            if not backend.limitation(problem):
                listed.append((name, problem._replace(x_zero_point=3 * (dtype == "uint8"))))
    return listed


def _layer(name: str, batch: int) -> Problem:
    channels, size, filters, kernel, groups = {**_LAYERS, "long": (512, 7, 512, 3, 1)}[name]
    x, w = (batch, channels, size, size), (filters, channels // groups, kernel, kernel)
    padding = ((kernel // 2, kernel // 2),) * 2
    return Problem(FORWARD, x, w, "float32", "NHWC", padding, (1, 1), (1, 1), groups)


def _require_alive(backend: Backend, candidate: Candidate) -> None:
    try:
        backend.require_alive()
    except DeviceLostError as error:
        raise DeviceLostError(f"after {candidate.name}, {error}") from error


def figures(trial: Trial, candidate: Candidate) -> Row:
    row = {"algorithm": candidate.name, "notes": candidate.notes, "workspace": candidate.workspace}
    try:
        fault = trial.fault(candidate)
    except (LaunchError, UnsupportedError) as error:  # cuDNN lists some that it cannot run
        return row | {"refused": str(error)}
    finally:
        _require_alive(trial.backend, candidate)
    row |= {"error": trial.error, "fault": fault}
    if fault is None:
        row["cold_seconds"] = trial.time(candidate, _REPEATS) / _REPEATS
        row["hot_seconds"] = trial.backend.time(trial.runner(candidate), _REPEATS) / _REPEATS
    return row


def measure(backend: Backend, layer: str, problem: Problem) -> Row:
    with backend.active():
        start = time.perf_counter()
        offers = list(backend.offers(problem, "normal", _WORKSPACE_LIMIT))
        if problem.frozen:  # nearly all of these are compiled, at a second each
            offers = list({offer.family: offer for offer in reversed(offers)}.values())
        candidates = backend.built(offers, None)
        planning = time.perf_counter() - start
        trial = Trial(backend, problem, max(c.workspace for c in candidates), _WORKSPACE_LIMIT)
        rows = [figures(trial, candidate) for candidate in candidates]
    return {
        "layer": layer,
        "pass": problem.pass_,
        "problem": problem.key,
        "dtype": "tf32" if problem.tf32 else "->".join(dict.fromkeys(problem.dtypes[::2])),
        "bound": error_bound(problem),
        "planning_seconds": planning,
        "candidates": rows,
    }


def _timed(row: Row) -> list[Row]:
    return [found for found in row["candidates"] if "cold_seconds" in found]


def _faulty(row: Row) -> list[Row]:
    return [found for found in row["candidates"] if found.get("fault")]


def print_row(row: Row) -> None:
    best = min((found["cold_seconds"] for found in _timed(row)), default=None)
    print(
        f"{row['layer']:10}{row['pass']:16}{row['dtype']:14}{len(row['candidates']):3} candidates "
        f"in {format_time(row['planning_seconds'])}, the best {best and format_time(best)}"
    )
    for found in _faulty(row):
        print(f"  WRONG: {found['algorithm']} {list(found['notes'])} {found['fault']}")


def summary(rows: list[Row]) -> list[str]:
    errors = defaultdict(list)
    for row in rows:
        for found in row["candidates"]:
            if "error" in found:
                errors[row["dtype"], " ".join(found["notes"]) or "no notes"].append(found["error"])
    lines = [
        f"{dtype}, {notes}: median error {median(found):.1e}, worst {max(found):.1e}, "
        f"of {len(found)}"
        for (dtype, notes), found in sorted(errors.items())
    ]
    costs = [
        min(timed, key=lambda found: found["hot_seconds"])["cold_seconds"]
        / min(found["cold_seconds"] for found in timed)
        for timed in filter(None, map(_timed, rows))
    ]
    if costs:
        lines.append(
            f"With L2 cold, the winner with L2 hot takes {median(costs):.2f} times the best time "
            f"at the median, and {max(costs):.2f} at worst"
        )
    return [*lines, f"{sum(len(_faulty(row)) for row in rows)} wrong in {len(rows)} problems"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_options(parser)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--eight-bits", action="store_true")
    parser.add_argument("--cache-dir", default="off", help="for the compiled plans")
    options = parser.parse_args()
    device = pick_device(options.device)
    ct.configure(cache_dir=options.cache_dir)
    backend, results = backends.by_name(device), Results(options.output, device, vars(options))
    listed = problems(options.batch, backend.has_tf32)
    if options.eight_bits:
        listed = eight_bit_problems(backend, options.batch)
    todo = [(str(problem), partial(measure, backend, name, problem)) for name, problem in listed]
    results.gather(todo, print_row)
    print(*summary(results.rows), sep="\n")
    return results.status(wrong=any(map(_faulty, results.rows)))


if __name__ == "__main__":
    sys.exit(main())
