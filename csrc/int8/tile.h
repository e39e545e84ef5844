// One thread's tile of windows, and its products in the quickest form that is exact for it.
#pragma once

#include "int8/product.h"
#if HAS_PAIR_SUMS
#include "int8/excess.h"
#endif

class Tile {
  public:
    Byte* const data;

    // A row has `depth` bytes, and is padded to whole octets. `zero` is the bytes' zero point.
    Tile(Index most_rows, Index depth, int zero, Arena& memory)
        : data(memory.take<Byte>(most_rows * round_up(depth, 8) + VECTOR_BYTES)), depth(depth),
          pitch(round_up(depth, 8)), zero(zero),
          odd(memory.take<Byte>(most_rows * pitch + VECTOR_BYTES, !HAS_DOT)),
          widened_panel(memory.take<Words>(pitch / 2 * VECTORS, !HAS_DOT))
#if HAS_PAIR_SUMS
          , excess(most_rows * pitch, pitch, zero, memory)
#endif
    {
    }

    // Call this once the rows are there. So many panels will follow.
    void prepare(Index count, [[maybe_unused]] Index panels) {
        rows = count;
#if HAS_PAIR_SUMS
        form = excess.take_from(data, rows * pitch, panels), offset = excess.offset;
#endif
        const bool widens = form == Form::WIDENED;
        if (widens) widen_tile((Words*)data, (Words*)odd, ceil_div(rows * pitch, VECTOR_BYTES));
        steps = widens ? ceil_div(depth, 4) : pitch / 8;
        pace = min<Index>(64, ceil_div((pitch + 4) * PANEL, ceil_div(rows, ROWS) * steps));
    }

    // The panels follow each other, and fill at most a row of the sums.
    void multiply(const Words* panels, Index count, Words* sums) const {
        const Index step = (1 + pitch / 4) * VECTORS;
        for (Index at = 0; at < count; at++) multiply(panels + at * step, sums + at * VECTORS);
#if HAS_PAIR_SUMS
        excess.add_to(sums, panels + VECTORS, count, step);
#endif
    }

  private:
    const Index depth, pitch;
    const int zero;
    Byte* const odd;
    Words* const widened_panel;
#if HAS_PAIR_SUMS
    Excess excess;
#endif
    Form form = HAS_DOT ? Form::DOT : Form::WIDENED;
    Index rows, steps, pace;
    int offset = 0;  // has been subtracted from each byte

    INLINE void multiply(const Words* panel, Words* sums) const {
        const Words *weights = panel + VECTORS, *next = weights + pitch / 4 * VECTORS;
        const std::uint32_t missing = offset - zero;
        Words starts[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) starts[v] = panel[v] * missing;
        Product product{data,   rows,    pitch, steps,             odd - data,
                        starts, weights, sums,  (const char*)next, pace};
        if constexpr (HAS_DOT) {
            product.run<Form::DOT>();
        } else if (form == Form::WIDENED) {
            widen_panel(widened_panel, weights, steps), product.weights = widened_panel;
            product.run<Form::WIDENED>();
        } else if constexpr (HAS_PAIR_SUMS) {
            form == Form::FOURS ? product.run<Form::FOURS>() : product.run<Form::PAIRS>();
        }
    }
};
