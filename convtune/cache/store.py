"""The cache of one folder: memory in front of a database whose troubles never fail a caller."""

import atexit
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from convtune.cache import codec
from convtune.cache.entry import Entry, merge
from convtune.config import OFF
from convtune.errors import CacheWarning
from convtune.forking import after_fork
from convtune.notices import warn_once

if TYPE_CHECKING:
    from convtune.cache.database import Database, Table

LOCK_WAIT = 5.0  # seconds
_WAIT_IN_TROUBLE = 0.02
_MOST_REMEMBERED = 512
_T = TypeVar("_T")


class Store:
    def __init__(self, folder: Path | None) -> None:
        self._database: Database | None = None
        if folder is not None:
            from convtune.cache import database

            self._database = database.Database(folder)
        self.place = "in memory" if self._database is None else str(self._database.path)
        self._lock = threading.RLock()  # held to write; reading needs none
        self._recent: dict[str, Entry] = {}  # a bounded copy of what is on disk
        self._unsaved: dict[str, Entry] = {}
        self._troubled: set[str] = set()

    def get(self, key: str, refresh: bool = False) -> Entry | None:
        """Return an entry. ``refresh`` looks for what other processes have added to it."""
        unsaved, saved = self._unsaved.get(key), self._recent.get(key)
        if saved is None or refresh:
            saved = self._read(lambda table: self._decode(key, table.get(key))) or saved
            if saved is not None:
                self._remember(saved)
        return merge(saved, unsaved) if saved and unsaved else saved or unsaved

    def put(self, entry: Entry) -> Entry:
        """Merge an entry into the cache, and return the result."""
        with self._lock:
            waiting = self._unsaved.get(entry.key)
            self._unsaved[entry.key] = merge(waiting, entry) if waiting else entry
            self.save()
            return self.get(entry.key) or entry

    def save(self, patiently: bool = False) -> bool:
        """Write what is only in memory, and tell whether all is now on disk."""
        with self._lock:
            if patiently:
                self._troubled.clear()
            if self._unsaved and self._database is not None:
                self._attempt("written", self._write)
            return not self._unsaved

    def all_keys(self) -> list[str]:
        return sorted({*self._unsaved.copy(), *(self._read(lambda table: table.keys()) or ())})

    def entries(self) -> Iterator[Entry]:
        """Yield every readable entry, in the order of the keys."""
        rows = dict(self._read(lambda table: list(table.rows())) or ())
        unsaved = self._unsaved.copy()
        for key in sorted(rows.keys() | unsaved.keys()):
            saved, waiting = self._decode(key, rows.get(key)), unsaved.get(key)
            if entry := merge(saved, waiting) if saved and waiting else saved or waiting:
                yield entry

    def _write(self, database: "Database", wait: float) -> None:
        written = []
        with database.writing(wait) as table:
            for key, entry in self._unsaved.items():
                saved = self._decode(key, table.get(key))
                written.append(merge(saved, entry) if saved else entry)
                table.put(key, codec.encode(written[-1]))
        for entry in written:
            self._remember(entry)
        self._unsaved.clear()

    def _read(self, query: Callable[["Table"], _T]) -> _T | None:
        def read(database: "Database", wait: float) -> _T | None:
            with database.reading(wait) as table:
                return None if table is None else query(table)

        return self._attempt("read", read)

    def _attempt(self, action: str, operation: Callable[["Database", float], _T]) -> _T | None:
        """After one long wait has failed, later ones are short until the operation works again."""
        if self._database is None:
            return None
        from convtune.cache.database import RuinedError

        for _ in range(2):
            try:
                result = operation(
                    self._database, _WAIT_IN_TROUBLE if self._troubled else LOCK_WAIT
                )
            except RuinedError as error:
                self._warn(f"was damaged ({error})")
            except OSError as error:
                self._troubled.add(action)
                self._warn(f"cannot be {action} ({error}); new results stay in memory until it can")
                return None
            else:
                self._troubled -= {"read", action}
                return result
        return None

    def _decode(self, key: str, data: bytes | None) -> Entry | None:
        if data is None:
            return None
        try:
            entry = codec.decode(data)
            if entry.key != key:
                raise ValueError("it is stored under another problem's key")
        except ValueError as error:
            self._warn(f"has a damaged entry ({error}), which counts as missing")
            return None
        return entry

    def _remember(self, entry: Entry) -> None:
        if len(self._recent) >= _MOST_REMEMBERED:
            with suppress(StopIteration, RuntimeError):  # another thread was there first
                self._recent.pop(next(iter(self._recent)), None)
        self._recent[entry.key] = entry

    def _warn(self, trouble: str) -> None:
        warn_once(self, f"the cache {self.place} {trouble}", CacheWarning)


_stores: dict[str | None, Store] = {}


def default_folder() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("convtune", appauthor=False).absolute()


def open_store(cache_dir: str | None) -> Store:
    """Return the process's one store for a value of the setting."""
    if cache_dir not in _stores:
        if cache_dir is None:
            return _stores.setdefault(None, open_store(str(default_folder())))
        _stores.setdefault(cache_dir, Store(None if cache_dir == OFF else Path(cache_dir)))
    return _stores[cache_dir]


@after_fork
def _new_locks() -> None:
    for store in _stores.values():
        store._lock = threading.RLock()


@atexit.register
def _save_all() -> None:
    for store in list(_stores.values()):
        with suppress(CacheWarning):
            store.save()
