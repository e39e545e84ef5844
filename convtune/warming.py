"""Tuning a workload ahead of time, and finding what of it the cache lacks."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from convtune.backends.base import Backend
from convtune.config import Settings
from convtune.errors import DeviceError, TuningError
from convtune.tuning import tuner
from convtune.tuning.selection import Selection
from convtune.workloads import Job

TUNED, CACHED, MISSING, FAILED = STATES = ("tuned", "cached", "missing", "failed")


class Outcome(NamedTuple):
    job: Job
    state: str
    selection: Selection | None = None
    reason: str = ""


def warm(
    jobs: Iterable[Job], backend: Backend, settings: Settings, retune: bool = False
) -> Iterator[Outcome]:
    """Tune what the cache lacks. Each search is stored before the next begins."""
    for job in jobs:
        yield _warm_one(job, backend, settings, retune)


def _warm_one(job: Job, backend: Backend, settings: Settings, retune: bool) -> Outcome:
    try:
        with backend.active():
            selection = tuner.tune(backend, job.problem, settings, retune)
    except (TuningError, DeviceError) as error:
        return Outcome(job, FAILED, reason=str(error))
    except MemoryError as error:
        return Outcome(job, FAILED, reason=f"{job.problem} does not fit in memory: {error}")
    return Outcome(job, TUNED if selection.source == "tuned" else CACHED, selection)


def check(jobs: Iterable[Job], backend: Backend, settings: Settings) -> Iterator[Outcome]:
    """Look each problem up as a call would, and tune nothing."""
    for job in jobs:
        with backend.active():
            selection = tuner.stored(
                backend, job.problem, settings, not tuner.tunes_on_miss(settings)
            )
        yield Outcome(job, MISSING if selection is None else CACHED, selection)


def tally(outcomes: list[Outcome], problems: int) -> dict[str, int]:
    """Count the outcomes. Problems that were never reached are missing."""
    counts = {state: sum(outcome.state == state for outcome in outcomes) for state in STATES}
    counts[MISSING] += problems - len(outcomes)
    return {"problems": problems, **counts}
