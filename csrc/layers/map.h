// y = activation(gain * x + shift), where x is pieces that lie side by side in y.
//
// So one pass copies or concatenates, and applies a batch norm, a gate, a sum or an activation.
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

// One operand's values for some rows of a piece.
struct MapRows {
    const Real* data;
    Index step;
    bool varies;  // along a row

    template <bool Varies>
    INLINE Vector at(Index row, Index channel, Index lanes) const {
        return Varies ? load(data + row * step + channel, lanes) : splat(data[row * step]);
    }

    bool is_one_run(Index channels) const { return step == channels * varies; }
};

struct MapBlock {
    MapRows x, gain, shift;
    Runs y;
    bool rounds_product;
};

// The flags tell which operands vary along a row.
template <bool X, bool Gain, bool Shift>
APART void map_block(const MapBlock block, const Rectifier rectified) {
    for (Index row = 0; row < block.y.count; row++)
        each_column(block.y.length, [&](Index at, Index lanes) INLINED {
            const Vector x = block.x.at<X>(row, at, lanes);
            const Vector gain = block.gain.at<Gain>(row, at, lanes);
            const Vector shift = block.shift.at<Shift>(row, at, lanes);
            const Vector value =
                block.rounds_product ? pinned(x * gain) + shift : multiply_add(x, gain, shift);
            store(block.y.data + row * block.y.step + at, rectified(value), lanes);
        });
}

// The rows must be of one sample.
inline void map_piece(const Layer& layer, const Piece& piece, Range rows) {
    static constexpr Real NO_GAIN = 1, NO_SHIFT = -0.0;  // adding +0 would lose a zero's sign
    const Index sample = rows.first / layer.positions, row = rows.first % layer.positions;
    auto from = [&](const Operand& all, Index channel, const Real* absent) {
        const Index at = sample * all.sample_step + row * all.row_step + channel * all.channel_step;
        return MapRows{all.data ? (const Real*)all.data + at : absent, all.row_step,
                       all.channel_step == 1};
    };
    const MapRows x = from(piece.x, 0, nullptr), gain = from(layer.terms[0], piece.first, &NO_GAIN);
    const MapRows shift = from(layer.terms[1], piece.first, &NO_SHIFT);
    const Index pitch = layer.pitch;
    Runs y{(Real*)layer.y + rows.first * pitch + piece.first, rows.count, pitch, piece.channels};
    if (y.length == pitch && x.is_one_run(pitch) && gain.is_one_run(pitch) &&
        shift.is_one_run(pitch))
        y.step = y.length *= std::exchange(y.count, 1);
    const MapBlock block{x, gain, shift, y, layer.rounds_product};
    with_constant<0, 7>(x.varies + 2 * gain.varies + 4 * shift.varies, [&](auto has) {
        map_block<bool(has & 1), bool(has & 2), bool(has & 4)>(block, Rectifier(layer));
    });
    if (follows(layer.activation)) activate(layer.activation, y);
}

inline void map(const Layer& layer) {
    const Index most = max<Index>(16, block_rows(layer.channels));
    share_rows(layer, layer.samples * layer.positions, layer.channels, [&](Range own) {
        for (Index row = own.first, end = row + own.count, count; row < end; row += count) {
            count = min({most, end - row, layer.positions - row % layer.positions});
            for (Index at = 0; at < MOST_PIECES && layer.pieces[at].x.data; at++)
                map_piece(layer, layer.pieces[at], {row, count});
        }
    });
}
