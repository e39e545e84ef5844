// Holding Winograd's backward-filter pass to the promise of docs/accuracy.md.
//
// Each tile's share of a result is held to the promise on its own. gradient_errors.h has its error,
// and weights.h bounds its S. A channel of x that leaves doubt in some tap or lane is summed
// plainly, into planes that follow the panel's spectra.
#pragma once

#include "conv/winograd/gradient_errors.h"
#include "conv/winograd/plain.h"

namespace winograd {

class GradientCheck {
  public:
    // The planes that follow a panel's spectra: one for a flag, and then the plain sums.
    static Index planes(const Plan& plan) { return 1 + plan.taps(); }

    APART GradientCheck(const Blocking& cut, const Decomposition& parts, const Spectra& inputs,
                        const Spectra& outputs, Arena& arena, Ahead& ahead)
        : cut(cut), plan(cut.plan), spectra(parts.planes() * cut.plane), plain(cut, arena, ahead),
          errors(cut, parts, inputs, outputs, arena),
          sizes(arena.take<Sizes>(ceil_div(plan.channels, LANES))),
          is_doubted(arena.take<bool>(plan.channels)), share(errors.on_noise()) {}

    // The S that a whole tile of noise needs, over the product of the two norms.
    Real usual_share() const { return share; }

    void begin_item() { plain_tiles = lead = 0; }

    // After a tile in which few channels passed, some tiles are summed plainly without a try.
    bool has_given_up() const { return plain_tiles > 0; }

    void begin_tile(const Element* data, const Box& tile, Range channels) {
        plain_tiles = std::exchange(lead, 0) < 0 ? 7 : max<Index>(0, plain_tiles - 1);
        if (has_given_up()) std::fill_n(is_doubted, plan.channels, true);
        plain.begin(data, box = tile, channels);
    }

    // The source's spectra are complete.
    void end_tile() {
        for (Index first = 0; first < plan.channels; first += LANES)
            errors.measure_source(first, sizes[first / LANES].norm);
    }

    // Takes in all cells of the channels in `range`.
    template <class Item>
    APART void add_cells(const Item* cells, const Grid& grid, Range range) {
        for (Index at = 0; at < range.count; at += LANES) {
            auto of_taps = [&](int axis, auto visit) { each_tap_window(axis, visit); };
            auto of_phases = [&](int axis, auto visit) { each_phase(axis, grid.box, visit); };
            const Extremes taps = extremes(cells + at, grid, of_taps);
            const Vector norm = extremes(cells + at, grid, of_phases).norm;
            sizes[(range.first + at) / LANES] = {taps, norm};
        }
    }

    // Takes in a block of dy, whose spectra are complete.
    template <class Item>
    APART void add_gradient(const Item* cells, const Grid& grid, Index channels) {
        // A higher floor gives a higher bound, until too many values fall short of it.
        const Real floor = min<Real>(0.7, std::cbrt(30 * share * share));
        Bound bound;
        Lanes is_fractional{};
        Vector norms[MOST_VECTORS];
        for (Index at = 0; at < channels; at += LANES) {
            Vector sum{}, squares{};
            Index count = 0;
            each_line(cells + at, grid, {{}, grid.box}, [&](Line<Item> line) {
                line.count = ceil_div(line.count, 3), line.step *= 3, count += line.count;
                line.add_sizes(sum, squares);
            });
            Weights weights;
            weights.set_floor(sum, count, floor);
            const Vector per_floor = 1 / weights.floor;
            each_line(cells + at, grid, {{}, grid.box}, [&](Line<Item> line) {
                Weights sums = weights;  // a local copy, which the compiler keeps in registers
                line.each([&](Vector dy) INLINED { sums.add(dy, per_floor); });
                weights = sums;
                if (!any(is_fractional)) is_fractional = line.fractions();
            });
            bound.include(weights, norms[at / LANES] = weights.norm(box.positions()));
        }
        if (!any(is_fractional) && plain.is_whole()) bound.floor *= 0;  // it must be exact
        errors.measure_gradient(norms, channels);
        doubt(bound);
    }

    void use_gradient(const Element* data, Range channels) { dy = data, targets = channels; }

    // Sums the doubtful channels of a chunk, and calls vouch(channel) for each of the others.
    template <class Vouch>
    INLINE void correlate(Real* panel, FilterPart part, Index chunk, bool adds, Vouch vouch) {
        if (!adds) has_taps(panel) = false;
        bool doubts_any = false;
        for (Index at = 0; at < part.sources; at++) {
            if (!is_doubted[chunk * cut.chunk + at]) {
                vouch(at);
                continue;
            }
            if (!adds) zero_spectra(panel + at * cut.width);
            doubts_any = true;
        }
        if (!doubts_any) return;
        if (dy) plain.read_gradient(std::exchange(dy, nullptr), targets);
        plain.correlate(is_doubted, started_taps(panel), part, chunk);
    }

