"""The CPU back end: NumPy arrays, through compiled kernels, oneDNN, or NumPy's BLAS and FFT."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convtune.backends.base import Backend, Candidate
from convtune.backends.cpu import candidates, machine
from convtune.backends.cpu.compiled.library import instructions
from convtune.backends.cpu.epilogue import finish_dense, times_slope
from convtune.backends.cpu.linalg.compiled import CompiledAlgebra
from convtune.backends.cpu.onednn.library import load
from convtune.backends.cpu.pointers import LINE, address, aligned_empty
from convtune.backends.cpu.threads import automatic_count, thread_count
from convtune.backends.device import Array, Operands
from convtune.core.dtypes import compute_dtype, epilogue_dtype
from convtune.core.problem import Epilogue, Problem, Shape
from convtune.core.units import format_size

__all__ = ["CpuBackend", "automatic_count", "thread_count"]

# Elementwise work takes this many elements at a time, so that its temporaries stay small.
_CHUNK = 2**16
_CACHED_BYTES = 2**18  # of a block that is copied while it stays in a core's cache


class CpuBackend(Backend):
    """The CPU with a fixed number of threads. Each number has its own back end and environment."""

    name = "cpu"

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.total_memory = machine.total_memory()
        self.algebra = CompiledAlgebra()
        self.environment = {
            "device": machine.processor(),
            "threads": str(self.threads),
            "numpy": np.__version__,
            "blas": _blas(),
            "onednn": ".".join(map(str, onednn.release)) if (onednn := load()) else "none",
            "kernels": instructions() or "none",
        }

    def candidates(self, problem: Problem, effort: str, limit: int) -> Iterator[Candidate]:
        return candidates.candidates(problem, effort, limit, self.threads)

    def build(self, problem: Problem, name: str) -> Candidate:
        return candidates.build(problem, name, self.threads)

    def time(self, run: Callable[[], None], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        return time.perf_counter() - start

    def require_memory(self, size: int) -> None:
        # Linux grants more memory than it has, and kills the process when the pages are touched.
        available = machine.available_memory()
        if size > available:
            raise MemoryError(
                f"{format_size(size)} is needed, and {format_size(available)} is free"
            )

    pointer, empty = staticmethod(address), staticmethod(aligned_empty)

    def scratch(self, size: int) -> tuple[Any, int]:
        block = np.empty(size + LINE, np.uint8)
        return block, -(-address(block) // LINE) * LINE

    def upload(self, host: NDArray[Any]) -> Array:
        return host

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def copy(self, target: Array, source: Array) -> None:
        if target.nbytes > _CACHED_BYTES and target.shape == source.shape:
            return _copy_in_blocks(target, source)
        target[...] = source

    @np.errstate(all="ignore")
    def converted(self, array: Array, dtype: np.dtype[Any]) -> Array:
        return array.astype(dtype, order="C")

    def assign(self, target: Array, source: Array | complex, where: Array | None = None) -> None:
        if where is None:
            target[...] = source
        else:
            np.copyto(target, source, "unsafe", where)

    def round(self, array: Array) -> None:
        np.rint(array, out=array)
        array += 0.0  # a sum that is just below zero would print as -0

    def elementwise(self, ufunc: str, array: Array, *other: Array | float) -> Array:
        return getattr(np, ufunc)(array, *other)

    def extremes(self, array: Array) -> tuple[Any, Any]:
        return array.min(), array.max()

    def fill_bytes(self, array: Array, byte: int) -> None:
        array.reshape(-1).view(np.uint8).fill(byte)

    def take(self, flat: Array, indices: NDArray[np.int64]) -> NDArray[Any]:
        return np.asarray(flat[indices])

    @np.errstate(invalid="ignore")
    def all_finite(self, flat: Array) -> bool:
        return all(np.isfinite(flat[at : at + _CHUNK]).all() for at in range(0, flat.size, _CHUNK))

    def overlap(self, a: Array, b: Array) -> bool:
        return np.may_share_memory(a, b)

    @np.errstate(all="ignore")
    def sum(self, array: Array, axes: Shape) -> Array:
        # NumPy sums pairwise only along a dense axis; float32 sums along the others would drift.
        return np.add.reduce(array, axes, np.float64).astype(array.dtype)

    def epilogue(self, problem: Problem, operands: Operands) -> None:
        values = operands.first.astype(epilogue_dtype(problem.dtype), order="C")
        finish_dense(
            problem, operands._replace(first=values), np.empty_like(values), thread_count()
        )

    @np.errstate(all="ignore")
    def activation_gradient(
        self, epilogue: Epilogue, saved: Array, dy: Array, result: Array
    ) -> None:
        dtype = compute_dtype(dy.dtype.name)
        saved, dy, result = saved.reshape(-1), dy.reshape(-1), result.reshape(-1)
        for start in range(0, dy.size, _CHUNK):
            part = slice(start, start + _CHUNK)
            result[part] = times_slope(epilogue, saved[part].astype(dtype), dy[part].astype(dtype))


def _copy_in_blocks(target: Array, source: Array) -> None:
    """NumPy goes in the target's order, so in a transposition it reads each line many times."""
    steps = {a: (abs(target.strides[a]), abs(source.strides[a])) for a in range(target.ndim)}
    axes = [axis for axis in steps if target.shape[axis] > 1]
    rows, columns = (min(axes, key=lambda axis: steps[axis][side]) for side in (0, 1))
    if rows == columns or np.may_share_memory(target, source):
        target[...] = source
        return
    slowest = max(axes, key=lambda axis: min(steps[axis]))  # in both arrays
    length = max(1, _CACHED_BYTES * target.shape[slowest] // target.nbytes)
    # A row of a few cells, such as a pixel's colours, would cost more than its cells.
    is_short = target.shape[rows] <= 4 and rows != slowest
    index = [slice(None)] * target.ndim
    for start in range(0, target.shape[slowest], length):
        index[slowest] = slice(start, start + length)
        for cell in range(target.shape[rows] if is_short else 1):
            if is_short:
                index[rows] = slice(cell, cell + 1)
            target[tuple(index)] = source[tuple(index)]


def _blas() -> str:
    with suppress(KeyError, TypeError):
        blas = np.show_config(mode="dicts")["Build Dependencies"]["blas"]
        return f"{blas['name']} {blas['version']}"
    return "unknown"
