// The matrices of Winograd's F(Cells, Taps), and their application along one axis.
//
// Polynomials are evaluated at 0, at infinity, and at nodes that keep the rounding small: with 3/4
// and 3/2, F(4,3) rounds much less than with the usual 1 and 2. Opposite nodes share their work.
#pragma once

#include "base/output.h"

namespace winograd {

constexpr int MOST_POINTS = 8, MOST_TAPS = 5;

template <int Rows, int Columns>
struct Matrix {
    static constexpr int ROWS = Rows, COLUMNS = Columns;
    double at[Rows][Columns] = {};
    // A row or column may mirror the one before it: it is the same, but for its odd entries' signs.
    bool mirrored_row[Rows + 1] = {}, mirrored_column[Columns + 1] = {};

    constexpr Matrix<Columns, Rows> transposed() const {
        Matrix<Columns, Rows> result;
        for (int i = 0; i < Rows; i++) {
            for (int j = 0; j < Columns; j++) result.at[j][i] = at[i][j];
            result.mirrored_column[i] = mirrored_row[i];
        }
        return result;
    }

    constexpr Matrix with_mirrors() {
        for (int i = 1; i < Rows; i++) {
            mirrored_row[i] = true;
            for (int j = 0; j < Columns; j++)
                mirrored_row[i] &= at[i][j] == (j % 2 ? -at[i - 1][j] : at[i - 1][j]);
        }
        return *this;
    }
};

template <int Points>
constexpr double node(int i) {
    constexpr double six[] = {0, 0.75, -0.75, 1.5, -1.5}, eight[] = {0, 1, -1, 0.5, -0.5, 2, -2};
    constexpr double seven[] = {0, 0.5, 1, 2, -0.75, -1.25};
    return Points == 7 ? seven[i] : Points == 5 || Points == 6 ? six[i] : eight[i];
}

// Row i has the coefficients of the monic polynomial that is 0 at every finite node but the i-th.
template <int Points>
constexpr Matrix<Points, Points> vanishing() {
    Matrix<Points, Points> result;
    for (int i = 0; i < Points; i++) {
        double* row = result.at[i];
        row[0] = 1;
        for (int other = 0; other < Points - 1; other++)
            for (int j = Points - 1; j >= 0 && other != i; j--)
                row[j] = (j ? row[j - 1] : 0) - node<Points>(other) * row[j];
    }
    return result.with_mirrors();
}

// Evaluates a polynomial at each node. With `scaled`, row i is divided by the value that
// polynomial i of `vanishing` has at node i.
template <int Points, int Terms>
constexpr Matrix<Points, Terms> evaluation(bool scaled) {
    Matrix<Points, Terms> result;
    for (int i = 0; i < Points - 1; i++) {
        double divisor = 1, power = 1;
        for (int other = 0; other < Points - 1 && scaled; other++)
            if (other != i) divisor *= node<Points>(i) - node<Points>(other);
        for (int j = 0; j < Terms; j++, power *= node<Points>(i)) result.at[i][j] = power / divisor;
    }
    result.at[Points - 1][Terms - 1] = 1;
    return result.with_mirrors();
}

template <int Points>
constexpr auto FROM_INPUT = vanishing<Points>();
template <int Points, int Terms, bool Scaled>
constexpr auto TO_POINTS = evaluation<Points, Terms>(Scaled);
template <int Points, int Terms, bool Scaled>
constexpr auto FROM_POINTS = TO_POINTS<Points, Terms, Scaled>.transposed();

// By how much the transforms magnify the products' rounding errors, squared.
struct Gains {
    // For each tap, each result and each cell of the source.
    Real of_cell[MOST_TAPS][MOST_POINTS][MOST_POINTS] = {};
    Real in_result[MOST_POINTS][MOST_POINTS] = {};  // for each point, and each result
    Real of_filter[MOST_POINTS] = {};               // at each point, for unrelated taps
    // For backward-filter:
    Real in_tap[MOST_TAPS][MOST_POINTS] = {};  // for each tap and each point, and not squared
    Real of_noise[MOST_POINTS] = {};           // of both spectra, for cells that are unrelated
    Real of_tap = 0;                           // for one cell of each operand, at the most

