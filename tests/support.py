"""Random problems, comparisons and child processes, for all tests."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import convtune as ct
from convtune.core.dtypes import compute_dtype, numpy_dtype
from convtune.core.problem import ACTIVATIONS, Epilogue, Problem
from tests import engines, reference
from tests.reference import Geometry

ROOT = Path(__file__).parent.parent
DTYPES = ("float16", "bfloat16", "float32", "float64")
TOLERANCE = engines.TOLERANCE
NEVER = 300  # seconds; only a failing test waits so long, however busy the machine is
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def random(shape, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return values.astype(numpy_dtype(dtype))


def assert_close(found, expected, note=""):
    assert found.shape == expected.shape, note
    bound = engines.tolerance(found.dtype.name) * max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(found.astype(np.float64), expected, rtol=0, atol=bound, err_msg=note)


@contextmanager
def counting():
    """Give an object that, after the block, has how much each of the stats grew in it."""
    before, grown = ct.stats(), SimpleNamespace()
    yield grown
    vars(grown).update({name: value - before[name] for name, value in ct.stats().items()})


def python(code, *arguments, **options):
    """Run code in a new process, with ``np`` and ``ct`` imported, and return what it printed."""
    command = python_command(code, *arguments)
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * NEVER, **options)
    assert done.returncode == 0, f"exit code {done.returncode}\n{done.stderr}"
    return done.stdout


def python_command(code, *arguments):
    start = "import sys\nimport numpy as np\nimport convtune as ct\n"
    start += f"ct.cache.store.LOCK_WAIT = ct.cache.shared.SOURCE_WAIT = {NEVER}\n"
    return [sys.executable, "-c", start + textwrap.dedent(code), *map(str, arguments)]


def problem(pass_, x, w, dtype="float32", order="NCHW", padding=0, stride=1, **more):
    g = Geometry.plain(len(x) - 2, padding, stride)
    return (
        Problem(pass_, x, w, dtype, order, g.padding, g.stride, g.dilation)
        ._replace(**more)
        .canonical()
    )


class Case(NamedTuple):
    """One pass on random data, with what it should give."""

    pass_: str
    x: tuple
    w: tuple
    geometry: Geometry
    dtype: str = "float32"
    order: str = "NCHW"
    alpha: float = 1.0
    beta: float = 0.0
    bias: bool = False
    activation: str | None = None
    scales: bool = False  # there is an alpha for each channel, in place of ``alpha``

    @property
    def problem(self):
        g, alpha = self.geometry, self.alpha != 1 and not self.scales
        epilogue = Epilogue(alpha, self.beta != 0, self.bias, self.activation, scales=self.scales)
        flip = g.mode == "convolution"
        return Problem(
            self.pass_, self.x, self.w, self.dtype, self.order, *g[:4], flip, epilogue
        ).canonical()

    def data(self):
        first, second, result = self.problem.shapes
        scale = np.prod(second[1:]) ** -0.5
        operands = (
            random(first, self.dtype, 1),
            (random(second, "float64", 2) * scale).astype(numpy_dtype(self.dtype)),
        )
        return *operands, random(result, self.dtype, 3), random(result[1:2], self.dtype, 4)

    @property
    def scale(self):
        """What a call gives as alpha."""
        channels, dtype = self.problem.shapes[2][1:2], compute_dtype(self.dtype)
        return random(channels, dtype, 5) if self.scales else self.alpha

    def expected(self):
        first, second, z, bias = self.data()
        shape = [] if self.pass_ == "forward" else [z.shape]
        sums = getattr(reference, self.pass_)(first, second, *shape, self.geometry)
        return reference.epilogue(
            sums, self.scale, self.beta, z, bias if self.bias else None, self.activation
        )

    def run(self, device, algorithm=None):
        """Plan and run on a device. Return the plan, and the result on the host."""
        *arrays, bias = self.data()
        first, second, z = (device.in_order(array, self.order) for array in arrays)
        options = self.geometry._asdict() | {
            "alpha": device.array(self.scale) if self.scales else self.alpha,
            "beta": self.beta,
            "algorithm": algorithm,
        }
        if self.pass_ == "forward":
            extra = {
                "bias": device.array(bias) if self.bias else None,
                "z": z if self.beta else None,
            }
            plan = ct.plan_forward(first, second, activation=self.activation, **extra, **options)
        else:
            extra = {"out": z}
            plan = getattr(ct, f"plan_{self.pass_}")(first, second, z.shape, **options)
        return plan, device.host(plan(first, second, **extra))


def random_case(seed, pass_, dtype=None):
    """Return a small case. Seeds take turns at plain, 3x3, 1x1, depthwise and large kernels."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    kind, rank = (
        ("any", "three", "one", "depthwise", "large", "any")[seed % 6],
        pick(0, 1, 1, 2, 2, 2, 3),
    )
    simple = kind in ("three", "one") or (kind == "large" and pick(True, False))
    kernels = {"three": (3, 3, 3, 1), "one": (1,), "large": (4, 5, 7)}.get(kind, (1, 2, 3, 4))
    kernel = [pick(*kernels) for _ in range(rank)]
    stride = tuple(1 if simple else pick(1, 1, 2, 3) for _ in kernel)
    dilation = tuple(1 if simple else pick(1, 1, 2) for _ in kernel)
    equal = pick(True, False)
    pads = [(0, 0) if kind == "one" else (pick(0, 1, 2, 4), pick(0, 1, 2)) for _ in kernel]
    padding = tuple((before, before if equal else after) for before, after in pads)
    axes = zip(kernel, dilation, padding, strict=True)
    sizes = [max(1, d * (k - 1) + 1 - sum(p)) + int(rng.integers(14 // rank)) for k, d, p in axes]
    groups = pick(2, 3, 8) if kind == "depthwise" else pick(1, 1, 2, 3)
    channels, filters = (
        (1, pick(1, 1, 2)) if kind == "depthwise" else (pick(1, 3, 8, 8), pick(1, 5, 8, 8))
    )
    forward = pass_ == "forward"
    return Case(
        pass_,
        (pick(1, 2, 3), groups * channels, *sizes),
        (groups * filters, channels, *kernel),
        Geometry(padding, stride, dilation, groups, pick("cross_correlation", "convolution")),
        dtype or pick(*DTYPES, "float32"),
        pick("NCHW", "NHWC"),
        pick(1.0, 1.0, -0.3),
        pick(0.0, 0.0, 1.0, 0.7),
        forward and pick(True, False),
        pick(None, None, "relu", *ACTIVATIONS) if forward else None,
    )
