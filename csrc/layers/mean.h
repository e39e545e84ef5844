// Each channel's mean over a sample's positions, or its Euclidean norm. Short runs of rows are
// summed in registers, and their sums in double precision.
#pragma once

#include "layers/rows.h"

template <bool Norm>
void over_positions(const Layer& layer, Arena& arena) {
    constexpr Index RUN = 16;
    const Slices slices(layer);
    const Index channels = layer.channels, width = round_up(channels, LINE);
    double* const totals = arena.take<double>(width, slices.count);
    if (!totals) return;
    slices.share_out(layer, [&](Index slice) {
        double* own = totals + slice * width;
        std::fill_n(own, width, 0);
        slices.each_block(slice, RUN, [&](Index offset, Index rows) INLINED {
            each_wide_column(channels, [&](auto vectors, Index at, Index lanes) INLINED {
                constexpr int N = vectors;
                Vector sums[N] = {};
                const Real* x = (const Real*)layer.x + offset + at;
                for (Index row = 0; row < rows; row++, x += channels)
                    UNROLL for (int v = 0; v < N; v++) {
                        const Vector value = load(x + v * LANES, lanes);
                        sums[v] += Norm ? value * value : value;
                    }
                UNROLL for (int v = 0; v < N; v++) Wide(sums[v]).add_to(own + at + v * LANES);
            });
        });
    });
    const double share = 1.0 / layer.positions;
    for (Index sample = 0; sample < layer.samples; sample++) {
        double* sums = totals + sample * slices.each * width;
        for (Index slice = 1; slice < slices.each; slice++)
            for (Index c = 0; c < channels; c++) sums[c] += sums[slice * width + c];
        Real* y = (Real*)layer.y + sample * channels;
        for (Index c = 0; c < channels; c++) y[c] = Norm ? __builtin_sqrt(sums[c]) : sums[c] * share;
    }
}
