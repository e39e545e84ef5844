"""Shards, time limits, worker processes and Ray."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

import convtune as ct
from convtune import workloads
from convtune.cache.store import Store
from convtune.warming import session as session_module
from convtune.warming import worker
from convtune.warming.scheduling import cost, shard_of
from tests.cli.support import counts, run
from tests.support import NEVER, python, python_command, random

LAYER = {"input": [8, 10, 10], "filters": 8, "kernel": 3, "passes": "forward", "dtype": "float16"}


@pytest.fixture
def layers(tmp_path):
    path = tmp_path / "w.json"
    path.write_text(json.dumps({"conv": [LAYER | {"batch": "1-6"}]}))
    return path


def batches(cache_dir):
    return sorted(int(entry.problem[2:].partition("x")[0]) for entry in Store(cache_dir).entries())


@pytest.mark.parametrize("count", [1, 3, 7, 500])
def test_the_shards_add_up_to_exactly_the_whole(count):
    whole = workloads.load(["resnet50", "unet3d"])
    shards = [shard_of(whole, f"{index}/{count}").jobs for index in range(count)]
    assert sorted(job for shard in shards for job in shard) == sorted(whole.jobs)
    loads = [sum(cost(job.problem) for job in shard) for shard in shards]
    assert max(loads) - min(loads) <= max(cost(job.problem) for job in whole)


def test_a_shard_is_the_same_in_any_process_and_for_any_order_of_files():
    code = """
        from convtune.warming.scheduling import shard_of
        from convtune.workloads import load
        print(sorted(str(job.problem) for job in shard_of(load(sys.argv[1:]), (1, 4))))
    """
    assert python(code, "resnet50", "wav2vec2") == python(code, "wav2vec2", "resnet50")


def test_shards_in_caches_of_their_own_join_through_bundles(layers, tmp_path):
    for index in range(2):
        options = ("--device", "cpu", "--shard", f"{index}/2", "--cache-dir", "off")
        assert counts("warm", layers, *options, "-o", tmp_path / f"{index}.jsonl") == (
            3,
            3,
            0,
            0,
            0,
        )
    run("import", tmp_path / "0.jsonl", tmp_path / "1.jsonl")
    assert "6 of 6 entries fit this machine" in run("check", layers, "--device", "cpu").stdout
    ct.warm(layers, device="cpu", batch=2, output=tmp_path / "one.jsonl")
    assert json.loads((tmp_path / "one.jsonl").read_text().splitlines()[0]) == {
        "convtune": 1,
        "entries": 1,
    }


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--shard", "2/2", "I from 0 to N-1"),
        ("--shard", "1", "I/N"),
        ("--time-limit", "soon", "such as 10m"),
    ],
)
def test_bad_options(layers, option, value, message):
    assert message in run("warm", layers, option, value, code=2).stderr


def test_a_bundle_that_cannot_be_written_is_known_before_tuning(layers, cache_dir):
    with pytest.raises(ct.ConvtuneError):
        ct.warm(layers, device="cpu", output=layers.parent)
    assert not cache_dir.exists()


def test_the_time_limit_takes_the_costliest_first_and_stops_cleanly(layers, cache_dir, monkeypatch):
    run("warm", layers, "--device", "cpu", "--batch", "1")
    monkeypatch.setattr(
        session_module, "time", SimpleNamespace(monotonic=lambda: 40 * ct.stats().tuned)
    )
    assert counts("warm", layers, "--device", "cpu", "--time-limit", "1m", code=1) == (
        6,
        2,
        1,
        3,
        0,
    )
    assert batches(cache_dir) == [1, 5, 6]
    assert counts("warm", layers, "--device", "cpu") == (6, 3, 3, 0, 0)


WORKER = """
    import os
    from convtune import backends
    from convtune.core import children
    from convtune.warming.server import Server, main
    from tests.devices import Emulated
    gpus = Emulated("h100", "a100", "h100")
    backends._gpus, serve = gpus.gpus, Server.serve

    def logged(server, request):
        assert server.start().name == f"cuda:{gpus.runtime.thread.device}"
        batch = request.problem.x[0]
        with open(sys.argv[1], "a+") as log:
            log.seek(0)
            first_try = not any(line.split()[2] == str(batch) for line in log)
            print(os.getpid(), server.start().name, batch, file=log)
        print("noise on standard output")
        if str(batch) == sys.argv[2] and first_try:
            os.kill(os.getpid(), 9)
        if str(batch) == sys.argv[3]:
            raise RuntimeError("an illegal memory access")
        return serve(server, request)

    Server.serve = logged
    children.run(main)
