// Copying a channels-first array into a channels-last one.
#pragma once

#include "base/transfer.h"
#include "layers/rows.h"

// Copies whole vectors of an image's few channels. Each lane picks its position from every channel,
// and keeps that of its own.
template <int Channels>
INLINE void interleave_channels(const Real* x, Index plane, Real* y, Index rows) {
    Words position[Channels], channel[Channels];
    for (Index at = 0; at < Channels * LANES; at++) {
        position[at / LANES][at % LANES] = at / Channels;
        channel[at / LANES][at % LANES] = at % Channels;
    }
    for (const Real* end = x + rows; x < end; x += LANES)
        UNROLL for (int v = 0; v < Channels; v++, y += LANES) {
            Vector value = permuted(load(x), position[v]);
            UNROLL for (int c = 1; c < Channels; c++)
                value = channel[v] == c ? permuted(load(x + c * plane), position[v]) : value;
            store(y, value);
        }
}

// Copies some positions of one sample. `x` and `y` are at the first of them.
inline void transpose_rows(const Layer& layer, const Real* x, Real* y, Index rows) {
    const Index channels = layer.channels, whole = channels / LANES * LANES;
    if (const Index most = rows / LANES * LANES; channels >= 2 && channels <= 4) {
        with_constant<2, 4>(channels, [&](auto few) INLINED {
            interleave_channels<few.value>(x, layer.positions, y, most);
        });
        x += most, y += most * channels, rows -= most;
    }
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
