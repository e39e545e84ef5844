"""Time ``convtune.signal`` and ``ndimage`` beside SciPy on the CPU: ``python -m bench.signals``.

Each case is compared with the fastest of SciPy's ways to the same result, at the default settings,
once its shapes are tuned. Every rival allocates its result. Peak memory is what tracemalloc sees,
which leaves out the buffers inside SciPy's compiled code.

In the last rows, every call has a shape that the process has not met. With ``--checks``, the
compiled FFT is also timed without the check of its results, and on data that is hard for it.
"""

import argparse
import operator
import re
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from typing import Any
from unittest import mock

import numpy as np
import scipy

import convtune as ct
from bench import filter_cases
from bench.filter_cases import Rivals, Shape, name_of
from bench.harness import Results, Row, add_run_options, interleaved, timer
from convtune import signal
from convtune.backends.cpu.compiled import library
from convtune.core.units import format_size, format_time

HARD_CASES: list[tuple[Shape, Shape]] = [((1_000_000,), (1001,)), ((512, 512), (31, 31))]
HARD_DATA = ("a hole", "a few NaNs", "a few stars", "sparse", "a wide range", "all NaN")
_MEAN_TARGET, _LEAST_TARGET, _NEW_SHAPES_TARGET = 4.0, 0.9, 1.0
_HOPELESS = 2  # times the best peer's first timing: such a peer is not timed again


