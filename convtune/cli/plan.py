"""``convtune plan``: lists cuDNN's candidates for a GPU that need not be present."""

from functools import partial
from typing import Annotated, Any

import typer

from convtune import config
from convtune.cli import options
from convtune.cli.command import FELL_SHORT, Json, complain, print_json, print_table, say
from convtune.core.units import format_size
from convtune.tuning.choice import allows
from convtune.workloads import by_cause
from convtune.workloads.expansion import on_device

_GPU = "t4, a100, l4, h100, b200, or a file from 'doctor --device-json'."
Gpu = Annotated[str, typer.Option(help=_GPU, show_default=False)]


def plan(
    workloads: options.Workloads,
    gpu: Gpu,
    overrides: options.Overrides = options.NO_OVERRIDES,
    as_json: Json = False,
) -> None:
    """List cuDNN's candidates and their workspace for a GPU. Needs cuDNN, but no GPU."""
    from convtune.backends.cuda import diagnosis
    from convtune.backends.cuda.cudnn import errata
    from convtune.backends.cuda.cudnn.models import offline_planner

    settings = config.current()
    jobs = options.load_workload(workloads, overrides)
    for line in by_cause(jobs.unresolved):
        complain("error", line)
    planner, results = offline_planner(gpu), list[dict[str, Any]]()
    search = settings.effort == "exhaustive", settings.workspace_limit, partial(_allows, settings)
    for job in on_device(jobs, planner.platform.capability >= 80, bool(settings.allow_tf32)):
        candidates = list(diagnosis.candidates(planner, job.problem, *search))
        unlisted = planner.withheld(job.problem)
        about = {"problem": job.problem.key, "pass": job.problem.pass_}
        results.append(about | {"candidates": candidates, "unlisted": unlisted})
        title = f"{job.name}: {job.problem.pass_} {job.problem.brief}"
        if not candidates:
            cause = errata.limitation(planner.platform, job.problem)
            complain(
                "error", f"cuDNN has no candidate on {gpu} for {title}" + f": {cause}" * bool(cause)
            )
        elif not as_json:
            say(title)
            print_table(["algorithm", "notes", "workspace"], map(_row, candidates), 1)
    if any(withheld := [result["unlisted"] for result in results]):
        complain("warning", diagnosis.unlisted_warning(withheld))
    if as_json:
        print_json(results)
    if jobs.unresolved or not all(result["candidates"] for result in results):
        raise typer.Exit(FELL_SHORT)


def _allows(settings: config.Settings, name: str, notes: tuple[str, ...], workspace: int) -> bool:
    fits = settings.workspace_limit is None or workspace <= settings.workspace_limit
    return fits and allows(settings, name, notes)


def _row(candidate: dict[str, Any]) -> list[str]:
    notes = " ".join([*candidate["notes"], *["compiled"] * candidate["compiled"]])
    return [candidate["algorithm"], notes, format_size(candidate["workspace"])]
