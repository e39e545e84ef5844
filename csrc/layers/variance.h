// The variance of each row.
#pragma once

#include "layers/moments.h"

inline double variance_of(const Real* x, Index count) {
    const Wide first(splat(x[0]));
    Deviations deviations;
    Index at = 0;
    for (; at + LANES <= count; at += LANES) deviations.add(load(x + at), first);
    double sum = 0, squares = 0;
    for (Index lane = 0; lane < LANES / 2; lane++) {
        sum += deviations.sums[0][lane] + deviations.sums[1][lane];
        squares += deviations.squares[0][lane] + deviations.squares[1][lane];
    }
    for (; at < count; at++) {
        const double deviation = 1.0 * x[at] - x[0];
        sum += deviation, squares += deviation * deviation;
    }
    return Moments(x[0], sum, squares, count).variance;
}

inline void variance(const Layer& layer) {
    const Index count = layer.channels;
    const double factor = count / (count - layer.correction);
    share_rows(layer, layer.positions, count, [&](Range own) {
        for (Index row = own.first; row < own.first + own.count; row++)
            ((Real*)layer.y)[row] = factor * variance_of((const Real*)layer.x + row * count, count);
    });
}
