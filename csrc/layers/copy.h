// Copying an array with any steps into a dense one, as when a model cuts an image into windows.
#pragma once

#include "layers/rows.h"

// `sizes` and `steps` have the result's innermost axis first. The first two are its channels and
// its positions, and the others make up its samples.
inline void copy_rows(const Layer& layer, Range rows) {
    const Index channels = layer.channels, step = layer.steps[0], row_step = layer.steps[1];
    const Real* x = (const Real*)layer.x;
    Real* y = (Real*)layer.y + rows.first * channels;
    Index at[COPY_AXES] = {};
    for (Index axis = 1, rest = rows.first; rest; rest /= layer.sizes[axis++])
        x += (at[axis] = rest % layer.sizes[axis]) * layer.steps[axis];
    for (Index left = rows.count; left > 0;) {
        const Index count = min(left, layer.positions - at[1]);
        for (Index row = 0; row < count; row++, y += channels) {
            const Real* from = x + row * row_step;
            if (step == 1)
                each_column(channels, [&](Index c, Index lanes) INLINED {
                    store(y + c, load(from + c, lanes), lanes);
                });
            else for (Index c = 0; c < channels; c++) y[c] = from[pinned(c) * step];
        }
        if ((left -= count) == 0) return;
        x -= std::exchange(at[1], 0) * row_step;
        Index axis = 2;
        for (; at[axis] + 1 == layer.sizes[axis]; axis++)
            x -= std::exchange(at[axis], 0) * layer.steps[axis];
        x += layer.steps[axis], at[axis]++;
    }
}

inline void copy_strided(const Layer& layer) {
    share_rows(layer, layer.samples * layer.positions, layer.channels,
               [&](Range own) { copy_rows(layer, own); });
}
