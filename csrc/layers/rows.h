// What the kernels between convolutions share: loops over the rows of channels-last arrays.
#pragma once

#include "base/arena.h"
#include "base/parallel.h"
#include "layers/layer.h"

constexpr Index BLOCK = 4096;           // elements that stay in L1 from one visit to the next
constexpr Index WORTH_A_THREAD = 4096;  // elements

INLINE Index block_rows(Index channels) { return max<Index>(4, BLOCK / channels); }

INLINE Index threads_for(const Layer& layer, Index elements) {
    return std::clamp<Index>(elements / WORTH_A_THREAD, 1, layer.threads);
}

// Gives each thread one run of the rows, as the convolutions do, so it finds them in its cache.
template <class Work>
INLINE void share_rows(const Layer& layer, Index rows, Index row_size, Work work) {
    const Index threads = min(rows, threads_for(layer, rows * row_size));
    parallel_for(threads, layer.threads, [&](Index thread) { work(share(rows, threads, thread)); });
}

// Calls visit(channel, lanes) for each vector of a row.
template <class Visit>
INLINE void each_column(Index channels, Visit visit) {
    Index column = 0;
    for (; column + LANES <= channels; column += LANES) visit(column, LANES);
    if (column < channels) visit(column, channels - column);
}

// Like `each_column`, but visit(vectors, channel, lanes) takes four vectors where it can.
template <class Visit>
INLINE void each_wide_column(Index channels, Visit visit) {
    Index start = 0;
    for (; start + 4 * LANES <= channels; start += 4 * LANES) visit(Constant<4>(), start, LANES);
    each_column(channels - start,
                [&](Index at, Index lanes) INLINED { visit(Constant<1>(), start + at, lanes); });
}

// Sums over positions divide each sample into slices, unless threads can take whole samples.
struct Slices {
    const Index positions, channels, each, count;

    explicit Slices(const Layer& layer)
        : positions(layer.positions), channels(layer.channels), each(for_each_sample(layer)),
          count(layer.samples * each) {}

    // Calls visit(offset, rows) for each block of a slice.
    template <class Visit>
    INLINE void each_block(Index slice, Index rows, Visit visit) const {
        const Range own = share(positions, each, slice % each);
        const Index first = slice / each * positions + own.first;
        for (Index done = 0; done < own.count; done += rows)
            visit((first + done) * channels, min(rows, own.count - done));
    }

    // Calls work(slice) for each slice.
    template <class Work>
    INLINE void share_out(const Layer& layer, Work work) const {
        share_rows(layer, count, positions * channels / each + 1, [&](Range own) {
            for (Index slice = own.first; slice < own.first + own.count; slice++) work(slice);
        });
    }

  private:
    static Index for_each_sample(const Layer& layer) {
        const Index threads = threads_for(layer, layer.samples * layer.positions * layer.channels);
        const bool is_uneven = layer.samples % threads && layer.samples < 8 * threads;
        return is_uneven ? min(threads, ceil_div(layer.positions, 8)) : 1;
    }
};

typedef double Doubles __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

// A vector in double precision.
struct Wide {
    Doubles low, high;

    INLINE explicit Wide(Vector value) : low(half<0>(value)), high(half<1>(value)) {}

    INLINE void add_to(double* totals) const {
        ((Doubles*)totals)[0] += low, ((Doubles*)totals)[1] += high;
    }

  private:
    template <int Which>
    static INLINE Doubles half(Vector value) {
        typedef double All __attribute__((vector_size(2 * VECTOR_BYTES)));
        All all = __builtin_convertvector(value, All);
        Doubles halves[2];
        __builtin_memcpy(halves, &all, sizeof all);
        return halves[Which];
    }
};
