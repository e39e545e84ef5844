"""The threads that share a convolution, and the limit on BLAS's own threads meanwhile."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from convtune import backends
from convtune.backends.cpu import openmp
from convtune.forking import after_fork


def thread_count() -> int:
    """Return the cores that this process may use, or ``OMP_NUM_THREADS`` if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"].split(",")[0]))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(-(-quota // period))
    return min(limit for limit in limits if limit > 0)


@functools.cache
def _blas_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _OneBlasThread:
    """Holds BLAS to one thread from the start of the first call to the end of the last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._limited: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._calls += 1
            if self._calls == 1:
                counts = [(library, library.get_num_threads()) for library in _blas_libraries()]
                self._limited = [(library, count) for library, count in counts if count > 1]
                for library, _ in self._limited:
                    library.set_num_threads(1)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._calls -= 1
            if self._calls == 0:
                self.restore()

    def restore(self) -> None:
        while self._limited:
            library, count = self._limited.pop()
            library.set_num_threads(count)


_one_blas_thread = _OneBlasThread()


@functools.cache
def _pool() -> Executor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(max(1, thread_count() - 1), thread_name_prefix="convtune")


@after_fork
def _forget_threads() -> None:
    """The child has none of the parent's threads, nor the calls that they were in."""
    global _one_blas_thread
    _pool.cache_clear()
    _one_blas_thread.restore()
    _one_blas_thread = _OneBlasThread()


def run_together(jobs: Sequence[Callable[[], None]]) -> None:
    """Run the jobs side by side, the first on this thread, and wait for all of them."""
    with _one_blas_thread:
        if len(jobs) == 1:
            return quietly(jobs[0])
        if openmp.available():
            quiet = [functools.partial(quietly, job) for job in jobs]
            return openmp.run_in_team(quiet, backends.host().threads)
        futures: list[Future[None]] = []
        # Once the interpreter has begun to exit, a pool can be neither imported nor given work.
        with suppress(RuntimeError):
            for job in jobs[1:]:
                futures.append(_pool().submit(quietly, job))
        try:
            for job in (jobs[0], *jobs[1 + len(futures) :]):
                quietly(job)
        finally:
            wait(futures)
        for future in futures:
            future.result()


@np.errstate(all="ignore")
def quietly(job: Callable[[], None]) -> None:
    """Infinities and NaNs are values here, as on a GPU, and raise no warning."""
    # NumPy allocates these elements for each strided operand, outside our workspace.
    np.setbufsize(1024)
    job()
