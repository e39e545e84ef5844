"""The CUDA C of the kernels that run around cuDNN's.

All kernels for one dtype are one module, and sizes and activations are arguments. So NVRTC compiles
them once for each machine and dtype, after which CuPy finds them in its cache on disk.
"""

import functools
from pathlib import Path

from convtune.core.dtypes import ALL_DTYPES, FLOATS, epilogue_dtype
from convtune.core.problem import ACTIVATIONS

_FILES = ("elementwise.cu", "copy.cu", "eight_bits.cu")
_FOR_FLOATS = ("space_to_depth.cu", "batch_norm.cu")
_INCLUDES = {
    "__half": "#include <cuda_fp16.h>",
    "__nv_bfloat16": "#include <cuda_bf16.h>",
    "__nv_fp8_e4m3": "#include <cuda_fp8.h>",
}

VECTOR_BYTES = 16  # the most that a thread loads or stores in one instruction
FUNCTIONS = (None, *ACTIVATIONS)  # a kernel is given an activation as its position here

EACH = """
#define EACH(i, count) \\
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; \\
       i += (long long)gridDim.x * blockDim.x)
"""

DELAY = """
extern "C" __global__ void delay(long long cycles) {
  long long start = clock64();
  while (clock64() - start < cycles) {}
}
"""


@functools.cache
def source(dtype: str) -> str:
    """Return the module for arrays of a dtype. There, ``Real`` is the epilogue's type."""
    stored, real = ALL_DTYPES[dtype].c_type, ALL_DTYPES[epilogue_dtype(dtype)].c_type
    functions = ", ".join(str(name).upper() for name in FUNCTIONS)
    header = (
        _INCLUDES.get(stored, ""),
        f"typedef {stored} Stored;\ntypedef {real} Real;\nenum Function {{ {functions} }};",
        EACH,
    )
    return "\n".join([*header, *map(text_of, _FILES + _FOR_FLOATS * (dtype in FLOATS))])


def text_of(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="ascii")
