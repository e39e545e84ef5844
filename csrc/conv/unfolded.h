// The windows of x as a matrix, for layers with few channels and many filters.
//
// Forward and backward-filter are then the products of pointwise.h. Backward-data is here: dy times
// the filter gives the windows of dx, which are folded into dx.
//
// Vectors run along each filter's own elements. So they are full however few the channels, and the
// filter is read in the order in which it lies. A slice is the channels that are made at a time.
#pragma once

#include "base/team.h"
#include "conv/method.h"
#include "conv/planes.h"
#include "conv/product.h"
#include "conv/sparse/gradient.h"
#include "conv/unfolding.h"
#ifndef SIXTEEN_BITS
#include "conv/pointwise.h"
#endif

class FoldedConvolution : public PacksNothing {
  public:
    // The channels of the narrowest slice.
    static Index grain_of(const Task& task) {
        return !task.channels_last ? 1 : task.channels % LANES ? task.channels : LANES;
    }

    FoldedConvolution(const Plan& plan, char* workspace)
        : plan(plan), memory{workspace}, dy(plan.output, plan.filters, plan.channels_last),
          positions(most_positions()), grain(grain_of(plan)), slices(count_slices()),
          chunks(ceil_div(plan.filters, MOST_TERMS)) {
        team.reserve(*this, plan, memory);
    }

    Index bytes() const { return memory.used; }

    PLANNING double seconds() const {
        const double windows = positions, terms = plan.filters, channels = plan.channels;
        const double vectors = ceil_div(plan.channels * plan.taps(), LANES);
        const double each = cost::MULTIPLY * (1 + 2 / min<double>(vectors, MOST_VECTORS));
        double moves = vectors * (terms + windows * chunks);
        moves += windows * std::ceil(terms / LANES) * plan.channel_parts * (2 - plan.channels_last);
        moves += 2 * volume(plan.tile) * channels / min(LANES, max(plan.tile[3], plan.channels));
        double tile = windows * vectors * terms * each + moves * cost::MOVE;
        tile += Unfolding::seconds(plan, windows);
        tile += cost::streaming(plan.filter_size() * sizeof(Real));
        // Even the narrowest slice's windows may exceed the cache. Each panel passes over them.
        const double spilling = cost::streaming(windows * grain * plan.taps() * sizeof(Real));
        tile += spilling * channels / grain * 2 * (1 + chunks);
        const double work = plan.tiles() * tile + cost::streaming_activations(plan);
        return cost::shared(work, 1.0 * plan.tiles() * min(plan.channel_parts, slices),
                            plan.threads());
    }

    APART void run(const Operands& operands) const {
        team.share_out(*this, plan.tiles() * slices, [&](Worker& worker, Index item) {
            const Box tile = plan.tile_at(item / slices), source = source_of(tile);
            const Range grains = share(plan.channels / grain, slices, item % slices);
            const Range channels{grains.first * grain, grains.count * grain};
            if (std::exchange(worker.tile, item / slices) != item / slices)
                read_source(operands.first, source, worker);
            std::fill_n(worker.sums, tile.positions() * channels.count, 0);
            if (source.positions() > 0) {
                multiply_slice(operands.second, channels, source.positions(), worker);
                Unfolding(plan, tile, channels.count).fold(worker.windows, source, worker.sums);
            }
            write(operands.result, tile, channels, worker.sums);
        });
    }

  private:
    static constexpr Index MOST_TERMS = 128;  // in a panel

    struct Worker {
        Patch source, windows;
        Real *panel, *sums;
        Row* rows;
        Index tile = -1;  // whose source has been read

        Worker(const FoldedConvolution& owner, Arena& arena) {
            const Plan& plan = owner.plan;
            const Index channels = round_up(ceil_div(plan.channels, owner.slices), owner.grain);
            auto take = [&](Index width) {
                return Patch{arena.take(pitch_for(width), owner.positions), pitch_for(width)};
            };
            source = take(plan.filters), windows = take(channels * plan.taps());
            panel = arena.take(ceil_div(plan.filters, owner.chunks) * PANEL_WIDTH);
            sums = arena.take(plan.tile_at(0).positions() * channels + LANES);
            rows = arena.take<Row>(owner.positions);
        }
    };

    const Plan& plan;
    Arena memory;
    const Activations dy;
    const Index positions;  // the most of dy that a tile reads
    const Index grain;      // channels, of which a slice has a multiple
    const Index slices, chunks;
    Team<Worker> team;

    Index most_positions() const {
        Box box = plan.source_of(plan.tile_at(0));
        for (int axis = 0; axis < AXES; axis++)
            box.size[axis] = min(box.size[axis], dy.shape[axis]);
        return box.positions();
    }

