// Any layer, as the product of a tile of windows with the panels of the filter.
//
// Groups with few filters are merged into one that fills a panel, with zeros between them.
#pragma once

#include "base/offers.h"
#include "int8/tile.h"
#include "int8/windows.h"

class Direct {
  public:
    static bool applies(const Task&) { return true; }

    static void offer(Offers& offers) {
        // A deep tile should still fit the core's cache.
        const Index depth = offers.task.channels * offers.task.taps();
        auto within = [&](Index rows) { return min(rows, max(24LL, CACHES.core / 3 / depth)); };
        for (Division division : offers.divisions) {
            // Threads with few positions each would all fetch the whole filter. In a network that
            // comes from memory, which a timing of the layer alone does not show.
            const bool is_thin = volume(offers.task.output) < 48 * division.position_parts;
            const bool is_spare = division.position_parts > offers.divisions.list[0].position_parts;
            if (offers.exhaustive || !(offers.task.frozen && is_thin && is_spare))
                offers.add_tiles(division, {within(112)}, {24, within(56), within(224)});
        }
    }

    // A tile is any run of positions. All are about equal, and threads get equally many.
    static void fit(Plan& plan) {
        const Index positions = volume(plan.output);
        const Index tiles = round_up(ceil_div(positions, plan.tile_positions), plan.position_parts);
        plan.tile[0] = plan.tile[1] = plan.tile[2] = 1;
        plan.tile[3] = min(positions, round_up(ceil_div(positions, tiles), ROWS));
    }

    Direct(const Plan& plan, Arena& memory)
        : plan(plan), merged(groups_to_merge(plan)), channels(merged * plan.channels),
          filters(merged * plan.filters), depth(channels * plan.taps()), pitch(round_up(depth, 8)),
          group_panels(ceil_div(filters, PANEL)), panels(plan.groups / merged * group_panels),
          panel_vectors((1 + pitch / 4) * VECTORS), tile_rows(plan.tile[3]),
          tiles(ceil_div(volume(plan.output), tile_rows)), windows(plan, channels, pitch) {
        team.reserve(*this, plan, memory);
    }

    Packing packing() const { return {panels * panel_vectors * LANES, {PANEL, merged}}; }

    void pack(const std::int8_t* w, Words* packed) const {
        team.share_out(*this, panels, [&](Worker& worker, Index panel) {
            pack_panel(w, panel, (std::int32_t*)(packed + panel * panel_vectors), worker.tile.data);
        });
    }

    void run(const Byte* x, const Words* packed, const Finish& finish) const {
        const Index parts = min(plan.channel_parts, panels), positions = volume(plan.output);
        team.share_out(*this, parts * tiles, [&](Worker& worker, Index item) {
            const Index start = item % tiles * tile_rows;
            const Range rows{start, min(tile_rows, positions - start)};
            const Range own = share(panels, parts, item / tiles);
            for (Index at = own.first, end = at + own.count, count; at < end; at += count) {
                count = min(end - at, group_panels - at % group_panels);
                windows.copy(worker.tile.data, x + at / group_panels * channels, rows);
                compute(worker, packed, rows, {at, count}, finish);
            }
        });
    }

    double seconds() const {
        const double positions = volume(plan.output), parts = min(plan.channel_parts, panels);
        const double vectors = positions * panels * VECTORS;
        const double copied = positions * max<double>(plan.groups / merged, parts);
        const double copies = copied * windows.copies_for_each_position();
        const double filter_bytes = 4.0 * packing().size;
        const double work = vectors * (pitch / 4 * QUAD_COST + FINISH_COST) * cost::MULTIPLY +
                            (copied * pitch / VECTOR_BYTES + copies) * cost::MOVE +
                            tiles * (panels * 8 * cost::STEP + filter_bytes * cost::STREAM / 4);
        return cost::shared(work, tiles * parts, plan.threads());
    }

    double packing_seconds() const {
        const double bytes = 4.0 * packing().size;
        const double moves = bytes / 4 + (has_plain_rows() ? 0 : plan.filter_size());
        return cost::shared(moves * cost::SCALAR, panels, plan.threads());
    }

  private:
    // In multiply-adds of vectors of floats.
    static constexpr double QUAD_COST = HAS_DOT ? 1.5 : HAS_PAIR_SUMS ? 3 : 5, FINISH_COST = 8;

    struct Worker {
        Tile tile;
        Words* const sums;

        Worker(const Direct& owner, Arena& memory)
            : tile(owner.tile_rows, owner.depth, Source(owner.plan, SIGNED_X).zero, memory),
              sums(memory.take<Words>(ROW, owner.tile_rows)) {}
    };

    const Plan& plan;
    const Index merged, channels, filters;  // groups, and what they have together
    const Index depth, pitch;               // bytes in a row of a tile, and those with padding
    const Index group_panels, panels, panel_vectors, tile_rows, tiles;
    const Windows windows;
    Team<Worker> team;

    // Multiplies the tile by some panels of one group.
    void compute(Worker& worker, const Words* packed, Range rows, Range own,
                 const Finish& finish) const {
        constexpr Index TOGETHER = COLUMNS / PANEL;
        const Index group = own.first / group_panels;
        worker.tile.prepare(rows.count, own.count);
        for (Index done = 0; done < own.count; done += TOGETHER) {
            const Index panel = own.first + done, count = min(TOGETHER, own.count - done);
            worker.tile.multiply(packed + panel * panel_vectors, count, worker.sums);
            const Index filter = (panel - group * group_panels) * PANEL;
            const Range written{group * filters + filter, min(count * PANEL, filters - filter)};
            finish.run(worker.sums, rows, written);
        }
    }

    static Index groups_to_merge(const Task& task) {
        Index count = max<Index>(1, PANEL / task.filters);
        while (task.groups % count) count--;
        return count;
    }

    // Whether each filter lies in w as a window lies in a tile.
    bool has_plain_rows() const {
        const bool is_in_order = plan.channels_last || plan.channels == 1 || plan.taps() == 1;
        return is_in_order && merged == 1 && !plan.flip;
    }

    void pack_panel(const std::int8_t* w, Index panel, std::int32_t* to, Byte* row) const {
        for (Index lane = 0; lane < PANEL; lane++) {
            const Index filter = panel % group_panels * PANEL + lane;
            std::memset(row, 0, round_up(pitch, VECTOR_BYTES));
            if (filter < filters) arrange(w, panel / group_panels * filters + filter, row);
            Words total{};
            for (Index at = 0; at < pitch; at += LANES) total += load_bytes<true>(row + at);
            to[lane] = 0;
            for (Index at = 0; at < LANES; at++) to[lane] += std::int32_t(total[at]);
            for (Index quad = 0, quads = pitch / 4; quad < quads; quad++)
                write(to + (1 + quad) * PANEL + lane, read<std::int32_t>(row + 4 * quad));
        }
    }

    // Copies one filter's weights into the order of a window.
    void arrange(const std::int8_t* w, Index filter, Byte* row) const {
        const Index taps = plan.taps(), own = plan.channels;
        w += filter * taps * own, row += filter / plan.filters % merged * own;
        if (has_plain_rows()) return void(std::memcpy(row, w, depth));
        const Index tap_step = plan.channels_last ? own : 1, step = plan.channels_last ? 1 : taps;
        for (Index tap = 0; tap < taps; tap++, row += channels) {
            const std::int8_t* from = w + (plan.flip ? taps - 1 - tap : tap) * tap_step;
            for (Index channel = 0; channel < own; channel++) row[channel] = from[channel * step];
        }
    }
};
