"""JAX runs in processes of its own: once its threads exist, it warns of every fork."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from convtune.backends.cpu.compiled import library
from tests import dry_run
from tests.support import ROOT, python

pytestmark = pytest.mark.skipif(find_spec("jax") is None, reason="needs JAX")
STEP = """
    import jax
    from convtune.jax import conv_general_dilated
    from tests.jax.random_calls import assert_same, whole, with_gradients

    def step(convolve):
        return jax.jit(with_gradients(lambda x, w: convolve(x, w, (2,), "SAME")))

    ct.configure(on_miss="heuristic")
    x, w = whole((2, 3, 9), "bfloat16"), whole((4, 3, 3), "bfloat16")
    expected = step(jax.lax.conv_general_dilated)(x, w)
"""


def on_cpu(code, *arguments, **variables):
    quickly = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    environment = os.environ | quickly | variables | {"PYTEST_ADDOPTS": ""}
    return python(code, *arguments, cwd=ROOT, env=environment)


def test_the_checks_on_the_cpu_and_on_the_emulated_gpu(request):
    code = """
        import pytest
        sys.stdout = sys.stderr
        sys.exit(pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *sys.argv[1:]]))
    """
    required = ["--require-cudnn"] * request.config.getoption("--require-cudnn")
    on_cpu(code, *sorted(Path(__file__).parent.glob("*checks.py")), *required)


def test_without_the_compiled_kernels():
    check = "    assert_same(step(conv_general_dilated)(x, w), expected); print(ct.stats().misses)"
    assert int(on_cpu(f'\n    sys.modules["_convtune"] = None{STEP}{check}')) >= 3


@pytest.mark.skipif(not library.BUILDS, reason="needs the compiled kernels")
def test_executables_serve_another_process(tmp_path):
    code = f"""{STEP}
    import pathlib, pickle
    from jax.experimental import serialize_executable

    saved, hits = pathlib.Path(sys.argv[1]), []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
    if saved.exists():
        loaded = serialize_executable.deserialize_and_load(*pickle.loads(saved.read_bytes()))
        assert_same(loaded(x, w), expected)
    compiled = step(conv_general_dilated).lower(x, w).compile()
    assert_same(compiled(x, w), expected)
    if not saved.exists():
        saved.write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    print(sum(hits))
    """
    variables = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    hits = [on_cpu(code, tmp_path / "saved", CONVTUNE_THREADS=n, **variables) for n in "21"]
    assert list(map(int, hits)) == [0, 1]


@pytest.mark.gpu
def test_random_calls_on_a_gpu():
    code = """
        import jax
        from tests.jax import random_calls
        ct.configure(effort="quick")
        if jax.default_backend() == "gpu":
            print(sum(random_calls.check(seed, "cuda") for seed in range(14)))
    """
    variables = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if dry_run.active or not (computed := python(code, cwd=ROOT, env=variables)):
        pytest.skip("this JAX has no CUDA")
    assert int(computed) >= 7
