// What runs between 8-bit convolutions. A `Coding` says what the elements of x, z and y stand for.
//
//   map        y = activation(x + z), for dense arrays in any one order. Each may be float32, so
//              it also quantizes and dequantizes
//   transpose  bytes, from channels-first order to channels-last
//   maximum    pooling, with the same coding for x and y
//   average    pooling of bytes
#pragma once

#include "int8/copies.h"
#include "int8/finish.h"
#include "layers/resample.h"

// Converts between an array and values in float32, with the roundings of PyTorch's own operators.
class Coder {
  public:
    const Index size;

    explicit Coder(const Coding& coding)
        : size(bytes_of(coding.storage)), storage(coding.storage), scale(coding.scale),
          inverse(1 / coding.scale), zero(coding.zero_point),
          rounding(coding.low - coding.zero_point, coding.high - coding.zero_point,
                   coding.zero_point, storage == Storage::SIGNED) {}

    INLINE Vector decoded(Vector stored) const { return pinned((stored - zero) * scale); }

    APART void decode(Real* values, const Byte* from, Index count, bool adds) const {
        const Coder own = *this;
        each_column(count, [&](Index at, Index lanes) INLINED {
            const Vector value = own.decoded(load_as(own.storage, from + at * own.size, lanes));
            store(values + at, adds ? load(values + at) + value : value);
        });
    }

    // The values have room for whole vectors.
    APART void encode(Byte* to, const Real* values, Index count) const {
        if (size > 1) return void(std::memcpy(to, values, count * size));
        const Coder own = *this;
        auto scaled = [&](Index at) INLINED { return pinned(load(values + at) * own.inverse); };
        Index at = 0;
        for (; at + 4 * LANES <= count; at += 4 * LANES)
            own.rounding.store(to + at, {scaled(at), scaled(at + LANES), scaled(at + 2 * LANES),
                                         scaled(at + 3 * LANES)});
        for (; at < count; at += LANES)
            store_rounded(rounding, to + at, scaled(at), min(LANES, count - at));
    }

  private:
    const Storage storage;
    const Real scale, inverse, zero;
    const Rounding rounding;
};

constexpr Index RUN = 1024;  // values that are held at a time

inline void map(const Layer& layer) {
    const Coder x(layer.codings[0]), z(layer.codings[1]), y(layer.codings[2]);
    const Index elements = layer.samples * layer.positions * layer.channels;
    share_rows(layer, ceil_div(elements, RUN), RUN, [&](Range own) {
        alignas(64) Real values[RUN];
        for (Index at = own.first * RUN; own.count--; at += RUN) {
            const Index count = min(RUN, elements - at);
            x.decode(values, (const Byte*)layer.x + at * x.size, count, false);
            if (layer.z) z.decode(values, (const Byte*)layer.z + at * z.size, count, true);
            activate_all(layer.activation, layer.slope, {values, 1, count, count});
            y.encode((Byte*)layer.y + at * y.size, values, count);
        }
    });
}

// The cells that one position of y pools.
struct Pool {
    const Byte* first;
    Window deep, high, wide;
    Index cell, line, plane;

    template <class Visit>
    INLINE void each_cell(Visit visit) const {
        for (Index i = 0; i < deep.count; i++)
            for (Index j = 0; j < high.count; j++) {
                const Byte* at = first + i * deep.step * plane + j * high.step * line;
                for (Index k = 0; k < wide.count; k++, at += wide.step * cell) visit(at);
            }
    }
};

// Calls visit(pool, y) for each position of y.
template <class Visit>
INLINE void each_pool(const Layer& layer, Visit visit) {
    const Sampling* axes = layer.axes;
    const Index width = axes[2].output, height = axes[1].output, depth = axes[0].output;
    const Index cell = layer.channels, line = axes[2].input * cell, plane = axes[1].input * line;
    const Index size = bytes_of(layer.codings[2].storage), lines = layer.samples * depth * height;
    share_rows(layer, lines, ceil_div(layer.positions * cell, depth * height), [&](Range own) {
        for (Index at = own.first; at < own.first + own.count; at++) {
            const Window deep = pooling_window(axes[0], at / height % depth);
            const Window high = pooling_window(axes[1], at % height);
            const Byte* x = (const Byte*)layer.x + at / height / depth * layer.positions * cell +
                            deep.first * plane + high.first * line;
            for (Index w = 0; w < width; w++) {
                const Window wide = pooling_window(axes[2], w);
                visit(Pool{x + wide.first * cell, deep, high, wide, cell, line, plane},
                      (Byte*)layer.y + (at * width + w) * layer.pitch * size);
            }
        }
    });
}

// The last piece of the channels overlaps the one before.
template <int Size>
void maximum(const Layer& layer) {
    using Piece = typename VectorOf<Byte, Size>::Type;
    const Byte flip = layer.codings[0].storage == Storage::SIGNED ? 0x80 : 0;
    each_pool(layer, [flip](const Pool& pool, Byte* y) INLINED {
        for (Index done = 0; done < pool.cell; done += Size) {
            const Index at = min(done, pool.cell - Size);
            Piece most{};
            pool.each_cell([&](const Byte* cell) INLINED {
                const Piece value = read<Piece>(cell + at) ^ flip;
                most = most > value ? most : value;
            });
            write(y + at, most ^ flip);
        }
    });
}

// Sums are exact for up to 65,793 cells, and beyond that round as PyTorch's do.
inline void average(const Layer& layer) {
    const Coding& coding = layer.codings[0];
    const Coder coder(layer.codings[2]);
    each_pool(layer, [&](const Pool& pool, Byte* y) {
        const Real zero = coding.zero_point;
        const Real gain = coding.scale / (pool.deep.weights[0] * pool.high.weights[0]) /
                          pool.wide.weights[0];
        alignas(64) Real values[RUN];
        for (Index first = 0; first < pool.cell; first += RUN) {
            const Index count = min(RUN, pool.cell - first);
            each_wide_column(count, [&](auto vectors, Index at, Index lanes) INLINED {
                constexpr int VECTORS = vectors;
                Vector sums[VECTORS] = {};
                pool.each_cell([&](const Byte* cell) INLINED {
                    cell += first + at;
                    UNROLL for (int v = 0; v < VECTORS; v++)
                        sums[v] += load_as(coding.storage, cell + v * LANES, lanes) - zero;
                });
                UNROLL for (int v = 0; v < VECTORS; v++)
                    store(values + at + v * LANES, sums[v] * gain);
            });
            coder.encode(y + first * coder.size, values, count);
        }
    });
}

// These need no workspace, and run only if they are given one.
inline Index run_layer(const Layer& layer, char* workspace) {
    if (!workspace) return 0;
    const Index elements = layer.samples * layer.positions * layer.channels;
    if (layer.routine == Routine::MAP) map(layer);
    if (layer.routine == Routine::AVERAGE) average(layer);
    if (layer.routine == Routine::MAXIMUM) {
        if (layer.channels >= VECTOR_BYTES) maximum<VECTOR_BYTES>(layer);
        else if (layer.channels >= 8) maximum<8>(layer);
        else maximum<1>(layer);
    }
    if (layer.routine == Routine::TRANSPOSE)
        Reordering{layer.samples, layer.positions, layer.channels, 1, threads_for(layer, elements),
                   layer.threads}.run(layer.y, layer.x, true);
    return 0;
}