    // Returns the plain sums of a panel, if it has any.
    Real* taps_of(Real* panel) const { return has_taps(panel) ? taps_in(panel) : nullptr; }

    // Returns a panel's plain sums, which start as zeros.
    APART Real* started_taps(Real* panel) const {
        if (!std::exchange(has_taps(panel), true))
            std::fill_n(taps_in(panel), plan.taps() * cut.plane, 0);
        return taps_in(panel);
    }

  private:
    // For a vector of x's channels, over some windows: the least sum of magnitudes, and the
    // greatest norm.
    struct Extremes {
        Vector sum, norm;
    };

    struct Sizes {
        Extremes taps;  // of the cells that one tap reads
        Vector norm;    // the greatest of a phase: with a stride, each phase has its own spectra
    };

    // Cells of a grid, `skips` + 1 apart. The box starts at a position of the array.
    struct Window {
        Index skips[AXES];
        Box box;
    };

    const Blocking& cut;
    const Plan& plan;
    const Index spectra;  // elements of a panel
    Plain plain;
    GradientErrors errors;
    Sizes* const sizes;
    bool* const is_doubted;  // for each channel, with the present block
    const Real share;
    Index plain_tiles;
    Index lead;  // in this tile, twice the channels that passed, less those that did not
    Box box;
    const Element* dy;  // null once it has been read for the plain sums
    Range targets;

    Real& has_taps(Real* panel) const { return panel[spectra]; }
    Real* taps_in(Real* panel) const { return panel + spectra + cut.plane; }

    APART void doubt(const Bound& bound) {
        for (Index first = 0; first < plan.channels; first += LANES) {
            const Sizes& own = sizes[first / LANES];
            const Vector needed = errors.needed(first, own.norm);
            const Lanes doubts = bound.may_lack(needed, own.taps.sum, own.taps.norm);
            for (Index at = first; at < min(first + LANES, plan.channels); at++)
                is_doubted[at] = doubts[at - first], lead += is_doubted[at] ? -1 : 2;
        }
    }

    void zero_spectra(Real* row) const {
        for (Index plane = 0; plane < spectra; plane += cut.plane)
            for (Index at = 0; at < cut.width; at += LANES) store(row + plane + at, Vector{});
    }

    template <class Item, class Visit>
    static INLINE void each_line(const Item* cells, const Grid& grid, const Window& window,
                                 Visit visit) {
        Index steps[AXES];
        if (window.box.positions() == 0) return;
        for (int axis = 0; axis < AXES; axis++) {
            cells += (window.box.start[axis] - grid.box.start[axis]) * grid.steps[axis];
            steps[axis] = (window.skips[axis] + 1) * grid.steps[axis];
        }
        each_row(window.box.size, [&](Index n, Index d, Index h) {
            visit(
                {cells + n * steps[0] + d * steps[1] + h * steps[2], window.box.size[3], steps[3]});
        });
    }

    // Calls visit(first cell, count) for each tap along an axis. Where most cells are read by all
    // taps, those alone stand for every tap.
    template <class Visit>
    INLINE void each_tap_window(int axis, Visit visit) const {
        const Index stride = plan.stride[axis], overhang = plan.span(axis) - 1;
        const bool shared = stride == 1 && 8 * overhang <= box.size[axis];
        for (Index tap = 0; tap < (shared ? 1 : plan.kernel[axis]); tap++) {
            const Index reach = shared ? overhang : tap * plan.dilation[axis];
            const Range positions{box.start[axis], box.size[axis] - shared * overhang};
            const Range own = unpadded(plan, axis, reach, positions);
            visit(own.first * stride + reach - plan.before[axis], own.count);
        }
    }

    template <class Visit>
    INLINE void each_phase(int axis, const Box& cells, Visit visit) const {
        const Index stride = plan.stride[axis], size = cells.size[axis];
        for (Index phase = 0; phase < std::clamp<Index>(size, 1, stride); phase++)
            visit(cells.start[axis] + phase, ceil_div(size - phase, stride));
    }

    // Narrows a window from one axis on, to each of those that `windows` lists for the axis.
    template <class Item, class Windows>
    Extremes extremes(const Item* cells, const Grid& grid, Windows windows, Window window = {},
                      int axis = 0) const {
        if (axis == AXES) {
            Vector sum{}, squares{};
            each_line(cells, grid, window, [&](Line<Item> line) { line.add_sizes(sum, squares); });
            return {sum, norm_of(squares, sum)};
        }
        Extremes all{splat(Limits::infinity()), Vector{}};
        windows(axis, [&](Index first, Index count) {
            window.box.start[axis] = first, window.box.size[axis] = count;
            window.skips[axis] = plan.stride[axis] - 1;
            const Extremes found = extremes(cells, grid, windows, window, axis + 1);
            all.sum = lesser(all.sum, found.sum);
            const Lanes keeps_nan = all.norm != all.norm;
            all.norm = keeps_nan ? all.norm : greater(all.norm, found.norm);
        });
        return all;
    }
};

}  // namespace winograd
