// Holding Winograd's forward and backward-data passes to the promise of docs/accuracy.md.
//
// A result stands if its S, the sum of its own terms' magnitudes, is large enough to allow its
// estimated error (errors.h). For each position and block, these steps follow while there is doubt:
// 1. A bound of S from norms alone (weights.h), for the block's worst filter and then for each.
// 2. The magnitudes of a few large terms.
// 3. The plain sum.
#pragma once

#include "conv/winograd/errors.h"
#include "conv/winograd/plain.h"
#include "conv/winograd/summary.h"

namespace winograd {

class Check {
  public:
    // The planes that follow a panel's spectra: its summary and, if it is frozen, the taps.
    static Index planes(const Plan& plan) {
        return Summariser::planes(plan) + plan.frozen * plan.taps();
    }

    APART Check(const Blocking& cut, const Decomposition& parts, const Spectra& inputs,
                const Spectra& outputs, Arena& arena, Ahead& ahead)
        : cut(cut), plan(cut.plan), outputs(outputs), products(parts.products()),
          sum_count(parts.sums()), taps_at((parts.planes() + Summariser::planes(plan)) * cut.plane),
          mixer(plan.taps(), cut.width, arena), summariser(cut, parts, arena),
          around(plan, parts, arena), errors(cut, parts, inputs, around, arena),
          plain(cut, arena, ahead), chunks(arena.take<Chunk>(cut.chunks)),
          unpacked(arena.take(plan.frozen ? 0 : plan.taps() * cut.plane)),
          profile(arena.take(sum_count)), doubts(arena.take<Index>(plan.tile_at(0).positions())) {}

    // Gives the mixed taps of a panel's slab from channel `first` on. Slabs must come in order.
    APART void read_slab(const Element* data, FilterPart part, Index first, Real* panel, Panel to) {
        if (first % GROUP == 0) {
            const FilterPart group = cut.filter.some(part, first, GROUP);
            Real* const place = plan.frozen ? panel + taps_at + first * cut.width : unpacked;
            cut.filter.read(data, group, cut.panel(place));
            summariser.add_taps(cut.panel(place), group, first, panel);
            mixer.begin(cut.panel(place), group);
        }
        mixer.mix(first % GROUP, cut.filter.some(part, first, LANES), to);
    }

    void end_slab(const Term* list, FilterPart part, Index first, Real* panel) {
        summariser.add_spectra(list, part, first, panel);
    }

    void begin_item(const Element* data) { w = data, gave_up = false; }

    // Once a block has cost more than its plain sum, the tile's next blocks go straight to that.
    bool has_given_up() const { return gave_up; }

    void begin_tile(const Element* data, const Box& tile, Range channels) {
        around.begin(tile), errors.begin_tile(tile), plain.begin(data, tile, channels);
        positions = tile.positions();
    }

    template <class Item>
    void add_cells(const Item* cells, const Grid& grid, Index channels) {
        around.add(cells, grid, channels);
    }

    void end_tile() { around.finish(); }

    void add_panel(const Real* panel, FilterPart part, Index chunk) {
        chunks[chunk] = {panel, part}, vectors = ceil_div(part.targets, LANES), unpacked_chunk = -1;
        const Summary* own = summariser.summaries(panel);
        if (chunk == 0) std::copy_n(own, vectors, filters), std::fill_n(profile, sum_count, 0);
        for (Index v = 0; chunk > 0 && v < vectors; v++) filters[v].add(own[v]);
        const Real* other = summariser.profile(panel);
        for (Index sum = 0; sum < sum_count; sum++) profile[sum] = max(profile[sum], other[sum]);
    }

    // This must come before the products at a point.
    void mix(Index chunk, Index point) {
        errors.mix(chunk, point, chunks[chunk].part.sources);
    }

    // Tells whether the block's results can go out as they are. If not, they go to `sums`.
    APART bool vouches() {
        if (gave_up) return doubt_all(), false;
        estimate_errors();
        Lanes is_fractional{};
        for (Index v = 0; v < vectors; v++) is_fractional |= filters[v].is_fractional;
        rounds = !any(is_fractional) && plain.is_whole();
        if (rounds) return doubt_rounding(), false;
        doubt_bounds();
        if (doubt_count) look_closer(), gave_up = costs_more_than_it_saves();
        return doubt_count == 0;
    }

    bool keeps_some() const { return doubt_count < positions; }
    Patch sums() const { return {plain.sums(), cut.width}; }

    APART void mend() {
        for (Index row = 0; rounds && row < positions * cut.width; row += cut.width)
            for (Index at = row; at < row + vectors * LANES; at += LANES)
                store(plain.sums() + at, nearest_whole(load(plain.sums() + at)));
        for (Index chunk = 0; chunk < cut.chunks && doubt_count; chunk++)
            plain.convolve(doubts, doubt_count, taps_of(chunk), chunks[chunk].part, chunk);
    }

  private:
    struct Chunk {
        const Real* panel;
        FilterPart part;
    };

    const Blocking& cut;
    const Plan& plan;
    const Spectra& outputs;
    const Index products, sum_count;  // of a square
    const Index taps_at;              // in a frozen panel
    FilterMixer mixer;
    Summariser summariser;
    Surroundings around;
    Errors errors;
    Plain plain;
    Chunk* const chunks;
    const Element* w;
    Real* const unpacked;  // the taps of one chunk
    Real* const profile;   // of all chunks
    Index* const doubts;   // positions
    Index unpacked_chunk, doubt_count, positions;
    bool rounds, gave_up;
    Index vectors;  // of the block
    Summary filters[MOST_VECTORS];
    Vector scales[MOST_VECTORS];