def peak_bytes(call: Callable[[], Any]) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def check_cost(x: np.ndarray, w: np.ndarray, rounds: int) -> float | None:
    """Return the share that its check adds to the compiled FFT's time, if that FFT is chosen."""
    operands, padding = (x[None, None], w[None, None]), [taps // 2 for taps in w.shape]
    checked = ct.plan_forward(*operands, padding=padding)
    if not checked.algorithm.startswith("native:fft,"):
        return None
    with mock.patch.object(library, "CHECKED", False):
        bare = ct.plan_forward(*operands, padding=padding, algorithm=checked.algorithm)
    out, plans = checked(*operands), {"checked": checked, "bare": bare}
    timers = {name: timer(partial(plan, *operands, out=out)) for name, plan in plans.items()}
    seconds = interleaved(timers, rounds, on_cpu=True)
    return seconds["checked"] / seconds["bare"] - 1


def hardened(x: np.ndarray, kind: str) -> np.ndarray:
    chance, hole = np.random.default_rng(1).random(x.shape, x.dtype), np.zeros(x.shape, bool)
    hole[tuple(slice(n // 3, n // 3 + int(n * 0.05 ** (1 / x.ndim))) for n in x.shape)] = True
    return {
        "a hole": x * ~hole,  # of a twentieth
        "a few NaNs": np.where(chance < 1e-4, np.nan, x),
        "a few stars": np.where(chance < 1e-4, 1e8, x),
        "sparse": x * (chance < 0.01),
        "a wide range": x * 10 ** (18 * chance - 9),
        "all NaN": x * np.nan,
    }[kind]


def measure_hard(shapes: tuple[Shape, Shape], kind: str, rounds: int) -> Row:
    rng = np.random.default_rng(0)
    noise, w = (rng.standard_normal(shape, "float32") for shape in shapes)
    x = hardened(noise, kind)
    calls = {
        "hard": partial(signal.convolve, x, w, "same"),
        "noise": partial(signal.convolve, noise, w, "same"),
        "direct": partial(signal.convolve, x, w, "same", "direct"),
    }
    found, _, plain = (call() for call in calls.values())
    bound = 2 * 4096 * 2.0**-24 * signal.convolve(abs(x), abs(w), "same", "direct")
    return {
        "case": f"{name_of(*shapes, 'float32')}, {kind}",
        "seconds": interleaved({n: timer(call) for n, call in calls.items()}, rounds, on_cpu=True),
        "wrong": bool(((abs(found - plain) > bound) | (np.isnan(found) != np.isnan(plain))).any()),
    }


def is_wrong(found: np.ndarray, exact: np.ndarray) -> bool:
    """Integers may differ by one for each pass, where SciPy's rounding errors decide them."""
    if found.shape != exact.shape or found.dtype != exact.dtype:
        return True
    if exact.dtype.kind == "u":
        return bool(np.abs(found.astype(int) - exact).max() > 2)
    bound = 200 * np.finfo(exact.dtype).eps * np.nanmax(np.abs(exact))
    return not np.allclose(found, exact, 0, bound, equal_nan=True)


def measure(name: str, make: Callable[[], Rivals], rounds: int, checks: bool) -> Row:
    ours, calls = make()
    with ct.settings(on_miss="tune"):  # or steps of other cases' searches would be timed
        ours()
    wrong = is_wrong(ours(), next(iter(calls.values()))())
    screened = {name: min(timer(call)(1) for _ in range(2)) for name, call in calls.items()}
    calls = {n: c for n, c in calls.items() if screened[n] < _HOPELESS * min(screened.values())}
    timers = {name: timer(call) for name, call in (calls | {"convtune": ours}).items()}
    seconds = interleaved(timers, rounds, on_cpu=True)
    best = min(calls, key=seconds.__getitem__)
    is_plain = isinstance(ours, partial) and ours.func is signal.convolve
    return {
        "case": name,
        "seconds": seconds,
        "best": best,
        "ratio": seconds[best] / seconds["convtune"],
        "peak": {"convtune": peak_bytes(ours), best: peak_bytes(calls[best])},
        "check": check_cost(*ours.args[:2], rounds) if checks and is_plain else None,
        "wrong": wrong,
    }


def measure_new_shapes(number: int, rounds: int) -> Row:
    """Each round has other shapes, and an empty cache."""
    seconds: dict[str, list[float]] = {"convtune": [], "scipy": []}
    wrong = False
    for seed in range(rounds):
        title, name, calls = list(filter_cases.runs_of_shapes(seed))[number]
        last = []
        for package in (ct, scipy):
            function = operator.attrgetter(name)(package)
            with tempfile.TemporaryDirectory() as folder, ct.settings(cache_dir=folder):
                start = time.perf_counter()
                for arguments in calls:
                    result = function(*arguments)
                seconds[package.__name__].append(time.perf_counter() - start)
            last.append(result)
        wrong |= is_wrong(*last)
    medians = {side: median(times) for side, times in seconds.items()}
    speedup = medians["scipy"] / medians["convtune"]
    return {
        "case": f"new shapes: {name}, {title}",
        "seconds": medians,
        "new": speedup,
        "wrong": wrong,
    }


def show(row: Row) -> None:
    ending = " WRONG" * row["wrong"]
    if "ratio" not in row:
        times = "  ".join(f"{name} {format_time(time):8}" for name, time in row["seconds"].items())
        return print(f"{row['case']:62} {times}{ending}")
    check = "" if row["check"] is None else f" check {row['check']:+.0%}"
    times, peaks = (
        " against ".join(spell(row[figure][side]) for side in ("convtune", row["best"]))
        for figure, spell in (("seconds", format_time), ("peak", format_size))
    )
    print(
        f"{row['case']:62} {row['ratio']:5.1f}x {row['best']:14} {times:26} {peaks}{check}{ending}"
    )


def summarize(rows: list[Row]) -> None:
    if ratios := [row["ratio"] for row in rows if "ratio" in row]:
        peaks = [(row["peak"], row["best"]) for row in rows if "ratio" in row]
        memory = [peak["convtune"] / peak[best] for peak, best in peaks]
        print(
            f"Speed: geometric mean {geometric_mean(ratios):.1f}x (target {_MEAN_TARGET}), median "
            f"{median(ratios):.1f}x, least {min(ratios):.2f}x (target {_LEAST_TARGET})\n"
            f"Peak memory: median {median(memory):.2f} of the best peer's, most {max(memory):.2f} "
            f"(target 1), over it in {sum(share > 1 for share in memory)} of {len(ratios)} cases"
        )
    if new := [row["new"] for row in rows if "new" in row]:
        print(f"New shapes: at least {min(new):.2f}x (target {_NEW_SHAPES_TARGET})")
    if checks := [row["check"] for row in rows if row.get("check") is not None]:
        print(
            f"The FFT's check: median {median(checks):.0%}, "
            f"most {max(checks):.0%}, in {len(checks)} cases"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="measure the cases whose names match this")
    parser.add_argument("--checks", action="store_true", help="add the FFT's check and hard data")
    add_run_options(parser)
    options = parser.parse_args()
    rounds = options.rounds
    cases = [
        (n, partial(measure, n, make, rounds, options.checks)) for n, make in filter_cases.cases()
    ]
    cases += [
        (f"{name_of(*shapes, 'float32')}, {kind}", partial(measure_hard, shapes, kind, rounds))
        for shapes in HARD_CASES * options.checks
        for kind in HARD_DATA
    ]
    cases += [
        (f"new shapes: {name}", partial(measure_new_shapes, number, rounds))
        for number, (_, name, _) in enumerate(filter_cases.runs_of_shapes(0))
    ]
    cases = [case for case in cases if re.search(options.only, case[0])]
    results = Results(options.output, "cpu", vars(options))
    with tempfile.TemporaryDirectory() as folder, ct.settings(cache_dir=folder):
        results.gather(cases, show)
    summarize(results.rows)
    return results.status(any(row["wrong"] for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
