"""Convolving 8-bit operands with a float candidate, on widened copies of them.

This is the only way for float8, and the fallback for integers. Their sums are exact, since every
float candidate is exact on whole numbers that a plain sum would not round. A widened candidate has
the name of the candidate within, so that ``exclude`` and the cache's rules for libraries hold.
"""

import functools
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from convtune.backends.base import Candidate
from convtune.backends.cpu import cost
from convtune.backends.cpu.epilogue import finish_dense, needs_spare
from convtune.backends.cpu.pointers import LINE
from convtune.backends.cpu.task import Floats, ceil_div, cuts
from convtune.backends.cpu.threads import run_together
from convtune.backends.device import Array, Operands
from convtune.core.dtypes import FP8, numpy_dtype
from convtune.core.problem import Epilogue, Problem

_EXACT_TERMS = 2**24 // (255 * 128)  # float32 sums this many products of 8-bit integers exactly
_PART_ELEMENTS = 2**20  # of x and y, in the samples that are widened together
_CHUNK = 2**13  # elements; looking them up needs a temporary of this many indices
_ELEMENTS_A_THREAD = 2**17


@functools.lru_cache(8)
def part_of(problem: Problem) -> Problem:
    """Return the float problem for a few samples. It has the epilogue only if that needs no z."""
    samples = problem.x[0]
    most = max(1, _PART_ELEMENTS * samples // (prod(problem.x) + prod(problem.y)))
    count = next(n for n in range(min(most, samples), 0, -1) if samples % n == 0)
    is_long = problem.is_integer and prod(problem.w[1:]) > _EXACT_TERMS
    keeps_epilogue = not (problem.is_integer or problem.epilogue.beta)
    return problem._replace(
        x=(count, *problem.x[1:]),
        dtype="float64" if is_long else "float32",
        epilogue=problem.epilogue if keeps_epilogue else Epilogue(),
        result=None,
        x_zero_point=0,
    )


def offers(
    problem: Problem, of_part: Iterable[cost.Offer | Candidate], threads: int
) -> Iterator[cost.Offer | Candidate]:
    """Turn the offers and candidates of ``part_of(problem)`` into the problem's own."""

    def made(offer: cost.Offer) -> Iterator[cost.Offer | Candidate]:
        return offers(problem, offer.make(), threads)

    for offer in of_part:
        if isinstance(offer, Candidate):
            yield Widened(problem, offer, threads)
        else:
            seconds = _seconds(problem, offer.estimate, threads)
            yield cost.Offer(seconds, partial(made, offer), offer.setup)


def _seconds(problem: Problem, of_part: float, threads: int) -> float:
    elements = prod(problem.x) + 2 * prod(problem.y) + prod(problem.w) * (not problem.frozen)
    parts = problem.x[0] // part_of(problem).x[0]
    return parts * (of_part + 20 * cost.CALL) + elements * cost.ELEMENT / threads


def _places(problem: Problem) -> list[int]:
    """Return where x, w, the sums, those in float32, a spare and the inner workspace start."""
    part = part_of(problem)
    x, w, sums = part.sizes
    is_direct = problem.result == part.dtype and not problem.epilogue.beta
    rounded = sums // 2 * (part.dtype == "float64" and problem.result != "int32")
    spare = 4 * prod(part.y) * (needs_spare(problem.epilogue) and part.epilogue.key == "none")
    sizes = x, w * (not problem.frozen), sums * (not is_direct), rounded, spare
    return list(accumulate((size + -size % LINE for size in sizes), initial=0))


def reserved(problem: Problem) -> int:
    """Return the bytes of workspace that the copies take."""
    return _places(problem)[-1]


class Widened(Candidate):
    def __init__(self, problem: Problem, inner: Candidate, threads: int) -> None:
        self._problem, self._part, self._inner = problem, part_of(problem), inner
        self._places, self._threads = _places(problem), threads
        self.name, self.family, self.notes = inner.name, inner.family, inner.notes
        self.quota, self.setup = inner.quota, inner.setup
        self.workspace = self._places[-1] + inner.workspace
        self.estimate = _seconds(problem, inner.estimate or 0.0, threads)
        self.packing = ("widened", self._part.dtype, inner.packing) if problem.frozen else None
        # What is left of the epilogue still rounds and saturates.
        left = problem.epilogue if self._part.epilogue.key == "none" else Epilogue()
        self._ending = self._part._replace(epilogue=left)

    def pack(self, w: Array) -> Array:
        return self._inner.pack(w.astype(self._part.dtype))

    def run(self, operands: Operands, workspace: Array | None) -> None:
        assert workspace is not None
        part, places, w = self._part, self._places, operands.second
        blocks = [workspace[start:end] for start, end in pairwise(places)]
        x_shape, w_shape, y_shape = map(part.in_memory, part.shapes)
        x, sums = _view(blocks[0], x_shape, part.dtype), _view(blocks[2], y_shape, part.dtype)
        rounded, spare = (_view(block, y_shape, "float32") for block in blocks[3:])
        if not self._problem.frozen:
            w = self._widen(w, _view(blocks[1], w_shape, part.dtype), 0)
        fuses = part.epilogue.key != "none"
        bias, alpha = (operands.bias, operands.alpha) if fuses else (None, 1.0)
        for at, first in enumerate(operands.first.reshape(-1, *x_shape)):
            result = operands.result.reshape(-1, *y_shape)[at]
            self._widen(first, x, self._problem.x_zero_point)
            values = result if sums is None else sums
            self._inner.run(Operands(x, w, values, bias, None, alpha), workspace[places[-1] :])
            if self._problem.result == "int32":
                result[...] = values
            elif not fuses:
                if rounded is not None:
                    rounded[...], values = values, rounded
                z = None if operands.z is None else operands.z.reshape(-1, *y_shape)[at]
                ending = operands._replace(first=values, result=result, z=z)
                finish_dense(self._ending, ending, spare, self._threads)
            elif values is not result:
                finish_dense(self._ending, Operands(values, None, result), None, self._threads)

    def _widen(self, source: Array, target: Floats, zero_point: int) -> Floats:
        flat, wide = source.reshape(-1), target.reshape(-1)

        def job(run: slice) -> None:
            if self._problem.is_integer:
                np.subtract(flat[run], zero_point, out=wide[run], dtype=wide.dtype)
                return
            codes, values = flat[run].view(np.uint8), wide[run]
            for chunk in cuts(len(codes), _CHUNK):  # six times as fast as NumPy's conversion
                _float8_values().take(codes[chunk], out=values[chunk], mode="wrap")

        count = min(self._threads, 1 + flat.size // _ELEMENTS_A_THREAD)
        runs = cuts(flat.size, ceil_div(flat.size, count))
        run_together([partial(job, run) for run in runs], self._threads)
        return target


def _view(block: Array, shape: tuple[int, ...], dtype: str) -> Array:
    """View the start of some bytes, or return None if there are none."""
    return block.view(dtype)[: prod(shape)].reshape(shape) if block.size else None


@functools.cache
def _float8_values() -> Floats:
    return np.arange(256, dtype=np.uint8).view(numpy_dtype(FP8)).astype(np.float32)
