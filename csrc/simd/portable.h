// What simd/vector.h needs of an instruction set, in the compiler's own vectors. On Arm they become
// NEON, and a few of its instructions are named where the compiler would not find them.
#pragma once

#include "simd/types.h"

template <class Value>
INLINE void keep_in_register(Value& value) {
#ifdef __aarch64__
    if constexpr (sizeof value == 16) asm("" : "+w"(value));
#endif
}

INLINE bool any(Lanes lanes) {
    std::uint64_t parts[VECTOR_BYTES / 8], all = 0;
    std::memcpy(parts, &lanes, sizeof parts);
    UNROLL for (std::uint64_t part : parts) all |= part;
    return all;
}

INLINE bool any_below(Vector values, Real bound) { return any(values < bound); }

INLINE Vector permuted(Vector value, Words order) {
    Words words = (Words)value, picked;
    UNROLL for (Index at = 0; at < VECTOR_BYTES / 4; at++) picked[at] = words[order[at]];
    return (Vector)picked;
}

INLINE Vector root(Vector value) {
#ifdef __aarch64__
    if constexpr (sizeof(Real) == 4) {
        float32x4_t roots = vsqrtq_f32(vld1q_f32((const float*)&value));
        return load((const Real*)&roots);
    }
#endif
    UNROLL for (Index lane = 0; lane < LANES; lane++) value[lane] = __builtin_sqrt(value[lane]);
    return value;
}

INLINE Vector greater(Vector a, Vector b) { return a > b ? a : b; }
INLINE Vector lesser(Vector a, Vector b) { return a < b ? a : b; }

INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }

struct Mask {
    Index count;
};

INLINE Mask first_lanes(Index count) { return {count}; }

// A part of a vector is copied through memory.
APART inline void copy_part(void* to, const void* from, Index bytes) {
    std::memcpy(to, from, bytes);
}

template <class Whole, class Item>
INLINE Whole load_first(const Item* from, Index count) {
    Whole whole;
    if (count == LANES) return std::memcpy(&whole, from, sizeof whole), whole;
    Whole part{};
    if (count > 0) copy_part(&part, from, count * sizeof(Item));
    return part;
}

template <class Whole, class Item>
INLINE void store_first(Item* to, Whole whole, Index count) {
    if (count == LANES) return void(std::memcpy(to, &whole, sizeof whole));
    Whole part = whole;
    if (count > 0) copy_part(to, &part, count * sizeof(Item));
}

INLINE Vector load(const Real* from, Index count) { return load_first<Vector>(from, count); }
INLINE Vector masked(const Real* from, Mask mask) { return load(from, mask.count); }
INLINE void store(Real* to, Vector value, Index count) { store_first(to, value, count); }

#ifdef SIXTEEN_BITS
typedef std::uint16_t Halves __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE Words extended(Halves halves) { return __builtin_convertvector(halves, Words); }
INLINE Halves truncated(Words words) { return __builtin_convertvector(words, Halves); }

#ifdef __aarch64__
INLINE Vector widened(Halves halves, Float16) { return (Vector)vcvt_f32_f16((float16x4_t)halves); }
INLINE Halves rounded(Vector value, Float16) { return (Halves)vcvt_f16_f32((float32x4_t)value); }
#else
// The exponents' biases differ by 112.
INLINE Vector widened(Halves halves, Float16) {
    const Words bits = extended(halves), size = (bits & 0x7fff) << 13;
    const Words finite = (Words)((Vector)size * 0x1p112f);
    return (Vector)((size >= 0x7c00 << 13 ? size | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

INLINE Halves rounded(Vector value, Float16) {
    const Words size = (Words)value & 0x7fffffff;
    const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const Words subnormal = (Words)((Vector)size + 0.5f) - 0x3f000000;  // the sum rounds it
    const Words finite = size < 113 << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
    return truncated((size > 0x7f800000 ? 0x7e00 : finite) | ((Words)value >> 16 & 0x8000));
}
#endif

INLINE Halves load_halves(const Element* from, Mask mask) {
    return load_first<Halves>(from, mask.count);
}

INLINE void store_halves(Element* to, Halves halves, Index count) {
    store_first(to, halves, count);
}
#endif
