// The depthwise layers of mobile networks: channels-last, 3, 5 or 7 taps wide, at stride 1 or 2.
//
// `Depthwise` serves far more layers, and pays for that at every vector. Here a window of
// neighbouring positions lists its cells' addresses once, with a row of zeros for the padding. Then
// a few channels at a time go down a column of such windows, so the cells and taps that they share
// stay in L1. A last, partial vector overlaps the one before it.
#pragma once

#include "base/team.h"
#include "conv/activations.h"
#include "conv/method.h"
#include "conv/padding.h"
#include "conv/window.h"

class Sliding {
  public:
    Sliding(const Plan& plan, char* workspace)
        : plan(plan), memory{workspace}, channels(plan.groups), vectors(ceil_div(channels, LANES)),
          source(plan.source_shape(), channels, true), target(plan.target_shape(), channels, true),
          each_vector(plan.taps() * LANES), size(vectors * each_vector),
          parts(sums_filter() ? min(plan.position_parts, plan.tiles()) : 1),
          panels(memory.take(size, plan.frozen ? 0 : parts)), height(streams() ? 1 : TALLEST) {
        team.reserve(*this, plan, memory);
    }

    Index bytes() const { return memory.used; }

    PLANNING double seconds() const {
        const double rows = 1.0 * volume(target.shape) / target.shape[3];
        const double windows = rows * ceil_div(target.shape[3], WINDOW);
        const double taps = plan.taps() * useful_share(plan, 1) * useful_share(plan, 2);
        const double each = WINDOW * (taps * 1.5 * cost::MULTIPLY + 0.5 * cost::MOVE);
        const double work = windows * (vectors * each + plan.channel_parts * 10 * cost::STEP) +
                            cost::streaming_activations(plan) / 2;
        const double packing = plan.frozen ? 0 : size / LANES * cost::MOVE;
        return packing + cost::shared(work, plan.tiles() * plan.channel_parts, plan.threads());
    }

    Packing packing() const { return {size}; }

    // A panel has all taps of one vector of channels, and then those of the next.
    APART void pack(const Element* w, Real* panel) const {
        for (Index v = 0; v < vectors; v++) {
            const Strip strip{first_channel(v) * plan.taps(), plan.taps(), LANES, plan.taps()};
            read_strip(w, strip, taps_of(panel, v));
        }
    }

    APART void run(const Operands& operands) const {
        if (sums_filter()) return sum_filter(operands);
        if (!plan.frozen) pack(operands.second, panels);
        const Real* panel = plan.frozen ? operands.second : panels;
        team.share_out(*this, plan.channel_parts * plan.tiles(), [&](Worker& worker, Index item) {
            const Range own = share(vectors, plan.channel_parts, item / plan.tiles());
            const Box box = plan.tile_at(item % plan.tiles());
            const bool ends_run = plan.ends_run(item % plan.tiles());
            with_geometry([&](auto taps, auto stride) {
                convolve<taps, stride>(operands, panel, worker, box, own, ends_run);
            });
        });
    }

  private:
    static constexpr int MOST_CELLS = (WINDOW - 1) * 2 + 7, TALLEST = 8;

    // One row of the source that a window reads.
    struct Line {
        const Real* start;
        Index first_tap;  // in a panel
        const Real* cells[MOST_CELLS];

        // Returns a function that loads one vector of any cell.
        INLINE auto at(Index channel) const {
            return [=](int cell, int) INLINED { return load(cells[cell] + channel); };
        }
    };

    struct Window {
        Index offset, width;  // in the target
        const Line *lines, *end;
    };

    struct Worker {
        Line* lines;
        Real *zeros, *partial;

        Worker(const Sliding& owner, Arena& arena)
            : lines(arena.take<Line>(owner.height * owner.plan.kernel[1] * owner.plan.kernel[2])),
              zeros(arena.take(owner.channels)),
              partial(arena.take(owner.sums_filter() * owner.size)) {
            if (zeros) std::fill_n(zeros, owner.channels, 0);
        }
    };

