// What Winograd's check knows about the filters. It is gathered as a panel is packed, and the
// panel holds it. Each lane is one filter.
#pragma once

#include "conv/tiled/blocking.h"
#include "conv/winograd/weights.h"

namespace winograd {

constexpr Index LONGEST_RUN = 64;  // of channels that are summed in registers at a time
constexpr Real DENSE = 4;  // a higher floor bounds S better, unless the source has many zeros

struct Summary {
    Weights weights;      // its squares are those of the largest tap
    Vector repeats{};     // the share of the weights that are about as large as another channel's
    Vector alike{};       // weights within an eighth of the one before, beyond what chance gives
    Vector heaviest{};    // the most squares that a tap has in one run of channels
    Vector drift{};       // the most that a tap's running sum over the channels has reached
    Vector recoil{};      // and the most by which it has then come back
    Vector dense_shortfall{}, dense_tap_shortfall{};  // from a floor that is DENSE times as high
    Lanes is_fractional{};

    INLINE Weights for_dense_sources() const {
        return {weights.squares, weights.largest, weights.floor * DENSE, dense_shortfall,
                dense_tap_shortfall};
    }

    // Takes in the summary of other source channels.
    INLINE void add(const Summary& other) {
        weights.squares += other.weights.squares, weights.shortfall += other.weights.shortfall;
        weights.tap_shortfall += other.weights.tap_shortfall;
        dense_shortfall += other.dense_shortfall, dense_tap_shortfall += other.dense_tap_shortfall;
        weights.largest = greater(weights.largest, other.weights.largest);
        weights.floor = lesser(weights.floor, other.weights.floor);
        repeats = greater(repeats, other.repeats), is_fractional |= other.is_fractional;
        alike += other.alike, heaviest = greater(heaviest, other.heaviest);
        drift = greater(drift, other.drift), recoil = greater(recoil, other.recoil);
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
            const Vector floor = summary.weights.floor, per_floor = 1 / floor;
            for (Index number = 0; number < count; number++) {
                Tap& tap = taps[number];
                Weights sums;
                Vector total{}, dense{}, last{};
                Lanes alike{};
                line(number).each([&](Vector w) INLINED {
                    const Vector share = Weights::lack(w, per_floor / DENSE);
                    sums.add(w, per_floor), total += w, dense += share * share;
                    alike -= magnitude(magnitude(w) - last) < last / 8, last = magnitude(w);
                });
                tap.dense_shortfall += dense, tap.alike += __builtin_convertvector(alike, Vector);
                tap.of_run = first % LONGEST_RUN ? tap.of_run + sums.squares : sums.squares;
                summary.heaviest = greater(summary.heaviest, tap.of_run);
                tap.squares += sums.squares, tap.shortfall += sums.shortfall;
                tap.drift = greater(tap.drift, magnitude(tap.total += total));
                summary.weights.largest = greater(summary.weights.largest, sums.largest);
            }
            if (is_last) gather(taps, first + part.sources, summary);
        }
    }

  private:
    static constexpr Real FLOOR = 0.14;  // of the mean weight
    // What each weight of a random filter adds to the shortfall. No filter counts as better, so
    // the bound of S stays too low even for a window that reads only weights near the floor.
    static constexpr Real USUAL_SHORTFALL = 0.03;

    struct Tap {
        Vector squares{}, of_run{}, shortfall{}, dense_shortfall{}, total{}, drift{}, alike{};
    };

    const Index count;
    Tap* const all_taps;

    // Starts a summary from a panel's first few channels.
    template <class Lines>
    INLINE void sample(Lines line, Summary& summary) const {
        Vector sum{};
        Lanes repeats{};
        for (Index tap = 0; tap < count; tap++) {
            const Line<Real> own = line(tap);
            Vector first = magnitude(load(own.first)), last = first, total = first;
            Line<Real>{own.first + own.step, own.count - 1, own.step}.each([&](Vector w) INLINED {
                const Vector size = magnitude(w);
                const Vector gap = lesser(magnitude(size - first), magnitude(size - last));
                repeats -= gap < size / 2048;  // their terms round alike, as equal ones do
                total += size, last = size;
            });
            sum += total;
        }
        const Index sampled = count * line(0).count;
        summary = Summary{};
        summary.repeats = __builtin_convertvector(repeats, Vector) / Real(sampled);
        summary.weights.set_floor(sum, sampled, FLOOR);
    }

    INLINE void gather(const Tap* taps, Index channels, Summary& summary) const {
        Weights& all = summary.weights;
        for (const Tap* tap = taps; tap < taps + count; tap++) {
            const Lanes keeps_nan = all.squares != all.squares;
            all.squares = keeps_nan ? all.squares : greater(all.squares, tap->squares);
            const Vector shortfall = at_least(tap->shortfall, USUAL_SHORTFALL * channels);
            all.shortfall += shortfall, summary.dense_shortfall += tap->dense_shortfall;
            all.tap_shortfall = greater(all.tap_shortfall, shortfall);
            summary.dense_tap_shortfall =
                greater(summary.dense_tap_shortfall, tap->dense_shortfall);
            summary.alike += at_least(tap->alike - (4 + Real(0.2) * channels), 0);
            summary.drift = greater(summary.drift, tap->drift);
            summary.recoil = greater(summary.recoil, tap->drift - magnitude(tap->total));
        }
    }
};

}  // namespace winograd
