// A filter's gradient for those channels of x that have many zeros, as most have after a ReLU.
//
// Their other values are listed once for each tile. dy is laid out like the tile's source, with
// zeros around it, so each tap pairs a listed value with the dy at a fixed distance before it.
// The terms are added in the dense sum's order, so the result has the same bits.
#pragma once

#include "conv/tiled/blocking.h"

class SparseGradient {
  public:
    // With few filters, listing a value costs more than skipping a zero saves.
    static bool serves(const Task& task) {
        return task.pass == BACKWARD_FILTER && task.phases() == 1 && task.taps() >= 6 &&
               task.channels >= max<Index>(LANES, 8) && task.filters >= 4 * LANES;
    }

    APART SparseGradient(const Blocking& cut, Arena& arena, bool is_allowed)
        : cut(cut), plan(cut.plan) {
        const Box tile = plan.tile_at(0);
        const Index cells = plan.source_of(tile).positions(), taps = plan.taps();
        most = is_allowed && serves(plan) && cells <= UINT16_MAX ? worth_listing(tile) : 0;
        if (!most) return;
        counts = arena.take<Index>(round_up(plan.channels, LANES));
        values = arena.take(plan.channels * (most + 1));
        places = arena.take<Place>(plan.channels * (most + 1));
        padded = arena.take(2 * cells * cut.width);
        distances = arena.take<Index>(round_up(taps, TAPS));
    }

    // Takes in a tile's source.
    APART void list(Patch patch, const Box& tile) {
        box = tile, source = plan.source_of(tile), has_lists = false;
        for (Index first = 0; most && first < plan.channels; first += LANES) {
            count_values(patch, first);
            list_values(patch, {first, min(LANES, plan.channels - first)});
        }
        if (has_lists) lay_out();
    }

    // Takes in a block of dy, whose positions are those of `layout`.
    APART void read_gradient(Patch dy, const Box& layout, Index targets) {
        if (!has_lists) return;
        Vector zeros{};  // a zero of x must not hide an infinity or a NaN
        each_row(box.size, [&](Index n, Index d, Index h) {
            for (Index lane = 0; lane < targets; lane += LANES) {
                const Real* from = dy.data + layout.position(n, d, h, 0) * dy.pitch + lane;
                Real* to = plane(lane) + source.position(n, d, h, 0) * LANES;
                Vector row{};
                for (Index w = 0; w < box.size[3]; w++, from += dy.pitch, to += LANES)
                    store(to, load(from)), row += 0 * load(from);
                zeros += row;
            }
        });
        is_finite = !any(zeros != 0);
    }

    bool takes(Index channel) const { return has_lists && is_finite && counts[channel] >= 0; }

    // Sums a channel's gradient for one vector of the block. `row` is in the first plane of taps.
    APART void correlate(Index channel, Index lane, Real* row, bool adds) const {
        for (Index first = 0; first < plan.taps(); first += TAPS) {
            const Real* shifted[TAPS];
            UNROLL for (Index t = 0; t < TAPS; t++)
                shifted[t] = pinned(plane(lane) - distances[first + t]);
            Vector sums[TAPS][1] = {};
            add_terms(sums, shifted, channel);
            auto place = [&](int t) INLINED { return (first + t) * cut.plane + lane; };
            auto kept = [&](int t) INLINED { return first + t < plan.taps(); };
            Output::buffer(row, adds).put(sums, LANES, place, kept);
        }
    }

  private:
    static constexpr Index TAPS = 9;  // that are summed at a time

    using Bits = std::conditional_t<sizeof(Real) == 4, std::uint32_t, std::uint64_t>;
    using Place = std::uint16_t;  // the number of a cell in the tile's source

    const Blocking& cut;
    const Plan& plan;
    Index most;     // values in a list
    Index* counts;  // of each channel's list, or -1 if it has none
    Index* distances;
    Real* values;   // a list for each channel
    Place* places;  // of those values
    Real* padded;   // a plane for each vector of the block, each behind as many zeros
    Box box, source;
    Index laid_out[AXES] = {};  // the size of tile for which `padded` has its zeros
    bool has_lists = false, is_finite;

