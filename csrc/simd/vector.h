// Operations on the CPU's vectors. Only this folder names instructions.
//
// Each instruction set's header defines the following, and for 16-bit builds what element.h uses.
//   any(lanes)               whether a comparison has set a lane
//   any_below(v, bound)      any(v < bound), which AVX-512 does without leaving its masks
//   bits_of(lanes)           a bit for each lane of 32 bits that is set; only on x86
//   root(v), permuted(v, order of its 32-bit words)
//   greater(a, b), lesser(a, b)   they return b if either is NaN
//   multiply_add(a, b, c)    a * b + c. AVX2 names the fused instruction: its partial load is a
//                            branch, across which the compiler would round twice
//   load(from, count), store(to, v, count), masked(from, first_lanes(count))
//                            they touch only `count` elements, and the other lanes load as zeros
#pragma once

#if defined __AVX512F__
#include "simd/avx512.h"
#elif defined __AVX2__
#include "simd/avx2.h"
#else
#include "simd/portable.h"
#endif

// Hides a value's origin, so that it stays in one register. Left to itself, the compiler gives
// each use of a counter a counter of its own, and repeats a load for each use of its result.
template <class Value>
INLINE Value pinned(Value value) {
    if constexpr (sizeof(Value) == VECTOR_BYTES) {
        Vector vector = (Vector)value;
        return keep_in_register(vector), (Value)vector;
    } else {
        asm("" : "+r"(value));
        return value;
    }
}

template <int Value>
using Constant = std::integral_constant<int, Value>;

// Calls `use` with a value as a constant. It must be among First, First + Step, ... Last.
template <int First, int Last, int Step = 1, class Use>
INLINE void with_constant(Index value, Use use) {
    if constexpr (First < Last)
        if (value > First) return with_constant<First + Step, Last, Step>(value, use);
    use(Constant<First>());
}

INLINE Vector splat(Real value) { return value - Vector{}; }

INLINE Vector magnitude(Vector value) { return (Vector)((Lanes)value & ~(Lanes)splat(-0.0)); }

INLINE Real root(Real value) { return root(splat(value))[0]; }

// A NaN stays.
INLINE Vector at_least(Vector value, Real bound) { return greater(splat(bound), value); }
INLINE Vector at_most(Vector value, Real bound) { return lesser(splat(bound), value); }

// Picks lanes of two vectors, where b's lanes are numbered after a's.
template <Index... Lane>
INLINE Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Lane...);
#else
    using Order = decltype(a < b);
    return __builtin_shuffle(a, b, Order{Lane...});
#endif
}

constexpr Index source_lane(Index lane, Index size, Index half) {
    return lane + half * size + (lane & size ? LANES - size : 0);
}

// Takes the even (Half 0) or the odd runs of Size lanes, from a and b in turn.
template <Index Size, Index Half, Index... Lane>
INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<Index, Lane...>) {
    return shuffle<source_lane(Lane, Size, Half)...>(a, b);
}

template <Index Size = 1>
INLINE void transpose(Vector (&rows)[LANES]) {
    constexpr auto lanes = std::make_integer_sequence<Index, LANES>();
    UNROLL for (Index row = 0; row < LANES; row++) {
        if (row & Size) continue;
        Vector a = rows[row], b = rows[row + Size];
        rows[row] = interleave<Size, 0>(a, b, lanes);
        rows[row + Size] = interleave<Size, 1>(a, b, lanes);
    }
    if constexpr (2 * Size < LANES) transpose<2 * Size>(rows);
}

constexpr auto EACH_LANE = std::make_integer_sequence<Index, LANES>();

template <Index Half, Index... Lane>
INLINE Vector swapped(Vector value, std::integer_sequence<Index, Lane...>) {
    return shuffle<(Lane ^ Half)...>(value, value);
}

// Adds each lane to those that lie a multiple of Least lanes from it.
template <Index Least>
INLINE Vector folded(Vector value) {
    if constexpr (Least == LANES) return value;
    else return folded<2 * Least>(value + swapped<Least>(value, EACH_LANE));
}

// Gives each lane the largest of those that lie a multiple of Least lanes from it.
template <Index Least>
INLINE Vector largest_of(Vector value) {
    if constexpr (Least == LANES) return value;
    else return largest_of<2 * Least>(greater(value, swapped<Least>(value, EACH_LANE)));
}

INLINE Real sum_of_lanes(Vector value) { return folded<1>(value)[0]; }

template <Index Size>
INLINE Vector merged(Vector a, Vector b) {
    return interleave<Size, 0>(a, b, EACH_LANE) + interleave<Size, 1>(a, b, EACH_LANE);
}

// Each quad of lanes gets the sums of the two pairs that a has there, and then those of b.
template <Index... Lane>
INLINE Vector pairs_added(Vector a, Vector b, std::integer_sequence<Index, Lane...>) {
    return shuffle<(Lane / 4 * 4 + Lane % 2 * 2 + Lane % 4 / 2 * LANES)...>(a, b) +
           shuffle<(Lane / 4 * 4 + Lane % 2 * 2 + Lane % 4 / 2 * LANES + 1)...>(a, b);
}

// Returns the four vectors' sums in each quad of lanes.
INLINE Vector sums_of_lanes(Vector a, Vector b, Vector c, Vector d) {
    const Vector ab = pairs_added(a, b, EACH_LANE), cd = pairs_added(c, d, EACH_LANE);
    return folded<4>(pairs_added(ab, cd, EACH_LANE));
}

// Fills each quad of lanes with one of its own.
template <Index Which, Index... Lane>
INLINE Vector from_quads(Vector value, std::integer_sequence<Index, Lane...>) {
    return shuffle<(Lane / 4 * 4 + Which)...>(value, value);
}
