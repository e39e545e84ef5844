"""Machines that write one bundle at the same time keep each other's entries, in any store."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import convtune as ct
from convtune.cache import exchange, places
from tests.cache.support import entry, numbered, write


@pytest.fixture
def memory(tmp_path, monkeypatch):
    """A store in memory. fsspec's own listing fails if another thread deletes a file meanwhile."""
    lock = threading.RLock()

    def alone(method):
        def locked(*arguments, **options):
            with lock:
                return method(*arguments, **options)

        return locked

    for name in ("ls", "info", "rm", "rm_file"):
        monkeypatch.setattr(MemoryFileSystem, name, alone(getattr(MemoryFileSystem, name)))
    return f"memory://{tmp_path.name}-{time.time_ns()}"


@pytest.fixture
def plain_s3(bucket, monkeypatch):
    """A bucket on a server that refuses conditions."""
    from botocore.exceptions import ClientError

    system = fsspec.get_filesystem_class("s3")
    honest = system._pipe_file

    async def refusing(self, path, data, **options):
        if options.keys() & {"IfMatch", "IfNoneMatch"}:
            raise OSError from ClientError({"Error": {"Code": "NotImplemented"}}, "PutObject")
        return await honest(self, path, data, **options)

    monkeypatch.setattr(system, "_pipe_file", refusing)
    system.clear_instance_cache()
    yield bucket
    system.clear_instance_cache()


def folder_in(request, store):
    found = request.getfixturevalue(store)
    return "gs://team/fleet" if store == "gcs" else f"{found}/fleet"


def locks(folder):
    return [name for name in places.place(folder).ignored() if name.endswith(".lock")]


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("store", ["bucket", "gcs"])
def test_a_writer_that_is_overtaken_reads_again(request, monkeypatch, store, before):
    url, honest = f"{folder_in(request, store)}/a +&.jsonl", places.Place.write
    rivals = [entry("rival")]
    if before:
        write(url, numbered(before))

    def overtaken(place, data):
        if rivals:
            exchange.write([rivals.pop()], url)
        honest(place, data)

    monkeypatch.setattr(places.Place, "write", overtaken)
    assert exchange.write([entry("own")], url) == before + 2
    assert set(exchange.read(url)) == {*numbered(before), entry("rival"), entry("own")}


@pytest.mark.parametrize("store", ["gcs", "memory", "plain_s3"])
def test_simultaneous_writers_lose_nothing(request, monkeypatch, store):
    folder, entries = folder_in(request, store), numbered(6)
    start, honest = threading.Barrier(len(entries)), places.Place.write

    def slow(place, data):
        time.sleep(0.05)  # so that all have read the bundle before any has written it
        honest(place, data)

    def add(known):
        start.wait()
        exchange.write([known], f"{folder}/all.jsonl.gz")

    monkeypatch.setattr(places.Place, "write", slow)
    with ThreadPoolExecutor(len(entries)) as pool:
        list(pool.map(add, entries))
    assert (list(exchange.read(folder)), locks(folder)) == (entries, [])


def test_two_writers_that_both_found_no_lock_do_not_both_take_it(memory, monkeypatch):
    honest, rivals, holders = MemoryFileSystem.pipe_file, threading.Barrier(2), []
    first_tries = [rivals, rivals]

    def together(system, path, data, **options):
        if first_tries:
            first_tries.pop().wait()
        honest(system, path, data, **options)

    def work():
        holders.append(1)
        time.sleep(0.1)
        count = len(holders)
        holders.pop()
        return count

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", together)
    with ThreadPoolExecutor(2) as pool:
        targets = [places.place(f"{memory}/a.jsonl") for _ in range(2)]
        assert list(pool.map(lambda target: target.exclusively(work), targets)) == [1, 1]


def test_an_old_listing_that_another_thread_has_cached_is_not_used(plain_s3, monkeypatch):
    url = write(f"{plain_s3}/fleet/a.jsonl", numbered(1))
    target = places.place(url)
    target._system.ls(f"{plain_s3}/fleet")
    monkeypatch.setattr(target._system, "invalidate_cache", lambda path=None: None)  # it came late
    assert exchange.write([entry("own")], url) == 2


def test_a_dead_writers_lock_is_named_and_stops_only_its_own_bundle(memory, monkeypatch):
    name = f"a.jsonl.{'0' * 32}.lock"
    places.place(memory).write(b"held", name)
    monkeypatch.setattr(places.lock_files, "WRITER_WAIT", 0.1)
    with pytest.raises(ct.CacheError, match=f"if none is running, delete {name}"):
        exchange.write(numbered(1), f"{memory}/a.jsonl")
    assert exchange.write(numbered(1), f"{memory}/a.jsonl.gz") == 1
    assert locks(memory) == [name]


def test_an_interrupted_writer_leaves_no_lock(memory):
    def interrupted():
        assert len(locks(memory)) == 1
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        places.place(f"{memory}/a.jsonl").exclusively(interrupted)
    assert locks(memory) == []


def forbidden(*arguments, **options):
    raise PermissionError


def test_a_lock_needs_no_right_to_delete_but_one_to_list(memory, monkeypatch):
    monkeypatch.setattr(places.remote, "_OBJECT_STORES", {"memory"})
    monkeypatch.setattr(places.lock_files, "WRITER_WAIT", 0.1)
    monkeypatch.setattr(MemoryFileSystem, "rm_file", forbidden)
    assert [exchange.write([known], f"{memory}/a.jsonl") for known in numbered(2)] == [1, 2]
    monkeypatch.setattr(MemoryFileSystem, "ls", forbidden)
    with pytest.raises(ct.CacheError, match="right to list the folder; 'push'"):
        exchange.write(numbered(3), f"{memory}/a.jsonl")


@pytest.mark.parametrize("layer", ["simplecache", "filecache"])
def test_a_writer_does_not_read_a_cached_copy(memory, layer, monkeypatch, tmp_path):
    monkeypatch.setitem(fsspec.config.conf, layer, {"cache_storage": str(tmp_path / "copies")})
    url, entries = f"{memory}/a.jsonl", numbered(3)
    exchange.write(entries[:1], url)
    exchange.read(f"{layer}::{url}")
    exchange.write(entries[1:2], url)
    exchange.write(entries[2:], f"{layer}::{url}")
    assert list(exchange.read(url)) == entries
