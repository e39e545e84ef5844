// Which schedules the tiled loops accept, and which they offer.
#pragma once

#include "base/ahead.h"
#include "conv/method.h"

// Cuts a plan's tiles. Returns the reason if it cannot work a panel at a time.
inline const char* fit_tiles(Plan& plan, const Index (&grain)[AXES] = {1, 1, 1, 1}) {
    plan.cut_tiles(grain);
    if (plan.whole_filter || plan.pass != BACKWARD_FILTER) return nullptr;
    if (plan.position_parts > 1) return "threads that divide the positions each sum a whole filter";
    // Summing the tiles' gradients in dw itself would round it more than once.
    const bool rounds_often = NARROW && plan.tiles() > 1;
    return rounds_often ? "the tiles of a 16-bit backward-filter must sum a whole filter" : nullptr;
}

// In backward-data a tile's positions fall into the stride's phases, each a product of its own.
inline Index tile_spread(const Task& task) {
    return task.transposed() ? min<Index>(task.phases(), 8) : 1;
}

// Offers tiles around the size that fits a core's cache, with the whole filter and with panels.
// Panels are packed anew for each tile, which is free where a thread has only one.
PLANNING inline void offer_tiles(Offers& offers, Index tile, bool packs_cheaply = false) {
    constexpr Index ONE_PANEL = 1 << 13;  // elements of a filter
    const Task& task = offers.task;
    const Index positions = volume(task.target_shape());
    for (Division division : offers.divisions) {
        const Index parts = division.position_parts;
        if (task.frozen || (task.pass == BACKWARD_FILTER && parts > 1)) {  // panels cannot serve
            offers.add_tiles(division, {tile, tile / 2, tile * 2}, {tile / 4, tile * 4});
            continue;
        }
        const bool is_small = parts == 1 && positions <= tile && task.filter_size() <= ONE_PANEL;
        const bool whole = !packs_cheaply && positions > 2 * tile * parts;  // is likelier to win
        auto add = [&](Index size, bool whole) { offers.add({division, size, whole}); };
        add(whole ? tile : tile * 2, whole);
        if (is_small && !offers.exhaustive) continue;
        add(whole ? tile * 2 : tile, !whole), add(tile / 2, whole);
        if (!offers.exhaustive) continue;
        for (Index size : {tile, tile / 2, tile * 2, tile / 4, tile * 4})
            add(size, whole), add(size, !whole);
    }
}
