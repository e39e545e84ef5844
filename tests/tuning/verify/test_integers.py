"""Verification rejects the ways in which kernels for 8-bit integers go wrong."""

import numpy as np
import pytest

from convtune import backends
from convtune.backends.base import Candidate
from convtune.backends.cpu.epilogue import finish_dense
from convtune.tuning.verify.trial import Trial
from tests.eight_bits import Layer
from tests.reference import Geometry
from tests.support import Case


class Pointwise(Candidate):
    """A 1x1 layer, NHWC, that multiplies unsigned by signed bytes in pairs as x86 does."""

    name = family = "pointwise"
    workspace = 0

    def __init__(self, problem, fault=None):
        self.problem, self.fault = problem, fault

    def run(self, operands, workspace):
        problem, fault, result = self.problem, self.fault, operands.result
        shift, before = 128 * (problem.dtype == "int8"), result.copy()
        x, w = (a.reshape(-1, problem.w[1]).astype(np.int64) for a in operands[:2])
        pairs = ((x[:, None] + shift) * w).reshape(len(x), len(w), -1, 2).sum(3)
        sums = (pairs.clip(-(2**15), 2**15 - 1) if fault == "saturates" else pairs).sum(2)
        sums -= (shift + problem.x_zero_point * (fault != "ignores the zero point")) * w.sum(1)
        sums = sums.astype(np.float32) if fault == "rounds to float32" else sums
        sums = (sums * (fault != "writes zeros")).reshape(result.shape)
        if problem.result == "int32":
            result[...] = sums
        else:
            values = sums.astype(np.float32) - 0.4 * (fault == "truncates") / operands.alpha
            finish_dense(problem, operands._replace(first=values), np.empty_like(values), 1)
        if fault == "skips a result":
            result.flat[777] = before.flat[777]


COMMON = ("writes zeros", "skips a result", "ignores the zero point")


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -128), ("int8", 9), ("uint8", 100)])
@pytest.mark.parametrize(
    ("result", "epilogue", "faults"),
    [
        ("int32", {}, ("saturates", "rounds to float32")),
        ("int8", {"scales": True, "bias": True, "activation": "relu"}, ("saturates", "truncates")),
        ("uint8", {"alpha": 2, "beta": 1}, ("saturates", "truncates")),
        ("float16", {"alpha": 2}, ("saturates",)),
        ("float32", {}, ("saturates",)),
        ("int8", {}, ()),
    ],
)
def test_faults(dtype, zero_point, result, epilogue, faults):
    shapes = (1, 2048, 1, 26), (32, 2048, 1, 1)
    case = Case("forward", *shapes, Geometry.plain(2), dtype, "NHWC", **epilogue)
    problem = Layer(case, result, zero_point, 60 * (result == "uint8")).problem
    trial = Trial(backends.host(), problem, 0)
    assert trial.fault(Pointwise(problem)) is None
    assert [f for f in (*COMMON, *faults) if not trial.fault(Pointwise(problem, f))] == []


def test_unscaled_sums_under_a_sigmoid_give_no_warning():
    case = Case("forward", (1, 64, 1, 9), (8, 64, 1, 1), Geometry.plain(2), "int8", "NHWC")
    problem = Layer(case._replace(activation="sigmoid"), "float32").problem
    candidate = backends.host().build(problem, "tap")
    assert Trial(backends.host(), problem, candidate.workspace).fault(candidate) is None
