// Lower bounds of S in backward-filter: the sums of |x| |dy| over a few parts of a tile.
#pragma once

#include "conv/tiled/blocking.h"

namespace winograd {

class GradientTerms {
  public:
    // A tile is halved three times, into parts that share no position.
    static constexpr Index HALVINGS = 3, PARTS = 1 << HALVINGS;

    APART GradientTerms(const Blocking& cut, Arena& arena, Ahead& ahead)
        : cut(cut), plan(cut.plan), ahead(ahead) {
        Box largest = plan.tile_at(0);
        for (int& axis : axes) halve(largest, axis = longest(largest), false);
        x.pitch = pitch_for(cut.chunk), dy.pitch = cut.width;
        x.data = arena.take(plan.source_of(largest).positions(), x.pitch);
        dy.data = arena.take(largest.positions(), dy.pitch);
        rows = arena.take<Row>(plan.taps(), cut.chunk);
        lines = arena.take<Segment>(largest.positions() / largest.size[3]);
    }

    // Some channels of one of the caller's arrays.
    struct Operand {
        const Element* data;
        Range channels;
    };

    // Adds one part's terms to a plane for each tap, in the rows of the `chosen` channels of x.
    APART void add(Box box, Index part, Operand source, Operand target, const Index* chosen,
                   Index count, Real* planes) const {
        const Index halves = ORDER[part];
        for (int level = 0; level < HALVINGS; level++) halve(box, axes[level], halves >> level & 1);
        if (box.positions() == 0) return;
        const Box cells = plan.source_of(box);
        read_magnitudes(cut.source, source, cells, x);
        read_magnitudes(cut.target, target, box, dy);
        const Index *kernel = plan.kernel, *gap = plan.dilation, *stride = plan.stride;
        Segment* line = lines;
        each_row(box.size, [&](Index n, Index d, Index h) {
            *line++ = {cells.position(n, d * stride[1], h * stride[2], 0) * x.pitch,
                       box.position(n, d, h, 0) * dy.pitch};
        });
        Row* row = rows;
        Index plane = 0;
        each_row({kernel[1], kernel[2], kernel[3], 1}, [&](Index d, Index h, Index w) {
            const Index start = cells.position(0, d * gap[1], h * gap[2], w * gap[3]) * x.pitch;
            for (const Index* at = chosen; at < chosen + count; at++)
                *row++ = {start + *at, plane + *at * cut.width};
            plane += cut.plane;
        });
        multiply<false>({x.data, dy.data, Output::buffer(planes, true), rows, row - rows, lines,
                         line - lines, box.size[3], stride[3] * x.pitch, dy.pitch,
                         round_up(target.channels.count, LANES)},
                        ahead);
    }

  private:
    // Each part's halves, as bits. The first few parts lie far apart.
    static constexpr Index ORDER[PARTS] = {0, 5, 6, 3, 7, 2, 1, 4};

    const Blocking& cut;
    const Plan& plan;
    Ahead& ahead;
    int axes[HALVINGS];
    Patch x, dy;
    Row* rows;
    Segment* lines;

    // The width counts half, since long rows are quicker to copy and to sum.
    static int longest(Box box) {
        box.size[3] = ceil_div(box.size[3], 2);
        return std::max_element(box.size, box.size + AXES) - box.size;
    }

    static void halve(Box& box, int axis, bool takes_second) {
        const Index first = ceil_div(box.size[axis], 2);
        box.start[axis] += takes_second ? first : 0;
        box.size[axis] = takes_second ? box.size[axis] - first : first;
    }

    static void read_magnitudes(const Activations& array, Operand from, const Box& box, Patch to) {
        array.read(from.data, box, from.channels, to);
        for (Real *at = to.data, *end = at + box.positions() * to.pitch; at < end; at += LANES)
            store(at, magnitude(load(at)));
    }
};

}  // namespace winograd
