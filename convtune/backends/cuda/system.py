"""The GPUs of this machine, found once."""

import functools
from typing import Any

from convtune.backends.cuda.backend import CudaBackend
from convtune.backends.cuda.cudnn.binding import INSTALL_HINT, load_library
from convtune.backends.cuda.runtime import Runtime
from convtune.errors import DeviceError


class Gpus:
    def __init__(self, runtime: Runtime, cudnn: Any, cublas: Any = None) -> None:
        """Without ``cublas``, nvmath's binding is imported when linear algebra first needs it."""
        self.runtime = runtime
        self.backends = [
            CudaBackend(runtime, cudnn, i, cublas) for i in range(runtime.device_count())
        ]


@functools.cache
def load() -> Gpus:
    """Return the GPUs, or raise ``DeviceError`` that says what is missing."""
    try:
        runtime = Runtime()
    except ImportError as error:
        raise DeviceError(
            f"CuPy cannot be imported ({_first_line(error)}); {INSTALL_HINT}"
        ) from error
    try:
        runtime.device_count()
    except RuntimeError as error:
        raise DeviceError(
            f"no GPU was found ({_first_line(error)}); check that nvidia-smi shows one, and that "
            "the driver is recent enough for the CUDA version of the installed extra"
        ) from error
    return Gpus(runtime, load_library())


def _first_line(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if line.strip("= ")), "")
