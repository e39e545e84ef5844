// Moving bytes: copying rows, and transposing.
#pragma once

#include "base/parallel.h"
#include "simd/integers.h"

// `count` rows of `length` bytes. Each has its own distance from one row to the next.
struct Copy {
    Byte* to;
    Index to_pitch;
    const Byte* from;
    Index from_pitch, count, length;

    // A `flip` of 0x80 turns signed bytes into unsigned ones that are 128 larger, or back.
    APART void run(Byte flip) {
        if (to_pitch == length && from_pitch == length) length *= std::exchange(count, 1);
        if (length >= VECTOR_BYTES) in_pieces<VECTOR_BYTES>(flip);
        else if (length >= 16) in_pieces<16>(flip);
        else if (length >= 8) in_pieces<8>(flip);
        else if (length >= 4) in_pieces<4>(flip);
        else if (length >= 1) in_pieces<1>(flip);
    }

  private:
    // The last piece of a row overlaps the one before, so nothing is touched beyond the row.
    template <int Size>
    INLINE void in_pieces(Byte flip) const {
        using Piece = typename VectorOf<Byte, Size>::Type;
        for (Copy row = *this; row.count--; row.to += row.to_pitch, row.from += row.from_pitch) {
            const Index last = row.length - Size;
            for (Index at = 0; at < last; at += Size)
                write(row.to + at, read<Piece>(row.from + at) ^ flip);
            write(row.to + last, read<Piece>(row.from + last) ^ flip);
        }
    }
};

// Takes the items of one half of a, and those of the same half of b, in turn.
template <int Half, class Row, int... At>
INLINE Row zipped(Row a, Row b, std::integer_sequence<int, At...>) {
    constexpr int SIDE = sizeof...(At);
#ifdef __clang__
    return __builtin_shufflevector(a, b, (At / 2 + Half * SIDE / 2 + At % 2 * SIDE)...);
#else
    return __builtin_shuffle(a, b, Row{(At / 2 + Half * SIDE / 2 + At % 2 * SIDE)...});
#endif
}

template <class Item>
INLINE void transpose_square(Item* to, Index to_pitch, const Item* from, Index from_pitch) {
    using Row = typename VectorOf<Item, 16>::Type;
    constexpr int SIDE = 16 / sizeof(Item);
    constexpr auto items = std::make_integer_sequence<int, SIDE>();
    Row rows[SIDE], old[SIDE];
    UNROLL for (int at = 0; at < SIDE; at++) rows[at] = read<Row>(from + at * from_pitch);
    UNROLL for (int round = 1; round < SIDE; round *= 2) {
        UNROLL for (int at = 0; at < SIDE; at++) old[at] = rows[at];
        UNROLL for (int at = 0; at < SIDE / 2; at++) {
            rows[2 * at] = zipped<0>(old[at], old[at + SIDE / 2], items);
            rows[2 * at + 1] = zipped<1>(old[at], old[at + SIDE / 2], items);
        }
    }
    UNROLL for (int at = 0; at < SIDE; at++) write(to + at * to_pitch, rows[at]);
}

// `from` has `rows` rows of `columns` items. Squares at the edges overlap their neighbours.
template <class Item>
APART void transpose(Item* to, Index to_pitch, const Item* from, Index from_pitch, Index rows,
                     Index columns) {
    constexpr Index SIDE = 16 / sizeof(Item);
    if (min(rows, columns) < SIDE) {
        Index from_step = 1, to_step = to_pitch, to_next = 1;
        if (rows > columns)
            std::swap(rows, columns), std::swap(from_pitch, from_step), std::swap(to_next, to_step);
        for (Index row = 0; row < rows; row++, from += from_pitch, to += to_next) {
            _Pragma("GCC unroll 4") for (Index at = 0; at < columns; at++)
                to[at * to_step] = from[at * from_step];
        }
        return;
    }
    for (Index down = 0; down < rows; down += SIDE)
        for (Index across = 0; across < columns; across += SIDE) {
            const Index row = min(down, rows - SIDE), column = min(across, columns - SIDE);
            transpose_square(to + column * to_pitch + row, to_pitch,
                             from + row * from_pitch + column, from_pitch);
        }
}

// Copies whole arrays between the two orders in memory.
struct Reordering {
    Index samples, positions, channels, item_bytes, threads, pool;

    Index bytes() const { return samples * positions * channels * item_bytes; }

    void run(void* to, const void* from, bool to_last) const {
        constexpr Index RUN = 256;  // positions
        const Index runs = ceil_div(positions, RUN), parts = min(threads, samples * runs);
        parallel_for(parts, pool, [&](Index part) {
            const Range own = share(samples * runs, parts, part);
            for (Index at = own.first; at < own.first + own.count; at++) {
                const Index first = at % runs * RUN;
                const Range cells{first, min(RUN, positions - first)};
                if (item_bytes == 1) move<Byte>(to, from, at / runs, cells, to_last);
                else move<std::uint32_t>(to, from, at / runs, cells, to_last);
            }
        });
    }

  private:
    template <class Item>
    void move(void* target, const void* source, Index sample, Range cells, bool to_last) const {
        Item* to = (Item*)target + sample * positions * channels;
        const Item* from = (const Item*)source + sample * positions * channels;
        const auto [first, count] = cells;
        if (to_last)
            transpose(to + first * channels, channels, from + first, positions, channels, count);
        else transpose(to + first, positions, from + first * channels, channels, count, channels);
    }
};
