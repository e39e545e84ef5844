// How large the source is around each position of a tile.
//
// A result's own terms come from its window, but its rounding error comes from its whole square.
// Both are sums over cells, of magnitudes or of squares, and both separate into the axes.
#pragma once

#include "conv/winograd/spectra.h"
#include "conv/winograd/weights.h"

namespace winograd {

// For a cell: the sums over its channels of squares, magnitudes and squares, and 1 unless all are
// zeros. Weighted sums of them give a position's reach, and for its window the sum, the
// squared norm and the number of cells.
typedef Real Quad __attribute__((vector_size(4 * sizeof(Real)), aligned(1), may_alias));
constexpr Index QUADS = LANES / 4;  // in a vector

// For LANES positions.
struct Sizes {
    Vector reach;   // the squares of the cells, weighted by how much their roundings count
    Vector sum, norm;
    Vector spread;  // the norm, times the root of the number of cells that are not all zeros

    // Which of the positions is in a lane.
    static Index position(Index lane) { return lane % 4 * QUADS + lane / 4; }
    static Index lane(std::size_t position) { return position % QUADS * 4 + position / QUADS; }
};

class Surroundings {
  public:
    APART Surroundings(const Plan& plan, const Decomposition& parts, Arena& arena)
        : plan(plan), parts(parts) {
        const Box tile = plan.tile_at(0), source = plan.source_of(tile);
        Index most = 1;
        for (int axis = 0; axis < AXES; axis++) {
            const Axis& own = parts.axes[axis];
            most *= max(tile.size[axis], source.size[axis]);
            weights[axis] = arena.take<Weight>(own.target.phases * own.cells * count_of(own));
        }
        cells = arena.take<Quad>(most + LANES), spare = arena.take<Quad>(most + LANES);
    }

    void begin(const Box& tile) {
        target = tile, source = plan.source_of(tile);
        std::fill_n(cells, source.positions() + QUADS, Quad{});
    }

    // Takes in some channels of some cells.
    template <class Item>
    APART void add(const Item* data, const Grid& grid, Index channels) {
        const Index *start = grid.box.start, *origin = source.start;
        each_row(grid.box.size, [&](Index n, Index d, Index h) {
            Quad* to = cells + source.position(n, d + start[1] - origin[1],
                                               h + start[2] - origin[2], start[3] - origin[3]);
            const Item* from = data + n * grid.steps[0] + d * grid.steps[1] + h * grid.steps[2];
            Index left = grid.box.size[3];
            for (; left >= 4; left -= 4, to += 4, from += 4 * grid.steps[3])
                add_cells<4>(from, grid.steps[3], channels, to);
            for (; left > 0; left--, to++, from += grid.steps[3])
                add_cells<1>(from, 0, channels, to);
        });
    }

    // Goes from the cells to the positions, after all channels have been added.
    APART void finish() {
        if (!std::exchange(weighed, true))
            for (int axis = 1; axis < AXES; axis++) weigh(axis);
        mark_cells();
        Box shape = source;
        for (int axis = 1; axis < AXES; axis++) {
            if (plan.kernel[axis] == 1 && plan.stride[axis] == 1) continue;
            axis == AXES - 1 ? spread<Quad>(axis, shape) : spread<Vector>(axis, shape);
            shape.size[axis] = target.size[axis], std::swap(cells, spare);
        }
        std::fill_n(cells + target.positions(), LANES, Quad{});
        for (Index at = 0; at < target.positions(); at += LANES)
            sort_by_kind((Vector*)(cells + at));
    }

    // Returns the sizes for the positions from `first` on, which is a multiple of LANES.
    const Sizes& from(Index first) const { return *(const Sizes*)(cells + first); }

  private:
    // What a cell counts for, if it lies so far from the start of a position's square.
    struct Weight {
        Vector factors;
        Index distance;
    };

    const Plan& plan;
    const Decomposition& parts;
    Weight* weights[AXES];  // a list for each phase of the target and each cell of a square
    bool weighed = false;
    Quad *cells, *spare;
    Box source, target;

    static Index count_of(const Axis& axis) {
        return axis.source.phases * ((axis.pieces - 1) * axis.cells + axis.points);
    }

    template <int Count, class Item>
    static INLINE void add_cells(const Item* from, Index step, Index channels, Quad* to) {
        Vector squares[Count] = {}, sums[Count] = {};
        for (Index at = 0; at < channels; at += LANES) {
            UNROLL for (int i = 0; i < Count; i++) {
                const Vector size = magnitude(load(from + i * step + at));
                squares[i] += size * size, sums[i] += size;
            }
        }
        UNROLL for (int i = 0; i < Count; i++) {
            const Vector both = folded<2>(merged<1>(squares[i], sums[i]));
            to[i] += Quad{both[0], both[1], both[2], both[3]};
        }
    }

    // Notes which cells are not all zeros, and allows for their squares that have underflowed.
    INLINE void mark_cells() const {
        Vector marks;
        Lanes is_count;
        UNROLL for (Index lane = 0; lane < LANES; lane++)
            is_count[lane] = -(lane % 4 == 3), marks[lane] = lane % 2 ? lane % 4 == 3 : TINY * TINY;
        for (Quad* at = cells; at < cells + source.positions(); at += QUADS) {
            const Vector own = load((Real*)at), sums = greater(own, swapped<1>(own, EACH_LANE));
            store((Real*)at, (is_count ? 0 : own) + (sums == 0 ? 0 : marks));
        }
    }

