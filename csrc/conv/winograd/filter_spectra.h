// The transforms between the taps of a part of the filter and the spectra of its terms.
#pragma once

#include "conv/tiled/filter.h"
#include "conv/winograd/decomposition.h"

namespace winograd {

constexpr Index FILTER_HALFWAY = 20480 / sizeof(Real);  // elements, which stay in the nearest cache
static_assert(FILTER_HALFWAY >= MOST_POINTS * MOST_TAPS * MOST_VECTORS * LANES);

// Taps are transformed down the columns, into the buffer `halfway`, and then along the rows.
// Spectra go back in the reverse order.
class FilterSpectra {
  public:
    enum Direction { TO_SPECTRA, TO_TAPS };

    // `taps` holds one slab at a time, and `spectra` is the whole panel.
    FilterSpectra(Direction direction, const Decomposition& parts, Panel taps, Panel spectra,
                  Real* halfway)
        : back(direction == TO_TAPS), deep(parts.axes[1]), high(parts.axes[2]),
          wide(parts.axes[3]), taps(taps), spectra(spectra), halfway(halfway),
          flat(high.points == 1),
          batch(flat ? LANES : FILTER_HALFWAY / (high.points * wide.taps * taps.width)) {}

    // Takes a slab that begins at the panel's channel `start`.
    APART void transform(const Term& term, FilterPart slab, Index start) {
        if (std::exchange(linked, &term) != &term) link(term);
        for (Index first = 0; first < slab.sources; first += batch) {
            const Index at = first * taps.width, count = min(batch, slab.sources - first);
            const Index in_panel = start * taps.width + at;
            if (back) {
                run(wide.transforms->to_filter, rows, count, slab.targets, in_panel, 0);
                run(high.transforms->to_filter, columns, count, slab.targets, 0, at);
            } else {
                run(high.transforms->from_filter, columns, count, slab.targets, at, 0);
                run(wide.transforms->from_filter, rows, count, slab.targets, 0, in_panel);
            }
        }
    }

  private:
    struct Sweeps {
        Sweep<Real> list[MOST_POINTS];
        Index count;
    };

    const bool back;  // from spectra to taps
    const Axis &deep, &high, &wide;
    const Panel taps, spectra;
    Real* const halfway;
    const bool flat;    // the columns need no transform
    const Index batch;  // source channels at a time
    Sweeps columns, rows;
    const Term* linked = nullptr;

    // Lists the columns that have taps, and the rows that have planes.
    void link(const Term& term) {
        auto set = [&](Sweep<Real>& line, Index index, Real* place, bool is_written) {
            if (is_written) line.to[index] = place;
            else line.from[index] = place;
        };
        Real* between[MOST_POINTS][MOST_TAPS];
        columns.count = rows.count = 0;
        for (Index j = 0; j < wide.taps; j++) {
            Sweep<Real>& column = columns.list[columns.count];
            const bool present = wide.tap(term.phase[3], term.piece[3], j) >= 0;
            for (Index i = 0; i < high.taps; i++) set(column, i, tap(term, i, j), back);
            for (Index i = 0; i < high.points; i++) {
                Real* place = halfway + (i * wide.taps + j) * batch * taps.width;
                between[i][j] = flat ? tap(term, 0, j) : present && has_row(term, i) ? place : 0;
                set(column, i, between[i][j], !back);
            }
            columns.count += present && !flat;
        }
        for (Index i = 0; i < high.points; i++) {
            Sweep<Real>& row = rows.list[rows.count];
            for (Index j = 0; j < wide.taps; j++) set(row, j, between[i][j], back);
            for (Index j = 0; j < wide.points; j++) set(row, j, plane(term, i, j), !back);
            rows.count += has_row(term, i);
        }
    }

    bool has_row(const Term& term, Index i) const {
        return term.stored >> i * wide.points & ((1 << wide.points) - 1);
    }

    // These two return null for what the term lacks.
    Real* tap(const Term& term, Index i, Index j) const {
        const Index d = deep.tap(term.phase[1], term.piece[1], 0);
        const Index h = high.tap(term.phase[2], term.piece[2], i);
        const Index w = wide.tap(term.phase[3], term.piece[3], j);
        if (min({d, h, w}) < 0) return nullptr;
        return taps.data + ((d * high.kernel + h) * wide.kernel + w) * taps.plane;
    }

    Real* plane(const Term& term, Index i, Index j) const {
        const Index point = i * wide.points + j;
        return term.stores(point) ? spectra.data + term.plane[point] * spectra.plane : nullptr;
    }

    void run(Sweeper<Real> sweeper, Sweeps& sweeps, Index sources, Index targets, Index from,
             Index to) const {
        const bool full = targets == taps.width;
        for (Sweep<Real>* line = sweeps.list; line < sweeps.list + sweeps.count; line++) {
            line->inner = {full ? 1 : sources, taps.width, taps.width};
            line->width = full ? sources * taps.width : targets;
            sweeper(*line, from, to);
        }
    }
};

}  // namespace winograd
