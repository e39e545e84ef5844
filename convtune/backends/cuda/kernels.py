"""The CUDA C of convtune's own kernels. Each works on dense arrays, an element at a time."""

import functools

_TYPES = {
    "float16": """
#include <cuda_fp16.h>
typedef __half Stored;
typedef float Real;
#define LOAD __half2float
#define STORE __float2half
""",
    "bfloat16": """
#include <cuda_bf16.h>
typedef __nv_bfloat16 Stored;
typedef float Real;
#define LOAD __bfloat162float
#define STORE __float2bfloat16
""",
    "float32": "typedef float Stored;\ntypedef float Real;\n#define LOAD\n#define STORE\n",
    "float64": "typedef double Stored;\ntypedef double Real;\n#define LOAD\n#define STORE\n",
}

EACH = """
#define EACH(i, count) \\
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; \\
       i += (long long)gridDim.x * blockDim.x)
"""

_FUNCTIONS = """
__device__ inline Real logistic(Real v) { return 1 / (1 + exp(-v)); }
__device__ inline Real normal_cdf(Real v) { return erfc(v * (Real)-0.7071067811865476) / 2; }
__device__ inline Real normal_pdf(Real v) { return exp(-v * v / 2) * (Real)0.3989422804014327; }
"""
_COMMON = EACH + _FUNCTIONS

# Comparisons are written so that a NaN passes through.
_ACTIVATIONS = {
    None: "v",
    "relu": "v < 0 ? 0 : v",
    "sigmoid": "logistic(v)",
    "tanh": "tanh(v)",
    "elu": "v < 0 ? expm1(v) : v",
    "gelu": "v * normal_cdf(v)",
    "silu": "v * logistic(v)",
}
_GRADIENTS = {
    "relu": "v <= 0 ? 0 : g",
    "sigmoid": "g * v * (1 - v)",
    "tanh": "g * (1 - v * v)",
    "elu": "v > 0 ? g : g * (v + 1)",
    "gelu": "g * (normal_cdf(v) + v * normal_pdf(v))",
    "silu": "g * logistic(v) * (1 + v * (1 - logistic(v)))",
}

_EPILOGUE = """
extern "C" __global__ void epilogue(
    Stored* result, const Stored* source, const Stored* z, const Stored* bias,
    Real alpha, Real beta, long long count, long long channels, long long channel_step) {
  EACH(i, count) {
    Real v = alpha * LOAD(source[i]);
    if (z) v += beta * LOAD(z[i]);
    if (bias) {
      // Division in 64 bits is several times slower.
      long long channel = count >> 32 ? i / channel_step %% channels
                                      : (unsigned)i / (unsigned)channel_step %% (unsigned)channels;
      v += LOAD(bias[channel]);
    }
    result[i] = STORE(%s);
  }
}
"""

_ACTIVATION_GRADIENT = """
extern "C" __global__ void activation_gradient(
    Stored* result, const Stored* saved, const Stored* dy, long long count) {
  EACH(i, count) {
    Real v = LOAD(saved[i]), g = LOAD(dy[i]);
    result[i] = STORE(%s);
  }
}
"""

_FLAG_NOT_FINITE = """
extern "C" __global__ void flag_not_finite(
    unsigned char* flag, const Stored* values, long long count) {
  EACH(i, count) {
    if (!isfinite(LOAD(values[i]))) *flag = 1;
  }
}
"""

DELAY = """
extern "C" __global__ void delay(long long cycles) {
  long long start = clock64();
  while (clock64() - start < cycles) {}
}
"""


@functools.cache
def epilogue(dtype: str, activation: str | None) -> str:
    return _TYPES[dtype] + _COMMON + _EPILOGUE % _ACTIVATIONS[activation]


@functools.cache
def activation_gradient(dtype: str, activation: str) -> str:
    return _TYPES[dtype] + _COMMON + _ACTIVATION_GRADIENT % _GRADIENTS[activation]


@functools.cache
def flag_not_finite(dtype: str) -> str:
    return _TYPES[dtype] + _COMMON + _FLAG_NOT_FINITE
