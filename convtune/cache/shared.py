"""The read-only sources of the ``shared`` setting. Each is fetched once in a process.

A hit must not cost the parsing of a large bundle, so its lines are indexed by their problem and
validated as they are used. Whatever needs more than that, such as a miss, validates them all.
"""

import os
import re
import threading
import time
from collections.abc import Iterable, Iterator

from convtune.cache.bundle import Bundle
from convtune.cache.entry import Entry
from convtune.cache.places import place, without_secrets
from convtune.errors import ArgumentError, CacheWarning, ConvtuneError
from convtune.forking import after_fork
from convtune.notices import warn_once

SOURCE_WAIT = 10.0  # seconds, for all sources together
_FEW_LINES = 100  # a source with no more is validated whole at once
_PROBLEM = re.compile(rb'"problem"\s*:\s*"([^"\\]*)"')


class _Index:
    """One bundle's lines, by their problem."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._keys: set[str] | None = None
        self._numbers: dict[bytes, list[int]] = {}
        for number, line in bundle.lines.items():
            match = _PROBLEM.search(line)
            problem = match[1] if match else bundle.entry(number).problem.encode()
            self._numbers.setdefault(problem, []).append(number)

    def of_problem(self, problem: str) -> list[Entry]:
        return [self._bundle.entry(number) for number in self._numbers.get(problem.encode(), ())]

    def all_keys(self) -> set[str]:
        if self._keys is None:
            self._keys = {self._bundle.entry(number).key for number in self._bundle.lines}
        return self._keys


class Source:
    """A bundle or a folder of them. It never raises: what is in trouble is left out."""

    def __init__(self, location: str) -> None:
        self.name = without_secrets(location)
        self.troubles: list[str] = []
        self.awaited = False
        self._location = location
        self._indexes: list[_Index] = []
        self._fetched = threading.Event()
        self._deadline = time.monotonic() + SOURCE_WAIT

    def start(self) -> None:
        """Fetch in a thread, since even opening a file can hang on a network file system."""
        try:
            threading.Thread(target=self._fetch, name="convtune-shared", daemon=True).start()
        except RuntimeError:  # no thread is to be had
            self._fetch()

    def wait(self) -> None:
        if not self.awaited:
            if not self._fetched.wait(max(0, self._deadline - time.monotonic())):
                self.troubles.append(f"{self.name} has not answered in {SOURCE_WAIT:g} s")
            self.awaited = True
        self._warn()

    def of_problem(self, problem: str) -> Iterator[Entry]:
        for index in self._indexes:
            try:
                yield from index.of_problem(problem)
            except ArgumentError as error:
                self._refuse(index, error)
        self._warn()

    def all_keys(self) -> set[str]:
        return set().union(*self.validate())

    def validate(self) -> list[set[str]]:
        """Drop each bundle that has a bad line, and return the keys of the others."""
        keys = []
        for index in self._indexes:
            try:
                keys.append(index.all_keys())
            except ArgumentError as error:
                self._refuse(index, error)
        self._warn()
        return keys

    def _fetch(self) -> None:
        indexes, lines = [], 0
        try:
            for found in place(self._location).read():
                try:
                    if isinstance(found, ConvtuneError):
                        raise found
                    index, lines = _Index(found), lines + len(found.lines)
                    if lines <= _FEW_LINES:
                        index.all_keys()
                    indexes.append(index)
                except ConvtuneError as error:
                    self.troubles.append(str(error))
        except ConvtuneError as error:
            self.troubles.append(str(error))
        finally:
            self._indexes = indexes
            self._fetched.set()

    def _refuse(self, index: _Index, error: ArgumentError) -> None:
        self._indexes = [other for other in self._indexes if other is not index]
        self.troubles.append(str(error))

    def _warn(self) -> None:
        if self.troubles:
            more = f" (and {len(self.troubles) - 1} more)" if self.troubles[1:] else ""
            message = f"a shared source is left out: {self.troubles[0]}{more}"
            warn_once(self, message, CacheWarning)


_sources: dict[str, Source] = {}


def open_sources(locations: Iterable[str]) -> list[Source]:
    """Return the sources, after one bounded wait for those that are new."""
    sources = []
    for location in locations:
        source = _sources.get(location)
        if source is None:
            new = Source(location)
            source = _sources.setdefault(location, new)
            if source is new:
                source.start()
        sources.append(source)
    for source in sources:
        source.wait()
    return sources


def forget(written: str) -> bool:
    """Have the sources that hold a new file fetched again. Tell whether there were any."""
    written = written.rstrip("/")
    stale = [s for s in list(_sources) if s.rstrip("/") in (written, os.path.dirname(written))]
    for location in stale:
        _sources.pop(location, None)
    return bool(stale)


@after_fork
def _forget_unfinished() -> None:
    for location, source in list(_sources.items()):
        if not source.awaited:
            del _sources[location]
