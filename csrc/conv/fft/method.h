// Where the FFT applies, and the lengths of transforms that a search times.
#pragma once

#include "conv/fft/overlap_save.h"

namespace fourier {

struct FftMethod {
    static constexpr const char* NOTE = "fft";

    // Each channel of a filter has a spectrum as large as a tile, so they must be few.
    static bool applies(const Task& task) {
        const Index* gaps = task.dilation;
        const bool dense = task.phases() == 1 && max({gaps[1], gaps[2], gaps[3]}) == 1;
        return task.pass == FORWARD && dense && task.channels <= MOST_CHANNELS;
    }

    PLANNING static const char* fit(Plan& plan) {
        const Index* lengths = plan.lengths;
        bool fits = lengths[2] % unit(lengths[0] * lengths[1] == 1) == 0;
        fits = fits && 1.0 * lengths[0] * lengths[1] * lengths[2] <= MOST_CELLS;
        plan.tile[0] = 1;
        for (int axis = 1; axis < AXES; axis++) {
            plan.tile[axis] = lengths[axis - 1];
            fits = fits && plan.tile[axis] >= plan.kernel[axis] && is_quick(plan.tile[axis]);
        }
        return fits ? nullptr : DOES_NOT_APPLY;
    }

    // Offers the few lengths with the best estimates, for all threads and for one.
    PLANNING static void offer(Offers& offers) {
        // Several banks mean a layer of a network, whose plain sums are quicker for each tap.
        const Index banks = offers.task.groups * OverlapSave::banks_in_group(offers.task);
        if (offers.task.taps() < (banks > 1 ? 64 : 25)) return;
        offer_best(offers, offers.task.pool);
        if (offers.task.pool > 1) offer_best(offers, 1);
    }

    template <class Use>
    static void with(const Plan& plan, char* workspace, Use use) {
        use(OverlapSave(plan, workspace));
    }

  private:
    static constexpr double MOST_CELLS = 1ll << 32;  // of a tile
    static constexpr int TRIED = 8;                  // lengths along each axis

    // In every build, a width is whole vectors, and so are the rows that one row is folded into.
    static Index unit(bool folded) { return folded ? 256 : 16; }

    static bool is_quick(Index length) {
        for (Index prime : {2, 3, 5})
            while (length % prime == 0) length /= prime;
        return length == 1;
    }

    static Index next_quick(Index least) {
        Index best = 2 * least;
        for (Index fives = 1; fives < best; fives *= 5)
            for (Index odd = fives; odd < best; odd *= 3) {
                Index length = odd;
                while (length < least) length *= 2;
                best = min(best, length);
            }
        return best;
    }

    // For one axis: the least lengths that make do with each of several counts of tiles.
    struct Lengths {
        Index list[TRIED] = {1}, count = 1;

        PLANNING Lengths(Index outputs, Index taps, Index step) {
            if (taps == 1 && step == 1) return;
            double fewest = max(taps / 2.0, step == unit(true) ? 512.0 : 12.0);  // in a tile
            for (Index& length : list) {
                const Index tiles = max<Index>(1, outputs / fewest + 0.5);
                length = step * next_quick(ceil_div(ceil_div(outputs, tiles) + taps - 1, step));
                fewest *= 1.6;
            }
            count = std::unique(list, list + TRIED) - list;
        }
    };

    struct Estimated {
        Schedule schedule;
        double seconds;
    };

    PLANNING static void offer_best(Offers& offers, Index threads) {
        const Index *output = offers.task.output, *kernel = offers.task.kernel;
        const Lengths depths(output[1], kernel[1], 1), heights(output[2], kernel[2], 1);
        const Lengths widths(output[3], kernel[3], unit(kernel[1] * kernel[2] == 1));
        Estimated found[TRIED * TRIED * TRIED], *end = found;
        each_row({depths.count, heights.count, widths.count, 1}, [&](Index d, Index h, Index w) {
            Plan plan{offers.task,
                      {{threads, 1}, 0, true, {depths.list[d], heights.list[h], widths.list[w]}}};
            if (fit(plan)) return;
            const OverlapSave runner(plan, nullptr);
            // More threads than items would only hold memory.
            if (2 * runner.items() > threads) *end++ = {plan, runner.seconds()};
        });
        auto quicker = [](const Estimated& a, const Estimated& b) { return a.seconds < b.seconds; };
        for (int left = offers.exhaustive ? 8 : 3; left > 0 && end > found; left--) {
            Estimated* best = std::min_element(found, end, quicker);
            offers.add(std::exchange(*best, *--end).schedule);
        }
    }
};

}  // namespace fourier
