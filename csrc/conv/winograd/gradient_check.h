// Holding Winograd's backward-filter pass to the promise of docs/accuracy.md.
//
// Each result has an account. A tile's error, from gradient_errors.h, is charged to it as the S
// that would allow that error. It must be covered by the S that has been found so far, by adding up
// real terms (gradient_terms.h). Long sums may err so much that a few of their terms cover all the
// tiles. A channel of x that cannot pay for a tile in some tap or lane is summed plainly there.
#pragma once

#include "conv/winograd/gradient_errors.h"
#include "conv/winograd/gradient_terms.h"
#include "conv/winograd/plain.h"

namespace winograd {

class GradientCheck {
  public:
    // Beyond so many parts of a tile, finding S would cost more than the tile's plain sum.
    static constexpr Index PARTS = GradientTerms::PARTS, MOST_PARTS = PARTS / 2;

    // The planes that follow a panel's spectra: one for a flag, the plain sums, one for what has
    // been charged, and the S that has been found.
    static Index planes(const Plan& plan) { return 2 + 2 * plan.taps(); }

    APART GradientCheck(const Blocking& cut, const Decomposition& parts, const Spectra& inputs,
                        const Spectra& outputs, Arena& arena, Ahead& ahead)
        : cut(cut), plan(cut.plan), spectra(parts.planes() * cut.plane), plain(cut, arena, ahead),
          errors(cut, parts, inputs, outputs, arena), terms(cut, arena, ahead),
          source_norms(arena.take<Vector>(ceil_div(plan.channels, LANES))),
          needed(arena.take(round_up(plan.channels, LANES))),
          is_doubted(arena.take<bool>(plan.channels)), owing(arena.take<Index>(cut.chunk)) {}

    // The S that a whole tile of noise needs, over the product of the two norms.
    Real usual_share() const { return errors.on_noise(); }

    void begin_item() { plain_tiles = lead = 0; }

    // After a tile that took longer than its plain sum, some are summed plainly without a try.
    bool has_given_up() const { return plain_tiles > 0; }

    void begin_tile(const Element* data, const Box& tile, Range channels) {
        plain_tiles = std::exchange(lead, 0) < 0 ? 7 : max<Index>(0, plain_tiles - 1);
        x = {data, channels};
        plain.begin(data, box = tile, channels);
    }

    // The source's spectra are complete.
    void end_tile() { errors.measure_source(source_norms, plan.channels); }

    // Takes in all cells of the channels in `range`.
    template <class Item>
    APART void add_cells(const Item* cells, const Grid& grid, Range range) {
        for (Index at = 0; at < range.count; at += LANES)
            source_norms[(range.first + at) / LANES] = norm_of_cells(cells + at, grid);
    }

    // Takes in a block of dy, whose spectra are complete.
    template <class Item>
    APART void add_gradient(const Item* cells, const Grid& grid, Index channels) {
        Lanes is_fractional{};
        for (Index at = 0; at < channels; at += LANES) {
            const Vector norm = norm_of_cells(cells + at, grid);
            norms[at / LANES] = norm <= HUGE_NORM ? norm : Limits::quiet_NaN();
            each_line(cells + at, grid, [&](Line<Item> line) {
                if (!any(is_fractional)) is_fractional = line.fractions();
            });
        }
        must_be_exact = !any(is_fractional) && plain.is_whole();
        errors.measure_gradient(norms, channels);
        for (Index first = 0; first < plan.channels; first += LANES)
            store(needed + first, errors.needed(first, source_norms[first / LANES]));
    }

    void use_gradient(const Element* data, Range channels) {
        dy = {data, channels}, has_read_plainly = false;
    }

    // Sums the doubtful channels of a chunk, and calls vouch(channel) for each of the others.
    template <class Vouch>
    INLINE void correlate(Real* panel, FilterPart part, Index chunk, bool adds, Vouch vouch) {
        if (!adds) has_taps(panel) = false, std::fill(charged(panel), end_of(panel), 0);
        const Range own{chunk * cut.chunk, part.sources};
        std::fill_n(is_doubted + own.first, own.count, true);
        if (!has_given_up()) settle(panel, own);
        bool doubts_any = false;
        for (Index at = 0; at < own.count; at++) {
            if (!is_doubted[own.first + at]) {
                vouch(at);
                continue;
            }
            if (!adds) zero_spectra(panel + at * cut.width);
            doubts_any = true;
        }
        if (!doubts_any) return;
        if (!std::exchange(has_read_plainly, true)) plain.read_gradient(dy.data, dy.channels);
        plain.correlate(is_doubted, started_taps(panel), part, chunk);
    }

