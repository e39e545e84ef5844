"""``convtune show``."""

from contextlib import suppress

from convtune import config
from convtune.cache import codec
from convtune.cache.entry import Entry, Search
from convtune.cache.store import open_store
from convtune.cli.command import Json
from convtune.cli.output import brief, print_json, print_table, say
from convtune.errors import ArgumentError
from convtune.problem import Problem, parse_problem
from convtune.tuning.choice import Measurement, automatic_limit, choose
from convtune.tuning.selection import UNLIMITED, eligible
from convtune.units import format_size, format_time


def show(as_json: Json = False) -> None:
    """List the cache's searches, each with the algorithm that the settings choose from it."""
    store = open_store(config.current().cache_dir)
    entries = list(store.entries())
    if as_json:
        print_json(
            [
                line | {"algorithm": getattr(_chosen(entry, search), "algorithm", None)}
                for entry in entries
                for search, line in zip(entry.searches, codec.lines(entry), strict=True)
            ]
        )
        return
    for environment in dict.fromkeys(entry.environment for entry in entries):
        say(", ".join(f"{name} {value}" for name, value in environment))
        own = (entry for entry in entries if entry.environment == environment)
        rows = (_row(entry, search) for entry in own for search in entry.searches)
        print_table(["pass", "problem", "effort", "algorithm", "time", "workspace"], rows, 2)
    say(f"{len(entries)} entries in the cache ({store.place})")


def _problem(entry: Entry) -> Problem | None:
    with suppress(ArgumentError):
        return parse_problem(entry.pass_, entry.problem)
    return None


def _chosen(entry: Entry, search: Search) -> Measurement | None:
    settings, problem = config.current(), _problem(entry)
    limit = settings.workspace_limit
    if limit is None:
        limit = UNLIMITED if problem is None else automatic_limit(problem)
    table, _ = eligible(search, entry.rejected, settings, limit)
    return choose(table, settings.tolerance) if table else None


def _row(entry: Entry, search: Search) -> list[str]:
    problem, chosen = _problem(entry), _chosen(entry, search)
    start = [entry.pass_, entry.problem if problem is None else brief(problem), search.effort]
    if chosen is None:
        return [*start, "none that the settings allow", "", ""]
    return [*start, chosen.algorithm, format_time(chosen.time), format_size(chosen.workspace)]


COMMANDS = (show,)
