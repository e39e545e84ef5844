// The buffers of the method "rows".
//
// A tile's source is copied into planes, with its padding, so that each tap is a fixed distance in
// the buffer. A bundle is the groups that are copied together.
#pragma once

#include "conv/planes.h"
#include "conv/rows/sweep.h"

// What all tiles of a task share: the layout of their buffers, and where each tap reads.
class RowLayout {
  public:
    const Plan& plan;
    PlaneCopier source, target;
    Index size[AXES], halo[AXES];  // of a plane of the target, and what the source's has beyond it
    Index bundle;
    bool upright;  // a block's vectors lie above each other. Else rows lie end to end in vectors
    bool chained;

    APART RowLayout(const Plan& plan, Arena& memory)
        : plan(plan),
          source(plan.source_shape(), plan.groups * plan.source_channels(), plan.channels_last),
          target(plan.target_shape(), plan.groups * plan.target_channels(), plan.channels_last) {
        lay_out();
        bundle = ceil_div(plan.groups, ceil_div(plan.groups, most_groups()));
        taps = memory.take<Tap>(plan.taps());
        chains = memory.take<Chain>(plan.taps());
        phases = memory.take<Phase>(target.planes.phases() + 1);
    }

    // Where the taps of a phase of the target begin. They are ordered by chain.
    struct Phase {
        const Tap* taps;
        const Chain* chains;
    };
    Tap* taps;
    Phase* phases;

    Index source_step() const { return upright ? source.planes.step[2] : LANES; }

    APART void list_taps() {
        const Index step = source_step(), *kernel = plan.kernel;
        Tap* tap = taps;
        each_row({kernel[1], kernel[2], kernel[3], 1}, [&](Index d, Index h, Index w) {
            const Index index[AXES] = {0, d, h, w}, number = tap - taps;
            Index phase = 0, offset = 0;
            for (int axis = 1; axis < AXES; axis++) {
                Index reach = index[axis] * plan.dilation[axis], stride = plan.stride[axis];
                if (plan.transposed()) {
                    Index back = floor_div(reach - plan.before[axis], stride);
                    phase = phase * stride + reach - plan.before[axis] - back * stride;
                    reach = furthest_back(axis) - back;
                }
                offset += source.planes.place(axis, reach);
            }
            Index key = phase * step + (chained ? offset % step : 0);
            *tap++ = {key, offset, (plan.flip ? plan.taps() - 1 - number : number) * tap_step()};
        });
        auto precedes = [](const Tap& a, const Tap& b) {
            return a.key != b.key ? a.key < b.key : a.offset < b.offset;
        };
        if (!std::is_sorted(taps, tap, precedes)) std::sort(taps, tap, precedes);
        list_chains();
    }

    // A tile of backward-data starts on a multiple of the stride.
    Box source_of(const Box& tile) const {
        Box box = plan.source_of(tile);
        for (int axis = 0; axis < AXES && plan.transposed(); axis++)
            box.size[axis] = ceil_div(tile.size[axis], plan.stride[axis]) + halo[axis];
        return box;
    }

    // Returns the extent of a tile in each plane of the target.
    Box in_planes(Box tile) const {
        for (int axis = 1; axis < AXES; axis++)
            if (Index period = target.planes.period[axis]; period > 1)
                tile.size[axis] = ceil_div(tile.size[axis], period);
        return tile;
    }

    Sweep sweep(Index rows, Index width) const {
        const Index pitch = target.planes.step[2];
        Sweep sweep{ceil_div(width, LANES), rows, source_step(), upright ? pitch : LANES,
                    plan.source_channels(), source.planes.channel, target.planes.channel};
        if (!upright) sweep.columns = 1, sweep.height = ceil_div((rows - 1) * pitch + width, LANES);
        return sweep;
    }

    // The steps in w between a group's filters, its channels, and its taps.
    Index filter_step() const { return plan.channels * plan.taps(); }
    Index channel_step() const { return plan.channels_last ? 1 : plan.taps(); }
    Index tap_step() const { return plan.channels_last ? plan.channels : 1; }

  private:
    Chain* chains;

    // How many cells of dy before a cell of dx the last tap reads.
    Index furthest_back(int axis) const {
        return floor_div(plan.span(axis) - 1 - plan.before[axis], plan.stride[axis]);
    }

    void lay_out() {
        const Index ones[AXES] = {1, 1, 1, 1};
        const bool back = plan.transposed();
        Index padded[AXES];
        for (int axis = 0; axis < AXES; axis++) {
            Index stride = plan.stride[axis];
            size[axis] = ceil_div(plan.tile[axis], back ? stride : 1);
            halo[axis] = back ? furthest_back(axis) - floor_div(-plan.before[axis], stride)
                              : (plan.span(axis) - 1) / stride;
            padded[axis] = size[axis] + halo[axis];
        }
        upright = stands_upright(padded[3]);
        // Backward-filter must mask the gaps between rows, so there a chain cannot cross them.
        bool gaps = plan.pass == BACKWARD_FILTER && !upright && size[2] > 1;
        chained = plan.target_channels() == 1 && !gaps;
        Index pitch = upright ? pitch_for(padded[3]) : padded[3];
        source.planes = {back ? ones : plan.stride, padded, pitch};
        Index rows[AXES] = {size[0], size[1], size[2], 0};
        if (!upright) pitch = padded[3], rows[2] += ceil_div(LANES, pitch);  // for a last vector
        else pitch = round_up(size[3], LANES);
        target.planes = {back ? plan.stride : ones, rows, pitch};
    }

    // Upright blocks skip the halo between rows and have chains, but waste lanes at a row's end.
    bool stands_upright(Index pitch) const {
        if (size[2] < 4) return false;
        double standing = ceil_div(size[3], LANES) * round_up(size[2], 2);
        double lying = ceil_div(size[2] * pitch, LANES);
        bool has_chains = plan.target_channels() == 1 && halo[2] > 0 && plan.dilation[2] == 1;
        return standing <= lying * (has_chains ? 1.8 : 1);
    }

    // Channels-last arrays are copied a vector of channels at a time. Small planes share the cost
    // of finding their place.
    Index most_groups() const {
        Index channels = min(plan.channels, plan.filters);
        if (source.interleaved || target.interleaved) return ceil_div(LANES, channels);
        Index each = plan.source_channels() * source.planes.channel;
        Index fitting = 8192 / sizeof(Real) / each;
        return std::clamp<Index>(fitting, 1, ceil_div(plan.groups, plan.threads()));
    }

    void list_chains() {
        const Index step = source_step();
        const Tap *tap = taps, *end = taps + plan.taps();
        Chain* chain = chains;
        for (Index phase = 0; phase <= target.planes.phases(); phase++) {
            phases[phase] = {tap, chain};
            while (tap < end && tap->key < (phase + 1) * step) {
                Index length = 1;
                while (chained && tap + length < end && tap[length].key == tap->key &&
                       tap[length].offset == tap->offset + length * step)
                    length++;
                for (Index pieces = ceil_div(length, LONGEST_CHAIN); pieces > 0; pieces--) {
                    *chain = {tap->offset, length / pieces};
                    tap += chain->length, length -= chain->length, chain++;
                }
            }
        }
    }
};
