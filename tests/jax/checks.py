"""The tests of ``convtune.jax`` on the CPU. test_jax.py runs them in a process of their own."""

import inspect
import json
import runpy
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import convtune as ct
from bench import jax_steps
from convtune.backends.cpu.compiled import library
from convtune.jax import calls, conv_general_dilated
from tests.jax import random_calls
from tests.jax.random_calls import assert_same, whole, with_gradients
from tests.support import ROOT, counting

jax.config.update("jax_num_cpu_devices", 2)
FLAX = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
ours, theirs = (partial(f, **FLAX) for f in (conv_general_dilated, lax.conv_general_dilated))
X, W = whole((4, 6, 5, 4)), whole((3, 3, 4, 4))
needs_kernels = pytest.mark.skipif(not library.BUILDS, reason="needs the compiled kernels")


@pytest.fixture(autouse=True)
def untuned(cache_dir, monkeypatch):
    monkeypatch.setenv("CONVTUNE_ON_MISS", "heuristic")
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")


@pytest.fixture(scope="module")
def expected():
    """The result of X and W, and the gradients."""
    return jax.jit(with_gradients(theirs))(X, W)


def is_ours(function, *operands):
    text = jax.jit(function).lower(*operands).as_text()
    return "stablehlo.convolution" not in text


def test_the_signature_is_that_of_jax():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(conv_general_dilated) == parameters(lax.conv_general_dilated)


@pytest.mark.parametrize("seed", range(5))
def test_random_calls(seed):
    assert random_calls.check(seed)


def test_jvp_scan_and_remat():
    def run(convolve, x, w):
        layer = jax.checkpoint(lambda x, w: (convolve(x, w), None))
        stack = with_gradients(partial(lax.scan, layer))
        return jax.jvp(lambda x, w: stack(x, jnp.stack([w, -w])), (x, w), (-x, w))

    assert_same(*(jax.jit(partial(run, f))(X, W) for f in (ours, theirs)))


def test_eager_calls_leave_their_inputs_alone(expected):
    x, w = jnp.asarray(X), jnp.asarray(W)
    assert_same(with_gradients(ours)(x, w), expected)
    with jax.disable_jit():
        assert_same(ours(x, w, window_strides=np.array([1, 1]), padding=[[1, 1]] * 2), expected[0])
    assert_same((x, w), (X, W))


@pytest.mark.parametrize(
    ("x", "w", "more"),
    [
        (X.astype("int8"), W.astype("int8"), {"preferred_element_type": "int32"}),
        (X[:0], W, {}),
        (X[..., :0], W[:, :, :0], {}),
        (X[:, :2], W, {"padding": "VALID"}),
        (X, W, {"padding": [(-7, 9), (0, 0)]}),
        (X[None, None], W[None, None], {"window_strides": [1] * 4, "dimension_numbers": None}),
    ],
)
def test_jax_gets_what_convtune_cannot_run(x, w, more):
    assert not is_ours(partial(ours, **more), x, w)
    assert_same(ours(x, w, **more), theirs(x, w, **more))


@pytest.mark.parametrize(
    "more", [{"feature_group_count": 3}, {"padding": "same size"}, {"window_strides": (1,)}]
)
def test_mistakes_get_the_errors_of_jax(more):
    with pytest.raises(Exception) as wanted:
        theirs(X, W, **more)
    with pytest.raises(wanted.type) as found:
        ours(X, W, **more)
    assert str(found.value) == str(wanted.value)


def test_types_are_those_of_jax():
    weak = jnp.full(X.shape, 1.0), jnp.full(W.shape, 1.0)
    for operands in (weak, (weak[0], W), (X.astype("float64"), W.astype("float64"))):
        found, wanted = (jax.make_jaxpr(f)(*operands).out_avals for f in (ours, theirs))
        assert found == wanted
    assert jax.vmap(ours)(X[None][:0], W[None][:0]).shape == (0, *X.shape)


@pytest.mark.parametrize("kind", ["shard_map", "explicit", "explicit channels", "automatic"])
def test_sharding(kind, expected):
    axis_type = AxisType.Explicit if "explicit" in kind else AxisType.Auto
    mesh = jax.make_mesh((2,), ("a",), (axis_type,))
    x, w, convolve = jax.device_put(X, NamedSharding(mesh, P("a"))), W, ours
    if kind == "shard_map":
        convolve = jax.shard_map(ours, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))
    elif kind == "explicit channels":
        filters = NamedSharding(mesh, P(None, None, None, "a"))
        x, w = jax.device_put((X, W), (NamedSharding(mesh, P()), filters))
        convolve = partial(ours, out_sharding=filters)

    def run(x, w):
        y, pullback = jax.vjp(convolve, x, w)
        return y, pullback(jnp.zeros_like(y) + whole(y.shape, seed=3))

    with jax.set_mesh(mesh):
        assert is_ours(run, x, w) == (kind in ("shard_map", "explicit"))
        found = jax.jit(run)(x, w)
    assert_same(found, expected)
    assert not found[0].sharding.is_fully_replicated


