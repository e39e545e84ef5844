// The plain sum over taps and channels, for any geometry. `Lanewise` makes it depthwise.
// dot.h builds on `Paired`.
#pragma once

#include "conv/padding.h"
#include "conv/sparse/gradient.h"
#include "conv/tiled/loops.h"
#include "conv/window.h"

template <bool Lanewise, bool Paired = false>
class Direct {
  public:
    static constexpr Lane LANES_HOLD = Lanewise ? Lane::OWN_GROUP
                                       : Paired ? Lane::TARGET_PAIRED
                                                : Lane::TARGET;
    static constexpr bool TRANSFORMS = false;
    static constexpr Index BLOCK_VECTORS = MOST_VECTORS;

    static Index planes(const Plan& plan) { return plan.taps(); }
    static Index most_chunk(const Plan& plan) { return max<Index>(LANES, 512 / plan.taps()); }

    // For each position of the target, and each pair of channels.
    static double products(const Plan& plan) {
        const Index* stride = plan.stride;
        return plan.taps() / (plan.transposed() ? 1.0 * stride[1] * stride[2] * stride[3] : 1);
    }

    // With `staged`, the buffer for the source holds only so many channels. With `spare`, it has so
    // many more elements at each position, and the sums take no shortcuts and go to a buffer.
    APART Direct(const Blocking& cut, Arena& arena, Ahead& ahead, Index staged = 0, Index spare = 0)
        : cut(cut), plan(cut.plan), ahead(ahead),
          writes_in_place(!Lanewise && cut.target.adjacent && plan.pass != BACKWARD_FILTER &&
                          (!NARROW || cut.chunks == 1) && !spare),
          joined(joins_taps() && !spare ? plan.kernel[3] : 1),
          skipping(Lanewise || spare ? Skipping()
                                     : Skipping(plan, cut.width / LANES, joined == 1)),
          sparse(cut, arena, !Lanewise && !Paired) {
        Box largest = plan.tile_at(0);
        Index positions = largest.positions();
        Index numbers = ceil_div(cut.most_sources(), cut.sharing);
        bool compact = joined > 1 || (!Lanewise && !Paired && numbers < LANES);
        Index pitch = compact ? numbers : pitch_for(numbers);
        if (spare) pitch = pitch_for(round_up(numbers, LANES) + spare);
        if (staged) pitch = min(pitch, staged);
        copy = {arena.take(plan.source_of(largest).positions() * pitch + LANES), pitch};
        if (writes_in_place || gradient_lies_ready()) values = {nullptr, cut.target.channels};
        else values = {arena.take(positions * cut.width), cut.width};
        bool sums = plan.pass == BACKWARD_FILTER;
        rows = arena.take<Row>(sums ? plan.taps() * cut.chunk : positions);
        Index count = 1, lists = 1;
        for (int axis = 1; axis < AXES; axis++) {
            count *= min(period(axis), largest.size[axis]);
            if (skipping.along[axis]) lists *= ceil_div(largest.size[axis], spacing(axis));
        }
        segments = arena.take<Segment>(sums ? positions / largest.size[3] : plan.taps() * lists);
        phases = arena.take<Phase>(count);
    }

    PLANNING KernelWork work(const TiledWork& all) {
        set_box(plan.tile_at(0));
        const bool ready = (!NARROW || Paired) && lies_ready();
        const double sums = Lanewise ? lanewise_seconds(all) : seconds(all, skipping);
        return {sums, all.taps, 4 * all.taps, ready, writes_in_place || gradient_lies_ready()};
    }

    // The time of the sums themselves.
    PLANNING static double seconds(const TiledWork& all, const Skipping& skipping) {
        const Plan& plan = all.plan;
        double count = all.positions * products(plan) * all.pairs;
        for (int axis = 1; axis < AXES; axis++)
            if (skipping.along[axis]) count *= useful_share(plan, axis);
        if (all.sums_filter) return all.multiplying(count, plan.tile[3]) * 1.15;
        const double chunks = all.cut.chunks, phases = plan.transposed() ? plan.phases() : 1;
        const double stores = all.positions * all.groups * all.targets * chunks * cost::MOVE;
        const double lists = (all.positions + all.tiles * phases * all.taps) * all.groups;
        return all.multiplying(count, all.sources / chunks) + stores + lists * cost::STEP;
    }

    void pack(const Element* w, FilterPart part, Real* panel) {
        cut.filter.read(w, part, cut.panel(panel));
    }

    void unpack(const Output& dw, FilterPart part, Real* panel) {
        cut.filter.write(dw, part, cut.panel(panel));
    }

