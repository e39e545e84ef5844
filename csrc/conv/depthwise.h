// The usual depthwise layers in channels-last order, straight from one array to the other.
//
// They do so little arithmetic that copies would take most of their time. `Direct` has the others.
// Groups of 2, 4 or 8 channels are served too: a vector then holds several groups, and each of a
// group's source channels is spread over the group's lanes in turn.
#pragma once

#include "conv/direct.h"
#ifdef FLOAT32
#include "conv/sliding.h"
#endif

class Depthwise {
  public:
    static constexpr Lane LANES_HOLD = Lane::OWN_GROUP;
    static constexpr bool TRANSFORMS = false;
    static constexpr Index BLOCK_VECTORS = 1024 / VECTOR_BYTES;  // long runs of x stream best

    static bool serves(const Task& task) {
        const Index taps = task.kernel[3], stride = task.stride[3];
        const bool phased = task.channels == 1 && task.dilation[3] == 1 && stride > 1 &&
                            stride <= min(taps, MOST_PHASES) && taps <= stride * MOST_TAPS;
        return task.channels_last && (slides_whole(task) || phased);
    }

    static Index planes(const Plan& plan) { return plan.taps(); }
    static Index most_chunk(const Plan& plan) { return plan.channels; }
    static double products(const Plan& plan) { return plan.taps(); }

    Depthwise(const Blocking& cut, Arena& arena, Ahead&)
        : cut(cut), plan(cut.plan), lines(arena.take<Segment>(plan.kernel[1] * plan.kernel[2])),
          partial(arena.take(plan.pass == BACKWARD_FILTER ? plan.taps() * cut.plane : 0)),
          streams(1.0 * plan.input[0] * (cut.source.cells + cut.target.cells) *
                      cut.source.channels * sizeof(Element) > WORTH_FETCHING) {}

    PLANNING KernelWork work(const TiledWork& all) {
        box = plan.tile_at(0);
        const Run run = run_at(0);
        const double length = box.size[3], runs = min(run.spacing, box.size[3]);
        const double windows = runs * ceil_div(run.count, WINDOW);
        double products = all.positions * Direct<true>::products(plan) * all.pairs;
        // Rows of padding are left out, and a window's spare positions cost about half.
        products *= useful_share(plan, 1) * useful_share(plan, 2);
        products *= (1 + WINDOW * windows / length) / 2;
        const double each_row =
            windows * all.targets * 4 * cost::MOVE + runs * all.blocks * 15 * cost::STEP;
        const double sums = products * cost::MULTIPLY * 2.2 + all.positions / length * each_row;
        return {sums, all.taps, 4 * all.taps, true, true};
    }

    void pack(const Element* w, FilterPart part, Real* panel) {
        cut.filter.read(w, part, cut.panel(panel));
        if (plan.transposed() && plan.channels > 1) transpose_groups(panel, part.targets);
    }

    void unpack(const Output& dw, FilterPart part, Real* panel) {
        cut.filter.write(dw, part, cut.panel(panel));
    }

    void read_source(const Element* data, const Box& tile, Range channels) {
        source = data + channels.first, box = tile;
    }

    void set_target(const Output& output, Range channels) { result = output, targets = channels; }
    void read_gradient(const Element* data, Range channels) { dy = data, targets = channels; }

    void convolve(const Real* panel, FilterPart, Index) {
        auto kernel = choose([](auto stride, auto grouped) {
            return &Depthwise::convolve_run<stride, grouped>;
        });
        each_run([&](const Run& run, Index offset) {
            (this->*kernel)(run, panel, result.from(offset, targets.first));
        });
    }

    void write_target() { cut.target.finish(result, box, targets); }

    // Each tile is summed apart, so that rounding errors grow slowly.
    void correlate(Real* panel, FilterPart, Index, bool adds) {
        auto kernel = choose([](auto stride, auto grouped) {
            return &Depthwise::correlate_run<stride, grouped>;
        });
        const Index size = plan.taps() * cut.plane;
        Real* sums = adds ? partial : panel;
        std::fill_n(sums, size, 0);
        each_run([&](const Run& run, Index offset) { (this->*kernel)(run, dy + offset, sums); });
        for (Index at = 0; adds && at < size; at += LANES)
            store(panel + at, load(panel + at) + load(partial + at));
    }

  private:
    static constexpr int MOST_TAPS = 7;
    // In place of a stride: a row of taps is cut into phases, the taps that are a stride apart.
    static constexpr int PHASED = 0;
    static constexpr Index MOST_PHASES = 8;
    static constexpr Index WORTH_FETCHING = 8 << 20;  // bytes. For less, prefetching only costs

