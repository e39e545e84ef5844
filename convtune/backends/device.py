"""A device: its arrays, memory, streams, timer and elementwise operations."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convtune.core.problem import Epilogue, Problem, Shape
from convtune.errors import OutOfMemoryError

# A NumPy or CuPy array. Code that serves both kinds may make views of an array, and must ask the
# array's device for every other operation.
Array = Any


class Operands(NamedTuple):
    """One call's arrays. Each array is dense, and has its axes in memory order.

    ``result`` overlaps no other array, except that ``z`` may be the same object as ``result``.
    If the epilogue has scales, ``alpha`` is an array of them, in the epilogue's dtype.
    """

    first: Array
    second: Array
    result: Array
    bias: Array | None = None
    z: Array | None = None
    alpha: float | Array = 1.0
    beta: float = 0.0

    @property
    def scales(self) -> Array | None:
        return None if isinstance(self.alpha, float | int) else self.alpha

    def by_channel(self, view: Callable[[Array], Array]) -> "Operands":
        """Apply ``view`` to the arrays that have a value for each channel: bias and scales."""
        bias = None if self.bias is None else view(self.bias)
        return self._replace(
            bias=bias, alpha=self.alpha if self.scales is None else view(self.alpha)
        )


class Timing(NamedTuple):
    """The seconds of some calls on a device, and those that the host took to enqueue them."""

    seconds: float
    host_seconds: float = 0.0


class Device(ABC):
    """The CPU or one GPU. Methods other than ``active`` expect the device to be current."""

    name: str
    total_memory: int
    has_tf32 = False
    cache_size = 0  # the bytes that ``time_cold`` must overwrite to empty the device's cache

    @abstractmethod
    def time(self, run: Callable[[], None], repeats: int) -> float:
        """Return the seconds that ``repeats`` calls take together."""

    def time_cold(self, run: Callable[[], None], repeats: int, scratch: Array) -> Timing:
        """Like ``time``, where ``scratch`` may be overwritten to empty the cache before a call."""
        return Timing(self.time(run, repeats))

    def require_alive(self) -> None:  # noqa: B027
        """Raise ``DeviceLostError`` if a fault has left the device unusable in this process."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait until the work on the current stream is done."""

    def active(self) -> AbstractContextManager[Any]:
        """Return a context in which this device is the current device."""
        return nullcontext()

    def capturing(self) -> bool:
        """Tell whether a CUDA graph is being captured. If so, nothing may wait for the device."""
        return False

    def require_memory(self, size: int) -> None:  # noqa: B027
        """Raise ``MemoryError`` if ``size`` bytes could be allocated but not actually used."""

    def release_memory(self) -> None:  # noqa: B027
        """Give back what tuning freed."""

    @abstractmethod
    def pointer(self, array: Array, /) -> int:
        """Return the address of an array's first element."""

    def usual_stream(self) -> int | None:
        """Return the stream to launch on; None during a capture, or with another device current."""
        return 0

    @abstractmethod
    def scratch(self, size: int, /) -> tuple[Any, int]:
        """Allocate a launcher's workspace. Return an object that owns it, and its address."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Allocate an array, or raise ``MemoryError``."""

    def temporary(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Allocate an array that the caller of convtune never sees."""
        return self.empty(shape, dtype)

    def typed(self, block: Array, dtype: np.dtype[Any]) -> Array:
        """View an array of bytes in another dtype."""
        return block.view(dtype)

    def zeros(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """Return a temporary that is filled with zeros."""
        array = self.temporary(shape, dtype)
        if array.size:
            self.fill_bytes(array, 0)
        return array

    def dense_copy(self, array: Array, shape: Shape | None = None) -> Array:
        """Return a C-contiguous temporary with the values of any view, broadcast to ``shape``."""
        copy = self.temporary(shape or array.shape, array.dtype)
        self.copy(copy, array)
        return copy

    @abstractmethod
    def upload(self, host: NDArray[Any]) -> Array: ...

    @abstractmethod
    def download(self, array: Array) -> NDArray[Any]: ...

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None:
        """Copy between any two views of one dtype, broadcasting ``source``."""

    @abstractmethod
    def converted(self, array: Array, dtype: np.dtype[Any]) -> Array:
        """Return a C-contiguous copy of any view, in another dtype."""

    @abstractmethod
    def assign(self, target: Array, source: Array | complex, where: Array | None = None) -> None:
        """Like ``copy``, from any dtype or from a number, and perhaps only where a mask is set."""

    @abstractmethod
    def round(self, array: Array) -> None:
        """Replace each value by the nearest whole number."""

    @abstractmethod
    def elementwise(self, ufunc: str, array: Array, *other: Array | float) -> Array:
        """Return the result of one of NumPy's ufuncs, such as ``"add"``."""

    @abstractmethod
    def extremes(self, array: Array) -> tuple[Any, Any]:
        """Return the least and the greatest value, on the host."""

    @abstractmethod
    def fill_bytes(self, array: Array, byte: int) -> None:
        """Set every byte of a dense array."""

    @abstractmethod
    def take(self, flat: Array, indices: NDArray[np.int64]) -> NDArray[Any]:
        """Return the elements at ``indices`` as a NumPy array."""

    @abstractmethod
    def all_finite(self, flat: Array) -> bool: ...

    @abstractmethod
    def overlap(self, a: Array, b: Array) -> bool:
        """Tell whether the address ranges of two arrays intersect."""

    @abstractmethod
    def sum(self, array: Array, axes: Shape) -> Array:
        """Sum over ``axes`` in at least float32, and return the sums in the array's dtype."""

    @abstractmethod
    def epilogue(self, problem: Problem, operands: Operands) -> None:
        """Write ``activation(alpha * first + beta * z + bias)``; ``first`` may be the result."""

    def finish_without_sums(self, problem: Problem, operands: Operands) -> None:
        """Like ``epilogue``, where every sum is zero. It also takes 8-bit problems."""
        zeros = self.zeros(operands.result.shape, operands.result.dtype)
        self.epilogue(problem, operands._replace(first=zeros))

    @abstractmethod
    def activation_gradient(
        self, epilogue: Epilogue, saved: Array, dy: Array, result: Array
    ) -> None:
        """Write ``dy`` times the slope of the epilogue's activation.

        ``saved`` is the activation's input if ``epilogue.slope_needs_input``, and else its output.
        """


class running:
    """A context in which a device is current. If memory runs out, the error names ``work``."""

    def __init__(self, device: Device, work: str) -> None:
        self._device, self._work, self._active = device, work, device.active()

    def __enter__(self) -> None:
        self._active.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._active.__exit__(kind, error, traceback)
        if isinstance(error, MemoryError) and not isinstance(error, OutOfMemoryError):
            raise no_room(self._device, self._work, error) from error


def no_room(device: Device, work: str, error: MemoryError) -> OutOfMemoryError:
    return OutOfMemoryError(f"{device.name} has no room for {work}: {error}")
