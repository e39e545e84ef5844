// The instructions of AVX-512, AVX512-BF16 and VNNI that the kernels name, on AVX2.
//
// The compiler splits all other arithmetic on wide vectors by itself. Masked loads and stores go
// element by element here, so the address sanitizer sees them.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define EMULATED __attribute__((noinline)) inline
#define EACH_OF(count) for (int i = 0; i < int(count); i++)

namespace emulated {

typedef std::uint32_t Bits __attribute__((vector_size(64)));
typedef std::uint16_t Halves __attribute__((vector_size(32)));

template <class Whole, class Lane>
EMULATED Whole load(std::uint32_t mask, const void* from) {
    Lane lanes[sizeof(Whole) / sizeof(Lane)] = {};
    EACH_OF(sizeof(Whole) / sizeof(Lane)) if (mask >> i & 1) lanes[i] = ((const Lane*)from)[i];
    Whole whole;
    std::memcpy(&whole, lanes, sizeof whole);
    return whole;
}

template <class Lane, class Whole>
EMULATED void store(void* to, std::uint32_t mask, Whole whole) {
    Lane lanes[16];
    std::memcpy(lanes, &whole, sizeof whole);
    EACH_OF(16) if (mask >> i & 1) ((Lane*)to)[i] = lanes[i];
}

// Makes a vector of 64 bytes, or one of halves, a lane at a time.
template <class Whole, class Make>
EMULATED Whole each_lane(Make make) {
    Whole whole;
    EACH_OF(sizeof whole / sizeof whole[0]) whole[i] = make(i);
    return whole;
}

#define LANEWISE(Whole, value) each_lane<Whole>([&](int i) { return value; })

template <class Whole>
EMULATED Whole greater(Whole a, Whole b) { return LANEWISE(Whole, a[i] > b[i] ? a[i] : b[i]); }
template <class Whole>
EMULATED Whole lesser(Whole a, Whole b) { return LANEWISE(Whole, a[i] < b[i] ? a[i] : b[i]); }
template <class Whole>
EMULATED Whole root(Whole a) { return LANEWISE(Whole, __builtin_sqrt(a[i])); }

template <class Whole, class Lane>
EMULATED bool any_below(Whole a, Lane bound) {
    EACH_OF(sizeof a / sizeof bound) if (a[i] < bound) return true;
    return false;
}

EMULATED __m512 widened(Halves halves) { return LANEWISE(__m512, _cvtsh_ss(halves[i])); }
EMULATED Halves to_float16(__m512 value) { return LANEWISE(Halves, _cvtss_sh(value[i], 0)); }
EMULATED __m512 permuted(Bits order, __m512 a) { return LANEWISE(__m512, a[order[i] % 16]); }

// The instructions for bfloat16 round to the nearest even number, and take subnormals for 0.
typedef std::uint32_t Words __attribute__((vector_size(32)));
union Wide {
    Bits whole;
    Words half[2];
};

inline __m256 flushed(Words bits) { return (__m256)(bits & 0x7f800000 ? bits : bits & 0x80000000); }

inline Words add_product(Words sum, Words a, Words b) {
    return (Words)flushed((Words)_mm256_fmadd_ps(flushed(a), flushed(b), flushed(sum)));
}

// The upper number of each pair is multiplied first.
EMULATED Bits dot(Wide sum, Wide a, Wide b) {
    EACH_OF(2) {
        Words upper = add_product(sum.half[i], a.half[i] & 0xffff0000, b.half[i] & 0xffff0000);
        sum.half[i] = add_product(upper, a.half[i] << 16, b.half[i] << 16);
    }
    return sum.whole;
}

EMULATED Halves to_bfloat16(Wide value) {
    for (Words& half : value.half) {
        const __m256 number = flushed(half);
        const Words bits = (Words)number, quiet_nan = bits | 0x400000;
        half = (number == number ? bits + 0x7fff + (bits >> 16 & 1) : quiet_nan) >> 16;
    }
    return __builtin_convertvector(value.whole, Halves);
}

// Each lane adds four products of an unsigned byte of x and a signed byte of w, and wraps around.
template <class Whole>
EMULATED Whole dot_of_bytes(Whole sum, Whole x, Whole w) {
    std::uint32_t lanes[sizeof sum / 4];
    std::memcpy(lanes, &sum, sizeof sum);
    EACH_OF(sizeof sum) lanes[i / 4] += ((const std::uint8_t*)&x)[i] * ((const signed char*)&w)[i];
    return std::memcpy(&sum, lanes, sizeof sum), sum;
}

template <class Byte>
EMULATED Bits extended(__m128i bytes) { return LANEWISE(Bits, ((const Byte*)&bytes)[i]); }

}  // namespace emulated

// CMakeLists.txt names the set.
#ifdef EMULATES_avxvnni
#define __AVXVNNI__ 1
#else
#define __AVX512F__ 1
#endif
#ifdef EMULATES_avx512bf16
#define __AVX512BF16__ 1
#endif
#ifdef EMULATES_avx512vnni
#define __AVX512VNNI__ 1
#endif
#define asm(...)  // no register holds so wide a vector

#undef _mm512_cvtps_ph
#undef _mm512_cmp_ps_mask
#undef _mm512_cmp_pd_mask
#define WIDE(value) (emulated::Wide{(emulated::Bits)(value)})
#define _mm512_maskz_loadu_ps emulated::load<__m512, float>
#define _mm512_maskz_loadu_epi16 emulated::load<__m512i, std::uint16_t>
#define _mm256_maskz_loadu_epi16 emulated::load<__m256i, std::uint16_t>
#define _mm512_mask_storeu_ps emulated::store<float>
#define _mm256_mask_storeu_epi16 emulated::store<std::uint16_t>
#define _mm512_max_ps emulated::greater
#define _mm512_max_pd emulated::greater
#define _mm512_min_ps emulated::lesser
#define _mm512_min_pd emulated::lesser
#define _mm512_sqrt_ps emulated::root
#define _mm512_sqrt_pd emulated::root
#define _mm512_set1_ps(value) value  // only as a comparison's bound
#define _mm512_set1_pd(value) value
#define _mm512_cmp_ps_mask(a, bound, less) emulated::any_below(a, bound)
#define _mm512_cmp_pd_mask(a, bound, less) emulated::any_below(a, bound)
#define _mm512_set1_epi32(value) (emulated::Bits{} + std::uint32_t(value))
#define _mm512_permutexvar_ps(order, value) emulated::permuted((emulated::Bits)(order), value)
#define _mm512_cvtepu16_epi32(a) __builtin_convertvector((emulated::Halves)(a), emulated::Bits)
#define _mm512_cvtepi32_epi16(a) \
    (__m256i) __builtin_convertvector((emulated::Bits)(a), emulated::Halves)
#define _mm512_cvtph_ps(halves) emulated::widened((emulated::Halves)(halves))
#define _mm512_cvtps_ph(value, rounding) (__m256i) emulated::to_float16(value)
#define _mm512_cvtneps_pbh(value) emulated::to_bfloat16(WIDE(value))
#define _mm512_dpbf16_ps(sum, a, b) (__m512) emulated::dot(WIDE(sum), WIDE(a), WIDE(b))
#define _mm512_cvtepi8_epi32 emulated::extended<signed char>
#define _mm512_cvtepu8_epi32 emulated::extended<unsigned char>
#define _mm512_dpbusd_epi32 emulated::dot_of_bytes
#define _mm256_dpbusd_avx_epi32 emulated::dot_of_bytes
