"""One GPU as a device: CuPy's arrays, memory and streams, and convtune's elementwise kernels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convtune.backends.cuda import kernels, stopwatch
from convtune.backends.cuda.kernels import FUNCTIONS, VECTOR_BYTES
from convtune.backends.cuda.runtime import Runtime
from convtune.backends.device import Array, Device, Operands, Timing
from convtune.core.dtypes import ITEMSIZE, compute_dtype, epilogue_dtype
from convtune.core.problem import NHWC, Epilogue, Problem, Shape
from convtune.errors import DeviceLostError


class CudaDevice(Device):
    """One GPU, named by its index. Work is enqueued on CuPy's current stream."""

    def __init__(self, runtime: Runtime, index: int) -> None:
        self.runtime, self.index, self.name = runtime, index, f"cuda:{index}"
        self.properties = properties = runtime.properties(index)
        self.total_memory, self.cache_size = properties.total_memory, properties.l2_size
        self.has_tf32 = properties.capability >= 80
        self.kernel = lru_cache(1024, typed=True)(self._kernel)
        self._lost = False
        self._captured: dict[int, object] = {}
        self._keeper = ContextVar("keeper", default=self._captured)

    def time(self, run: Callable[[], None], repeats: int) -> float:
        return repeats * stopwatch.seconds(self.runtime, run, repeats, None)[0]

    def time_cold(self, run: Callable[[], None], repeats: int, scratch: Array) -> Timing:
        times = stopwatch.seconds(self.runtime, run, repeats, scratch[: self.cache_size])
        return Timing(*(repeats * seconds for seconds in times))

    def require_alive(self) -> None:
        try:
            self.runtime.synchronize()
        except RuntimeError as error:
            self._lost = True
            raise DeviceLostError(f"{self.name} has lost its CUDA context ({error})") from error

    def synchronize(self) -> None:
        self.runtime.synchronize()

    def active(self) -> AbstractContextManager[Any]:
        return self.runtime.use_device(self.index)

    def capturing(self) -> bool:
        return self.runtime.capturing()

    def keep(self, resource: object) -> None:
        """Keep a plan or a temporary alive for the rest of the process.

        A CUDA graph uses these resources at each replay, and nothing reports when the graph is
        destroyed.
        """
        self._keeper.get()[id(resource)] = resource

    @contextmanager
    def keeping_in(self, resources: dict[int, object]) -> Iterator[None]:
        """Let the owner of a graph hold what ``keep`` is given, and so free it with the graph."""
        token = self._keeper.set(resources)
        try:
            yield
        finally:
            self._keeper.reset(token)

    def release_memory(self) -> None:
        if not self._lost:  # after a fault the call would fail, and hide the first error
            self.runtime.release_memory()

    def pointer(self, array: Array | None) -> int:
        """Return an array's address, or 0 for None."""
        return 0 if array is None else self.runtime.locate(array)[1]

    def usual_stream(self) -> int | None:
        return self.runtime.usual_stream(self.index)

    def scratch(self, size: int) -> tuple[Any, int]:
        block = self.runtime.scratch(size)
        return block, block.ptr

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        return self.runtime.empty(shape, dtype)

    def temporary(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        with self._keeping_temporaries():
            return self.runtime.empty(shape, dtype)

    def typed(self, block: Array, dtype: np.dtype[Any]) -> Array:
        return self.runtime.typed(block, dtype)

    def _keeping_temporaries(self) -> AbstractContextManager[None]:
        return self.runtime.noting_blocks(self.keep) if self.capturing() else nullcontext()

    def upload(self, host: NDArray[Any]) -> Array:
        return self.runtime.upload(host)

    def download(self, array: Array) -> NDArray[Any]:
        return self.runtime.download(array)

    def copy(self, target: Array, source: Array) -> None:
        self.runtime.copy(target, source)

    def converted(self, array: Array, dtype: np.dtype[Any]) -> Array:
        with self._keeping_temporaries():
            return self.runtime.converted(array, dtype)

    def assign(self, target: Array, source: Array | complex, where: Array | None = None) -> None:
        self.runtime.assign(target, source, where)

    def round(self, array: Array) -> None:
        self.runtime.round(array)

    def elementwise(self, ufunc: str, array: Array, *other: Array | float) -> Array:
        with self._keeping_temporaries():
            return self.runtime.elementwise(ufunc, array, *other)

    def extremes(self, array: Array) -> tuple[Any, Any]:
        return self.runtime.extremes(array)

    def fill_bytes(self, array: Array, byte: int) -> None:
        self.runtime.fill_bytes(array, byte)

    def take(self, flat: Array, indices: NDArray[np.int64]) -> NDArray[Any]:
        return self.download(self.runtime.take(flat, indices))

    def all_finite(self, flat: Array) -> bool:
        flag = self.zeros((1,), np.dtype(np.uint8))
        self.launch(kernels.source(flat.dtype.name), "flag_not_finite", flat.size, flag, flat)
        return not self.download(flag)[0]

    def overlap(self, a: Array, b: Array) -> bool:
        (a_start, a_end), (b_start, b_end) = self._bounds(a), self._bounds(b)
        return a_start < b_end and b_start < a_end

    def sum(self, array: Array, axes: Shape) -> Array:
        with self._keeping_temporaries():  # CuPy allocates partial sums of its own
            return self.runtime.sum(array, axes, compute_dtype(array.dtype.name))

    def epilogue(self, problem: Problem, operands: Operands) -> None:
        arrays = operands.result, operands.first, operands.z, operands.bias, operands.scales
        alpha = operands.alpha if operands.scales is None else 1.0
        launch = self.epilogue_kernel(problem)
        launch(self.runtime.stream(), *map(self.pointer, arrays), alpha, operands.beta)

    def finish_without_sums(self, problem: Problem, operands: Operands) -> None:
        if not problem.result:
            return super().finish_without_sums(problem, operands)
        result, z, bias, scales = map(
            self.pointer, (operands.result, operands.z, operands.bias, operands.scales)
        )
        alpha, launch = 1.0 if scales else operands.alpha, self.requantize_kernel(problem)
        launch(self.runtime.stream(), result, 0, 0, 0, z, bias, scales, alpha, operands.beta)

    def requantize_kernel(self, problem: Problem) -> Callable[..., None]:
        """Like ``epilogue_kernel``, with (int32 sums, float32 sums, corrections) for its sums."""
        count, (types, constants) = prod(problem.y), epilogue_constants(problem)
        constants += problem.epilogue.zero_point, count
        return self.kernel(problem.dtypes[2], "requantize", count, "PPPPPPP" + types, *constants)

    def epilogue_kernel(self, problem: Problem) -> Callable[..., None]:
        """Return a function of (stream, result, sums, z, bias, scales, alpha, beta)."""
        count, (types, constants) = prod(problem.shapes[2]), epilogue_constants(problem)
        threads = -(-count * ITEMSIZE[problem.dtype] // VECTOR_BYTES)
        return self.kernel(problem.dtype, "epilogue", threads, "PPPPP" + types, *constants, count)

    def _kernel(
        self, dtype: str, name: str, threads: int, types: str, *constants: Any
    ) -> Callable[..., None]:
        """Return a function that launches one of ``kernels`` on addresses: see ``Runtime.bind``."""
        return self.runtime.bind(kernels.source(dtype), name, threads, types, constants)

    def activation_gradient(
        self, epilogue: Epilogue, saved: Array, dy: Array, result: Array
    ) -> None:
        source, function = kernels.source(dy.dtype.name), FUNCTIONS.index(epilogue.activation)
        slope = np.dtype(compute_dtype(dy.dtype.name)).type(epilogue.slope)
        self.launch(source, "activation_gradient", dy.size, result, saved, dy, slope, function)

    def launch(self, source: str, name: str, count: int, *arguments: Any) -> None:
        """Run a kernel on ``count`` items. The kernel gets ``count`` after the other arguments.

        An argument is an array, an integer (passed in 64 bits) or a NumPy scalar.
        """

        def scalar(value: Any) -> Any:
            if isinstance(value, int):
                return np.int64(value)
            return value if isinstance(value, np.generic) else np.uint64(self.pointer(value))

        self.runtime.launch(source, name, count, tuple(map(scalar, (*arguments, count))))

    def _bounds(self, array: Array) -> tuple[int, int]:
        reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
        start = self.pointer(array) + sum(reach for reach in reaches if reach < 0)
        return start, start + sum(map(abs, reaches)) + array.dtype.itemsize


def epilogue_constants(problem: Problem) -> tuple[str, tuple[Any, ...]]:
    """Return the type codes of a kernel's alpha and beta, and the constants that follow those."""
    shape, real, epilogue = (
        problem.shapes[2],
        np.dtype(epilogue_dtype(problem.dtype)),
        problem.epilogue,
    )
    channel_step = 1 if problem.order == NHWC else prod(shape[2:])
    function = FUNCTIONS.index(epilogue.activation)
    return 2 * real.char, (real.type(epilogue.slope), function, shape[1], channel_step)
