// Keeping AVX2's 16-bit sums exact.
//
// No weight is larger than 128, so a sum of products fits 16 bits if its bytes of x add up to at
// most 256. In a network nearly all do: fours after a ReLU, and otherwise pairs, once an offset is
// subtracted. What does not fit is taken out of the tile, and multiplied separately.
#pragma once

#include "int8/product.h"

class Excess {
  public:
    int offset;  // has been subtracted from each byte of the tile

    Excess(Index bytes, Index pitch, int zero, Arena& memory)
        : pitch(pitch), zero(zero), marks(memory.take<Byte>(bytes / VECTOR_BYTES + 9)),
          parts(memory.take<Part>(3 * most_marks(bytes, MANY_PANELS))) {}

    // Makes a tile fit the quickest form that is worth it for so many panels. For the widened form,
    // which takes any tile, it is left as it is.
    Form take_from(Byte* tile, Index bytes, Index panels) {
        const Index most = most_marks(bytes, min(panels, MANY_PANELS));
        write(tile + bytes, filled_with(zero));
        end = parts, offset = 0;
        // Neighbouring tiles are alike, so a form that has just failed is tried only now and then.
        if (tiles++ % 8 == 0) quickest = zero < ROOM / 8 ? Form::FOURS : Form::PAIRS;
        if (quickest == Form::FOURS && mark<Form::FOURS>(tile, bytes) <= most) {
            each_mark(bytes, [&](Index at) { take_from_octet(tile, at); });
            return Form::FOURS;
        }
        offset = std::clamp(zero - BELOW_ZERO, 0, ROOM / 2);
        if (quickest == Form::WIDENED || mark<Form::PAIRS>(tile, bytes) > most)
            return offset = 0, remembered(Form::WIDENED, panels);
        each_mark(bytes, [&](Index at) { take_from_quad(tile, at); });
        const Words floor = filled_with(offset);
        for (Index at = 0; offset && at < bytes; at += VECTOR_BYTES)
            write(tile + at, bytes_above(read<Words>(tile + at), floor));
        return remembered(Form::PAIRS, panels);
    }

    // Adds the products of what was taken to the sums of some panels, which are `step` apart.
    void add_to(Words* sums, const Words* weights, Index panels, Index step) const {
        for (const Part *part = parts, *last = end; part < last; part++) {
            Words* row = sums + part->row * ROW;
            const Words *w = weights + part->quad * VECTORS, x = Words{} + part->bytes;
            const Words signs = Words{} + part->signs;
            for (Index left = panels; left--; row += VECTORS, w += step) {
                UNROLL for (int v = 0; v < VECTORS; v++)
                    row[v] += pair_products((Words)pair_sums(x, w[v]), signs);
            }
        }
    }

  private:
    static constexpr int ROOM = 256;
    // How far under the zero point the offset lies. Values this far down are about as rare as pairs
    // that are too large.
    static constexpr int BELOW_ZERO = 76;
    static constexpr Index MANY_PANELS = 64;
    static constexpr std::uint32_t PLUS = 0x10001, MINUS = ~0u, EVEN = 0xff00ff;

    // A quad in which each pair has at most ROOM.
    struct Part {
        Index row;
        std::uint32_t quad, bytes, signs;
    };

    const Index pitch;
    const int zero;
    Byte* const marks;  // a bit for each quad of the tile
    Part *const parts, *end;
    Index tiles = 0;
    Form quickest;

    // Beside the products with many panels, a vain try costs nothing.
    Form remembered(Form form, Index panels) { return panels <= 2 ? quickest = form : form; }

    // Each mark gives up to three parts. Those are made once, and multiplied for each panel.
    static Index most_marks(Index bytes, Index panels) {
        return bytes / 8 * (panels + 1) / (30 + 4 * panels);
    }

    static INLINE Words filled_with(Byte value) { return Words{} + value * 0x01010101u; }

    // Marks each quad that does not fit, or the first quad of each such octet. Returns the count.
    template <Form Kind>
    Index mark(const Byte* tile, Index bytes) const {
        using Octets = VectorOf<std::uint64_t, VECTOR_BYTES>::Type;
        const Words floor = filled_with(offset), ones = filled_with(1);
        const std::int16_t room = ROOM;
        Byte* to = marks;
        Index count = 0;
        for (Index at = 0; at < bytes; at += VECTOR_BYTES) {
            const Words x = read<Words>(tile + at);
            Shorts sums = pair_sums(Kind == Form::PAIRS ? bytes_above(x, floor) : x, ones);
            if (Kind == Form::FOURS) sums += (Shorts)((Octets)sums >> 32);
            const Words faults = (Words)(sums > room);
            *to++ = Kind == Form::FOURS ? nonzero_lanes(faults) & 0x55
                                        : nonzero_lanes(faults | bytes_above(floor, x));
        }
        write(to, std::uint64_t(0));
        for (const Byte* word = marks; word < to; word += 8)
            count += __builtin_popcountll(read<std::uint64_t>(word));
        return count;
    }

    // Calls visit(place in the tile) for each marked quad.
    template <class Visit>
    INLINE void each_mark(Index bytes, Visit visit) const {
        for (Index at = 0; at < bytes; at += 8 * VECTOR_BYTES)
            for (auto bits = read<std::uint64_t>(marks + at / VECTOR_BYTES); bits; bits &= bits - 1)
                visit(at + 4 * __builtin_ctzll(bits));
    }

    INLINE Part part_at(Index at, std::uint32_t bytes, std::uint32_t signs) const {
        return {at / pitch, std::uint32_t(at % pitch / 4), bytes, signs};
    }

    // A quad with a pair that is too large loses its odd bytes. Returns the rest.
    INLINE std::uint32_t fitted(Index at, std::uint32_t bytes) {
        const std::uint32_t even = bytes & EVEN, sums = even + (bytes >> 8 & EVEN);
        if (max(sums >> 16, sums & 0xffff) <= ROOM) return bytes;
        *end++ = part_at(at, bytes - even, PLUS);
        return even;
    }

    // The second quad goes.
    void take_from_octet(Byte* tile, Index at) {
        const std::uint32_t goes = fitted(at + 4, read<std::uint32_t>(tile + at + 4));
        *end++ = part_at(at + 4, goes, PLUS);
        write(tile + at, std::uint64_t(fitted(at, read<std::uint32_t>(tile + at))));
    }

    // What lies under the offset is subtracted separately.
    void take_from_quad(Byte* tile, Index at) {
        const Words x = in_each_lane(tile + at), floor = filled_with(offset);
        if (const std::uint32_t lack = bytes_above(floor, x)[0]) *end++ = part_at(at, lack, MINUS);
        write(tile + at, fitted(at, bytes_above(x, floor)[0]) + floor[0]);
    }
};
