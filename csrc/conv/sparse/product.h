// The product of conv/product.h for a source with many zeros, which it skips.
//
// A row is a position of the result. Each has its own zeros, so the registers hold one row's sums,
// several panels wide. Every multiplication then loads its weights, which must be in L1: all rows
// take a few channels before the next few. The terms are added in the dense product's order, so the
// result has the same bits, except for the sign of a sum that underflows to zero.
#pragma once

#include "base/transfer.h"
#include "conv/product.h"

constexpr Index MASK_BITS = 64;

// Returns a bit for each of up to MASK_BITS values, which is set unless the value is zero.
INLINE std::uint64_t nonzeros(const Real* values, Index count) {
    std::uint64_t bits = 0;
    UNROLL for (Index at = 0; at < MASK_BITS; at += LANES)
        if (at < count) bits |= std::uint64_t(bits_of(load(values + at) != 0)) << at;
    return bits;
}

template <Index Panels>
class SparseProduct {
  public:
    static constexpr Index VECTORS = Panels * MOST_VECTORS, WIDTH = VECTORS * LANES;

    // The panels lie `panel_step` apart. `sums` has room for WIDTH numbers in each row.
    SparseProduct(const Product& p, Index panel_step, Real* sums)
        : p(p), panel_step(panel_step), sums(sums) {}

    // `following` is the first panel of the next product.
    APART void run(const Real* following) const {
        for (Index number = 0; number < p.segment_count; number++)
            for (Index at = 0; at < p.length; at += most) {
                const Segment part{p.segments[number].a + at, p.segments[number].b + at * p.b_step};
                const Index count = min(most, p.length - at);
                const bool is_last = number == p.segment_count - 1 && at + count == p.length;
                const Real* coming = is_last ? following : p.b + part.b + count * p.b_step;
                step(part, count, number == 0 && at == 0, is_last, coming);
            }
    }

  private:
    const Product& p;
    const Index panel_step;
    Real* const sums;
    // The channels of one step. Their weights must fit L1, in the widest product too.
    const Index most = CACHES.first >= MASK_BITS * 12 * VECTOR_BYTES ? MASK_BITS : MASK_BITS / 2;

    // Takes `count` channels of each row, and meanwhile fetches the next step's weights.
    INLINE void step(Segment part, Index count, bool is_first, bool is_last,
                     const Real* coming) const {
        const Real *panels[Panels], *const all_fetched = coming + most * PANEL_WIDTH;
        UNROLL for (Index i = 0; i < Panels; i++) panels[i] = pinned(p.b + part.b + i * panel_step);
        const Index pace = ceil_div(most * PANEL_WIDTH / LINE, p.row_count) * LINE;
        Real* kept = sums;
        // The CPU mispredicts where a row's terms end. It recovers sooner if the next row's bits
        // are at hand, so they are found one row ahead.
        std::uint64_t next = nonzeros(p.a + p.rows->a + part.a, count);
        for (const Row *row = p.rows, *end = row + p.row_count; row < end; row++, kept += WIDTH) {
            const std::uint64_t bits = next;
            if (row + 1 < end) next = nonzeros(p.a + row[1].a + part.a, count);
            for (const Real* stop = min(coming + pace, all_fetched); coming < stop; coming += LINE)
                UNROLL for (Index i = 0; i < Panels; i++) prefetch(coming + i * panel_step);
            Vector totals[1][VECTORS];
            UNROLL for (Index v = 0; v < VECTORS; v++)
                totals[0][v] = is_first ? Vector{} : load(kept + v * LANES);
            add_terms(totals[0], p.a + row->a + part.a, bits, panels);
            auto place = [&](int) INLINED { return row->c; };
            if (is_last) p.c.put(totals, LANES, place, [](int) INLINED { return true; });
            else UNROLL for (Index v = 0; v < VECTORS; v++) store(kept + v * LANES, totals[0][v]);
        }
    }

    static INLINE void add_terms(Vector (&totals)[VECTORS], const Real* values, std::uint64_t bits,
                                 const Real* (&panels)[Panels]) {
        for (; bits; bits &= bits - 1) {
            const Index channel = unsigned(__builtin_ctzll(bits));
            const Index offset = pinned(channel * PANEL_WIDTH);
            UNROLL for (Index v = 0; v < VECTORS; v++) {
                const Real* weights = panels[v / MOST_VECTORS] + offset;
                totals[v] += values[channel] * load(weights + v % MOST_VECTORS * LANES);
            }
        }
    }
};
