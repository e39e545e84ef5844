// The method "direct", with a second way through a frozen forward pass: in a tile that has many
// zeros, as after a ReLU, it skips them. The tuner times only dense data and cannot make this
// choice, so each tile makes it at run time, from its own values.
#pragma once

#include "conv/direct.h"
#include "conv/sparse/product.h"

class SparseDirect : public Direct<false> {
  public:
    APART SparseDirect(const Blocking& cut, Arena& arena, Ahead& ahead)
        : Direct(cut, arena, ahead), serves(may_skip_zeros(cut) && !skipping.any()),
          panels(blocks_at_once(cut)),
          sums(arena.take(serves * plan.tile_at(0).positions() * panels * PANEL_WIDTH)) {}

    // The blocks that should stay together when threads share them out.
    static Index blocks_at_once(const Blocking& cut) {
        if (!may_skip_zeros(cut)) return 1;
        const Index parts = ceil_div(cut.plan.channel_parts, cut.groups);
        for (Index count = MOST_PANELS; count > LEAST_PANELS; count--)
            if (cut.blocks % (count * parts) == 0) return count;
        return LEAST_PANELS;
    }

    // Zero times an infinity or a NaN is NaN, so such a weight rules out skipping. To mark it, the
    // spare vector behind a frozen panel's first plane holds the sum of its weights times zero.
    APART void pack(const Element* w, FilterPart part, Real* panel) {
        Direct::pack(w, part, panel);
        if (!plan.frozen || cut.chunk < LANES) return;
        Vector zeros{};
        for (Index tap = 0; tap < plan.taps(); tap++)
            for (Index row = 0; row < part.sources; row++)
                for (Index at = 0; at < part.targets; at += LANES)
                    zeros += 0 * load(panel + tap * cut.plane + row * cut.width + at);
        store(panel + cut.plane - LANES, zeros);
    }

    // Computes those of a tile's blocks for which skipping pays, and returns the others.
    APART Range convolve_sparsely(const Output& result, const Real* panel, Index group,
                                  Range blocks) {
        if (!serves || blocks.count < panels || !has_many_zeros()) return blocks;
        for (; blocks.count >= panels && are_finite(panel); panel += panels * block_size()) {
            set_target(result, {cut.targets(group, blocks.first).first, panels * PANEL_WIDTH});
            for (Index chunk = 0; chunk < cut.chunks; chunk++) convolve_chunk(panel, chunk);
            write_target();
            blocks.first += panels, blocks.count -= panels;
        }
        return blocks;
    }

  private:
    // A row's sums take 8 to 12 registers. The more, the fewer times are its zeros looked for.
    static constexpr int LEAST_PANELS = 8 / MOST_VECTORS, MOST_PANELS = 12 / MOST_VECTORS;
    // With a greater share of values that are not zeros, the dense product is quicker.
    static constexpr double MOST_DENSITY = 0.6;

    const bool serves;
    const Index panels;  // in a product
    Real* const sums;

    static bool may_skip_zeros(const Blocking& cut) {
        const Plan& plan = cut.plan;
        const bool is_whole = plan.channels % LANES == 0 && cut.width == PANEL_WIDTH &&
                              cut.blocks * PANEL_WIDTH == plan.filters;
        const bool repays =
            plan.channels >= 32 && cut.blocks >= LEAST_PANELS && volume(plan.tile) >= 24;
        return plan.frozen && plan.pass == FORWARD && cut.target.adjacent && is_whole && repays;
    }

    Index panel_size() const { return plan.taps() * cut.plane; }
    Index block_size() const { return cut.chunks * panel_size(); }

    // Judges by a sample: the channels under the middle tap, at some of the tile's positions.
    bool has_many_zeros() const {
        const Real* middle = patch.data + phases->taps[phases->tap_count / 2].a;
        Index found = 0, looked = 0;
        for (Index row = 0; row < phases->row_count; row += 13, looked += plan.channels)
            for (Index at = 0; at < plan.channels; at += MASK_BITS)
                found += __builtin_popcountll(
                    nonzeros(middle + phases->rows[row].a + at, plan.channels - at));
        return found < MOST_DENSITY * looked;
    }

    bool are_finite(const Real* panel) const {
        Vector zeros{};
        for (Index number = 0; number < panels * cut.chunks; number++)
            zeros += load(panel + number * panel_size() + cut.plane - LANES);
        return !any(zeros != 0);
    }

    void convolve_chunk(const Real* first, Index chunk) {
        const Real* panel = first + chunk * panel_size();
        const Index length = min(cut.chunk, plan.channels - chunk * cut.chunk);
        const bool is_last = chunk == cut.chunks - 1;
        const Output result = output.from(cut.target.offset(box.start) + targets.first,
                                          targets.first);
        const Product product{patch.data + chunk * cut.chunk, panel,
                              result.term(chunk == 0, is_last), phases->rows, phases->row_count,
                              phases->taps, phases->tap_count, length, 1, cut.width, targets.count};
        const Real* following = is_last ? first + panels * block_size() : panel + panel_size();
        with_constant<LEAST_PANELS, MOST_PANELS>(panels, [&](auto count) {
            SparseProduct<count>(product, block_size(), sums).run(following);
        });
    }
};

template <>
constexpr bool SKIPS_ZEROS<SparseDirect> = true;

struct SparseDirectMethod : DirectMethod {
    template <class Use>
    static void with(const Plan& plan, char* workspace, Use use) {
        use(Tiled<SparseDirect>(plan, workspace));
    }
};
