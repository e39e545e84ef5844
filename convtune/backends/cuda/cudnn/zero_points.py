"""An x that is unsigned or has a zero point, although cuDNN's fast engines take neither.

Inverting the top bit of a uint8 subtracts 128, and gives an int8 whose zero point is 128 less. The
padding is filled with that zero point, p. Then each sum of ``(x - p) * w`` is the sum of ``x * w``
plus its filter's *correction*, ``-p * sum(w)``. Both fit in int32, where they are added.
"""

from collections.abc import Callable
from math import prod

from convtune.backends.cuda.device import CudaDevice
from convtune.core.problem import Problem
from convtune.core.strides import ALIGNMENT


def has_corrections(problem: Problem) -> bool:
    """This depends only on the problem's key, so a stored choice serves every zero point."""
    return problem.dtype == "uint8" or problem.x_zero_point != 0


def toggle(problem: Problem) -> int:
    return 128 * (problem.dtype == "uint8")


def signed(problem: Problem) -> int:
    """Return the zero point of the int8 that cuDNN reads."""
    return problem.x_zero_point - toggle(problem)


def in_packed_filter(given: Problem) -> int:
    """Return the byte at which a frozen filter's corrections follow it."""
    return given.sizes[1] + -given.sizes[1] % ALIGNMENT


def bind_correct(device: CudaDevice, problem: Problem) -> Callable[..., None]:
    """Return a function of (stream, corrections, w)."""
    filters, terms = problem.w[0], prod(problem.w[1:])
    return device.kernel("int8", "correct", filters, "PP", signed(problem), terms, filters)
