// Layer norm of each row, followed by an activation.
//
// The second pass sums the deviations from the first pass's mean, and their squares. That corrects
// the mean's rounding, so an offset that is large beside the variance costs no accuracy.
#pragma once

#include "layers/map.h"

// Returns a vector with ones in its first lanes, and zeros in the others.
INLINE Vector ones(Index lanes) {
    Vector value = {};
    for (Index lane = 0; lane < lanes; lane++) value[lane] = 1;
    return value;
}

// Several rows at a time, since each row's sums, root and division wait for each other.
template <int Rows>
INLINE void normalize_rows(const Layer& layer, const Real* x, Real* y, Vector last) {
    const Index channels = layer.channels;
    const Real count = channels, epsilon = layer.epsilon;
    const Real *gain = layer.gain, *shift = layer.shift;
    Vector mean[Rows] = {}, rest[Rows] = {}, scale[Rows] = {};
    auto each = [&](auto visit) INLINED {
        each_column(channels, [&](Index at, Index lanes) INLINED {
            UNROLL for (int r = 0; r < Rows; r++)
                visit(r, at, lanes, load(x + r * channels + at, lanes));
        });
    };
    each([&](int r, Index, Index, Vector value) INLINED { mean[r] += value; });
    UNROLL for (Vector& sum : mean) sum = folded<1>(sum) / count;
    each([&](int r, Index, Index lanes, Vector value) INLINED {
        value -= lanes == LANES ? mean[r] : mean[r] * last;
        rest[r] += value, scale[r] += value * value;
    });
    UNROLL for (int r = 0; r < Rows; r++) {
        rest[r] = folded<1>(rest[r]) / count;
        scale[r] = 1 / root(at_least(folded<1>(scale[r]) / count - rest[r] * rest[r], 0) + epsilon);
    }
    each([&](int r, Index at, Index lanes, Vector value) INLINED {
        value = (value - mean[r] - rest[r]) * scale[r];
        if (gain) value *= load(gain + at, lanes);
        store(y + r * channels + at, shift ? value + load(shift + at, lanes) : value, lanes);
    });
}

inline void layer_norm(const Layer& layer) {
    const Index channels = layer.channels;
    share_rows(layer, layer.samples * layer.positions, channels, [&](Range own) {
        const Layer local = layer;  // the compiler knows that no store changes it
        const Vector last = ones(channels % LANES);
        for (Index row = own.first, end = row + own.count, count; row < end; row += count) {
            const Real* x = (const Real*)layer.x + row * channels;
            Real* y = (Real*)layer.y + row * channels;
            count = end - row >= 4 ? 4 : 1;
            if (count == 4) normalize_rows<4>(local, x, y, last);
            else normalize_rows<1>(local, x, y, last);
            const Runs done{y, count, channels, channels};
            if (follows(layer.activation)) activate(layer.activation, done);
            else if (layer.activation != NONE) done.replace(Rectifier(layer));
        }
    });
}
