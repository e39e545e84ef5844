"""Runs the compiled kernels' tests on a build with other options, in a copy of the checkout.

A CPU that lacks the bfloat16 instructions runs their build on an emulation of them.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from convtune.backends.cpu.native import build, library
from tests.support import ROOT

_EMULATION = Path(__file__).with_name("emulated_dot.h")
_FILES = (
    "native",
    "native_16_bits",
    "native_algebra",
    "native_pointwise",
    "native_thin",
    "native_winograd",
    "spectral",
)


def other_builds(instructions, dtype):
    """Return the words by which a test's name says that it runs another build."""
    sets = [name for name in build.INSTRUCTIONS if not instructions.startswith(name)]
    return sets + [name for name in build.C_TYPES if name not in dtype]


def compile_in(checkout, instructions, dtype, options, emulated):
    folder = checkout / build.FOLDER.relative_to(ROOT.absolute())
    (folder / build.file_name(instructions, dtype)).unlink(missing_ok=True)
    compiler = ["c++", *["-include", str(_EMULATION)] * emulated]
    with mock.patch.multiple(build, _compiler=lambda: compiler, _OPTIONS=build._OPTIONS + options):
        build._compile(folder, instructions, dtype)


def run(instructions, dtype, selection, options="", **variables):
    """Return pytest's exit status."""
    emulated = instructions == build.DOT and not library.can_run(instructions, dtype)
    print(f"{instructions}:{dtype}" + ", emulated" * emulated, flush=True)
    selection += "".join(f" and not {word}" for word in other_builds(instructions, dtype))
    # With -s, a sanitizer's report is not lost when it ends the process.
    command = [sys.executable, "-m", "pytest", "-qs", "-k", selection]
    command += ["-p", "tests.stress.emulated_dot"] * emulated
    command += [f"tests/backends/cpu/test_{name}.py" for name in _FILES]
    with tempfile.TemporaryDirectory() as folder:
        checkout = Path(folder, "checkout")
        shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*"))
        compile_in(checkout, instructions, dtype, options, emulated)
        environment = os.environ | variables | {"PYTHONPATH": ""}
        return subprocess.run(command, cwd=checkout, env=environment).returncode
