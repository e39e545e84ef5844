"""Random operands, and a float64 reference for chosen elements of the result.

The reference follows the definition of each pass, and shares no code with any back end.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convtune.core.dtypes import RANGES, epilogue_dtype, numpy_dtype
from convtune.core.problem import BACKWARD_DATA, FORWARD, Problem, Shape, dense_strides

Index = list[NDArray[np.int64]]
Values = NDArray[np.float64]

# Operands repeat a random pattern, so that no host copy of them is needed. The periods are
# primes, which no stride of a tensor lines up with.
_PERIODS = (65521, 65519, 65497, 65479, 65449)
_PRODUCTS = 2**18  # multiplications to spend, unless the fewest samples need more
_FEWEST_SAMPLES, _MOST_SAMPLES = 16, 4096
_CHUNK = 2**15
_TYPICAL_INTEGER = 32

_ACTIVATIONS: dict[str | None, Callable[[Values], Any]] = {
    None: lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
    "tanh": np.tanh,
    "elu": lambda v: np.where(v > 0, v, np.expm1(v)),
    "gelu": lambda v: v * (1 + np.vectorize(math.erf)(v / math.sqrt(2))) / 2,
    "silu": lambda v: v / (1 + np.exp(-v)),
    "relu6": lambda v: np.clip(v, 0, 6),
    "hardswish": lambda v: v * np.clip(v + 3, 0, 6) / 6,
}


@np.errstate(over="ignore")  # unscaled sums of integers are large
def activated(problem: Problem, linear: Values) -> Values:
    if problem.epilogue.activation == "leaky_relu":
        return np.where(linear > 0, linear, problem.epilogue.slope * linear)
    return np.asarray(_ACTIVATIONS[problem.epilogue.activation](linear))


def saturated(values: Values, dtype: str) -> Values:
    return np.clip(values, *RANGES[dtype]) if dtype in RANGES else values


class Spot(NamedTuple):
    """A box of a tensor, along the axes N, C, spatial, that holds one value."""

    box: tuple[slice, ...]
    value: float


class Pattern:
    """A dense tensor whose element at flat position i is ``stored[i % period]``."""

    def __init__(
        self, problem: Problem, shape: Shape, values: Values, dtype: str, zero_point: int = 0
    ) -> None:
        """``values`` are what the elements stand for. They are rounded, and may saturate."""
        self.shape, self.strides = shape, dense_strides(shape, problem.order)
        whole = np.rint(values) if "int" in dtype else values
        self.stored = saturated(whole + zero_point, dtype).astype(numpy_dtype(dtype))
        self._exact = self.stored.astype(np.float64) - zero_point

    def positions(self, index: Index) -> NDArray[np.int64]:
        return np.asarray(sum(i * stride for i, stride in zip(index, self.strides, strict=True)))

    def at(self, index: Index) -> Values:
        values: Values = self._exact[self.positions(index) % len(self._exact)]
        return values


def reduction_shape(problem: Problem) -> Shape:
    """Return the axes that each element of the result is a sum over."""
    if problem.pass_ == FORWARD:
        return problem.w[1:]
    if problem.pass_ == BACKWARD_DATA:
        axes = zip(problem.w[2:], _tap_steps(problem), strict=True)
        return (problem.w[0] // problem.groups, *(-(-taps // step) for taps, step in axes))
    return (problem.y[0], *problem.y[2:])


def _tap_steps(problem: Problem) -> Shape:
    """Without dilation, only every stride-th tap joins a cell of dx to a cell of dy."""
    return tuple(s if d == 1 else 1 for s, d in zip(problem.stride, problem.dilation, strict=True))


def terms(problem: Problem) -> int:
    """Return about how many products in one sum are of two real elements, not of padding."""
    first, *rest = reduction_shape(problem)
    if problem.pass_ == BACKWARD_DATA:
        rest = [
            -(-taps // stride) for taps, stride in zip(problem.w[2:], problem.stride, strict=True)
        ]
    read = problem.y if problem.pass_ == BACKWARD_DATA else problem.x
    return first * prod(map(min, rest, read[2:]))


def _noise(shape: Shape, which: int, deviation: float) -> Values:
    random = np.random.default_rng(which).uniform(-1, 1, min(prod(shape), _PERIODS[which]))
    return random * deviation * math.sqrt(3)


def _integers(problem: Problem) -> tuple[Values, Values, float]:
    """Return the values of x and w, and the scale that brings their sums to ``_TYPICAL_INTEGER``.

    If the result can show large sums, many values saturate, and so would a pair of their products
    in 16 bits. In int32, most products also have one sign, so that long sums outgrow float32.
    """
    x_shape, w_shape, _ = problem.shapes
    epilogue, count = problem.epilogue, terms(problem)
    if problem.result in ("int8", "uint8", "float16") and not (epilogue.alpha or epilogue.scales):
        deviation = (_TYPICAL_INTEGER**2 / count) ** 0.25
        return _noise(x_shape, 0, deviation), _noise(w_shape, 1, deviation), 1.0
    low, high = (end - problem.x_zero_point for end in RANGES[problem.dtype])
    x, w = _noise(x_shape, 0, 100) + (low + high) / 2, _noise(w_shape, 1, 100)
    if problem.result == "int32":
        x, w = x + (140 if high > -low else -140), w - 140
    x_size = math.sqrt(np.mean(np.clip(x, low, high) ** 2)) + 1
    return x, w, _TYPICAL_INTEGER / (x_size * 100 * math.sqrt(count))


class Reference:
    """Random operands, scaled so that a typical result is about 1, or 32 if they are integers.

    ``alpha`` is the number to call with: the given one, times any scale that integers need.
    """

    def __init__(self, problem: Problem, alpha: float, beta: float) -> None:
        (first, second, result), dtypes = problem.shapes, problem.dtypes
        deviation, channels = terms(problem) ** -0.25, (1, result[1])
        x, w, scale, size = _noise(first, 0, deviation), _noise(second, 1, deviation), 1.0, 1
        if problem.is_integer:
            (x, w, scale), size = _integers(problem), _TYPICAL_INTEGER
        self.problem, self._beta = problem, beta
        self.alpha = alpha * scale if problem.epilogue.alpha else alpha
        self.first = Pattern(problem, first, x, dtypes[0], problem.x_zero_point)
        self.second = Pattern(problem, second, w, dtypes[1])
        self.z = Pattern(problem, result, _noise(result, 2, size), dtypes[2])
        self.bias = Pattern(problem, channels, _noise(channels, 3, size), problem.bias_dtype)
        scales = _noise(channels, 4, scale)
        self.scales = Pattern(problem, channels, scales, epilogue_dtype(problem.dtype))
        self.index = _sample(result, _PRODUCTS // prod(reduction_shape(problem)))
        self.positions = self.z.positions(self.index)
        self.sums = sum(chunk.sum(axis=0) for chunk in self.terms(self.index))
        scale, z, bias = self.epilogue_at(self.index)
        linear = scale * self.sums + z + bias
        # Integers are held to so tight a bound that cancellation in the epilogue matters.
        parts = np.abs(scale * self.sums) + np.abs(z) + np.abs(bias)
        self.magnitude: Values = np.maximum(1, parts if problem.is_integer else np.abs(linear))
        if problem.epilogue.activation == "leaky_relu":
            self.magnitude *= max(1, abs(problem.epilogue.slope))
        self.expected = saturated(
            activated(problem, linear) + problem.epilogue.zero_point, dtypes[2]
        )

    def epilogue_at(self, index: Index) -> tuple[Any, Values, Values]:
        """Return the factor of some results' sums, and what z and the bias add to them."""
        epilogue, channels = self.problem.epilogue, [np.zeros_like(index[1]), index[1]]
        scale = self.scales.at(channels) if epilogue.scales else self.alpha
        return scale, self._beta * self.z.at(index), epilogue.bias * self.bias.at(channels)

    def terms(self, index: Index, spots: Sequence[Spot] = ()) -> Iterator[Values]:
        """Yield some results' terms, a box of them at a time, with a column for each result.

        ``spots`` replace parts of the first operand.
        """
        shape, count = reduction_shape(self.problem), len(index[0])
        axes = []
        room = _CHUNK // count
        for size in reversed(shape):
            step = max(1, min(size, room))
            axes.append([np.arange(at, min(at + step, size)) for at in range(0, size, step)])
            room //= step
        for box in itertools.product(*reversed(axes)):
            # Each index keeps an axis of its own until it is used.
            inner = [axis[..., None] for axis in np.ix_(*box)]
            yield self._products(index, inner, spots).reshape(-1, count)

    def _products(self, outer: Index, inner: Index, spots: Sequence[Spot]) -> Values:
        """Return the terms of the sums, for results ``outer`` and summation indices ``inner``."""
        problem = self.problem
        filters, channels = problem.w[0] // problem.groups, problem.w[1]
        if problem.pass_ == BACKWARD_DATA:
            (n, c, *cells), (k, *numbers) = outer, inner
            taps = self._reaching_taps(cells, numbers)
            exist = [(t >= 0) & (t < size) for t, size in zip(taps, problem.w[2:], strict=True)]
            k = c // channels * filters + k
            moved = [cell - shift for cell, shift in zip(cells, self._shifts(taps), strict=True)]
            places = [m // s for m, s in zip(moved, problem.stride, strict=True)]
            on_grid = [m % s == 0 for m, s in zip(moved, problem.stride, strict=True)]
            dy = _padded(self.first, spots, [n, k, *places], on_grid + exist)
            return dy * self.second.at([k, c % channels, *taps])
        if problem.pass_ == FORWARD:
            (n, k, *places), (c, *taps) = outer, inner
            other = self.second.at([k, c, *taps])
        else:
            (k, c, *taps), (n, *places) = outer, inner
            other = self.second.at([n, k, *places])
        axes = zip(places, problem.stride, self._shifts(taps), strict=True)
        cells = [place * stride + shift for place, stride, shift in axes]
        return _padded(self.first, spots, [n, k // filters * channels + c, *cells], []) * other

    def _reaching_taps(self, cells: Index, numbers: Index) -> Index:
        """Return, by their numbers, the taps that can reach cells of dx. Some may not exist."""
        problem, taps = self.problem, []
        axes = zip(cells, numbers, _tap_steps(problem), problem.w[2:], problem.padding, strict=True)
        for cell, number, step, size, (before, _) in axes:
            tap = (cell + before) % step + number * step
            taps.append(size - 1 - tap if problem.flip else tap)
        return taps

    def _shifts(self, taps: Index) -> Index:
        """Return the cell of x that each tap meets for the first output."""
        problem = self.problem
        axes = zip(taps, problem.w[2:], problem.dilation, problem.padding, strict=True)
        return [(k - 1 - t if problem.flip else t) * d - pair[0] for t, k, d, pair in axes]


def _padded(pattern: Pattern, spots: Sequence[Spot], index: Index, conditions: list[Any]) -> Values:
    inside = [(i >= 0) & (i < n) for i, n in zip(index[2:], pattern.shape[2:], strict=True)]
    real = functools.reduce(np.logical_and, inside + conditions, np.asarray(True))
    values = pattern.at(index)
    for box, value in spots:
        within = ((i >= s.start) & (i < s.stop) for i, s in zip(index, box, strict=True))
        values = np.where(functools.reduce(np.logical_and, within), value, values)
    return np.where(real, values, 0.0)


def _sample(shape: Shape, count: int) -> Index:
    """Choose the elements to check: all if there are few, else corners, borders and interior."""
    count = min(max(count, _FEWEST_SAMPLES), _MOST_SAMPLES)
    if prod(shape) <= count:
        return list(np.unravel_index(np.arange(prod(shape)), shape))
    random = np.random.default_rng(0)
    index = []
    for size in shape:
        axis = random.integers(0, size, count)
        on_border = (random.random(count) < 0.5) & (np.arange(count) % 2 == 0)
        axis[on_border] = random.choice([0, size - 1], on_border.sum())
        axis[:2] = 0, size - 1
        index.append(axis)
    return index
