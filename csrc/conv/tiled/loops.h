// The loops over tiles, blocks and chunks that the direct, depthwise and Winograd methods share.
//
// The Kernel does the work on one tile, and is the only part in which those methods differ.
#pragma once

#include "base/team.h"
#include "conv/tiled/schedules.h"
#include "conv/tiled/work.h"

// Whether a Kernel has `blocks_at_once` and `convolve_sparsely`, as in sparse/forward.h.
template <class Kernel>
constexpr bool SKIPS_ZEROS = false;

template <class Kernel>
class Tiled {
  public:
    APART Tiled(const Plan& plan, char* workspace)
        : plan(plan),
          cut(plan, Kernel::LANES_HOLD, Kernel::BLOCK_VECTORS, Kernel::most_chunk(plan)),
          memory{workspace}, panel_size(Kernel::planes(plan) * cut.plane),
          panels(cut.groups * cut.blocks * cut.chunks),
          parts(plan.pass == BACKWARD_FILTER ? min(plan.position_parts, plan.tiles()) : 1),
          block_parts(min(cut.blocks, ceil_div(plan.channel_parts, cut.groups))), unit(unit_of()) {
        filters = memory.take(panels * panel_size, plan.whole_filter && !plan.frozen ? parts : 0);
        team.reserve(*this, plan, memory);
    }

    Index bytes() const { return memory.used; }

    PLANNING double seconds() const {
        Arena nowhere{nullptr};
        const TiledWork work(cut, block_parts);
        return work.seconds(Worker(*this, nowhere).kernel.work(work));
    }

    Packing packing() const {
        Packing packing{panels * panel_size, {cut.groups * cut.blocks}};
        // Winograd's panels are ordered by phase, and the padding decides each phase's taps.
        for (int axis = 1; axis < AXES && Kernel::TRANSFORMS && plan.transposed(); axis++) {
            const Index before = plan.before[axis], stride = plan.stride[axis];
            packing.layout[axis] = before - floor_div(before, stride) * stride;
        }
        return packing;
    }

    APART void pack(const Element* w, Real* packed) {
        filters = packed;
        each_panel([&](Kernel& kernel, FilterPart part, Real* panel) {
            kernel.pack(w, part, panel);
        });
    }

    APART void run(const Operands& operands) {
        if (plan.pass == BACKWARD_FILTER) return sum_filter(operands);
        if (plan.frozen) filters = (Real*)operands.second;  // what `pack` has made
        else if (plan.whole_filter) pack(operands.second, filters);
        // Cores differ in speed. With few tiles, a thread that is done takes over some blocks.
        const Index tiles = plan.tiles(), items = tiles * cut.groups * block_parts;
        const Index wanted = ceil_div(ITEMS_FOR_A_THREAD * plan.threads(), items);
        const bool is_sliced = !Kernel::TRANSFORMS && plan.threads() > 1;
        const Index slices = is_sliced ? min(wanted, ceil_div(cut.blocks / unit, block_parts)) : 1;
        each_share(tiles, slices, [&](Worker& worker, Index tile, Index group, Range blocks) {
            convolve_tile(operands, worker, tile, group, blocks);
        });
    }

  private:
    static constexpr Index ITEMS_FOR_A_THREAD = 4;  // more would cost more than they even out

    // One thread's buffers.
    struct Worker {
        Ahead ahead;
        Kernel kernel;
        Real* panel;
        Index source = -1;  // the tile and group that the kernel has read

        Worker(const Tiled& owner, Arena& arena)
            : kernel(owner.cut, arena, ahead),
              panel(arena.take(owner.plan.whole_filter ? 0 : owner.panel_size)) {}
    };

    const Plan& plan;
    const Blocking cut;
    Arena memory;
    const Index panel_size, panels;
    const Index parts;  // partial sums of the filter's gradient, each over its own tiles
    const Index block_parts;
    const Index unit;  // blocks that stay together
    Real* filters;
    Team<Worker> team;

    Index unit_of() const {
        Index wanted = 1;
        if constexpr (SKIPS_ZEROS<Kernel>) wanted = Kernel::blocks_at_once(cut);
        return cut.blocks % (wanted * block_parts) ? 1 : wanted;
    }

    Real* panel_of(const Worker& worker, Index part, Index group, Index block, Index chunk) const {
        if (!plan.whole_filter) return worker.panel;
        Index number = (group * cut.blocks + block) * cut.chunks + chunk;
        return filters + (part * panels + number) * panel_size;
    }

    template <class Work>
    void each_share(Index count, Index slices, Work work) const {
        Index each = count * cut.groups;
        team.share_out(*this, block_parts * each * slices, [&](Worker& worker, Index number) {
            Index item = number / slices, part = item / each * slices + number % slices;
            const Range units = share(cut.blocks / unit, block_parts * slices, part);
            const Range blocks{units.first * unit, units.count * unit};
            work(worker, item % each / cut.groups, item % cut.groups, blocks);
        });
    }

