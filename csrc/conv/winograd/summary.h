// What Winograd's check knows about the filters. It is gathered as a panel is packed, and the
// panel holds it. Each lane is one filter.
#pragma once

#include "conv/tiled/blocking.h"
#include "conv/winograd/weights.h"

namespace winograd {

constexpr Index LONGEST_RUN = 64;  // of channels that are summed in registers at a time

struct Summary {
    Weights weights;       // its squares are those of the largest tap
    Vector all_squares{};  // of all taps
    Vector heaviest{};     // the most squares that a tap has in one run of channels
    Vector alike{};        // a run's weights that are as large as a recent one, beyond chance
    Vector drifts{};       // the squares of the most that each tap's running sum has reached
    Vector recoil{};       // the most by which such a sum has then come back
    Lanes is_fractional{};

    // Takes in the summary of other source channels.
    INLINE void add(const Summary& other) {
        weights.squares += other.weights.squares, weights.shortfall += other.weights.shortfall;
        weights.tap_shortfall += other.weights.tap_shortfall;
        weights.largest = greater(weights.largest, other.weights.largest);
        weights.floor = lesser(weights.floor, other.weights.floor);
        all_squares += other.all_squares, heaviest = greater(heaviest, other.heaviest);
        alike = greater(alike, other.alike), recoil = greater(recoil, other.recoil);
        drifts += other.drifts, is_fractional |= other.is_fractional;
    }
};

class Summariser {
  public:
    static Index planes(const Plan& plan) {
        return ceil_div(sizeof(Summary) / sizeof(Vector), min(LANES, plan.source_channels()));
    }

    Summariser(const Blocking& cut, Arena& arena)
        : count(cut.plan.taps()), all_taps(arena.take<Tap>(count * cut.width / LANES)) {}

    // Takes in the next slab of a panel, which begins at channel `first`.
    APART void add(Panel slab, FilterPart part, Index first, bool is_last, Summary* summaries) {
        const Index of_run = first % LONGEST_RUN + part.sources;  // channels so far
        for (Index v = 0; v * LANES < part.targets; v++) {
            auto line = [&](Index tap) INLINED {
                return Line<Real>{slab.data + tap * slab.plane + v * LANES, part.sources,
                                  slab.width};
            };
            Summary& summary = summaries[v];
            Tap* const taps = all_taps + v * count;
            if (first == 0) sample(line, summary), std::fill_n(taps, count, Tap{});
            for (Index tap = 0; tap < count && !any(summary.is_fractional); tap++)
                summary.is_fractional = line(tap).fractions();
            const Vector per_floor = 1 / summary.weights.floor;
            for (Index number = 0; number < count; number++) {
                Tap& tap = taps[number];
                if (first % RECENT == 0) tap.bins = Lanes{};
                tap.add(line(number), per_floor, summary.weights.largest);
            }
            if (is_last || of_run == LONGEST_RUN) end_run(taps, of_run, summary);
            if (is_last) gather(taps, summary);
        }
    }

  private:
    static constexpr Real FLOOR = 0.26;  // of the mean weight
    static constexpr Index RECENT = 32;  // channels, among which weights are compared

    struct Tap {
        Vector squares{}, shortfall{}, total{}, drift{};
        Vector of_run{};  // squares
        Lanes alike{};    // in this run
        Lanes bins{};     // a bit for each that has a recent weight

        // A weight's bin is the first five bits of its fraction. Before that it is added to a share
        // of the largest, so weights whose terms may be lost are all alike. Zeros round nothing.
        INLINE void add(Line<Real> line, Vector per_floor, Vector& largest) {
            const Vector base = largest / 64;
            Weights sums;
            Vector sum{};
            Lanes seen = bins, again = alike;
            line.each([&](Vector w) INLINED {
                sums.add(w, per_floor), sum += w;
                const Lanes bin = (Lanes)(magnitude(w) + base) >> (Limits::digits - 6) & 31;
                const Lanes bit = (Lanes{} + 1) << bin & (w != 0);
                again -= (seen & bit) != 0, seen |= bit;
            });
            bins = seen, alike = again, of_run += sums.squares, shortfall += sums.shortfall;
            drift = greater(drift, magnitude(total += sum));
            largest = greater(largest, sums.largest);
        }
    };

    const Index count;
    Tap* const all_taps;

    // Starts a summary from a panel's first few channels.
    template <class Lines>
    INLINE void sample(Lines line, Summary& summary) const {
        Vector sum{};
        for (Index tap = 0; tap < count; tap++)
            line(tap).each([&](Vector w) INLINED { sum += magnitude(w); });
        summary = Summary{};
        summary.weights.set_floor(sum, count * line(0).count, FLOOR);
    }

    // Some weights find their bin taken by chance. The mean over the taps is near that share.
    INLINE void end_run(Tap* taps, Index channels, Summary& summary) const {
        Lanes alike{};
        for (Tap* tap = taps; tap < taps + count; tap++) {
            summary.heaviest = greater(summary.heaviest, tap->of_run);
            tap->squares += tap->of_run, alike += tap->alike;
            tap->of_run = Vector{}, tap->alike = Lanes{};
        }
        const Real share = Real(min(channels, RECENT) + 6) / 100;
        const Real chance = share * channels + Real(1.1) * root(Real(channels) / count);
        const Vector mean = __builtin_convertvector(alike, Vector) / Real(count);
        summary.alike = greater(summary.alike, mean - chance);
    }

    INLINE void gather(const Tap* taps, Summary& summary) const {
        Weights& all = summary.weights;
        for (const Tap* tap = taps; tap < taps + count; tap++) {
            const Lanes keeps_nan = all.squares != all.squares;
            all.squares = keeps_nan ? all.squares : greater(all.squares, tap->squares);
            all.shortfall += tap->shortfall;
            all.tap_shortfall = greater(all.tap_shortfall, tap->shortfall);
            summary.all_squares += tap->squares, summary.drifts += tap->drift * tap->drift;
            summary.recoil = greater(summary.recoil, tap->drift - magnitude(tap->total));
        }
    }
};

}  // namespace winograd
