// The one arithmetic kernel: sums of products, for a block of results held in registers.
#pragma once

#include "vector.h"

constexpr Index MOST_VECTORS = REGISTERS / 8;  // in a row of results

struct Row {
    Index a, c;
};

struct Segment {
    Index a, b;
};

// For each row, the sum over the segments and over k < length of
// a[row.a + segment.a + k * a_step] * b[segment.b + k * b_step] goes to c[row.c].
// The b and c there are `vectors` vectors wide. The a is one number, or as wide if `Lanewise`.
struct Product {
    const Real *a, *b;
    Real* c;
    const Row* rows;
    Index row_count;
    const Segment* segments;
    Index segment_count;
    Index length, a_step, b_step, vectors;
    bool adds;  // to what c holds
};

// With a `count` below Rows, the spare rows repeat the first and are not stored.
template <bool Lanewise, int Rows, int Vectors>
INLINE void multiply_block(const Product& p, const Row* rows, Index count) {
    const Real* a[Rows];
    Vector sums[Rows][Vectors];
    UNROLL for (Index r = 0; r < Rows; r++) {
        a[r] = p.a + rows[r < count ? r : 0].a;
        UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = Vector{};
    }
    const Index a_step = p.a_step, b_step = p.b_step;
    for (const Segment* segment = p.segments; segment < p.segments + p.segment_count; segment++) {
        const Real *b = p.b + segment->b, *end = b + p.length * b_step;
        Index at = segment->a;
        do {
            Vector factors[Vectors];
            UNROLL for (int v = 0; v < Vectors; v++) factors[v] = load(b + v * LANES);
            UNROLL for (int r = 0; r < Rows; r++) {
                UNROLL for (int v = 0; v < Vectors; v++) {
                    if constexpr (Lanewise) sums[r][v] += load(a[r] + at + v * LANES) * factors[v];
                    else sums[r][v] += a[r][at] * factors[v];
                }
            }
            at += a_step, b += b_step;
            asm("" : "+r"(at));  // else each row gets a counter of its own, at every segment
        } while (b != end);
    }
    const bool adds = p.adds;
    Real* const results = p.c;
    UNROLL for (int r = 0; r < Rows; r++) {
        if (r >= count) continue;
        Real* c = results + rows[r].c;
        UNROLL for (int v = 0; v < Vectors; v++)
            store(c + v * LANES, adds ? sums[r][v] + load(c + v * LANES) : sums[r][v]);
    }
}

template <bool Lanewise, int Vectors = MOST_VECTORS>
void multiply(const Product& p) {
    if constexpr (Vectors > 1)
        if (p.vectors < Vectors) return multiply<Lanewise, Vectors - 1>(p);
    constexpr int ROWS = Vectors == MOST_VECTORS ? 6 : 8, FEW = ROWS / 2;
    for (Index done = 0; done < p.row_count;) {
        Index left = p.row_count - done;
        if (left <= FEW) {
            multiply_block<Lanewise, FEW, Vectors>(p, p.rows + done, left);
            done += FEW;
        } else {
            multiply_block<Lanewise, ROWS, Vectors>(p, p.rows + done, min<Index>(left, ROWS));
            done += ROWS;
        }
    }
}