    // Evenly spaced positions of a row of the target, which read evenly spaced cells of the source.
    // A row has several runs if it is dilated, or in backward-data if it has a stride.
    struct Run {
        Index start, count, spacing;
        Index first_cell, cell_spacing;
        Index first_tap, tap_step, taps;  // in a panel, and in the order of the cells
    };

    // What a run's inner loops need, as a copy that the compiler can keep in registers.
    struct Reading {
        const Segment *first, *end;  // the lines
        Index pitch;                 // between cells
        Index taps, longer;          // in a phase, and the phases that have one more
    };

    const Blocking& cut;
    const Plan& plan;
    Segment *lines, *lines_end;  // the source's rows that a row reads, each with its first tap
    Real* partial;
    const bool streams;  // the arrays come from memory
    const Element *source, *dy;
    Output result;
    Box box;
    Range targets;

    static bool slides_whole(const Task& task) {
        const Index taps = task.kernel[3], stride = task.stride[3];
        const bool odd = taps % 2 && taps > 1 && task.dilation[3] == 1;
        return taps <= MOST_TAPS && (stride == 1 || (stride == 2 && odd));
    }

    template <class Pick>
    auto choose(Pick pick) const -> decltype(pick(Constant<1>(), std::true_type())) {
        auto with = [&](auto stride) {
            if (plan.channels > 1) return pick(stride, std::true_type());
            return pick(stride, std::false_type());
        };
        if (plan.stride[3] == 1 || plan.transposed()) return with(Constant<1>());
        if (slides_whole(plan)) return with(Constant<2>());
        return pick(Constant<PHASED>(), std::false_type());
    }

    // In backward-data a group's filters are the source channels, and its channels the lanes.
    APART void transpose_groups(Real* panel, Index channels) const {
        const Index size = plan.channels, width = cut.width;
        for (Real* plane = panel; plane < panel + plan.taps() * cut.plane; plane += cut.plane)
            for (Index i = 0; i < size; i++)
                for (Index j = 0; j < i; j++)
                    for (Real* group = plane; group < plane + channels; group += size)
                        std::swap(group[i * width + j], group[j * width + i]);
    }

    // Calls visit(run, offset of its first position), with the lines of the run's row listed.
    template <class Visit>
    INLINE void each_run(Visit visit) {
        const Index spacing = run_at(0).spacing;
        each_row(box.size, [&](Index n, Index d, Index h) {
            n += box.start[0], d += box.start[1], h += box.start[2];
            list_lines(n, d, h);
            for (Index w = 0; w < min(spacing, box.size[3]); w++) {
                const Run run = run_at(w);
                visit(run, cut.target.offset(n, d, h, run.start) + targets.first);
            }
        });
    }

    APART Run run_at(Index w) const {
        const Index gap = plan.dilation[3], taps = plan.kernel[3], before = plan.before[3];
        const Index start = box.start[3] + w, left = box.size[3] - w;
        const Index step = plan.flip ? -cut.plane : cut.plane;
        const Index count = gap == 1 ? left : ceil_div(left, gap);
        if (!plan.transposed())
            return {start, count, gap, start * plan.stride[3] - before, gap, 0, step, taps};
        Index last = taps - 1;
        if (plan.stride[3] == 1)
            return {start, count, gap, start + before - last * gap, gap, last * step, -step, taps};
        const Index stride = plan.stride[3], cell = -floor_div(last - start - before, stride);
        last = start + before - cell * stride;
        return {start, ceil_div(left, stride), stride, cell, 1,
                last * step, -stride * step, last / stride + 1};
    }

    // Returns the source's cell that a tap reads. In backward-data it may read none.
    Index reach(int axis, Index at, Index tap) const {
        const Index stride = plan.stride[axis];
        const Index shift = tap * plan.dilation[axis] - plan.before[axis];
        if (!plan.transposed()) return at * stride + shift;
        if (stride == 1) return at - shift;
        return (at - shift) % stride ? -1 : (at - shift) / stride;
    }

    // Rows of padding are left out.
    APART void list_lines(Index n, Index d, Index h) {
        lines_end = lines;
        for (Index i = 0; i < plan.kernel[1]; i++) {
            const Index depth = reach(1, d, i);
            for (Index j = 0; j < plan.kernel[2] && cut.source.has(1, depth); j++) {
                Index height = reach(2, h, j), tap = (i * plan.kernel[2] + j) * plan.kernel[3];
                if (!cut.source.has(2, height)) continue;
                if (plan.flip) tap = plan.taps() - 1 - tap;
                *lines_end++ = {cut.source.offset(n, depth, height, 0), tap * cut.plane};
            }
        }
    }

