"""The data on which verification holds a candidate to the promise of docs/accuracy.md.

It is the ordinary first operand with three spots changed: a hole of zeros, an outlier and a NaN.
A transform that does not check itself spoils the results beside those spots, so they are sampled.
"""

from math import nan, prod

import numpy as np

from convtune.core.dtypes import FP8, ROUNDOFF, compute_dtype
from convtune.core.problem import BACKWARD_FILTER, Problem, span
from convtune.tuning.verify.reference import (
    Index,
    Reference,
    Spot,
    Values,
    activated,
    reduction_shape,
    saturated,
)

LOST_NAN = "turns a NaN into a number"
_LEAST_TERMS = 4096  # a shorter sum is allowed the error of this many terms
_PRODUCTS = 2**15  # multiplications to spend, unless the fewest samples need more
_FEWEST, _MOST = 6, 64  # samples around one spot
_NEAR = 8  # results along an axis: more than Winograd's largest square
_STEEPEST = 1.5  # the largest slope of any activation but leaky ReLU
_FLOAT16_MOST = 2.0**15
_UNDERFLOW = {"float16": 2.0**-14, FP8: 2.0**-6}  # the least normal numbers


def spots(problem: Problem) -> list[Spot]:
    """Return the spots in the order in which they are written. In a tiny problem they overlap.

    The outlier and the NaN are in opposite corners, where they are terms of few results. They lie
    one cell inside the padded operand, since Winograd's methods do not spread the outermost cell.
    """
    samples, channels, *sizes = problem.shapes[0]
    hole, first, last = [(0, 1), (0, channels)], [0, 0], [samples - 1, channels - 1]
    axes = zip(sizes, problem.w[2:], problem.dilation, problem.padding, strict=True)
    for size, taps, gap, (before, after) in axes:
        length = min(span(taps, gap) + 1, -(-size // 2))
        hole.append(((size - length) // 2, (size + length) // 2))
        first.append(min(size - 1, int(not before)))
        last.append(max(0, size - 1 - (not after)))
    outlier = {"float16": 2.0**13, FP8: 2.0**8}.get(problem.dtype, 2.0**40)
    return [
        Spot(tuple(slice(*ends) for ends in hole), 0.0),
        Spot(tuple(slice(at, at + 1) for at in first), outlier),
        Spot(tuple(slice(at, at + 1) for at in last), nan),
    ]


def _sample(problem: Problem) -> Index:
    """Choose results in the first corner, in the last, and around the middle."""
    count = min(max(_PRODUCTS // (3 * prod(reduction_shape(problem))), _FEWEST), _MOST)
    random, index = np.random.default_rng(0), []
    grouped = 0 if problem.pass_ == BACKWARD_FILTER else 1  # the axis that has the groups
    for axis, size in enumerate(problem.shapes[2]):
        near = random.integers(0, _NEAR, count)
        near[:_FEWEST] = np.arange(_FEWEST)  # a diagonal is sure to leave the spot's own windows
        middle = (size - 1) // 2 + near // 2 * (-1) ** near
        if axis < 2:  # stay in the spots' samples and groups
            near = middle = near % (size // problem.groups if axis == grouped else 1)
        index.append(np.clip(np.concatenate([near, size - 1 - near, middle]), 0, size - 1))
    return index


class HardData:
    """The spots, and what the promise allows at some results once they are written."""

    @np.errstate(all="ignore")
    def __init__(self, reference: Reference) -> None:
        problem = reference.problem
        self.spots, self._index = spots(problem), _sample(problem)
        self.positions = reference.z.positions(self._index)
        sums, sizes = np.zeros((2, len(self.positions)))
        for terms in reference.terms(self._index, self.spots):
            sums += terms.sum(axis=0)
            sizes += np.abs(terms).sum(axis=0)
        scale, z, bias = reference.epilogue_at(self._index)
        self._expected = saturated(activated(problem, scale * sums + z + bias), problem.dtypes[2])
        # A kernel may start its sum from z or the bias, so these count as terms.
        others = np.abs(z) + np.abs(bias)
        self._allowed = _allowed(problem, abs(scale) * sizes + others, abs(scale * sums) + others)

    @np.errstate(all="ignore")
    def fault(self, found: Values) -> str | None:
        """Return how the results at ``positions`` break the promise, if they do."""
        spoiled = np.isnan(self._expected)
        if np.isfinite(found[spoiled]).any():
            return LOST_NAN
        kept = spoiled | np.isinf(self._allowed) | (np.abs(found - self._expected) <= self._allowed)
        if kept.all():
            return None
        at = int(kept.argmin())
        return (
            "is less exact than a plain sum beside zeros, an outlier or a NaN: "
            f"{found[at]:.6g} for {self._expected[at]:.6g} "
            f"at {tuple(int(axis[at]) for axis in self._index)}"
        )


def _allowed(problem: Problem, sizes: Values, parts: Values) -> Values:
    """Return the error allowed in each result.

    ``sizes`` are the sums of the terms' magnitudes. ``parts`` are the sums of the magnitudes that
    the epilogue adds up, each of which a kernel may have rounded to the result's dtype.
    """
    epilogue, stored = problem.epilogue, ROUNDOFF[problem.dtypes[2]]
    summed = ROUNDOFF["float16" if problem.tf32 else compute_dtype(problem.dtype)]
    allowed = (
        max(prod(reduction_shape(problem)), _LEAST_TERMS) * summed * sizes + 4 * stored * parts
    )
    slope = max(1, abs(epilogue.slope)) if epilogue.activation == "leaky_relu" else 1
    if epilogue.activation not in (None, "relu", "relu6", "leaky_relu"):  # libraries approximate it
        allowed = _STEEPEST * allowed + min(64 * stored, 0.1) + _LEAST_TERMS * summed
    if problem.dtypes[2] == "float16":  # a result may overflow
        allowed = np.where(slope * parts > _FLOAT16_MOST, np.inf, allowed)
    allowed += _UNDERFLOW.get(problem.dtypes[2], 0.0) * (sizes > 0)
    return slope * allowed
