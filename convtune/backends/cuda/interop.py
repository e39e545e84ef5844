"""Every use of CuPy on behalf of another library: its memory, its stream and its allocator."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from convtune import backends
from convtune.backends.base import Array
from convtune.problem import Shape


class Block(NamedTuple):
    """Device memory that lives as long as ``owner`` does."""

    pointer: int
    size: int
    device: int
    owner: object


class _StreamHandle(NamedTuple):
    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


class Interop:
    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def view(self, block: Block, shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> Array:
        """Return an array that starts where the block does. Strides are in bytes."""
        return self._cupy.ndarray(shape, dtype, self._memory(block), strides)

    def from_dlpack(self, array: Any) -> Array:
        """Return a view that the current stream may read."""
        return self._cupy.from_dlpack(array)

    def for_dlpack(self, array: Array) -> Any:
        """Return an array for another library to import, once the current stream has finished.

        That library does not know our stream, and might reuse the operands' memory too early.
        """
        self._cupy.cuda.get_current_stream().synchronize()
        return array

    @contextmanager
    def borrowing(self, stream: int, allocate: Callable[[int], Block]) -> Iterator[None]:
        """Run on a stream of the current device, and take all new memory from ``allocate``."""
        allocator = self._cupy.cuda.using_allocator(lambda size: self._memory(allocate(size)))
        with self._stream(stream), allocator:
            yield

    @contextmanager
    def in_step_with(self, stream: int) -> Iterator[None]:
        """Order the current stream's work after what another has queued, and before its next."""
        ours, theirs = self._cupy.cuda.get_current_stream(), self._stream(stream)
        ours.wait_event(theirs.record())
        try:
            yield
        finally:
            theirs.wait_event(ours.record())

    def _memory(self, block: Block) -> Any:
        cuda = self._cupy.cuda
        memory = cuda.UnownedMemory(block.pointer, block.size, block.owner, block.device)
        return cuda.MemoryPointer(memory, 0)

    def _stream(self, pointer: int) -> Any:
        streams = self._cupy.cuda.Stream
        if not pointer:
            return streams.null
        return _external_stream(streams, pointer, self._cupy.cuda.runtime.getDevice())


@functools.cache
def _external_stream(streams: Any, pointer: int, device: int) -> Any:
    """Kept for ever, since CuPy may destroy a stream along with the object that stands for it."""
    return streams.from_external(_StreamHandle(pointer))


@functools.cache
def load() -> Interop:
    backends.gpus()  # its error says what to install
    return Interop()