    template <class Work>
    void each_panel(Work work) const {
        team.share_out(*this, panels, [&](Worker& worker, Index number) {
            Index rest = number / cut.chunks;
            FilterPart part = cut.part(rest / cut.blocks, rest % cut.blocks, number % cut.chunks);
            work(worker.kernel, part, filters + number * panel_size);
        });
    }

    void convolve_tile(const Operands& operands, Worker& worker, Index tile, Index group,
                       Range blocks) const {
        Kernel& kernel = worker.kernel;
        if constexpr (Kernel::TRANSFORMS) kernel.begin_item(operands.second);
        if (Index source = tile * cut.groups + group; source != worker.source) {
            kernel.read_source(operands.first, plan.tile_at(tile), cut.sources(group));
            if (plan.groups == 1) look_ahead(operands, worker, tile);
            worker.source = source;
        }
        if constexpr (SKIPS_ZEROS<Kernel>)
            blocks = kernel.convolve_sparsely(
                operands.result, panel_of(worker, 0, group, blocks.first, 0), group, blocks);
        for (Index block = blocks.first; block < blocks.first + blocks.count; block++) {
            kernel.set_target(operands.result, cut.targets(group, block));
            for (Index chunk = 0; chunk < cut.chunks; chunk++) {
                FilterPart part = cut.part(group, block, chunk);
                Real* panel = panel_of(worker, 0, group, block, chunk);
                if (!plan.whole_filter) kernel.pack(operands.second, part, panel);
                kernel.convolve(panel, part, chunk);
            }
            kernel.write_target();
        }
    }

    // A thread's next tile is most likely the one that follows. Where threads divide the channels,
    // each leaves the target alone, since much of it belongs in the others' caches.
    void look_ahead(const Operands& operands, Worker& worker, Index tile) const {
        const Output& result = operands.result;
        Region source, z, target;
        if (!plan.ends_run(tile)) {
            const Box next = plan.tile_at(tile + 1);
            bool skips = !plan.transposed() && plan.stride[3] > plan.span(3);
            if (!skips) source = cut.source.region(operands.first, plan.source_of(next));
            if (block_parts == 1) target = cut.target.region(result.data, next);
            if (target.data && result.z != result.data) z = cut.target.region(result.z, next);
        }
        Index blocks = ceil_div(cut.blocks, block_parts);
        bool first_use = worker.source < 0 && plan.frozen;
        bool large = blocks * cut.chunks * panel_size > 2 * cached();
        double pairs = 1.0 * plan.source_channels() * blocks * cut.width;
        worker.ahead.begin_tile(Kernel::products(plan) * pairs * plan.tile_at(tile).positions(),
                                plan.whole_filter && (first_use || large), source, z, target);
    }

    void sum_filter(const Operands& operands) const {
        each_share(parts, 1, [&](Worker& worker, Index part, Index group, Range blocks) {
            if constexpr (Kernel::TRANSFORMS) worker.kernel.begin_item(nullptr);
            Range tiles = share(plan.tiles(), parts, part);
            for (Index done = 0; done < tiles.count; done++) {
                Box box = plan.tile_at(tiles.first + done);
                worker.kernel.read_source(operands.first, box, cut.sources(group));
                for (Index block = blocks.first; block < blocks.first + blocks.count; block++)
                    correlate_block(operands, worker, part, group, block, done > 0);
            }
        });
        if (!plan.whole_filter) return;
        each_panel([&](Kernel& kernel, FilterPart part, Real* panel) {
            for (Index number = 1; number < parts; number++) {
                Real* other = panel + number * panels * panel_size;
                if constexpr (Kernel::TRANSFORMS) kernel.add_panel(part, panel, other);
                else cut.panel(panel).add(cut.panel(other), Kernel::planes(plan), part);
            }
            kernel.unpack(operands.result, part, panel);
        });
    }

    // Unless the workspace holds the whole filter, one thread takes all tiles and adds into dw.
    void correlate_block(const Operands& operands, Worker& worker, Index sum, Index group,
                         Index block, bool adds) const {
        Output dw = operands.result;
        if (adds) dw.z = dw.data, dw.beta = 1;
        worker.kernel.read_gradient(operands.second, cut.targets(group, block));
        for (Index chunk = 0; chunk < cut.chunks; chunk++) {
            FilterPart part = cut.part(group, block, chunk);
            Real* panel = panel_of(worker, sum, group, block, chunk);
            worker.kernel.correlate(panel, part, chunk, adds && plan.whole_filter);
            if (!plan.whole_filter) worker.kernel.unpack(dw, part, panel);
        }
    }
};
