// The terms of one filter's results in one FFT tile, for summing them without the FFT.
//
// A *spot* is a vector of neighbouring results. Its *window* is the box of taps for which one of
// them reads the input and not the padding. `weights` has each channel's taps in reverse order.
#pragma once

#include "conv/fft/levels.h"

namespace fourier {

struct Spot {
    Index at[AXES];  // within the tile; the first axis is unused
};

// Up to 64 spots in successive rows of a plane's column.
struct Strip {
    Complex* first;
    Index rows;
    Spot top;
    Index down, along;  // from each spot to the next

    Spot spot(Index row) const {
        return {{0, top.at[1], top.at[2] + row * down, top.at[3] + row * along}};
    }
};

struct Tap {
    Real size;
    Index at[AXES];  // the first axis is the channel
};

class Terms {
  public:
    static constexpr int BATCH = 8;  // spots that are summed together, to hide the adder's latency

    static Index memory_size(const Plan& plan) {
        return plan.channels * plan.tile[1] * plan.tile[2] * plan.tile[3] + LANES;
    }

    // `x` points to the first channel of the filter's group.
    Terms(const Plan& plan, const Real* x, const Real* weights, const Box& box, Real* memory)
        : plan(plan), box(box), source(plan.source_of(box)), weights(weights), memory(memory),
          gap(plan.channels_last ? plan.groups * plan.channels : 1),
          channel_gap(plan.channels_last ? 1 : positions()),
          vector_starts(gap == 1 ? max<Index>(0, plan.input[3] - LANES + 1) : 0),
          sample(x + box.start[0] * plan.groups * plan.channels * positions()) {}

    INLINE Index cell_of(const Spot& spot) const {
        return cell_of(spot.at[1], spot.at[2], spot.at[3]);
    }

    // One tap's inputs for the rows of a strip.
    struct Track {
        Real size;
        const Real* top;
        Index step;
        std::uint64_t place, advance, count;  // along the axis on which the strip moves

        // Returns the magnitudes of a row's terms, or zeros if they touch the padding.
        INLINE Vector magnitudes(Index row) const {
            static constexpr Real ZEROS[LANES] = {};
            const Real* from = pinned(top + row * step);
            return size * magnitude(load(place + row * advance < count ? from : ZEROS));
        }
    };

    INLINE Track track_of(const Tap& tap, const Strip& strip) const {
        auto place = [&](int axis) INLINED {
            return std::uint64_t(source.start[axis] + strip.top.at[axis] + tap.at[axis]);
        };
        const std::uint64_t d = place(1), h = place(2), w = place(3), height = plan.input[2];
        const bool is_beside = strip.down ? w >= vector_starts : h >= height;
        const bool reads = d < std::uint64_t(plan.input[1]) && !is_beside;
        return {tap.size,
                sample + offset_of(tap.at[0], d, h, w),
                strip.down * plan.input[3] + strip.along,
                strip.down ? h : w,
                std::uint64_t(strip.down + strip.along),
                reads * (strip.down ? height : vector_starts)};
    }

    // Returns the magnitudes of any one tap's terms.
    APART Vector magnitudes(const Spot& spot, const Tap& tap) const {
        const Index d = source.start[1] + spot.at[1] + tap.at[1];
        const Index h = source.start[2] + spot.at[2] + tap.at[2];
        const Index w = source.start[3] + spot.at[3] + tap.at[3];
        if (d < 0 || d >= plan.input[1] || h < 0 || h >= plan.input[2]) return Vector{};
        const Index low = max<Index>(0, -w), high = min(LANES, plan.input[3] - w);
        const Index offset = offset_of(tap.at[0], d, h, w);
        Vector values{};
        if (gap == 1 && low == 0 && high > 0) values = load(sample + offset, high);
        else for (Index lane = low; lane < high; lane++) values[lane] = sample[offset + lane * gap];
        return tap.size * magnitude(values);
    }

    Box window_of(const Spot& spot) const {
        Box window{{0}, {plan.channels}};
        for (int axis = 1; axis < AXES; axis++) {
            const Index first = source.start[axis] + spot.at[axis];
            window.start[axis] = max<Index>(0, -first - (axis == 3 ? LANES - 1 : 0));
            const Index end = min(plan.kernel[axis], plan.input[axis] - first);
            window.size[axis] = max<Index>(0, end - window.start[axis]);
        }
        return window;
    }

