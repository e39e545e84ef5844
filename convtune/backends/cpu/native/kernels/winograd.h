// Winograd's F(Cells, 3) over height and width, at stride 1. The taps in depth are summed plainly.
//
// A square is Cells by Cells positions of the target. Its spectrum has a vector for each point,
// and each point's products are one matrix product over all the squares of a tile.
#pragma once

#include "blocking.h"
#include "transforms.h"

template <int Cells>
class Winograd {
    static constexpr Index SIDE = Cells + 2, POINTS = SIDE * SIDE;
    static constexpr Index STAGED = MOST_VECTORS * LANES;  // channels that are read at a time
    using By = Transforms<Cells>;

  public:
    static Index planes(const Task& task) { return task.kernel[1] * POINTS; }

    // A panel that is packed for one use must still be in the cache when it is used.
    static Index most_chunk(const Task& task) {
        return task.whole_filter ? 256 : max<Index>(LANES, 1200 / planes(task));
    }

    Winograd(const Blocking& cut, Arena& arena) : cut(cut), task(cut.task) {
        set_box(task.tile_at(0));
        Index pitch = pitch_for(cut.most_sources());
        inputs = {nullptr, source_squares.positions() * pitch + LANES, pitch};
        outputs = {nullptr, squares.positions() * cut.width + LANES, cut.width};
        inputs.data = arena.take(POINTS * inputs.plane);
        outputs.data = arena.take(POINTS * outputs.plane);
        Index patch = source.positions() * min(STAGED, pitch);
        Index taps = task.taps() * raw_filter().plane;
        stage = arena.take(max({patch, box.positions() * cut.width, taps}));
        rows = arena.take<Row>(max(squares.positions(), cut.chunk));
        segments = arena.take<Segment>(max(task.kernel[1], box.size[0]));
    }

    void pack(const Real* w, FilterPart part, Real* panel) {
        each_piece(part, panel, [&](FilterPart piece, Real* spectra) {
            cut.filter.read(w, piece, raw_filter());
            each_filter(piece, spectra, [](Square taps, Square spectrum) {
                transform<By::from_filter>(taps, spectrum);
            });
        });
    }

    void unpack(const Output& dw, FilterPart part, Real* panel) {
        each_piece(part, panel, [&](FilterPart piece, Real* spectra) {
            each_filter(piece, spectra, [](Square taps, Square spectrum) {
                transform<By::to_filter>(spectrum, taps);
            });
            cut.filter.write(dw, piece, raw_filter());
        });
    }

    void read_source(const Real* data, const Box& tile, Range channels) {
        set_box(tile);
        for (Index at = 0; at < channels.count; at += STAGED) {
            Index count = min(STAGED, channels.count - at);
            Patch patch{stage, round_up(count, LANES)};
            cut.source.read(data, source, {channels.first + at, count}, patch);
            Panel spectra{inputs.data + at, inputs.plane, inputs.width};
            each_square(source, source_squares, patch, count, spectra, [](Square cells, Square to) {
                transform<By::from_input>(cells, to);
            });
        }
    }

    void convolve(const Real* panel, FilterPart part, Index chunk) {
        Index count = squares.positions(), sample = count / box.size[0];
        for (Index n = 0, at = 0; n < box.size[0]; n++)
            for (Index i = 0; i < sample; i++, at++)
                rows[at] = {source_row(n, 0) + i * inputs.width, at * cut.width};
        for (Index d = 0; d < task.kernel[1]; d++)
            segments[d] = {source_row(0, d), d * POINTS * cut.plane};
        for (Index point = 0; point < POINTS; point++) {
            multiply<false>({inputs.data + point * inputs.plane + chunk * cut.chunk,
                             panel + point * cut.plane, outputs.data + point * outputs.plane, rows,
                             count, segments, task.kernel[1], part.sources, 1, cut.width,
                             ceil_div(part.targets, LANES), chunk > 0});
        }
    }

    void write_target(const Output& output, Range channels) {
        Patch patch{stage, cut.width};
        each_square(box, squares, patch, channels.count, outputs, [](Square cells, Square from) {
            transform<By::to_output>(from, cells);
        });
        cut.target.write(output, box, channels, patch);
    }

