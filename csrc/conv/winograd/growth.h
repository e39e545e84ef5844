// The estimate of a Winograd result's error, in roundoffs of its filter's norm times its reach.
//
// Each addition rounds in proportion to the sum so far. At worst, when filter and source are
// *coherent*, that sum is the product of their norms. In most data it is many times less, which a
// square's spectrum shows. But a sum that rises and falls again leaves no trace there, so no
// estimate is less than the error of such a sum. That error is small while roundings average out.
// Where they may all go the same way, because terms are alike or are lost, it nears the ceiling.
// The numbers cover the worst errors that were found on data made to provoke them.
#pragma once

#include "conv/winograd/summary.h"
#include "conv/winograd/surroundings.h"

namespace winograd {

// The channels of each term that are summed in registers at a time. Short sums err less.
INLINE Index run_of(const Blocking& cut, Index terms) {
    return min<Index>(cut.chunk, terms > 2 ? LONGEST_RUN / 2 : LONGEST_RUN);
}

// For a vector of filters.
class Growth {
  public:
    Growth() = default;

    // A point of a spectrum sums `terms` terms of the decomposition, run by run.
    APART Growth(const Summary& filters, Vector norm, const Blocking& cut, Index terms,
                 bool has_faint)
        : most(root(Real(terms))) {
        const Index run = run_of(cut, terms);
        const Real length = run * terms + cut.chunks * ceil_div(cut.chunk, run);
        auto relative = [&](Vector size) { return norm == 0 ? 0 : size / norm; };
        slope = TRANSFORMS + min(length, 8 * root(length));
        top = ALIGNED * (TRANSFORMS + length) * most;
        // The source's signs may make any run's sum rise and fall.
        least = root(most) * at_least(32 * relative(norm_of(filters.heaviest, norm)), 10);
        // With a source of one sign, the weights' signs may do so from run to run of a chunk, or
        // else from one chunk or term to the next.
        least = greater(least, Real(3.6) * most * (relative(filters.recoil) - 1));
        const Lanes drifts = filters.drifts > Real(0.36) * cut.chunk * filters.all_squares;
        if (terms * cut.chunks > 1) least = drifts ? at_least(least, slope * most) : least;
        least = has_faint ? splat(top) : at_most(least + 6 * most * filters.alike, top);
    }

    // A coherence that is NaN counts as the greatest.
    INLINE Vector at(Vector coherence) const {
        return greater(least, lesser(slope * coherence, splat(top)));
    }

    // Before the spectrum is looked at: a sum that does not fall again errs nearly twice as much.
    INLINE Vector unseen() const {
        return greater(at(splat(most / 2)), at_most(Real(1.75) * least, top));
    }

    // Every addition errs in full and the same way, and the taps line up with the transform.
    Real ceiling() const { return top; }

  private:
    static constexpr Real TRANSFORMS = 14;  // they round as much as so many additions
    // Norms take a filter's taps, and a square's cells, as unrelated. Where they line up with a
    // transform, a point of the spectrum is up to this many times as large as the norms suggest.
    static constexpr Real ALIGNED = 8;

    Vector least;
    Real slope, top, most;  // the last is the greatest coherence of unrelated taps and cells
};

// The errors that the spectra of a tile's squares show, for one block of filters.
class Errors {
  public:
    APART Errors(const Blocking& cut, const Decomposition& parts, const Spectra& outputs,
                 const Surroundings& around, Arena& arena)
        : parts(parts), outputs(outputs), around(around), width(cut.width),
          square_of(arena.take<Index>(cut.plan.tile_at(0).positions() + LANES)),
          squares(arena.take<Square>(count_squares())),
          found(arena.take(count_squares() * width + TOGETHER * LANES)) {}

    void begin_tile(const Box& tile) { box = tile, is_mapped = false; }

