// A convolution as a sum of short ones, without strides or dilation, that Winograd can compute.
//
// Along each axis:
// - A dilated kernel is dense on each *lattice*: the positions that are a dilation apart.
// - A strided kernel is cut into *phases*: the taps that are a stride apart. Each phase reads its
//   own positions of the source or, in backward-data, writes its own positions of the target.
// - A long phase is cut into *pieces* that are one square apart, so they all read the same spectra.
// A dilation must be a multiple of the stride. Then all taps are in one phase.
#pragma once

#include "base/plan.h"
#include "conv/winograd/transforms.h"

namespace winograd {

// How the squares of the source, or of the target, lie along an axis.
struct Spacing {
    Index cells, reach;     // from a square to the next on its lattice; and in a square
    Index lattices, apart;  // neighbouring lattices are so many positions apart
    Index phases, step;     // a square's cells are `step` positions apart

    // Squares are numbered in the order of their starts.
    Index start(Index square) const {
        return square % lattices * apart + square / lattices * cells * step;
    }
    Index square_of(Index position) const {
        return position / (cells * step) * lattices + position % step / apart;
    }
    Index cell_of(Index position) const { return position / step % cells; }
    Index phase_of(Index position) const { return position % apart; }
    Index squares(Index positions) const {
        const Index period = cells * step;
        return positions / period * lattices + min(lattices, ceil_div(positions % period, apart));
    }
};

// Sets of points, as bits.
struct Points {
    unsigned live;    // where a piece's spectrum is not always 0
    unsigned stored;  // the other live points have the same spectrum as point 0
};

class Axis {
  public:
    Index kernel, cells, taps, points;  // the last three of F(cells, taps)
    Index phases, pieces;
    Spacing source, target;
    const Transforms* transforms;  // null if there are none for this axis

    Axis() = default;
    APART Axis(const Task& task, int axis, Index wanted_cells)
        : kernel(task.kernel[axis]), flip(task.flip), dilated(task.dilation[axis] > 1) {
        const Index stride = task.stride[axis], before = task.before[axis];
        const Index lattices = dilated ? task.dilation[axis] / stride : 1;
        const Index cuts = dilated ? 1 : stride;  // phases that can have taps
        phases = task.transposed() ? stride : min(cuts, kernel);
        Index window = ceil_div(kernel, cuts);  // cells of the source that the phases cover
        first_tap = 0, tap_step = cuts;
        if (task.transposed()) {
            first_tap = before + cuts * floor_div(kernel - 1 - before, cuts);
            tap_step = -cuts, window = floor_div(first_tap + cuts - 1, cuts) + 1;
            only_phase = -before - floor_div(-before, stride) * stride;
        }
        cells = kernel > cuts ? wanted_cells : 1;  // else no two results share an input
        // A window that no transform spans is cut into pieces of about a square.
        taps = transforms_for(cells, window) ? window : cells + (window % cells == 1);
        const bool has_lattices = !dilated || task.dilation[axis] % stride == 0;
        transforms = has_lattices ? transforms_for(cells, taps) : nullptr;
        points = cells + taps - 1, pieces = ceil_div(window - taps, cells) + 1;
        const Spacing x{cells, cells, lattices, stride, phases, lattices * stride};
        const Spacing y{cells, cells, lattices, 1, 1, lattices};
        source = task.transposed() ? y : x, target = task.transposed() ? x : y;
        source.reach = points;
    }

    // Returns the index in the kernel of a piece's tap, or -1 if the piece lacks that tap.
    Index tap(Index phase, Index piece, Index number) const {
        if (dilated && phase != only_phase) return -1;
        Index index = first_tap + (dilated ? 0 : phase) + (piece * cells + number) * tap_step;
        bool own = number < cells || piece == pieces - 1;
        return !own || index < 0 || index >= kernel ? -1 : flip ? kernel - 1 - index : index;
    }

    // At the node 0 a spectrum is the first tap, and at infinity it is the last. Of two taps, the
    // first alone is the same at all finite nodes.
    APART Points points_of(Index phase, Index piece) const {
        const unsigned infinity = 1 << (points - 1), between = (infinity - 1) & ~1u;
        unsigned live = 0;
        for (Index number = 0; number < taps; number++)
            if (tap(phase, piece, number) >= 0)
                live |= (number == 0) | between | (number == taps - 1 ? infinity : 0);
        return {live, taps == 2 && !(live & infinity) ? live & 1 : live};
    }