    template <int Stride, class Use>
    static INLINE void with_taps(Index taps, Use use) {
        with_constant<Stride == 1 ? 1 : 3, MOST_TAPS, Stride>(taps, use);
    }

    // The masks of one window's cells. Those of the padding are empty.
    template <int Cells>
    INLINE void fill_masks(Mask* masks, Index lanes, Index first, Index gap, Index cells) const {
        std::fill_n(masks, Cells, first_lanes(lanes));
        for (Index i = 0; i < cells && first + i * gap < 0; i++) masks[i] = Mask{};
        for (Index i = cells - 1; i >= 0 && first + i * gap >= cut.source.shape[3]; i--)
            masks[i] = Mask{};
    }

    template <int Stride>
    INLINE Index count_phases() const { return Stride == PHASED ? plan.stride[3] : 1; }

    template <int Stride, class Visit>
    INLINE void each_phase(Visit visit) const {
        if constexpr (Stride != PHASED) visit(0);
        else for (Index phase = 0; phase < plan.stride[3]; phase++) visit(phase);
    }

    static constexpr int cells_of(int stride, int taps = MOST_TAPS) {
        return (WINDOW - 1) * max(stride, 1) + taps;
    }

    // Calls visit(vectors, position, channel, lanes, first cell, masks) for each window of a run
    // and each vector of channels, or pair of them.
    template <int Stride, bool Pairs, class Visit>
    INLINE void each_window(const Run& run, Visit visit) const {
        constexpr int CELLS = cells_of(Stride);
        const Index phases = count_phases<Stride>();
        const Index channels = targets.count, gap = run.cell_spacing * phases;
        const Index cells = cells_of(Stride, ceil_div(run.taps, phases));
        for (Index w = 0; w < run.count; w += WINDOW) {
            const Index first = run.first_cell + w * max(Stride, 1) * gap;
            const Element* cell = source + first * cut.source.channels;
            Mask masks[CELLS * (Stride == PHASED ? MOST_PHASES : 1)];
            for (Index at = 0; at < channels; at += LANES) {
                const Index lanes = min(LANES, channels - at);
                if (at == 0 || lanes < LANES)
                    each_phase<Stride>([&](Index phase) INLINED {
                        fill_masks<CELLS>(masks + phase * CELLS, lanes, first + phase, gap, cells);
                    });
                if constexpr (Pairs)
                    if (at + 2 * LANES <= channels) {
                        visit(Constant<2>(), w, at, LANES, cell + at, masks), at += LANES;
                        continue;
                    }
                visit(Constant<1>(), w, at, lanes, cell + at, masks);
            }
        }
    }

    // Calls use(read, the channel's row in a plane) for each source channel of a group, where
    // read(cell, vector) gives that channel. The cells must be read in order.
    template <int Cells, bool Grouped, class Use>
    INLINE void each_channel(const Element* a, Index pitch, const Mask* masks, Use use) const {
        auto next = [&](int cell, int v) INLINED {
            if (cell > 0 && v == 0) a = pinned(a + pitch);
            return pinned(masked(a + v * LANES, masks[cell]));
        };
        if constexpr (!Grouped) return use(next, 0);
        else {
            Vector cells[Cells];
            UNROLL for (int cell = 0; cell < Cells; cell++) cells[cell] = next(cell, 0);
            const Index width = cut.width, end = plan.channels * width;
            GroupLane lane(plan.channels);
            for (Index row = 0; row < end; row += width, lane.advance())
                use([&](int cell, int) INLINED { return lane.spread(cells[cell]); }, row);
        }
    }

    template <int Stride>
    INLINE Reading reading(const Run& run) const {
        const Index pitch = run.cell_spacing * cut.source.channels;
        const Index count = count_phases<Stride>();
        return {lines, lines_end, pitch, run.taps / count, run.taps % count};
    }

    // Calls use(stride, taps, read, first tap in the panel, step to the next) for the taps that
    // slide together, in each line and for each source channel.
    template <int Stride, bool Grouped, class Number, class Use>
    INLINE void each_slide(const Run& run, Reading own, const Element* a, const Mask* masks,
                           Number* panel, Use use) const {
        constexpr int STRIDE = max(Stride, 1);
        const Index phases = count_phases<Stride>();
        each_phase<Stride>([&](Index phase) INLINED {
            with_taps<STRIDE>(own.taps + (phase < own.longer), [&](auto taps) INLINED {
                for (const Segment* line = own.first; line < own.end; line++) {
                    Number* b = panel + run.first_tap + phase * run.tap_step + line->b;
                    each_channel<cells_of(Stride, taps), Grouped>(
                        a + line->a + phase * own.pitch, own.pitch * phases,
                        masks + phase * cells_of(Stride), [&](auto read, Index row) INLINED {
                            use(Constant<STRIDE>(), taps, read, b + row, run.tap_step * phases);
                        });
                }
            });
        });
    }

