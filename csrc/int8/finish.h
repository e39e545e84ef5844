// The epilogue, which takes a block of exact sums to the channels-last result.
#pragma once

#include "base/nonlinear.h"
#include "simd/integers.h"

// The channels, and the vectors, in each row of a buffer of sums.
constexpr Index COLUMNS = 64, ROW = COLUMNS / LANES;

// Applies any activation to values in memory.
APART inline void activate_all(Function function, Real slope, Runs runs) {
    if (function == RELU) runs.replace([](Vector x) { return at_least(x, 0); });
    if (function == RELU6) runs.replace([](Vector x) { return at_most(at_least(x, 0), 6); });
    if (function == LEAKY_RELU) runs.replace([&](Vector x) { return leaky_relu(x, slope); });
    if (follows(function)) activate(function, runs);
}

// Loads the first lanes of a vector from an array of float32 or bytes.
INLINE Vector load_as(Storage storage, const Byte* from, Index lanes) {
    if (storage == Storage::FLOAT) return load((const Real*)from, lanes);
    Byte copy[LANES] = {};
    if (lanes < LANES) from = (const Byte*)std::memcpy(copy, from, lanes);
    return as_floats(storage == Storage::SIGNED ? load_bytes<true>(from) : load_bytes<false>(from));
}

INLINE void store_rounded(const Rounding& rounding, Byte* to, Vector value, Index lanes) {
    Byte copy[LANES];
    rounding.store(lanes < LANES ? copy : to, {value});
    if (lanes < LANES) std::memcpy(to, copy, lanes);
}

class Finish {
  public:
    Finish(const Plan& plan, const Arguments& call)
        : y((Byte*)call.result), z((const Byte*)call.z), scales((const Real*)call.scales),
          bias((const Real*)call.bias), alpha(call.alpha), beta(call.beta), slope(plan.slope),
          activation(plan.activation), storage(plan.y_storage), pitch(plan.groups * plan.filters),
          rounding(rounding_of(plan)) {}

    // `sums` has rows of COLUMNS, as Words or as whole numbers in Vectors, and is overwritten.
    template <class Sum>
    void run(Sum* sums, Range rows, Range channels) const {
        constexpr bool FLOATS = !std::is_same_v<Sum, Words>;
        const bool is_clamp = activation == NONE || activation == RELU || activation == RELU6;
        const bool in_registers = bytes_of(storage) == 1 && is_clamp && !(FLOATS && z);
        while (in_registers && channels.count >= LANES) {
            const Index vectors = min<Index>(4, channels.count / LANES);
            const Index first = channels.first;
            with_constant<1, 4>(vectors, [&](auto count) INLINED {
                if (!z) return round<count, NO_Z>(sums, rows, first);
                if constexpr (!FLOATS) {
                    if (storage == Storage::SIGNED) round<count, SIGNED_Z>(sums, rows, first);
                    else round<count, UNSIGNED_Z>(sums, rows, first);
                }
            });
            sums += vectors, channels.first += vectors * LANES, channels.count -= vectors * LANES;
        }
        if (channels.count) in_passes(sums, rows, channels);
    }

  private:
    enum Residual { NO_Z, SIGNED_Z, UNSIGNED_Z };

    Byte* y;
    const Byte* z;
    const Real *scales, *bias;
    Real alpha, beta, slope;
    Function activation;
    Storage storage;
    Index pitch;
    Rounding rounding;

    // ReLU and ReLU6 only narrow the bounds.
    static Rounding rounding_of(const Plan& plan) {
        const bool is_signed = plan.y_storage == Storage::SIGNED;
        int low = -128 * is_signed - plan.y_zero_point, high = low + 255;
        if (plan.activation == RELU || plan.activation == RELU6) low = 0;
        if (plan.activation == RELU6) high = min(high, 6);
        return {low, high, int(plan.y_zero_point), is_signed};
    }

    INLINE Vector gain_at(Index channel, Index lanes) const {
        return scales ? load(scales + channel, lanes) : splat(alpha);
    }

    INLINE Vector shift_at(Index channel, Index lanes) const {
        return bias ? load(bias + channel, lanes) : Vector{};
    }

    // The usual case: whole vectors of bytes.
    template <int Count, Residual Kind, class Sum>
    APART void round(const Sum* sums, Range rows, Index channel) const {
        const Finish own = *this;  // a store of bytes could change what `this` points to
        Vector gains[Count], shifts[Count], values[Count];
        UNROLL for (int v = 0; v < Count; v++) {
            gains[v] = gain_at(channel + v * LANES, LANES);
            shifts[v] = shift_at(channel + v * LANES, LANES);
        }
        for (Index at = rows.first * pitch + channel; rows.count--; at += own.pitch, sums += ROW) {
            UNROLL for (int v = 0; v < Count; v++) {
                values[v] = as_floats(sums[v]) * gains[v] + shifts[v];
                if (Kind == NO_Z) continue;
                const Words residual = load_bytes<Kind == SIGNED_Z>(own.z + at + v * LANES);
                values[v] += own.beta * as_floats(residual);
            }
            own.rounding.store(own.y + at, values);
        }
    }

    // Any case, in passes over the buffer.
    template <class Sum>
    APART void in_passes(Sum* sums, Range rows, Range channels) const {
        const Index size = bytes_of(storage);
        auto each = [&](auto visit) INLINED {
            for (Index row = 0; row < rows.count; row++)
                for (Index done = 0; done < channels.count; done += LANES) {
                    const Index channel = channels.first + done;
                    const Index lanes = min(LANES, channels.count - done);
                    visit(sums + row * ROW + done / LANES, channel, lanes,
                          ((rows.first + row) * pitch + channel) * size);
                }
        };
        each([&](Sum* sum, Index channel, Index lanes, Index at) INLINED {
            Vector value = as_floats(*sum) * gain_at(channel, lanes) + shift_at(channel, lanes);
            if (z) value += beta * load_as(storage, z + at, lanes);
            if (storage != Storage::SUMS) write(sum, value);
            else if (!std::is_same_v<Sum, Words>) write(sum, __builtin_convertvector(value, Lanes));
        });
        const Index length = round_up(channels.count, LANES);
        activate_all(activation, slope, {(Real*)sums, rows.count, COLUMNS, length});
        each([&](Sum* sum, Index, Index lanes, Index at) INLINED {
            if (size == 1) store_rounded(rounding, y + at, read<Vector>(sum), lanes);
            else store((Real*)(y + at), read<Vector>(sum), lanes);
        });
    }
};
