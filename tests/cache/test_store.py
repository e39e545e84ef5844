"""The cache on disk: what it keeps, and how it behaves in trouble."""

import json
import os
import signal
import sqlite3
import subprocess
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given
from sqlitedict import SqliteDict

import convtune as ct
from convtune.cache import codec, store
from convtune.cache.database import BusyError, Database
from convtune.cache.entry import Rejection, merge
from convtune.cache.store import Store
from tests.cache.drawn import entries, entry
from tests.cache.support import sql
from tests.support import counting, needs_posix, python, python_command, random

W = random((2, 2, 3))


def source(width):
    return ct.plan_forward(random((1, 2, width)), W).source


def rewrite(folder, change):
    for key, value in sql(folder, "SELECT key, value FROM entries"):
        record = json.loads(value)
        change(record)
        sql(folder, "UPDATE entries SET value = ? WHERE key = ?", json.dumps(record), key)


def test_a_new_process_hits():
    chosen = ct.plan_forward(random((1, 2, 8)), W).algorithm
    code = """
        plan = ct.plan_forward(np.ones((1, 2, 8), "float32"), np.ones((2, 2, 3), "float32"))
        print(plan.source, plan.algorithm, ct.stats().tuned)
    """
    assert python(code).split() == ["cache", chosen, "0"]


def test_the_default_folder_is_the_users_and_off_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "default"))
    ct.configure(cache_dir="off")
    assert [source(8), source(8)] == ["tuned", "cache"]
    assert list(tmp_path.iterdir()) == []
    ct.configure(cache_dir=None)
    source(8)
    assert len(list((tmp_path / "default").rglob("convtune/**/cache.sqlite"))) == 1


def test_sqlitedict_reads_the_store(cache_dir):
    plan = ct.plan_forward(random((1, 2, 8)), W)
    with SqliteDict(
        str(cache_dir / "cache.sqlite"), tablename="entries", decode=json.loads
    ) as table:
        (record,) = table.values()
    assert [m["algorithm"] for m in record["searches"][0]["measurements"]] == [
        m.algorithm for m in plan.measurements
    ]
    assert sql(cache_dir, "PRAGMA journal_mode") == [("delete",)]


def test_entries_of_other_hardware_are_kept_and_never_applied(cache_dir, restart, monkeypatch):
    environment = ct.backends.host().environment
    for name in ("device", "threads", "kernels"):
        with monkeypatch.context() as patch:
            patch.setitem(environment, name, "61")
            assert source(8) == "tuned"
        restart()
    with ct.settings(on_miss="error"), pytest.raises(ct.CacheMissError, match="here, 61 there"):
        source(8)
    assert source(8) == "tuned"
    assert len(sql(cache_dir, "SELECT key FROM entries")) == 4


@pytest.mark.parametrize(
    "value", [b'{"broken', b"\xff\xfe\x00", b"[]", b"{}", None, 7, b"[" * 10**5], ids=range(7)
)
def test_a_damaged_entry_misses_and_the_others_live(cache_dir, restart, value):
    source(8), source(9)
    sql(cache_dir, "UPDATE entries SET value = CAST(? AS TEXT) WHERE key LIKE '%x=1x2x8 %'", value)
    restart()
    with pytest.warns(ct.CacheWarning, match="damaged entry") as caught:
        assert [source(9), source(8)] == ["cache", "tuned"]
    assert [warning.filename for warning in caught] == [__file__]
    restart()
    assert source(8) == "cache"


