// Winograd's minimal filtering over height and width. The taps in depth are summed plainly.
//
// A square is a few cells of the target in each direction. Its spectrum has a vector for each
// point. For each term of the decomposition, a point's products are one matrix product over all
// the squares of a tile. check.h and gradient_check.h mend the results.
#pragma once

#include "conv/direct.h"
#include "conv/winograd/check.h"
#include "conv/winograd/filter_spectra.h"
#include "conv/winograd/gradient_check.h"
#include "conv/winograd/work.h"

namespace winograd {

class Winograd {
  public:
    static constexpr Lane LANES_HOLD = Lane::TARGET;
    static constexpr bool TRANSFORMS = true;
    static constexpr Index BLOCK_VECTORS = MOST_VECTORS;
    static_assert(BLOCK_VECTORS * LANES <= STAGED, "a check takes in a block of dy at once");

    // The spectra, and what follows them for the checks.
    static Index planes(const Plan& plan) {
        return Decomposition(plan).planes() + tail_of(plan);
    }

    static double products(const Plan& plan) {
        const Decomposition parts(plan);
        return 1.0 * parts.products() / parts.square();
    }

    // Without the whole filter, a panel is used right after packing, so it should fit the cache.
    // But runs of fewer than 32 channels are slow, so for those it may take up to 640 kB.
    static Index most_chunk(const Plan& plan) {
        const Index spectra = Decomposition(plan).planes();
        const bool has_room = 32 * spectra * BLOCK_VECTORS * VECTOR_BYTES <= 640000;
        const Index least = plan.pass != BACKWARD_FILTER && has_room ? 32 : LANES;
        return plan.whole_filter ? 256 : std::clamp<Index>(2400 / spectra, least, 800);
    }

    APART Winograd(const Blocking& cut, Arena& arena, Ahead& ahead)
        : cut(cut), plan(cut.plan), ahead(ahead), parts(plan), inputs(parts, true),
          outputs(parts, false), sums(parts.sums()),
          tail(tail_of(plan)) {
        set_box(plan.tile_at(0));
        allot(inputs, arena, pitch_for(cut.most_sources()), parts.source_phases);
        allot(outputs, arena, cut.width, parts.target_phases);
        Index source = reads_in_place() ? 0 : plan.source_of(box).positions();
        Index target = target_in_place() ? 0 : box.positions();
        stage = arena.take(max({source * min(STAGED, inputs.pitch), target * cut.width,
                                plan.taps() * raw_filter().plane}));
        halfway = arena.take(max(HALFWAY, FILTER_HALFWAY));
        rows = arena.take<Row>(max(outputs.squares.positions(), cut.chunk));
        Index lines = outputs.squares.positions() / outputs.squares.size[3];
        segments = arena.take<Segment>(plan.pass == BACKWARD_FILTER ? lines : parts.products());
        uses = arena.take<Use>(sums);
        terms = arena.take<Term>(parts.terms());
        if (terms) parts.list(terms);
        if (plan.checked && plan.pass == BACKWARD_FILTER)
            gradient.emplace(cut, parts, inputs, outputs, arena, ahead);
        else if (plan.checked) check.emplace(cut, parts, inputs, outputs, arena, ahead);
    }

    PLANNING KernelWork work(const TiledWork& all) const {
        const WinogradWork own(all, parts);
        const double plain = Direct<false>::seconds(all, Skipping());
        double seconds = own.seconds();
        if (gradient) seconds += own.paying(gradient->usual_share(), plain);
        else if (own.doubts_padded()) seconds += plain;
        return {seconds, 1.0 * parts.planes(), own.packing_moves(),
                reads_in_place(), target_in_place(), TRANSFORMS};
    }

    void pack(const Element* w, FilterPart part, Real* panel) {
        FilterSpectra spectra(FilterSpectra::TO_SPECTRA, parts, raw_filter(), cut.panel(panel),
                              halfway);
        each_slab(part, [&](FilterPart slab, Index first) {
            if (check) check->read_slab(w, part, first, panel, raw_filter());
            else cut.filter.read(w, slab, raw_filter());
            for (Index term = 0; term < parts.terms(); term++)
                spectra.transform(terms[term], slab, first);
            if (check) check->end_slab(terms, part, first, panel);
        });
    }

    void unpack(const Output& dw, FilterPart part, Real* panel) {
        Real* plain = gradient ? gradient->taps_of(panel) : nullptr;
        FilterSpectra spectra(FilterSpectra::TO_TAPS, parts, raw_filter(), cut.panel(panel),
                              halfway);
        each_slab(part, [&](FilterPart slab, Index first) {
            for (Index term = 0; term < parts.terms(); term++)
                spectra.transform(terms[term], slab, first);
            if (plain) raw_filter().add(cut.panel(plain + first * cut.width), plan.taps(), slab);
            cut.filter.write(dw, slab, raw_filter());
        });
    }

