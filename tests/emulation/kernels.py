"""The package's own CUDA C, compiled for the host, where a small grid's threads take turns."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

COMPILER = shutil.which("g++") or shutil.which("clang++")

_HEADERS = {
    "host.h": """
#include <math.h>
#define __global__
#define __device__
struct Index { unsigned x; };
static const Index blockDim = {3}, gridDim = {2};
static thread_local Index blockIdx, threadIdx;
extern "C" void become(int thread) { blockIdx.x = thread / 3, threadIdx.x = thread % 3; }
template <class T> void atomicAdd(T* at, T value) { *at += value; }
template <class T> void atomicMax(T* at, T value) { if (value > *at) *at = value; }
union Word { long long bits; double value; };
inline long long __double_as_longlong(double v) { Word w; w.value = v; return w.bits; }
inline double __longlong_as_double(long long bits) { return Word{bits}.value; }
""",
    "cuda_fp16.h": "typedef _Float16 __half;",
    "cuda_fp8.h": """
struct __nv_fp8_e4m3 {
  unsigned char bits;
  __nv_fp8_e4m3() = default;
  explicit __nv_fp8_e4m3(float v) {
    const float size = fminf(fabsf(v), 448);
    const int exponent = size < 1.f / 64 ? -6 : ilogbf(size);
    bits = v != v ? 0x7F : 8 * (exponent + 6) + (int)rintf(ldexpf(size, 3 - exponent));
    bits |= signbit(v) ? 0x80 : 0;
  }
  explicit operator float() const {
    const int exponent = bits >> 3 & 15, fraction = bits & 7;
    const float size = exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);
    return (bits & 0x7F) == 0x7F ? NAN : bits & 0x80 ? -size : size;
  }
};
""",
    "cuda_bf16.h": """
union Bits { float value; unsigned bits; };
struct __nv_bfloat16 {
  unsigned short bits;
  __nv_bfloat16() = default;
  __nv_bfloat16(float v) {
    Bits b = {v};
    bits = v != v ? 0x7FC0 : (b.bits + 0x7FFF + (b.bits >> 16 & 1)) >> 16;
  }
  operator float() const { Bits b; b.bits = bits << 16; return b.value; }
};
""",
}
_SCALARS = {"long long": np.int64, "int": np.int32, "float": np.float32, "double": np.float64}


@functools.cache
def _compiled(source):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        structs = set(re.findall(r"void \w+\([^)]*const (\w+) \w+\)", source))
        sizes = "".join(f'extern "C" const long size_of_{s} = sizeof({s});\n' for s in structs)
        for header, text in (_HEADERS | {"kernel.cpp": source + sizes}).items():
            (folder / header).write_text(text)
        # From C++17 on, math.h takes three times as long to read.
        flags = [
            "-std=c++14",
            "-fsanitize=alignment",
            "-fsanitize-undefined-trap-on-error",
            "-shared",
            "-fPIC",
            "-I.",
            "-include",
            "host.h",
            "-o",
            "kernel.so",
        ]
        subprocess.run([COMPILER, *flags, "kernel.cpp"], cwd=folder, check=True)
        return ctypes.CDLL(str(folder / "kernel.so"))


@functools.cache
def _parameter_types(source, name):
    """Read the kernel's signature. CuPy passes each argument's own bytes and checks nothing.

    A struct, which may come last, is given by its name.
    """
    real, types = re.search(r"typedef (\w+) Real;", source), []
    for parameter in re.search(rf"void {name}\((.*?)\)", source, re.DOTALL)[1].split(","):
        kind = parameter.strip().rpartition(" ")[0].removeprefix("const ")
        scalar = _SCALARS.get(real[1] if kind == "Real" else kind, kind)
        types.append(np.uint64 if "*" in kind else scalar)
    return types


def pointers(arguments):
    return [int(value) for value in arguments if isinstance(value, np.uint64) and value]


@functools.cache
def _struct(size):
    return type(
        "Struct", (ctypes.Structure,), {"_fields_": [("bytes", ctypes.c_int64 * (size // 8))]}
    )


def run(source, name, arguments):
    library, types, values = _compiled(source), _parameter_types(source, name), []
    if isinstance(struct := types[-1], str):
        types, fields = (
            types[:-1],
            b"".join(value.tobytes() for value in arguments[len(types) - 1 :]),
        )
        assert len(fields) == ctypes.c_long.in_dll(library, f"size_of_{struct}").value
        arguments, values = arguments[: len(types)], [_struct(len(fields)).from_buffer_copy(fields)]
    assert [type(value) for value in arguments] == types
    values[:0] = [np.ctypeslib.as_ctypes_type(value.dtype)(value.item()) for value in arguments]
    for thread in (4, 1, 5, 0, 3, 2):  # a GPU promises no order
        library.become(thread)
        getattr(library, name)(*values)
