// Plain sums, for those parts of a tile that Winograd's checks cannot vouch for.
#pragma once

#include "conv/direct.h"
#include "conv/winograd/weights.h"

namespace winograd {

// A tile's source is copied only when the first such part needs it.
class Plain : Direct<false> {
  public:
    Plain(const Blocking& cut, Arena& arena, Ahead& ahead)
        : Direct(cut, arena, ahead, 0, PROBE_ELEMENTS * cut.chunks),
          places(arena.take<Place>(plan.pass == BACKWARD_FILTER ? 0 : tile_positions())),
          chosen(arena.take<Row>(plan.pass == BACKWARD_FILTER ? 0 : tile_positions())) {}

    // A row of `cut.width` for each position of the tile.
    Real* sums() const { return values.data; }

    void begin(const Element* data, const Box& tile, Range channels) {
        array = data, sources = channels, is_read = false, ranked = 0, whole = UNKNOWN;
        set_box(tile);
    }

    // Tells whether the source's finite values are all whole.
    APART bool is_whole() {
        if (whole != UNKNOWN) return whole;
        read();
        Lanes found{};
        for (Index cell = 0; cell < source.positions() && !any(found); cell++)
            found = channels_of(cell, {0, sources.count}).fractions();
        return whole = !any(found);
    }

    // Subtracts a few large terms' magnitudes from the sums of some positions, tap by tap. Moves
    // those that still have a sum above 0, or a NaN, to the front, and returns their end.
    template <int Vectors>
    APART Index* probe(Index* first, Index* end, const Real* taps, Index chunk) {
        const Index each = ceil_div(plan.taps(), phase_count);
        const Index steps = min(ROUNDS * each, ceil_div(each * cut.chunk, 2 * PROBE_COST));
        for (Index step = 0; step < steps && first < end; step++) {
            cost += (end - first) * Vectors * PROBE_COST;
            end = probe_tap<Vectors>(first, end, taps, chunk, step);
        }
        return end;
    }

    // Returns what the probes have cost since the last call, in terms of one vector's plain sum.
    Index take_cost() { return std::exchange(cost, 0); }

    // Finds each cell's large channels in a chunk, which must be the first or follow the last.
    APART void rank(Index chunk, Index count) {
        if (chunk < ranked) return;
        read(), ranked++;
        Lanes numbers;
        for (Index lane = 0; lane < LANES; lane++) numbers[lane] = lane;
        for (Index cell = 0; cell < source.positions(); cell++) {
            // A channel's number takes the place of its value's last bits.
            Lanes number = numbers;
            Vector best[ROUNDS] = {};
            channels_of(cell, {chunk * cut.chunk, count}).each([&](Vector x) INLINED {
                Vector key = (Vector)((Lanes)magnitude(x) & ~NUMBER | number);
                UNROLL for (Vector& held : best)
                    key = lesser(key, std::exchange(held, greater(held, key)));
                number += LANES;
            });
            Probes* probes = (Probes*)(patch.data + cell * patch.pitch + probes_at(chunk));
            UNROLL for (int round = 0; round < ROUNDS; round++) {
                const Lanes keys = (Lanes)largest_of<PROBES>(best[round]), sizes = keys & ~NUMBER;
                const Lanes rows = (keys & NUMBER & (sizes != 0)) * Lane(cut.width);
                std::memcpy(probes[round].size, &sizes, sizeof probes->size);
                std::memcpy(probes[round].row, &rows, sizeof probes->row);
            }
        }
    }

    // Sums one chunk's terms at some positions.
    APART void convolve(const Index* positions, Index count, const Real* taps, FilterPart part,
                        Index chunk) {
        read();
        for (const Phase* phase = phases; phase < phases + phase_count; phase++) {
            Row* row = chosen;
            for (const Index* at = positions; at < positions + count; at++)
                if (places[*at].phase == phase) *row++ = {places[*at].start, *at * cut.width};
            if (row == chosen) continue;
            multiply<false>(
                {patch.data + chunk * cut.chunk, taps, Output::buffer(sums(), chunk > 0), chosen,
                 row - chosen, phase->taps, phase->tap_count, part.sources, 1, cut.width,
                 round_up(part.targets, LANES)},
                ahead);
        }
    }

