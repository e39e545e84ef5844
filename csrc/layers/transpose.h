// Copying a channels-first array into a channels-last one.
#pragma once

#include "base/transfer.h"
#include "layers/rows.h"

template <Index Channels, Index Which, Index... Lane>
INLINE Vector interleaved(const Real* x, Index plane, std::integer_sequence<Index, Lane...>) {
    constexpr Words POSITION{(Which * LANES + Lane) / Channels...};
    constexpr Words CHANNEL{(Which * LANES + Lane) % Channels...};
    Vector value = permuted(load(x), POSITION);
    UNROLL for (unsigned c = 1; c < Channels; c++)
        value = CHANNEL == c ? permuted(load(x + c * plane), POSITION) : value;
    return value;
}

// Copies LANES positions of a few channels. Each lane of y picks its position from every channel,
// and keeps that of its own.
template <Index Channels, Index Which = 0>
INLINE void interleave_channels(const Real* x, Index plane, Real* y) {
    store(y + Which * LANES, interleaved<Channels, Which>(x, plane, EACH_LANE));
    if constexpr (Which + 1 < Channels) interleave_channels<Channels, Which + 1>(x, plane, y);
}

// Copies some positions of one sample. `x` and `y` are at the first of them.
inline void transpose_rows(const Layer& layer, const Real* x, Real* y, Index rows) {
    const Index channels = layer.channels, whole = channels / LANES * LANES;
    if (channels >= 2 && channels <= 4 && rows >= LANES)
        return with_constant<2, 4>(channels, [&](auto few) INLINED {
            for (Index row = 0; row < rows; row += LANES) {
                const Index at = min(row, rows - LANES);  // the last may overlap the one before
                interleave_channels<few.value>(x + at, layer.positions, y + at * channels);
            }
        });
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
