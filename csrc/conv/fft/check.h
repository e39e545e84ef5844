// Holds an FFT's results to the error bound of a plain sum: 4096 u S, where u is the unit roundoff
// and S the sum of the magnitudes of a result's own terms.
//
// The FFT's error E is about the same throughout a tile, so a result is good if its S is at least
// E / (4096 u). No result is larger than its S, so most results prove that by their own size. For
// the others we add up the magnitudes of a few terms. What is still in doubt is summed plainly.
#pragma once

#include "conv/fft/terms.h"

namespace fourier {

constexpr Index MOST_CHANNELS = 16;  // of a group, and the most spectra of a bank
constexpr Index LARGE_TAPS = 8, PROBES = 2;  // the first few large taps are tried together

// Returns the root of the sum of squares. Scaling by the peak keeps the squares in range.
APART inline Real norm_of(const Real* taps, Index count) {
    auto from = [&](Index at) INLINED { return load(taps + at, min(LANES, count - at)); };
    Vector peak = splat(Limits::min()), sum{};
    for (Index at = 0; at < count; at += LANES) peak = greater(magnitude(from(at)), peak);
    const Vector scale = 1 / largest_of<1>(peak);
    for (Index at = 0; at < count; at += LANES) sum += (from(at) * scale) * (from(at) * scale);
    return __builtin_sqrt(sum_of_lanes(sum)) / scale[0];
}

// One channel of one filter.
struct Response {
    Real norm, gain;  // the root of the taps' sum of squares, and the spectrum's largest part
};

// What the check needs to know of a filter.
struct Profile {
    const Real* weights;
    Response responses[MOST_CHANNELS];
    Tap large[LARGE_TAPS];
    bool whole;

    // Call this for each channel in turn, with its taps as ``Terms`` reads them, and in a plane.
    void note_taps(const Plan& plan, Index channel, const Real* taps, const Plane& plane) {
        if (channel == 0) weights = taps, whole = true;
        whole = whole && plane.whole();
        responses[channel].norm = norm_of(taps, plan.taps());
        if (channel == plan.channels - 1) find_large_taps(plan);
    }

    // Takes the largest tap from each of several runs. Runs keep them apart, so that some of them
    // miss the padding, or a dark patch of the input.
    APART void find_large_taps(const Plan& plan) {
        const Index taps = plan.taps();
        for (Index i = 0; i < LARGE_TAPS; i++) {
            const auto [first, count] = share(plan.channels * taps, LARGE_TAPS, i);
            Tap tap{};
            Index best = 0;
            for (Index at = first; at < first + count; at++)
                if (__builtin_expect(std::abs(weights[at]) > tap.size, 0))
                    tap.size = std::abs(weights[at]), best = at;
            tap.at[0] = best / taps;
            for (Index axis = 3, rest = taps - 1 - best % taps; axis; rest /= plan.kernel[axis--])
                tap.at[axis] = rest % plan.kernel[axis];
            Index place = i;  // the largest come first
            for (; place && large[place - 1].size < tap.size; place--)
                large[place] = large[place - 1];
            large[place] = tap;
        }
    }
};

// Estimates the largest error in a pair of tiles.
//
// Each rounding error is relative to a value in one of the three transforms, and comes out as
// noise, or as a faint echo of the largest values. The factors are fitted to hard data, and then
// more than doubled: `python -m tests.stress.fft_errors` measures the margin. A rigorous bound is
// hundreds of times the true error, and would prove nothing in float32.
APART inline Real error_of(const Plan& plan, const Level* inputs, const Profile& filter,
                           const Level& results) {
    if (!results.finite()) return Limits::infinity();
    const Real cells = plan.tile[1] * plan.tile[2] * plan.tile[3];
    Real sizes = 10 * results.peak + 14 * (results.total / cells), underflow = 0;
    // Results may be small only because channels cancel, or because the filter misses the input's
    // tones. The errors are then those of the large values that cancelled, and of their sums.
    const Real hidden = 13 + Real(plan.channels) / 2;
    for (Index channel = 0; channel < plan.channels; channel++) {
        const Level& x = inputs[channel];
        const auto [norm, gain] = filter.responses[channel];
        sizes += 10 * (x.peak * norm) + hidden * (x.rms(cells) * gain);
        if (x.peak && norm) underflow += 1 + x.total + gain;
    }
    return ROUNDOFF * sizes + underflow * (cells * Limits::min());
}

// Returns the size, of a result or of a part of its S, that proves the result good. Whole operands
// must give the exact result, unless S is so large that a plain sum would round too.
INLINE Real need_for(Real error, bool whole) {
    return max(error / (PROMISED * ROUNDOFF), whole ? Real(1.001) / ROUNDOFF : 0) + error;
}

// One tile's results for one filter, which are one part of a plane.
class Check {
  public:
    Check(const Plan& plan, const Real* x, const Profile& filter, const Box& box,
          const Plane& plane, Part part, Real* memory)
        : plan(plan), filter(filter), box(box), plane(plane), part(part),
          terms(plan, x, filter.weights, box, memory) {}

