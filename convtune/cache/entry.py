"""What is known about one problem in one environment, and how two such records merge."""

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

from convtune.config import EFFORTS
from convtune.tuning.choice import Measurement

# Raise this when verification becomes more lenient, so that old rejections are tried again.
VERIFIER = 1


class Rejection(NamedTuple):
    """A candidate that gave wrong results."""

    algorithm: str
    reason: str
    verifier: int


class Search(NamedTuple):
    """One run's table, which never changes: times of different runs are never compared."""

    effort: str
    workspace_limit: int | None  # None where the limit kept no candidate out
    measurements: tuple[Measurement, ...]
    skipped: tuple[tuple[str, str], ...] = ()  # those that failed to launch, with the reason

    @property
    def coverage(self) -> tuple[int, float]:
        limit = self.workspace_limit
        return EFFORTS.index(self.effort), float("inf") if limit is None else limit

    def quality(self) -> tuple[int, int, str]:
        """A total order: more candidates, then more samples, then the content's hash."""
        content = json.dumps([[list(vars(m).values()) for m in self.measurements], self.skipped])
        samples = sum(m.samples for m in self.measurements)
        return len(self.measurements), samples, hashlib.sha256(content.encode()).hexdigest()


class Entry(NamedTuple):
    environment: tuple[tuple[str, str], ...]  # sorted
    pass_: str
    problem: str
    generation: int = 0
    searches: tuple[Search, ...] = ()  # one for each coverage, the widest first
    rejections: tuple[Rejection, ...] = ()

    @classmethod
    def blank(cls, environment: Mapping[str, str], pass_: str, problem: str) -> "Entry":
        return cls(tuple(sorted(environment.items())), pass_, problem)

    @property
    def key(self) -> str:
        environment = json.dumps(dict(self.environment), separators=(",", ":"))
        return f"{environment} {self.pass_} {self.problem}"

    @property
    def rejected(self) -> frozenset[str]:
        return frozenset(r.algorithm for r in self.rejections if r.verifier >= VERIFIER)

    def covering(self, effort: str | None, workspace_limit: int | None) -> list[Search]:
        """Return the searches at least as wide as what was explicitly asked, the widest first."""
        least_effort, least_limit = EFFORTS.index(effort or EFFORTS[0]), workspace_limit or 0
        return [
            s
            for s in self.searches
            if s.coverage[0] >= least_effort and s.coverage[1] >= least_limit
        ]


def split_key(key: str) -> dict[str, str]:
    """Return the fields of a key: the environment's, the pass and the problem's. Never raises."""
    try:
        environment, end = json.JSONDecoder().raw_decode(key)
        pass_, *fields = key[end:].split()
        return {**environment, "pass": pass_, **dict(field.split("=", 1) for field in fields)}
    except (ValueError, TypeError):
        return {}


def merge(a: Entry, b: Entry) -> Entry:
    """Join two records of one key. The result is the same in any order and any grouping."""
    generation = max(a.generation, b.generation)
    current = [entry for entry in (a, b) if entry.generation == generation]
    searches: dict[tuple[int, float], Search] = {}
    for search in (search for entry in current for search in entry.searches):
        rival = searches.setdefault(search.coverage, search)
        if rival != search and search.quality() > rival.quality():
            searches[search.coverage] = search
    # Sorted, so that the newest verifier's word on each algorithm is the one that stays.
    every = sorted(
        (r for entry in current for r in entry.rejections), key=lambda r: (r.verifier, r.reason)
    )
    return a._replace(
        generation=generation,
        searches=tuple(searches[coverage] for coverage in sorted(searches, reverse=True)),
        rejections=tuple(sorted({r.algorithm: r for r in every}.values())),
    )