    void add_panel(FilterPart part, Real* total, Real* other) const {
        cut.panel(total).add(cut.panel(other), parts.planes(), part);
        if (Real* plain = gradient ? gradient->taps_of(other) : nullptr)
            cut.panel(gradient->started_taps(total)).add(cut.panel(plain), plan.taps(), part);
    }

    APART void read_source(const Element* data, const Box& tile, Range channels) {
        set_box(tile);
        if (check) check->begin_tile(data, tile, channels);
        if (gradient) gradient->begin_tile(data, tile, channels);
        if (gradient && gradient->has_given_up()) return;
        read(inputs, cut.source, data, plan.source_of(tile), channels, reads_in_place());
        if (check) check->end_tile();
        if (gradient) gradient->end_tile();
        if (plan.pass != BACKWARD_FILTER) list_products();
    }

    // The checks forget what they have seen, so no result depends on which thread took which item.
    void begin_item(const Element* w) {
        if (check) check->begin_item(w);
        if (gradient) gradient->begin_item();
    }

    void set_target(const Output& result, Range channels) { output = result, targets = channels; }

    APART void convolve(const Real* panel, FilterPart part, Index chunk) {
        const Index count = outputs.squares.positions(), points = parts.points;
        const Index held = points * parts.source_phases * inputs.plane + sums * outputs.plane;
        const Real* filter = panel;
        const Segment* first = segments;
        if (check) check->add_panel(panel, part, chunk);
        if (check && check->has_given_up()) return;
        for (Index sum = 0, point = 0; sum < sums; first += uses[sum++].segments) {
            const Index listed = uses[sum].segments, next = sum + 1 < sums ? sum + 1 : 0;
            point = point + 1 < points ? point + 1 : 0;  // of the next sum
            filter += (uses[sum].new_planes + (next ? 0 : tail)) * cut.plane;
            Region spectrum{inputs.data + point * inputs.plane, inputs.plane,
                            held > 3 * cached() ? parts.source_phases : 0, points * inputs.plane};
            ahead.begin_product(count * max<Index>(1, listed) * part.sources * cut.width,
                                {filter, uses[next].new_planes * cut.plane}, spectrum);
            if (check && sum < points) check->mix(chunk, sum);
            if (listed == 0 && chunk > 0) continue;
            // Each term of each group is summed on its own. Short sums err less.
            Real* spectrum_sums = outputs.data + sum * outputs.plane;
            for (Index at = 0; at < part.sources; at += GROUP)
                for (Index term = 0; term < max<Index>(1, listed); term++)
                    multiply<false>({inputs.data + chunk * cut.chunk + at, panel + at * cut.width,
                                     Output::buffer(spectrum_sums, chunk + at + term > 0), rows,
                                     count, first + term, listed > 0, min(GROUP, part.sources - at),
                                     1, cut.width, round_up(part.targets, LANES)},
                                    ahead);
        }
    }

    APART void write_target() {
        const Activations& array = cut.target;
        if (check && !check->vouches()) {
            const Patch mended = check->sums();
            if (check->keeps_some())
                outputs.write(Sums{mended.data}, Grid(box, box.size, mended.pitch),
                              round_up(targets.count, LANES), halfway);
            check->mend();
            array.write(output, box, targets, mended);
        } else if (target_in_place()) {
            outputs.write(output.from(array.offset(box.start) + targets.first, targets.first),
                          Grid(box, array.shape, array.channels), targets.count, halfway);
        } else {
            const Index pitch = round_up(targets.count, LANES);
            outputs.write(Sums{stage}, Grid(box, box.size, pitch), pitch, halfway);
            array.write(output, box, targets, {stage, pitch});
        }
        array.finish(output, box, targets);
    }

    void read_gradient(const Element* dy, Range channels) {
        if (gradient) gradient->use_gradient(dy, channels);
        if (gradient && gradient->has_given_up()) return;
        read(outputs, cut.target, dy, box, channels, target_in_place());
    }

    APART void correlate(Real* panel, FilterPart part, Index chunk, bool adds) {
        Index count = 0;
        auto take = [&](Index at) { rows[count++] = {chunk * cut.chunk + at, at * cut.width}; };
        if (gradient) gradient->correlate(panel, part, chunk, adds, take);
        else while (count < part.sources) take(count);
        if (count == 0) return;
        const Index length = list_runs(), runs = outputs.squares.positions() / length;
        parts.each_product(terms, [&](Index term, Index point, Index) {
            Real* plane = panel + terms[term].plane[point] * cut.plane;
            multiply<false>({inputs.data + source_of(term, point),
                             outputs.data + point * outputs.plane,
                             Output::buffer(plane, adds || !terms[term].stores(point)), rows,
                             count, segments, runs, length, inputs.pitch, cut.width,
                             round_up(part.targets, LANES)},
                            ahead);
        });
    }

  private:
    // What one sum's product uses: so many segments, and so many planes for the first time.
    struct Use {
        Index segments, new_planes;
    };

