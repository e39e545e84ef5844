"""The rules of convolutions in 8 bits: which dtypes go together, zero points, and overflow."""

from math import prod
from typing import NamedTuple

from convtune.core.dtypes import EIGHT_BITS, FP8, RANGES, compute_dtype
from convtune.core.problem import FORWARD, Problem
from convtune.errors import ArgumentError, ArgumentTypeError

# The dtypes that a result may have, by the dtype of its sums. The default is first.
RESULTS = {
    "int32": ("int32", "int8", "uint8", "float32", "float16", "bfloat16"),
    "float32": ("float32", FP8, "float16", "bfloat16"),
}
_LARGEST_WEIGHT, _LARGEST_SUM = 128, 2**31 - 1


class Quantization(NamedTuple):
    """A call's ``dtype`` and zero points."""

    dtype: str | None = None
    x_zero_point: int = 0
    y_zero_point: int = 0


def quantized(problem: Problem, given: Quantization) -> Problem:
    """Give a problem its result's dtype and its zero points, or say why it cannot have them."""
    dtype, result = problem.dtype, given.dtype
    if dtype not in EIGHT_BITS:
        _check_zero_point("x", given.x_zero_point, dtype)
        _check_zero_point("y", given.y_zero_point, dtype)
        return problem
    problem = problem._replace(
        result=result or compute_dtype(dtype),
        x_zero_point=given.x_zero_point,
        epilogue=problem.epilogue._replace(zero_point=given.y_zero_point),
    )
    check_eight_bits(problem)
    return problem


def check_eight_bits(problem: Problem) -> None:
    """Refuse a problem with 8-bit operands that cannot be computed, or not exactly."""
    dtype, _, result = problem.dtypes
    if problem.pass_ != FORWARD:
        raise ArgumentTypeError(forward_only(dtype))
    if result not in (allowed := RESULTS[compute_dtype(dtype)]):
        raise ArgumentTypeError(
            f"dtype is {result}; for an x of {dtype}, expected one of {', '.join(allowed)}"
        )
    _check_zero_point("x", problem.x_zero_point, dtype)
    _check_zero_point("y", problem.epilogue.zero_point, result)
    if result == "int32" and problem.epilogue.key != "none":
        raise ArgumentError(
            "an int32 result is the exact sums, and takes no alpha, z, bias or activation, which "
            f"work in float32; give a dtype, one of {', '.join(allowed[1:])}"
        )
    if problem.is_integer and largest_sum(problem) > _LARGEST_SUM:
        terms = prod(problem.w[1:])
        raise ArgumentError(
            f"each result is a sum of {terms:,} products, which could pass int32; at most "
            f"{_LARGEST_SUM * terms // largest_sum(problem):,} are safe for this x and zero point. "
            "Convolve parts of the channels, and add the results in int64"
        )


def forward_only(dtype: object) -> str:
    return (
        f"{dtype} is only for the forward convolution; transposed convolutions, backward passes "
        "and gradients need a float dtype of 16 bits or more"
    )


def largest_sum(problem: Problem) -> int:
    """Return the largest magnitude that a sum of integers can have."""
    reach = max(abs(end - problem.x_zero_point) for end in RANGES[problem.dtype])
    return prod(problem.w[1:]) * reach * _LARGEST_WEIGHT


def _check_zero_point(array: str, value: int, dtype: str) -> None:
    name = f"{array}_zero_point"
    if value and dtype not in ("int8", "uint8"):
        subject = "x" if array == "x" else "the result"
        raise ArgumentError(
            f"{name} is {value}, but {subject} is {dtype}; only int8 and uint8 have a zero point"
        )
    if value and not (low := RANGES[dtype][0]) <= value <= RANGES[dtype][1]:
        raise ArgumentError(f"{name} is {value}; expected {low} to {low + 255}, for {dtype}")