    APART void estimate_errors() {
        Vector whole{};
        for (Index v = 0; v < vectors; v++) {
            scales[v] = filters[v].scale(plan.taps());
            const Vector share = filters[v].norm(plan.taps() * plan.source_channels()) / scales[v];
            whole = greater(scales[v] == 0 ? 0 : share * share, whole);
        }
        errors.estimate(profile, largest_of<1>(whole)[0]);
    }

    template <class Test>
    INLINE void list_doubts(Test is_doubtful) {
        Index count = 0;
        for (Index first = 0; first < positions; first += LANES) {
            const Lanes found = is_doubtful(first);
            for (Index at = 0; any(found) && at < min(LANES, positions - first); at++)
                doubts[count] = first + at, count -= found[Sizes::lane(at)];
        }
        doubt_count = count;
    }

    // Counts in plain sums of one position. Loading the filter takes as long as two more squares.
    bool costs_more_than_it_saves() {
        const double each = Direct<false>::products(plan);
        const double probes = plain.take_cost() / (each * plan.source_channels() * vectors);
        const double saved = positions - (outputs.squares.positions() + 2) * products / each;
        return doubt_count + probes > max(saved, positions / 8.0);
    }

    void doubt_all() {
        for (doubt_count = 0; doubt_count < positions; doubt_count++)
            doubts[doubt_count] = doubt_count;
    }

    // Whole operands have whole results. Rounding finds those, if the error is under a half.
    void doubt_rounding() {
        Vector worst{};
        for (Index v = 0; v < vectors; v++)  // a NaN counts as infinite
            worst = greater(worst, lesser(scales[v], splat(Limits::infinity())));
        const Real unit = largest_of<1>(worst)[0] * Roundings::WORST * ROUNDOFF;
        list_doubts([&](Index first) { return ~(unit * errors.from(first) < Real(0.5)); });
    }

    // Step 1, for the block's worst filter.
    void doubt_bounds() {
        Bound bound;
        for (Index v = 0; v < vectors; v++) bound.include(filters[v].weights, scales[v]);
        list_doubts([&](Index first) {
            const Sizes& at = around.from(first);
            return bound.may_lack(errors.from(first) / PROMISED, at.sum, at.norm, at.spread);
        });
    }

    // Step 1 for each filter, and step 2. A position's row of `sums` holds the S that it lacks.
    // Step 2 may cost half a plain sum, so it stops if it clears too few of a sample.
    APART void look_closer() {
        constexpr Index SAMPLE = 16;
        with_constant<1, MOST_VECTORS>(vectors, [&](auto count) INLINED {
            doubt_lanes<count.value>();
        });
        // A few plain sums cost less than ranking the cells' channels.
        if (2 * doubt_count * plan.taps() * cut.blocks < positions) return;
        const Index tried = doubt_count > 3 * SAMPLE ? SAMPLE : 0;
        Index* const rest = doubts + tried;
        for (Index at = 0; at < tried; at++)
            std::swap(doubts[at], doubts[at * doubt_count / tried]);
        Index* const kept = uncleared(doubts, rest);
        Index* end = doubts + doubt_count;
        if (2 * (kept - doubts) <= tried) end = uncleared(rest, end);
        doubt_count = kept - doubts + (end - rest);
        std::memmove(kept, rest, (end - rest) * sizeof(Index));
    }

    // Moves the positions that step 2 does not clear to the front, and returns their end.
    APART Index* uncleared(Index* first, Index* end) {
        for (Index chunk = 0; chunk < cut.chunks && first < end; chunk++) {
            plain.rank(chunk, chunks[chunk].part.sources);
            with_constant<1, MOST_VECTORS>(vectors, [&](auto count) INLINED {
                end = plain.probe<count.value>(first, end, taps_of(chunk), chunk);
            });
        }
        return end;
    }

    template <int Vectors>
    INLINE void doubt_lanes() {
        Vector floors[Vectors], shortfalls[Vectors], of_tap[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) {
            const Weights& weights = filters[v].weights;
            floors[v] = weights.floor;
            shortfalls[v] = root(weights.shortfall), of_tap[v] = root(weights.tap_shortfall);
        }
        Index kept = 0;
        for (const Index* at = doubts; at < doubts + doubt_count; at++) {
            const Sizes& sizes = around.from(*at & -LANES);
            const Index lane = Sizes::lane(*at & (LANES - 1));
            const Real unit = errors.at(*at) / PROMISED;
            Lanes doubtful{};
            UNROLL for (int v = 0; v < Vectors; v++) {
                const Vector needed = scales[v] * unit;
                const Vector lost =
                    lesser(shortfalls[v] * sizes.norm[lane], of_tap[v] * sizes.spread[lane]);
                const Vector least = floors[v] * (sizes.sum[lane] - lost);
                const Lanes lacks = ~((least > needed) | (needed == 0));
                const Vector or_nan = needed + 0 * needed;  // no sum can clear an infinite error
                store(plain.sums() + *at * cut.width + v * LANES, lacks ? or_nan : 0);
                doubtful |= lacks;
            }
            doubts[kept] = *at, kept += any(doubtful);
        }
        doubt_count = kept;
    }

    const Real* taps_of(Index chunk) {
        if (plan.frozen) return chunks[chunk].panel + taps_at;
        if (std::exchange(unpacked_chunk, chunk) != chunk)
            cut.filter.read(w, chunks[chunk].part, cut.panel(unpacked));
        return unpacked;
    }
};

}  // namespace winograd