    APART void weigh(int number) {
        const Axis& axis = parts.axes[number];
        Weight* weight = weights[number];
        for (Index phase = 0; phase < axis.target.phases; phase++)
            for (Index cell = 0; cell < axis.cells; cell++)
                for (Index i = 0; i < count_of(axis); i++) {
                    const Index read = i / axis.source.phases, other = i % axis.source.phases;
                    *weight++ = {factors(axis, phase + other, cell, read),
                                 other + read * axis.source.step};
                }
    }

    // What one phase's cell number `read` counts for in a square's result number `cell`.
    static Vector factors(const Axis& axis, Index phase, Index cell, Index read) {
        Real gain = 0, is_term = 0;
        for (Index piece = min(read / axis.cells, axis.pieces - 1); piece >= 0; piece--) {
            const Index point = read - piece * axis.cells;
            if (point >= axis.points) break;
            for (Index tap = 0; tap < axis.taps; tap++) {
                if (axis.tap(phase, piece, tap) < 0) continue;
                gain += axis.transforms->gains.of_cell[tap][cell][point];
                if (tap == point - cell) is_term = 1;
            }
        }
        const Real quad[] = {gain, is_term, is_term, is_term};
        Vector all;
        UNROLL for (Index lane = 0; lane < LANES; lane++) all[lane] = quad[lane % 4];
        return all;
    }

    // Sums along one axis. Unless that is the last, a Unit is a vector of neighbouring quads. It
    // may reach into the next row, which is written later.
    template <class Unit>
    INLINE void spread(int number, const Box& shape) const {
        constexpr Index UNIT = sizeof(Unit) / sizeof(Quad);
        const Index cells_along = shape.size[number], positions = target.size[number];
        Index outer = 1, inner = 1;
        for (int axis = 0; axis < AXES; axis++)
            if (axis != number) (axis < number ? outer : inner) *= shape.size[axis];
        const bool is_last = number == AXES - 1;
        const Loop loop = is_last ? Loop{outer, cells_along, positions}
                                  : Loop{ceil_div(inner, UNIT), UNIT, UNIT};
        for (Index slice = 0; slice < (is_last ? 1 : outer); slice++)
            each_position(number, [&](Index at, Index start, const Weight* list, Index count) {
                while (count && start + list[count - 1].distance >= cells_along) count--;
                const Quad* from = cells + (slice * cells_along + start) * inner;
                Quad* to = spare + (slice * positions + at) * inner;
                Index left = loop.count;
                for (; left >= 4; left -= 4, from += 4 * loop.from, to += 4 * loop.to)
                    sum<Unit, 4>(from, to, loop, list, count, inner);
                for (; left > 0; left--, from += loop.from, to += loop.to)
                    sum<Unit, 1>(from, to, loop, list, count, inner);
            });
    }

    // Calls visit(position, its square's first cell, its weights, their number), in order.
    template <class Visit>
    INLINE void each_position(int number, Visit visit) const {
        const Axis& axis = parts.axes[number];
        const Index count = count_of(axis), end = target.size[number];
        for (Index at = 0, start = 0;; start += axis.cells * axis.source.step)
            for (Index cell = 0; cell < axis.cells; cell++)
                for (Index lattice = 0; lattice < axis.target.lattices; lattice++)
                    for (Index phase = 0; phase < axis.target.phases; phase++) {
                        if (at == end) return;
                        visit(at++, start + lattice * axis.source.apart,
                              weights[number] + (phase * axis.cells + cell) * count, count);
                    }
    }

    template <class Unit, int Count>
    static INLINE void sum(const Quad* from, Quad* to, Loop loop, const Weight* list, Index count,
                           Index pitch) {
        Unit sums[Count] = {};
        for (const Weight* weight = list; weight < list + count; weight++) {
            const Unit factors = read<Unit>(&weight->factors);
            const Quad* cell = from + weight->distance * pitch;
            UNROLL for (int i = 0; i < Count; i++)
                sums[i] += factors * read<Unit>(cell + i * loop.from);
        }
        UNROLL for (int i = 0; i < Count; i++)
            std::memcpy(to + i * loop.to, sums + i, sizeof(Unit));
    }

    template <class Unit>
    static INLINE Unit read(const void* place) {
        Unit unit;
        std::memcpy(&unit, place, sizeof unit);
        return unit;
    }

    // Turns four vectors of quads into Sizes.
    static INLINE void sort_by_kind(Vector* quads) {
        const Vector even[] = {interleave<1, 0>(quads[0], quads[1], EACH_LANE),
                               interleave<1, 0>(quads[2], quads[3], EACH_LANE)};
        const Vector odd[] = {interleave<1, 1>(quads[0], quads[1], EACH_LANE),
                              interleave<1, 1>(quads[2], quads[3], EACH_LANE)};
        quads[0] = interleave<2, 0>(even[0], even[1], EACH_LANE);
        quads[1] = interleave<2, 0>(odd[0], odd[1], EACH_LANE);
        quads[2] = root(interleave<2, 1>(even[0], even[1], EACH_LANE));
        quads[3] = quads[2] * root(interleave<2, 1>(odd[0], odd[1], EACH_LANE));
    }
};

}  // namespace winograd
