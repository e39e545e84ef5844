"""Gradual tuning on a GPU: no call waits for a compiler, and the program's pool is left alone."""

import threading
import time

import pytest

import convtune as ct
from convtune.tuning.search import gradual
from tests.backends.cuda.compiled import DEPTHWISE, SILU, plan_files
from tests.support import NEVER, assert_close

pytestmark = [pytest.mark.cudnn, pytest.mark.compiled]

BARE = DEPTHWISE._replace(bias=False, activation=None)


@pytest.fixture(autouse=True)
def a_step_at_every_call(cache_dir, monkeypatch):
    monkeypatch.setattr(gradual, "SHARE", 1e9)
    ct.configure(on_miss="gradual", effort="quick")


def serve_until_compiled(gpu, case):
    deadline, expected = time.monotonic() + NEVER, case.expected()
    while time.monotonic() < deadline:
        assert_close(case.run(gpu)[1], expected)
        if "payload" in gpu.cudnn.launches[-1].plan["engine"]:
            return
    pytest.fail("no compiled engine ever served")


@pytest.mark.parametrize("case", [SILU, BARE, BARE._replace(alpha=2.0, beta=0.25)])
def test_new_sizes_compile_nothing_even_beside_a_tuned_one(start, case):
    gpu = start()
    with ct.settings(on_miss="tune"):
        case.run(gpu)
    assert gpu.cudnn.compilations
    gpu.cudnn.compilations.clear()
    for size in (10, 11, 12):
        sized = case._replace(x=(2, 16, size, size))
        assert_close(sized.run(gpu)[1], sized.expected())
    assert not gpu.cudnn.compilations


@pytest.mark.parametrize("case", [SILU, BARE])
def test_a_search_compiles_on_another_thread_and_releases_no_memory(start, case):
    gpu = start()
    serve_until_compiled(gpu, case)
    assert threading.get_ident() not in gpu.cudnn.compilations
    assert not gpu.runtime.releases


def test_a_stored_choice_serves_once_another_thread_has_compiled_it(start, cache_dir):
    gpu = start()
    with ct.settings(on_miss="tune"):
        BARE.run(gpu)
    for path in plan_files(cache_dir):  # as on a machine that has only a bundle
        path.unlink()
    gpu, tuned = start(), ct.stats().tuned
    serve_until_compiled(gpu, BARE)
    assert len(gpu.cudnn.compilations) == 1 and threading.get_ident() not in gpu.cudnn.compilations
    assert ct.stats().tuned == tuned


def test_warming_still_waits_for_the_compiler(start, cache_dir, tmp_path):
    layer = "[[conv]]\ninput = [16, 9, 8]\nfilters = 16\ngroups = 16\nkernel = 3\npadding = 1\n"
    (workload := tmp_path / "layer.toml").write_text(layer)
    start()
    ct.warm(workload, device="cuda:0", batch=2, dtype="float16", layout="NHWC", passes="forward")
    assert len(plan_files(cache_dir)) == 1
