// Each channel's mean, sum or Euclidean norm over a sample's positions. Short runs of rows are
// summed in registers, and their sums in double precision.
#pragma once

#include "layers/rows.h"

constexpr Index SHORT_RUN = 16;  // terms

template <bool Norm>
INLINE Real reduced(const Layer& layer, double sum) {
    if (Norm) return __builtin_sqrt(sum);
    return sum * (layer.routine == Routine::MEAN ? 1.0 / layer.positions : 1);
}

// With one channel, the vectors run along the positions.
template <bool Norm>
void along_positions(const Layer& layer) {
    const Index size = layer.positions;
    share_rows(layer, layer.samples, size, [&](Range own) {
        for (Index sample = own.first; sample < own.first + own.count; sample++) {
            const Real* x = (const Real*)layer.x + sample * size;
            double total = 0;
            for (Index first = 0; first < size; first += SHORT_RUN * LANES) {
                Vector sum{};
                each_column(min(SHORT_RUN * LANES, size - first), [&](Index at, Index lanes) {
                    const Vector value = load(x + first + at, lanes);
                    sum += Norm ? value * value : value;
                });
                total += sum_of_lanes(sum);
            }
            ((Real*)layer.y)[sample] = reduced<Norm>(layer, total);
        }
    });
}

template <bool Norm>
INLINE void sum_slice(const Layer& layer, const Slices& slices, Index slice, double* totals) {
    const Index channels = layer.channels;
    std::fill_n(totals, round_up(channels, LANES), 0);
    slices.each_block(slice, SHORT_RUN, [&](Index offset, Index rows) INLINED {
        each_wide_column(channels, [&](auto vectors, Index at, Index lanes) INLINED {
            constexpr int N = vectors;
            Vector sums[N] = {};
            const Real* x = (const Real*)layer.x + offset + at;
            for (Index row = 0; row < rows; row++, x += channels)
                UNROLL for (int v = 0; v < N; v++) {
                    const Vector value = load(x + v * LANES, lanes);
                    sums[v] += Norm ? value * value : value;
                }
            UNROLL for (int v = 0; v < N; v++) Wide(sums[v]).add_to(totals + at + v * LANES);
        });
    });
}

// Each slice has a row of totals. Where slices are whole samples, each thread has one instead.
template <bool Norm>
void over_positions(const Layer& layer, Arena& arena) {
    if (layer.channels == 1) return arena.memory ? along_positions<Norm>(layer) : void();
    const Slices slices(layer);
    const Index channels = layer.channels, width = round_up(channels, LINE);
    const Index elements = layer.samples * layer.positions * channels;
    const Index threads = min(slices.count, threads_for(layer, elements));
    const bool is_whole = slices.each == 1;
    double* const totals = arena.take<double>(width, is_whole ? threads : slices.count);
    if (!totals) return;
    auto finish = [&](Index sample, double* sums) {
        for (Index slice = 1; slice < slices.each; slice++)
            for (Index c = 0; c < channels; c++) sums[c] += sums[slice * width + c];
        Real* y = (Real*)layer.y + sample * channels;
        for (Index c = 0; c < channels; c++) y[c] = reduced<Norm>(layer, sums[c]);
    };
    parallel_for(threads, layer.threads, [&](Index thread) {
        const Range own = share(slices.count, threads, thread);
        for (Index slice = own.first; slice < own.first + own.count; slice++) {
            double* sums = totals + (is_whole ? thread : slice) * width;
            sum_slice<Norm>(layer, slices, slice, sums);
            if (is_whole) finish(slice, sums);
        }
    });
    for (Index sample = 0; !is_whole && sample < layer.samples; sample++)
        finish(sample, totals + sample * slices.each * width);
}