    // The spectra have been summed for filters of so many vectors.
    APART void measure(const Vector* norms, const Growth* growths, Index vectors) {
        if (!std::exchange(is_mapped, true)) map();
        const Index size = outputs.squares.positions() * width;
        for (Index phase = 0; phase < parts.target_phases; phase++)
            for (Index at = 0; at < size; at += TOGETHER * LANES)
                add_points(outputs.data + phase * parts.points * outputs.plane + at,
                           found + phase * size + at);
        for (Index number = 0, count = count_squares(); number < count; number++) {
            Vector worst{};
            for (Index v = 0; v < vectors; v++) {
                Real* place = found + number * width + v * LANES;
                const Vector most = norms[v] * squares[number].reach();
                const Vector growth = growths[v].at((root(load(place)) + TINY) / most);
                store(place, growth * norms[v]);
                worst = greater(worst, norms[v] == 0 ? 0 : growth);
            }
            squares[number].growth = largest_of<1>(worst)[0];
        }
    }

    // Returns the error at a position for each filter, in roundoffs of its reach.
    INLINE const Real* at(Index position) const { return found + square_of[position] * width; }

    // Returns the worst filter's growth at the positions from `first` on, in the order of Sizes.
    INLINE Vector growth_from(Index first) const {
        Vector growth;
        UNROLL for (Index lane = 0; lane < LANES; lane++)
            growth[lane] = squares[square_of[first + Sizes::position(lane)]].growth;
        return growth;
    }

  private:
    static constexpr Index TOGETHER = 4;  // vectors. The last few may reach into the next plane

    struct Square {
        Real least = Limits::max(), most = 0;  // of its positions' reaches
        Real growth;                           // of its worst filter

        // A large cell at its edge reaches few results, and must not hide the others' coherence.
        Real reach() const { return min(most, 4 * least); }
    };

    const Decomposition& parts;
    const Spectra& outputs;
    const Surroundings& around;
    const Index width;
    Index* const square_of;
    Square* const squares;  // for each phase of the target
    Real* const found;      // a row for each square
    Box box;
    bool is_mapped;

    Index count_squares() const { return outputs.squares.positions() * parts.target_phases; }

    APART void map() {
        const Index count = outputs.squares.positions();
        std::fill_n(squares, count_squares(), Square{});
        std::fill_n(square_of + box.positions(), LANES, 0);
        const Spacing &deep = parts.axes[1].target, &high = parts.axes[2].target;
        const Spacing& wide = parts.axes[3].target;
        // The first row's numbers serve every row, which adds those of its own start.
        for (Index w = 0; w < box.size[3]; w++)
            square_of[w] = wide.phase_of(w) * count + wide.square_of(w);
        Index position = 0;
        each_row(box.size, [&](Index n, Index d, Index h) {
            const Index phase = (deep.phase_of(d) * high.phases + high.phase_of(h)) * wide.phases;
            const Index row = outputs.squares.position(n, deep.square_of(d), high.square_of(h), 0);
            for (Index w = 0; w < box.size[3]; w++, position++) {
                square_of[position] = phase * count + row + square_of[w];
                Square& square = squares[square_of[position]];
                square.least = min(square.least, around.reach(position));
                square.most = max(square.most, around.reach(position));
            }
        });
    }

    // Sums the squares of the points, each weighted by the most that it counts for in a result.
    INLINE void add_points(const Real* point, Real* sums) const {
        const Axis &high = parts.axes[2], &wide = parts.axes[3];
        const Real* down = high.transforms->gains.of_point;
        const Real* across = wide.transforms->gains.of_point;
        Vector totals[TOGETHER] = {};
        for (Index i = 0; i < high.points; i++)
            for (Index j = 0; j < wide.points; j++, point += outputs.plane) {
                const Real gain = down[i] * across[j];
                UNROLL for (Index v = 0; v < TOGETHER; v++) {
                    const Vector value = pinned(load(point + v * LANES));
                    totals[v] += gain * value * value;
                }
            }
        UNROLL for (Index v = 0; v < TOGETHER; v++) store(sums + v * LANES, totals[v]);
    }
};

}  // namespace winograd
