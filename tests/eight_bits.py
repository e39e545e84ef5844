"""Random convolutions in 8 bits, and what they must give."""

from math import prod
from typing import NamedTuple

import numpy as np

import convtune as ct
from convtune.core.dtypes import FP8, numpy_dtype
from convtune.core.problem import ACTIVATIONS
from convtune.core.quantization import Quantization, quantized
from tests import reference
from tests.support import Case, random_case

LIMITS = {"int8": (-128, 127), "uint8": (0, 255), FP8: (-448, 448), "float16": (-np.inf, np.inf)}
# Half the distance between neighbouring values: relative, and near zero.
STEPS = {
    "float32": (0, 0),
    "float16": (2**-11, 2**-25),
    "bfloat16": (2**-8, 0),
    FP8: (2**-4, 2**-10),
    **dict.fromkeys(("int8", "uint8"), (0, 0.5)),
}


class Layer(NamedTuple):
    """``case`` has the geometry, the dtype of x and the steps of the epilogue."""

    case: Case
    result: str
    x_zero_point: int = 0
    y_zero_point: int = 0
    values: str = "uniform"  # or "ends" of the range, or one "end", which gives the largest sums
    frozen: bool = False

    @property
    def problem(self):
        given = Quantization(self.result, self.x_zero_point, self.y_zero_point)
        return quantized(self.case.problem, given)._replace(frozen=self.frozen)

    def _draw(self, shape, dtype, seed):
        rng = np.random.default_rng([seed, *shape])
        if "int8" not in dtype:
            return (rng.standard_normal(shape) * 8).astype(numpy_dtype(dtype))
        low, high = LIMITS[dtype]
        far = low if seed != 1 or self.x_zero_point > low + 127 else high
        choices = {"uniform": range(low, high + 1), "ends": (low, high), "end": (far,)}
        return rng.choice(choices[self.values], shape).astype(dtype)

    def data(self):
        """Return x, w, z, the bias and alpha. Scales are powers of two in part, to make ties."""
        case, problem = self.case, self.problem
        x, w, z = map(self._draw, problem.shapes, (*problem.dtypes[:2], self.result), (1, 2, 3))
        rng, filters = np.random.default_rng(4), case.w[0]
        sums = prod(case.w[1:]) ** 0.5 * (64 if case.dtype == FP8 else 128**2)
        scale = 2.0 ** round(np.log2(64 / sums))
        scales = np.where(np.arange(filters) % 2, rng.uniform(-1, 1, filters), 1) * scale
        alpha = scales.astype("float32") if case.scales else scale if case.alpha != 1 else 1.0
        return x, w, z, (rng.integers(-40, 40, filters) / 2).astype("float32"), alpha

    def assert_right(self, found, note=""):
        case, (x, w, z, bias, alpha) = self.case, self.data()
        x, w, z = (array.astype(np.float64) for array in (x, w, z))
        x -= self.x_zero_point
        sums = reference.forward(x, w, case.geometry)  # whole numbers far below 2**53 are exact
        assert (found.shape, found.dtype.name) == (sums.shape, self.result), note
        if self.result == "int32":
            return np.testing.assert_array_equal(found, sums.astype(np.int64), note)
        bias = bias * case.bias
        exact = reference.epilogue(sums, alpha, case.beta, z, bias, case.activation)
        if case.dtype == FP8:
            sums = 64 * reference.forward(abs(x), abs(w), case.geometry)
        size = reference.epilogue(abs(sums), abs(alpha), abs(case.beta), abs(z), abs(bias))
        smooth = case.activation not in (None, "relu", "relu6", "leaky_relu")
        low, high = LIMITS.get(self.result, LIMITS["float16"])
        exact = np.clip(exact + self.y_zero_point, low, high)
        relative, absolute = STEPS[self.result]
        allowed = 2**-21 * size + smooth * 2**-12 * (1 + abs(exact))
        allowed += np.maximum(relative * abs(exact), absolute)
        found = found.astype(np.float64)
        overflows = (abs(exact) + allowed > 65504) & (self.result == "float16")
        errors = np.where(overflows, 0, abs(found - exact))
        np.testing.assert_array_equal(errors <= allowed, True, note)

    def run(self, device, algorithm=None):
        """Return the plan or the frozen layer, and its result on the host."""
        case, (*arrays, bias, alpha) = self.case, self.data()
        x, w, z = (device.in_order(array, case.order) for array in arrays)
        z, bias = z if case.beta else None, device.array(bias) if case.bias else None
        options = case.geometry._asdict() | {
            "bias": bias,
            "alpha": device.array(alpha) if case.scales else alpha,
            "beta": case.beta,
            "activation": case.activation,
            "dtype": self.result,
            "x_zero_point": self.x_zero_point,
            "y_zero_point": self.y_zero_point,
        }
        if self.frozen:
            layer = ct.FrozenConv(w, **options)
            return layer, device.host(layer(x, z))
        plan = ct.plan_forward(x, w, z=z, algorithm=algorithm, **options)
        return plan, device.host(plan(x, w, bias, z))


def random_layer(seed, dtype=None):
    """Return a small layer. Some have enough channels to fill vectors and to outgrow float32."""
    rng = np.random.default_rng([seed, 8])

    def pick(*values):
        return values[rng.integers(len(values))]

    def zero_point(dtype):
        low, high = LIMITS[dtype] if "int8" in dtype else (0, 0)
        return pick(0, 0, low, high, int(rng.integers(low, high + 1)), (low + high + 1) // 2)

    dtype = dtype or pick("int8", "int8", "uint8", "uint8", FP8)
    own = (FP8, FP8) if dtype == FP8 else ("int32", "int32", "int32", "int8", "int8", "uint8")
    result = pick(*own, *own, "float32", "float16", "bfloat16")
    case = random_case(seed, "forward", dtype)
    (batch, _, *cells), (filters, channels, *kernel) = case.x, case.w
    groups, factor = case.geometry.groups, pick(1, 1, 2, 9)
    if channels == 1 and groups > 1:
        groups, filters = groups * factor, filters * factor
    else:
        channels, filters = channels * factor, filters * pick(1, 2, 5)
    case = case._replace(
        x=(batch, groups * channels, *cells),
        w=(filters, channels, *kernel),
        geometry=case.geometry._replace(groups=groups),
        scales=pick(True, True, False),
        activation=pick(None, None, "relu", "relu", pick(*ACTIVATIONS)),
    )
    if result == "int32":
        case = case._replace(alpha=1.0, beta=0.0, bias=False, activation=None, scales=False)
    values = pick("uniform", "ends", "end" if result == "int32" else "uniform")
    return Layer(case, result, zero_point(dtype), zero_point(result), values, pick(True, False))
