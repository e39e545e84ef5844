// The result, with the epilogue through which each value passes on its way there.
#pragma once

#include "base/nonlinear.h"

template <class Item>
struct Destination {
    Item* data;
    const Item *bias = nullptr, *z = nullptr;
    Real alpha = 1, beta = 0, slope = 0;
    Function activation = NONE;
    const Real* scales = nullptr;  // an alpha for each channel; `alpha` is then 1

    // A buffer of plain sums.
    static INLINE Destination<Real> buffer(Real* data, bool adds) {
        return Destination<Real>{data}.term(!adds, false);
    }

    // The same result, counted from an element of `channel`.
    INLINE Destination from(Index offset, Index channel) const {
        const Item *own_bias = bias ? bias + channel : bias, *own_z = z ? z + offset : z;
        const Real* own_scales = scales ? scales + channel : scales;
        return {data + offset, own_bias, own_z, alpha, beta, slope, activation, own_scales};
    }

    // For one of several terms that are summed in the result itself.
    INLINE Destination term(bool first, bool last) const {
        Function function = last ? activation : NONE;
        if (first) return {data, bias, z, alpha, beta, slope, function, scales};
        return {data, nullptr, data, alpha, 1, slope, function, scales};
    }

    INLINE Vector alpha_at(Index channel, Index lanes) const {
        return scales ? load(scales + channel, lanes) : splat(alpha);
    }

    INLINE Vector bias_at(Index channel, Index lanes) const {
        return bias ? load(bias + channel, lanes) : Vector{};
    }

    // `value` has alpha and the bias already, since those go by channel.
    INLINE void put(Index offset, Vector value, Index count) const {
        if (z) value += beta * load(z + offset, count);
        rectify([&](auto change) INLINED { value = change(value); });
        Vector values[1][1] = {{value}};
        activate_before_rounding(values);
        store(data + offset, values[0][0], count);
    }

    // Finishes sums that are in registers. Row r goes to place(r) if kept(r). It holds the first
    // channels, and `lanes` of them are in its last vector.
    template <int Rows, int Vectors, class Place, class Kept>
    INLINE void put(Vector (&sums)[Rows][Vectors], Index lanes, Place place, Kept kept) const {
        auto each = [&](auto visit) INLINED {
            UNROLL for (int r = 0; r < Rows; r++) {
                UNROLL for (int v = 0; v < Vectors; v++) visit(sums[r][v], r, v);
            }
        };
        auto read = [&](const auto* row, int v) INLINED {
            return v < Vectors - 1 ? load(row + v * LANES) : load(row + v * LANES, lanes);
        };
        if (scales) each([&](Vector& sum, int, int v) INLINED { sum *= read(scales, v); });
        if (bias && __builtin_constant_p(alpha) && alpha == 1)  // leaves the multipliers free
            each([&](Vector& sum, int, int v) INLINED { sum += read(bias, v); });
        else if (bias)
            each([&](Vector& sum, int, int v) INLINED {
                sum = multiply_add(splat(alpha), sum, read(bias, v));
            });
        else if (alpha != 1)
            each([&](Vector& sum, int, int) INLINED { sum *= alpha; });
        if (z)
            each([&](Vector& sum, int r, int v) INLINED {
                if (kept(r)) sum += beta * read(z + place(r), v);
            });
        rectify([&](auto change) INLINED {
            each([&](Vector& sum, int, int) INLINED { sum = change(sum); });
        });
        activate_before_rounding(sums);
        Item* const result = data;
        UNROLL for (int r = 0; r < Rows; r++) {
            if (!kept(r)) continue;
            Item* row = result + place(r);
            UNROLL for (int v = 0; v < Vectors - 1; v++) store(row + v * LANES, sums[r][v]);
            store(row + (Vectors - 1) * LANES, sums[r][Vectors - 1], lanes);
        }
    }

  private:
    template <class Apply>
    INLINE void rectify(Apply apply) const {
        if (activation == NONE) return;
        if (activation == RELU || activation == RELU6)
            apply([](Vector x) INLINED { return at_least(x, 0); });
        if (activation == RELU6) apply([](Vector x) INLINED { return at_most(x, 6); });
        if (activation == LEAKY_RELU) apply([&](Vector x) INLINED { return leaky_relu(x, slope); });
    }

    template <int Rows, int Vectors>
    INLINE void activate_before_rounding(Vector (&sums)[Rows][Vectors]) const {
        if (std::is_same_v<Item, Real> || __builtin_expect(!follows(activation), 1)) return;
        constexpr Index COUNT = Rows * Vectors;
        alignas(VECTOR_BYTES) Real copy[COUNT * LANES];
        UNROLL for (Index i = 0; i < COUNT; i++)
            store(copy + i * LANES, sums[i / Vectors][i % Vectors]);
        activate(activation, {copy, 1, COUNT * LANES, COUNT * LANES});
        UNROLL for (Index i = 0; i < COUNT; i++)
            sums[i / Vectors][i % Vectors] = load(copy + i * LANES);
    }
};

using Output = Destination<Element>;  // one of the caller's arrays
using Sums = Destination<Real>;       // a buffer or, unless NARROW, one of the caller's arrays
