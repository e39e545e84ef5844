"""``convtune export``, ``import``, ``merge``, ``push`` and ``pull``."""

from typing import Annotated

import typer

from convtune import cache, config
from convtune.cache.exchange import Loaded
from convtune.cache.fit import fit_of_counts
from convtune.cache.places import without_secrets
from convtune.cli.command import FELL_SHORT, Json
from convtune.cli.output import complain, print_json, say
from convtune.cli.upkeep import local_environments
from convtune.errors import ArgumentError

_TARGET = "The bundle to write, a path or a URL; gzip if it ends in .gz."

File = Annotated[str, typer.Argument(metavar="FILE", help=_TARGET, show_default=False)]
Output = Annotated[
    str, typer.Option("--output", "-o", metavar="FILE", help=_TARGET, show_default=False)
]
Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE", help="Bundles or folders of them: paths or URLs.", show_default=False
    ),
]
Folder = Annotated[
    str,
    typer.Argument(
        metavar="URL", help="A folder of bundles: a path, s3://..., gs://...", show_default=False
    ),
]


def export(file: File, as_json: Json = False) -> None:
    """Write the local cache as a bundle."""
    if config.current().cache_dir == config.OFF:
        raise ArgumentError("cache_dir is off, so there is nothing to export; expected a folder")
    _print_written(cache.export(file), file, as_json)


def import_(files: Sources, as_json: Json = False) -> None:
    """Merge bundles into the local cache. If one is bad, nothing changes."""
    _print_loaded(cache.load(files), as_json)


def merge(files: Sources, output: Output, as_json: Json = False) -> None:
    """Join bundles into one. Their order makes no difference."""
    _print_written(cache.merge(files, output), output, as_json)


def push(url: Folder, as_json: Json = False) -> None:
    """Add what a folder of bundles lacks of the local cache. Many may push at once."""
    count = cache.push(url)
    if count or as_json:
        _print_written(count, url, as_json)
    else:
        say(f"the cache has nothing that {without_secrets(url)} lacks")


def pull(url: Folder, as_json: Json = False) -> None:
    """Merge a folder of bundles into the local cache. Exit with 1 if one had to be left out."""
    loaded = cache.pull(url)
    _print_loaded(loaded, as_json)
    if loaded.refused:
        raise typer.Exit(FELL_SHORT)


def _print_written(count: int, location: str, as_json: bool) -> None:
    if as_json:
        print_json({"entries": count})
    else:
        # The bundle itself may be going to standard output.
        say(f"wrote {count} entries to {without_secrets(location)}", location == "/dev/stdout")


def _print_loaded(loaded: Loaded, as_json: bool) -> None:
    fit = fit_of_counts(loaded._environments, *local_environments())
    if as_json:
        counts = {"entries": loaded.entries, "added": loaded.added, "updated": loaded.updated}
        print_json(counts | {"fit": fit.fitting})
    else:
        known = loaded.entries - loaded.added - loaded.updated
        say(
            f"{loaded.entries} entries: {loaded.added} added, {loaded.updated} updated, "
            f"{known} known already"
        )
    say("\n".join(fit.lines()), errors=as_json)
    if config.current().cache_dir == config.OFF:
        complain("warning", "cache_dir is off, so nothing is kept")