    APART void add_peeled(const Level* inputs) {
        const Real* sums = terms.peeled_sums(inputs);
        each_strip([&](const Strip& strip) INLINED {
            for (Index row = 0; row < strip.rows; row++)
                strip.first[row].*part += load(sums + terms.cell_of(strip.spot(row)));
        });
    }

    // Replaces the results whose S cannot be shown to reach `need`. An infinite need replaces all.
    APART void mend(Real need) {
        each_strip([&](const Strip& strip) INLINED {
            if (need <= Limits::max()) return examine(strip, need);
            for (Index row = 0; row < strip.rows; row++)
                enqueue(strip.spot(row), strip.first[row].*part);
        });
        flush();
    }

  private:
    const Plan& plan;
    const Profile& filter;
    const Box& box;
    const Plane plane;
    const Part part;
    Terms terms;
    // The spots that wait for their plain sums, and a window that covers them all.
    Index waiting = 0, cells[Terms::BATCH];
    Vector* places[Terms::BATCH];
    Box window;
    const Vector* below = nullptr;  // the spot under the last one that had no proof
    Index skipped = 0;

    template <class Visit>
    INLINE void each_strip(Visit visit) const {
        const Index width = plane.columns * LANES;
        const bool folded = width < plan.tile[3];  // then its rows continue each other
        for (Index w = 0; w < min(width, box.size[3]); w += LANES)
            for (Index d = 0; d < box.size[1]; d++) {
                Complex* column = plane.data + w / LANES * plane.pitch + d * plan.tile[2];
                const Index rows = folded ? ceil_div(box.size[3] - w, width) : box.size[2];
                const Index down = !folded, along = folded * width;
                for (Index row = 0; row < rows; row += 64) {
                    const Spot top{{0, d, row * down, w + row * along}};
                    visit(Strip{column + row, min<Index>(64, rows - row), top, down, along});
                }
            }
    }

    // Doubts come at random, so they are collected as bits: a branch on each would be mispredicted.
    APART void examine(const Strip& strip, Real need) {
        std::uint64_t doubts = 0;
        for (Index row = strip.rows - 1; row >= 0; row--)
            doubts = 2 * doubts + any_below(magnitude(strip.first[row].*part), need);
        if (doubts) doubts = uncleared<PROBES>(strip, doubts, need);
        if (doubts) doubts = uncleared<LARGE_TAPS>(strip, doubts, need);
        for (; doubts; doubts &= doubts - 1) {
            const Index row = __builtin_ctzll(doubts);
            Vector& results = strip.first[row].*part;
            persist(strip.spot(row), results, magnitude(results) < need ? splat(need) : 0);
        }
    }

    // Returns the doubts that the terms of the largest taps do not clear.
    template <int Count>
    INLINE std::uint64_t uncleared(const Strip& strip, std::uint64_t doubts, Real need) const {
        Terms::Track tracks[Count];
        UNROLL for (int i = 0; i < Count; i++) tracks[i] = terms.track_of(filter.large[i], strip);
        std::uint64_t left = 0;
        for (; doubts; doubts &= doubts - 1) {
            const Index row = __builtin_ctzll(doubts);
            Vector sum{};
            UNROLL for (const Terms::Track& track : tracks) sum += track.magnitudes(row);
            const Vector proven = greater(sum, magnitude(strip.first[row].*part));
            left |= std::uint64_t(any_below(proven, need)) << row;
        }
        return left;
    }

    APART void persist(const Spot& spot, Vector& results, Vector needs) {
        // Below a spot that had no proof, one is unlikely, so try only now and then.
        if (&results == below && ++skipped % 32) return enqueue(spot, results);
        for (Index lane = box.size[3] - spot.at[3]; lane < LANES; lane++) needs[lane] = 0;
        Vector left = needs;
        for (const Tap& tap : filter.large)
            if (!any((left -= terms.magnitudes(spot, tap)) > 0)) return;
        if (!terms.sample_reaches(spot, left > 0 ? needs : 0)) enqueue(spot, results);
    }

    APART void enqueue(const Spot& spot, Vector& results) {
        below = &results + 2;  // a row has two parts
        const Box own = terms.window_of(spot);
        if (!own.positions()) return void(results = Vector{});
        // Windows at opposite edges would have a cover much larger than both.
        if (waiting && cover(window, own).positions() - own.positions() > window.positions())
            flush();
        window = waiting ? cover(window, own) : own;
        cells[waiting] = terms.cell_of(spot), places[waiting] = &results;
        if (++waiting == Terms::BATCH) flush();
    }

    void flush() {
        if (!waiting) return;
        for (Index i = waiting; i < Terms::BATCH; i++) cells[i] = cells[0], places[i] = places[0];
        terms.sum(cells, window, places);
        waiting = 0;
    }

    static Box cover(Box a, const Box& b) {
        for (int axis = 1; axis < AXES; axis++) {
            const Index end = max(a.start[axis] + a.size[axis], b.start[axis] + b.size[axis]);
            a.start[axis] = min(a.start[axis], b.start[axis]);
            a.size[axis] = end - a.start[axis];
        }
        return a;
    }
};

}  // namespace fourier
