"""The tuner's own arrays for one problem, and the checks that a candidate must pass on them."""

import time
from collections.abc import Callable, Hashable
from math import inf, prod, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convtune.backends.base import Backend, Candidate
from convtune.backends.device import Array, Operands
from convtune.core import address_space
from convtune.core.dtypes import FP8, ROUNDOFF, compute_dtype, numpy_dtype
from convtune.core.problem import FORWARD, Problem, Shape, memory_axes
from convtune.tuning.verify import guards
from convtune.tuning.verify.hard_data import LOST_NAN, HardData
from convtune.tuning.verify.reference import Pattern, Reference, Values, terms

_MARGIN = 1024  # bytes that a kernel may read around an operand; a multiple of every alignment
_SLICES = 8
_REFERENCE_SECONDS, _CHECK_SECONDS, _BYTES_A_SECOND = 0.012, 6e-4, 3e9
_NAN_BYTE = 0xFF  # repeated, a NaN in every float dtype
_BYTE = np.dtype(np.uint8)


def error_bound(problem: Problem) -> float:
    """Return the error allowed in a result of about 1. It catches wrong results, not rounding.

    The first term is for engines that round intermediate values as they store operands, the
    second for Winograd and FFT transforms and for the drift of a long sum.

    Sums of integers are exact, so there only the epilogue and the rounding to a float may err.
    """
    result, activation = problem.dtypes[2], problem.epilogue.activation
    if problem.is_integer:
        epilogue = 2.0**-20 if activation in (None, "relu", "relu6", "leaky_relu") else 2.0**-10
        return 0.0 if result == "int32" else epilogue + ROUNDOFF[result] * ("float" in result)
    stored = max(ROUNDOFF[result], ROUNDOFF["float16"] * (problem.tf32 or problem.dtype == FP8))
    summed = ROUNDOFF[compute_dtype(problem.dtype)]
    return min(64 * stored, 0.1) + summed * (8192 + 16 * sqrt(terms(problem)))


def making_seconds(problem: Problem) -> float:
    """Estimate the time that a ``Trial`` takes to make its arrays and its reference."""
    return _REFERENCE_SECONDS + 2 * sum(problem.sizes) / _BYTES_A_SECOND


def checking_seconds(problem: Problem) -> float:
    """Estimate the time that ``Trial.fault`` takes, beyond the candidate's two runs."""
    return _CHECK_SECONDS + (max(problem.sizes) + problem.sizes[2]) / _BYTES_A_SECOND


