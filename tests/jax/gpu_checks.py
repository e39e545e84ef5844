"""The GPU's handler on the emulation. XLA's CPU calls it, through as_gpu.cpp."""

import ctypes
import subprocess
import sysconfig
from functools import partial
from types import SimpleNamespace

import jax
import pytest
from jax import lax
from jax.interpreters import mlir

import convtune as ct
from convtune.backends.cuda.interop import Block
from convtune.jax import calls, conv_general_dilated, primitive
from tests.emulation.kernels import COMPILER
from tests.jax.random_calls import assert_same, whole, with_gradients
from tests.support import ROOT, counting

STREAM = 0x71A
X, W = whole((2, 8, 6, 5)), whole((8, 8, 3, 3))
ours, theirs = (
    partial(function, window_strides=(1, 2), padding="SAME")
    for function in (conv_general_dilated, lax.conv_general_dilated)
)
pytestmark = pytest.mark.cudnn


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    path = tmp_path_factory.mktemp("jax") / "as_gpu.so"
    folders = ROOT / "csrc", jax.ffi.include_dir(), sysconfig.get_path("include")
    options = ["-std=c++17", "-shared", "-fPIC", "-w", *(f"-I{folder}" for folder in folders)]
    subprocess.run([COMPILER, *options, ROOT / "tests/jax/as_gpu.cpp", "-o", path], check=True)
    library, unwrap = ctypes.CDLL(str(path)), ctypes.pythonapi.PyCapsule_GetPointer
    unwrap.argtypes, unwrap.restype = [ctypes.py_object, ctypes.c_char_p], ctypes.c_void_p
    handler = unwrap(calls.extension.xla_open(calls.answer)["CUDA"], None)
    ctypes.c_void_p.in_dll(library, "handler").value = handler
    ctypes.c_void_p.in_dll(library, "stream").value = STREAM
    ctypes.c_int.in_dll(library, "device").value = 1
    jax.ffi.register_ffi_target("as_gpu", jax.ffi.pycapsule(library.as_gpu))


@pytest.fixture
def gpu(emulate, monkeypatch):
    """Two GPUs, and JAX's CPU stands for the second."""
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")
    monkeypatch.setattr(
        jax, "local_devices", lambda backend: [SimpleNamespace(local_hardware_id=1)]
    )
    mlir.register_lowering(primitive.primitive, partial(primitive.lower, "cuda"), "cpu")
    yield emulate("t4", "h100")
    mlir.register_lowering(primitive.primitive, partial(primitive.lower, "cpu"), "cpu")


@pytest.fixture
def streams(lending, monkeypatch):
    """The stream of each call. For its duration, XLA's buffers are memory of the emulated GPU."""
    seen, run = [], calls.XlaPlan.run

    def on_device(plan, addresses):
        seen.append(lending.runtime.stream())
        views = [
            lending.interop.view(Block(address, size, 1, None), (size,), None, "uint8")
            for address, size in zip(addresses, plan.call.problem.sizes, strict=True)
        ]
        run(plan, addresses)
        views.clear()

    monkeypatch.setattr(calls.XlaPlan, "run", on_device)
    return seen


@pytest.mark.skipif(calls.extension is None, reason="needs the compiled kernels")
def test_the_handler_runs_on_the_stream_and_device_of_xla(adapter, streams, monkeypatch):
    monkeypatch.setattr(calls, "TARGET", "as_gpu")
    with counting() as compiling:
        step = jax.jit(with_gradients(ours)).lower(X, W).compile()
    expected = jax.jit(with_gradients(theirs))(X, W)
    with counting() as running:
        for _ in range(2):
            assert_same(step(X, W), expected)
    assert (compiling.tuned, running.tuned, running.hits) == (3, 0, 6)
    assert streams == [STREAM] * 6


def test_the_callback_that_stands_in_for_the_handler(streams):
    ct.configure(on_miss="heuristic")
    arrays = [ct.backends.host().empty((2**14,), X.dtype) for _ in range(3)]
    arrays[1][: X.size], arrays[2][: W.size] = X.ravel(), W.ravel()
    buffers = [
        SimpleNamespace(
            __cuda_array_interface__=array.__array_interface__, __dlpack_device__=lambda: (2, 1)
        )
        for array in arrays
    ]
    key = jax.jit(partial(ours)).lower(X, W).as_text().split('key = "')[1].split('"')[0]
    calls._answer_callback(key, True, SimpleNamespace(stream=STREAM), *buffers)
    expected = theirs(X, W).ravel()
    assert_same(arrays[0][: expected.size], expected)
    assert streams == [STREAM]


@pytest.mark.parametrize(
    ("precision", "allow_tf32", "tf32"),
    [(None, None, "yes"), ("highest", True, "no"), (None, False, "no")],
)
def test_precision_decides_on_tf32(gpu, precision, allow_tf32, tf32, tmp_path):
    with ct.settings(on_miss="heuristic", allow_tf32=allow_tf32, record=tmp_path / "calls"):
        jax.jit(partial(ours, precision=precision)).lower(X, W)
    assert f"tf32={tf32}" in (tmp_path / "calls").read_text()


@pytest.mark.parametrize("index", [0, 2], ids=["no engine", "no such GPU"])
def test_jax_gets_what_the_gpu_cannot_run(gpu, monkeypatch, index):
    ct.configure(on_miss="heuristic", exclude="*gemm*")
    first = SimpleNamespace(local_hardware_id=index)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [first])
    operands = whole(X.shape, "bfloat16"), whole(W.shape, "bfloat16")
    assert "stablehlo.convolution" in jax.jit(partial(ours)).lower(*operands).as_text()
