"""One cache under many writers, sudden death, forks, a full disk and closed doors."""

import json
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

import convtune as ct
from convtune.cache import exchange, store
from tests.cache.support import CHILD, OBEY_PERMISSIONS, numbered, source, sql, stored, write
from tests.support import needs_posix, python, python_command

THREADS = """
    import itertools, os, threading
    from convtune.cache import tiers
    from convtune.cache.entry import Rejection
    from tests.cache.support import entry
    cache, me = tiers.open_store(ct.config.current().cache_dir), sys.argv[1]
    def work(thread):
        for number in itertools.count():
            name = f"{me}.{thread}.{number}"
            if number == 1:
                source(8 + thread % 4)
            cache.put(entry(f"own={name}"))
            cache.put(entry("all")._replace(rejections=(Rejection(name, "wrong", 1),)))
            assert not caught, caught
            os.write(1, f"{name}\\n".encode())
    threading.excepthook = lambda failure: (sys.__excepthook__(*failure[:3]), os._exit(1))
    for thread in range(16):
        threading.Thread(target=work, args=(thread,), daemon=True).start()
    threading.Event().wait()  # without its parent, a write fails and ends it
"""


@needs_posix
def test_16_threads_in_each_of_8_processes_are_killed_and_nothing_finished_is_lost(cache_dir):
    finished, codes = [], []

    def live_and_die(slot):
        chance = random.Random(slot)
        for life in range(2):  # the second starts among the others' half-written transactions
            command = python_command(CHILD + THREADS, f"{slot}.{life}")
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
                finished.extend(writer.stdout.readline() for _ in range(chance.randint(5, 25)))
                time.sleep(chance.random() / 20)
                writer.kill()
                finished.extend(writer.stdout)
            codes.append(writer.returncode)

    keepers = [threading.Thread(target=live_and_die, args=(slot,)) for slot in range(8)]
    for keeper in keepers:
        keeper.start()
    for keeper in keepers:
        keeper.join()
    assert codes == [-signal.SIGKILL] * 16
    names, found = set(map(str.strip, finished)), {known.problem: known for known in stored()}
    assert len(names) >= 80
    assert {f"own={name}" for name in names} <= found.keys()
    assert names <= found["all"].rejected
    tuned = {8 + int(name.split(".")[2]) % 4 for name in names if not name.endswith(".0")}
    assert all(source(width) == "cache" for width in tuned)
    assert sql(cache_dir, "PRAGMA integrity_check") == [("ok",)]
    assert not list(cache_dir.glob("*damaged*"))


@needs_posix
def test_an_import_that_is_killed_leaves_the_cache_as_before(tuned, tmp_path, cache_dir):
    ct.cache.load(tuned)
    before, size = stored(), (cache_dir / "cache.sqlite").stat().st_size
    code = """
        import os
        import sqlite3
        from convtune.cache.database import Table
        class Spilling(sqlite3.Connection):  # so that pages reach the file, as during a commit
            def execute(self, sql, *values):
                return super().execute(sql.replace("spill = OFF", "size = 1"), *values)
        put, connect = Table.put, sqlite3.connect
        sqlite3.connect = lambda *given, **more: connect(*given, **more, factory=Spilling)
        def put_or_die(table, key, value):
            put(table, key, value)
            if key.endswith("n=400"):
                os.kill(os.getpid(), 9)
        Table.put = put_or_die
        ct.cache.load(sys.argv[1])
    """
    done = subprocess.run(python_command(code, write(tmp_path / "many", numbered(500))))
    assert done.returncode == -signal.SIGKILL
    assert (cache_dir / "cache.sqlite").stat().st_size > size
    assert stored() == before


@needs_posix
def test_a_push_that_is_killed_leaves_no_bundle(tuned, tmp_path):
    ct.cache.load(tuned)
    code = """
        import os
        os.fsync = lambda file: os.kill(os.getpid(), 9)
        ct.cache.push(sys.argv[1])
    """
    assert subprocess.run(python_command(code, tmp_path / "fleet")).returncode == -signal.SIGKILL
    assert len(list((tmp_path / "fleet").iterdir())) == 1
    assert ct.cache.pull(tmp_path / "fleet").entries == 0
    assert ct.cache.push(tmp_path / "fleet") == 2


