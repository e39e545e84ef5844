"""The OpenMP threads of oneDNN and the compiled kernels, which then serve every CPU algorithm.

An idle pool spins for a while. Two pools would slow each other down from one layer to the next,
and timings of one candidate alone would say little about a network. PyTorch's operators, where
they use the same OpenMP library, share this pool too.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from convtune.backends.cpu.native import library as native
from convtune.backends.cpu.onednn import library as onednn
from convtune.forking import after_fork

_Body = ctypes.CFUNCTYPE(None, ctypes.py_object)
_FORKED_WITHOUT_EXEC = 0x40  # a flag of Linux's tasks
_forked = False


@functools.cache
def _runtime() -> Any:
    """Return a library through which OpenMP's functions are found: oneDNN's, if it has them."""
    for library in (getattr(onednn.load(), "native", None), native.load("float32")):
        if library is not None and hasattr(library, "GOMP_parallel"):
            library.GOMP_parallel.argtypes = [_Body, ctypes.py_object, ctypes.c_uint, ctypes.c_uint]
            library.GOMP_parallel.restype = library.omp_set_num_threads.restype = None
            return library
    return None


def available() -> bool:
    return _runtime() is not None


@after_fork
def _note_fork() -> None:
    global _forked
    _forked = True
    _stand_in.cache_clear()


@functools.cache
def _stand_in() -> Executor | None:
    """Return a thread to work for the main one, in a forked child.

    There the main thread may have the parent's pool without its threads, and would wait for
    them for ever. A new thread gets a new pool. The fork may precede convtune's import.
    """
    forked = _forked
    with suppress(OSError, ValueError, IndexError):
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
        forked = forked or bool(int(flags) & _FORKED_WITHOUT_EXEC)
    if not forked:
        return None
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(1, thread_name_prefix="convtune")


def where_safe(function: Callable[..., None], *arguments: Any) -> None:
    """Call a function that starts parallel regions, on a thread whose pool works."""
    stand_in = _stand_in()
    if stand_in is None or threading.get_native_id() != os.getpid():
        return function(*arguments)
    future = stand_in.submit(function, *arguments)
    try:
        future.result()
    finally:
        future.exception()  # after an interrupt too, the arrays are in use until it ends


@contextmanager
def limited(threads: int) -> Iterator[None]:
    """Set this thread's number of OpenMP threads, which other libraries share, for a block."""
    runtime = _runtime()
    if runtime is None:
        yield
        return
    before = runtime.omp_get_max_threads()
    runtime.omp_set_num_threads(threads)
    try:
        yield
    finally:
        runtime.omp_set_num_threads(before)


def with_threads(threads: int, job: Callable[[], None]) -> None:
    """Run a job that starts parallel regions of its own."""
    runtime = _runtime()
    if runtime is None:
        job()
    elif threads == 1:
        _limited_call(runtime, threads, job)
    else:
        where_safe(_limited_call, runtime, threads, job)


def _limited_call(runtime: Any, threads: int, job: Callable[[], None]) -> None:
    """As ``limited``, without a generator's cost on every convolution."""
    before = runtime.omp_get_max_threads()
    if before == threads:
        return job()
    runtime.omp_set_num_threads(threads)
    try:
        job()
    finally:
        runtime.omp_set_num_threads(before)


def _drain(work: tuple[Iterator[Callable[[], None]], list[BaseException]]) -> None:
    jobs, errors = work
    try:
        for job in jobs:
            job()
    except BaseException as error:  # it cannot pass through C
        errors.append(error)


_drain_from_c = _Body(_drain)


def run_in_team(jobs: Sequence[Callable[[], None]], pool: int) -> None:
    """Run the jobs side by side. A team smaller than was asked for still does them all.

    The whole pool comes, however few the jobs: libgomp ends the threads that a team leaves out.
    """
    errors: list[BaseException] = []
    work = iter(jobs), errors
    where_safe(_runtime().GOMP_parallel, _drain_from_c, work, max(len(jobs), pool), 0)
    if not errors:
        _drain(work)
    if errors:
        raise errors[0]
