// Copying a channels-first array into a channels-last one.
#pragma once

#include "base/transfer.h"
#include "layers/rows.h"

// Copies some positions of one sample. `x` and `y` are at the first of them.
inline void transpose_rows(const Layer& layer, const Real* x, Real* y, Index rows) {
    const Index channels = layer.channels, whole = channels / LANES * LANES;
    // A last, partial vector spills into the next rows. So it goes first, and omits the last rows.
    const Index spilling = whole < channels ? max<Index>(0, rows - LANES / channels - 1) : 0;
    auto copy = [&](Index first, Index lanes, Index count) {
        const Strip strip{first * layer.positions, count, lanes, layer.positions};
        read_strip(x, strip, Cursor(y + first, count + 1, channels, 0));
    };
    copy(whole, channels - whole, spilling);
    for (Index row = spilling; row < rows; row++)
        for (Index c = whole; c < channels; c++)
            y[row * channels + c] = x[c * layer.positions + row];
    for (Index first = 0; first < whole; first += LANES) copy(first, LANES, rows);
}

inline void to_channels_last(const Layer& layer) {
    const Index positions = layer.positions, most = max<Index>(64, block_rows(layer.channels));
    share_rows(layer, layer.samples * positions, layer.channels, [&](Range own) {
        for (Index row = own.first, end = row + own.count, count; row < end; row += count) {
            const Index at = row % positions;
            count = min({most, end - row, positions - at});
            transpose_rows(layer, (const Real*)layer.x + (row - at) * layer.channels + at,
                           (Real*)layer.y + row * layer.channels, count);
        }
    });
}
