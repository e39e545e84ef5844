// y = activation(gain * x + shift + z), where x is pieces that lie side by side in y.
//
// So one pass concatenates, and applies a batch norm, a gate, a residual or an activation.
#pragma once

#include "layers/rows.h"

// The activations that `activate` leaves out, without a branch.
struct Rectifier {
    Real slope, least, most;

    explicit Rectifier(const Layer& layer)
        : slope(layer.activation == LEAKY_RELU ? layer.slope : 1),
          least(layer.activation == RELU || layer.activation == RELU6 ? 0 : -Limits::infinity()),
          most(layer.activation == RELU6 ? 6 : Limits::infinity()) {}

    INLINE Vector operator()(Vector x) const {
        return at_most(at_least(leaky_relu(x, slope), least), most);
    }
};

// Some rows of one piece, with the terms of its channels.
struct MapBlock {
    const Real *x, *z, *gain, *shift;
    Real* y;
    Index rows, channels, pitch;
};

template <bool Gain, bool Shift, bool Z>
APART void map_block(const MapBlock block, const Rectifier rectified) {
    for (Index row = 0; row < block.rows; row++) {
        const Index start = row * block.channels;
        each_column(block.channels, [&](Index at, Index lanes) INLINED {
            Vector value = load(block.x + start + at, lanes);
            if constexpr (Gain) value *= load(block.gain + at, lanes);
            if constexpr (Shift) value += load(block.shift + at, lanes);
            if constexpr (Z) value += load(block.z + start + at, lanes);
            store(block.y + row * block.pitch + at, rectified(value), lanes);
        });
    }
}

// The rows must be of one sample.
inline void map_piece(const Layer& layer, const Piece& piece, Range rows) {
    const Index terms = rows.first / layer.positions * layer.term_pitch + piece.first;
    const Index start = rows.first * piece.channels;
    auto from = [](const void* all, Index at) { return all ? (const Real*)all + at : nullptr; };
    Real* y = (Real*)layer.y + rows.first * layer.pitch + piece.first;
    MapBlock block{from(piece.data, start), from(layer.z, start), from(layer.gain, terms),
                   from(layer.shift, terms), y, rows.count, piece.channels, layer.pitch};
    if (!block.gain && !block.shift && block.pitch == block.channels)  // the rows are one run
        block.pitch = block.channels *= std::exchange(block.rows, 1);
    const Index present = bool(block.gain) + 2 * bool(block.shift) + 4 * bool(block.z);
    with_constant<0, 7>(present, [&](auto has) {
        map_block<bool(has & 1), bool(has & 2), bool(has & 4)>(block, Rectifier(layer));
    });
    if (follows(layer.activation))
        activate(layer.activation, {block.y, block.rows, block.pitch, block.channels});
}

inline void map(const Layer& layer) {
    const Index most = max<Index>(16, block_rows(layer.channels));
    share_rows(layer, layer.samples * layer.positions, layer.channels, [&](Range own) {
        for (Index row = own.first, end = row + own.count, count; row < end; row += count) {
            count = min({most, end - row, layer.positions - row % layer.positions});
            for (Index at = 0; at < MOST_PIECES && layer.pieces[at].data; at++)
                map_piece(layer, layer.pieces[at], {row, count});
        }
    });
}
