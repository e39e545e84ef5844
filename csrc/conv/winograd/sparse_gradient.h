// A filter's gradient for channels of x that are mostly zeros, as many are after a ReLU.
//
// Such channels leave the most doubt, and their plain sums are cheap if the zeros are skipped.
#pragma once

#include "conv/tiled/blocking.h"

namespace winograd {

// It serves layers without strides. A tile's dy is laid out like its source, with zeros around it,
// so that each tap pairs a cell of the source with the dy that lies a fixed distance before it.
class SparseGradient {
  public:
    APART SparseGradient(const Blocking& cut, Arena& arena) : cut(cut), plan(cut.plan) {
        const Index* stride = plan.stride;
        const Index cells = plan.source_of(plan.tile_at(0)).positions();
        const bool serves = stride[1] * stride[2] * stride[3] == 1 && cells < INT32_MAX / cut.width;
        most = serves ? cells * 3 / 8 : 0;
        counts = arena.take<Index>(plan.channels);
        lists = arena.take<Cell>(plan.channels * (most + 1));
        padded = arena.take(serves * 2 * cells * cut.width);
        distances = arena.take<Index>(plan.taps());
    }

    void begin_tile(const Box& tile) {
        box = tile, source = plan.source_of(tile), dy = nullptr;
        std::fill_n(counts, plan.channels, UNLISTED);
    }

    // Lists a channel's values that are not zeros. Tells whether they are finite, and few enough.
    APART bool takes(Patch patch, Index channel) {
        Index& known = counts[channel];
        if (known != UNLISTED) return known < most;
        Cell* list = lists + channel * (most + 1);
        Index count = 0;
        for (Index cell = 0, end = source.positions(); cell < end && count < most; cell++) {
            const Real value = patch.data[cell * patch.pitch + channel];
            list[count] = {value, std::int32_t(cell * cut.width)};
            count += value != 0;
        }
        auto is_finite = [](Cell cell) { return cell.value - cell.value == 0; };
        return (known = std::all_of(list, list + count, is_finite) ? count : most) < most;
    }

    // Copies a block of dy, which must be finite.
    template <class Item>
    APART void copy_gradient(const Item* cells, const Index (&steps)[AXES], Index channels) {
        if (!dy) lay_out();
        each_row(box.size, [&](Index n, Index d, Index h) {
            const Item* from = cells + n * steps[0] + d * steps[1] + h * steps[2];
            Real* to = dy + source.position(n, d, h, 0) * cut.width;
            for (Index w = 0; w < box.size[3]; w++, from += steps[3], to += cut.width)
                for (Index at = 0; at < channels; at += LANES) store(to + at, load(from + at));
        });
    }

    // Adds a channel's sums to its row of each plane of taps.
    APART void correlate(Index channel, Real* row, Index targets) const {
        with_constant<1, MOST_VECTORS>(ceil_div(targets, LANES), [&](auto vectors) INLINED {
            for (Index tap = 0; tap < plan.taps(); tap += TOGETHER)
                sum<vectors.value>(lists + channel * (most + 1), counts[channel], tap, row);
        });
    }

  private:
    static constexpr Index UNLISTED = -1, TOGETHER = 3;  // the latter counts taps

    struct Cell {
        Real value;
        std::int32_t offset;  // in dy
    };

    const Blocking& cut;
    const Plan& plan;
    Index most;  // a channel has fewer values than this
    Index *counts, *distances;
    Cell* lists;
    Real *padded, *dy;
    Box box, source;

    APART void lay_out() {
        const Index *kernel = plan.kernel, *gap = plan.dilation;
        Index* distance = distances;
        each_row({kernel[1], kernel[2], kernel[3], 1}, [&](Index d, Index h, Index w) {
            *distance++ = source.position(0, d * gap[1], h * gap[2], w * gap[3]) * cut.width;
        });
        dy = padded + distance[-1];
        std::fill(padded, dy + source.positions() * cut.width, 0);
        if (plan.flip) std::reverse(distances, distance);
    }

    template <int Vectors>
    INLINE void sum(const Cell* list, Index count, Index first, Real* row) const {
        const Index taps = min(TOGETHER, plan.taps() - first);
        const Real* shifted[TOGETHER];
        UNROLL for (Index t = 0; t < TOGETHER; t++)
            shifted[t] = dy - distances[first + min(t, taps - 1)];
        Vector sums[TOGETHER][Vectors] = {};
        for (const Cell* cell = list; cell < list + count; cell++) {
            UNROLL for (Index t = 0; t < TOGETHER; t++) {
                UNROLL for (int v = 0; v < Vectors; v++)
                    sums[t][v] += cell->value * load(shifted[t] + cell->offset + v * LANES);
            }
        }
        auto place = [&](int t) INLINED { return (first + t) * cut.plane; };
        Output::buffer(row, true).put(sums, LANES, place, [&](int t) INLINED { return t < taps; });
    }
};

}  // namespace winograd
