// An in-place ReLU6 after a batch norm in training, and the gradient of both together.
//
// The activation notes in a mask which values it let through. So the gradient needs neither a copy
// of its input nor a pass of its own. Arrays are channels-first.
#pragma once

#include "layers/rows.h"

// A few values of a plane, and their mask. In every build, value i has bit i / WORDS of word
// i % WORDS.
struct MaskedRun {
    static constexpr Index WORDS = 16, LENGTH = 32 * WORDS, VECTORS = WORDS / LANES;

    Index first, count;
    void* words;

    // Calls visit(offset, lanes, the vector's words, its bit in each).
    template <class Visit>
    INLINE void each_vector(Words (&mask)[VECTORS], Visit visit) const {
        Words bit = Words{} + 1;
        const Index end = first + count;
        Index at = first;
        for (; at + WORDS <= end; at += WORDS, bit += bit)
            UNROLL for (Index v = 0; v < VECTORS; v++) visit(at + v * LANES, LANES, mask[v], bit);
        UNROLL for (Index v = 0; v < VECTORS; v++, at += LANES)
            if (at < end) visit(at, min(LANES, end - at), mask[v], bit);
    }
};

template <class Visit>
INLINE void each_masked_run(const Layer& layer, Index plane, Visit visit) {
    constexpr Index LENGTH = MaskedRun::LENGTH;
    const Index size = layer.positions;
    auto* words = (std::uint32_t*)layer.mask + plane * ceil_div(size, LENGTH) * MaskedRun::WORDS;
    for (Index at = 0; at < size; at += LENGTH, words += MaskedRun::WORDS)
        visit(MaskedRun{plane * size + at, min(LENGTH, size - at), words});
}

// Changes y in place. A NaN stays.
inline void masked_relu6(const Layer& layer) {
    share_rows(layer, layer.samples * layer.channels, layer.positions, [&](Range own) {
        Real* const y = (Real*)layer.y;
        for (Index plane = own.first; plane < own.first + own.count; plane++)
            each_masked_run(layer, plane, [&](MaskedRun run) INLINED {
                Words mask[MaskedRun::VECTORS] = {};
                run.each_vector(mask, [&](Index at, Index lanes, Words& words, Words bit) INLINED {
                    const Vector value = load(y + at, lanes);
                    words |= (Words)(value > 0) & (Words)(value < 6) & bit;
                    store(y + at, at_most(at_least(value, 0), 6), lanes);
                });
                std::memcpy(run.words, mask, sizeof mask);
            });
    });
}

// x is the norm's input, z is the gradient of the activation's result, and y gets that of x.
inline void derive_channel(const Layer& layer, Index c) {
    const Index count = layer.samples * layer.positions;
    const Real *x = (const Real*)layer.x, *dy = (const Real*)layer.z;
    const Real mean = layer.statistics[MEANS][c];
    auto each_run = [&](auto visit) INLINED {
        for (Index plane = c; plane < layer.samples * layer.channels; plane += layer.channels)
            each_masked_run(layer, plane, visit);
    };
    // Calls visit(offset, lanes, the gradient of the norm's result, x's deviation).
    auto each_vector = [&](MaskedRun run, auto visit) INLINED {
        Words mask[MaskedRun::VECTORS];
        std::memcpy(mask, run.words, sizeof mask);
        run.each_vector(mask, [&](Index at, Index lanes, Words words, Words bit) INLINED {
            const Vector slope = (words & bit) == 0 ? 0 : load(dy + at, lanes);
            visit(at, lanes, slope, load(x + at, lanes) - mean);
        });
    };
    Doubles sums{}, dots{};
    each_run([&](MaskedRun run) INLINED {
        Vector sum{}, dot{};
        each_vector(run, [&](Index, Index, Vector slope, Vector deviation) INLINED {
            sum += slope, dot += slope * deviation;
        });
        sums += Wide(sum).low + Wide(sum).high, dots += Wide(dot).low + Wide(dot).high;
    });
    double sum = 0, dot = 0;
    for (Index lane = 0; lane < LANES / 2; lane++) sum += sums[lane], dot += dots[lane];
    const double inverse = layer.statistics[INVERSE_DEVIATIONS][c];
    layer.statistics[GAIN_GRADIENTS][c] = dot * inverse, layer.statistics[SHIFT_GRADIENTS][c] = sum;

    const Real centre = sum / count, tilt = dot * inverse * inverse / count;
    const Real scale = layer.gain ? layer.gain[c] * inverse : inverse;
    Real* const dx = (Real*)layer.y;
    each_run([&](MaskedRun run) INLINED {
        each_vector(run, [&](Index at, Index lanes, Vector slope, Vector deviation) INLINED {
            store(dx + at, (slope - centre - deviation * tilt) * scale, lanes);
        });
    });
}

inline void masked_norm_gradient(const Layer& layer) {
    share_rows(layer, layer.channels, layer.samples * layer.positions, [&](Range own) {
        for (Index c = own.first; c < own.first + own.count; c++) derive_channel(layer, c);
    });
}