    APART void read_source(const Element* data, const Box& tile, Range channels) {
        set_box(tile);
        if (!NARROW && lies_ready()) use_in_place(data, channels);
        else if (keeps_planes()) read_planes(data, channels);
        else cut.source.read(data, source, channels, patch = copy);
        list_tile();
    }

    void set_target(const Output& result, Range channels) { output = result, targets = channels; }

    void convolve(const Real* panel, FilterPart part, Index chunk) {
        const Index size = plan.taps() * cut.plane;  // panels are packed in the order of their use
        const Index length = ceil_div(part.sources, cut.sharing);
        double pairs = length * round_up(part.targets, LANES);
        ahead.begin_product(products(plan) * pairs * box.positions(), {panel + size, size});
        Output result;
        if (writes_in_place) {
            result = output.from(cut.target.offset(box.start) + targets.first, targets.first);
            result = result.term(chunk == 0, chunk == cut.chunks - 1);
        }
        Index width = writes_in_place ? part.targets : round_up(part.targets, LANES);
        for (const Phase* phase = phases; phase < phases + phase_count; phase++) {
            Product product{patch.data + chunk * cut.chunk / cut.sharing, panel,
                            Output::buffer(values.data, chunk > 0), phase->rows,
                            phase->row_count, phase->taps, phase->tap_count,
                            length * joined, 1, cut.width, width};
            if (writes_in_place) product.write_to(result);
            Lines lines{box.size[3], plan.kernel[3], patch.pitch};
            if (slides()) multiply_sliding(product, lines, ahead);
            else multiply<Lanewise, Paired>(product, ahead);
        }
    }

    void write_target() {
        if (!writes_in_place) cut.target.write(output, box, targets, values);
        cut.target.finish(output, box, targets);
    }

    void read_gradient(const Element* dy, Range channels) {
        if (!gradient_lies_ready()) cut.target.read(dy, box, channels, values);
        else values.data = as_real(dy + cut.target.offset(box.start) + channels.first);
        sparse.read_gradient(values, gradient_layout(), channels.count);
    }

    void correlate(Real* panel, FilterPart part, Index chunk, bool adds) {
        correlate_some(panel, part, chunk, adds, [](Index) { return true; });
    }

  protected:
    // Positions that the same taps reach. There are several in backward-data with a stride, and
    // where padding is skipped.
    struct Phase {
        Row* rows;
        Index row_count;
        Segment* taps;
        Index tap_count;
    };

    const Blocking& cut;
    const Plan& plan;
    Ahead& ahead;
    const bool writes_in_place;
    const Index joined;   // taps in a segment
    const Skipping skipping;
    SparseGradient sparse;
    Patch copy, patch;    // the buffer for the source, and where the tile's source really is
    Patch values;         // the sums, or in place only their pitch
    Box box, source;      // in place, the source has the size of the whole array
    Output output;
    Range targets;
    Row* rows;
    Segment* segments;
    Phase* phases;
    Index phase_count;

    // From one position of a phase to the next: in the target, and in the source.
    Index period(int axis) const { return skipping.along[axis] ? plan.tile[axis] : spacing(axis); }
    Index spacing(int axis) const { return plan.transposed() ? plan.stride[axis] : 1; }
    Index step(int axis) const { return plan.transposed() ? 1 : plan.stride[axis]; }

    // With few channels and no gaps between positions, a row of taps is one long segment.
    bool joins_taps() const {
        bool in_order = plan.pass == FORWARD && !plan.flip && plan.dilation[3] == 1;
        return !Lanewise && in_order && ceil_div(plan.channels, cut.sharing) < LANES;
    }

    void set_box(const Box& tile) { box = tile, source = plan.source_of(tile); }

    // Prepares a tile whose source is in `patch`.
    void list_tile() {
        if (plan.pass != BACKWARD_FILTER) return list_phases();
        list_output_rows({{}, {box.size[0], box.size[1], box.size[2], 1}});
        sparse.list(patch, box);
    }

    // Sums the gradient of those channels of a chunk for which is_wanted(channel) holds.
    template <class Wanted>
    INLINE void correlate_some(Real* panel, FilterPart part, Index chunk, bool adds,
                               Wanted is_wanted) {
        const Index first = chunk * cut.chunk;
        const Index next = patch.pitch == 1 ? source.positions() : 1;  // from channel to channel
        for (Index lane = 0; lane < part.targets; lane += LANES)
            for (Index at = 0; at < part.sources; at++)
                if (is_wanted(first + at) && sparse.takes(first + at))
                    sparse.correlate(first + at, lane, panel + at * cut.width, adds);
        Product product{patch.data + first, values.data, Output::buffer(panel, adds),
                        rows, 0, segments, box.positions() / box.size[3], box.size[3],
                        plan.stride[3] * patch.pitch, values.pitch, round_up(part.targets, LANES)};
        each_tap([&](Index plane, const Index(&reach)[AXES]) {
            Index start = source.position(0, reach[1], reach[2], reach[3]) * patch.pitch;
            for (Index at = 0; at < part.sources; at++)
                if (is_wanted(first + at) && !sparse.takes(first + at))
                    rows[product.row_count++] = {start + at * next, plane + at * cut.width};
            if (skipping.any() && product.row_count)
                correlate_tap(product, reach), product.row_count = 0;
        });
        if (product.row_count) multiply<Lanewise>(product, ahead);
    }

