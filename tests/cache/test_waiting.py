"""A hit that reads the database does not wait for another thread's write.

Each writer is held until the hit has returned, so a hit that waited would end as a miss or never.
"""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from convtune.cache import store, tiers
from convtune.cache.database import Database
from tests.cache.support import entry, source
from tests.support import NEVER


@pytest.fixture(autouse=True)
def warmed(restart, monkeypatch):
    source(8)
    restart()
    monkeypatch.setattr(store, "LOCK_WAIT", 4 * NEVER)


@contextmanager
def threads(release):
    """Give a pool, and let its writer go on before the pool is joined."""
    with ThreadPoolExecutor(2) as pool:
        try:
            yield pool
        finally:
            release()


def test_while_a_thread_is_in_a_large_write(cache_dir):
    inside, finish = threading.Event(), threading.Event()

    def write(table):
        table.put("large", bytes(2**23))  # more than SQLite's page cache
        inside.set()
        finish.wait()

    with threads(finish.set) as pool:
        writer = pool.submit(Database(cache_dir).write, write, NEVER)
        assert inside.wait(NEVER)
        assert pool.submit(source, 8).result(NEVER) == "cache"
    writer.result()


@pytest.mark.parametrize(
    ("held", "blocked"),
    [("BEGIN IMMEDIATE", "BEGIN IMMEDIATE"), ("BEGIN", "COMMIT")],
    ids=["behind a writer", "behind a reader"],
)
def test_while_a_thread_waits_for_the_lock(cache_dir, monkeypatch, held, blocked):
    waiting, connect = threading.Event(), sqlite3.connect

    def traced(*given, **more):
        connection = connect(*given, **more)
        connection.set_trace_callback(lambda sql: sql == blocked and waiting.set())
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    new = entry("n=1")
    with closing(connect(cache_dir / "cache.sqlite", isolation_level=None)) as holder:
        holder.execute(held).execute("SELECT * FROM entries").fetchall()
        with threads(holder.rollback) as pool:
            writer = pool.submit(tiers.open_store(str(cache_dir)).put, new)
            assert waiting.wait(NEVER)
            assert pool.submit(source, 8).result(NEVER) == "cache"
            assert not writer.done()
    assert store.Store(cache_dir).get(new.key) == writer.result() == new
