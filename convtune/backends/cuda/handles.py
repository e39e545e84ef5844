"""The handles of cuDNN and cuBLAS: one for each thread, and none ever destroyed.

Destroying one waits for the whole device, which ruins any capture. It must also be done on the
handle's own device, and a CUDA graph may still use its memory. So what an ended thread had goes
to the next new one.
"""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from convtune.backends.cuda.runtime import Runtime

_T = TypeVar("_T")

NO_START_IN_CAPTURE = (
    "cannot start while a CUDA graph is captured; "
    "make the call once on this thread before the capture"
)


class _Lease(Generic[_T]):
    def __init__(self, value: _T, idle: list[_T]) -> None:
        self.value, self._idle = value, idle

    def __del__(self) -> None:
        self._idle.append(self.value)


class PerThread(Generic[_T]):
    """Calling it gives this thread's value. ``make`` runs only when all others are in use."""

    def __init__(self, runtime: Runtime, index: int, make: Callable[[], _T]) -> None:
        self._runtime, self._index, self._make = runtime, index, make
        self._local = threading.local()
        self._idle: list[_T] = []

    def __call__(self) -> _T:
        lease: _Lease[_T] | None = getattr(self._local, "lease", None)
        if lease is None:
            self._runtime.bind_context(self._index)
            lease = self._local.lease = _Lease(self._idle_or_new(), self._idle)
        return lease.value

    def _idle_or_new(self) -> _T:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        return self._make()
