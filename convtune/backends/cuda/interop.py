"""Making CuPy work on another library's memory, with that library's stream and allocator."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from convtune import backends
from convtune.backends.cuda import float8
from convtune.backends.cuda.runtime import Lender, external_stream, is_capturing
from convtune.backends.device import Array
from convtune.core.problem import Shape


class Block(NamedTuple):
    """Device memory that lives as long as ``owner`` does."""

    pointer: int
    size: int
    device: int
    owner: object


class Interop:
    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def view(self, block: Block, shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> Array:
        """Return an array that starts where the block does. Strides are in bytes."""
        if float8.is_float8(dtype):
            return float8.of_bytes(self.view(block, shape, strides, float8.BYTE))
        return self._cupy.ndarray(shape, dtype, self._memory(block), strides)

    def from_dlpack(self, array: Any) -> Array:
        """Return a view that the current stream may read."""
        return self._cupy.from_dlpack(array)

    @contextmanager
    def borrowing(
        self, stream: int, allocate: Callable[[int], Block], release: Callable[[], None]
    ) -> Iterator[None]:
        """Run on PyTorch's stream, and with its allocator. ``release`` frees its cached blocks."""
        lender = Lender(lambda size: self._memory(allocate(size)), release)
        with self.on_stream(stream), self._cupy.cuda.using_allocator(lender):
            yield

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        """Make another library's stream the current one."""
        previous = self._cupy.cuda.get_current_stream()
        # Leaving a "with stream" block would undo the caller's own Stream.use().
        self._stream(stream).use()
        try:
            yield
        finally:
            previous.use()

    @contextmanager
    def in_step_with(self, stream: int) -> Iterator[None]:
        """Run after the work that another stream has queued, and make that stream wait in turn."""
        ours, theirs = self._cupy.cuda.get_current_stream(), self._stream(stream)
        # During a capture, waiting for a stream outside the capture would invalidate the graph.
        if ours.ptr == theirs.ptr or (is_capturing(ours) and not is_capturing(theirs)):
            yield
            return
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
        return external_stream(self._cupy, pointer)


@functools.cache
def load() -> Interop:
    backends.gpus()  # raises an error that says what to install
    return Interop()
