"""ONNX's own inliner and shape inference, in a process of their own.

They are native code that trusts its input: a model of 2 KiB can make them take all memory. This
file is also that process's program, so it imports nothing of convtune.
"""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any, Self

_MOST_SECONDS = 60  # of the processor's time, for one request
_MOST_MEMORY = 2**30  # and some for each byte of the model, whose weights are gone
_MEMORY_A_BYTE = 32


class ExhaustedError(Exception):
    """The process has crashed, or run out of memory or time."""


class Native:
    """Starts its process when first asked, and ends it at the end of a ``with`` block."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with suppress(OSError):  # a request may be left half written
                process.communicate()

    def inlined(self, model: Any) -> Any:
        """Return a model with its functions written out, or raise ``ValueError``."""
        return self._ask("inline", model)

    def inferred(self, model: Any) -> Any:
        """Return a model with the shapes of its tensors, or raise ``ValueError``."""
        return self._ask("infer", model)

    def _ask(self, action: str, model: Any) -> Any:
        try:
            process = self._process = self._process or _start()
            assert process.stdin is not None and process.stdout is not None
            pickle.dump((action, model.SerializeToString()), process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.__exit__()
            raise ExhaustedError(
                f"ONNX's shape inference crashed on it, or needed more than {_MOST_SECONDS} s "
                f"or {_MOST_MEMORY >> 30} GiB"
            ) from None
        if isinstance(answer, str):
            raise ValueError(answer)
        return type(model).FromString(answer)


def _start() -> "subprocess.Popen[bytes]":
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | variables,
    )


def _limit(size: int) -> None:
    with suppress(ImportError, ValueError):  # Windows has no limits; a lower one may be set already
        import resource

        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        most = _MOST_MEMORY + _MEMORY_A_BYTE * size
        resource.setrlimit(
            resource.RLIMIT_DATA, (most, resource.getrlimit(resource.RLIMIT_DATA)[1])
        )


def _answer(action: str, data: bytes) -> Any:
    """Return the new model's bytes, or why there is none."""
    import onnx.inliner

    _limit(len(data))
    try:
        if action == "infer":
            return onnx.shape_inference.infer_shapes(data, data_prop=True).SerializeToString()
        model = onnx.load_model_from_string(data)
        return onnx.inliner.inline_local_functions(model).SerializeToString()
    except MemoryError:
        raise
    except Exception as error:  # each version has errors of its own
        return str(error)


if __name__ == "__main__":
    with suppress(EOFError):
        while True:
            pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
