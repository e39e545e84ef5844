// Batch norm in training, on channels-first arrays.
//
// A thread takes one channel at a time. Its first pass finds the moments, and the second finds the
// channel in the cache.
#pragma once

#include "layers/moments.h"

// `x` is at the channel's first plane.
INLINE Moments moments_of_channel(const Layer& layer, const Real* x) {
    const Index size = layer.positions;
    const Real first = __builtin_isfinite(*x) ? *x : 0;
    const Wide firsts(splat(first));
    Deviations found;
    for (Index sample = 0; sample < layer.samples; sample++) {
        const Real* plane = x + sample * layer.channels * size;
        each_column(size, [&](Index at, Index lanes) INLINED {
            Vector value = load(plane + at, lanes);
            for (Index spare = lanes; spare < LANES; spare++) value[spare] = first;
            found.add(value, firsts);
        });
    }
    double sum = 0, squares = 0;
    for (int half = 0; half < 2; half++)
        for (Index lane = 0; lane < LANES / 2; lane++)
            sum += found.sums[half][lane], squares += found.squares[half][lane];
    return {first, sum, squares, layer.samples * size};
}

inline void normalize_channel(const Layer& layer, Index c) {
    const Index size = layer.positions, count = layer.samples * size;
    const Real* x = (const Real*)layer.x + c * size;
    Real* y = (Real*)layer.y + c * size;
    const Moments found = moments_of_channel(layer, x);
    const double inverse = 1 / __builtin_sqrt(found.variance + layer.epsilon);
    layer.statistics[MEANS][c] = found.mean, layer.statistics[INVERSE_DEVIATIONS][c] = inverse;
    auto follow = [&](float* running, double value) {
        if (running) running[c] = layer.momentum * value + (1 - layer.momentum) * running[c];
    };
    follow(layer.statistics[RUNNING_MEANS], found.mean);
    follow(layer.statistics[RUNNING_VARIANCES], found.variance * count / (count - 1));

    const double factor = layer.gain ? layer.gain[c] * inverse : inverse;
    const Real centre = found.mean, scale = factor;
    const Real offset = (layer.shift ? layer.shift[c] : 0) - (found.mean - centre) * factor;
    for (Index sample = 0; sample < layer.samples; sample++) {
        const Index plane = sample * layer.channels * size;
        each_column(size, [&](Index at, Index lanes) INLINED {
            store(y + plane + at, (load(x + plane + at, lanes) - centre) * scale + offset, lanes);
        });
    }
}

inline void batch_norm(const Layer& layer) {
    share_rows(layer, layer.channels, layer.samples * layer.positions, [&](Range own) {
        for (Index c = own.first; c < own.first + own.count; c++) normalize_channel(layer, c);
    });
}
