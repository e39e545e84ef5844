"""What the benchmarks share: timing rivals side by side, and saving results as they come."""

import json
import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from convtune import __version__, backends, installation

# Returns the seconds that a number of calls take, with the device's work finished.
Timer = Callable[[int], float]

OURS = ("convtune", "fastest")  # the rivals that are not peers

_SAMPLE_SECONDS = 0.005
# A thread pool spins for a while after its last call, and would slow the next rival's.
_SETTLE_SECONDS = 0.02


def timer(call: Callable[[], Any], synchronize: Callable[[], None] = lambda: None) -> Timer:
    def run(repeats: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        return time.perf_counter() - start

    return run


def interleaved(timers: Mapping[str, Timer], rounds: int, on_cpu: bool) -> dict[str, float]:
    """Return each rival's median seconds a call. In every round each has a turn."""
    names = list(timers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_ in range(rounds):
        for name in names[round_ % len(names) :] + names[: round_ % len(names)]:
            if on_cpu:
                time.sleep(_SETTLE_SECONDS)
            # The warm-up also wakes the threads, so it may be much the slowest call.
            shortest = min(timers[name](1), *samples[name], float("inf"))
            repeats = max(1, min(200, round(_SAMPLE_SECONDS / shortest)))
            samples[name].append(timers[name](repeats) / repeats)
    return {name: median(times) for name, times in samples.items()}


def pick_device(device: str) -> str:
    return device if device != "auto" else [*backends.devices()[1:], "cpu"][0]


def geometric_mean_ratio(rows: Iterable[Mapping[str, Any]], slower: str, faster: str) -> float:
    """Return how many times as fast one rival is as another."""
    return geometric_mean(row["seconds"][slower] / row["seconds"][faster] for row in rows)


class Results:
    """A JSON file that is whole after every row, so that a run cut short still counts."""

    def __init__(self, path: Path | None, device: str, options: Mapping[str, Any]) -> None:
        self.path = path
        self.rows: list[dict[str, Any]] = []
        self.about = {
            "environment": backends.by_name(device).environment,
            "versions": {"convtune": __version__, "python": platform.python_version()}
            | installation.packages(),
            "options": dict(options),
        }

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        if self.path is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_suffix(".draft")
            draft.write_text(json.dumps(self.about | {"rows": self.rows}, indent=1, default=str))
            os.replace(draft, self.path)
