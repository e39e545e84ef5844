"""Workloads: files that list layers, and the problems that those layers pose."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from convtune.errors import ArgumentError
from convtune.workloads.expansion import Job, distinct, jobs_of
from convtune.workloads.layer import checked, make_layer
from convtune.workloads.toml import read_toml

__all__ = ["Job", "load"]


def load(
    paths: Iterable[str | PathLike[str]], overrides: Mapping[str, Any] | None = None
) -> list[Job]:
    """Return the distinct problems of some files. All of them are checked before any is used."""
    forced = checked({k: v for k, v in (overrides or {}).items() if v is not None})
    jobs: list[Job] = []
    for path in paths:
        for place, fields in read_toml(Path(path)):
            try:
                jobs += jobs_of(make_layer(fields | forced))
            except ArgumentError as error:
                raise ArgumentError(f"{place}: {error}") from None
    return distinct(jobs)
