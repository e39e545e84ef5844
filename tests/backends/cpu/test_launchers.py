"""Launchers: running a candidate on addresses alone."""

import gc
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import convtune as ct
from convtune import backends
from convtune.backends.cpu import threads
from convtune.backends.cpu.pointers import address
from tests.reference import Geometry
from tests.support import Case, assert_close, random

LAYER = Case("forward", (4, 16, 20, 20), (32, 16, 3, 3), Geometry.plain(2, 1), bias=True)


def compiled(case):
    offered = backends.host(2).candidates(case.problem, "exhaustive", 2**40)
    found = {c.family: c for c in offered if c.name.startswith(("native:", "onednn:"))}
    if not found:
        pytest.skip("needs the compiled kernels or oneDNN")
    return list(found.values())


def launch(case, launcher, size, shift=16):
    first, second, result, bias = case.data()
    memory = np.full(size + 128, 0xFF, np.uint8)
    workspace = address(memory) + -address(memory) % 64 + shift
    result.fill(np.nan)
    addresses = map(address, (first, second, result, bias if case.bias else None))
    launcher(*addresses, 0, 1.0, 0.0, workspace, 0)
    assert (memory[workspace - address(memory) + size :] == 0xFF).all()
    return result


@pytest.mark.parametrize("shift", [0, 16, 48])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_launcher_needs_only_addresses(monkeypatch, activation, shift):
    case = LAYER._replace(activation=activation)
    launchers = {c.name: (c.launcher(), c.workspace) for c in compiled(case)}
    gc.collect()  # the launchers outlive their candidates
    monkeypatch.delattr(threads, "thread_count")
    for name, (launcher, size) in launchers.items():
        assert_close(launch(case, launcher, size, shift), case.expected(), name)


def test_threads_share_a_launcher():
    expected = LAYER.expected()
    with ThreadPoolExecutor(3) as pool:
        for candidate in compiled(LAYER):
            arguments = LAYER, candidate.launcher(), candidate.workspace
            for run in [pool.submit(launch, *arguments) for _ in range(6)]:
                assert_close(run.result(), expected, candidate.name)


def test_a_convolution_in_the_middle_of_another_leaves_it_alone():
    """A signal's handler or a finalizer may run between any two lines of Python."""
    x, other, w = random((1, 16, 10, 10)), random((1, 16, 10, 10)) + 5, random((16, 16, 3, 3))
    small = Case("forward", x.shape, w.shape, Geometry.plain(2))
    for candidate in compiled(small):
        plan = ct.plan_forward(x, w, algorithm=candidate.name)
        expected, _ = plan(x, w), plan(other, w)
        sys.setprofile(lambda *_, plan=plan: plan(other, w))
        try:
            found = plan(x, w)
        finally:
            sys.setprofile(None)
        np.testing.assert_array_equal(found, expected, candidate.name)


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_a_large_copy_between_any_orders(axes):
    for shape in ((150, 300, 3), (2, 7, 9000), (1, 400, 400)):
        source = np.arange(np.prod(shape), dtype="float32").reshape(shape)[:, ::-1].transpose(axes)
        target = np.zeros(source.shape, "float32")
        backends.host(1).copy(target, source)
        np.testing.assert_array_equal(target, source)
