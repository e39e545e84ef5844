// What Winograd's check needs to know about a filter. Each lane is one target channel.
//
// The check needs a lower bound of S = sum |w x|. If all weights were at least `floor`, it would
// be floor * sum |x|. Each weight that is smaller falls short by a share of the floor, and by
// Cauchy and Schwarz, S >= floor * (sum |x| - norm(shares) * norm(x)).
#pragma once

#include "conv/promise.h"

namespace winograd {

constexpr bool SINGLE = sizeof(Real) == 4;
// The squares of smaller numbers may vanish, and the products of larger ones may overflow.
constexpr Real TINY = SINGLE ? 1e-15 : 1e-150, HUGE_NORM = SINGLE ? 1e12 : 1e140;

// An upper bound of a norm, from its square and from a cruder bound that cannot underflow.
INLINE Vector norm_of(Vector squares, Vector crude) { return root(squares) + at_most(crude, TINY); }

// Lines of vectors in memory.
template <class Item>
struct Line {
    const Item* first;
    Index count, step;

    template <class Visit>
    INLINE void each(Visit visit) const {
        for (Index i = 0, at = 0; i < count; i++, at += step) visit(load(first + at));
    }

    // Adds up the magnitudes and the squares.
    INLINE void add_sizes(Vector& magnitudes, Vector& squares) const {
        Vector sum{}, square{};
        const Item* at = first;
        for (Index left = count; left > 0; left -= 2, at += 2 * step) {
            const Vector a = magnitude(load(at));
            const Vector b = left > 1 ? magnitude(load(at + step)) : Vector{};
            sum += a + b, square += a * a + b * b;
        }
        magnitudes += sum, squares += square;
    }

    // Sets the lanes in which some finite number is not whole.
    INLINE Lanes fractions() const {
        Lanes found{};
        each([&](Vector value) INLINED { found |= fractional(value); });
        return found;
    }
};

struct Weights {
    Vector squares{}, largest{};
    Vector floor{}, shortfall{};  // the latter is the sum of the squares of the shares
    Vector tap_shortfall{};       // the same for the worst tap alone

    // The share of the floor by which a weight falls short.
    static INLINE Vector lack(Vector weight, Vector per_floor) {
        return at_least(1 - magnitude(weight) * per_floor, 0);
    }

    INLINE void add(Vector weight, Vector per_floor) {
        const Vector size = magnitude(weight), share = lack(weight, per_floor);
        squares += size * size, shortfall += share * share, largest = greater(largest, size);
    }

    // Takes the floor as a share of the mean of some weights. No floor is 0, or has no inverse.
    INLINE void set_floor(Vector sample, Index count, Real share) {
        floor = at_least(sample * (share / count), Limits::min());
    }

    // The norm of `count` weights. It is 0 if all are lost to underflow, and NaN if too large.
    INLINE Vector norm(Index count) const {
        const Vector found = norm_of(squares, largest * root(splat(count)));
        const Vector usable = largest < Limits::min() ? 0 : found;
        return found <= HUGE_NORM ? usable : Limits::quiet_NaN();
    }
};

// The worst case over the lanes of a block, for weights whose norm is scaled to 1.
struct Bound {
    Real floor = 1, shortfall = 0, tap_shortfall = 0;  // the shortfalls as norms

    INLINE void include(const Weights& weights, Vector norm) {
        const Vector floors = norm == 0 ? 1 : weights.floor / norm;
        auto worst = [&](Vector squares) INLINED {
            return root(largest_of<1>((norm > 0) & (squares > 0) ? squares : 0)[0]);
        };
        const Real least = any(floors != floors) ? Limits::quiet_NaN() : -largest_of<1>(-floors)[0];
        if (!(least >= floor) && floor == floor) floor = least;
        shortfall = max(shortfall, worst(weights.shortfall));
        tap_shortfall = max(tap_shortfall, worst(weights.tap_shortfall));
    }

    // Sets the lanes in which S may be less than `needed`. A window has this sum of magnitudes and
    // this norm. Its taps on padding or on zeros lose nothing: see Sizes::spread. A NaN anywhere
    // sets the lane.
    INLINE Lanes may_lack(Vector needed, Vector sum, Vector norm, Vector spread) const {
        const Vector lost = lesser(shortfall * norm, tap_shortfall * spread);
        return ~(floor * at_least(sum - lost, 0) >= needed);
    }
};

}  // namespace winograd