    // Tells whether the magnitudes of a thin sample of a window's terms reach `needs` in all lanes.
    APART bool sample_reaches(const Spot& spot, Vector needs) {
        const Box window = window_of(spot);
        if (window.size[3] >= 64 && window.positions() >= 4096)
            return stretches_reach(spot, window, needs);
        const Index every = min<Index>(window.positions() / 16, 31) | 1;
        Index step = every / 2;
        return each_tap_row(window, [&](Index channel, Index d, Index h, const Real* weight) {
            for (; step < window.size[3]; step += every) {
                const Tap tap{std::abs(weight[-step]), {channel, d, h, window.start[3] + step}};
                if (!any((needs -= magnitudes(spot, tap)) > 0)) return true;
            }
            return step -= window.size[3], false;
        });
    }

    // Writes the plain sums of the spots that start at `cells`. `window` covers all their windows.
    APART void sum(const Index (&cells)[BATCH], const Box& window, Vector* const (&to)[BATCH]) {
        const Real* values = padded();
        const Index apart = cells[1] - cells[0], width = window.size[3];
        bool is_even = apart > 0;
        for (int i = 2; i < BATCH; i++) is_even &= cells[i] - cells[i - 1] == apart;
        const bool by_rows = is_even && apart == plan.tile[3];
        Vector sums[BATCH] = {};
        Index done = 0;  // rows that were summed together with an earlier one
        each_tap_row(window, [&](Index channel, Index d, Index h, const Real* weight) INLINED {
            if (done) return done--, false;
            const Real* from = values + cell_of(channel * plan.tile[1] + d, h, window.start[3]);
            if (by_rows && h + RUNS <= window.start[2] + window.size[2]) {
                add_runs(sums, from + cells[0], apart, weight, plan.kernel[3], width);
                return done = RUNS - 1, false;
            }
            const Real* const end = from + width;
            for (; is_even && end - from >= RUNS * apart; from += RUNS * apart) {
                add_runs(sums, from + cells[0], apart, weight, apart, apart);
                weight -= RUNS * apart;
            }
            for (; from < end; from++) {
                const Vector factor = splat(*weight--);
                UNROLL for (int i = 0; i < BATCH; i++)
                    sums[i] += factor * load(pinned(from) + cells[i]);
            }
            return false;
        });
        UNROLL for (int i = 0; i < BATCH; i++) *to[i] = sums[i];
    }

    // Returns the sums of the terms whose inputs were peeled, by cell, in `memory`.
    APART const Real* peeled_sums(const Level* levels) {
        std::fill_n(memory, cell_of(box.size[1], 0, 0), Real(0));
        is_padded = false;
        each_input_row([&](Index channel, Index d, Index h, Range run, const Real* from) {
            if (!levels[channel].peeled) return;
            const Real limit = levels[channel].limit;
            for (Index w = run.first; w < run.first + run.count; w++, from += gap)
                if (!(std::abs(*from) <= limit)) scatter(*from, {channel, d, h, w});
        });
        return memory;
    }

  private:
    static constexpr int RUNS = 4;

    const Plan& plan;
    const Box box, source;
    const Real* const weights;
    Real* const memory;
    const Index gap, channel_gap;
    const std::uint64_t vector_starts;  // cells of a row at which a whole vector can be loaded
    const Real* const sample;
    bool is_padded = false;

    // Sums several runs of `count` taps. They lie as far apart as the spots do, so each load serves
    // one spot for each run.
    static INLINE void add_runs(Vector (&sums)[BATCH], const Real* from, Index apart,
                                const Real* weight, Index weights_apart, Index count) {
        for (const Real* end = from + count; from < end; from++, weight--) {
            Vector factors[RUNS];
            UNROLL for (int r = 0; r < RUNS; r++) factors[r] = splat(weight[-r * weights_apart]);
            UNROLL for (int row = 0; row < BATCH + RUNS - 1; row++) {
                const Vector value = pinned(load(pinned(from) + row * apart));
                UNROLL for (int r = 0; r < RUNS; r++)
                    if (row >= r && row - r < BATCH) sums[row - r] += factors[r] * value;
            }
        }
    }