    void read_gradient(const Real* dy, Range channels) {
        Patch patch{stage, cut.width};
        cut.target.read(dy, box, channels, patch);
        each_square(box, squares, patch, channels.count, outputs, [](Square cells, Square to) {
            transform<By::from_output>(cells, to);
        });
    }

    void correlate(Real* panel, FilterPart part, Index chunk, bool adds) {
        Index sample = squares.positions() / box.size[0], samples = box.size[0];
        if (task.kernel[1] == 1) sample *= samples, samples = 1;  // no halo lies between them
        for (Index channel = 0; channel < part.sources; channel++)
            rows[channel] = {chunk * cut.chunk + channel, channel * cut.width};
        for (Index n = 0; n < samples; n++)
            segments[n] = {source_row(n, 0), n * sample * cut.width};
        for (Index point = 0; point < POINTS; point++)
            for (Index d = 0; d < task.kernel[1]; d++) {
                multiply<false>({inputs.data + point * inputs.plane + source_row(0, d),
                                 outputs.data + point * outputs.plane,
                                 panel + (d * POINTS + point) * cut.plane, rows, part.sources,
                                 segments, samples, sample, inputs.width, cut.width,
                                 ceil_div(part.targets, LANES), adds});
            }
    }

  private:
    const Blocking& cut;
    const Task& task;
    Box box, source;              // in whole squares, so they may reach beyond the arrays
    Box squares, source_squares;  // the same, with height and width counted in squares
    Panel inputs, outputs;        // spectra: a plane for each point, a row for each square
    Real* stage;                  // cells or taps on their way to or from a spectrum
    Row* rows;
    Segment* segments;

    void set_box(const Box& tile) {
        box = tile;
        for (int axis : {2, 3}) box.size[axis] = round_up(tile.size[axis], Cells);
        squares = box, source_squares = source = task.source_of(box);
        for (int axis : {2, 3}) source_squares.size[axis] = squares.size[axis] /= Cells;
    }

    Index source_row(Index n, Index d) const {
        return source_squares.position(n, d, 0, 0) * inputs.width;
    }

    Panel raw_filter() const { return {stage, LANES * cut.width + LANES, cut.width}; }

    // Calls visit(cells, spectrum) for each vector of channels of each square.
    template <class Visit>
    void each_square(const Box& cells, const Box& counted, Patch patch, Index channels,
                     Panel spectra, Visit visit) {
        const Index row_step = cells.size[3] * patch.pitch;
        Real* spectrum = spectra.data;
        each_row(counted.size, [&](Index n, Index d, Index h) {
            Real* square = patch.data + cells.position(n, d, h * Cells, 0) * patch.pitch;
            for (Index w = 0; w < counted.size[3]; w++) {
                for (Index at = 0; at < channels; at += LANES)
                    visit(Square{square + at, row_step, patch.pitch},
                          Square{spectrum + at, SIDE * spectra.plane, spectra.plane});
                square += Cells * patch.pitch, spectrum += spectra.width;
            }
        });
    }

    // Cuts a panel into pieces whose taps fit the stage.
    template <class Visit>
    void each_piece(FilterPart part, Real* panel, Visit visit) {
        for (Index at = 0; at < part.sources; at += LANES) {
            Index offset = part.offset + at * cut.filter.source_step;
            visit({offset, min(LANES, part.sources - at), part.targets}, panel + at * cut.width);
        }
    }

    // Calls visit(taps, spectrum) for each 3 by 3 of the staged filter. Backward-data flips it.
    template <class Visit>
    void each_filter(FilterPart piece, Real* spectra, Visit visit) {
        bool flip = bool(task.flip) != task.transposed();
        Index plane = raw_filter().plane, step = flip ? -plane : plane;
        Real* first = stage + (flip ? (task.taps() - 1) * plane : 0);
        for (Index d = 0; d < task.kernel[1]; d++, first += 9 * step, spectra += POINTS * cut.plane)
            for (Index row = 0; row < piece.sources * cut.width; row += cut.width)
                for (Index at = row; at < row + piece.targets; at += LANES)
                    visit(Square{first + at, 3 * step, step},
                          Square{spectra + at, SIDE * cut.plane, cut.plane});
    }
};
