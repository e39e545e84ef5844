// Keeping the roundings of Winograd's sums from all going the same way.
//
// They would where products are equal, or are so small beside the sum that they are lost. So each
// channel of the source gains its own share of a weighted sum of all of them, and the filter gets
// the inverse treatment. With two fixed, irregular vectors p and q, and numbers a and b:
//     x' = x + a (p . x) q        w' = w + b (q . w) p        and then x' . w' = x . w
// No products are then equal or tiny, unless the operands are at right angles to those vectors.
// Channels are mixed in groups, within a chunk.
#pragma once

#include "conv/tiled/filter.h"

namespace winograd {

constexpr Index GROUP = 64;  // channels

// A group of fewer channels takes the first entries of p and q.
struct Mixture {
    Real p[GROUP] = {}, q[GROUP] = {};
    Real a[GROUP + 1] = {}, b[GROUP + 1] = {};  // for each number of channels

    constexpr Mixture() {
        double squares = 0, product = 0;
        for (Index at = 0; at < GROUP; at++) {
            p[at] = entry(at, 0.6180339887498949, 0x01186863a8295058);
            q[at] = entry(at, 0.4142135623730951, 0xc6a4a7935bd1e995);
            squares += 1.0 * p[at] * p[at] + 1.0 * q[at] * q[at], product += 1.0 * p[at] * q[at];
            // With this sign of a, the divisor is at least 1. This b undoes a.
            a[at + 1] = (product < 0 ? -2 : 2) / squares;
            b[at + 1] = -a[at + 1] / (1 + a[at + 1] * product);
        }
    }

    // Irrational steps spread the sizes evenly, so that no two nearly cancel. The signs are the
    // bits of an arbitrary number.
    static constexpr Real entry(Index at, double step, std::uint64_t signs) {
        const double steps = (at + 1) * step, size = 1 + (steps - Index(steps));
        return signs >> at & 1 ? size * size : -size * size;
    }
};
constexpr Mixture MIXTURE;

// Mixes a group of channels in four rows, which need not differ. Returns their sums of squares.
INLINE Vector mix_rows(Real* const (&rows)[4], Index channels) {
    Vector sums[4] = {}, squares[4] = {};
    for (Index at = 0; at < channels; at += LANES) {
        const Vector p = load(MIXTURE.p + at);
        UNROLL for (int i = 0; i < 4; i++) sums[i] += p * load(rows[i] + at);
    }
    const Vector all = MIXTURE.a[channels] * sums_of_lanes(sums[0], sums[1], sums[2], sums[3]);
    const Vector shares[] = {from_quads<0>(all, EACH_LANE), from_quads<1>(all, EACH_LANE),
                             from_quads<2>(all, EACH_LANE), from_quads<3>(all, EACH_LANE)};
    auto mix = [&](Index at, Vector q) INLINED {
        Vector values[4];
        UNROLL for (int i = 0; i < 4; i++) values[i] = load(rows[i] + at) + shares[i] * q;
        UNROLL for (int i = 0; i < 4; i++)
            store(rows[i] + at, values[i]), squares[i] += values[i] * values[i];
    };
    Index at = 0;
    for (; at + LANES <= channels; at += LANES) mix(at, load(MIXTURE.q + at));
    if (at < channels) mix(at, load(MIXTURE.q + at, channels - at));
    return sums_of_lanes(squares[0], squares[1], squares[2], squares[3]);
}

// Mixes the filter's taps, whose channels are the rows of a panel.
class FilterMixer {
  public:
    FilterMixer(Index taps, Index width, Arena& arena)
        : taps(taps), shares(arena.take(taps * width)) {}

    // Looks at a group, which must stay in place while its slabs are mixed.
    APART void begin(Panel given, FilterPart part) {
        group = given;
        for (Index tap = 0; tap < taps; tap++)
            for (Index at = 0; at < part.targets; at += LANES) {
                const Real* weights = group.data + tap * group.plane + at;
                Vector sums[4] = {};
                for (Index first = 0; first < part.sources; first += 4)
                    UNROLL for (Index i = 0; i < 4; i++)
                        if (const Index row = first + i; row < part.sources)
                            sums[i] += MIXTURE.q[row] * load(weights + row * group.width);
                const Vector sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
                store(shares + tap * group.width + at, MIXTURE.b[part.sources] * sum);
            }
    }

    // Writes the mixture of the group's channels from `first` on.
    APART void mix(Index first, FilterPart slab, Panel result) const {
        const Index width = group.width;
        for (Index tap = 0; tap < taps; tap++)
            for (Index at = 0; at < slab.targets; at += LANES) {
                const Real* from = group.data + tap * group.plane + first * width + at;
                Real* to = result.data + tap * result.plane + at;
                const Vector share = load(shares + tap * width + at);
                for (Index row = 0; row < slab.sources; row++, from += width, to += width)
                    store(to, load(from) + MIXTURE.p[first + row] * share);
            }
    }

  private:
    const Index taps;
    Real* const shares;  // of p, for each tap and filter
    Panel group;
};

}  // namespace winograd