    void read_gradient(const Element* dy, Range channels) {
        read(), Direct::read_gradient(dy, channels);
    }

    // Adds the tile's share of the gradient to `taps`, for the chunk's channels that are doubted.
    APART void correlate(const bool* is_doubted, Real* taps, FilterPart part, Index chunk) {
        correlate_some(taps, part, chunk, true, [&](Index channel) { return is_doubted[channel]; });
    }

  private:
    using Lane = std::conditional_t<SINGLE, std::int32_t, std::int64_t>;
    static constexpr int PROBES = min<Index>(8, LANES), ROUNDS = 2, UNKNOWN = -1;
    static constexpr Index PROBE_COST = 20;  // one tap's probes take as long as so many terms
    static constexpr Lane NUMBER = 1023;  // no chunk has more channels

    // A cell's large channels in one chunk: the largest in each lane, and in a second round the
    // next largest. They follow its channels.
    struct __attribute__((may_alias)) Probes {
        Real size[PROBES];
        Lane row[PROBES];  // in a plane of taps
    };
    static constexpr Index ROUND_ELEMENTS = sizeof(Probes) / sizeof(Real);
    static constexpr Index PROBE_ELEMENTS = ROUNDS * ROUND_ELEMENTS;

    // Where a position's window starts in the patch, and which taps reach it.
    struct Place {
        Index start;
        const Phase* phase;
    };

    Place* const places;
    Row* const chosen;
    const Element* array;
    Range sources;
    bool is_read;
    Index ranked;    // chunks
    Index cost = 0;  // of the probes
    int whole;

    Index tile_positions() const { return plan.tile_at(0).positions(); }

    Index probes_at(Index chunk) const {
        return round_up(sources.count, LANES) + chunk * PROBE_ELEMENTS;
    }

    // The middle tap goes first: it reads no padding, and its weights tend to be the largest.
    template <int Vectors>
    INLINE Index* probe_tap(Index* first, Index* end, const Real* taps, Index chunk, Index step) {
        const Index width = cut.width;
        Real* const lacks = sums();
        const Phase* phase = nullptr;
        const Real *cells = nullptr, *weights = nullptr;
        Index* kept = first;
        for (const Index* at = first; at < end; at++) {
            const Index position = *at;
            const Place place = places[position];
            if (std::exchange(phase, place.phase) != place.phase) {
                const Index count = phase->tap_count;
                cells = nullptr;
                if (step < ROUNDS * count) {
                    const Segment& tap = phase->taps[(count / 2 + step) % count];
                    cells = patch.data + tap.a + probes_at(chunk) + step / count * ROUND_ELEMENTS;
                    weights = taps + tap.b;
                }
            }
            *kept = position;
            kept += !cells || subtract<Vectors>(*(const Probes*)(cells + place.start), weights,
                                                lacks + position * width);
        }
        return kept;
    }

    template <int Vectors>
    static INLINE bool subtract(const Probes& probes, const Real* weights, Real* lack) {
        Vector found[Vectors] = {};
        UNROLL for (int p = 0; p < PROBES; p++)
            UNROLL for (int v = 0; v < Vectors; v++)
                found[v] += probes.size[p] * magnitude(load(weights + probes.row[p] + v * LANES));
        Lanes remains{};
        UNROLL for (int v = 0; v < Vectors; v++) {
            const Vector left = load(lack + v * LANES) - found[v];
            store(lack + v * LANES, left), remains |= ~(left <= 0);
        }
        return any(remains);
    }

    Line<Real> channels_of(Index cell, Range channels) const {
        const Real* first = patch.data + cell * patch.pitch + channels.first;
        return {first, ceil_div(channels.count, LANES), LANES};
    }

    INLINE void read() {
        if (!std::exchange(is_read, true)) copy_and_list();
    }

    APART void copy_and_list() {
        cut.source.read(array, source, sources, patch = copy);
        list_tile();
        if (plan.pass == BACKWARD_FILTER) return;
        for (const Phase* phase = phases; phase < phases + phase_count; phase++)
            for (const Row* row = phase->rows; row < phase->rows + phase->row_count; row++)
                places[row->c / cut.width] = {row->a, phase};
    }
};

}  // namespace winograd
