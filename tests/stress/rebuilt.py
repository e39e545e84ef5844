"""Runs the compiled kernels' tests on a build that the installation lacks.

    python -m tests.stress.rebuilt [--sanitize] [--own-threads] [-k WORDS] SET_DTYPE ...

A build is named as in csrc/CMakeLists.txt, such as portable_float32 or avx512bf16_bfloat16. A CPU
without AVX-512 or VNNI runs those builds on emulated_avx512.h. It needs cmake and ninja.

The sanitizers see neither masked loads and stores nor a step from one buffer of a workspace into
the next: guard pages and wrong results show those.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.backends.cpu.support import BUILDS, DTYPES
from tests.support import ROOT

_HERE = Path(__file__).absolute().parent
_TESTS = ("compiled", "linalg", "test_fft_accuracy.py")
# Checks that are calls, and not inlined, compile several times as fast.
_SANITIZERS = (
    "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize=alignment"
    " --param=asan-instrumentation-with-call-threshold=0"
)
# The sanitizer's own threads and address space upset the tests of processes.
# The deepest layers would take minutes, and smaller ones reach the same code.
_UNSANITIZED = ("fork", "pool", "more_channels_than_a_panel", "freed")


def compiled(name, folder, sanitize, own_threads):
    """Build an extension that has only one build, and return its path."""
    native = {f"{build.instructions}_{build.dtype}" for build in BUILDS}
    emulated = name.startswith(("avx512", "avxvnni")) and name not in native
    print(name + ", emulated" * emulated, flush=True)
    settings = {
        "CONVTUNE_BUILDS": f"^{name}$",
        "CONVTUNE_EMULATION": _HERE / "emulated_avx512.h" if emulated else "",
        "CONVTUNE_OWN_THREADS": own_threads,
        "CMAKE_CXX_FLAGS": ("-O1 " if sanitize or emulated else "-O2 ") + _SANITIZERS * sanitize,
        "Python_ROOT_DIR": sys.base_prefix,
    }
    defined = [f"-D{key}={value}" for key, value in settings.items()]
    subprocess.run(
        ["cmake", "-GNinja", "--log-level=ERROR", ROOT, *defined], cwd=folder, check=True
    )
    subprocess.run(["ninja", "--quiet"], cwd=folder, check=True)
    return next(Path(folder).glob("csrc/_convtune*.so"))


def run(name, selection, sanitize, own_threads):
    """Return pytest's exit status."""
    dtype = name.partition("_")[2]
    left_out = [other for other in DTYPES if other not in dtype] + ["counted_work"]
    selection = " and not ".join([f"({selection})", *left_out, *_UNSANITIZED * sanitize])
    paths = str(_HERE / "overlay"), os.environ.get("PYTHONPATH")
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if sanitize:
        runtime = subprocess.check_output(["c++", "-print-file-name=libasan.so"], text=True)
        variables |= {"LD_PRELOAD": runtime.strip(), "ASAN_OPTIONS": "detect_leaks=0"}
    # With -s, a sanitizer's report is not lost when it ends the process.
    command = [sys.executable, "-m", "pytest", "-qs", "--durations=5", "-k", selection]
    command += [f"tests/backends/cpu/{tests}" for tests in _TESTS]
    with tempfile.TemporaryDirectory() as folder:
        variables["REBUILT_EXTENSION"] = str(compiled(name, folder, sanitize, own_threads))
        return subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("builds", nargs="+", metavar="SET_DTYPE")
    parser.add_argument("--sanitize", action="store_true", help="for addresses and undefined acts")
    parser.add_argument("--own-threads", action="store_true", help="as on Windows and macOS")
    parser.add_argument("-k", default="test", metavar="WORDS", help="selects tests, as in pytest")
    given = parser.parse_args()
    return any([run(name, given.k, given.sanitize, given.own_threads) for name in given.builds])


if __name__ == "__main__":
    sys.exit(main())
