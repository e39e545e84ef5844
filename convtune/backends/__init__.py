"""The devices, and the back end of each. A back end is imported when it is first used."""

import re
import sys
from typing import TYPE_CHECKING

from convtune.backends.base import Backend
from convtune.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from convtune.backends.cpu import CpuBackend
    from convtune.backends.cuda.system import Gpus

_host: "list[CpuBackend]" = []
_gpus: "Gpus | None" = None


def host() -> "CpuBackend":
    if not _host:
        from convtune.backends.cpu import CpuBackend

        _host.append(CpuBackend())
    return _host[0]  # the first, if threads have raced: a device is known by its identity


def gpus() -> "Gpus":
    """Return the GPUs, or raise ``DeviceError`` that says why there are none."""
    global _gpus
    if _gpus is None:
        from convtune.backends.cuda.system import load

        loaded = load()
        _gpus = _gpus or loaded  # another thread may have been quicker
    return _gpus


def gpus_holding(array: object) -> "Gpus | None":
    """Return the GPUs if this is one of their arrays, and import nothing if it is not."""
    if _gpus is not None:
        return _gpus if isinstance(array, _gpus.runtime.array_type) else None
    return gpus() if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())) else None


def by_name(device: str) -> Backend:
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
