// What simd/vector.h needs of an instruction set, for AVX2.
#pragma once

#include "simd/types.h"

INLINE void keep_in_register(Vector& value) { asm("" : "+v"(value)); }

INLINE unsigned bits_of(Lanes lanes) { return _mm256_movemask_ps((__m256)lanes); }
INLINE bool any(Lanes lanes) { return _mm256_movemask_ps((__m256)lanes); }
INLINE bool any_below(Vector values, Real bound) { return any(values < bound); }

INLINE Vector permuted(Vector value, Words order) {
    return (Vector)_mm256_permutevar8x32_ps((__m256)value, (__m256i)order);
}

INLINE __m256 root(__m256 value) { return _mm256_sqrt_ps(value); }
INLINE __m256d root(__m256d value) { return _mm256_sqrt_pd(value); }

INLINE __m256 greater(__m256 a, __m256 b) { return _mm256_max_ps(a, b); }
INLINE __m256 lesser(__m256 a, __m256 b) { return _mm256_min_ps(a, b); }
INLINE __m256d greater(__m256d a, __m256d b) { return _mm256_max_pd(a, b); }
INLINE __m256d lesser(__m256d a, __m256d b) { return _mm256_min_pd(a, b); }

INLINE __m256 multiply_add(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE __m256d multiply_add(__m256d a, __m256d b, __m256d c) { return _mm256_fmadd_pd(a, b, c); }

using Mask = __m256i;

INLINE Mask first_lanes(Index count) {
    __m256i words = _mm256_set1_epi32(count * (sizeof(Real) / 4));
    return _mm256_cmpgt_epi32(words, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE Vector masked(const Real* from, Mask mask) {
    return (Vector)_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask);
}

INLINE Vector load(const Real* from, Index count) {
    return count == LANES ? load(from) : masked(from, first_lanes(count));
}

INLINE void store(Real* to, Vector value, Index count) {
    if (count == LANES) return store(to, value);
    _mm256_maskstore_ps(reinterpret_cast<float*>(to), first_lanes(count), (__m256)value);
}

#ifdef SIXTEEN_BITS
using Halves = __m128i;

INLINE Words extended(Halves halves) { return (Words)_mm256_cvtepu16_epi32(halves); }
INLINE Halves truncated(Words words) {
    __m256i both = (__m256i)words;
    return _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
}
INLINE Vector widened(Halves halves, Float16) { return _mm256_cvtph_ps(halves); }
INLINE Halves rounded(Vector value, Float16) { return _mm256_cvtps_ph(value, 0); }

// AVX2 has no masks for 16-bit lanes, so a part of a vector is copied through memory.
APART inline void copy_halves(void* to, const void* from, Index count) {
    std::memcpy(to, from, count * sizeof(Element));
}

INLINE Halves load_halves(const Element* from, Mask mask) {
    Index count = __builtin_popcount(_mm256_movemask_ps((__m256)mask));
    if (count == LANES) return _mm_loadu_si128(reinterpret_cast<const Halves*>(from));
    if (count == 0) return Halves{};
    Halves halves{};
    copy_halves(&halves, from, count);
    return halves;
}

INLINE void store_halves(Element* to, Halves halves, Index count) {
    if (count == LANES) return _mm_storeu_si128(reinterpret_cast<Halves*>(to), halves);
    Halves copy = halves;
    copy_halves(to, &copy, count);
}
#endif
