// The numbers and vectors of one build. It defines REAL as float or double, and ELEMENT, the type
// in the caller's arrays, as REAL, Float16 or Bfloat16.
#pragma once

#include "base/index.h"

using Real = REAL;
using Limits = std::numeric_limits<Real>;

enum class Float16 : std::uint16_t {};
enum class Bfloat16 : std::uint16_t {};
using Element = ELEMENT;

#if defined __AVX512F__
constexpr Index VECTOR_BYTES = 64, REGISTERS = 32;
#elif defined __AVX2__
constexpr Index VECTOR_BYTES = 32, REGISTERS = 16;
#else  // The kernels need four lanes, so a vector of doubles takes two of Arm's 32 registers.
constexpr Index VECTOR_BYTES = 4 * sizeof(Real), REGISTERS = 32 * 16 / VECTOR_BYTES;
#endif
constexpr Index LANES = VECTOR_BYTES / sizeof(Real), LINE = 64 / sizeof(Real);

constexpr Index MOST_VECTORS = REGISTERS / 8;  // in a row of a product's results
constexpr Index PANEL_WIDTH = MOST_VECTORS * LANES;

// The callers' arrays have no alignment.
typedef Real Vector __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef std::uint32_t Words __attribute__((vector_size(VECTOR_BYTES)));
using Lanes = decltype(Vector{} < Vector{});  // integers; a comparison sets a lane to -1

INLINE Vector load(const Real* from) { return *reinterpret_cast<const Vector*>(from); }
INLINE void store(Real* to, Vector value) { *reinterpret_cast<Vector*>(to) = value; }
