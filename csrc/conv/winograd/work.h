// The estimate of Winograd's transforms, products and checks.
#pragma once

#include "conv/padding.h"
#include "conv/tiled/work.h"
#include "conv/winograd/decomposition.h"
#include "conv/winograd/mixing.h"

namespace winograd {

class WinogradWork {
  public:
    WinogradWork(const TiledWork& all, const Decomposition& parts)
        : all(all), plan(all.plan), parts(parts), tile(parts.target_squares(plan.tile_at(0))),
          squares(parts.target_squares(all.cut.target.whole()).positions()) {}

    double seconds() const {
        // Loading the filter, or storing its gradient, takes as long as a few more squares.
        const double rows = squares + all.tiles * (all.sums_filter ? 4.5 : 2.2);
        const double products = all.multiplying(rows * parts.products() * all.pairs, all.cut.chunk);
        return products * 1.15 + each_tile() * all.groups * squares / tile.positions() + checking();
    }

    // The check also looks at each tap and, except in backward-filter, at each plane.
    double packing_moves() const {
        const double each_tap = all.sums_filter ? 2.7 : 2.9;
        const double each_plane = 0.35 * parts.directions() + (all.sums_filter ? 0 : 0.3);
        return each_tap * all.taps + each_plane * parts.planes();
    }

    // The time that backward-filter's check takes to find enough S in noise, or else to sum it.
    // It needs this share of the norms' product, of which the least S is about half.
    double paying(double share, double plain_seconds) const {
        double kept = 1;  // the outermost taps read padding at some positions, so S is smaller
        for (int at = 0; at < AXES; at++) {
            const Index lost = parts.axes[at].taps * parts.axes[at].pieces / 2;
            kept *= max(0.01, 1 - 1.0 * lost / plan.output[at]);
        }
        const double accounts = all.tiles * all.pairs * all.taps * cost::MOVE;
        return min(1.0, share / (0.5 * kept)) * (plain_seconds + 4 * accounts) + accounts / 4;
    }

    // Whether the results of large squares read so much padding that their S is too small.
    bool doubts_padded() const {
        const double useful = useful_share(plan, 2) * useful_share(plan, 3);
        return useful < 0.1 && min(parts.axes[2].cells, parts.axes[3].cells) >= 4;
    }

  private:
    const TiledWork& all;
    const Plan& plan;
    const Decomposition& parts;
    const Box tile;  // in squares
    const double squares;

    // The transforms of one group in one tile.
    double each_tile() const {
        const double chunks = all.cut.chunks, blocks = all.blocks, points = parts.points;
        // The vectors in the spectra of the group's source, and of a block's targets.
        const double inputs = parts.source_squares(tile).positions() * points *
                              parts.source_phases * all.read / all.groups;
        const double outputs = tile.positions() * points * parts.target_phases * all.width;
        double moves = parts.directions() * (0.6 * inputs * all.sharers + 0.4 * outputs * blocks);
        // Each term of each group is added to the spectra. The check mixes those of the source.
        const double terms = 1.0 * parts.products() / parts.sums();
        const double runs = terms * chunks * ceil_div(all.cut.chunk, GROUP);
        if (!all.sums_filter) moves += 0.75 * outputs * blocks * runs + 0.7 * inputs * all.sharers;
        else moves += 0.3 * (inputs * all.sharers + outputs * blocks);  // their norms
        const double spilled = max(0.0, (inputs + outputs) * VECTOR_BYTES - 0.8 * CACHES.core);
        return moves * cost::MOVE + spilled * (all.sharers + blocks) * cost::STREAM / 4 +
               5 * parts.products() * blocks * chunks * cost::STEP;
    }

    // The check reads each source, and each dy, and then has a few steps for each position.
    double checking() const {
        const double results = all.groups * all.targets;
        const double reads = all.read * all.sharers + (all.sums_filter ? results : 0);
        double each = (reads + 4 * all.groups * all.sharers) * cost::MOVE;
        // Sums of few terms are more often in doubt.
        const Index few = parts.terms() > parts.target_phases ? 16 : 7;
        if (all.sources <= few && !all.sums_filter) each += results * VECTOR_BYTES * 0.6e-9;
        return all.positions * each;
    }
};

}  // namespace winograd