@pytest.mark.parametrize("damage", ["garbage", "truncated", "half a header", "schema"])
def test_a_ruined_file_is_set_aside(cache_dir, restart, damage):
    filled = Store(cache_dir)
    for number in range(60):
        filled.put(entry(f"n={number}", *"abcdefgh"))
    path = cache_dir / "cache.sqlite"
    whole = path.read_bytes()
    ruin = {
        "garbage": b"no database" * 99,
        "truncated": whole[: len(whole) // 2],
        "half a header": whole[:50],
        "schema": whole.replace(b"CREATE TABLE", b"CREATE \xeeABLE"),
    }[damage]
    path.write_bytes(ruin)
    with pytest.warns(ct.CacheWarning, match="was damaged") as caught:
        assert source(8) == "tuned"
    assert len(caught) == 1
    assert [kept.read_bytes() for kept in cache_dir.glob("cache.sqlite.damaged-*")] == [ruin]
    restart()
    assert source(8) == "cache"
    assert (len(list(Store(cache_dir).entries())) > 10) == (damage == "truncated")


def test_a_newer_format_is_left_alone(cache_dir, restart):
    source(8)
    sql(cache_dir, "PRAGMA user_version = 99")
    before = (cache_dir / "cache.sqlite").read_bytes()
    restart()
    with pytest.warns(ct.CacheWarning, match="format 99"):
        assert [source(9), source(9)] == ["tuned", "cache"]
    assert (cache_dir / "cache.sqlite").read_bytes() == before


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    ct.configure(cache_dir=tmp_path / "file" / "cache")
    with pytest.warns(ct.CacheWarning, match="cannot be written") as caught:
        assert [source(8), source(9), source(8)] == ["tuned", "tuned", "cache"]
    assert len(caught) == 1


def test_a_held_lock_costs_one_bounded_wait_and_loses_nothing(cache_dir, restart, monkeypatch):
    source(7)
    monkeypatch.setattr(store, "LOCK_WAIT", 0.25)
    waits, connect = [], sqlite3.connect
    code = """
        import sqlite3
        connection = sqlite3.connect(sys.argv[1])
        connection.execute("BEGIN EXCLUSIVE")
        input("\\n")
    """
    command = python_command(code, cache_dir / "cache.sqlite")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        monkeypatch.setattr(
            sqlite3,
            "connect",
            lambda name, **more: waits.append(more["timeout"]) or connect(name, **more),
        )
        with pytest.warns(ct.CacheWarning, match="locked") as caught:
            assert [source(8), source(9), source(8)] == ["tuned", "tuned", "cache"]
        holder.communicate(b"\n")
    assert (len(caught), waits.count(0.25)) == (1, 1)
    source(10)
    restart()
    assert {source(width) for width in (7, 8, 9, 10)} == {"cache"}


@pytest.mark.parametrize("action", ["read", "write"])
def test_a_wait_goes_on_while_others_finish_their_writes(cache_dir, monkeypatch, action):
    old, new, honest = entry("old", "a"), entry("new", "a"), getattr(Database, action)
    Store(cache_dir).put(old)
    rivals = list("abcde")

    def overtaken(database, work, wait):
        if not rivals:
            return honest(database, work, wait)
        with closing(sqlite3.connect(database.path)) as rival, rival:
            rival.execute("INSERT INTO entries VALUES (?, zeroblob(9999))", [rivals.pop()])
        raise BusyError("database is locked")

    monkeypatch.setattr(store, "LOCK_WAIT", 0)  # so each rival costs a whole wait
    monkeypatch.setattr(Database, action, overtaken)
    cache = Store(cache_dir)
    assert (cache.get(old.key), cache.put(new), rivals) == (old, new, [])
    assert Store(cache_dir).get(new.key) == new


WRITER = """
    import pathlib, warnings
    from convtune.cache.entry import Entry, Rejection, Search
    from convtune.cache.store import Store
    warnings.simplefilter("error")
    cache, me, count = Store(pathlib.Path(sys.argv[1])), sys.argv[2], int(sys.argv[3])
    print("ready", flush=True)
    input()
    for number in range(count):
        for problem in (f"own={me}.{number}", "shared=1"):
            search = Search("normal", None, (ct.Measurement("a", 1.0, 0),))
            rejections = (Rejection(f"{me}.{number}", "wrong", 1),)
            cache.put(Entry((("device", "d"),), "forward", problem, 0, (search,), rejections))
        print(f"{me}.{number}", flush=True)
"""


@needs_posix
def test_racing_writers_lose_nothing_that_was_finished(cache_dir):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [
        subprocess.Popen(python_command(WRITER, cache_dir, n, 10**9 if n < 3 else 12), **pipes)
        for n in range(8)
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)

    def kill(number):
        """Each dies soon after its own first entry, and so keeps no other from the lock."""
        first = writers[number].stdout.readline().strip()
        time.sleep(0.003 * number)
        writers[number].kill()
        return first

    with ThreadPoolExecutor(3) as killers:
        finished = list(killers.map(kill, range(3)))
    for writer in writers:
        with writer:
            finished += writer.stdout.read().split()
    assert [writer.returncode for writer in writers] == [-signal.SIGKILL] * 3 + [0] * 5
    found = {item.problem: item for item in Store(cache_dir).entries()}
    assert len(finished) >= 63
    assert {f"own={name}" for name in finished} <= found.keys()
    assert set(finished) <= found["shared=1"].rejected


@needs_posix
def test_a_forked_child_reads_and_writes(restart):
    source(8)
    restart()
    source(9)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        signal.alarm(60)
        try:
            os._exit([source(8), source(9), source(10)] != ["cache", "cache", "tuned"])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert source(10) == "cache"


def test_a_name_that_no_longer_builds_gives_way_to_the_next_best(cache_dir, restart):
    chosen = ct.plan_forward(random((1, 2, 8)), W).algorithm
    gone = {"algorithm": "retired:tile=1,threads=1x1", "time": 1e-12, "workspace": 0}
    rewrite(cache_dir, lambda record: record["searches"][0]["measurements"].append(gone))
    restart()
    plan = ct.plan_forward(random((1, 2, 8)), W)
    assert (plan.source, plan.algorithm) == ("cache", chosen)


def test_a_table_of_which_nothing_builds_is_replaced_for_good(cache_dir, restart):
    source(8)
    gone = [{"algorithm": f"retired{n}", "time": 1.0, "workspace": 0} for n in range(50)]
    rewrite(cache_dir, lambda record: record["searches"][0].update(measurements=gone))
    for expected in ("tuned", "cache"):
        restart()
        assert source(8) == expected


def test_a_stored_workspace_is_never_trusted(cache_dir, restart):
    x = random((1, 2, 8))
    true = {m.algorithm: m.workspace for m in ct.plan_forward(x, W).measurements}
    rewrite(
        cache_dir,
        lambda record: [m.update(workspace=0) for m in record["searches"][0]["measurements"]],
    )
    restart()
    with ct.settings(workspace_limit=min(true.values())), counting() as grown:
        plan = ct.plan_forward(x, W)
    assert (plan.workspace, grown.tuned) == (min(true.values()), 0)


@given(entries, entries, entries)
def test_merge_is_commutative_associative_and_idempotent(a, b, c):
    assert codec.encode(merge(a, b)) == codec.encode(merge(b, a))
    assert codec.encode(merge(merge(a, b), c)) == codec.encode(merge(a, merge(b, c)))
    for each in (a, merge(a, b, c)):
        assert merge(each, each) == each == codec.decode(codec.encode(each))
        assert merge(*(codec.read_entry(line, [line]) for line in codec.lines(each))) == each


def test_merge_keeps_the_better_search_every_rejection_and_the_newest_generation():
    wrong = (Rejection("z", "wrong", 1),)
    few, many, quick = (
        entry("p", "a")._replace(rejections=wrong),
        entry("p", "a", "b"),
        entry("p", effort="quick"),
    )
    assert merge(merge(few, many), quick) == many._replace(
        searches=many.searches + quick.searches, rejections=wrong
    )
    retuned = entry("p", "c")._replace(generation=1)
    assert merge(merge(few, many), retuned) == retuned
    assert entry("p")._replace(rejections=(Rejection("z", "too strict", 0),)).rejected == set()