    // So many that a slice's windows fit the core's cache, if the grain allows.
    Index count_slices() const {
        const Index fitting = max<Index>(1, cached() / positions / plan.taps());
        const Index wanted = round_up(ceil_div(plan.channels, fitting), plan.channel_parts);
        return min(wanted, plan.channels / grain);
    }

    Box source_of(const Box& tile) const {
        const Box reach = plan.source_of(tile);
        Box inside = dy.clipped(reach);
        for (int axis = 0; axis < AXES; axis++) inside.start[axis] += reach.start[axis];
        return inside;
    }

    void read_source(const Element* data, const Box& source, Worker& worker) const {
        dy.read(data, source, {0, plan.filters}, worker.source);
        for (Index row = 0; row < source.positions(); row++)
            worker.rows[row] = {row * worker.source.pitch, row * worker.windows.pitch};
    }

    // In channels-last order, some of the channels are a run of their own at each tap.
    void multiply_slice(const Element* w, Range channels, Index rows, const Worker& worker) const {
        const bool apart = plan.channels_last && slices > 1;
        const Index runs = apart ? plan.taps() : 1, length = channels.count * plan.taps() / runs;
        const Index step = plan.channels * plan.taps();
        w += channels.first * (apart ? 1 : plan.taps());
        for (Index chunk = 0; chunk < chunks; chunk++) {
            const Range terms = share(plan.filters, chunks, chunk);
            for (Index run = 0; run < runs; run++)
                for (Index at = 0; at < length; at += PANEL_WIDTH) {
                    const Range columns{run * length + at, min(PANEL_WIDTH, length - at)};
                    const Element* from = w + terms.first * step + run * plan.channels + at;
                    copy_panel(from, terms.count, step, columns.count, worker.panel);
                    multiply_panel(worker, terms, rows, columns);
                }
        }
    }

    static void multiply_panel(const Worker& worker, Range terms, Index rows, Range columns) {
        const Index width = round_up(columns.count, LANES);
        const Sums sums = Output::buffer(worker.windows.data + columns.first, terms.first > 0);
        const Segment whole{};
        Ahead ahead;
        multiply<false>({worker.source.data + terms.first, worker.panel, sums, worker.rows, rows,
                         &whole, 1, terms.count, 1, width, width},
                        ahead);
    }

    // The sums are ordered as dx is.
    void write(const Output& result, const Box& tile, Range channels, Real* sums) const {
        PlaneCopier dx(plan.input, plan.channels, plan.channels_last);
        if (dx.interleaved) {
            dx.array.write(result, tile, channels, {sums, channels.count});
            return dx.array.finish(result, tile, channels);
        }
        dx.planes = {{1, 1, 1, 1}, tile.size, tile.size[3]};
        dx.planes.channel = dx.planes.step[0], dx.planes.step[0] *= channels.count;
        dx.write(result, tile, channels, sums);
    }
};

struct UnfoldedMethod : UsualMethod {
    static bool applies(const Task& task) {
        if (task.groups > 1 || task.flip || is_pointwise(task)) return false;
#ifndef SIXTEEN_BITS
        if (pointwise::PointwiseMethod::spares_transposing(task)) return true;
#endif
        return task.transposed();
    }

    // Threads may also divide the channels, however few those are.
    PLANNING static void offer(Offers& offers) {
        const Task& task = offers.task;
        if (task.filters < 16) return;  // too few to repay the moving of each window
        if (task.transposed() && !windows_fit(task)) return;
        // With many positions "direct" is about as quick on dense data, and far quicker on zeros.
        const bool skipping_wins = SparseGradient::serves(task) && volume(task.output) >= 256;
        if (skipping_wins && !offers.exhaustive) return;
        for (Division division : offers.divisions) add(offers, division);
        add(offers, {1, offers.divisions.begin()->threads()});
    }

    template <class Use>
    static void with(const Plan& plan, char* workspace, Use use) {
#ifndef SIXTEEN_BITS
        if (!plan.transposed()) return pointwise::PointwiseMethod::with(plan, workspace, use);
#endif
        use(FoldedConvolution(plan, workspace));
    }

  private:
    // Whether the core's cache holds the windows that overlap one position of dx.
    static bool windows_fit(const Task& task) {
        double bytes = FoldedConvolution::grain_of(task) * task.taps() * sizeof(Real);
        for (int axis = 1; axis < AXES; axis++)
            bytes *= min(ceil_div(task.span(axis), task.stride[axis]), task.output[axis]);
        return bytes <= CACHES.core;
    }

    static void add(Offers& offers, Division division) {
        const Task& task = offers.task;
#ifndef SIXTEEN_BITS
        if (!task.transposed()) return pointwise::PointwiseMethod::add(offers, division);
#endif
        const Index spread = ceil_div(volume(task.input), volume(task.output));
        const Index tile = 256 * power_of_two_within(min<Index>(spread, 1 << 16));
        offers.add_tiles(division, {tile, tile * 4}, {tile / 4, tile * 16});
    }
};
