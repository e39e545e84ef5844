"""Reading and limiting the thread counts of NumPy's and SciPy's BLAS libraries."""

import ctypes
import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from threadpoolctl import OpenBLASController, ThreadpoolController, register

from convtune.core.forking import after_fork

_R = TypeVar("_R")
_OPENBLAS_VARIABLES = (
    "OPENBLAS_NUM_THREADS",
    "OPENBLAS_DEFAULT_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "OMP_NUM_THREADS",
)
_ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"


class _WindowsOpenBlas(OpenBLASController):  # type: ignore[misc]
    """NumPy 2.6's OpenBLAS on Windows, whose file name threadpoolctl 3.8 does not know."""

    filename_prefixes = ("scipy_openblas",)


register(_WindowsOpenBlas)


class _Accelerate:
    """A controller for Apple's BLAS, from macOS 15. Each thread chooses one core, or all."""

    internal_api, filepath = "accelerate", _ACCELERATE

    def __init__(self) -> None:
        library = ctypes.PyDLL(_ACCELERATE)
        self._is_single, self._set_single = library.BLASGetThreading, library.BLASSetThreading
        self._cores = os.cpu_count() or 1

    def get_num_threads(self) -> int:
        return 1 if self._is_single() else self._cores

    def set_num_threads(self, count: int) -> None:
        self._set_single(count < self._cores)


class _Library:
    def __init__(self, controller: Any) -> None:
        self.get: Callable[[], int] = controller.get_num_threads
        self.set: Callable[[int], None] = controller.set_num_threads
        self.unlimited = self.get()
        self.saved: int | None = None  # the program's count, while ours replaces it
        layer = controller.threading_layer if controller.internal_api == "openblas" else None
        local_mkl = "MKL_Set_Num_Threads_Local" in getattr(controller, "check_symbols", ())
        # Otherwise one count serves all threads.
        self.per_thread = layer == "openmp" or local_mkl or isinstance(controller, _Accelerate)
        if layer == "pthreads":
            # threadpoolctl lets only one thread set this count, but whichever call ends last
            # must restore it. So call OpenBLAS directly.
            self.get = _openblas(controller, "get_num_threads")
            self.set = _openblas(controller, "set_num_threads")
            self.unlimited = max(self.unlimited, _count_at_start(controller))


def _openblas(controller: Any, name: str, result: Any = ctypes.c_int) -> Any:
    """Return a function of OpenBLAS. Builds add different prefixes and suffixes to its name."""
    names = (f"{pre}openblas_{name}{post}" for pre in ("", "scipy_") for post in ("", "64_", "_64"))
    found = next(name for name in names if hasattr(controller.dynlib, name))
    return ctypes.PYFUNCTYPE(result)((found, controller.dynlib))


def _count_at_start(controller: Any) -> int:
    """Work out OpenBLAS's initial thread count: the program may have lowered it already."""
    built = _openblas(controller, "get_config", ctypes.c_char_p)().decode()
    limits = [*re.findall(r"MAX_THREADS=(\d+)", built), *map(os.getenv, _OPENBLAS_VARIABLES)]
    numbers = (int(n) for limit in limits for n in re.findall(r"^\s*(\d+)", limit or ""))
    return min([int(_openblas(controller, "get_num_procs")()), *filter(None, numbers)])


class Blas:
    """The process's BLAS libraries, and the calls in progress that limit their threads."""

    def __init__(self) -> None:
        self.found: dict[str, _Library] = {}  # by path
        self.holds: dict[object, int] = {}  # each call in progress, with the threads that it allows
        self._lock = threading.RLock()
        self.libraries = functools.cache(self._find)
        after_fork(self._forget_calls)

    def _find(self) -> list[_Library]:
        controllers = ThreadpoolController().select(user_api="blas").lib_controllers
        if sys.platform == "darwin":
            with suppress(OSError, AttributeError):
                controllers.append(_Accelerate())
        return [self.found.setdefault(c.filepath, _Library(c)) for c in controllers]

    def look_again(self) -> None:
        """Take in the libraries that have been loaded since the last look."""
        self.libraries.cache_clear()

    def program_limit(self) -> int:
        """Return the count to which the program has lowered BLAS's threads, with threadpoolctl.

        BLAS's initial count is not a limit: it only reflects BLAS's own variables and maximum.
        """
        limit = sys.maxsize
        for library in self.libraries():
            if library.get() < library.unlimited:
                with self._lock:
                    count = library.saved or library.get()
                if count < library.unlimited:
                    limit = min(limit, count)
        return limit

    def exceeds(self, threads: int) -> bool:
        """Tell whether BLAS, at the program's own count, would use more than ``threads``."""
        with self._lock:
            return any((library.saved or library.get()) > threads for library in self.libraries())

    def counts_per_thread(self) -> bool:
        """Tell whether some library's limit holds only for the thread that sets it."""
        return any(library.per_thread for library in self.libraries())

    def limited(self, threads: int, work: Callable[[], _R]) -> _R:
        """Do work with at most ``threads`` BLAS threads. Most libraries apply that process-wide.

        This is not a context manager, because Ctrl-C can stop ``__enter__`` or ``__exit__``
        halfway and leave the limit in place.
        """
        call = object()
        own = {library: library.get() for library in self.libraries() if library.per_thread}
        try:
            self.holds[call] = threads
            self._apply_holds({library: min(count, threads) for library, count in own.items()})
            return work()
        finally:
            del self.holds[call]
            try:
                self._apply_holds(own)
            except BaseException:
                self._apply_holds(own)
                raise

    def _apply_holds(self, for_this_thread: dict[_Library, int]) -> None:
        """Give BLAS the least count of the calls in progress. Safe to interrupt and to repeat."""
        for library, count in for_this_thread.items():
            library.set(count)
        with self._lock:
            holds = self.holds.copy().values()
            for library in self.libraries():
                if library.per_thread:
                    continue
                own = library.saved or library.get()
                count = min([own, *holds])
                if count < own:
                    library.saved = own
                    library.set(count)
                elif library.saved:
                    library.set(own)
                    library.saved = None

    def _forget_calls(self) -> None:
        """A forked child has none of the calls that the parent's threads were making."""
        self._lock = threading.RLock()
        self.holds.clear()
        if self.found:
            self._apply_holds({})


BLAS = Blas()
