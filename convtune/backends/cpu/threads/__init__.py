"""How many threads a call has, and running its jobs on them."""

import contextvars
import functools
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from convtune import config
from convtune.backends.cpu import cgroups
from convtune.backends.cpu.threads import openmp
from convtune.backends.cpu.threads.blas import BLAS
from convtune.backends.cpu.threads.helpers import HELPERS
from convtune.core.forking import after_fork

_R = TypeVar("_R")
# BLAS and LAPACK use one thread where all operands together have fewer elements than this.
_THREADED_BY_BLAS = 8192


def thread_count() -> int:
    """Return how many threads a call may use if the current thread makes it now."""
    return config.current().threads or config.followed_threads() or automatic_count()


def automatic_count() -> int:
    """Return the least of the cores, the container's quota, and OpenMP's and BLAS's limits."""
    count, of_openmp, cores = _limits()
    # Every convolution comes here, and these comparisons are quicker than min.
    if (limit := of_openmp()) < count:
        count = limit
    if count > 1 and (limit := cores()) < count:
        count = limit
    for library in BLAS.libraries():
        if library.get() < count:
            return min(count, BLAS.program_limit())
    return count


@functools.cache
def _limits() -> tuple[int, Callable[[], int], Callable[[], int]]:
    """Return the limit that is fixed for the process, and readers of OpenMP's and of the cores."""
    fixed = _fixed_limit()
    # Where OMP_PROC_BIND has pinned this thread, only OpenMP still knows the process's cores.
    cores = openmp.query("omp_get_num_procs") or _cores
    return fixed, openmp.query("omp_get_max_threads") or (lambda: fixed), cores


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _fixed_limit() -> int:
    limits = [sys.maxsize, openmp.largest_team(), *cgroups.cpu_quotas()]
    for variable in ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT"):
        with suppress(KeyError, ValueError):
            limits.append(int(os.environ[variable].split(",")[0]))
    return min(limit for limit in limits if limit > 0)


after_fork(_limits.cache_clear)


def on_blas_threads(elements: int, function: Callable[..., _R], *arguments: object) -> _R:
    """Call a function that uses BLAS, keeping BLAS within the call's thread count."""
    if elements < _THREADED_BY_BLAS or not BLAS.exceeds(threads := thread_count()):
        return function(*arguments)
    return BLAS.limited(threads, functools.partial(function, *arguments))


def run_together(jobs: Sequence[Callable[[], None]], pool: int = 1) -> None:
    """Run the jobs side by side, each once and with one BLAS thread, and wait for all of them.

    The team has at least ``pool`` threads, even for fewer jobs: libgomp ends the threads that a
    team leaves out, and the next full team would have to start them again.
    """
    BLAS.limited(1, functools.partial(_share_out, jobs, max(len(jobs), pool)))


def _share_out(jobs: Sequence[Callable[[], None]], pool: int) -> None:
    if len(jobs) == 1:
        return quietly(jobs[0])
    drain = functools.partial(_drain, deque(jobs))
    if sys.is_finalizing():  # no other thread may run Python any more
        drain()
    elif openmp.available():
        openmp.where_safe(openmp.in_team, drain, pool)
    else:
        limited = functools.partial(BLAS.limited, 1, drain) if BLAS.counts_per_thread() else drain
        HELPERS.run(limited, HELPERS.start(len(jobs) - 1), meanwhile=drain)


def _drain(waiting: deque[Callable[[], None]]) -> None:
    """Run jobs until none is left. Unlike an iterator, a deque is safe to share without the GIL."""
    while True:
        try:
            job = waiting.popleft()
        except IndexError:
            return
        quietly(job)


def quietly(job: Callable[[], None]) -> None:
    """Run a job without NumPy's warnings: as on a GPU, infinity and NaN are ordinary values."""
    # NumPy keeps its settings in the context. With a copy, even Ctrl-C leaves the caller's intact.
    contextvars.copy_context().run(_with_numpy_settings, job)


@np.errstate(all="ignore")
def _with_numpy_settings(job: Callable[[], None]) -> None:
    # NumPy allocates a buffer of this many elements for each strided operand, outside the
    # workspace, so keep it small.
    np.setbufsize(1024)
    job()