    // A large window may need hundreds of terms, as beside the peak of an autocorrelation. Those
    // of neighbouring taps are far quicker to add. This takes about a quarter of the taps.
    INLINE bool stretches_reach(const Spot& spot, const Box& window, Vector needs) {
        constexpr Index LENGTH = 32, APART_BY = 131;
        const Real* values = padded() + cell_of(spot);
        const Index starts = window.size[3] - LENGTH + 1;
        Index at = 0;
        return each_tap_row(window, [&](Index channel, Index d, Index h, const Real* weight) {
            const Real* from = values + cell_of(channel * plan.tile[1] + d, h, window.start[3]);
            for (; at < starts; at += APART_BY) {
                Vector sums[4] = {};
                UNROLL for (Index i = 0; i < LENGTH; i++)
                    sums[i % 4] += magnitude(weight[-at - i] * load(from + at + i));
                if (!any((needs -= (sums[0] + sums[1]) + (sums[2] + sums[3])) > 0)) return true;
            }
            return at -= starts, false;
        });
    }

    Index positions() const { return plan.input[1] * plan.input[2] * plan.input[3]; }

    INLINE Index offset_of(Index channel, Index d, Index h, Index w) const {
        return channel * channel_gap + ((d * plan.input[2] + h) * plan.input[3] + w) * gap;
    }

    INLINE Index cell_of(Index d, Index h, Index w) const {
        return (d * plan.tile[2] + h) * plan.tile[3] + w;
    }

    INLINE Index tap_of(Index d, Index h, Index w) const {
        return (d * plan.kernel[2] + h) * plan.kernel[3] + w;
    }

    // Calls visit(channel, d, h, first weight) for each row of a window, until it returns true.
    template <class Visit>
    INLINE bool each_tap_row(const Box& window, Visit visit) const {
        const Index *start = window.start, taps = plan.taps();
        for (Index channel = 0; channel < plan.channels; channel++)
            for (Index d = start[1]; d < start[1] + window.size[1]; d++)
                for (Index h = start[2]; h < start[2] + window.size[2]; h++) {
                    const Index at = (channel + 1) * taps - 1 - tap_of(d, h, start[3]);
                    if (visit(channel, d, h, weights + at)) return true;
                }
        return false;
    }

    // Calls visit(channel, d, h, run, values) for the part of each row that is not padding.
    template <class Visit>
    INLINE void each_input_row(Visit visit) const {
        Box inside{{0}, {plan.channels}};
        for (int axis = 1; axis < AXES; axis++) {
            inside.start[axis] = max<Index>(0, -source.start[axis]);
            const Index end = min(source.size[axis], plan.input[axis] - source.start[axis]);
            if ((inside.size[axis] = end - inside.start[axis]) <= 0) return;
        }
        const Range run{inside.start[3], inside.size[3]};
        const Index* start = source.start;
        each_row(inside.size, [&](Index channel, Index d, Index h) {
            d += inside.start[1], h += inside.start[2];
            const Index at = offset_of(channel, start[1] + d, start[2] + h, start[3] + run.first);
            visit(channel, d, h, run, sample + at);
        });
    }

    // Returns a copy of the tile's input with its padding. Most tiles never need it.
    APART const Real* padded() {
        if (std::exchange(is_padded, true)) return memory;
        std::fill_n(memory, memory_size(plan), Real(0));
        each_input_row([&](Index channel, Index d, Index h, Range run, const Real* from) {
            Real* to = memory + cell_of(channel * plan.tile[1] + d, h, run.first);
            if (gap == 1) std::copy_n(from, run.count, to);
            else for (Index i = 0; i < run.count; i++) to[i] = from[i * gap];
        });
        return memory;
    }

    // Adds one input's terms to all the results that it reaches. `at` starts with its channel.
    APART void scatter(Real value, const Index (&at)[AXES]) const {
        Index first[AXES], tap[AXES], size[AXES] = {1};
        for (int axis = 1; axis < AXES; axis++) {
            const Index earliest = at[axis] - plan.kernel[axis] + 1;
            first[axis] = max<Index>(0, earliest), tap[axis] = first[axis] - earliest;
            size[axis] = min(at[axis] + 1, box.size[axis]) - first[axis];
        }
        const Real* channel = weights + at[0] * plan.taps();
        each_row(size, [&](Index, Index d, Index h) {
            const Real* from = channel + tap_of(tap[1] + d, tap[2] + h, tap[3]);
            Real* to = memory + cell_of(first[1] + d, first[2] + h, first[3]);
            Index i = 0;
            for (; i + LANES <= size[3]; i += LANES)
                store(to + i, load(to + i) + value * load(from + i));
            for (; i < size[3]; i++) to[i] += value * from[i];
        });
    }
};

}  // namespace fourier
