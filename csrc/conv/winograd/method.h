// Where Winograd's squares of each size apply, and which of them a search times.
#pragma once

#include "conv/tiled/loops.h"
#include "conv/winograd/winograd.h"

namespace winograd {

using Cells = const Index (&)[AXES];

// Whether there are transforms for the task, which do not just repeat those of simpler squares.
PLANNING inline bool applies(const Task& task, Cells cells) {
    constexpr Index MOST_TERMS = 1024;  // beyond so many, the lists of terms would not be small
    if (task.phases() > MOST_TERMS || task.taps() > 16 * MOST_TERMS) return false;
    const Decomposition parts(task, cells);
    for (const Axis& axis : parts.axes)
        if (!axis.transforms) return false;
    const Index height = parts.axes[2].cells, width = parts.axes[3].cells;
    if (height * width == 1 || parts.terms() > MOST_TERMS) return false;
    const bool is_as_wanted = height == cells[2] && width == cells[3];
    return cells[2] == cells[3] || (is_as_wanted && task.kernel[2] > task.stride[2]);
}

// A tile ends where the pattern of squares repeats. Neighbours in depth share their transforms.
PLANNING inline const char* fit(Plan& plan, Cells cells) {
    std::copy_n(cells, AXES, plan.cells);
    const Decomposition parts(plan);
    Index grain[AXES];
    for (int at = 0; at < AXES; at++) {
        const Spacing& target = parts.axes[at].target;
        grain[at] = target.cells * target.phases * (target.cells > 1 ? target.lattices : 1);
    }
    const Index side = max(parts.axes[2].cells, parts.axes[3].cells);
    if (plan.kernel[1] > 1) grain[1] *= min(side, ceil_div(plan.target_shape()[1], grain[1]));
    return fit_tiles(plan, grain);
}

// The positions whose spectra fit a core's cache.
inline Index fitting_tile(const Task& task, Cells cells) {
    const Decomposition parts(task, cells);
    return parts.square() * 128 / parts.directions();
}

// A search times ordinary data. A small gain there is lost on activations such as GELU's, whose
// faint channels leave the check in doubt about many results.
// Backward-filter's check has room for real gradients only where the promise grows with the sum.
inline bool saves_enough(const Task& task, Cells cells) {
    if (task.pass == BACKWARD_FILTER && volume(task.output) < 2 * PROMISED) return false;
    const Decomposition parts(task, cells);
    const double plain = 1.0 * task.taps() / (task.transposed() ? task.phases() : 1);
    return parts.products() < 0.7 * plain * parts.square();
}

// The estimate of one likely schedule, or infinity if a normal search has no use for the squares.
// Squares of 2 serve where few positions share the cost of the filter's spectra, and where those
// of 4 would fail backward-filter's check. Squares of 6 round so much that, on a network's
// activations, their check fails too often to save time. Oblong squares gain too little.
// A search finds a frozen filter in the cache, but a network must fetch it. For very few positions,
// fetching the spectra of squares of 4 takes as long as a plain sum.
PLANNING inline double likely_seconds(const Task& task, Cells cells) {
    const double lattices = 1.0 * task.dilation[1] * task.dilation[2] * task.dilation[3];
    const bool small_serve = volume(task.output) <= 2048 * lattices || task.pass == BACKWARD_FILTER;
    const Index side = cells[2] == cells[3] ? cells[3] : 0;
    const bool large_serve = !task.frozen || volume(task.target_shape()) > 64;
    const bool is_likely = (side == 4 && large_serve) || (side == 2 && small_serve);
    if (!is_likely || !applies(task, cells) || !saves_enough(task, cells))
        return Limits::infinity();
    Plan plan{task, {{1, 1}, fitting_tile(task, cells), true}};
    fit(plan, cells);
    plan.whole_filter = plan.frozen || plan.tiles() > 1;
    return Tiled<Winograd>(plan, nullptr).seconds();
}

// A search finds a frozen filter in the cache, but a network must fetch it. A few positions do not
// repay that for a large filter's spectra, which also take several times the filter's memory.
inline bool repays_spectra(const Task& task) {
    const bool is_large = task.filter_size() * Index(sizeof(Real)) > CACHES.core;
    return !is_large || volume(task.target_shape()) >= 64;
}

// In a network, each thread should fetch only its own filters' spectra, unless transforming
// every square itself would take longer. A square takes about as long as two filters.
inline bool divides_well(const Offers& offers, Division own, Cells cells) {
    const double squares = 1.0 * volume(offers.task.target_shape()) / (cells[2] * cells[3]);
    auto burden = [&](Division each) {
        return 1.0 * offers.task.target_channels() / each.channel_parts +
               2 * squares / each.position_parts;
    };
    return offers.task.groups > 1 ||
           std::none_of(offers.divisions.begin(), offers.divisions.end(), [&](Division other) {
               return other.channel_parts > own.channel_parts && burden(other) < burden(own);
           });
}

PLANNING inline void offer(Offers& offers, Cells cells) {
    const Task& task = offers.task;
    // The transforms must be small beside the products that they save.
    const Index fewer = min(task.channels, task.filters);
    if (fewer < 3 || fewer * task.taps() < 48) return;
    if (!offers.exhaustive) {
        const Index side = cells[3] == 4 ? 2 : 4;
        const double own = likely_seconds(task, cells);
        if (std::isinf(own) || own > 1.25 * likely_seconds(task, {1, 1, side, side})) return;
    }
    const Index tile = fitting_tile(task, cells);
    if (!task.frozen || !task.channels_last) return offer_tiles(offers, tile);
    const Index own = tile * 3 / 4;
    for (Division division : offers.divisions)
        if (offers.exhaustive || (repays_spectra(task) && divides_well(offers, division, cells)))
            offers.add_tiles(division, {own, own / 2, own * 2}, {own / 4, own * 4});
}

// Along an axis with one cell, the taps are summed plainly.
template <Index Height, Index Width>
struct Squares {
    static constexpr const char* NOTE = "winograd";
    static constexpr Index CELLS[AXES] = {1, 1, Height, Width};

    static bool applies(const Task& task) { return winograd::applies(task, CELLS); }
    static void offer(Offers& offers) { winograd::offer(offers, CELLS); }
    static const char* fit(Plan& plan) { return winograd::fit(plan, CELLS); }

    template <class Use>
    static void with(const Plan& plan, char* workspace, Use use) {
        use(Tiled<Winograd>(plan, workspace));
    }
};

}  // namespace winograd