    void use_in_place(const Element* data, Range channels) {
        Real* first = as_real(data + cut.source.offset(source.start) + channels.first);
        patch = {first, cut.source.channels / cut.sharing};
        std::copy_n(cut.source.shape, AXES, source.size);
    }

    // Whether the source lies in the caller's array in the order that the products need.
    bool lies_ready() const {
        if (Lanewise || plan.pass == BACKWARD_FILTER) return false;
        return cut.source.adjacent && (joined == 1 || plan.groups == 1) && cut.source.holds(source);
    }

    // Backward-filter reads x a number at a time, so a few channels are not worth transposing.
    bool keeps_planes() const {
        bool few = !Lanewise && plan.groups == 1 && plan.channels <= 4;
        return few && plan.pass == BACKWARD_FILTER && !cut.source.adjacent;
    }

    APART void read_planes(const Element* data, Range channels) {
        const Activations plane(cut.source.shape, 1, true);
        Box sample = source;
        sample.start[0] = 0, sample.size[0] = 1;
        Patch to = patch = {copy.data, 1};
        for (Index channel = channels.first; channel < channels.first + channels.count; channel++)
            for (Index n = box.start[0]; n < box.start[0] + box.size[0]; n++) {
                const Index offset = (n * cut.source.channels + channel) * plane.cells;
                plane.read(data + offset, sample, {0, 1}, to);
                to.data += sample.positions();
            }
    }

    // Whether dy needs no copy: its vectors are whole, and lie about as close as a copy's would.
    bool gradient_lies_ready() const {
        if (NARROW || Lanewise || plan.pass != BACKWARD_FILTER) return false;
        const bool close = cut.target.channels <= 2 * cut.width;
        return cut.target.adjacent && plan.filters % LANES == 0 && close;
    }

    Box gradient_layout() const { return gradient_lies_ready() ? cut.target.whole() : box; }

    bool slides() const {
        bool neighbours = plan.stride[3] == 1 && plan.dilation[3] == 1;
        return Lanewise && neighbours && plan.kernel[3] > 1 && box.size[3] >= WINDOW;
    }

    // A sliding window loads less, but computes all its positions even at a row's end.
    double lanewise_seconds(const TiledWork& all) const {
        const double fill = 1.0 * box.size[3] / round_up(box.size[3], WINDOW);
        const double each = slides() && !all.sums_filter ? 2 / fill : 3;
        return all.positions * products(plan) * all.pairs * cost::MULTIPLY * each;
    }

    Index row_start(Index n, Index d, Index h) const {
        return source.position(n, d * step(1), h * step(2), 0) * patch.pitch;
    }

    // Calls visit with each tap's plane in a panel, and its distance from the window's start.
    template <class Visit>
    void each_tap(Visit visit) const {
        const Index *kernel = plan.kernel, *gap = plan.dilation;
        Index tap = plan.flip ? plan.taps() - 1 : 0, next = plan.flip ? -1 : 1;
        for (Index d = 0; d < kernel[1]; d++)
            for (Index h = 0; h < kernel[2]; h++)
                for (Index w = 0; w < kernel[3]; w++, tap += next)
                    visit(tap * cut.plane, {0, d * gap[1], h * gap[2], w * gap[3]});
    }

    // Lists the rows of a part of the tile.
    APART void list_output_rows(const Box& part) {
        const Box layout = gradient_layout();
        const Index w = part.start[3];
        Segment* segment = segments;
        each_row(part.size, [&](Index n, Index d, Index h) {
            d += part.start[1], h += part.start[2];
            *segment++ = {row_start(n, d, h) + w * step(3) * patch.pitch,
                          layout.position(n, d, h, w) * values.pitch};
        });
    }

    // Sums one tap's gradient, over the positions at which it reads no padding.
    APART void correlate_tap(Product product, const Index (&reach)[AXES]) {
        Box part{{}, {box.size[0]}};
        for (int axis = 1; axis < AXES; axis++) {
            Range own = unpadded(plan, axis, reach[axis], {box.start[axis], box.size[axis]});
            part.start[axis] = own.first - box.start[axis], part.size[axis] = own.count;
        }
        list_output_rows(part);
        product.length = part.size[3];
        product.segment_count = product.length ? part.positions() / product.length : 0;
        multiply<Lanewise>(product, ahead);
    }

