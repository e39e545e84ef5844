"""The local cache of one folder: recent entries in memory, in front of a database.

Trouble with the database never fails a convolution: it gives a warning, and new entries wait in
memory. An operation on the cache itself, such as an import, raises ``CacheError`` instead.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from convtune.cache import codec, similar
from convtune.cache.entry import Entry, Environment, after_environment, merge, parts_of_key
from convtune.core.notices import warn_once
from convtune.core.tables import Recent
from convtune.errors import CacheError, CacheWarning

if TYPE_CHECKING:
    from convtune.cache.database import Database, Table

LOCK_WAIT = 5.0  # seconds, in which no other process finishes a write
UPKEEP_WAIT = 30.0  # seconds, for an import or the like, which fails if the wait runs out
_SHORT_WAIT = 0.02
_PAUSE = 0.05  # between two tries to write
_MOST_REMEMBERED = 512
_T = TypeVar("_T")
_Operation = Callable[["Database", float], _T]  # the number is how long it may wait for a lock


class Absorbed(NamedTuple):
    """What became of imported entries. The rest were known already."""

    added: int
    updated: int
    superseded: int  # the cache has a later generation of these


class _Seen:
    """Answers of the database that hold until its next write, so that a miss needs no query."""

    def __init__(self, stamp: tuple[int, ...]) -> None:
        self.stamp = stamp
        self.environments: set[Environment] | None = None
        self.layers: dict[str, list[str]] = {}  # by layer, all its keys, if they are few


class Store:
    """The entries of one cache folder. With no folder, they are kept in memory only."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._database: Database | None = None
        if folder is not None:
            from convtune.cache import database  # sqlite3 is slow to import

            self._database = database.Database(folder)
        self.place = "in memory" if self._database is None else str(self._database.path)
        self._unsaved: dict[str, Entry] = {}
        self._troubled: set[str] = set()
        self._seen = _Seen(())
        self.make_locks()

    def make_locks(self) -> None:
        """Start with free locks and no recent entries: in a new store, and in a forked child."""
        self._lock = threading.RLock()  # held to write; a hit never takes it
        self._recent: Recent[str, Entry] = Recent(_MOST_REMEMBERED)  # copies of saved entries
        self._recent_lock = threading.RLock()

    def get(self, key: str, refresh: bool = False) -> Entry | None:
        """Return an entry. ``refresh`` rereads it, since other processes may have added to it."""
        with self._recent_lock:
            unsaved, saved = self._unsaved.get(key), self._recent.use(key)
        if refresh or (saved is None and not self._is_absent(key)):
            saved = self._read(lambda table: self._decode(key, table.get(key))) or saved
            if saved is not None:
                self._remember(saved)
        return _either(saved, unsaved)

    def put(self, entry: Entry) -> Entry:
        """Merge an entry into the cache, and return the result."""
        with self._lock:
            waiting = self._unsaved.get(entry.key)
            self._unsaved[entry.key] = merge(waiting, entry) if waiting else entry
            self.save()
            return self.get(entry.key) or entry

    def save(self, patiently: bool = False) -> bool:
        """Write the unsaved entries, and tell whether every entry is now on disk."""
        with self._lock:
            if patiently:
                self._troubled.clear()
            if self._unsaved:
                self._run("written", self._write)
            return not self._unsaved

    def all_keys(self) -> list[str]:
        return sorted({*self._unsaved.copy(), *(self._read(lambda table: table.keys()) or ())})

    def environments(self) -> set[Environment]:
        seen = self._seen_now()
        saved = seen.environments
        if saved is None:
            saved = self._read(_environments) or set()
            seen.environments = None if "read" in self._troubled else saved
        return saved | {entry.environment for entry in self._unsaved.copy().values()}

    def similar_keys(self, key: str) -> list[str]:
        """Return the keys of the same layer that are nearest in size."""
        seen, layer = self._seen_now(), similar.layer_of(key)
        saved = seen.layers.get(layer)
        if saved is None:
            saved = self._read(lambda table: table.similar_keys(key)) or []
            is_whole = len(saved) < similar.EACH_SIDE and "read" not in self._troubled
            if is_whole and len(seen.layers) < _MOST_REMEMBERED:
                seen.layers[layer] = saved
        return [*saved, *(k for k in self._unsaved.copy() if similar.layer_of(k) == layer)]

    def adjacent_keys(self, key: str) -> list[str]:
        saved = self._read(lambda table: table.adjacent_keys(key)) or []
        return saved + similar.adjacent(sorted(self._unsaved.copy()), key)

    def stamp(self) -> object:
        """Return a value that changes when the keys may have changed."""
        if "read" in self._troubled:
            return object()
        return self._database and self._database.stamp(), len(self._unsaved)

    def _seen_now(self) -> _Seen:
        stamp = () if self._database is None else self._database.stamp()
        if stamp != self._seen.stamp:
            self._seen = _Seen(stamp)
        return self._seen

    def _is_absent(self, key: str) -> bool:
        """Tell, without a query, whether the database is known to lack a key."""
        layer = similar.layer_of(key)
        keys = self._seen_now().layers.get(layer) if layer in self._seen.layers else None
        return keys is not None and key not in keys

    def entries(self, strict: bool = False) -> Iterator[Entry]:
        """Yield every readable entry, in the order of the keys.

        With ``strict``, an unreadable database raises. Otherwise it counts as empty.
        """
        unsaved = self._unsaved.copy()  # first, since another thread may move them to the disk
        rows = self._read(lambda table: dict(table.rows()), strict) or {}
        for key in sorted(rows.keys() | unsaved.keys()):
            if entry := _either(self._decode(key, rows.pop(key, None)), unsaved.get(key)):
                yield entry

    def absorb(self, rows: Mapping[str, bytes]) -> Absorbed:
        """Merge encoded entries in, all or none. Count what became of them."""

        def write(database: "Database", wait: float) -> Absorbed:
            return database.write(lambda table: _merge_rows(rows, table.get, table.put), wait)

        def held(key: str) -> bytes | None:
            return codec.encode(self._unsaved[key]) if key in self._unsaved else None

        def hold(key: str, value: bytes) -> None:
            self._unsaved[key] = codec.decode(value)

        with self._lock:
            if counts := self._run("written", write, strict=True) if rows else None:
                self._forget_recent()
            return counts or _merge_rows(rows, held, hold)

    def damaged_keys(self) -> list[str]:
        rows = self._read(lambda table: table.rows(), strict=True) or ()
        return [key for key, value in rows if isinstance(_decoded(key, value), ValueError)]

    def remove(self, keys: list[str] | None) -> int:
        """Remove some entries, or all for None, and return how many."""
        with self._lock:
            removed = set(self._run("written", lambda db, wait: db.remove(keys, wait), True) or ())
            for key in list(self._unsaved) if keys is None else keys:
                if self._unsaved.pop(key, None):
                    removed.add(key)
            self._forget_recent()
            return len(removed)

    def _write(self, database: "Database", wait: float) -> None:
        """Write in short tries, since SQLite turns readers away while a writer waits to commit."""
        from convtune.cache.database import BusyError

        def write(table: "Table") -> list[Entry]:
            rows = ((self._decode(k, table.get(k)), entry) for k, entry in self._unsaved.items())
            merged = [merge(saved, entry) if saved else entry for saved, entry in rows]
            for entry in merged:
                table.put(entry.key, codec.encode(entry))
            return merged

        deadline, written = time.monotonic() + wait - _SHORT_WAIT, None
        while written is None and time.monotonic() < deadline:
            try:
                written = database.write(write, _SHORT_WAIT)
            except BusyError:
                time.sleep(_PAUSE)
        for entry in written or database.write(write, _SHORT_WAIT):
            self._remember(entry)
        self._seen = _Seen(())  # a coarse clock could leave the file's stamp unchanged
        self._unsaved.clear()

    def _read(self, query: Callable[["Table"], _T], strict: bool = False) -> _T | None:
        return self._run("read", lambda database, wait: database.read(query, wait), strict)

    def _run(self, action: str, operation: _Operation[_T], strict: bool = False) -> _T | None:
        """Run an operation on the database, if there is one. Repeat it if the file was damaged.

        A failure raises with ``strict``. Otherwise it warns, and waits are short until one works.
        """
        if self._database is None:
            return None
        from convtune.cache.database import RuinedError

        wait = UPKEEP_WAIT if strict else _SHORT_WAIT if self._troubled else LOCK_WAIT
        try:
            try:
                result = self._database.in_turn(operation, wait)
            except RuinedError as error:
                self._warn(f"was damaged ({error})")
                result = self._database.in_turn(operation, wait)
        except OSError as error:
            if strict:
                raise CacheError(f"the cache {self.place} cannot be {action}: {error}") from error
            self._troubled.add(action)
            self._warn(f"cannot be {action} ({error}); new results stay in memory until it can")
            return None
        self._troubled -= {"read", action}
        return result

    def _decode(self, key: str, data: bytes | None) -> Entry | None:
        entry = None if data is None else _decoded(key, data)
        if isinstance(entry, ValueError):
            self._warn(f"has a damaged entry ({entry}), which counts as missing")
            return None
        return entry

    def _remember(self, entry: Entry) -> None:
        with self._recent_lock:
            self._recent[entry.key] = entry

    def _forget_recent(self) -> None:
        with self._recent_lock:
            self._recent.clear()
            self._seen = _Seen(())

    def _warn(self, trouble: str) -> None:
        warn_once(self, f"the cache {self.place} {trouble}", CacheWarning)


