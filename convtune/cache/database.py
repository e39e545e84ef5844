"""The SQLite file, in sqlitedict's table format.

Every operation opens its own connection, so no connection is shared by threads or crosses a fork.
The file uses SQLite's rollback journal, because a write-ahead log fails on NFS.

SQLite's own locks end as soon as the process closes any descriptor of the file, as a backup does.
So whatever changes the file also holds a lock from ``file_locks``. Readers need none: they open the
file read-only, and look again under that lock before they believe it to be damaged.

Work is passed in as a function, because Ctrl-C can stop a Python context manager before it has
closed its connection.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from convtune.cache import similar
from convtune.cache.codec import DATABASE_NAME, FORMAT, decode, printable
from convtune.core import file_locks
from convtune.core.forking import delaying_forks

_SCHEMA = "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)"
_INDEX = f"CREATE INDEX IF NOT EXISTS by_layer_and_size ON entries ({similar.POSITION_SQL})"
_ROWS = "SELECT CAST(key AS BLOB), CAST(value AS BLOB) FROM entries"
_STORE = "INSERT OR REPLACE INTO entries VALUES (?, ?)"
_COARSEST_TICK = 2.0  # seconds, of the times that a file system records
_T = TypeVar("_T")

# A fork waits until no connection is open: the child would inherit SQLite's record of a lock that
# none of its threads will release. Readers and writers have a lock each, so that a reader never
# queues behind a writer. A thread that needs both takes the readers' lock first.
_writing, _reading = delaying_forks(), delaying_forks()


class BusyError(OSError):
    """Another connection held the database's lock for the whole wait."""


class RuinedError(OSError):
    """The file was not a usable database, and has been renamed."""


class _DamageError(OSError):
    """The file is damaged, or a read-only connection has met a write that never finished."""