    const Blocking& cut;
    const Plan& plan;
    Ahead& ahead;
    const Decomposition parts;
    Spectra inputs, outputs;
    const Index sums;  // planes of the outputs
    const Index tail;  // planes of a panel that follow its spectra
    std::optional<Check> check;
    std::optional<GradientCheck> gradient;
    Box box;
    Real* stage = nullptr;  // cells or taps on their way to or from a spectrum
    Real* halfway;          // what has been transformed along one axis
    Row* rows;
    Segment* segments;
    Use* uses;
    Term* terms;
    Output output;
    Range targets;

    static Index tail_of(const Plan& plan) {
        return plan.pass == BACKWARD_FILTER ? GradientCheck::planes(plan) : Check::planes(plan);
    }

    bool reads_in_place() const { return cut.source.adjacent && cut.most_sources() % LANES == 0; }

    // Whole vectors are read from dy, but parts of one can be written.
    bool target_in_place() const {
        return cut.target.adjacent && (plan.pass != BACKWARD_FILTER || plan.filters % LANES == 0);
    }

    void allot(Spectra& spectra, Arena& arena, Index pitch, Index phases) {
        spectra.pitch = pitch, spectra.plane = spectra.squares.positions() * pitch + LANES;
        spectra.data = arena.take(spectra.plane, phases * parts.points);
    }

    APART void set_box(const Box& tile) {
        box = tile, outputs.squares = parts.target_squares(tile);
        inputs.squares = parts.source_squares(outputs.squares);
        std::copy_n(plan.source_of(tile).start, AXES, inputs.squares.start);
    }

    // Only the cells that the array has are read, where they lie or through the stage.
    APART void read(const Spectra& spectra, const Activations& array, const Element* data,
                    Box cells, Range channels, bool in_place) {
        for (int axis = 0; axis < AXES; axis++) {
            Index first = std::clamp<Index>(cells.start[axis], 0, array.shape[axis]);
            Index end = std::clamp(cells.start[axis] + cells.size[axis], first, array.shape[axis]);
            cells.start[axis] = first, cells.size[axis] = end - first;
        }
        if (in_place)
            return transform(spectra, data + array.offset(cells.start) + channels.first,
                             Grid(cells, array.shape, array.channels), {0, channels.count});
        for (Index at = 0; at < channels.count; at += STAGED) {
            const Index count = min(STAGED, channels.count - at), pitch = round_up(count, LANES);
            array.read(data, cells, {channels.first + at, count}, {stage, pitch});
            transform<Real>(spectra, stage, Grid(cells, cells.size, pitch), {at, count});
        }
    }

    template <class Item>
    void transform(const Spectra& spectra, const Item* cells, const Grid& grid, Range channels) {
        if (check) check->add_cells(cells, grid, channels.count);
        if (gradient && &spectra == &inputs) gradient->add_cells(cells, grid, channels);
        spectra.read(cells, grid, channels, halfway);
        if (gradient && &spectra == &outputs) gradient->add_gradient(cells, grid, channels.count);
    }

    // Where the spectrum begins that a term's first square reads.
    Index source_of(Index term, Index point) const {
        auto shift = [&](int at) { return terms[term].piece[at] * parts.axes[at].source.lattices; };
        const Index phase = plan.transposed() ? 0 : term / parts.pieces;
        return (phase * parts.points + point) * inputs.plane +
               inputs.row(0, shift(1), shift(2), shift(3));
    }

    void list_products() {
        Row* row = rows;
        each_row(outputs.squares.size, [&](Index n, Index d, Index h) {
            for (Index w = 0; w < outputs.squares.size[3]; w++)
                *row++ = {inputs.row(n, d, h, w), outputs.row(n, d, h, w)};
        });
        std::fill_n(uses, sums, Use{});
        Segment* segment = segments;
        parts.each_product(terms, [&](Index term, Index point, Index sum) {
            *segment++ = {source_of(term, point), terms[term].plane[point] * cut.plane};
            uses[sum].segments++, uses[sum].new_planes += terms[term].stores(point);
        });
    }

    // Lists the runs of squares that are consecutive in both spectra, and returns their length.
    Index list_runs() {
        Box starts = outputs.squares;
        Index length = 1;
        for (int axis = AXES - 1; axis >= 0; axis--) {
            length *= std::exchange(starts.size[axis], 1);
            if (parts.axes[axis].pieces > 1) break;
        }
        Segment* segment = segments;
        each_row(starts.size, [&](Index n, Index d, Index h) {
            *segment++ = {inputs.row(n, d, h, 0), outputs.row(n, d, h, 0)};
        });
        return length;
    }

    Panel raw_filter() const {
        return {stage, min(LANES, cut.chunk) * cut.width + LANES, cut.width};
    }

    // Cuts a panel into slabs whose taps fit the stage. Calls visit(slab, its first channel).
    template <class Visit>
    void each_slab(FilterPart part, Visit visit) {
        for (Index at = 0; at < part.sources; at += LANES)
            visit(cut.filter.some(part, at, LANES), at);
    }
};

}  // namespace winograd