    Index count(unsigned Points::*set) const {
        Index total = 0;
        for (Index phase = 0; phase < phases; phase++)
            for (Index piece = 0; piece < pieces; piece++)
                total += __builtin_popcount(points_of(phase, piece).*set);
        return total;
    }

    // The most points that have one spectrum.
    Index sharers() const { return count(&Points::live) > count(&Points::stored) ? points - 1 : 1; }

  private:
    Index first_tap, tap_step, only_phase = 0;
    bool flip, dilated;
};

// One phase and one piece along each axis.
struct Term {
    Index phase[AXES], piece[AXES];
    int plane[MOST_POINTS * MOST_POINTS];  // in a panel, for each point; -1 unless it is live
    std::uint64_t stored;                  // a bit for each point that is the first in its plane

    bool stores(Index point) const { return stored >> point & 1; }
};

class Decomposition {
  public:
    Axis axes[AXES];
    Index points = 1, phases = 1, pieces = 1, source_phases = 1, target_phases = 1;

    explicit Decomposition(const Plan& plan) : Decomposition(plan, plan.cells) {}

    APART Decomposition(const Task& task, const Index (&cells)[AXES]) {
        for (int number = 0; number < AXES; number++) {
            const Axis& axis = axes[number] = Axis(task, number, cells[number]);
            points *= axis.points, phases *= axis.phases, pieces *= axis.pieces;
            source_phases *= axis.source.phases, target_phases *= axis.target.phases;
        }
    }

    // The positions of the target that one square computes, in all its phases.
    Index square() const { return axes[2].cells * axes[3].cells * target_phases; }

    // The passes of a transform. Squares of one row need none down their columns.
    Index directions() const { return axes[2].cells > 1 ? 2 : 1; }

    // The squares that an extent of the target has, and those of the source that they read.
    Box target_squares(Box box) const {
        for (int at = 0; at < AXES; at++) box.size[at] = axes[at].target.squares(box.size[at]);
        return box;
    }
    Box source_squares(Box squares) const {
        for (int at = 0; at < AXES; at++)
            squares.size[at] += (axes[at].pieces - 1) * axes[at].source.lattices;
        return squares;
    }

    Index terms() const { return phases * pieces; }
    Index sums() const { return target_phases * points; }    // of a square's spectrum
    Index products() const { return count(&Points::live); }  // for a square
    Index planes() const { return count(&Points::stored); }  // of a panel

    // Calls visit(term, point, sum) for each product, in order. The products of a phase of the
    // target at one point go to one sum.
    template <class Visit>
    void each_product(const Term* list, Visit visit) const {
        const Index each = terms() / target_phases;
        for (Index phase = 0; phase < target_phases; phase++)
            for (Index point = 0; point < points; point++)
                for (Index term = phase * each; term < (phase + 1) * each; term++)
                    if (list[term].plane[point] >= 0) visit(term, point, phase * points + point);
    }

    // Lists the terms phase by phase, and numbers the planes in the order of their first use.
    APART void list(Term* list) const {
        for (Index number = 0; number < terms(); number++) describe(list[number], number);
        int next = 0;
        each_product(list, [&](Index term, Index point, Index) {
            int* plane = list[term].plane;
            plane[point] = list[term].stores(point) ? next++ : plane[plane[point]];
        });
    }

  private:
    APART Index count(unsigned Points::*set) const {
        return axes[1].count(set) * axes[2].count(set) * axes[3].count(set);
    }

    // In place of its plane, each live point gets the first point that has the same spectrum.
    void describe(Term& term, Index number) const {
        Points sets[AXES];
        Index phase = number / pieces, piece = number % pieces;
        for (int at = AXES - 1; at > 0; phase /= axes[at].phases, piece /= axes[at].pieces, at--) {
            term.phase[at] = phase % axes[at].phases, term.piece[at] = piece % axes[at].pieces;
            sets[at] = axes[at].points_of(term.phase[at], term.piece[at]);
        }
        auto first = [&](int axis, Index at) { return sets[axis].stored >> at & 1 ? at : 0; };
        term.stored = 0;
        for (Index i = 0, point = 0; i < axes[2].points; i++)
            for (Index j = 0; j < axes[3].points; j++, point++) {
                bool live = sets[1].live & sets[2].live >> i & sets[3].live >> j;
                term.plane[point] = live ? first(2, i) * axes[3].points + first(3, j) : -1;
                term.stored |= std::uint64_t(term.plane[point] == point) << point;
            }
    }
};

}  // namespace winograd
