// How large the values in an FFT's plane are, and removing the few that are far above the rest.
#pragma once

#include "conv/fft/fourier.h"
#include "conv/promise.h"

namespace fourier {

// The magnitudes of a plane's values. `total` is not finite if one of them is not.
struct Level {
    Real total = 0, squares = 0, peak = 0;
    bool peeled = false;  // the values that were not within `limit` have been zeroed
    Real limit = 0;

    bool finite() const { return total <= Limits::max(); }

    // Returns at least the root mean square, also where the squares overflow or underflow.
    Real rms(Real cells) const {
        const Real most = __builtin_sqrt(total / cells) * __builtin_sqrt(peak);
        return min<Real>(most, __builtin_sqrt(squares / cells + Limits::min()));
    }
};

using Part = Vector Complex::*;

// Columns of complex vectors, `pitch` apart. The number of rows is even.
struct Plane {
    Complex* data;
    Index columns, rows, pitch;

    template <class Visit>
    INLINE void each(Visit visit) const {
        for (Complex* column = data; column < data + columns * pitch; column += pitch)
            for (Complex *at = column, *end = at + rows; at < end; at++)
                visit(at->re), visit(at->im);
    }

    APART Level level() const {
        Vector total{}, squares{}, peak{};
        for (Complex* column = data; column < data + columns * pitch; column += pitch) {
            Vector sum{}, energy{};  // a single running sum would stall in a huge plane
            for (Complex* at = column; at < column + rows; at += 2) {
                const Vector a = magnitude(at[0].re), b = magnitude(at[0].im);
                const Vector c = magnitude(at[1].re), d = magnitude(at[1].im);
                sum += (a + b) + (c + d);
                energy += a * a + b * b + c * c + d * d;
                peak = greater(peak, greater(greater(a, b), greater(c, d)));
            }
            total += sum, squares += energy;
        }
        Level found{sum_of_lanes(total), sum_of_lanes(squares)};
        for (Index lane = 0; lane < LANES; lane++) found.peak = max<Real>(found.peak, peak[lane]);
        return found;
    }

    // Tells whether no value has a fraction.
    APART bool whole() const {
        Lanes fractions{};
        for (Index column = 0; column < columns && !any(fractions); column++)
            Plane{data + column * pitch, 1, rows, pitch}.each([&](Vector& value) INLINED {
                fractions |= fractional(value);
            });
        return !any(fractions);
    }

    APART void round() const {
        each([](Vector& value) INLINED { value = nearest_whole(value); });
    }

    // Zeroes what is not finite, or over `ratio` times the mean magnitude of the other values.
    // Of the `cells` in use it takes at most an eighth: beyond that, plain sums are as quick.
    APART Level peel(Index cells, Real ratio) const {
        constexpr int MOST_ROUNDS = 6;
        Level found = level();
        for (Index round = 0, room = cells / 8; round < MOST_ROUNDS; round++) {
            const Real summable = Limits::max() / 2 / cells;
            const Real limit = found.finite() ? found.total / cells * ratio : summable;
            if ((found.finite() && found.peak <= limit) || (room -= count_over(limit)) < 0) break;
            each([&](Vector& value) INLINED { value = magnitude(value) <= limit ? value : 0; });
            found = level();
            found.peeled = true, found.limit = limit;
        }
        return found;
    }

  private:
    APART Index count_over(Real limit) const {
        Lanes counts{};  // a flag that is set is -1
        each([&](Vector& value) INLINED { counts -= ~(magnitude(value) <= limit); });
        Index count = 0;
        for (Index lane = 0; lane < LANES; lane++) count += counts[lane];
        return count;
    }
};

}  // namespace fourier