def test_vmap_over_a_sharded_axis(expected):
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Explicit,))
    samples = jax.device_put(X[:, None], NamedSharding(mesh, P("a")))
    assert_same(jax.jit(jax.vmap(ours, (0, None)))(samples, W), np.asarray(expected[0])[:, None])


def test_exported_code_needs_no_convtune(expected):
    exported = jax.export.export(jax.jit(with_gradients(ours)), platforms=["cpu", "tpu"])(X, W)
    assert "custom_call" not in exported.mlir_module()
    assert_same(exported.call(X, W), expected)
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 5, 4"), "float32")
    for function in (ours, jax.vmap(lambda x, w: ours(x[None], w)[0], (0, None))):
        assert_same(jax.export.export(jax.jit(function))(free, W).call(X, W), expected[0])


def test_calls_are_recorded_warmed_and_counted(tmp_path, expected):
    path = tmp_path / "calls.jsonl"
    with ct.settings(record=path):
        step = jax.jit(with_gradients(ours)).lower(X, W).compile()
    passes = {json.loads(line)["pass"] for line in path.read_text().splitlines()}
    assert passes == {"forward", "backward_data", "backward_filter"}
    with ct.settings(on_miss="error"), pytest.raises(ct.CacheMissError, match="order=NHWC"):
        ours(X, W)
    for hits in (0, 3):
        assert_same(step(X, W), expected)
        with counting() as grown:
            jax.block_until_ready(step(X, W))
        assert (grown.hits, grown.misses, grown.tuned) == (hits, 3 - hits, 0)
        ct.warm(path, device="cpu")


@needs_kernels
def test_threads_run_compiled_plans_without_python(monkeypatch, restart):
    x, w = whole((2, 24, 24, 32)), whole((3, 3, 32, 32))
    with ct.settings(threads=3, exclude="onednn:*"):
        step, wanted = jax.jit(with_gradients(ours)), jax.jit(with_gradients(theirs))(x, w)
        assert_same(step(x, w), wanted)

    def work(turn):
        if turn % 8 == 7:
            restart()
        assert_same(step(x, w), wanted)

    with ThreadPoolExecutor(4) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(calls, "plan_of", None)
            list(pool.map(work, range(7)))
        list(pool.map(work, range(32)))


@pytest.mark.parametrize(
    "settings",
    [{"exclude": "native:*", "threads": 1}, {"exclude": "native:* onednn:*", "threads": 2}],
)
def test_other_candidates(settings, expected):
    with ct.settings(**settings):
        assert_same(jax.jit(with_gradients(ours))(X, W), expected)


def test_gradual_tuning_goes_on_under_jit(expected, monkeypatch):
    monkeypatch.setattr("convtune.tuning.search.gradual.SHARE", 1000)
    with ct.settings(on_miss="gradual"), counting() as grown:
        step, before = jax.jit(partial(ours)), ct.stats().tuned
        for _ in range(10**4):
            found = step(X, W).block_until_ready()
            if ct.stats().tuned > before:
                break
    assert grown.tuned == 1
    assert_same((found, step(X, W)), (expected[0],) * 2)


def test_an_error_in_a_call_reaches_the_caller(monkeypatch, restart):
    step = jax.jit(partial(ours)).lower(X, W).compile()
    restart()
    monkeypatch.setattr(calls, "parse_problem", lambda *_: 1 / 0)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="division by zero"):
        step(X, W).block_until_ready()


@needs_kernels
def test_ctrl_c_in_a_call_is_not_lost(monkeypatch, restart):
    step = jax.jit(partial(ours)).lower(X, W).compile()
    restart()
    monkeypatch.setattr(calls, "parse_problem", Mock(side_effect=KeyboardInterrupt))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    with pytest.raises(KeyboardInterrupt):
        try:
            step(X, W).block_until_ready()
        except Exception:
            time.sleep(0)


def test_the_example_and_the_benchmark_run():
    first, last, _ = runpy.run_path(ROOT / "examples/jax_training.py")["train"](
        conv_general_dilated, size=8, steps=20
    )
    assert last < 0.9 * first
    row = jax_steps.measure("small", jax_steps.TINY, jax_steps.step, target=3, rounds=1)
    assert not row["wrong"] and row["ratio"] > 0
