// Means and variances, for the norms.
//
// They come from the deviations from a first value, and their squares, summed in double precision.
// So an offset that is large beside the variance costs no accuracy.
#pragma once

#include "layers/rows.h"

// The two sums, for each lane of a vector.
struct Deviations {
    Doubles sums[2] = {}, squares[2] = {};

    INLINE void add(Vector value, const Wide& first) {
        const Wide wide(value);
        const Doubles low = wide.low - first.low, high = wide.high - first.high;
        sums[0] += low, sums[1] += high, squares[0] += low * low, squares[1] += high * high;
    }

    INLINE void add_to(double* all_sums, double* all_squares) const {
        UNROLL for (int half = 0; half < 2; half++) {
            ((Doubles*)all_sums)[half] += sums[half];
            ((Doubles*)all_squares)[half] += squares[half];
        }
    }
};

struct Moments {
    double mean, variance;

    INLINE Moments(double first, double sum, double squares, Index count)
        : mean(first + sum / count),
          variance(max(squares / count - (sum / count) * (sum / count), 0.0)) {}
};
