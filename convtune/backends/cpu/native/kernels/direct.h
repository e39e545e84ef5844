// The plain sum over taps and channels, for any geometry. `Lanewise` makes it depthwise.
#pragma once

#include "blocking.h"
#include "window.h"

template <bool Lanewise>
class Direct {
  public:
    static Index planes(const Task& task) { return task.taps(); }
    static Index most_chunk(const Task& task) { return max<Index>(LANES, 512 / task.taps()); }

    Direct(const Blocking& cut, Arena& arena) : cut(cut), task(cut.task) {
        Box largest = task.tile_at(0);
        Index positions = largest.positions(), pitch = pitch_for(cut.most_sources());
        patch = {arena.take(task.source_of(largest).positions() * pitch), pitch};
        values = {arena.take(positions * cut.width), cut.width};
        bool sums = task.pass == BACKWARD_FILTER;
        rows = arena.take<Row>(sums ? task.taps() * cut.chunk : positions);
        segments = arena.take<Segment>(sums ? positions / largest.size[3] : task.taps());
        Index count = 1;
        for (int axis = 1; axis < AXES; axis++) count *= min(period(axis), largest.size[axis]);
        phases = arena.take<Phase>(count);
    }

    void pack(const Real* w, FilterPart part, Real* panel) {
        cut.filter.read(w, part, cut.panel(panel));
    }

    void unpack(const Output& dw, FilterPart part, Real* panel) {
        cut.filter.write(dw, part, cut.panel(panel));
    }

    void read_source(const Real* data, const Box& tile, Range channels) {
        box = tile, source = task.source_of(tile);
        cut.source.read(data, source, channels, patch);
        task.pass == BACKWARD_FILTER ? list_output_rows() : list_phases();
    }

    void convolve(const Real* panel, FilterPart part, Index chunk) {
        for (const Phase* phase = phases; phase < phases + phase_count; phase++) {
            Product product{patch.data + chunk * cut.chunk, panel, values.data, phase->rows,
                            phase->row_count, phase->taps, phase->tap_count, part.sources, 1,
                            cut.width, ceil_div(part.targets, LANES), chunk > 0};
            if (slides()) multiply_sliding(product, {box.size[3], task.kernel[3], patch.pitch});
            else multiply<Lanewise>(product);
        }
    }

    void write_target(const Output& output, Range channels) {
        cut.target.write(output, box, channels, values);
    }

    void read_gradient(const Real* dy, Range channels) {
        cut.target.read(dy, box, channels, values);
    }

    void correlate(Real* panel, FilterPart part, Index chunk, bool adds) {
        Row* row = rows;
        each_tap([&](Index plane, const Index(&reach)[AXES]) {
            Index start = source.position(0, reach[1], reach[2], reach[3]) * patch.pitch;
            for (Index channel = 0; channel < part.sources; channel++)
                *row++ = {start + channel, plane + channel * cut.width};
        });
        multiply<Lanewise>({patch.data + chunk * cut.chunk, values.data, panel, rows, row - rows,
                            segments, box.positions() / box.size[3], box.size[3],
                            task.stride[3] * patch.pitch, cut.width, ceil_div(part.targets, LANES),
                            adds});
    }

  private:
    // Positions that the same taps reach. Only backward-data with a stride has more than one.
    struct Phase {
        Row* rows;
        Index row_count;
        Segment* taps;
        Index tap_count;
    };

    const Blocking& cut;
    const Task& task;
    Patch patch, values;
    Box box, source;
    Row* rows;
    Segment* segments;
    Phase* phases;
    Index phase_count;

    // From one position of a phase to the next: in the target, and in the source.
    Index period(int axis) const { return task.transposed() ? task.stride[axis] : 1; }
    Index step(int axis) const { return task.transposed() ? 1 : task.stride[axis]; }

    bool slides() const {
        bool neighbours = task.stride[3] == 1 && task.dilation[3] == 1;
        return Lanewise && neighbours && task.kernel[3] > 1 && box.size[3] >= WINDOW;
    }

    Index row_start(Index n, Index d, Index h) const {
        return source.position(n, d * step(1), h * step(2), 0) * patch.pitch;
    }

    // Calls visit with each tap's plane in a panel, and its distance from the window's start.
    template <class Visit>
    void each_tap(Visit visit) const {
        const Index *kernel = task.kernel, *gap = task.dilation;
        Index tap = task.flip ? task.taps() - 1 : 0, next = task.flip ? -1 : 1;
        for (Index d = 0; d < kernel[1]; d++)
            for (Index h = 0; h < kernel[2]; h++)
                for (Index w = 0; w < kernel[3]; w++, tap += next)
                    visit(tap * cut.plane, {0, d * gap[1], h * gap[2], w * gap[3]});
    }

    void list_output_rows() {
        Segment* segment = segments;
        each_row(box.size, [&](Index n, Index d, Index h) {
            *segment++ = {row_start(n, d, h), box.position(n, d, h, 0) * cut.width};
        });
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
        const Index a_step = step(3) * patch.pitch, c_step = period(3) * cut.width;
        each_row(size, [&](Index n, Index d, Index h) {
            Index a = row_start(n, d, h);
            Index c = box.position(n, first[1] + d * period(1), first[2] + h * period(2), first[3]);
            for (Index w = 0; w < size[3]; w++)
                *row++ = {a + w * a_step, c * cut.width + w * c_step};
        });
        return row - list;
    }

    // In backward-data a tap reaches a phase only if it falls on a cell of dy, not between two.
    Index list_taps(const Index (&first)[AXES], Segment* list) const {
        Segment* segment = list;
        each_tap([&](Index plane, const Index(&reach)[AXES]) {
            Index at[AXES] = {0, reach[1], reach[2], reach[3]};
            for (int axis = 1; axis < AXES && task.transposed(); axis++) {
                Index cell = box.start[axis] + first[axis] + task.before[axis] - reach[axis];
                if (task.stride[axis] > 1) {
                    if (cell % task.stride[axis]) return;
                    cell /= task.stride[axis];
                }
                at[axis] = cell - source.start[axis];
            }
            *segment++ = {source.position(0, at[1], at[2], at[3]) * patch.pitch, plane};
        });
        return segment - list;
    }
};