    // The loads set the pace, so one of them brings four places.
    INLINE void add_terms(Vector (&sums)[TAPS][1], const Real* (&dy)[TAPS], Index channel) const {
        auto add = [&](Real value, Index cell) INLINED {
            const Index offset = pinned(cell * LANES);
            UNROLL for (Index t = 0; t < TAPS; t++) sums[t][0] += value * load(dy[t] + offset);
        };
        const Real *value = values + channel * (most + 1), *const end = value + counts[channel];
        const Place* cell = places + channel * (most + 1);
        for (; value + 4 <= end; value += 4, cell += 4) {
            std::uint64_t bits;
            Place four[4];
            std::memcpy(&bits, cell, sizeof bits), bits = pinned(bits);
            std::memcpy(four, &bits, sizeof bits);
            UNROLL for (int i = 0; i < 4; i++) add(value[i], four[i]);
        }
        while (value < end) add(*value++, *cell++);
    }

    // With more values than this, the dense sum is quicker.
    Index worth_listing(const Box& tile) const {
        return 0.7 * tile.positions() * plan.taps() / round_up(plan.taps(), TAPS);
    }

    Real* plane(Index lane) const { return padded + (2 * lane + LANES) * source.positions(); }

    // A channel that is not finite has no list, since it would meet the zeros around dy.
    INLINE void count_values(Patch patch, Index first) {
        Lanes found{}, is_wild{};
        for (Index cell = 0, cells = source.positions(); cell < cells; cell++) {
            const Vector x = load(patch.data + cell * patch.pitch + first);
            found -= (Lanes)magnitude(x) != 0, is_wild |= x - x != 0;
        }
        for (Index lane = 0, limit = worth_listing(box); lane < LANES; lane++)
            counts[first + lane] = is_wild[lane] || found[lane] > limit ? -1 : 0;
    }

    // Goes through a few cells at a time, which stay in L1 for all the channels.
    INLINE void list_values(Patch patch, Range channels) {
        constexpr Index FEW = 64;
        const Index cells = source.positions(), end = channels.first + channels.count;
        for (Index first = 0; first < cells; first += FEW)
            for (Index channel = channels.first; channel < end; channel++)
                if (counts[channel] >= 0) extend(channel, patch, {first, min(FEW, cells - first)});
    }

    INLINE void extend(Index channel, Patch patch, Range cells) {
        Real* const own = values + channel * (most + 1);
        Place* const numbers = places + channel * (most + 1);
        const Real* x = patch.data + cells.first * patch.pitch + channel;
        Index count = counts[channel];
        for (Index cell = cells.first; cell < cells.first + cells.count; cell++, x += patch.pitch) {
            Bits bits;  // compared as an integer, as it was counted: tiny floats may be flushed
            std::memcpy(&bits, x, sizeof bits), std::memcpy(own + count, &bits, sizeof bits);
            numbers[count] = cell, count += Bits(bits << 1) != 0;
        }
        counts[channel] = count, has_lists = true;
    }

    // Sets the zeros around dy and each tap's distance, unless the last tile had the same size.
    APART void lay_out() {
        if (std::equal(box.size, box.size + AXES, laid_out)) return;
        std::copy_n(box.size, AXES, laid_out);
        std::fill_n(padded, 2 * source.positions() * cut.width, 0);
        const Index *kernel = plan.kernel, *gap = plan.dilation;
        Index* end = distances;
        each_row({kernel[1], kernel[2], kernel[3], 1}, [&](Index d, Index h, Index w) {
            *end++ = source.position(0, d * gap[1], h * gap[2], w * gap[3]) * LANES;
        });
        if (plan.flip) std::reverse(distances, end);
        std::fill(end, distances + round_up(plan.taps(), TAPS), 0);
    }
};
