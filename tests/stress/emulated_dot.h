// The two instructions of AVX512-BF16 that the kernels use, made of plain AVX-512.
//
// Both round to the nearest even number, and take subnormal inputs and results for 0.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace emulated {

typedef std::uint32_t Bits __attribute__((vector_size(64)));

inline __m512 flushed(Bits bits) { return (__m512)(bits & 0x7f800000 ? bits : bits & 0x80000000); }

inline __m512 add_product(__m512 sum, Bits a, Bits b) {
    return flushed((Bits)_mm512_fmadd_ps(flushed(a), flushed(b), flushed((Bits)sum)));
}

// The upper halves are multiplied first.
__attribute__((noinline)) inline __m512 dot(__m512 sum, Bits a, Bits b) {
    return add_product(add_product(sum, a & 0xffff0000, b & 0xffff0000), a << 16, b << 16);
}

__attribute__((noinline)) inline __m256i rounded(__m512 value) {
    const Bits bits = (Bits)flushed((Bits)value), quiet_nan = bits | 0x400000;
    const Bits nearest = bits + 0x7fff + (bits >> 16 & 1);
    return _mm512_cvtepi32_epi16((__m512i)((value == value ? nearest : quiet_nan) >> 16));
}

}  // namespace emulated

#define _mm512_dpbf16_ps(sum, a, b) emulated::dot(sum, (emulated::Bits)(a), (emulated::Bits)(b))
#define _mm512_cvtneps_pbh(value) emulated::rounded(value)