    const Plan& plan;
    Arena memory;
    const Index channels, vectors;
    const Activations source, target;
    const Index each_vector, size;  // of a panel
    const Index parts;              // partial sums of the filter's gradient
    Real* const panels;
    const Index height;  // of a column
    Team<Worker> team;

    // With few taps, a layer waits for what lies beyond L2 or in another core's. It is then read in
    // the order in which it lies, and fetched ahead.
    bool streams() const {
        const double bytes = plan.activations() * sizeof(Real) / plan.threads();
        return plan.taps() <= 9 && (plan.position_parts > 1 || bytes > CACHES.core);
    }

    bool sums_filter() const { return plan.pass == BACKWARD_FILTER; }
    INLINE Index first_channel(Index vector) const { return min(vector * LANES, channels - LANES); }

    // Backward-data is a forward pass with the taps reversed.
    Cursor taps_of(Real* panel, Index vector) const {
        const bool reversed = plan.flip != plan.transposed();
        Real* first = panel + vector * each_vector + (reversed ? each_vector - LANES : 0);
        return {first, plan.taps() + 1, reversed ? -LANES : LANES, 0};
    }

    Index first_cell(int axis, Index at) const {
        const Index before = plan.before[axis];
        return at * plan.stride[axis] - (plan.transposed() ? plan.span(axis) - 1 - before : before);
    }

    template <class Use>
    INLINE void with_geometry(Use use) const {
        with_constant<3, 7, 2>(plan.kernel[3], [&](auto taps) {
            with_constant<1, 2>(plan.stride[3], [&](auto stride) { use(taps, stride); });
        });
    }

    // Returns the end of the list. Rows of padding are left out.
    APART Line* list_lines(const Real* data, Line* end, Index n, Index d, Index h) const {
        for (Index i = 0; i < plan.kernel[1]; i++)
            for (Index j = 0; j < plan.kernel[2]; j++) {
                const Index slice = first_cell(1, d) + i * plan.dilation[1];
                const Index row = first_cell(2, h) + j * plan.dilation[2];
                if (!source.has(1, slice) || !source.has(2, row)) continue;
                end->start = data + source.offset(n, slice, row, 0);
                end++->first_tap = (i * plan.kernel[2] + j) * plan.kernel[3] * LANES;
            }
        return end;
    }

    // Lists the cells that some lines give to the windows at `w`.
    template <int Cells>
    INLINE void list_cells(Worker& worker, const Line* end, Index w) const {
        const Index first = first_cell(3, w), before = min<Index>(-first, Cells);
        const Index beyond = max<Index>(source.shape[3] - first, 0), pitch = channels;
        for (Line* line = worker.lines; line < end; line++) {
            const Real* cell = line->start + first * pitch;
            UNROLL for (int i = 0; i < Cells; i++, cell += pitch) line->cells[i] = cell;
            for (Index i = 0; i < before; i++) line->cells[i] = worker.zeros;
            for (Index i = beyond; i < Cells; i++) line->cells[i] = worker.zeros;
        }
    }

    // Calls visit(window, some of the `own` vectors) until a box is done.
    template <int Cells, class Visit>
    INLINE void each_window(const Real* data, Worker& worker, const Box& box, Range own,
                            Visit visit) const {
        const Index bands[AXES] = {box.size[0], box.size[1], ceil_div(box.size[2], height), 1};
        const Index most = height > 1 ? 2 * LINE / LANES : own.count, last = own.first + own.count;
        each_row(bands, [&](Index n, Index d, Index band) INLINED {
            n += box.start[0], d += box.start[1];
            Window column[TALLEST];
            const Window* const below = column + min(height, box.size[2] - band * height);
            Line* end = worker.lines;
            Index h = box.start[2] + band * height;
            for (Window* window = column; window < below; window++, h++) {
                Line* const lines = std::exchange(end, list_lines(data, end, n, d, h));
                *window = {target.offset(n, d, h, 0), 0, lines, end};
            }
            for (Index w = box.start[3], right = w + box.size[3]; w < right; w += WINDOW) {
                list_cells<Cells>(worker, end, w);
                const Index width = min<Index>(WINDOW, right - w);
                for (Index first = own.first; first < last; first += most)
                    for (const Window* at = column; at < below; at++)
                        visit(Window{at->offset + w * channels, width, at->lines, at->end},
                              Range{first, min(most, last - first)});
            }
        });
    }