@needs_posix
def test_children_forked_amid_writes_and_a_fetch_use_every_layer(tuned, web):
    code = """
    import os, signal, threading, time
    from convtune.cache import tiers, shared
    from tests.cache.support import entry
    warnings.simplefilter("ignore", DeprecationWarning)
    ct.configure(shared=sys.argv[1])
    cache, fetch = tiers.open_store(ct.config.current().cache_dir), shared.Source._fetch
    parent, forked = os.getpid(), threading.Event()
    shared.Source._fetch = lambda self: (os.getpid() != parent or forked.wait()) and fetch(self)
    def write():
        seconds = 0
        while not forked.wait(seconds):  # the lock is free half of the time, on a slow disk too
            start = time.monotonic()
            cache.put(entry(f"n={time.time_ns()}"))
            seconds = time.monotonic() - start
    threads = [threading.Thread(target=write), threading.Thread(target=source, args=(9,))]
    for thread in threads:
        thread.start()
    while not tiers.opened._sources:
        time.sleep(0.001)
    for width in range(10, 14):
        if (child := os.fork()) == 0:
            signal.alarm(100)
            print(source(8), source(width), len(caught), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    forked.set()
    """
    assert python(CHILD + code, f"{web.url}/tuned.jsonl").splitlines() == ["cache tuned 0"] * 4
    assert {source(width) for width in range(10, 14)} == {"cache"}


FAILING = """
    import json
    def failure(function, *arguments):
        try:
            function(*arguments)
        except ct.CacheError as error:
            return str(error)
"""


@needs_posix
def test_a_full_disk_fails_no_convolution_and_spoils_no_file(tuned, tmp_path, restart):
    many = write(tmp_path / "many.jsonl", numbered(300))
    ct.cache.load(tuned)
    published = tuned.read_bytes()
    code = """
    import resource
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, most))  # no file can grow past this
    found = [source(8), source(10), source(11), source(10)]
    failures = [
        failure(ct.cache.export, sys.argv[1]),
        failure(ct.cache.push, sys.argv[1] + ".fleet"),
        failure(ct.cache.load, sys.argv[2]),
    ]
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    print(json.dumps([found, failures, caught]))
    """
    found, failures, caught = json.loads(python(CHILD + FAILING + code, tuned, many))
    assert found == ["cache", "tuned", "tuned", "cache"]
    assert all("cannot be written" in message for message in failures + caught)
    assert len(caught) == 1
    assert [path.read_bytes() for path in tuned.parent.rglob("*") if path.is_file()] == [published]
    restart()
    # What waited in memory was saved at the exit, when there was room again.
    assert ([source(width) for width in (8, 9, 10, 11)], len(stored())) == (["cache"] * 4, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="drops Linux capabilities")
def test_an_unwritable_folder_still_serves_and_can_be_exported(tuned, tmp_path, cache_dir):
    ct.cache.load(tuned)
    (cache_dir / "cache.sqlite").chmod(0o444)
    cache_dir.chmod(0o555)
    code = """
    found = [source(8), len(caught), source(10), source(11), source(10), len(caught)]
    failures = [failure(ct.cache.load, sys.argv[1]), failure(ct.cache.push, sys.argv[2])]
    print(json.dumps([found, failures, ct.cache.export(sys.argv[1], force=True)]))
    """
    many = write(tmp_path / "many.jsonl", numbered(3))
    printed = python(OBEY_PERMISSIONS + CHILD + FAILING + code, many, cache_dir)
    cache_dir.chmod(0o755)
    found, failures, exported = json.loads(printed)
    assert (found, exported) == (["cache", 0, "tuned", "tuned", "cache", 1], 4)
    assert all("cannot be written" in message for message in failures)
    assert stored() == list(exchange.read(tuned))


def test_an_import_into_a_locked_cache_gives_up(tuned, cache_dir, monkeypatch):
    source(10)
    monkeypatch.setattr(store, "UPKEEP_WAIT", 0.05)
    with pytest.raises(ct.CacheError, match="locked"):
        store.Store(cache_dir)._database.write(lambda table: ct.cache.load(tuned), 1)
    assert len(stored()) == 1


def test_an_import_into_a_ruined_cache_sets_it_aside(tuned, cache_dir):
    cache_dir.mkdir()
    (cache_dir / "cache.sqlite").write_text("ruined" * 99)
    with pytest.warns(ct.CacheWarning, match="was damaged"):
        assert ct.cache.load(tuned).added == 2
    assert [path.read_text() for path in cache_dir.glob("*damaged*")] == ["ruined" * 99]
