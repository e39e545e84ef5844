// Keeping the roundings of Winograd's sums from all going the same way.
//
// They would where terms are equal, or are so small beside the sum that they are lost. So the
// channels of both operands are reflected in one fixed, irregular direction. Like any rotation,
// that leaves a sum of products as it was. But each channel gains its own share of all the others,
// so that no terms are equal, and none are tiny. Channels are reflected in groups, within a chunk.
#pragma once

#include "conv/tiled/filter.h"

namespace winograd {

constexpr Index GROUP = 64;  // channels

// The direction. A group of fewer channels takes its first entries.
struct Direction {
    Real entries[GROUP] = {};
    Real factors[GROUP + 1] = {};  // for each number of channels, 2 over its squared length

    // Steps of the golden ratio spread the sizes evenly, so that no two nearly cancel.
    constexpr Direction() {
        double squares = 0;
        for (Index at = 0; at < GROUP; at++) {
            const double steps = (at + 1) * 0.6180339887498949, size = 1 + (steps - Index(steps));
            entries[at] = size * size * (0x9e3779b97f4a7c15 >> at & 1 ? 1 : -1);
            squares += 1.0 * entries[at] * entries[at], factors[at + 1] = 2 / squares;
        }
    }
};
constexpr Direction DIRECTION;

// Reflects a group of channels in four rows, which need not differ. Returns their sums of squares.
INLINE Vector reflect_rows(Real* const (&rows)[4], Index channels) {
    Vector along[4] = {}, squares[4] = {};
    for (Index at = 0; at < channels; at += LANES) {
        const Vector entries = load(DIRECTION.entries + at);
        UNROLL for (int i = 0; i < 4; i++) {
            const Vector values = pinned(load(rows[i] + at));
            along[i] += entries * values, squares[i] += values * values;
        }
    }
    const Vector all =
        DIRECTION.factors[channels] * sums_of_lanes(along[0], along[1], along[2], along[3]);
    const Vector shares[] = {from_quads<0>(all, EACH_LANE), from_quads<1>(all, EACH_LANE),
                             from_quads<2>(all, EACH_LANE), from_quads<3>(all, EACH_LANE)};
    for (Index at = 0; at < channels; at += LANES) {
        const Vector entries = load(DIRECTION.entries + at);
        Vector values[4];
        UNROLL for (int i = 0; i < 4; i++) values[i] = load(rows[i] + at) - shares[i] * entries;
        UNROLL for (int i = 0; i < 4; i++) store(rows[i] + at, values[i]);
    }
    return sums_of_lanes(squares[0], squares[1], squares[2], squares[3]);
}

// Reflects the filter's taps, whose channels are the rows of a panel.
class FilterMirror {
  public:
    FilterMirror(Index taps, Index width, Arena& arena)
        : taps(taps), shares(arena.take(taps * width)) {}

    // Looks at a group, which must stay in place while its slabs are reflected.
    APART void begin(Panel given, FilterPart part) {
        group = given;
        for (Index tap = 0; tap < taps; tap++)
            for (Index at = 0; at < part.targets; at += LANES) {
                const Real* weights = group.data + tap * group.plane + at;
                Vector along[4] = {};
                for (Index first = 0; first < part.sources; first += 4)
                    UNROLL for (Index i = 0; i < 4; i++)
                        if (const Index row = first + i; row < part.sources)
                            along[i] += DIRECTION.entries[row] * load(weights + row * group.width);
                const Vector sum = (along[0] + along[1]) + (along[2] + along[3]);
                store(shares + tap * group.width + at, DIRECTION.factors[part.sources] * sum);
            }
    }

    // Writes the reflection of the group's channels from `first` on.
    APART void reflect(Index first, FilterPart slab, Panel result) const {
        const Index width = group.width;
        for (Index tap = 0; tap < taps; tap++)
            for (Index at = 0; at < slab.targets; at += LANES) {
                const Real* from = group.data + tap * group.plane + first * width + at;
                Real* to = result.data + tap * result.plane + at;
                const Vector share = load(shares + tap * width + at);
                for (Index row = 0; row < slab.sources; row++, from += width, to += width)
                    store(to, load(from) - DIRECTION.entries[first + row] * share);
            }
    }

  private:
    const Index taps;
    Real* const shares;  // of the direction, for each tap and filter
    Panel group;
};

}  // namespace winograd
