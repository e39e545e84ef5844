// What simd/vector.h needs of an instruction set, for AVX-512.
#pragma once

#include "simd/types.h"

INLINE void keep_in_register(Vector& value) { asm("" : "+v"(value)); }

INLINE unsigned bits_of(Lanes lanes) {
    __m256 halves[2];
    __builtin_memcpy(halves, &lanes, sizeof halves);
    return _mm256_movemask_ps(halves[0]) | _mm256_movemask_ps(halves[1]) << 8;
}

INLINE bool any(Lanes lanes) {
    __m256i halves[2];
    __builtin_memcpy(halves, &lanes, sizeof halves);
    return _mm256_movemask_ps((__m256)(halves[0] | halves[1]));
}

INLINE bool any_below(__m512 values, float bound) {
    return _mm512_cmp_ps_mask(values, _mm512_set1_ps(bound), _CMP_LT_OQ);
}
INLINE bool any_below(__m512d values, double bound) {
    return _mm512_cmp_pd_mask(values, _mm512_set1_pd(bound), _CMP_LT_OQ);
}

INLINE Vector permuted(Vector value, Words order) {
    return (Vector)_mm512_permutexvar_ps((__m512i)order, (__m512)value);
}

INLINE __m512 root(__m512 value) { return _mm512_sqrt_ps(value); }
INLINE __m512d root(__m512d value) { return _mm512_sqrt_pd(value); }

INLINE __m512 greater(__m512 a, __m512 b) { return _mm512_max_ps(a, b); }
INLINE __m512 lesser(__m512 a, __m512 b) { return _mm512_min_ps(a, b); }
INLINE __m512d greater(__m512d a, __m512d b) { return _mm512_max_pd(a, b); }
INLINE __m512d lesser(__m512d a, __m512d b) { return _mm512_min_pd(a, b); }

INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }

using Mask = __mmask16;

INLINE Mask first_lanes(Index count) { return (1u << count * (sizeof(Real) / 4)) - 1; }
INLINE Vector masked(const Real* from, Mask mask) {
    return (Vector)_mm512_maskz_loadu_ps(mask, from);
}

INLINE Vector load(const Real* from, Index count) { return masked(from, first_lanes(count)); }

INLINE void store(Real* to, Vector value, Index count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), (__m512)value);
}

#ifdef SIXTEEN_BITS
using Halves = __m256i;  // as many 16-bit elements as a vector has lanes

INLINE Words extended(Halves halves) { return (Words)_mm512_cvtepu16_epi32(halves); }
INLINE Halves truncated(Words words) { return _mm512_cvtepi32_epi16((__m512i)words); }
INLINE Vector widened(Halves halves, Float16) { return _mm512_cvtph_ps(halves); }
INLINE Halves rounded(Vector value, Float16) { return _mm512_cvtps_ph(value, 0); }

INLINE Halves load_halves(const Element* from, Mask mask) {
    return _mm256_maskz_loadu_epi16(mask, from);
}

INLINE void store_halves(Element* to, Halves halves, Index count) {
    _mm256_mask_storeu_epi16(to, first_lanes(count), halves);
}
#endif

#ifdef __AVX512BF16__
INLINE Halves rounded(Vector value, Bfloat16) { return (Halves)_mm512_cvtneps_pbh(value); }

// Loads up to 2 * LANES neighbouring bfloat16s, as a pair in each lane.
INLINE Vector load_pairs(const Element* from, Index terms) {
    return (Vector)_mm512_maskz_loadu_epi16((Index(1) << min(terms, 2 * LANES)) - 1, from);
}

// Adds the dot product of one pair of bfloat16s with the pair in each lane of b.
INLINE void add_pairs(Vector& sum, const Real* a, Vector b) {
    int pair;
    std::memcpy(&pair, a, sizeof pair);
    sum = _mm512_dpbf16_ps(sum, (__m512bh)b, (__m512bh)_mm512_set1_epi32(pair));
}
#endif
