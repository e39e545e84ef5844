"""Tests the build for AVX512-BF16 on a CPU that has only AVX-512, by way of emulated_dot.h.

    python -m tests.stress.emulated_dot

This is also the plugin that makes those tests load that build.
"""

import sys

import pytest

from convtune.backends.cpu.native import build, library
from tests.stress import rebuilt


def pytest_configure():
    can_run = library.can_run
    library.can_run = lambda name, dtype: can_run("avx512" if name == build.DOT else name, dtype)
    if not library.has_dot():
        raise pytest.UsageError("the emulation of AVX512-BF16 needs a CPU with AVX-512")


def main():
    if library.has_dot():
        return print("Skipped: the ordinary tests use this CPU's own bfloat16 instructions.")
    if library.instructions() != "avx512":
        return print("Skipped: the emulation of AVX512-BF16 needs a CPU with AVX-512.")
    return rebuilt.run(build.DOT, "bfloat16", "(bfloat16 or 16_bits)")


if __name__ == "__main__":
    sys.exit(main())
