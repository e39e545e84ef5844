"""Runs the compiled kernels' tests under GCC's address and undefined-behaviour sanitizers.

    python -m tests.stress.sanitized [INSTRUCTIONS:DTYPE ...]

By default it takes this CPU's best build of float32. The instrumented libraries go into a
temporary copy of the checkout. The sanitizers see neither masked loads and stores nor a step from
one buffer of a workspace into the next: guard pages and wrong results show those.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from convtune.backends.cpu.native import build, library
from tests.support import ROOT

# Checks that are calls, and not inlined, compile several times as fast.
_OPTIONS = (
    " -O1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize=alignment"
    " --param=asan-instrumentation-with-call-threshold=0"
)
_FILES = (
    "native",
    "native_16_bits",
    "native_algebra",
    "native_pointwise",
    "native_thin",
    "native_winograd",
    "spectral",
)


def selection(instructions, dtype):
    """Leave out the tests whose names say that they run another build."""
    sets = [name for name in build.INSTRUCTIONS if not instructions.startswith(name)]
    dtypes = [name for name in build.C_TYPES if name not in dtype]
    # The sanitizer's own threads and address space upset the tests of processes.
    return " and ".join(f"not {word}" for word in (*sets, *dtypes, "fork", "pool"))


def run(checkout, instructions, dtype):
    folder = checkout / build.FOLDER.relative_to(ROOT.absolute())
    (folder / build.file_name(instructions, dtype)).unlink(missing_ok=True)
    build._compile(folder, instructions, dtype)
    runtime = subprocess.check_output(["c++", "-print-file-name=libasan.so"], text=True).strip()
    variables = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": ""}
    files = [f"tests/backends/cpu/test_{name}.py" for name in _FILES]
    # With -s, a sanitizer's report is not lost when it ends the process.
    command = [sys.executable, "-m", "pytest", "-qs", "-k", selection(instructions, dtype), *files]
    return subprocess.run(command, cwd=checkout, env=os.environ | variables).returncode


def main():
    build._OPTIONS += _OPTIONS
    wanted = sys.argv[1:] or [f"{library.instructions()}:float32"]
    with tempfile.TemporaryDirectory() as folder:
        checkout = Path(folder, "checkout")
        shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*"))
        return any([run(checkout, *name.split(":")) for name in wanted])


if __name__ == "__main__":
    sys.exit(main())
