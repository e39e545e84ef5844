// Copying parts of w or dw, in either memory order, to and from panels.
#pragma once

#include "base/arena.h"
#include "base/transfer.h"

// Some source channels by some target channels, from `offset` in the caller's array.
struct FilterPart {
    Index offset, sources, targets;
};

// A packed part of the filter. It has a plane for each tap or Winograd point, a plane has a row for
// each source channel, and a row has `width` target channels.
struct Panel {
    Real* data;
    Index plane, width;

    void add(const Panel& other, Index planes, FilterPart part) const {
        for (Index number = 0; number < planes; number++) {
            Real *to = data + number * plane, *from = other.data + number * other.plane;
            for (Index row = 0; row < part.sources * width; row += width)
                for (Index at = row; at < row + part.targets; at += LANES)
                    store(to + at, load(to + at) + load(from + at));
        }
    }
};

class Filter {
  public:
    Filter(const Plan& plan, bool depthwise) : taps(plan.taps()) {
        bool last = plan.channels_last && plan.channels > 1;
        Index filter_step = plan.channels * taps, channel_step = last ? 1 : taps;
        bool swapped = plan.transposed() && !depthwise;
        tap_step = last ? plan.channels : 1;
        source_step = swapped ? filter_step : channel_step;
        target_step = swapped ? channel_step : filter_step;
    }

    Index source_step, target_step, tap_step;

    // At most `count` of a part's source channels, from `first` on.
    FilterPart some(FilterPart part, Index first, Index count) const {
        return {part.offset + first * source_step, min(count, part.sources - first), part.targets};
    }

    // Backward-data reads a short run from each filter. Without this, each read stalls.
    INLINE void prefetch_runs(const Element* data, FilterPart part) const {
        if (target_step > 1 && target_step < source_step)
            for (Index source = 0; source < part.sources; source++)
                for (Index at = 0; at < part.targets * target_step; at += LINE)
                    prefetch(data + part.offset + source * source_step + at);
    }

    APART void read(const Element* data, FilterPart part, Panel panel) const {
        prefetch_runs(data, part);
        auto row = [&](Index offset, Real* to) { read_channels(data + offset, part.targets, to); };
        visit(part, panel, row, [&](Strip strip, Cursor to) { read_strip(data, strip, to); });
    }

    APART void write(const Output& output, FilterPart part, Panel panel) const {
        auto row = [&](Index at, Real* from) { write_channels(output, at, 0, part.targets, from); };
        auto run = [&](Strip strip, Cursor from) { write_strip(output, strip, from, 0); };
        visit(part, panel, row, run);
    }

  private:
    Index taps;

    // Follows the axis that is adjacent in the caller's array: targets, sources, or else taps.
    template <class Row, class Run>
    INLINE void visit(FilterPart part, Panel panel, Row row, Run run) const {
        if (target_step == 1) {
            for (Index source = 0; source < part.sources; source++)
                for (Index tap = 0; tap < taps; tap++)
                    row(part.offset + source * source_step + tap * tap_step,
                        panel.data + tap * panel.plane + source * panel.width);
            return;
        }
        for (Index at = 0; at < part.targets; at += LANES) {
            auto strip = [&](Index offset, Index count) {
                Index lanes = min(LANES, part.targets - at);
                return Strip{part.offset + at * target_step + offset, count, lanes, target_step};
            };
            if (source_step == 1) {
                for (Index tap = 0; tap < taps; tap++)
                    run(strip(tap * tap_step, part.sources),
                        Cursor{panel.data + at + tap * panel.plane, part.sources, panel.width, 0});
                continue;
            }
            Index together = source_step == taps ? part.sources : 1;
            for (Index source = 0; source < part.sources; source += together)
                run(strip(source * source_step, together * taps),
                    Cursor{panel.data + at + source * panel.width, taps, panel.plane, panel.width});
        }
    }
};
