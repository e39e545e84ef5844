// The GEMM microkernel that every dense method shares. A block of results stays in registers.
#pragma once

#include "base/ahead.h"
#include "base/output.h"

struct Row {
    Index a, c;
};

struct Segment {
    Index a, b;
};

// For each row, the sum over the segments and over k < length of
// a[row.a + segment.a + k * a_step] * b[segment.b + k * b_step] goes to c at row.c.
// The b and c there are `width` wide. The a is one number, or as wide if `Lanewise`.
// If `Paired`, each number of a and b is two bfloat16s, and both products are added.
// Whole vectors are read from a and b. A lanewise c is a plain buffer of whole vectors too.
struct Product {
    const Real *a, *b;
    Sums c;
    const Row* rows;
    Index row_count;
    const Segment* segments;
    Index segment_count;
    Index length, a_step, b_step, width;
    const Output* result = nullptr;  // if NARROW, it takes the place of c
    bool cold_result = false;        // c is worth fetching while a block is summed
    const Real *row_bias = nullptr, *row_scales = nullptr;
    Real row_alpha = 1;

    // For a result whose channels are its rows, of which this product has those from `first` on.
    // Alpha must be applied together with a bias, and not after it.
    void channels_by_row(Index first) {
        if (c.scales) row_scales = std::exchange(c.scales, nullptr) + first;
        if (!c.bias) return;
        row_bias = std::exchange(c.bias, nullptr) + first, row_alpha = std::exchange(c.alpha, 1);
    }

    void write_to(const Sums& sums) { c = sums; }
    template <class Item>
    void write_to(const Destination<Item>& narrow) { result = &narrow; }
};

#ifndef __AVX512BF16__
void add_pairs(Vector& sum, const Real* a, Vector b);  // only that build has a use for it
#endif

// The sums of a block of rows, in registers.
template <bool Lanewise, bool Paired, int Rows, int Vectors>
struct Block {
    // Steps that share one prefetch and one count. Wider blocks would run out of registers.
    static constexpr int UNROLLED = Vectors == 1 ? 4 : 1;

    const Real* a[Rows];
    Vector sums[Rows][Vectors];

    INLINE void step(Index at, const Real* b) {
        Vector factors[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) factors[v] = load(b + v * LANES);
        UNROLL for (int r = 0; r < Rows; r++) {
            UNROLL for (int v = 0; v < Vectors; v++) {
                if constexpr (Lanewise) sums[r][v] += load(a[r] + at + v * LANES) * factors[v];
                else if constexpr (Paired) add_pairs(sums[r][v], a[r] + at, factors[v]);
                else sums[r][v] += a[r][at] * factors[v];
            }
        }
    }

    INLINE void sum(const Product& p) {
        const Index a_step = p.a_step, b_step = p.b_step;
        for (const Segment* part = p.segments; part < p.segments + p.segment_count; part++) {
            const Real *b = p.b + part->b, *end = b + p.length * b_step;
            Index at = part->a;
            do {
                step(at, b);
                at = pinned(at + a_step), b += b_step;
            } while (b != end);
        }
    }

    // The usual product: each segment reads a run of a, whose length is a multiple of UNROLLED.
    INLINE void sum_runs(const Product& p, Ahead& ahead) {
        const Index b_step = p.b_step;
        const bool idle = ahead.idle();
        Fetch fetch{nullptr, UNROLLED * b_step};
        if (!idle) fetch = ahead.take(p.length / UNROLLED * p.segment_count);
        Index moved = 0;
        for (const Segment* part = p.segments; part < p.segments + p.segment_count; part++) {
            const Real *b = p.b + part->b, *end = b + p.length * b_step;
            if (idle) fetch.at = b;  // fetching what has just been loaded costs next to nothing
            Index at = part->a;
            // A number that serves one vector is loaded by the multiplication itself, which is
            // quicker from a plain pointer.
            if constexpr (Vectors == 1) move(at - moved), moved = at + p.length, at = 0;
            do {
                UNROLL for (int i = 0; i < UNROLLED; i++, b += b_step) step(at + i, b = pinned(b));
                prefetch(fetch.at);
                fetch.at += fetch.step;
                if constexpr (Vectors == 1) move(UNROLLED);
                else at = pinned(at + UNROLLED);
            } while (b != end);
        }
    }

    template <class Kept>
    INLINE void add_to_rows(Real alpha, const Real* bias, Kept kept) {
        UNROLL for (int r = 0; r < Rows; r++) {
            UNROLL for (Vector& sum : sums[r]) sum = alpha * sum + bias[kept(r) ? r : 0];
        }
    }

    template <class Kept>
    INLINE void scale_rows(const Real* scales, Kept kept) {
        UNROLL for (int r = 0; r < Rows; r++) {
            UNROLL for (Vector& sum : sums[r]) sum *= scales[kept(r) ? r : 0];
        }
    }

    INLINE void move(Index distance) {
        UNROLL for (int r = 0; r < Rows; r++) a[r] = pinned(a[r] + distance);
    }
};

template <int Vectors>
INLINE void prefetch_result(const Product& p, const Row* rows, Index count) {
    for (Index r = 0; r < count; r++) {
        const Real* row = p.c.data + rows[r].c;
        UNROLL for (Index at = 0; at < Vectors * LANES; at += LINE) prefetch(row + at);
    }
}

