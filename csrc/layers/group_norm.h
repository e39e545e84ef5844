// Group norm, followed by an activation. y may be x.
//
// The first pass finds each channel's moments, and the second normalizes.
#pragma once

#include "layers/moments.h"

class GroupNorm {
  public:
    GroupNorm(const Layer& layer, Arena& arena)
        : layer(layer), x(static_cast<const Element*>(layer.x)), slices(layer),
          channels(layer.channels), width(round_up(channels, LINE)),
          moments(arena.take<double>(2 * width, slices.count)),
          terms(arena.take(3 * width, layer.samples)) {}

    void run() const {
        if (!moments) return;
        slices.share_out(layer, [&](Index slice) { sum(slice); });
        share_rows(layer, layer.samples, 16 * channels, [&](Range own) {
            for (Index at = 0; at < own.count; at++) prepare(own.first + at);
        });
        slices.share_out(layer, [&](Index slice) { normalize(slice); });
    }

  private:
    const Layer& layer;
    const Element* const x;
    const Slices slices;
    const Index channels, width;
    double* const moments;  // for each slice, a row of sums and a row of sums of squares
    Real* const terms;      // for each sample, rows of centres, scales and offsets

    const Element* first_row(Index sample) const { return x + sample * layer.positions * channels; }

    void sum(Index slice) const {
        double *sums = moments + slice * 2 * width, *squares = sums + width;
        const Element* firsts = first_row(slice / slices.each);
        std::fill(sums, squares + width, 0);
        slices.each_block(slice, block_rows(channels), [&](Index offset, Index count) {
            each_column(channels, [&](Index column, Index lanes) INLINED {
                const Wide first(load(firsts + column, lanes));
                Deviations found;
                for (Index row = 0; row < count; row++)
                    found.add(load(x + offset + row * channels + column, lanes), first);
                found.add_to(sums + column, squares + column);
            });
        });
    }

    // Reads each channel's first value from x, so it must run before any slice overwrites x.
    void prepare(Index sample) const {
        double *means = moments + sample * slices.each * 2 * width, *spreads = means + width;
        for (Index slice = 1; slice < slices.each; slice++)
            for (Index at = 0; at < 2 * width; at++) means[at] += means[slice * 2 * width + at];
        for (Index c = 0; c < channels; c++) {
            const Moments own(widened(first_row(sample)[c]), means[c], spreads[c], layer.positions);
            means[c] = own.mean, spreads[c] = own.variance;
        }
        Real *centre = terms + sample * 3 * width, *scale = centre + width, *offset = scale + width;
        for (Index size = channels / layer.groups, first = 0; first < channels; first += size) {
            double mean = 0, variance = 0;
            for (Index c = first; c < first + size; c++) mean += means[c];
            mean /= size;
            for (Index c = first; c < first + size; c++)
                variance += spreads[c] + (means[c] - mean) * (means[c] - mean);
            double inverse = 1 / __builtin_sqrt(variance / size + layer.epsilon);
            for (Index c = first; c < first + size; c++) {
                double factor = layer.gain ? layer.gain[c] * inverse : inverse;
                centre[c] = mean, scale[c] = factor;
                offset[c] = (layer.shift ? layer.shift[c] : 0) - (mean - centre[c]) * factor;
            }
        }
    }

    void normalize(Index slice) const {
        const Real* centre = terms + slice / slices.each * 3 * width;
        const Real *scale = centre + width, *offset = scale + width;
        const Element* source = x;  // local copies, which the compiler keeps in registers
        const Index pitch = channels;
        Output y{static_cast<Element*>(layer.y)};
        y.activation = layer.activation, y.slope = layer.slope;
        slices.each_block(slice, block_rows(pitch), [&](Index first, Index count) INLINED {
            each_column(pitch, [&](Index c, Index lanes) INLINED {
                const Vector middle = load(centre + c, lanes), factor = load(scale + c, lanes);
                const Vector term = load(offset + c, lanes);
                for (Index at = first + c; at < first + count * pitch; at += pitch)
                    y.put(at, (load(source + at, lanes) - middle) * factor + term, lanes);
            });
            if (!NARROW && follows(y.activation))
                activate(y.activation, {as_real(y.data + first), count, pitch, pitch});
        });
    }
};