    // A window's loads jump from cell to cell, which the CPU's own prefetcher cannot follow. But
    // the next window's cells are one run, of which each vector of channels fetches its share.
    template <int Cells>
    static INLINE void fetch_share(const Real* run, Index vector) {
        UNROLL for (Index at = 0; at < Cells * LANES; at += LINE)
            __builtin_prefetch(run + vector * Cells * LANES + at);
    }

    // What the window after this one will be the first to read: a part of the lowest rows.
    template <int Stride>
    struct Upcoming {
        const Real *runs[Stride], *targets;

        INLINE Upcoming(Index channels, const Window& window, int cells, const Real* target)
            : targets(target + max<Index>(WINDOW * channels, 512)) {
            const Index distance = max<Index>(cells - cells / 2, 512 / channels) * channels;
            UNROLL for (int i = 0; i < Stride; i++) {
                const bool has_line = window.end - window.lines > i;
                runs[i] = has_line ? window.end[-1 - i].cells[cells / 2] + distance : targets;
            }
        }

        INLINE void fetch(Index vector) const {
            UNROLL for (const Real* run : runs) fetch_share<WINDOW * Stride>(run, vector);
            fetch_share<WINDOW>(targets, vector);
        }
    };

    template <int Taps, int Stride>
    APART void convolve(const Operands& operands, const Real* panel, Worker& worker, const Box& box,
                        const Range own, bool ends_run) const {
        constexpr int CELLS = (WINDOW - 1) * Stride + Taps;
        const Output& result = operands.result;
        const Index pitch = channels, last = min((own.first + own.count) * LANES, channels);
        Index left = box.positions();
        auto sweep = [&](const Window window, const Range some) INLINED {
            const Index width = window.width;
            left -= width;
            const bool fetches = height == 1 && own.count == vectors && (left > 0 || !ends_run);
            const Output y = result.from(window.offset, 0);
            const Upcoming<Stride> upcoming(pitch, window, CELLS, y.data);
            // Overlapping vectors write some results twice, which must not add z twice.
            const bool is_plain = y.z != y.data && !y.scales && y.alpha == 1;
            for (Index v = some.first; v < some.first + some.count; v++) {
                const Index at = min(v * LANES, pitch - LANES);
                const Real* taps = panel + v * each_vector;
                if (fetches) upcoming.fetch(v);
                Vector sums[WINDOW][1] = {};
                for (const Line* line = window.lines; line < window.end; line++)
                    slide<Taps, Stride>(sums, taps + line->first_tap, LANES, width, line->at(at));
                if (is_plain && at >= own.first * LANES) {  // other threads' channels stay theirs
                    const Output from = y.from(at, at);
                    Output{from.data, from.bias, from.z, 1, y.beta, y.slope, y.activation}
                        .put(sums, LANES, [&](int r) INLINED { return r * pitch; },
                             [&](int r) INLINED { return r == 0 || r < width; });
                } else {
                    Real copy[WINDOW + 1][LANES];
                    UNROLL for (int r = 0; r < WINDOW; r++) store(copy[r], sums[r][0]);
                    put_rows(y, copy[0] + v * LANES - at, v * LANES, width);
                }
            }
        };
        each_window<CELLS>(operands.first, worker, box, own, sweep);
        target.finish(result, box, {own.first * LANES, last - own.first * LANES});
    }

    // Any epilogue, and only the channels that the vector before has left.
    APART void put_rows(const Output& y, Real* sums, Index first, Index rows) const {
        const Index lanes = min(LANES, channels - first);
        for (Index r = 0; r < rows; r++)
            write_channels(y, r * channels + first, first, lanes, sums + r * LANES);
    }