class Table:
    """The table of entries, as one open connection sees it.

    No cursor is kept in a variable: through a traceback it would outlive its connection, with
    SQLite's lock.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def get(self, key: str) -> bytes | None:
        row = self._connection.execute(f"{_ROWS} WHERE key = ?", (key,)).fetchone()
        return None if row is None else row[1] or b""

    def put(self, key: str, value: bytes) -> None:
        self._connection.execute(_STORE, (key, value))

    def remove(self, keys: Iterable[str] | None) -> list[str]:
        """Remove rows by their numbers, since no text matches a damaged key. Return their keys."""
        wanted = None if keys is None else set(keys)
        rows = self._connection.execute("SELECT rowid, CAST(key AS BLOB) FROM entries").fetchall()
        doomed = {(at,): _text(key) for at, key in rows if wanted is None or _text(key) in wanted}
        self._connection.executemany("DELETE FROM entries WHERE rowid = ?", doomed)
        return list(doomed.values())

    def key_after(self, text: str) -> str | None:
        query = "SELECT CAST(key AS BLOB) FROM entries WHERE key > ? ORDER BY key LIMIT 1"
        row = self._connection.execute(query, (text,)).fetchone()
        return None if row is None else _text(row[0])

    def similar_keys(self, key: str) -> list[str]:
        """Return the keys of the same layer that are nearest in size."""
        return self._around(similar.POSITION_SQL, *similar.bounds(key))

    def adjacent_keys(self, key: str) -> list[str]:
        """Return the keys just before and after a key, in alphabetical order."""
        return self._around("key", "", key, similar.END)

    def _around(self, order: str, start: str, middle: str, end: str) -> list[str]:
        query = f"SELECT CAST(key AS BLOB) FROM entries WHERE {order} >= ? AND {order} < ?"
        sides = {"DESC": (start, middle), "ASC": (middle, end)}
        return [
            _text(key)
            for way, span in sides.items()
            for (key,) in self._connection.execute(
                f"{query} ORDER BY {order} {way} LIMIT {similar.EACH_SIDE}", span
            ).fetchall()
        ]

    def keys(self) -> list[str]:
        rows = self._connection.execute("SELECT CAST(key AS BLOB) FROM entries").fetchall()
        return [_text(key) for (key,) in rows]

    def rows(self) -> list[tuple[str, bytes]]:
        rows = self._connection.execute(f"{_ROWS} ORDER BY key").fetchall()
        return [(_text(key), value or b"") for key, value in rows]


class Database:
    """A cache folder's database. Every failure is raised as an ``OSError``."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / DATABASE_NAME
        self._name = str(self.path)

    def read(self, query: Callable[[Table], _T], wait: float) -> _T | None:
        """Return ``query(table)``, or None if there is no table yet. Nothing is created."""

        def ask(connection: sqlite3.Connection) -> _T | None:
            has_table = "SELECT 1 FROM sqlite_master WHERE name = 'entries'"
            return query(Table(connection)) if connection.execute(has_table).fetchall() else None

        def attempt(mode: str) -> _T | None:
            return self._connected(ask, mode, wait) if self.path.exists() else None

        with _reading:
            try:
                return attempt("ro")
            except _DamageError:
                return self._alone(lambda: attempt("rw"), wait)

    def write(self, change: Callable[[Table], _T], wait: float) -> _T:
        """Return ``change(table)``, from a transaction that locks other writers out."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return self._alone(lambda: self._transaction(change, wait), wait)

    def last_write(self) -> tuple[int, int, int]:
        """Return the file's inode, size and time of change, or zeros if there is no file."""
        try:
            status = os.stat(self._name)
        except OSError:
            return 0, 0, 0
        return status.st_ino, status.st_size, status.st_mtime_ns

    def stamp(self) -> tuple[int, ...]:
        """Return a value that changes when the file is written. It is much cheaper than a query."""
        inode, size, changed = self.last_write()
        # Two writes within one tick of a coarse clock look alike, so change again after the tick.
        return inode, size, changed, abs(time.time() - changed / 1e9) < _COARSEST_TICK

    def in_turn(self, operation: Callable[["Database", float], _T], wait: float) -> _T:
        """Return ``operation(self, wait)``. A wait counts only if nobody wrote during it.

        On a slow disk, many processes that each hold the lock briefly can outlast any fixed wait.
        """
        while True:
            before = self.last_write()
            try:
                return operation(self, wait)
            except BusyError:
                if self.last_write() == before:
                    raise

    def remove(self, keys: list[str] | None, wait: float) -> list[str]:
        """Remove some rows, or all for None, and return their keys. Nothing is created."""
        removed = self.write(lambda table: table.remove(keys), wait) if self.path.exists() else []
        if removed:
            with suppress(OSError):  # free their space, unless another connection uses the file
                self._alone(lambda: self._connected(lambda c: c.execute("VACUUM"), "rw", 0), 0)
        return removed

    def _alone(self, work: Callable[[], _T], wait: float) -> _T:
        """Do work while no other thread or process changes the file. Set a damaged file aside."""
        try:
            with _writing, file_locks.held(self.path.parent / file_locks.FOLDER / "database", wait):
                identity = _identity(self.path)
                try:
                    return work()
                except _DamageError as error:
                    raise self._set_aside(identity, str(error), wait) from error
        except TimeoutError:
            raise BusyError("database is locked") from None

    def _transaction(self, change: Callable[[Table], _T], wait: float) -> _T:
        def transact(connection: sqlite3.Connection) -> _T:
            connection.execute("PRAGMA cache_spill = OFF")  # a spill would lock readers out early
            connection.execute("BEGIN IMMEDIATE")
            connection.execute(_SCHEMA)
            connection.execute(_INDEX)
            connection.execute(f"PRAGMA user_version = {FORMAT}")
            result = change(Table(connection))
            connection.execute("COMMIT")
            return result

        with suppress(FileExistsError):  # SQLite's own mode, 0644, would ignore a umask of 002
            self.path.touch(exist_ok=False)
        return self._connected(transact, "rwc", wait)

    def _connected(self, work: Callable[[sqlite3.Connection], _T], mode: str, wait: float) -> _T:
        try:
            connection = _connection(self.path, mode, wait)
            try:
                (version,) = connection.execute("PRAGMA user_version").fetchone()
                if version > FORMAT:
                    raise OSError(f"it has format {version}, from a newer convtune than this one")
                return work(connection)
            finally:
                connection.close()
        except UnicodeDecodeError as error:  # SQLite's message quotes a damaged schema
            raise _DamageError("malformed database schema") from error
        except sqlite3.Error as error:
            code, cause = getattr(error, "sqlite_errorcode", 0) & 0xFF, printable(str(error))
            must_roll_back = mode == "ro" and code == sqlite3.SQLITE_READONLY
            if must_roll_back or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise _DamageError(cause) from error
            raise (BusyError if code == sqlite3.SQLITE_BUSY else OSError)(cause) from error

    def _set_aside(self, identity: int | None, error: str, wait: float) -> RuinedError:
        """Rename a damaged file, and copy its readable rows into a new database."""
        if _identity(self.path) != identity:
            return RuinedError(f"{error}; another process has replaced the file")
        ruin = self.path.with_name(f"{DATABASE_NAME}.damaged-{time.time_ns()}-{os.getpid()}")
        try:
            self.path.rename(ruin)
        except FileNotFoundError:
            return RuinedError(f"{error}; another process has set the file aside")
        rows = _salvage(ruin)

        def restore(table: Table) -> None:
            for key, value in rows:
                if table.get(key) is None:  # without locks, another process may have been quicker
                    table.put(key, value)

        if rows:
            self._transaction(restore, wait)
        return RuinedError(
            f"{error}; the file is kept as {ruin.name}, and {len(rows)} entries were saved from it"
        )


def _text(key: bytes | None) -> str:
    return (key or b"").decode(errors="replace")


def _connection(path: Path, mode: str, wait: float) -> sqlite3.Connection:
    # Slashes are quoted too: SQLite would take the server of a Windows share for a URI's host.
    address = f"file:{quote(os.fsencode(path), safe='')}?mode={mode}"
    return sqlite3.connect(address, timeout=wait, isolation_level=None, uri=True)


def _identity(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_ino
    return None


def _salvage(path: Path) -> list[tuple[str, bytes]]:
    """Return the rows that can be read from either end of a damaged table."""
    rows = {}
    for direction in ("ASC", "DESC"):
        with (
            suppress(sqlite3.Error, UnicodeDecodeError),
            closing(_connection(path, "ro", 0)) as connection,
        ):
            # With this, SQLite reads a file that is shorter than its header says.
            connection.execute("PRAGMA writable_schema = ON")
            for key, value in connection.execute(f"{_ROWS} ORDER BY rowid {direction}"):
                with suppress(ValueError):  # a page that was cut short reads as ending in zeros
                    if value and decode(value).key == _text(key):
                        rows[_text(key)] = value
    return list(rows.items())