"""


@pytest.fixture
def workers(emulate, tmp_path, monkeypatch):
    """Three emulated GPUs of two models, in this process and in its workers."""

    def install(dies_once="", crashes=""):
        monkeypatch.setattr(
            worker, "COMMAND", python_command(WORKER, tmp_path / "log", dies_once, crashes)
        )
        emulate("h100", "a100", "h100")
        return lambda: [line.split() for line in (tmp_path / "log").read_text().splitlines()]

    return install


@pytest.mark.cudnn
def test_device_all_has_a_process_for_each_gpu_and_tunes_once_for_each_model(workers, layers):
    log = workers()
    result = run("warm", layers, "--device", "all")
    assert "12 problems: 12 tuned" in result.stdout
    assert all(f"device cuda:{index}: NVIDIA" in result.stdout for index in range(3))
    by_model = [
        sorted(batch for _, name, batch in log() if (name == "cuda:1") == a100)
        for a100 in (False, True)
    ]
    assert by_model == [list("123456")] * 2
    processes = {(int(process), name) for process, name, _ in log()}
    assert (
        len(processes)
        == len({name for _, name in processes})
        == len({process for process, _ in processes})
    )
    for process, _ in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)
    assert counts("check", layers, "--device", "cuda:2") == (6, 0, 6, 0, 0)
    assert counts("warm", layers, "--device", "all", "--batch", "1", "--retune") == (2, 2, 0, 0, 0)
    assert counts("check", layers, "--device", "all") == (12, 0, 12, 0, 0)


@pytest.mark.cudnn
def test_a_death_costs_a_retry_and_a_problem_that_always_crashes_fails_alone(
    workers, layers, cache_dir
):
    log = workers(dies_once=3, crashes=2)
    result = run("warm", layers, "--device", "all", "--batch", "1-3", code=1)
    assert "6 problems: 4 tuned, 0 cached, 0 missing, 2 failed" in result.stdout
    assert "3 workers died" in result.stderr
    assert "an illegal memory access" in result.stderr
    assert batches(cache_dir) == [1, 1, 3, 3]
    assert [batch for _, _, batch in log()].count("3") >= 3


@pytest.mark.cudnn
def test_when_no_worker_can_start(emulate, layers, monkeypatch):
    emulate("h100")
    monkeypatch.setattr(worker, "COMMAND", [sys.executable, "-c", "exit(7)"])
    assert (
        "no worker could start: its process ended with code 7"
        in run("warm", layers, "--device", "all", code=1).stderr
    )


def test_device_all_without_a_gpu_is_the_cpu(layers, monkeypatch):
    def no_gpus():
        raise ct.DeviceError("no GPU was found")

    monkeypatch.setattr(ct.backends, "gpus", no_gpus)
    assert run("warm", layers, "--device", "all").stdout.startswith("device cpu: ")


# The command, which waits for a line before it hands out its third problem.
PAUSING = """
    import itertools
    from convtune.cli import main
    from convtune.warming.session import Session
    numbers = itertools.count(1)
    def request(*given, real=Session._request):
        if next(numbers) == 3:
            print("midway", file=sys.__stdout__, flush=True)
            sys.stdin.readline()
        return real(*given)
    Session._request = request
    main()
"""


def test_a_real_local_ray_with_a_worker_killed_midway(layers, tmp_path):
    pytest.importorskip("ray")
    psutil = pytest.importorskip("psutil")
    options = ["warm", layers, "--ray", "local", "--device", "cpu", "--batch", "1-60", "--json"]
    environment = os.environ | {"HOME": str(tmp_path)}  # Ray keeps a token there
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python_command(PAUSING, *options), env=environment, **pipes) as driver:
        assert driver.stdout.readline() == b"midway\n"
        titles, sockets = {}, []
        for process in psutil.Process(driver.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):  # Ray starts some that soon end
                titles[process] = " ".join(process.cmdline())
                sockets += process.net_connections("tcp")
        (actor,) = (process for process, title in titles.items() if "ray::Server" in title)
        actor.kill()
        printed, _ = driver.communicate(b"\n", timeout=2 * NEVER)
    assert (driver.returncode, json.loads(printed)["tuned"]) == (0, 60)
    assert sockets
    assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} <= {"127.0.0.1", "::1"}
    assert not any("dashboard.py" in title for title in titles.values())
    x, w = random((30, 8, 10, 10), "float16"), random((8, 8, 3, 3), "float16")
    assert ct.plan_forward(x, w).source == "cache"


def test_ray_that_is_not_installed_or_gets_one_gpus_name(layers, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "the extra ray" in run("warm", layers, "--ray", "local", code=1).stderr
    assert (
        "with ray, device is"
        in run("warm", layers, "--ray", "local", "--device", "cuda:1", code=2).stderr
    )