    template <class Output, class Filter, class Input>
    constexpr Gains(const Output& output, const Filter& filter, const Input& input) {
        double of_taps[MOST_TAPS] = {};
        for (int point = 0; point < input.ROWS; point++) {
            double most = 0;
            for (int i = 0; i < output.COLUMNS; i++)
                in_result[point][i] = output.at[point][i] * output.at[point][i];
            for (int i = 0; i < output.COLUMNS; i++)
                for (int j = 0; j < input.COLUMNS; j++) {
                    const double both = output.at[point][i] * input.at[point][j];
                    most = max(most, both * both);
                    of_noise[point] += both * both / (output.COLUMNS * output.COLUMNS);
                    for (int tap = 0; tap < filter.COLUMNS; tap++) {
                        const double all = both * filter.at[point][tap];
                        of_cell[tap][i][j] += all * all;
                    }
                }
            for (int tap = 0; tap < filter.COLUMNS; tap++) {
                const double entry = filter.at[point][tap];
                of_filter[point] += entry * entry, in_tap[tap][point] = max(entry, -entry);
                of_taps[tap] += entry * entry * most;
                of_tap = max<Real>(of_tap, of_taps[tap]);
            }
        }
    }
};

// Every Step-th term of a row of M times x. Once unrolled, the zeros and the ones cost nothing.
template <const auto& M, int Step>
INLINE Vector dot(int row, int first, const Vector (&x)[M.COLUMNS]) {
    Vector sum{};
    bool empty = true;
    UNROLL for (int j = M.COLUMNS - 1; j >= 0; j--) {
        if (j % Step != first || M.at[row][j] == 0 || M.mirrored_column[j]) continue;
        Vector value = x[j];
        if (M.mirrored_column[j + 1]) value = row % 2 ? value - x[j + 1] : value + x[j + 1];
        Vector term = Real(M.at[row][j]) * value;
        sum = empty ? term : sum + term;
        empty = false;
    }
    return sum;
}

// Computes y = M x, where mirrored rows or columns share their work.
template <const auto& M>
INLINE void apply(const Vector (&x)[M.COLUMNS], Vector (&y)[M.ROWS][1]) {
    UNROLL for (int i = 0; i < M.ROWS; i++) {
        if (M.mirrored_row[i + 1]) {
            Vector even = dot<M, 2>(i, 0, x), odd = dot<M, 2>(i, 1, x);
            y[i][0] = even + odd, y[i + 1][0] = even - odd;
        } else if (!M.mirrored_row[i]) {
            y[i][0] = dot<M, 1>(i, 0, x);
        }
    }
}

// So many lines, each so far from the one before: where they are read, and where they are written.
struct Loop {
    Index count = 1, from = 0, to = 0;
};

// Lines to transform, of `width` channels each. A line's entries are read in whole vectors. A null
// entry reads as zero, or is not written.
template <class Item>
struct Sweep {
    const Item* from[MOST_POINTS];
    Real* to[MOST_POINTS];
    Loop outer, inner;
    Index width;
};

INLINE bool usual(bool condition) { return __builtin_expect(condition, true); }

// Transforms a sweep's lines, which are moved by `from` and `to`.
template <const auto& M, class Item>
APART void sweep(const Sweep<Item>& lines, Index from, Index to) {
    const Item* sources[M.COLUMNS];
    Real* targets[M.ROWS];
    UNROLL for (int j = 0; j < M.COLUMNS; j++) sources[j] = lines.from[j];
    UNROLL for (int i = 0; i < M.ROWS; i++) targets[i] = lines.to[i];
    // The innermost loop should be long. So it may take the lines, as well or instead.
    Loop outer = lines.outer, middle = lines.inner;
    Loop inner{ceil_div(lines.width, LANES), LANES, LANES};
    if (middle.from == lines.width && middle.to == lines.width)
        inner.count *= std::exchange(middle.count, 1);
    else if (inner.count < middle.count)
        std::swap(inner, middle);
    if (inner.count == 0) return;
    for (; outer.count > 0; outer.count--, from += outer.from, to += outer.to)
        for (Index turn = 0; turn < middle.count; turn++) {
            Index a = from + turn * middle.from, b = to + turn * middle.to, left = inner.count;
            do {
                Vector x[M.COLUMNS], y[M.ROWS][1];
                // Unless they are pinned, the loads take their multiplications out of the FMAs.
                UNROLL for (int j = 0; j < M.COLUMNS; j++)
                    x[j] = pinned(usual(sources[j]) ? load(sources[j] + a) : Vector{});
                apply<M>(x, y);
                UNROLL for (int i = 0; i < M.ROWS; i++)
                    if (usual(targets[i])) store(targets[i] + b, y[i][0]);
                a = pinned(a + inner.from), b = pinned(b + inner.to);
            } while (--left);
        }
}

// Lines of a spectrum, whose first `kept` cells go to a result, from its first element on.
struct LastSweep {
    const Real* from;
    Index point_step, cell_step, kept;
    Loop lines;
    Index width;
};

template <const auto& M, class Item>
APART void sweep_last(const LastSweep& given, const Destination<Item>& destination) {
    const LastSweep own = given;  // local copies, which the compiler keeps in registers
    const Destination<Item> result = destination;
    auto place = [&](int i) INLINED { return i * own.cell_step; };
    auto kept = [&](int i) INLINED { return i < own.kept; };
    for (Index line = 0; line < own.lines.count; line++)
        for (Index at = 0; at < own.width; at += LANES) {
            const Real* from = pinned(own.from + line * own.lines.from + at);
            Vector x[M.COLUMNS], y[M.ROWS][1];
            UNROLL for (int j = 0; j < M.COLUMNS; j++) x[j] = load(from + j * own.point_step);
            apply<M>(x, y);
            const Index lanes = min(LANES, own.width - at);
            result.from(line * own.lines.to + at, at).put(y, lanes, place, kept);
        }
}

template <class Item>
using Sweeper = void (*)(const Sweep<Item>&, Index, Index);

// The transforms that can work on the caller's arrays, if Item is Element.
template <class Item>
struct CellTransforms {
    Sweeper<Item> from_input, from_output;
    void (*to_result)(const LastSweep&, const Destination<Item>&);