def slice_of(problem: Problem) -> Problem | None:
    """Return about an eighth of a problem: fewer samples, or else fewer rows of one sample."""
    samples, channels, *cells = problem.x
    if samples < _SLICES // 2 and cells:
        rows = problem.y[2]
        dropped = rows - max(1, rows * samples // _SLICES)
        cells[0] = max(1, cells[0] - dropped * problem.stride[0])
    part = problem._replace(x=(max(1, samples // _SLICES), channels, *cells))
    return part if 0 < 3 * part.multiplications <= problem.multiplications else None


class Trial:
    """Operands, a result and one workspace, on which every candidate is verified and timed.

    The workspace is as large as the largest candidate needs. A GPU's timer overwrites it to empty
    the device's cache, so it may grow to the size of that cache, up to ``limit``. ``releases``
    lets the trial empty the device's memory pool before it grows.
    """

    def __init__(
        self,
        backend: Backend,
        problem: Problem,
        workspace: int,
        limit: int = 0,
        releases: bool = True,
    ) -> None:
        backend.require_memory(
            sum(problem.sizes) + problem.sizes[2] * problem.epilogue.beta + workspace
        )
        self.backend, self.problem = backend, problem
        self._releases = releases
        # The worst error that the last ``fault`` found, relative to the larger of 1 and the exact
        # value before the activation. It is infinite if the run failed before the comparison.
        self.error = inf
        self._host_seconds: dict[str, float] = {}  # each candidate's least, to enqueue one call
        self.seconds = inf  # of the timed run in the last call of ``fault``, by the host's clock
        self._dtype, result_dtype = numpy_dtype(problem.dtype), numpy_dtype(problem.dtypes[2])
        self._limit = limit
        self._on_host = isinstance(backend.empty((1,), _BYTE), np.ndarray)
        self._require_address_space()
        self._workspace = self._guarded(workspace)
        self._result = self._guarded(
            problem.sizes[2], result_dtype.itemsize * (not problem.aligned)
        )
        self._flat_result = result = backend.typed(self._result.data, result_dtype)
        epilogue = problem.epilogue
        alpha, beta = 0.75 if epilogue.alpha else 1.0, 0.5 if epilogue.beta else 0.0
        if problem.frozen and not problem.result:
            beta = float(epilogue.beta)
        self._reference = reference = Reference(problem, alpha, beta)
        self._hard = None if problem.is_integer else HardData(reference)
        result = result.reshape(problem.in_memory(problem.shapes[2]))
        first, second = self._operand(reference.first), self._operand(reference.second)
        bias = self._operand(reference.bias, aligned=True) if epilogue.bias else None
        z = None
        if epilogue.beta:  # a backward pass adds to its own result, except in a frozen layer
            apart = problem.pass_ == FORWARD or problem.frozen or epilogue.bias
            z = self._operand(reference.z) if apart else result
        scale = (
            self._operand(reference.scales, aligned=True) if epilogue.scales else reference.alpha
        )
        self._operands = Operands(first, second, result, bias, z, scale, beta)
        self._packed: dict[Hashable, Array] = {None: second}
        self.make_room(min(backend.cache_size, limit))
        self._require_address_space()  # again, since the arrays have taken some

    def _require_address_space(self) -> None:
        if self._on_host:
            threads = int(self.backend.environment.get("threads", 1))
            address_space.require_room(address_space.THREAD, threads)

    def make_room(self, workspace: int) -> bool:
        """Grow the workspace to this size, and tell whether there was memory for it."""
        held = self._workspace.data.size
        if workspace > held:
            del self._workspace
            if self._releases:  # a pool would keep it beside the new one
                self.backend.release_memory()
            try:
                self._workspace = self._guarded(workspace)
            except MemoryError:
                self._workspace = self._guarded(held)
                return False
        return True

    def time(self, candidate: Candidate, repeats: int) -> float:
        """Return the seconds of ``repeats`` calls.

        On a GPU, add the host time by which a launch exceeds the cheapest candidate's, so that a
        candidate of several kernels pays for launching them.
        """
        timing = self.backend.time_cold(self.runner(candidate), repeats, self._workspace.block)
        host, name = self._host_seconds, candidate.name
        host[name] = min(timing.host_seconds / repeats, host.get(name, inf))
        return timing.seconds + repeats * (host[name] - min(host.values()))

    def time_slice(self, part: Problem, candidate: Candidate) -> list[float]:
        """Time two runs of a smaller problem's candidate, on the start of each array."""

        def start(array: Array, shape: Shape) -> Array:
            return array.reshape(-1)[: prod(shape)].reshape(part.in_memory(shape))

        whole = self._operands
        first, second, result = map(start, whole[:3], part.shapes)
        z = None if whole.z is None else start(whole.z, part.shapes[2])
        run = self.runner(candidate, whole._replace(first=first, second=second, result=result, z=z))
        return [self.backend.time(run, 1) for _ in range(2)]

    def runner(self, candidate: Candidate, operands: Operands | None = None) -> Any:
        """Return a function that runs the candidate once. A frozen filter is packed beforehand."""
        size, operands = candidate.workspace, operands or self._operands
        if self.problem.frozen:
            if candidate.packing not in self._packed:
                self._packed[candidate.packing] = candidate.pack(operands.second)
            operands = operands._replace(second=self._packed[candidate.packing])
        workspace = self._workspace.data[:size] if size else None
        return lambda: candidate.run(operands, workspace)

    def fault(self, candidate: Candidate) -> str | None:
        """Run a candidate on hard data and then on ordinary data. Return what it did wrong.

        The second run is the timed one, and finds the candidate as warm as any later run does.
        Integers have no NaN to mark what was never written, and their ordinary data is hard. So
        they run twice on that data, over different old contents, and must give the same bytes.
        """
        self.error = inf
        backend, result = self.backend, self._flat_result
        written = {
            "its result": (self._result, self._result.data.size),
            "its workspace": (self._workspace, candidate.workspace),
        }
        for memory, used in written.values():
            memory.arm(used)
        run = self.runner(candidate)
        broken = earlier = None
        if self._hard:
            self._erase(candidate, _NAN_BYTE)
            broken = self._broken_promise(run, self._hard)
        else:
            self._erase(candidate, 0)
            run()
            earlier = backend.dense_copy(self._result.data)
        self._erase(candidate, _NAN_BYTE)
        start = time.perf_counter()
        run()
        self.seconds = time.perf_counter() - start
        for name, (memory, used) in written.items():
            if not memory.intact(used):
                return f"wrote outside {name}"
        if earlier is not None:
            if backend.extremes(backend.elementwise("bitwise_xor", earlier, self._result.data))[1]:
                return "left part of its result unwritten, or gave another result the second time"
        elif not backend.all_finite(result):
            return "left part of its result unwritten or not finite"
        fault = self._disagreement() or broken
        return fault or (self._lost_nan(run) if candidate.may_lose_nan else None)

    def _erase(self, candidate: Candidate, byte: int) -> None:
        """Leave nothing of an earlier run in the result or the workspace."""
        if candidate.workspace:
            self.backend.fill_bytes(self._workspace.data[: candidate.workspace], byte)
        if self._operands.z is self._operands.result:
            self._fill(self._flat_result, self._reference.z)
        else:
            self.backend.fill_bytes(self._result.data, byte)

    def _broken_promise(self, run: Callable[[], None], hard: HardData) -> str | None:
        """Run with the spots of the hard data written into the first operand."""
        backend, first = self.backend, self._operands.first
        axes = memory_axes(first.ndim, self.problem.order)
        views = [first[tuple(spot.box[axis] for axis in axes)] for spot in hard.spots]
        ordinary = [backend.dense_copy(view) for view in views]
        try:
            for view, spot in zip(views, hard.spots, strict=True):
                backend.copy(view, backend.upload(np.full(1, spot.value, self._dtype)))
            run()
        finally:
            for view, values in zip(views, ordinary, strict=True):
                backend.copy(view, values)
        return hard.fault(self._results_at(hard.positions))

    def _results_at(self, positions: NDArray[np.int64]) -> Values:
        return self.backend.take(self._flat_result, positions).astype(np.float64)

    def _lost_nan(self, run: Callable[[], None]) -> str | None:
        """Run on a first operand of NaN alone, and see that the results with any term are NaN."""
        reference, first = self._reference, self._operands.first
        # An ordinary NaN: one with every bit set may wrap round to 0 as it is rounded to TF32.
        self.backend.copy(first, self.backend.upload(np.full(1, np.nan, self._dtype)))
        try:
            run()
        finally:
            self._fill(first.reshape(-1), reference.first)
        found = self._results_at(reference.positions)
        return None if np.isnan(found[reference.sums != 0]).all() else LOST_NAN

    def _disagreement(self) -> str | None:
        reference, bound = self._reference, error_bound(self.problem)
        found = self._results_at(reference.positions)
        rounding = 0.5 if self.problem.result in ("int8", "uint8") else 0.0
        errors = np.maximum(0, np.abs(found - reference.expected) - rounding) / reference.magnitude
        worst = int(errors.argmax())
        self.error = float(errors[worst])
        if self.error <= bound:
            return None
        where = tuple(int(axis[worst]) for axis in reference.index)
        return (
            f"disagrees with float64 at {where}: {found[worst]:.10g} for "
            f"{reference.expected[worst]:.10g}, beyond the bound of {bound:.2g}"
        )

    def _guarded(self, size: int, shift: int = 0) -> guards.Guarded:
        if self._on_host:
            return guards.on_host(self.backend, size, max(size, *self.problem.sizes), shift)
        return guards.on_device(self.backend, size, self._limit, shift)

    def _operand(self, pattern: Pattern, aligned: bool = False) -> Array:
        start = _MARGIN + (0 if aligned or self.problem.aligned else pattern.stored.itemsize)
        end = start + prod(pattern.shape) * pattern.stored.itemsize
        block = self.backend.empty((end + _MARGIN,), _BYTE)[start:end]
        flat = self.backend.typed(block, pattern.stored.dtype)
        self._fill(flat, pattern)
        return flat.reshape(self.problem.in_memory(pattern.shape))

    def _fill(self, flat: Array, pattern: Pattern) -> None:
        values, period = self.backend.upload(pattern.stored), len(pattern.stored)
        whole = flat.size // period * period
        self.backend.copy(flat[:whole].reshape(-1, period), values)
        self.backend.copy(flat[whole:], values[: flat.size - whole])
