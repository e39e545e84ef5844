// The product of a tile's rows of bytes with a panel of the filter, in registers.
//
// A panel has PANEL filters: first each one's sum of weights, and then, for each quad of the depth,
// each filter's quad. A step of the product takes two quads, an *octet*.
#pragma once

#include "int8/finish.h"

constexpr int VECTORS = LANES == 4 ? 4 : 2;
constexpr Index PANEL = VECTORS * LANES;
constexpr int ROWS = !HAS_DOT ? 4 : LANES == 16 ? 8 : 6;

enum class Form {
    DOT,      // by the processor's dot product
    WIDENED,  // on 16-bit numbers. A step then takes one quad: its even bytes, and its odd ones
    PAIRS,    // two products are summed in 16 bits, which only a tile from int8/excess.h allows
    FOURS,    // the same with four
};

// Leaves the even bytes of a tile in their place, and moves the odd ones.
inline void widen_tile(Words* tile, Words* odd, Index vectors) {
    for (Index at = 0; at < vectors; at++) odd[at] = tile[at] >> 8 & 0xff00ff, tile[at] &= 0xff00ff;
}

inline void widen_panel(Words* to, const Words* w, Index quads) {
    for (; quads--; to += 2 * VECTORS, w += VECTORS) {
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const Words quad = w[v];
            to[v] = (Words)((Shorts)(quad << 8) >> 8);
            to[VECTORS + v] = (Words)((Shorts)quad >> 8);
        }
    }
}

struct Product {
    const Byte* tile;
    Index rows, pitch, steps;
    Index odd;            // from a widened tile's even bytes to its odd ones
    const Words* starts;  // of the sums
    const Words* weights;
    Words* sums;  // rows of COLUMNS
    // A layer in a network finds its filter in memory, so the next panel is fetched meanwhile.
    const char* next;
    Index pace;  // bytes for each step

    template <Form Kind>
    APART void run() const {
        Product left = *this;
        while (left.rows >= ROWS) left.take<Kind, ROWS>();
        while (ROWS > 4 && left.rows >= 3) left.take<Kind, 3>();
        while (left.rows) left.take<Kind, 1>();
    }

  private:
    template <Form Kind, int Rows>
    INLINE void take() {
        Held held[Rows][VECTORS];
        UNROLL for (int r = 0; r < Rows; r++) {
            UNROLL for (int v = 0; v < VECTORS; v++) held[r][v] = (Held)starts[v];
        }
        const Byte* x = tile;
        const Words *w = weights, *end = w + steps * 2 * VECTORS;
        do {
            __builtin_prefetch(next, 0, 2);
            if constexpr (Kind == Form::FOURS) {
                UNROLL for (int r = 0; r < Rows; r++) add_octet(held[r], x + r * pitch, w);
            } else {
                const Byte* second = x + (Kind == Form::WIDENED ? odd : 4);
                UNROLL for (int r = 0; r < Rows; r++) add<Kind>(held[r], x + r * pitch, w);
                UNROLL for (int r = 0; r < Rows; r++)
                    add<Kind>(held[r], second + r * pitch, w + VECTORS);
            }
            x += Kind == Form::WIDENED ? 4 : 8, w += 2 * VECTORS, next += pace;
        } while (w != end);
        UNROLL for (int r = 0; r < Rows; r++) {
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r * ROW + v] = (Words)held[r][v];
        }
        rows -= Rows, tile += Rows * pitch, sums += Rows * ROW;
    }

#if HAS_PAIR_SUMS
    // Each stage is done for both vectors before the next, which suits the processor's pipes.
    template <Form Kind>
    static INLINE void add(Words (&row)[VECTORS], const Byte* quad, const Words* w) {
        const Words x = in_each_lane(quad);
        if (Kind == Form::WIDENED) return add_both(row, x, x, w[0], w[1]);
        const Shorts first = in_turn(pair_sums(x, w[0])), second = in_turn(pair_sums(x, w[1]));
        add_both(row, (Words)first, (Words)second, Words{} + 0x10001, Words{} + 0x10001);
    }

    static INLINE void add_octet(Words (&row)[VECTORS], const Byte* octet, const Words* w) {
        const Words a = in_each_lane(octet), b = in_each_lane(octet + 4), ones = Words{} + 0x10001;
        const Shorts a0 = in_turn(pair_sums(a, w[0])), b0 = in_turn(pair_sums(b, w[2]));
        const Shorts a1 = in_turn(pair_sums(a, w[1])), b1 = in_turn(pair_sums(b, w[3]));
        const Shorts first = in_turn(a0 + b0), second = in_turn(a1 + b1);
        add_both(row, (Words)first, (Words)second, ones, ones);
    }

    static INLINE void add_both(Words (&row)[VECTORS], Words x0, Words x1, Words w0, Words w1) {
        const Words first = in_turn(pair_products(x0, w0)), second = in_turn(pair_products(x1, w1));
        add_in_place(row[0], first), add_in_place(row[1], second);
    }
#else
    template <Form Kind>
    static INLINE void add(Held (&row)[VECTORS], const Byte* quad, const Words* w) {
        const auto x = in_turn(as_factor(quad));
        UNROLL for (int v = 0; v < VECTORS; v++) row[v] = in_turn(add_products(row[v], x, w[v]));
    }

    static void add_octet(Held (&)[VECTORS], const Byte*, const Words*);
#endif
};
