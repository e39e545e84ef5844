// What Winograd's check knows about the filters. It is gathered as a panel is packed, and the
// panel holds it: a Summary for each vector of filters, and then the panel's profile.
//
// The profile has a number for each sum of a square's spectrum. It is the worst filter's squared
// spectrum, times the roundings that it goes through, over that filter's squared scale.
#pragma once

#include "conv/winograd/roundings.h"
#include "conv/winograd/weights.h"

namespace winograd {

// Each lane is one filter.
struct Summary {
    Weights weights;  // its squares are the most that a tap has in a group of channels
    Vector all_squares{};
    Lanes is_fractional{};

    // Errors are counted in units of this. Where squares underflow, it alone covers any spectrum.
    INLINE Vector scale(Index taps) const { return weights.norm(64 * taps * GROUP); }

    // Of all `count` weights.
    INLINE Vector norm(Index count) const {
        return norm_of(all_squares, weights.largest * root(splat(count)));
    }

    // Takes in the summary of other source channels.
    INLINE void add(const Summary& other) {
        weights.shortfall += other.weights.shortfall;
        weights.tap_shortfall += other.weights.tap_shortfall;
        weights.floor = lesser(weights.floor, other.weights.floor);
        add_sizes(other.weights, other.all_squares);
        is_fractional |= other.is_fractional;
    }

    // Starts from a panel's first few channels. `line` is the first tap's, and the others follow.
    APART void begin(Line<Real> line, Index taps, Index plane) {
        constexpr Real FLOOR = 0.26;  // of the mean weight
        line.count = min(line.count, LANES);
        Vector sum{};
        for (Index tap = 0; tap < taps; tap++, line.first += plane)
            line.each([&](Vector w) INLINED { sum += magnitude(w); });
        *this = Summary{};
        weights.set_floor(sum, taps * line.count, FLOOR);
    }

    // Takes in a group of channels.
    APART void add(Line<Real> line, Index taps, Index plane) {
        const Vector per_floor = 1 / weights.floor;
        Vector shortfall{};  // of the worst tap
        for (Index tap = 0; tap < taps; tap++, line.first += plane) {
            if (!any(is_fractional)) is_fractional = line.fractions();
            Weights sums;
            line.each([&](Vector w) INLINED { sums.add(w, per_floor); });
            shortfall = greater(shortfall, sums.shortfall), weights.shortfall += sums.shortfall;
            add_sizes(sums, sums.squares);
        }
        weights.tap_shortfall += shortfall;
    }

  private:
    INLINE void add_sizes(const Weights& other, Vector squares) {
        all_squares += squares;
        weights.squares = greater(weights.squares, other.squares) + 0 * all_squares;  // NaN stays
        weights.largest = greater(weights.largest, other.largest);
    }
};

class Summariser {
  public:
    // The planes that follow a panel's spectra. Each has room for a few rows.
    static Index planes(const Plan& plan) {
        const Index rows = sizeof(Summary) / sizeof(Vector);
        return ceil_div(rows + ceil_div(Decomposition(plan).sums(), LANES),
                        min(LANES, plan.source_channels()));
    }

    Summariser(const Blocking& cut, const Decomposition& parts, Arena& arena)
        : cut(cut), parts(parts), roundings(cut, parts), taps(cut.plan.taps()),
          spectra(parts.planes() * cut.plane), size(parts.sums() * cut.width),
          of_group(arena.take(size)), of_panel(arena.take(size)) {}

    const Summary* summaries(const Real* panel) const { return (const Summary*)(panel + spectra); }
    const Real* profile(const Real* panel) const { return panel + profile_at(); }

    // Takes in the taps of a group, which begins at the panel's channel `first`.
    APART void add_taps(Panel group, FilterPart part, Index first, Real* panel) {
        Summary* summary = (Summary*)(panel + spectra);
        for (Index at = 0; at < part.targets; at += LANES, summary++) {
            const Line<Real> line{group.data + at, part.sources, group.width};
            if (first == 0) summary->begin(line, taps, group.plane);
            summary->add(line, taps, group.plane);
        }
        std::fill_n(of_group, size, 0);
        if (first == 0) std::fill_n(of_panel, size, 0);
    }

    // Takes in the spectra of the panel's slab from channel `first` on.
    APART void add_spectra(const Term* terms, FilterPart part, Index first, Real* panel) {
        const Index count = min(LANES, part.sources - first), end = first + count;
        for (Index term = 0; term < parts.terms(); term++)
            add_term(terms[term], {panel + first * cut.width, count, cut.width}, part.targets,
                     roundings.after(term, first),
                     of_group + term / roundings.terms * parts.points * cut.width);
        if (end % GROUP && end < part.sources) return;
        for (Index at = 0; at < size; at += LANES)
            store(of_panel + at, greater(load(of_panel + at), load(of_group + at)));
        if (end == part.sources) write_profile(terms, part.targets, panel);
    }

  private:
    const Blocking& cut;
    const Decomposition& parts;
    const Roundings roundings;
    const Index taps, spectra;  // the latter in elements of a panel
    const Index size;
    Real *const of_group, *const of_panel;  // a row for each sum; a panel has its groups' greatest

    Index profile_at() const { return spectra + sizeof(Summary) / sizeof(Vector) * cut.width; }

    INLINE void add_term(const Term& term, Line<Real> slab, Index targets, Real weight,
                         Real* sums) const {
        for (Index point = 0; point < parts.points; point++, sums += slab.step) {
            if (term.plane[point] < 0) continue;
            for (Index at = 0; at < targets; at += LANES) {
                const Real* from = slab.first + term.plane[point] * cut.plane + at;
                Vector squares[2] = {};
                auto add = [&](Index row) INLINED {
                    const Vector value = pinned(load(from + row * slab.step));
                    squares[row % 2] += value * value;
                };
                if (slab.count == LANES) UNROLL for (Index row = 0; row < LANES; row++) add(row);
                else UNROLL for (Index row = 0; row < LANES; row++) if (row < slab.count) add(row);
                store(sums + at, load(sums + at) + weight * (squares[0] + squares[1]));
            }
        }
    }

    APART void write_profile(const Term* terms, Index targets, Real* panel) const {
        Vector factors[MOST_VECTORS];
        for (Index v = 0; v * LANES < targets; v++) {
            const Vector scale = summaries(panel)[v].scale(taps);
            factors[v] = scale < TINY ? 0 : 1 / (scale * scale);
        }
        for (Index sum = 0; sum < parts.sums(); sum++) {
            Vector worst{};
            for (Index v = 0; v * LANES < targets; v++)
                worst = greater(load(of_panel + sum * cut.width + v * LANES) * factors[v], worst);
            panel[profile_at() + sum] = largest_of<1>(worst)[0];
        }
        // The filter's own transform errs in proportion to its taps, even where they cancel.
        const Axis &high = parts.axes[2], &wide = parts.axes[3];
        parts.each_product(terms, [&](Index, Index point, Index sum) {
            const Real gain = high.transforms->gains.of_filter[point / wide.points] *
                              wide.transforms->gains.of_filter[point % wide.points];
            panel[profile_at() + sum] += roundings.of_filter() * gain;
        });
    }
};

}  // namespace winograd