    template <int Cells, int Points, bool Scaled>
    static constexpr CellTransforms of() {
        return {sweep<FROM_INPUT<Points>, Item>, sweep<TO_POINTS<Points, Cells, Scaled>, Item>,
                sweep_last<FROM_POINTS<Points, Cells, Scaled>, Item>};
    }
};

struct Transforms {
    Index cells, taps;
    CellTransforms<Real> on_buffers;
    CellTransforms<Element> on_arrays;
    Sweeper<Real> to_output, from_filter, to_filter;
    Gains gains;

    template <class Item>
    const CellTransforms<Item>& on() const {
        if constexpr (std::is_same_v<Item, Real>) return on_buffers;
        else return on_arrays;
    }

    // The filter takes the scale, unless it has two taps: unscaled, a lone tap is its own spectrum.
    template <int Cells, int Taps, int Points = Cells + Taps - 1, bool Two = Taps == 2>
    static constexpr Transforms of() {
        return {Cells,
                Taps,
                CellTransforms<Real>::of<Cells, Points, Two>(),
                CellTransforms<Element>::of<Cells, Points, Two>(),
                sweep<FROM_POINTS<Points, Cells, Two>, Real>,
                sweep<TO_POINTS<Points, Taps, !Two>, Real>,
                sweep<FROM_POINTS<Points, Taps, !Two>, Real>,
                {TO_POINTS<Points, Cells, Two>, TO_POINTS<Points, Taps, !Two>, FROM_INPUT<Points>}};
    }
};

// Returns null for any other size. F(1,1) is the plain sum.
inline const Transforms* transforms_for(Index cells, Index taps) {
    using T = Transforms;
    static constexpr T ALL[] = {T::of<1, 1>(), T::of<2, 2>(), T::of<2, 3>(), T::of<2, 4>(),
                                T::of<2, 5>(), T::of<4, 2>(), T::of<4, 3>(), T::of<4, 4>(),
                                T::of<4, 5>(), T::of<6, 2>(), T::of<6, 3>()};
    for (const T& each : ALL)
        if (each.cells == cells && each.taps == taps) return &each;
    return nullptr;
}

}  // namespace winograd