    void list_phases() {
        Phase last{rows, 0, segments, 0};
        phase_count = 0;
        for (Index d = 0; d < min(period(1), box.size[1]); d++)
            for (Index h = 0; h < min(period(2), box.size[2]); h++)
                for (Index w = 0; w < min(period(3), box.size[3]); w++) {
                    last = {last.rows + last.row_count, 0, last.taps + last.tap_count, 0};
                    last.row_count = list_positions({0, d, h, w}, last.rows);
                    last.tap_count = list_taps({0, d, h, w}, last.taps);
                    phases[phase_count++] = last;
                }
    }

    Index list_positions(const Index (&first)[AXES], Row* list) const {
        Index size[AXES];
        for (int axis = 0; axis < AXES; axis++)
            size[axis] = ceil_div(box.size[axis] - first[axis], period(axis));
        Row* row = list;
        const Index a_step = step(3) * patch.pitch, c_step = period(3) * values.pitch;
        Box layout = box;
        if (writes_in_place) std::copy_n(cut.target.shape, AXES, layout.size);
        each_row(size, [&](Index n, Index d, Index h) {
            Index a = row_start(n, d, h);
            d = first[1] + d * period(1), h = first[2] + h * period(2);
            Index c = layout.position(n, d, h, first[3]) * values.pitch;
            for (Row* end = row + size[3]; row < end; a += a_step, c += c_step) *row++ = {a, c};
        });
        return row - list;
    }

    // In backward-data a tap reaches a phase only if it falls on a cell of dy, not between two.
    Index list_taps(const Index (&first)[AXES], Segment* list) const {
        Segment* segment = list;
        each_tap([&](Index plane, const Index(&reach)[AXES]) {
            if (joined > 1 && reach[3] > 0) return;
            Index at[AXES] = {0, reach[1], reach[2], reach[3]};
            for (int axis = 1; axis < AXES && (plan.transposed() || skipping.any()); axis++) {
                Index cell = box.start[axis] + first[axis] + plan.before[axis] - reach[axis];
                if (!plan.transposed()) {
                    cell = source.start[axis] + first[axis] * plan.stride[axis] + reach[axis];
                } else if (plan.stride[axis] > 1) {
                    if (cell % plan.stride[axis]) return;
                    cell /= plan.stride[axis];
                }
                if (skipping.along[axis] && !cut.source.has(axis, cell)) return;
                at[axis] = cell - source.start[axis];
            }
            *segment++ = {source.position(0, at[1], at[2], at[3]) * patch.pitch, plane};
        });
        return segment - list;
    }
};

struct DirectMethod : UsualMethod {
    static const char* fit(Plan& plan) { return fit_tiles(plan); }
    static void offer(Offers& offers) { offer_for(offers, sizeof(Real)); }

    template <class Use>
    static void with(const Plan& plan, char* workspace, Use use) {
        use(Tiled<Direct<false>>(plan, workspace));
    }

  protected:
    // The buffer of the source takes so many bytes for each channel.
    PLANNING static void offer_for(Offers& offers, Index channel_bytes) {
        const Task& task = offers.task;
        if (task.groups > 1 && task.channels * task.filters == 1) return;  // it is depthwise
        if (task.frozen && task.channels_last) return offer_fetched(offers);
        // The buffers fill half of the core's cache, yet a tile must repay reading the filter.
        const Index sources = task.transposed() ? task.filters : task.channels * task.phases();
        const Index fitting = CACHES.core / 2 / ((sources + 64) * channel_bytes);
        const Index tile = power_of_two_within(std::clamp(fitting, least_tile(task), Index(1024)));
        offer_tiles(offers, tile * tile_spread(task));
    }

    // Skipping zeros needs long lists, and wastes work where a tile cuts a sample. A search times
    // dense data, so it cannot see that.
    static Index least_tile(const Task& task) {
        if (!SparseGradient::serves(task)) return 256;
        return volume(task.output) / task.output[0] < 256 ? 512 : 1024;
    }

    // With nothing to pack, a tile may be so small that the next one is fetched ahead. Still
    // smaller ones are slower in a network, though a search would prefer their workspace.
    static void offer_fetched(Offers& offers) {
        const Index position = (offers.task.channels + offers.task.filters) * sizeof(Element);
        Index tile = 768;
        while (tile > 96 && tile * position > cached() * Index(sizeof(Real))) tile /= 2;
        tile *= tile_spread(offers.task);
        for (Division division : offers.divisions)
            offers.add_tiles(division, {tile, tile * 2}, {tile / 2, tile / 4, tile * 4});
    }
};
