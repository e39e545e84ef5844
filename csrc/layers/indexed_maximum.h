// Max pooling in training, on channels-first arrays and without dilation.
//
// The gradient needs each maximum's index in its plane, which must have fewer than 2^31 cells. As
// in PyTorch, it is that of the window's last NaN, or else of the first of its largest values.
#pragma once

#include "layers/resample.h"

template <Index... Lane>
INLINE Vector gathered(const Real* row, const Words& at, std::integer_sequence<Index, Lane...>) {
    return Vector{row[at[Lane]]...};
}

// Computes one line of y. Each vector of it has a `columns` for each column of the kernel.
inline void pool_line(const Layer& layer, const Words* columns, Index line) {
    const Sampling depth = layer.axes[0], height = layer.axes[1], width = layer.axes[2];
    const Window deep = pooling_window(depth, line / height.output % depth.output);
    const Window high = pooling_window(height, line % height.output);
    const Real* x = (const Real*)layer.x + line / (depth.output * height.output) * layer.positions;
    Real* y = (Real*)layer.y + line * width.output;
    Index* indices = layer.indices + line * width.output;
    auto row_at = [&](Index d, Index h) -> std::uint32_t {
        return ((deep.first + d) * height.input + high.first + h) * width.input;
    };
    each_column(width.output, [&](Index w, Index lanes) INLINED {
        const Words* own = columns + w / LANES * width.kernel;
        Vector best = splat(-Limits::infinity());
        Words places = own[0] + row_at(0, 0);
        for (Index d = 0; d < deep.count; d++)
            for (Index h = 0; h < high.count; h++)
                for (Index k = 0; k < width.kernel; k++) {
                    const Vector value = gathered(x + row_at(d, h), own[k], EACH_LANE);
                    const Lanes wins = (value > best) | (value != value);
                    best = wins ? value : best, places = wins ? own[k] + row_at(d, h) : places;
                }
        store(y + w, best, lanes);
        for (Index lane = 0; lane < lanes; lane++) indices[w + lane] = places[lane];
    });
}

inline void indexed_maximum(const Layer& layer, Arena& arena) {
    const Sampling& width = layer.axes[2];
    Words* const columns = arena.take<Words>(width.kernel, ceil_div(width.output, LANES));
    if (!columns) return;
    // A window that a border cuts short repeats its last column, and spare lanes the last window.
    for (Index w = 0; w < round_up(width.output, LANES); w++) {
        const Window wide = pooling_window(width, min(w, width.output - 1));
        for (Index k = 0; k < width.kernel; k++)
            columns[w / LANES * width.kernel + k][w % LANES] = wide.first + min(k, wide.count - 1);
    }
    const Index lines = layer.axes[0].output * layer.axes[1].output;
    share_rows(layer, layer.samples * layer.channels * lines, width.input, [&](Range own) {
        for (Index at = 0; at < own.count; at++) pool_line(layer, columns, own.first + at);
    });
}
