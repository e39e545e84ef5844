"""The back end's calls of CuPy, gathered in one class so that tests can replace it."""

import ctypes
import functools
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convtune.backends.cuda import float8
from convtune.backends.device import Array
from convtune.core.problem import Shape
from convtune.errors import DeviceError, OutOfMemoryError

_THREADS_PER_BLOCK = 256
_MOST_BLOCKS = 2**16
_MOST_IDLE_WORKSPACES = 32  # as many as PyTorch has streams
_CUSOLVER_ALLOC_FAILED = 2
# The addresses 0 and 1 both mean the legacy stream, which cannot be captured. Asking whether it is
# captured is an error during another stream's capture.
_LEGACY_STREAM = 1


class Properties(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    total_memory: int
    l2_size: int


class Interval(NamedTuple):
    """The outcome of one timing on the device."""

    seconds: float
    host_was_late: bool  # the device began before all of the work was enqueued
    host_seconds: float  # that enqueuing took


def is_capturing(stream: Any) -> bool:
    return bool(stream.ptr > _LEGACY_STREAM and stream.is_capturing())


@functools.cache
def external_stream(cupy: Any, stream: int) -> Any:
    """Return CuPy's object for another library's stream.

    The object is kept for ever, because CuPy may destroy the stream together with the object.
    """
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


@contextmanager
def _cusolver_errors(routine: str) -> Iterator[None]:
    """Raise convtune's errors in place of CuPy's. An ``ImportError`` means a missing library."""
    try:
        yield
    except (RuntimeError, ImportError) as error:
        no_room = getattr(error, "status", None) == _CUSOLVER_ALLOC_FAILED
        kind = OutOfMemoryError if no_room else DeviceError
        raise kind(f"cuSOLVER could not run {routine}: {error}") from error


class Lender(NamedTuple):
    """Another library's allocator, installed as CuPy's.

    The other library keeps the memory of its CUDA graphs reserved, so convtune need not keep blocks
    from a lender alive.
    """

    allocate: Callable[[int], Any]
    release: Callable[[], None]  # gives the library's unused blocks back to the driver

    def __call__(self, size: int) -> Any:
        return self.allocate(size)


class _Arguments(threading.local):
    """One thread's buffer for a kernel's arguments, with eight bytes for each argument.

    ``address`` is that of the table of pointers to the arguments, which the driver takes.
    """

    def __init__(self, initial: bytes, prepare_thread: Callable[[], None]) -> None:
        prepare_thread()
        self.values = (ctypes.c_int64 * (len(initial) // 8)).from_buffer_copy(initial)
        start = ctypes.addressof(self.values)
        self._table = np.arange(len(self.values), dtype=np.uintp) * 8 + start
        self.address = self._table.ctypes.data


class Runtime:
    """CuPy's functions. Each method works on the current device and its current stream."""

    def __init__(self) -> None:
        import cupy

        self._cupy, self._cuda = cupy, cupy.cuda
        self._kernel = functools.cache(cupy.RawKernel)
        self._workspaces = cupy.cuda.MemoryPool()
        self._streams: list[Any] = []
        self._current_device = cupy.cuda.runtime.getDevice
        self._current_stream = cupy.cuda.get_current_stream
        self._is_capturing = cupy.cuda.runtime.streamIsCapturing
        self.array_type: type = cupy.ndarray
        # Takes bytes, and returns a block from CuPy's current allocator. Its address is ``ptr``.
        self.scratch: Callable[[int], Any] = cupy.cuda.alloc

    def device_count(self) -> int:
        return int(self._cuda.runtime.getDeviceCount())

    def properties(self, index: int) -> Properties:
        found = self._cuda.runtime.getDeviceProperties(index)
        capability = 10 * found["major"] + found["minor"]
        sizes = found["multiProcessorCount"], found["totalGlobalMem"], found["l2CacheSize"]
        return Properties(found["name"].decode(), capability, *sizes)

    def use_device(self, index: int) -> AbstractContextManager[Any]:
        """Return a context in which device ``index`` is current."""
        # Leaving CuPy's context sets a device, which can fail after a fault and hide that fault.
        return nullcontext() if self._current_device() == index else self._cuda.Device(index)

    def bind_context(self, index: int) -> None:
        """Give this thread a CUDA context. ``use_device`` gives none if the device is current."""
        self._cuda.runtime.setDevice(index)

    def stream(self) -> int:
        return int(self._current_stream().ptr)

    def capturing(self) -> bool:
        return is_capturing(self._current_stream())

    def usual_stream(self, index: int) -> int | None:
        """Return CuPy's current stream if a launcher may use it (see ``stream_is_usable``)."""
        if self._current_device() != index:
            return None
        stream: int = self._current_stream(index).ptr
        return None if stream > _LEGACY_STREAM and self._is_capturing(stream) else stream

    def stream_is_usable(self, index: int, stream: int) -> bool:
        """Tell whether device ``index`` is current and ``stream`` is not being captured."""
        is_current = self._current_device() == index
        return is_current and not (stream > _LEGACY_STREAM and self._is_capturing(stream))

    def elapsed(self, prepare: Callable[[], None], work: Callable[[], None]) -> Interval:
        """Call ``prepare`` and then ``work``, and time on the device what ``work`` enqueues."""
        start, end = self._cuda.Event(), self._cuda.Event()
        prepare()
        start.record()
        began = time.perf_counter()
        work()
        host_seconds = time.perf_counter() - began
        end.record()
        late = bool(start.done)
        end.synchronize()
        return Interval(float(self._cuda.get_elapsed_time(start, end)) / 1000, late, host_seconds)

    def synchronize(self) -> None:
        """Wait for the stream. After a kernel has faulted, every call raises ``RuntimeError``."""
        self._current_stream().synchronize()

    def locate(self, array: Array) -> tuple[int, int]:
        """Return an array's device and pointer."""
        data = array.data
        return data.device_id, data.ptr

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        if dtype.itemsize == 1 and float8.is_float8(dtype):
            return float8.of_bytes(self._cupy.empty(shape, float8.BYTE))
        return self._cupy.empty(shape, dtype)

    def typed(self, block: Array, dtype: np.dtype[Any]) -> Array:
        return float8.of_bytes(block) if float8.is_float8(dtype) else block.view(dtype)

    def stream_workspace(self, size: int, stream: int) -> Any:
        """Return a block of memory for work on ``stream``. The block's address is ``ptr``.

        The block may be dropped while its work is still enqueued, because the pool reuses a block
        only for the same stream.
        """
        if self._workspaces.free_bytes() > _MOST_IDLE_WORKSPACES * size:
            # Otherwise every stream that was ever used would keep a block.
            self._workspaces.free_all_blocks()
        current = self._current_stream()  # the pool files each block under the current stream
        if current.ptr == stream:
            return self._workspaces.malloc(size)
        external_stream(self._cupy, stream).use()
        try:
            return self._workspaces.malloc(size)
        finally:
            current.use()

    def borrowed(self, size: int) -> Any:
        """Return a block from the ``Lender`` that is installed, or None if there is none."""
        return self.scratch(size) if isinstance(self._cuda.get_allocator(), Lender) else None

    def lasting_zeros(self, size: int) -> int:
        """Return the address of zeros that any stream may read, and that are never freed."""
        pointer, stream = self._cuda.runtime.malloc(size), self._cuda.Stream(non_blocking=True)
        self._cuda.runtime.memsetAsync(pointer, 0, size, stream.ptr)
        stream.synchronize()  # not the current stream, which a graph may be recording
        return int(pointer)

    def lasting_stream(self) -> int:
        """Return a new stream that nothing else uses, and that is never destroyed."""
        self._streams.append(stream := self._cuda.Stream(non_blocking=True))
        return int(stream.ptr)

    def noting_blocks(self, note: Callable[[object], None]) -> AbstractContextManager[None]:
        """Return a context that calls ``note`` with each new block, unless a ``Lender`` made it."""
        allocate = self._cuda.get_allocator()

        def noted(size: int) -> Any:
            block = allocate(size)
            note(block)
            return block

        noting = self._cuda.using_allocator(noted)
        return nullcontext() if isinstance(allocate, Lender) else noting

    def release_memory(self) -> None:
        """Return the unused blocks of CuPy's pool, and of a lender's pool, to the driver."""
        self._cupy.get_default_memory_pool().free_all_blocks(self._current_stream())
        if isinstance(allocator := self._cuda.get_allocator(), Lender):
            allocator.release()

    def upload(self, host: NDArray[Any]) -> Array:
        if float8.is_float8(host.dtype):
            return float8.of_bytes(self._cupy.asarray(host.view(float8.BYTE)))
        return self._cupy.asarray(host)

    def download(self, array: Array) -> NDArray[Any]:
        host: NDArray[Any] = self._cupy.asnumpy(float8.as_bytes(array)).view(array.dtype)
        return host

    def copy(self, target: Array, source: Array) -> None:
        self._cupy.copyto(float8.as_bytes(target), float8.as_bytes(source))

    def converted(self, array: Array, dtype: np.dtype[Any]) -> Array:
        return array.astype(dtype, order="C")

    def assign(self, target: Array, source: Array | complex, where: Array | None) -> None:
        source = target.dtype.type(source) if np.isscalar(source) else source
        self._cupy.copyto(target, source, "unsafe", where)

    def round(self, array: Array) -> None:
        self._cupy.rint(array, out=array)

    def elementwise(self, ufunc: str, array: Array, *other: Array | float) -> Array:
        others = (array.dtype.type(value) if np.isscalar(value) else value for value in other)
        return getattr(self._cupy, ufunc)(array, *others)

    def extremes(self, array: Array) -> tuple[Any, Any]:
        return array.min().item(), array.max().item()

    def fill_bytes(self, array: Array, byte: int) -> None:
        array.data.memset_async(byte, array.nbytes, self._current_stream())

    def take(self, flat: Array, indices: NDArray[np.int64]) -> Array:
        return self.typed(float8.as_bytes(flat).take(self._cupy.asarray(indices)), flat.dtype)

    def sum(self, array: Array, axes: Shape, dtype: str) -> Array:
        return array.sum(axis=axes, dtype=dtype).astype(array.dtype, copy=False)

    def cusolver(self, routine: str, *arguments: int) -> Any:
        """Call cuSOLVER with CuPy's handle. CuPy's own LU would wait after each matrix."""
        with _cusolver_errors(routine):
            return getattr(self._cuda.cusolver, routine)(
                self._cuda.Device().cusolver_handle, *arguments
            )

    def qr(self, matrix: Array) -> tuple[Array, Array]:
        with _cusolver_errors("geqrf"):
            q, r = self._cupy.linalg.qr(matrix)
        return q, r

    def launch(self, source: str, name: str, count: int, arguments: tuple[Any, ...]) -> None:
        """Run a kernel whose threads stride over ``count`` items. Arguments are NumPy scalars."""
        self._kernel(source, name)((_blocks(count),), (_THREADS_PER_BLOCK,), arguments)

    def bind(
        self, source: str, name: str, threads: int, types: str, constants: tuple[Any, ...]
    ) -> Callable[..., None]:
        """Compile a kernel, and return a quick function of (stream, *arguments) that launches it.

        ``types`` has the ``struct`` code of each argument. After the arguments, the kernel gets the
        ``constants``: integers, in 64 bits, and NumPy floats. Its last parameter may be a struct
        of 64-bit fields, which takes all that are left. The function needs the same device current.
        """
        bind_context = functools.partial(self.bind_context, self._current_device())
        values = (np.int64(value) if isinstance(value, int) else value for value in constants)
        fixed = b"".join(value.tobytes().ljust(8, b"\0") for value in values)
        buffer = _Arguments(bytes(8 * len(types)) + fixed, bind_context)
        function, blocks = self._kernel(source, name).kernel.ptr, _blocks(threads)
        write = struct.Struct("".join(f"{code}0q" for code in types)).pack_into  # 0q pads to 8
        enqueue = self._cuda.driver.launchKernel

        def launch(stream: int, *values: float) -> None:
            write(buffer.values, 0, *values)
            enqueue(function, blocks, 1, 1, _THREADS_PER_BLOCK, 1, 1, 0, stream, buffer.address, 0)

        return launch


def _blocks(count: int) -> int:
    return min(-(-count // _THREADS_PER_BLOCK), _MOST_BLOCKS)
