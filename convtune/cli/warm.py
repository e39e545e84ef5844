"""``convtune warm`` and ``convtune check``."""

from collections.abc import Iterator
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from convtune import config, warming
from convtune.backends.base import Backend
from convtune.cache.store import open_store
from convtune.cli import options
from convtune.cli.command import FELL_SHORT, Json
from convtune.cli.output import brief, complain, console, harmless, print_json, print_table, say
from convtune.tuning.choice import Measurement
from convtune.tuning.selection import Selection
from convtune.units import format_size, format_time
from convtune.warming import FAILED, MISSING, Outcome
from convtune.workloads import Job
from convtune.workloads.expansion import on_device


def warm(
    workloads: options.Workloads,
    device: options.Device = "auto",
    batch: options.Batch = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    passes: options.Passes = None,
    retune: Annotated[bool, typer.Option("--retune", help="Replace what the cache has.")] = False,
    as_json: Json = False,
) -> None:
    """Tune what the cache lacks. Interrupted, it keeps what it has finished."""
    settings = config.current()
    jobs, backend = _on_device(
        options.load_jobs(workloads, batch, dtype, layout, passes), device, as_json
    )
    outcomes = _with_progress(warming.warm(jobs, backend, settings, retune), jobs)
    counts = warming.tally(outcomes, len(jobs))
    if not as_json:
        _print_choices(outcomes)
    _print_counts(counts, as_json)
    for outcome in outcomes:
        if outcome.state == FAILED:
            complain("error", f"{outcome.job.name}: {outcome.reason}")
    if counts[MISSING]:
        complain("error", "interrupted; what was finished is kept, and the same command resumes")
    if not _saved(settings.cache_dir) or counts[FAILED] or counts[MISSING]:
        raise typer.Exit(FELL_SHORT)


def check(
    workloads: options.Workloads,
    device: options.Device = "auto",
    batch: options.Batch = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    passes: options.Passes = None,
    as_json: Json = False,
) -> None:
    """Tune nothing; list what would miss, and exit with 1 if anything would."""
    jobs, backend = _on_device(
        options.load_jobs(workloads, batch, dtype, layout, passes), device, as_json
    )
    outcomes = list(warming.check(jobs, backend, config.current()))
    missing = [outcome.job for outcome in outcomes if outcome.state == MISSING]
    for job in missing:
        say(f"missing: {job.name}: {job.problem.pass_} {brief(job.problem)}", errors=as_json)
    _print_counts(warming.tally(outcomes, len(jobs)), as_json)
    if missing:
        raise typer.Exit(FELL_SHORT)


def _on_device(jobs: list[Job], device: str, as_json: bool) -> tuple[list[Job], Backend]:
    backend = options.pick_device(device)
    details = ", ".join(f"{k} {v}" for k, v in backend.environment.items() if k != "device")
    say(f"device {backend.name}: {backend.environment['device']}, {details}", errors=as_json)
    return on_device(jobs, backend.has_tf32, config.current().allow_tf32), backend


def _with_progress(work: Iterator[Outcome], jobs: list[Job]) -> list[Outcome]:
    """Collect the outcomes, until all have come or the user interrupts."""
    outcomes: list[Outcome] = []
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Redrawing from a thread of its own would disturb the timings.
    with Progress(
        *columns, console=console(errors=True), auto_refresh=False, transient=True
    ) as progress:
        task = progress.add_task("", total=len(jobs))
        try:
            for done, job in enumerate(jobs):
                description = harmless(f"{job.name} {job.problem.pass_}")
                progress.update(task, completed=done, description=description, refresh=True)
                outcomes.append(next(work))
        except KeyboardInterrupt:
            pass
    return outcomes


def _saved(cache_dir: str | None) -> bool:
    store = open_store(cache_dir)
    if cache_dir == config.OFF:
        complain("warning", "cache_dir is off, so nothing is kept")
    elif not store.save(patiently=True):
        complain("error", f"the results could not be saved to {store.place}")
        return False
    return True


def _print_counts(counts: dict[str, int], as_json: bool) -> None:
    if as_json:
        print_json(counts)
    else:
        say(
            f"{counts['problems']} problems: "
            + ", ".join(f"{counts[s]} {s}" for s in warming.STATES)
        )


def _chosen_and_fastest(selection: Selection) -> tuple[Measurement, Measurement]:
    chosen = next(m for m in selection.measurements if m.algorithm == selection.candidate.name)
    return chosen, selection.fastest or chosen


def _cost(chosen: float, fastest: float) -> str:
    return f"{chosen / fastest - 1 if fastest else 0:.1%}"


def _print_choices(outcomes: list[Outcome]) -> None:
    pairs = [(o.job, *_chosen_and_fastest(o.selection)) for o in outcomes if o.selection]
    if not pairs:
        return
    rows = (
        [
            job.name,
            job.problem.pass_,
            _variant(job),
            chosen.algorithm,
            format_time(chosen.time),
            format_size(chosen.workspace),
            format_size(max(0, fastest.workspace - chosen.workspace)),
            _cost(chosen.time, fastest.time),
        ]
        for job, chosen, fastest in pairs
    )
    print_table(
        ["layer", "pass", "batch", "algorithm", "time", "workspace", "saved", "cost"], rows, 4
    )
    taken, least = sum(pair[1].time for pair in pairs), sum(pair[2].time for pair in pairs)
    saved = sum(max(0, fastest.workspace - chosen.workspace) for _, chosen, fastest in pairs)
    say(
        f"Against the fastest of each, the {config.current().tolerance:.0%} rule saved "
        f"{format_size(saved)} of workspace in all, and added {_cost(taken, least)} "
        f"to their {format_time(least)}."
    )


def _variant(job: Job) -> str:
    """Return the batch, and whatever else tells a layer's problems apart."""
    fields = dict(field.split("=") for field in brief(job.problem).split())
    others = [fields[name] for name in ("dtype", "order", "epilogue") if name in fields]
    return " ".join([str(job.problem.x[0]), *others, *["tf32"] * job.problem.tf32])
