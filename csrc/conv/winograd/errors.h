// The estimate of the error at each position of a tile, for one block of filters.
//
// A point of a square's spectrum errs in proportion to the norms that source and filter have at
// that point. The last transform carries those errors to the results. The source's own transform
// errs in proportion to its cells instead, even where they cancel: that is a position's `reach`.
#pragma once

#include "conv/winograd/roundings.h"
#include "conv/winograd/surroundings.h"

namespace winograd {

class Errors {
  public:
    APART Errors(const Blocking& cut, const Decomposition& parts, const Spectra& inputs,
                 const Surroundings& around, Arena& arena)
        : parts(parts), inputs(inputs), around(around), chunk(cut.chunk),
          plane(round_up(inputs.squares.positions(), LANES) + LANES),
          squares(arena.take(plane, parts.points)), variances(arena.take(plane, parts.square())),
          place_of(arena.take<Index>(cut.plan.tile_at(0).positions() + LANES)),
          errors(arena.take(cut.plan.tile_at(0).positions() + LANES)) {}

    APART void begin_tile(const Box& tile) {
        if (!std::equal(tile.size, tile.size + AXES, box.size)) box = tile, map();
        count = inputs.squares.positions(), mixed = 0, has_pieces = false;
        std::fill_n(squares, plane * parts.points, 0);
    }

    // Mixes and measures the source's spectra at one point, unless that has been done. They have a
    // row of channels for each square.
    INLINE void mix(Index chunk_number, Index point, Index channels) {
        if (chunk_number * parts.points + point < mixed) return;
        for (Index at = 0; at < channels; at += GROUP)
            mix_group(point, chunk_number * chunk + at, min(GROUP, channels - at));
        mixed++;
    }

    // Takes the worst of the block's filters (summary.h): the profile, and the squared norm of all
    // taps over the squared scale.
    APART void estimate(const Real* profile, Real whole) {
        if (!std::exchange(has_pieces, true)) add_pieces();
        for (Index phase = 0; phase < parts.target_phases; phase++)
            carry(profile + phase * parts.points, variances + phase * cells() * plane);
        for (Index first = 0; first < box.positions(); first += LANES) {
            Vector variance;
            UNROLL for (Index lane = 0; lane < LANES; lane++)
                variance[lane] = variances[place_of[first + Sizes::position(lane)]];
            variance += Roundings::OF_SOURCE * whole * around.from(first).reach;
            store(errors + first, root(Roundings::EACH * variance));
        }
    }

    // These two return errors in roundoffs of a filter's scale. Lanes are in the order of Sizes.
    Vector from(Index first) const { return load(errors + first); }
    Real at(Index position) const {
        return errors[(position & -LANES) + Sizes::lane(position & (LANES - 1))];
    }

  private:
    const Decomposition& parts;
    const Spectra& inputs;
    const Surroundings& around;
    const Index chunk;
    const Index plane;      // it has a number for each square of the source
    Real* const squares;    // of the spectra, over the channels: a plane for each point
    Real* const variances;  // a plane for each result of a square, in each phase of the target
    Index* const place_of;  // each position's variance
    Real* const errors;
    Box box{};    // only its size counts
    Index count;  // of the source's squares
    Index mixed;  // points, of all chunks
    bool has_pieces;

    Index cells() const { return parts.axes[2].cells * parts.axes[3].cells; }

    APART void mix_group(Index point, Index channel, Index channels) {
        Real* const sums = squares + point * plane;
        const Index pitch = inputs.pitch, rows = count;
        for (Index phase = 0; phase < parts.source_phases; phase++) {
            Real* row = inputs.data + (phase * parts.points + point) * inputs.plane + channel;
            Real* const last = row + (rows - 1) * pitch;
            for (Index at = 0; at < rows; at += 4, row += 4 * pitch) {
                auto later = [&](int i) INLINED { return min(row + i * pitch, last); };
                const Vector own = mix_rows({row, later(1), later(2), later(3)}, channels);
                *(Quad*)(sums + at) += Quad{own[0], own[1], own[2], own[3]};
            }
        }
    }

    // Adds to each square of the source the later ones that its sums also read.
    APART void add_pieces() {
        Index step = 1;
        for (int axis = AXES - 1; axis > 0; step *= inputs.squares.size[axis--]) {
            const Index pieces = parts.axes[axis].pieces;
            const Index shift = step * parts.axes[axis].source.lattices;
            for (Index point = 0; point < parts.points && pieces > 1; point++)
                for (Index first = 0; first < count - (pieces - 1) * shift; first += LANES) {
                    Real* const place = squares + point * plane + first;
                    Vector sum{};
                    for (Index piece = 0; piece < pieces; piece++)
                        sum += load(place + piece * shift);
                    store(place, sum);
                }
        }
    }

    APART void map() {
        std::fill_n(place_of + box.positions(), LANES, 0);
        const Spacing &deep = parts.axes[1].target, &high = parts.axes[2].target;
        const Spacing& wide = parts.axes[3].target;
        // The first row's places serve every row, which adds those of its own start.
        for (Index w = 0; w < box.size[3]; w++) {
            const Index result = wide.phase_of(w) * cells() + wide.cell_of(w);
            place_of[w] = result * plane + wide.square_of(w);
        }
        Index* place = place_of;
        each_row(box.size, [&](Index n, Index d, Index h) {
            const Index phase = (deep.phase_of(d) * high.phases + high.phase_of(h)) * wide.phases;
            const Index start = (phase * cells() + high.cell_of(h) * wide.cells) * plane +
                                inputs.squares.position(n, deep.square_of(d), high.square_of(h), 0);
            for (Index w = 0; w < box.size[3]; w++) *place++ = start + place_of[w];
        });
    }

    // Goes from the points' variances to those of the results, along the rows and then down.
    APART void carry(const Real* profile, Real* results) const {
        const Axis &high = parts.axes[2], &wide = parts.axes[3];
        for (Index first = 0; first < count; first += LANES) {
            Vector points[MOST_POINTS], halfway[MOST_POINTS][MOST_POINTS];
            for (Index i = 0, point = 0; i < high.points; i++) {
                for (Index j = 0; j < wide.points; j++, point++)
                    points[j] = profile[point] * load(squares + point * plane + first);
                carry_line(wide, points, (Real*)&halfway[0][i], MOST_POINTS * LANES);
            }
            for (Index j = 0; j < wide.cells; j++)
                carry_line(high, halfway[j], results + j * plane + first, wide.cells * plane);
        }
    }

    static INLINE void carry_line(const Axis& axis, const Vector* points, Real* cells, Index step) {
        with_constant<2, 6, 2>(axis.cells, [&](auto most) INLINED {
            Vector sums[most.value] = {};
            for (Index point = 0; point < axis.points; point++)
                UNROLL for (int i = 0; i < most.value; i++)
                    sums[i] += axis.transforms->gains.in_result[point][i] * points[point];
            UNROLL for (int i = 0; i < most.value; i++)
                if (i < axis.cells) store(cells + i * step, sums[i]);
        });
    }
};

}  // namespace winograd
