"""Finds the back end of each device. The CPU and CUDA packages are imported at their first use."""

import functools
import importlib
import re
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from convtune.backends.base import Backend
from convtune.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from convtune.backends.cpu import CpuBackend
    from convtune.backends.cuda.system import Gpus

_hosts: "dict[int, CpuBackend]" = {}
_gpus: "Gpus | None" = None


def host(threads: int | None = None) -> "CpuBackend":
    """Return the CPU's back end for a number of threads, by default the number now in force.

    Only the environment and the candidates depend on the number of threads. Code that needs just
    arrays can use ``host(1)``.
    """
    threads = cpu_package().thread_count() if threads is None else threads
    # If two threads race, keep the first back end, because plans know a back end by its identity.
    return _hosts.get(threads) or _hosts.setdefault(threads, cpu_package().CpuBackend(threads))


def for_call(backend: Backend, threads: int | None = None) -> Backend:
    """Return the back end that chooses algorithms: ``host(threads)``, or a GPU's own back end."""
    return host(threads) if backend.name == "cpu" else backend


@functools.cache
def cpu_package() -> ModuleType:
    return importlib.import_module("convtune.backends.cpu")


def gpus() -> "Gpus":
    """Return the GPUs, or raise ``DeviceError`` that says why there are none."""
    global _gpus
    if _gpus is None:
        from convtune.backends.cuda.system import load

        loaded = load()
        _gpus = _gpus or loaded  # another thread may have been quicker
    return _gpus


def gpus_holding(array: object) -> "Gpus | None":
    """Return the GPUs if ``array`` is a CuPy array, and otherwise None without importing CuPy."""
    if _gpus is not None:
        return _gpus if isinstance(array, _gpus.runtime.array_type) else None
    return gpus() if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())) else None


def by_name(device: str) -> Backend:
    """Return the back end of "cpu", "cuda" or "cuda:N"."""
    if device == "cpu":
        return host()
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", device) if isinstance(device, str) else None
    if match is None:
        raise ArgumentError(f"device is {device!r}; expected 'cpu' or 'cuda:N'")
    found, index = gpus().backends, int(match[1] or 0)
    if index >= len(found):
        raise DeviceError(f"device is {device!r}, but this machine has {', '.join(devices())}")
    return found[index]


def devices() -> list[str]:
    """Return the usable devices, such as ``["cpu", "cuda:0"]``. This never raises."""
    try:
        return ["cpu", *(backend.name for backend in gpus().backends)]
    except Exception:  # a broken CUDA installation can fail in any way
        return ["cpu"]
