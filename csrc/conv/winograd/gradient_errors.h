// The error of a tile's share of a filter's gradient.
//
// At a point of the spectrum, each square's product is in the sum for all later additions. Each of
// those is taken to err by a whole roundoff, and all the same way. By Cauchy and Schwarz, that is
// at most the product of two weighted norms, so this part is proven. The transforms of x and dy err
// in proportion to their cells instead.
#pragma once

#include "conv/tiled/blocking.h"
#include "conv/winograd/gradient_terms.h"
#include "conv/winograd/spectra.h"
#include "conv/winograd/weights.h"

namespace winograd {

// Errors are given as the S that allows them, over the norm of a channel of dy.
class GradientErrors {
  public:
    APART GradientErrors(const Blocking& cut, const Decomposition& parts, const Spectra& inputs,
                         const Spectra& outputs, Arena& arena)
        : parts(parts), inputs(inputs), outputs(outputs), down(parts.axes[2].transforms->gains),
          across(parts.axes[3].transforms->gains),
          source_norms(arena.take<Vector>(ceil_div(cut.plan.channels, LANES), parts.points)) {
        count_additions(cut.plan);
    }

    // What `needed` comes to for the worst channels of noise, over the norm of a channel of x.
    APART Real on_noise() const {
        const Real squares = outputs.squares.positions();
        const Real roundings = (squares / 2 + later) * (1 + 2 / root(squares));
        const Index width = parts.axes[3].points;
        Vector errors[MOST_POINTS * MOST_POINTS];
        for (Index point = 0; point < parts.points; point++) {
            const Real gain = down.of_noise[point / width] * across.of_noise[point % width];
            errors[point] = splat(roundings * root(gain));
        }
        return (in_worst_tap(errors)[0] + of_transforms()) / allowed;
    }

    // Looks at the spectra of x. Each vector of its channels has these norms in its cells.
    APART void measure_source(const Vector* norms, Index channels) {
        for (Index point = 0; point < parts.points; point++)
            for (Index v = 0; v * LANES < channels; v++) {
                Vector most{};
                for (Index plane = point; plane < source_planes(); plane += parts.points)
                    most = greater(most, norm_at(inputs, plane, v * LANES, norms[v]));
                source_norms[v * parts.points + point] = most;
            }
    }

    // Likewise for a block of dy. Its worst channel stands for all.
    APART void measure_gradient(const Vector* norms, Index channels) {
        for (Index point = 0; point < parts.points; point++) {
            Vector most{};
            for (Index v = 0; v * LANES < channels; v++)
                most = greater(norm_at(outputs, point, v * LANES, norms[v]) / norms[v], most);
            gradient_norms[point] = largest_of<1>(most)[0];
        }
    }

    INLINE Vector needed(Index first, Vector norm) const {
        const Vector* own = source_norms + first / LANES * parts.points;
        Vector errors[MOST_POINTS * MOST_POINTS];
        for (Index point = 0; point < parts.points; point++)
            errors[point] = gradient_norms[point] * own[point];
        return (in_worst_tap(errors) + of_transforms() * norm) / allowed;
    }

  private:
    static constexpr Real FIRST_TRANSFORMS = 4, LAST_TRANSFORM = 16;  // as so many roundings

    const Decomposition& parts;
    const Spectra &inputs, &outputs;
    const Gains &down, &across;
    Vector* const source_norms;  // for each vector of channels, and each point
    Real allowed;                // roundoffs of S
    Real later;                  // roundings, after those of a tile's own squares
    Real gradient_norms[MOST_POINTS * MOST_POINTS];

    // Each thread adds up its tiles. With a stride, several points may add to one plane.
    // Additions to a tap's own sum err by a roundoff of S, so they come out of what is allowed.
    // That is so in dw, in a plane that the points share along both axes, and in the plain sums,
    // whose terms may have paid for other tiles. So does the rounding of the accounts themselves.
    void count_additions(const Plan& plan) {
        const Index threads = min(plan.position_parts, plan.tiles());
        const Index tiles = plan.whole_filter ? ceil_div(plan.tiles(), threads) : 1;
        const Index high = parts.axes[2].sharers(), wide = parts.axes[3].sharers();
        const Index both = min(high, wide) > 1 ? high * wide : 0;
        const Index to_taps = both * tiles + (plan.whole_filter ? threads : plan.tiles());
        later = max(high, wide) * tiles + both + threads + LAST_TRANSFORM;
        const Index plainly = volume(plan.tile) + tiles;
        const double accounts = volume(plan.tile) + (GradientTerms::PARTS + 2) * tiles;
        const double promised = max<double>(PROMISED, volume(plan.output));
        allowed = max(0.0, promised - to_taps - plainly) * max(0.0, 1 - accounts * ROUNDOFF);
    }

    Index source_planes() const { return parts.source_phases * parts.points; }
    Real of_transforms() const { return FIRST_TRANSFORMS * root(down.of_tap * across.of_tap); }

    // Carries the points' errors to the taps. A NaN stays.
    APART Vector in_worst_tap(const Vector* errors) const {
        const Axis &high = parts.axes[2], &wide = parts.axes[3];
        Vector worst{};
        for (Index column = 0; column < wide.taps; column++) {
            Vector halfway[MOST_POINTS] = {};
            for (Index j = 0; j < wide.points; j++)
                for (Index i = 0; i < high.points; i++)
                    halfway[i] += across.in_tap[column][j] * errors[i * wide.points + j];
            for (Index row = 0; row < high.taps; row++) {
                Vector sum{};
                for (Index i = 0; i < high.points; i++) sum += down.in_tap[row][i] * halfway[i];
                worst = greater(worst, sum);
            }
        }
        return worst;
    }

    // The norm of a plane's rows, each weighted by the roundings that follow it. Should its squares
    // underflow: no transform magnifies the norm of its cells by as much as 16,384.
    APART Vector norm_at(const Spectra& spectra, Index plane, Index first, Vector cells) const {
        const Real* row = spectra.data + plane * spectra.plane + first;
        const Index count = spectra.squares.positions(), pitch = spectra.pitch;
        auto square = [&](int i) INLINED { return load(row + i * pitch) * load(row + i * pitch); };
        Vector sum{}, sums{};  // the latter adds up the former after each four rows
        Index left = count;
        for (; left >= 4; left -= 4, row += 4 * pitch)
            sums += sum += (square(0) + square(1)) + (square(2) + square(3));
        for (; left > 0; left--, row += pitch) sum += square(0);
        return norm_of(4 * sums + (count % 4 + later) * sum, 16384 * root(count + later) * cells);
    }
};

}  // namespace winograd
