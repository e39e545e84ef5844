// Holding Winograd's forward and backward-data passes to the promise of docs/accuracy.md.
//
// A result stands if its S, the sum of its own terms' magnitudes, is large enough to allow its
// estimated error (growth.h). For each position and block, these steps follow while there is doubt:
// 1. An error that needs no spectrum, against a bound of S from norms alone (weights.h).
// 2. The error that the square's spectrum shows, against that bound.
// 3. One and a half times that error, against the magnitudes of a few large terms.
// 4. The plain sum.
#pragma once

#include "conv/winograd/growth.h"
#include "conv/winograd/plain.h"

namespace winograd {

class Check {
  public:
    // The planes that follow a panel's spectra: the summaries and, if it is frozen, the taps.
    static Index planes(const Plan& plan) {
        return Summariser::planes(plan) + plan.frozen * plan.taps();
    }

    APART Check(const Blocking& cut, const Decomposition& parts, const Spectra& outputs,
                Arena& arena, Ahead& ahead)
        : cut(cut), plan(cut.plan), outputs(outputs), products(parts.products()),
          terms(parts.terms() / parts.target_phases),
          spectra(parts.planes() * cut.plane), summariser(cut, arena),
          around(plan, parts, arena), errors(cut, parts, outputs, around, arena),
          plain(cut, arena, ahead), chunks(arena.take<Chunk>(cut.chunks)),
          unpacked(arena.take(plan.frozen ? 0 : plan.taps() * cut.plane)),
          doubts(arena.take<Index>(plan.tile_at(0).positions())) {}

    template <class Item>
    Item* taps_in(Item* panel) const {
        return panel + spectra + Summariser::planes(plan) * cut.plane;
    }

    // Takes in a panel's source channels from `first` on, of which there are `all`.
    void summarise(Panel taps, FilterPart slab, Index first, Index all, Real* panel) {
        const bool is_last = first + slab.sources == all;
        summariser.add(taps, slab, first, is_last, (Summary*)(panel + spectra));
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
        const Summary* own = (const Summary*)(panel + spectra);
        if (chunk == 0) std::copy_n(own, vectors, filters);
        for (Index v = 0; chunk > 0 && v < vectors; v++) filters[v].add(own[v]);
    }

    // Tells whether the block's results can go out as they are. If not, they go to `sums`.
    APART bool vouches() {
        if (gave_up) return doubt_all(), false;
        Lanes is_fractional{};
        for (Index v = 0; v < vectors; v++) {
            norms[v] = filters[v].weights.norm(plan.source_channels());
            growths[v] = Growth(filters[v], norms[v], cut, terms, around.has_faint());
            is_fractional |= filters[v].is_fractional;
        }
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
    const Index products;        // of a square
    const Index terms, spectra;  // the terms of one sum, and the elements of a panel's spectra
    Summariser summariser;
    Surroundings around;
    Errors errors;
    Plain plain;
    Chunk* const chunks;
    const Element* w;
    Real* const unpacked;  // the taps of one chunk
    Index* const doubts;   // positions
    Index unpacked_chunk, doubt_count, positions;
    bool rounds, gave_up;
    Index vectors;  // of the block
    Summary filters[MOST_VECTORS];
    Vector norms[MOST_VECTORS];
    Growth growths[MOST_VECTORS];

    template <class Test>
    INLINE void list_doubts(Test is_doubtful) {
        Index count = 0;
        for (Index first = 0; first < positions; first += LANES) {
            const Lanes found = is_doubtful(around.from(first), first);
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
        Vector errors{};
        for (Index v = 0; v < vectors; v++) {
            const Vector own = growths[v].ceiling() * norms[v];
            errors = greater(errors, lesser(own, splat(Limits::infinity())));  // NaN is infinite
        }
        const Real error = largest_of<1>(errors)[0] * ROUNDOFF;
        list_doubts([&](const Sizes& at, Index) { return ~(error * at.reach < Real(0.5)); });
    }

    // Steps 1 and 2, for the block's worst filter.
    void doubt_bounds() {
        Bound bound;
        Vector unseen{};
        for (Index v = 0; v < vectors; v++) {
            bound.include(filters[v].weights, norms[v]);
            unseen = greater(unseen, growths[v].unseen());
        }
        auto may_lack = [&](const Sizes& at, Vector needed) INLINED {
            return bound.may_lack(needed * at.reach, at.sum, at.norm, at.spread);
        };
        const Vector share = largest_of<1>(unseen) / PROMISED;
        Lanes found{};
        for (Index first = 0; first < positions && !any(found); first += LANES)
            found = may_lack(around.from(first), share);
        doubt_count = 0;
        if (!any(found)) return;
        errors.measure(norms, growths, vectors);
        list_doubts([&](const Sizes& at, Index first) {
            return may_lack(at, errors.growth_from(first) / PROMISED);
        });
    }

    // Step 2 for each filter, and step 3. A position's row of `sums` holds the S that it lacks.
    // Step 3 costs about half a plain sum, so it stops if it clears too few of a sample.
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

    // Moves the positions that step 3 does not clear to the front, and returns their end.
    APART Index* uncleared(Index* first, Index* end) {
        for (Index chunk = 0; chunk < cut.chunks && first < end; chunk++) {
            plain.rank(chunk, chunks[chunk].part.sources);
            const Real* taps = taps_of(chunk);
            auto is_cleared = [&](Index at) { return plain.probe(at, vectors, taps, chunk); };
            end = std::remove_if(first, end, is_cleared);
        }
        return end;
    }

    template <int Vectors>
    INLINE void doubt_lanes() {
        Vector floors[Vectors], shortfalls[Vectors], of_tap[Vectors], ceiling[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) {
            const Weights& weights = filters[v].weights;
            floors[v] = weights.floor, ceiling[v] = growths[v].ceiling() * norms[v];
            shortfalls[v] = root(weights.shortfall), of_tap[v] = root(weights.tap_shortfall);
        }
        Index kept = 0;
        for (const Index* at = doubts; at < doubts + doubt_count; at++) {
            const Sizes& sizes = around.from(*at & -LANES);
            const Index lane = Sizes::lane(*at & (LANES - 1));
            const Real* error = errors.at(*at);
            const Real unit = sizes.reach[lane] / PROMISED;
            Lanes doubtful{};
            UNROLL for (int v = 0; v < Vectors; v++) {
                const Vector needed = load(error + v * LANES) * unit;
                const Vector lost =
                    lesser(shortfalls[v] * sizes.norm[lane], of_tap[v] * sizes.spread[lane]);
                const Vector least = floors[v] * (sizes.sum[lane] - lost);
                const Lanes lacks = ~((least > needed) | (needed == 0));
                const Vector most = lesser(Real(1.5) * needed, ceiling[v] * unit);
                const Vector or_nan = most + 0 * most;  // no sum can clear an infinite error
                store(plain.sums() + *at * cut.width + v * LANES, lacks ? or_nan : 0);
                doubtful |= lacks;
            }
            doubts[kept] = *at, kept += any(doubtful);
        }
        doubt_count = kept;
    }

    const Real* taps_of(Index chunk) {
        if (plan.frozen) return taps_in(chunks[chunk].panel);
        if (std::exchange(unpacked_chunk, chunk) != chunk)
            cut.filter.read(w, chunks[chunk].part, cut.panel(unpacked));
        return unpacked;
    }
};

}  // namespace winograd