    void sum_filter(const Operands& operands) const {
        team.share_out(*this, plan.channel_parts * parts, [&](Worker& worker, Index item) {
            const Range own = share(vectors, plan.channel_parts, item / parts);
            const Range tiles = share(plan.tiles(), parts, item % parts);
            const Range sums{own.first * each_vector, own.count * each_vector};
            Real* panel = panels + item % parts * size;
            std::fill_n(panel + sums.first, sums.count, 0);
            // Each tile is summed apart, so that rounding errors grow slowly.
            for (Index tile = tiles.first; tile < tiles.first + tiles.count; tile++) {
                std::fill_n(worker.partial + sums.first, sums.count, 0);
                with_geometry([&](auto taps, auto stride) {
                    correlate<taps, stride>(operands, worker, plan.tile_at(tile), own);
                });
                add(panel, worker.partial, sums);
            }
        });
        for (Index part = 1; part < parts; part++) add(panels, panels + part * size, {0, size});
        unpack(operands.result);
    }

    static void add(Real* to, const Real* from, Range range) {
        for (Index at = range.first; at < range.first + range.count; at += LANES)
            store(to + at, load(to + at) + load(from + at));
    }

    APART void unpack(const Output& dw) const {
        for (Index v = 0; v < vectors; v++) {
            Cursor from = taps_of(panels, v);
            from.at += v * LANES - first_channel(v);  // past the channels of the vector before
            const Index lanes = min(LANES, channels - v * LANES);
            write_strip(dw, {v * each_vector, plan.taps(), lanes, plan.taps()}, from, 0);
        }
    }

    template <int Taps, int Stride>
    APART void correlate(const Operands& operands, Worker& worker, const Box& box,
                         Range own) const {
        constexpr int CELLS = (WINDOW - 1) * Stride + Taps;
        const Index pitch = channels;
        const bool fetches = height == 1 && own.count == vectors;
        auto sweep = [&](const Window window, const Range some) INLINED {
            const Real* dy = operands.second + window.offset;
            const Upcoming<Stride> upcoming(pitch, window, CELLS, dy);
            for (Index v = some.first; v < some.first + some.count; v++) {
                const Index at = min(v * LANES, pitch - LANES);
                Real* totals = worker.partial + v * each_vector;
                if (fetches) upcoming.fetch(v);
                Vector factors[WINDOW];
                UNROLL for (int r = 0; r < WINDOW; r++)
                    factors[r] = r < window.width ? load(dy + r * pitch + at) : Vector{};
                for (const Line* line = window.lines; line < window.end; line++)
                    gather<Taps, Stride>(totals + line->first_tap, LANES, factors, window.width,
                                         line->at(at));
            }
        };
        each_window<CELLS>(operands.first, worker, box, own, sweep);
    }
};

struct SlidingMethod : UsualMethod {
    static bool applies(const Task& task) {
        const bool is_depthwise = task.channels == 1 && task.filters == 1 && task.groups >= LANES;
        const Index taps = task.kernel[3];
        const bool slides = taps % 2 && taps >= 3 && taps <= 7 && task.dilation[3] == 1;
        const bool strides = task.transposed() ? task.phases() == 1 : task.stride[3] <= 2;
        return task.channels_last && is_depthwise && slides && strides;
    }

    static const char* fit(Plan& plan) {
        plan.cut_tiles({1, 1, 1, WINDOW});
        return nullptr;
    }

    // A tile's results stay in the core's cache for an activation that follows.
    static void offer(Offers& offers) {
        const Index fitting = cached() / offers.task.groups;
        const Index tile = power_of_two_within(std::clamp<Index>(fitting, 64, 1024));
        for (Division division : offers.divisions) offers.add_tiles(division, {tile}, {tile * 4});
    }

    template <class Use>
    static void with(const Plan& plan, char* workspace, Use use) {
        use(Sliding(plan, workspace));
    }
};
