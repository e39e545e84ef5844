// The instructions of the 8-bit builds. Sums are unsigned `Words`, so that they may wrap around.
//
// A *quad* is four neighbouring bytes, which fill one lane. add_products(sum, x, w) adds the dot
// product of each lane's quads if HAS_DOT, and otherwise that of its two bytes widened to 16 bits.
// AVX2 has other instructions in its place, which sum pairs of products.
#pragma once

#include "simd/vector.h"

using Byte = std::uint8_t;
typedef std::int16_t Shorts __attribute__((vector_size(VECTOR_BYTES)));

template <class Item, int Bytes>
struct VectorOf {
    typedef Item Type __attribute__((vector_size(Bytes)));
};

#if defined __AVX512VNNI__ || defined __AVXVNNI__ || defined __ARM_FEATURE_DOTPROD
#define HAS_DOT 1
#else
#define HAS_DOT 0
#endif
#if defined __AVX2__ && !HAS_DOT
#define HAS_PAIR_SUMS 1
#else
#define HAS_PAIR_SUMS 0
#endif

#ifdef __ARM_FEATURE_DOTPROD
constexpr bool SIGNED_X = true;  // what the products take x's bytes for
#else
constexpr bool SIGNED_X = false;
#endif

template <class Value>
INLINE Value read(const void* from) {
    Value value;
    return std::memcpy(&value, from, sizeof value), value;
}

template <class Value>
INLINE void write(void* to, Value value) {
    std::memcpy(to, &value, sizeof value);
}

INLINE Words in_each_lane(const Byte* quad) { return Words{} + read<std::uint32_t>(quad); }

// A quad as `add_products` takes its x. Arm's dot product picks it from the eight bytes there.
INLINE auto as_factor(const Byte* quad) {
#ifdef __ARM_FEATURE_DOTPROD
    return vld1_s8((const std::int8_t*)quad);
#else
    return in_each_lane(quad);
#endif
}

INLINE Vector as_floats(Words sums) { return __builtin_convertvector((Lanes)sums, Vector); }
INLINE Vector as_floats(Vector sums) { return sums; }

// The value keeps its place in the order. Left to itself, the compiler starts many products before
// it adds any, and runs out of registers.
template <class Value>
INLINE Value in_turn(Value value) {
#if defined __AVX2__ && !defined EMULATED
    asm volatile("" : "+v"(value));
#elif defined __aarch64__
    asm volatile("" : "+w"(value));
#endif
    return value;
}

// Sums in registers have the instruction's own type, or the compiler copies them at each step.
#if defined __aarch64__
using Held = int32x4_t;
#elif HAS_DOT
using Held = Lanes;
#else
using Held = Words;
#endif

#if defined __AVX512VNNI__
INLINE Held add_products(Held sum, Words x, Words w) {
    return (Held)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)w);
}
#elif defined __AVXVNNI__
INLINE Held add_products(Held sum, Words x, Words w) {
    return (Held)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)x, (__m256i)w);
}
#elif defined __ARM_FEATURE_DOTPROD
INLINE Held add_products(Held sum, int8x8_t x, Words w) {
    return vdotq_lane_s32(sum, (int8x16_t)w, x, 0);
}
#elif defined __AVX2__
// Of unsigned bytes of x and signed bytes of w. Each sum saturates at 16 bits.
INLINE Shorts pair_sums(Words x, Words w) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)x, (__m256i)w);
}

// Of 16-bit numbers.
INLINE Words pair_products(Words x, Words w) {
    return (Words)_mm256_madd_epi16((__m256i)x, (__m256i)w);
}

INLINE void add_in_place(Words& sum, Words term) {
    asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(term));
}

// By how much each unsigned byte exceeds that of the floor, or else 0.
INLINE Words bytes_above(Words x, Words floor) {
    return (Words)_mm256_subs_epu8((__m256i)x, (__m256i)floor);
}

INLINE Byte nonzero_lanes(Words lanes) { return ~_mm256_movemask_ps((__m256)(lanes == 0)); }
#else
INLINE Held add_products(Held sum, Words x, Words w) {
    const Shorts products = (Shorts)x * (Shorts)w;  // those of bytes fit
#if defined __aarch64__
    return vpadalq_s16(sum, (int16x8_t)products);
#else
    return sum + (Words)((Lanes)((Words)products << 16) >> 16) + (Words)((Lanes)products >> 16);
#endif
}
#endif

// Loads a byte into each lane.
template <bool Signed>
INLINE Words load_bytes(const Byte* from) {
#if defined __AVX512F__
    const auto bytes = read<__m128i>(from);
    return Signed ? (Words)_mm512_cvtepi8_epi32(bytes) : (Words)_mm512_cvtepu8_epi32(bytes);
#elif defined __AVX2__
    const __m128i bytes = _mm_loadl_epi64((const __m128i*)from);
    return (Words)(Signed ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
    const Words shifted = in_each_lane(from) << Words{24, 16, 8, 0};
    return Signed ? (Words)((Lanes)shifted >> 24) : shifted >> 24;
#endif
}

INLINE auto lowest_bytes(Words lanes) {
#ifdef __aarch64__
    const uint8x8_t picked = vqtbl1_u8((uint8x16_t)lanes, uint8x8_t{0, 4, 8, 12});
    return vget_lane_u32((uint32x2_t)picked, 0);
#else
    return __builtin_convertvector(lanes, VectorOf<Byte, LANES>::Type);
#endif
}

// Rounds to the nearest even number, adds a zero point, and stores bytes. A NaN gives the least.
class Rounding {
  public:
    // The bounds are whole, and apply before the zero point is added.
    INLINE Rounding(int low, int high, int zero_point, bool is_signed)
        : low(low), high(high), zero(zero_point + 128 * is_signed), flip(0x80808080 * is_signed) {}

    template <int Count>
    INLINE void store(Byte* to, const Vector (&values)[Count]) const {
#if defined __AVX2__ && !defined __AVX512F__
        static_assert(Count <= 4);
        auto whole = [&](int at) INLINED {
            return _mm256_cvtps_epi32(at_most(values[min(at, Count - 1)], high));
        };
        auto shorts = [&](int at) INLINED {
            const __m256i both = _mm256_packs_epi32(whole(at), whole(at + 1));
            return _mm256_adds_epi16(both, _mm256_set1_epi16(zero));
        };
        __m256i bytes = _mm256_packus_epi16(shorts(0), shorts(Count > 2 ? 2 : 0));
        bytes = _mm256_max_epu8(bytes, _mm256_set1_epi8(low + zero)) ^ _mm256_set1_epi32(flip);
        bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        if (Count == 4) return write(to, bytes);
        const __m128i front = _mm256_castsi256_si128(bytes);
        if (Count >= 2) write(to, front);
        const __m128i rest = Count == 3 ? _mm256_extracti128_si256(bytes, 1) : front;
        if (Count % 2) _mm_storel_epi64((__m128i*)(to + (Count - 1) * LANES), rest);
#else
        UNROLL for (int at = 0; at < Count; at++) {
            const Vector bounded = lesser(greater(values[at], splat(low)), splat(high));
            // The sum has no room for a fraction, and has the rounded number in its lowest bits.
            const Words whole = (Words)(bounded + 0x1.8p23f) + (zero ^ flip);
            write(to + at * LANES, lowest_bytes(whole));
        }
#endif
    }

  private:
    int low, high, zero;  // as for unsigned bytes, whose top bit is then flipped
    std::uint32_t flip;
};