    // Returns the plain sums of a panel, if it has any.
    Real* taps_of(Real* panel) const { return has_taps(panel) ? taps_in(panel) : nullptr; }

    // Returns a panel's plain sums, which start as zeros.
    APART Real* started_taps(Real* panel) const {
        if (!std::exchange(has_taps(panel), true)) std::fill(taps_in(panel), charged(panel), 0);
        return taps_in(panel);
    }

  private:
    // For one channel, in the time of a part's terms: what a tile's transforms take, and what
    // Winograd's products save.
    static constexpr Index TRANSFORMING = 2, SAVED = 5;

    enum class Account { PAID, OWING, HOPELESS };

    const Blocking& cut;
    const Plan& plan;
    const Index spectra;  // elements of a panel
    Plain plain;
    GradientErrors errors;
    GradientTerms terms;
    Vector* const source_norms;
    Vector norms[MOST_VECTORS];  // of the present block of dy
    Real* const needed;          // for each channel: the tile's charge, over such a norm
    bool* const is_doubted;      // for each channel
    Index* const owing;          // channels of a chunk
    Index plain_tiles;
    Index lead;  // of this tile over its plain sum
    Box box;
    GradientTerms::Operand x, dy;
    bool has_read_plainly, must_be_exact;

    Real& has_taps(Real* panel) const { return panel[spectra]; }
    Real* taps_in(Real* panel) const { return panel + spectra + cut.plane; }
    Real* charged(Real* panel) const { return taps_in(panel) + plan.taps() * cut.plane; }
    Real* found(Real* panel) const { return charged(panel) + cut.plane; }
    Real* end_of(Real* panel) const { return found(panel) + plan.taps() * cut.plane; }

    // Clears the doubt of each channel that pays for the tile. For those that cannot yet, it finds
    // the S of one more part at a time.
    APART void settle(Real* panel, Range own) {
        Index* end = owing;
        for (Index at = 0; at < own.count && !must_be_exact; at++) *end++ = at;
        lead -= TRANSFORMING * own.count;
        for (Index part = 0;; part++) {
            end = std::remove_if(owing, end, [&](Index at) {
                const Account account = charge(panel + at * cut.width, needed[own.first + at]);
                if (account == Account::PAID) is_doubted[own.first + at] = false, lead += SAVED;
                return account != Account::OWING;
            });
            if (end == owing || part == MOST_PARTS) return;
            const GradientTerms::Operand chunk{x.data, {x.channels.first + own.first, own.count}};
            terms.add(box, part, chunk, dy, owing, end - owing, found(panel));
            lead -= end - owing;
        }
    }

    // Charges a channel's results for the tile, if all of them can pay. A NaN never pays.
    INLINE Account charge(Real* row, Real rate) const {
        Vector totals[MOST_VECTORS];
        Lanes lacks{};
        for (Index v = 0; v * LANES < dy.channels.count; v++) {
            const Vector price = rate * norms[v];
            // An error that is too small for a float must still not reach a sum of zeros.
            const Vector least = rate > 0 ? (norms[v] > 0 ? Limits::min() : 0) : Vector{};
            totals[v] = load(charged(row) + v * LANES) + (price + least);
            if (any(~(totals[v] <= Limits::max()))) return Account::HOPELESS;
            for (const Real* sums = found(row); sums < end_of(row); sums += cut.plane)
                lacks |= ~(totals[v] <= load(sums + v * LANES));
        }
        if (any(lacks)) return Account::OWING;
        for (Index v = 0; v * LANES < dy.channels.count; v++)
            store(charged(row) + v * LANES, totals[v]);
        return Account::PAID;
    }

    void zero_spectra(Real* row) const {
        for (Index plane = 0; plane < spectra; plane += cut.plane)
            for (Index at = 0; at < cut.width; at += LANES) store(row + plane + at, Vector{});
    }

    template <class Item, class Visit>
    static INLINE void each_line(const Item* cells, const Grid& grid, Visit visit) {
        const Index* steps = grid.steps;
        each_row(grid.box.size, [&](Index n, Index d, Index h) {
            visit({cells + n * steps[0] + d * steps[1] + h * steps[2], grid.box.size[3], steps[3]});
        });
    }

    template <class Item>
    static INLINE Vector norm_of_cells(const Item* cells, const Grid& grid) {
        Vector sum{}, squares{};
        each_line(cells, grid, [&](Line<Item> line) { line.add_sizes(sum, squares); });
        return norm_of(squares, sum);
    }
};

}  // namespace winograd
