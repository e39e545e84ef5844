// Moving runs of values between the caller's arrays and buffers whose vectors hold channels.
#pragma once

#include "base/ahead.h"
#include "base/output.h"

// A strip reads more channels at once than the CPU's own prefetcher can follow.
constexpr Index AHEAD = 4 * LINE;

// Walks over rows of `length` vectors in a buffer.
class Cursor {
  public:
    Cursor(Real* at, Index length, Index step, Index row_step)
        : at(at), length(length), left(length), step(step), jump(row_step - length * step) {}

    Real* at;

    INLINE Real* next() {
        Real* place = at;
        Index ends = -(--left == 0);  // a mask, since a branch would be taken at random
        at += step + (jump & ends), left += length & ends;
        return place;
    }

    // Calls visit(i, place) for the next `count` vectors, which are at most LANES.
    template <class Visit>
    INLINE void each(Index count, Visit visit) {
        if (count == LANES && left > LANES) {
            UNROLL for (Index i = 0; i < LANES; i++, at += step) visit(i, at);
            left -= LANES;
        } else {
            UNROLL for (Index i = 0; i < LANES; i++)
                if (i < count) visit(i, next());
        }
    }

  private:
    Index length, left, step, jump;
};

// `count` consecutive values of each of `lanes` channels, which lie `lane_step` apart.
struct Strip {
    Index offset, count, lanes, lane_step;
};

inline void read_strip(const Element* data, Strip strip, Cursor to) {
    for (Index at = 0; at < strip.count; at += LANES) {
        Index count = min(LANES, strip.count - at);
        const Element* from = data + strip.offset + at;
        Vector block[LANES];
        UNROLL for (Index lane = 0; lane < LANES; lane++, from += strip.lane_step) {
            block[lane] = lane < strip.lanes ? load(from, count) : Vector{};
            prefetch(from + AHEAD);
        }
        transpose(block);
        to.each(count, [&](Index i, Real* place) { store(place, block[i]); });
    }
}

inline void write_strip(Output output, Strip strip, Cursor from, Index channel) {
    const Vector alpha = output.alpha_at(channel, strip.lanes);
    const Vector bias = output.bias_at(channel, strip.lanes);
    output.alpha = 1, output.scales = nullptr, output.bias = nullptr;
    for (Index at = 0; at < strip.count; at += LANES) {
        Index count = min(LANES, strip.count - at), offset = strip.offset + at;
        Vector block[LANES] = {}, rows[LANES][1];
        from.each(count, [&](Index i, Real* place) {
            block[i] = alpha * load(place) + bias;
        });
        transpose(block);
        auto place = [&](int lane) INLINED { return offset + lane * strip.lane_step; };
        UNROLL for (Index lane = 0; lane < LANES; lane++)
            rows[lane][0] = block[lane], prefetch(output.data + place(lane) + AHEAD);
        if (count == LANES && strip.lanes == LANES)
            output.put(rows, LANES, place, [](int) INLINED { return true; });
        else output.put(rows, count, place, [&](int lane) INLINED { return lane < strip.lanes; });
    }
}

// These two move channels that are adjacent in the caller's array too.
INLINE void read_channels(const Element* from, Index count, Real* to) {
    Index at = 0;
    for (; at + LANES <= count; at += LANES) store(to + at, load(from + at, LANES));
    if (at < count) store(to + at, load(from + at, count - at));
}

// Copies a few columns of a matrix, in whole vectors. The CPU's own prefetcher cannot follow so
// many rows, so this also fetches the columns that come next.
inline void copy_panel(const Element* from, Index rows, Index step, Index columns, Real* to) {
    const Index width = round_up(columns, LANES);
    for (; rows > 0; rows--, from += step, to += width) {
        read_channels(from, columns, to);
        UNROLL for (Index at = 0; at < PANEL_WIDTH; at += LINE) prefetch(from + PANEL_WIDTH + at);
    }
}

INLINE void write_channels(const Output& output, Index offset, Index first, Index count,
                           Real* from) {
    for (Index at = 0; at < count; at += LANES) {
        Index lanes = min(LANES, count - at);
        Vector scaled = output.alpha_at(first + at, lanes) * load(from + at);
        output.put(offset + at, scaled + output.bias_at(first + at, lanes), lanes);
    }
}
