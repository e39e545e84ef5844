// The activation functions, on vectors. Each gives NaN for NaN.
#pragma once

#include "base/plan.h"
#include "simd/element.h"

constexpr bool SINGLE = sizeof(Real) == sizeof(float);

INLINE Vector leaky_relu(Vector x, Real slope) { return x < 0 ? x * slope : x; }

// Horner's rule. The highest power's coefficient comes first.
template <int Terms>
INLINE Vector polynomial(Vector x, const double (&coefficients)[Terms]) {
    Vector sum = splat(coefficients[0]);
    UNROLL for (int i = 1; i < Terms; i++) sum = sum * x + Real(coefficients[i]);
    return sum;
}

// e^x = scale * (1 + rest), where the scale is a power of 2, or else 0 or infinity.
struct Exponential {
    Vector scale, rest;

    INLINE explicit Exponential(Vector x) {
        using Bits = std::conditional_t<SINGLE, std::uint32_t, std::uint64_t>;
        typedef Bits Integers __attribute__((vector_size(VECTOR_BYTES)));
        constexpr double LN2 = 0.6931471805599453, LN2_HEAD = 0.693359375;
        constexpr double LN2_TAIL = -2.1219444005469058e-4;  // ln 2 less the head
        constexpr int FRACTION_BITS = Limits::digits - 1, BIAS = Limits::max_exponent - 1;
        // Adding this rounds to a whole number, and leaves a biased exponent in the lowest bits.
        constexpr Real ROUNDER = Real(3ull << (FRACTION_BITS - 1)) + BIAS;

        x = at_most(at_least(x, -BIAS * LN2), (BIAS + 1) * LN2);
        Vector rounded = x * Real(1 / LN2) + ROUNDER, power = rounded - ROUNDER;
        Vector r = x - power * Real(LN2_HEAD) - power * Real(LN2_TAIL);
        scale = (Vector)((Integers)rounded << FRACTION_BITS);
        // (e^r - 1 - r) / r²: a minimax fit for floats, and Taylor's series for doubles.
        static constexpr double FOR_FLOAT[] = {0.00138146021, 0.00836871529, 0.0416683879,
                                               0.166665206, 0.499999934};
        static constexpr double FOR_DOUBLE[] = {
            1 / 6227020800.0, 1 / 479001600.0, 1 / 39916800.0, 1 / 3628800.0,
            1 / 362880.0,     1 / 40320.0,     1 / 5040.0,     1 / 720.0,
            1 / 120.0,        1 / 24.0,        1 / 6.0,        1 / 2.0};
        rest = ((SINGLE ? polynomial(r, FOR_FLOAT) : polynomial(r, FOR_DOUBLE)) * r + 1) * r;
    }

    INLINE Vector value() const { return scale * (1 + rest); }
    INLINE Vector less_one() const { return scale * rest + (scale - 1); }  // for x <= 0
};

INLINE Vector hyperbolic_tangent(Vector x) {
    Vector e = Exponential(-2 * magnitude(x)).less_one(), negative = e / (2 + e);
    return x < 0 ? negative : 0 - negative;
}

// x tanh(ln(1 + e^x)). Beyond 20, the tangent is 1.
INLINE Vector mish(Vector x) {
    Vector e = Exponential(at_most(x, 20)).value(), n = e * (e + 2);
    return x * (n / (n + 2));
}

// The standard normal distribution function. Beyond |x|, its tail is e^(-x²/2) t P(2t - 1) with
// t = 4 / (4 + |x|). P is a Chebyshev fit, out to where the tail underflows.
INLINE Vector normal_distribution(Vector x) {
    static constexpr double FOR_FLOAT[] = {
        0.000110164994, -0.000404150619, -0.000919431661, 0.00189725243, 0.0151093777,
        0.0466275595,   0.0967836258,    0.151974301,     0.188821292};
    static constexpr double FOR_DOUBLE[] = {
        -5.2773127928660272e-10, 2.8907494931863392e-9,   -1.8469027882951767e-9,
        -1.8710865880730205e-8,  3.5843353064661205e-8,   6.6159789798795745e-8,
        -2.5263829790524515e-7,  -1.5680116739838693e-7,  1.4785142176555249e-6,
        1.7910055071280623e-7,   -8.7856442960525423e-6,  -4.7709180603198389e-7,
        5.7773620651777862e-5,   3.3336089158509357e-5,   -4.0770459981863536e-4,
        -8.6992309348160207e-4,  1.8850472406463325e-3,   0.015099143722840296,
        0.04663046448994822,     0.096784350185551139,    0.1519741604929727,
        0.18882128260393788};
    Vector t = 4 / (4 + magnitude(x));
    Vector fit = SINGLE ? polynomial(2 * t - 1, FOR_FLOAT) : polynomial(2 * t - 1, FOR_DOUBLE);
    Vector tail = Exponential(x * x * Real(-0.5)).value() * (t * fit);
    return x < 0 ? tail : 1 - tail;
}

// `count` runs of `length` values, `step` apart.
struct Runs {
    Real* data;
    Index count, step, length;

    template <class Change>
    INLINE void replace(Change change) const {
        const Index size = length, pitch = step;  // copies, which the compiler keeps in registers
        for (Real *run = data, *end = data + count * pitch; run < end; run += pitch) {
            Index at = 0;
            for (; at + 2 * LANES <= size; at += 2 * LANES) {
                const Vector a = change(load(run + at)), b = change(load(run + at + LANES));
                store(run + at, a), store(run + at + LANES, b);
            }
            for (; at < size; at += LANES) {
                Index lanes = min(LANES, size - at);
                store(run + at, change(load(run + at, lanes)), lanes);
            }
        }
    }
};

// The rectifiers are cheap, and are applied in registers on the way to the result. The other
// functions would crowd the registers, so `activate` follows, while the result is in the cache.
// A 16-bit result would then be rounded twice, so there `activate` works on a copy of the sums.
INLINE bool follows(Function f) { return f != NONE && f != RELU && f != RELU6 && f != LEAKY_RELU; }

APART inline void activate(Function function, Runs runs) {
    if (runs.step == runs.length) runs.step = runs.length *= std::exchange(runs.count, 1);
    switch (function) {
        case SIGMOID:
            return runs.replace([](Vector x) { return 1 / (1 + Exponential(-x).value()); });
        case SILU: return runs.replace([](Vector x) { return x / (1 + Exponential(-x).value()); });
        case TANH: return runs.replace([](Vector x) { return hyperbolic_tangent(x); });
        case GELU: return runs.replace([](Vector x) { return x * normal_distribution(x); });
        case ELU:
            return runs.replace([](Vector x) { return x < 0 ? Exponential(x).less_one() : x; });
        case HARDSWISH:
            return runs.replace(
                [](Vector x) { return x * (at_most(at_least(x + 3, 0), 6) * Real(1.0 / 6)); });
        case HARDSIGMOID:
            return runs.replace([](Vector x) { return at_most(at_least(x + 3, 0), 6) / 6; });
        case MISH: return runs.replace([](Vector x) { return mish(x); });
        default: return;
    }
}
