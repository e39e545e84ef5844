"""The rule that picks one measurement of a search."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from convtune.config import parse_limit, parse_tolerance
from convtune.errors import ArgumentError, ArgumentTypeError
from convtune.problem import Problem
from convtune.units import format_size

HEURISTIC = "heuristic"  # the note of the candidate that would run without a search
_LEAST_AUTOMATIC_LIMIT = 64 * 2**20
# The usual type is tried first: an abstract one is slow to check, and a bundle has many figures.
_FIGURES: tuple[tuple[str, Any, Any], ...] = (
    ("time", float, Real),
    ("workspace", int, Integral),
    ("spread", float, Real),
    ("samples", int, Integral),
)


@dataclass(frozen=True)
class Measurement:
    """One candidate's median time, in seconds, and its workspace, in bytes."""

    algorithm: str
    time: float
    workspace: int
    spread: float = 0.0  # the median distance of a sample from ``time``, in seconds
    samples: int = 1
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, str):
            raise ArgumentTypeError(f"algorithm is {self.algorithm!r}; expected a name")
        for name, usual, kind in _FIGURES:
            value: Any = getattr(self, name)
            if type(value) is not usual and (not isinstance(value, kind) or type(value) is bool):
                expected = "a number" if kind is Real else "an integer"
                raise ArgumentTypeError(f"{name} is {value!r}; expected {expected}")
            if not 0 <= value < 2**63:
                raise ArgumentError(f"{name} is {value!r}; expected a finite figure of 0 or more")
        if type(self.notes) is not tuple:
            vars(self)["notes"] = tuple(self.notes)


def choose(
    measurements: Iterable[Measurement],
    tolerance: float = 0.10,
    workspace_limit: int | str | None = None,
) -> Measurement:
    """Return the measurement with the least workspace within ``tolerance`` of the fastest.

    Only those within ``workspace_limit`` count, also for "fastest". Ties go to the least time,
    then to the name.
    """
    tolerance = parse_tolerance("tolerance", tolerance)
    limit = None if workspace_limit is None else parse_limit("workspace_limit", workspace_limit)
    given = list(measurements)
    if not all(isinstance(item, Measurement) for item in given):
        raise ArgumentTypeError("measurements must all be convtune.Measurement objects")
    if not given:
        raise ArgumentError("measurements is empty; expected at least one to choose from")
    fitting = [item for item in given if limit is None or item.workspace <= limit]
    if not fitting:
        least = format_size(min(item.workspace for item in given))
        raise ArgumentError(f"workspace_limit is {limit} bytes, but the least needed is {least}")
    slowest = min(item.time for item in fitting) * (1 + tolerance)
    return min(
        (item for item in fitting if item.time <= slowest),
        key=lambda m: (m.workspace, m.time, m.algorithm, m.spread, m.samples, m.notes),
    )


def automatic_limit(problem: Problem, total_memory: float = math.inf) -> int:
    return int(max(_LEAST_AUTOMATIC_LIMIT, min(total_memory / 10, 100 * max(problem.sizes))))
