"""The one table of the dtypes that convtune supports."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from convtune.errors import ArgumentTypeError


class Dtype(NamedTuple):
    """The facts about one dtype. A library's code is None if the library never gets the dtype."""

    itemsize: int
    digits: int  # the bits of a real part's significand, with the implicit bit
    compute: str  # the dtype in which sums accumulate
    part: str | None  # for a complex dtype, the dtype of its real and imaginary parts
    c_type: str  # the type of a real part in CUDA C
    cuda: int  # cudaDataType_t
    cudnn: int | None = None  # cudnnDataType_t
    onednn: int | None = None  # dnnl_data_type_t
    onnx: int | None = None  # TensorProto.DataType
    blas: str | None = None  # the letter that begins the names of BLAS and LAPACK routines
    aliases: str = ""  # other names that a workload may use, separated by spaces


DTYPES = {
    "float16": Dtype(2, 11, "float32", None, "__half", 2, 2, 1, 10, None, "fp16 f16 half"),
    "bfloat16": Dtype(2, 8, "float32", None, "__nv_bfloat16", 14, 9, 2, 16, None, "bf16"),
    "float32": Dtype(4, 24, "float32", None, "float", 0, 0, 3, 1, "s", "fp32 f32 float single"),
    "float64": Dtype(8, 53, "float64", None, "double", 1, 1, None, 11, "d", "fp64 f64 double"),
    "complex64": Dtype(8, 24, "complex64", "float32", "float", 4, blas="c"),
    "complex128": Dtype(16, 53, "complex128", "float64", "double", 5, blas="z"),
}
FP8 = "float8_e4m3fn"
# Only the forward convolution takes these: core/quantization.py has the rules. int32 is for sums.
QUANTIZED = {
    "int8": Dtype(1, 7, "int32", None, "signed char", 3, 3, None, 3, None, "i8 s8"),
    "uint8": Dtype(1, 8, "int32", None, "unsigned char", 8, 6, None, 2, None, "u8"),
    FP8: Dtype(1, 4, "float32", None, "__nv_fp8_e4m3", 28, 12, None, 17, None, "fp8 e4m3"),
    "int32": Dtype(4, 31, "int32", None, "int", 10, 4),
}
ALL_DTYPES = DTYPES | QUANTIZED
# A complex convolution is computed from real convolutions, so a problem's dtype is always real.
ITEMSIZE = {name: dtype.itemsize for name, dtype in ALL_DTYPES.items() if not dtype.part}
FLOATS = tuple(name for name in DTYPES if name in ITEMSIZE)
EIGHT_BITS = tuple(name for name, size in ITEMSIZE.items() if size == 1)
ROUNDOFF = {name: 2.0**-dtype.digits for name, dtype in ALL_DTYPES.items()}
PARTS = {name: dtype.part for name, dtype in DTYPES.items() if dtype.part}
# The least and the greatest value of each dtype in which a result saturates.
RANGES = {"int8": (-128, 127), "uint8": (0, 255), FP8: (-448, 448)}


def dtype_name(dtype: Any, argument: str = "dtype", or_complex: bool = False) -> str:
    """Return the name of a supported dtype, given as a name or as anything that NumPy accepts."""
    return checked_dtype(dtype, argument, DTYPES if or_complex else FLOATS)


def checked_dtype(dtype: Any, argument: str, names: Collection[str]) -> str:
    """Like ``dtype_name``, where the supported dtypes are ``names``."""
    if isinstance(dtype, str) and dtype in names:
        return dtype
    try:
        resolved = None if dtype is None else np.dtype(dtype)
    except TypeError:
        resolved = None
    if resolved is None or (name := _name_of(resolved)) not in names:
        shown = repr(dtype) if resolved is None else resolved
        raise ArgumentTypeError(f"{argument} is {shown}; expected one of {', '.join(names)}")
    if not resolved.isnative:
        raise ArgumentTypeError(
            f"{argument} is {resolved.str}, in the other byte order; "
            f"convert with astype({resolved.name!r})"
        )
    return name


@functools.lru_cache(64)
def _name_of(dtype: np.dtype[Any]) -> str:
    return str(dtype.name)  # NumPy computes this in Python, every time


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return NumPy's dtype of that name."""
    if name in ("bfloat16", FP8):
        import ml_dtypes  # noqa: F401  (the import teaches NumPy the name)
    return np.dtype(name)


def compute_dtype(name: str) -> str:
    """Return the dtype in which sums of ``name`` accumulate."""
    return ALL_DTYPES[name].compute


def epilogue_dtype(name: str) -> str:
    """Return the dtype in which the epilogue works, for real operands of the dtype ``name``."""
    return "float64" if name == "float64" else "float32"