def _either(saved: Entry | None, unsaved: Entry | None) -> Entry | None:
    return merge(saved, unsaved) if saved and unsaved else saved or unsaved


def _merge_rows(
    rows: Mapping[str, bytes], get: Callable[[str], bytes | None], put: Callable[[str, bytes], None]
) -> Absorbed:
    added = updated = superseded = 0
    for key, value in rows.items():
        old = get(key)
        if old == value:
            continue
        saved = None if old is None else _decoded(key, old)
        if not isinstance(saved, Entry):
            put(key, value)
            added += 1
        elif (merged := merge(saved, new := codec.decode(value))) != saved:
            put(key, codec.encode(merged))
            updated += 1
        elif new.generation < saved.generation:
            superseded += 1
    return Absorbed(added, updated, superseded)


def _decoded(key: str, data: bytes) -> Entry | ValueError:
    try:
        entry = codec.decode(data)
    except ValueError as error:
        return error
    return entry if entry.key == key else ValueError("it is stored under another problem's key")


def _environments(table: "Table") -> set[Environment]:
    """List the environments. Keys begin with theirs, so the index skips from each to the next."""
    found, position = set(), ""
    while (key := table.key_after(position)) is not None and key > position:
        found.add(parts_of_key(key)[0])
        position = after_environment(key)
    return found - {()}


def default_folder() -> Path:
    """Return the user's cache folder. With no home folder, return a path that cannot be made."""
    from platformdirs import user_cache_path

    with suppress(RuntimeError, KeyError):
        folder = user_cache_path("convtune", appauthor=False)
        if not folder.parts[0].startswith("~"):
            return folder.absolute()
    return Path(os.devnull, "no-home-folder").absolute()
