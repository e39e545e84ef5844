// Pooling, upsampling and padding: each position of y combines a small window of x, in all channels
// alike.
//
// The windows are PyTorch's. It finds where upsampling reads in single precision, so we do too.
#pragma once

#include "layers/rows.h"

// The cells of one axis that a position reads.
struct Window {
    Index first, count, step = 1;
    float weights[2] = {1, 0};  // of linear upsampling. An average has its divisor in the first
};

INLINE Window pooling_window(const Sampling& axis, Index at) {
    if (axis.kernel == 0) {
        const Index first = at * axis.input / axis.output;
        const Index count = ceil_div((at + 1) * axis.input, axis.output) - first;
        return {first, count, 1, {float(count)}};
    }
    const Index start = at * axis.stride - axis.padding, step = axis.dilation;
    Index first = start, count = axis.kernel;
    if (start < 0) count -= ceil_div(-start, step), first += (axis.kernel - count) * step;
    if (first + (count - 1) * step >= axis.input) count = ceil_div(axis.input - first, step);
    const Index padded = min(axis.kernel, axis.input + axis.padding - start);
    return {first, count, step, {float(axis.counts_padding ? padded : count)}};
}

// Padding is never longer than what it reflects or repeats.
INLINE Window padding_window(const Sampling& axis, Index at) {
    const Index cell = at - axis.padding, nearest = std::clamp<Index>(cell, 0, axis.input - 1);
    if (cell == nearest || axis.border == Border::REPLICATE) return {nearest, 1};
    if (axis.border == Border::REFLECT) return {2 * nearest - cell, 1};
    if (axis.border == Border::CIRCULAR) return {(cell + axis.input) % axis.input, 1};
    return {0, 0};
}

template <Routine Kind>
INLINE Window window_at(const Sampling& axis, Index at) {
    if constexpr (Kind == Routine::PAD) return padding_window(axis, at);
    if constexpr (Kind == Routine::MAXIMUM || Kind == Routine::AVERAGE)
        return pooling_window(axis, at);
    const float scale = axis.scale, offset = axis.offset;
    if constexpr (Kind == Routine::NEAREST)
        return {min(Index(scale * (at + offset)), axis.input - 1), 1};
    const float place = max(scale * (at + offset) - offset, 0.0f);
    const Index first = min(Index(place), axis.input - 1);
    if (axis.input == axis.output) return {at, 1};
    if (first == axis.input - 1) return {first, 1};
    return {first, 2, 1, {1 - (place - first), place - first}};
}

template <Routine Kind>
INLINE Vector combined(Vector sum, Vector value, Real weight) {
    if constexpr (Kind == Routine::NEAREST || Kind == Routine::PAD) return value;
    if constexpr (Kind == Routine::AVERAGE) return sum + value;
    if constexpr (Kind == Routine::LINEAR) return sum + weight * value;
    return (Vector)((Lanes)greater(sum, value) | (sum != sum));  // a NaN stays
}

// Computes some neighbouring positions of one line of y, from a sample of x.
template <Routine Kind>
APART void resample_line(const Layer& layer, const Real* x, Real* y, Index d, Index h, Range own) {
    const Index channels = layer.channels, pitch = layer.pitch;
    const Sampling axis = layer.axes[2];
    const Index line = axis.input * channels, plane = layer.axes[1].input * line;
    const Window deep = window_at<Kind>(layer.axes[0], d), high = window_at<Kind>(layer.axes[1], h);
    const Real start = Kind == Routine::MAXIMUM ? -Limits::infinity() : 0;
    x += deep.first * plane + high.first * line;
    for (Index w = own.first; w < own.first + own.count; w++, y += pitch) {
        const Window wide = window_at<Kind>(axis, w);
        each_wide_column(channels, [&](auto vectors, Index at, Index lanes) INLINED {
            constexpr int N = vectors;
            Vector sums[N];
            UNROLL for (Vector& sum : sums) sum = splat(start);
            for (Index i = 0; i < deep.count; i++)
                for (Index j = 0; j < high.count; j++) {
                    const Real* cell = x + i * deep.step * plane + j * high.step * line +
                                       wide.first * channels + at;
                    const Real outer = deep.weights[i & 1] * high.weights[j & 1];
                    for (Index k = 0; k < wide.count; k++, cell += wide.step * channels) {
                        UNROLL for (int v = 0; v < N; v++)
                            sums[v] = combined<Kind>(sums[v], load(cell + v * LANES, lanes),
                                                     outer * wide.weights[k & 1]);
                    }
                }
            UNROLL for (int v = 0; v < N; v++) {
                if constexpr (Kind == Routine::AVERAGE)
                    sums[v] /= deep.weights[0] * high.weights[0] * wide.weights[0];
                store(y + at + v * LANES, sums[v], lanes);
            }
        });
    }
}

template <Routine Kind>
void resample(const Layer& layer) {
    const Index depth = layer.axes[0].output, height = layer.axes[1].output;
    const Index width = layer.axes[2].output, channels = layer.channels;
    const Index cells = depth * height * width, reads = ceil_div(layer.positions, cells);
    share_rows(layer, layer.samples * cells, channels * reads, [&](Range own) {
        for (Index row = own.first, end = row + own.count, count; row < end; row += count) {
            const Index line = row / width, w = row % width;
            count = min(end - row, width - w);
            const Real* x = (const Real*)layer.x + row / cells * layer.positions * channels;
            Real* y = (Real*)layer.y + row * layer.pitch;
            resample_line<Kind>(layer, x, y, line / height % depth, line % height, {w, count});
        }
    });
}