    // Once for each cache line of channels.
    INLINE bool fetches_at(Index channel) const {
        return streams && channel * sizeof(Element) % 64 == 0;
    }

    // A window takes one vector from each of its cells, and the CPU's own prefetcher cannot follow
    // that. So it fetches the same part of cells that are further on.
    static INLINE void fetch_later(const Element* cell, Index cells, Index pitch) {
        cell += max<Index>(cells * pitch, 2048 / sizeof(Element));
        for (; cells > 0; cells -= WINDOW) {
            UNROLL for (int i = 0; i < WINDOW; i++, cell += pitch) prefetch(cell = pinned(cell));
        }
    }

    // Of the source, only the lowest rows are new. In backward-data those are listed first.
    template <int Stride>
    INLINE void fetch_rows(const Element* a, Index pitch, const Element* target, Index step) const {
        const Index stride = Stride == PHASED ? plan.stride[3] : Stride;
        const Index count = min<Index>(plan.transposed() ? 1 : plan.stride[2], lines_end - lines);
        const Segment* lowest = plan.transposed() ? lines : lines_end - count;
        for (Index i = 0; i < count; i++) fetch_later(a + lowest[i].a, WINDOW * stride, pitch);
        fetch_later(target, WINDOW, step);
    }

    template <int Stride, bool Grouped>
    APART void convolve_run(const Run run, const Real* panel, const Output row) const {
        const Reading own = reading<Stride>(run);
        Index step = run.spacing * cut.target.channels;
        auto window = [&](auto vectors, Index w, Index at, Index lanes, const Element* a,
                          const Mask* masks) INLINED {
            const Index count = run.count - w;
            if (fetches_at(at)) fetch_rows<Stride>(a, own.pitch, row.data + w * step + at, step);
            Vector sums[WINDOW][vectors] = {};
            auto add = [&](auto stride, auto taps, auto read, auto* b, Index b_step) INLINED {
                slide<taps, stride>(sums, b, b_step, count, read);
            };
            each_slide<Stride, Grouped>(run, own, a, masks, panel + at, add);
            step = pinned(step);
            row.from(w * step + at, at).put(
                sums, lanes, [&](int r) INLINED { return r * step; },
                [&](int r) INLINED { return r < count; });
        };
        each_window<Stride, !Grouped && REGISTERS == 32>(run, window);
    }

    template <int Stride, bool Grouped>
    APART void correlate_run(const Run run, const Element* gradient, Real* panel) const {
        const Reading own = reading<Stride>(run);
        const Index step = run.spacing * cut.target.channels;
        auto window = [&](auto, Index w, Index at, Index lanes, const Element* a,
                          const Mask* masks) INLINED {
            const Index count = run.count - w;
            const Element* from = gradient + w * step + at;
            if (fetches_at(at)) fetch_rows<Stride>(a, own.pitch, from, step);
            Vector factors[WINDOW];
            UNROLL for (int r = 0; r < WINDOW; r++, from += step)
                factors[r] = r < count ? load(from = pinned(from), lanes) : Vector{};
            auto add = [&](auto stride, auto taps, auto read, auto* b, Index b_step) INLINED {
                gather<taps, stride>(b, b_step, factors, count, read);
            };
            each_slide<Stride, Grouped>(run, own, a, masks, panel + at, add);
        };
        each_window<Stride, false>(run, window);
    }
};

struct DepthwiseMethod : UsualMethod {
    static bool applies(const Task& task) {
        const bool fills_lanes = LANES % (2 * task.channels) == 0 && Depthwise::serves(task);
        return task.channels == task.filters && (task.channels == 1 || fills_lanes);
    }

    static const char* fit(Plan& plan) { return fit_tiles(plan); }

    static void offer(Offers& offers) {
        const Task& task = offers.task;
        const Index tile = (task.channels_last ? 512 : 2048) * tile_spread(task);
        if (task.groups == 1) return;
#ifdef FLOAT32
        // Inside a network that method is the faster, though a search may find the two level.
        if (task.frozen && SlidingMethod::applies(task) && !offers.exhaustive) return;
#endif
        offer_tiles(offers, task.frozen && task.channels_last ? 768 : tile, true);
    }

    template <class Use>
    static void with(const Plan& plan, char* workspace, Use use) {
        if (Depthwise::serves(plan)) use(Tiled<Depthwise>(plan, workspace));
        else use(Tiled<Direct<true>>(plan, workspace));
    }
};