// A block has from Least to Rows rows. The spare rows repeat the first and are not stored.
template <bool Lanewise, bool Paired, int Least, int Rows, int Vectors>
INLINE void multiply_block(const Product& p, const Row* rows, Index count, Ahead& ahead) {
    auto kept = [&](int r) INLINED { return r < Least || r < count; };
    Block<Lanewise, Paired, Rows, Vectors> block;
    UNROLL for (Index r = 0; r < Rows; r++) {
        block.a[r] = p.a + rows[kept(r) ? r : 0].a;
        UNROLL for (int v = 0; v < Vectors; v++) block.sums[r][v] = Vector{};
    }
    auto place = [&](int r) INLINED { return rows[r].c; };
    if constexpr (Lanewise) {
        block.sum(p);
        Output::buffer(p.c.data, p.c.z).put(block.sums, LANES, place, kept);
    } else {
        if (!NARROW && p.cold_result) prefetch_result<Vectors>(p, rows, count);
        bool runs = p.a_step == 1 && p.length % block.UNROLLED == 0 && p.segment_count > 0;
        runs ? block.sum_runs(p, ahead) : block.sum(p);
        if (!NARROW && p.row_scales) block.scale_rows(p.row_scales + (rows - p.rows), kept);
        if (!NARROW && p.row_bias)
            block.add_to_rows(p.row_alpha, p.row_bias + (rows - p.rows), kept);
        const Index lanes = p.width - (Vectors - 1) * LANES;
        if (!NARROW) p.c.put(block.sums, lanes, place, kept);
        else if (p.result) p.result->put(block.sums, lanes, place, kept);
        else Output::buffer(p.c.data, p.c.z).put(block.sums, LANES, place, kept);
    }
}

// The usual product of a network's 1x1 layer: one run of terms, a whole panel, and a bias.
INLINE bool is_plain(const Product& p) {
    const bool is_one_run = p.segment_count == 1 && p.a_step == 1 && !p.cold_result;
    const bool is_whole = p.width == PANEL_WIDTH && p.b_step == PANEL_WIDTH;
    return is_one_run && is_whole && p.c.bias && !p.c.z && !p.c.scales && p.c.alpha == 1;
}

// With a few dozen terms, what a block decides at run time is a good part of its time. In this copy
// of the code, all of that is constant.
template <int Rows, Function Activation>
APART void multiply_plain(const Product& p, const Row* rows, Index blocks, Ahead& ahead) {
    const Segment whole{};
    const Sums c{p.c.data, p.c.bias, nullptr, 1, 0, 0, Activation};
    const Product plain{p.a + p.segments->a, p.b + p.segments->b, c, rows, blocks * Rows, &whole, 1,
                        p.length, 1, PANEL_WIDTH, PANEL_WIDTH};
    if (!c.bias) __builtin_unreachable();
    for (; blocks > 0; blocks--, rows += Rows)
        multiply_block<false, false, Rows, Rows, MOST_VECTORS>(plain, rows, Rows, ahead);
}

// Multiplies `blocks` blocks of `count` rows each, in the fewest registers that hold them.
template <bool Lanewise, bool Paired, int Rows, int Vectors>
APART void multiply_blocks(const Product& p, const Row* rows, Index count, Index blocks,
                           Ahead& ahead) {
    constexpr int FEW = Vectors == MOST_VECTORS ? 3 : 4;
    constexpr int FEWER = Rows == FEW ? 0 : Lanewise || Rows == 7 ? FEW : Rows - 1;
    if constexpr (FEWER > 0)
        if (count <= FEWER)
            return multiply_blocks<Lanewise, Paired, FEWER, Vectors>(p, rows, count, blocks, ahead);
    if constexpr (sizeof(Element) == 4 && !Lanewise && Vectors == MOST_VECTORS && Rows >= 5)
        if (const Function own = p.c.activation; is_plain(p)) {
            if (own == RELU) return multiply_plain<Rows, RELU>(p, rows, blocks, ahead);
            if (own == RELU6) return multiply_plain<Rows, RELU6>(p, rows, blocks, ahead);
            if (own == NONE || follows(own))  // the caller applies one that follows
                return multiply_plain<Rows, NONE>(p, rows, blocks, ahead);
        }
    for (; blocks > 0; blocks--, rows += count)
        multiply_block<Lanewise, Paired, FEWER + 1, Rows, Vectors>(p, rows, count, ahead);
}

// The rows are shared evenly among the fewest blocks, so that no block is nearly empty.
template <bool Lanewise, bool Paired = false, int Vectors = MOST_VECTORS>
APART void multiply(const Product& p, Ahead& ahead) {
    if constexpr (Vectors > 1)
        if (p.width <= (Vectors - 1) * LANES)
            return multiply<Lanewise, Paired, Vectors - 1>(p, ahead);
    constexpr int ROWS = Vectors == MOST_VECTORS ? 6 : 8;
    Index blocks = ceil_div(p.row_count, ROWS), tall = ceil_div(p.row_count, blocks);
    Index low = blocks * tall - p.row_count, high = blocks - low;
    multiply_blocks<Lanewise, Paired, ROWS, Vectors>(p, p.rows, tall, high, ahead);
    const Row* rest = p.rows + high * tall;
    if (low) multiply_blocks<Lanewise, Paired, ROWS, Vectors>(p, rest, tall - 1, low, ahead);
}
