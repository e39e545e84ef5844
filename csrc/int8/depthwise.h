// Groups of one channel and one filter. A vector holds the channels of several groups.
//
// The sums are whole numbers in float32, where a product and its addition are one instruction. That
// is exact for up to 514 taps, since 514 * 255 * 128 is less than 2^24.
#pragma once

#include "base/offers.h"
#include "int8/method.h"

// Neighbouring results of a line. Each cell that they read is converted once for all of them.
struct Slide {
    static constexpr int WIDTH = 7;

    const Byte* cells;
    Index pitch;           // from one cell to the next
    const Index* offsets;  // of each run of taps
    Index runs;
    const Vector* weights;  // for each vector of channels: their sum, and then each tap's
    Real zero;
    Index vectors, results;
    Vector* sums;  // rows of COLUMNS, with room for whole WIDTHs

    template <int Taps, int Stride>
    APART void run() const {
        const Slide own = *this;
        for (Index first = 0; first < own.results; first += WIDTH)
            for (Index v = 0; v < own.vectors; v++) own.sum<Taps, Stride>(first, v);
    }

  private:
    template <int Taps, int Stride>
    INLINE void sum(Index first, Index v) const {
        const Vector* w = weights + v * (1 + runs * Taps);
        Vector held[WIDTH];
        UNROLL for (Vector& sum : held) sum = -zero * w[0];
        for (Index run = 0; run < runs; run++, w += Taps) {
            const Byte* cell = cells + offsets[run] + first * Stride * pitch + v * LANES;
            UNROLL for (int column = 0; column < (WIDTH - 1) * Stride + Taps; column++) {
                const Vector x = as_floats(load_bytes<false>(cell));
                cell = pinned(cell + pitch);
                UNROLL for (int tap = 0; tap < Taps; tap++) {
                    const int from = column - tap;
                    if (from >= 0 && from % Stride == 0 && from / Stride < WIDTH)
                        held[from / Stride] += x * w[1 + tap];
                }
            }
        }
        Vector* const to = sums + first * ROW + v;
        UNROLL for (int at = 0; at < WIDTH; at++) to[at * ROW] = held[at];
    }
};

class Depthwise {
  public:
    static bool applies(const Task& task) {
        return task.channels == 1 && task.filters == 1 && task.taps() <= 514;
    }

    static void offer(Offers& offers) {
        for (Division division : offers.divisions) offers.add_tiles(division, {400}, {100, 1600});
    }

    static void fit(Plan& plan) { plan.cut_tiles(); }

    Depthwise(const Plan& plan, Arena& memory)
        : plan(plan), source(plan, false), vectors(ceil_div(plan.groups, LANES)),
          parts(min(plan.channel_parts, vectors)),
          pitch(min(plan.groups, ceil_div(vectors, parts) * LANES)),
          extent(plan.source_of({{}, {plan.tile[0], plan.tile[1], plan.tile[2], plan.tile[3]}})),
          slide(slide_for(plan)), together(slide ? plan.kernel[3] : 1) {
        team.reserve(*this, plan, memory);
    }

    Packing packing() const { return {vectors * (1 + plan.taps()) * LANES, {LANES}}; }

    void pack(const std::int8_t* w, Words* packed) const {
        const Index taps = plan.taps();
        std::memset(packed, 0, packing().size * sizeof(Real));
        for (Index group = 0; group < plan.groups; group++, w += taps) {
            Real* to = (Real*)(packed + group / LANES * (1 + taps)) + group % LANES;
            for (Index tap = 0; tap < taps; tap++)
                *to += to[(1 + tap) * LANES] = w[plan.flip ? taps - 1 - tap : tap];
        }
    }

    void run(const Byte* x, const Words* packed, const Finish& finish) const {
        const Index tiles = plan.tiles();
        team.share_out(*this, parts * tiles, [&](Worker& worker, Index item) {
            const Box box = plan.tile_at(item % tiles);
            const Range own = share(vectors, parts, item / tiles);
            const Index first = own.first * LANES;
            const Index end = min(first + own.count * LANES, plan.groups);
            copy_tile(worker.cells, x + first, plan.source_of(box), end - first);
            for (Index at = first; at < end; at += COLUMNS)
                compute(worker, worker.cells + (at - first), box, {at, min(COLUMNS, end - at)},
                        (const Vector*)packed, finish);
        });
    }

    double seconds() const {
        const double tiles = plan.tiles(), lines = tiles * volume(plan.tile) / plan.tile[3];
        const double results = lines * round_up(plan.tile[3], Slide::WIDTH) * vectors;
        const double loads = plan.taps() / together * (slide ? plan.stride[3] + 0.5 : 1);
        const double copied = tiles * extent.positions() * plan.groups / VECTOR_BYTES;
        const double work = results * (plan.taps() + 2 * loads + 5) * cost::MULTIPLY +
                            copied * cost::MOVE + (lines + 20 * tiles) * parts * 4 * cost::STEP;
        return cost::shared(work, tiles * parts, plan.threads());
    }

    double packing_seconds() const { return 2 * plan.filter_size() * cost::SCALAR; }

  private:
    using Kernel = void (Slide::*)() const;
    static constexpr Index PENDING = 28;  // rows of sums that are worth finishing

    struct Worker {
        Byte* const cells;  // the tile's source, with its padding. A slide may read a little more
        Vector* const sums;
        Index* const offsets;

        Worker(const Depthwise& owner, Arena& memory)
            : cells(memory.take<Byte>(owner.pitch, owner.cells_to_hold())),
              sums(memory.take<Vector>(ROW, PENDING + owner.plan.tile[3] + Slide::WIDTH)),
              offsets(memory.take<Index>(owner.plan.taps())) {}
    };

    const Plan& plan;
    const Source source;
    const Index vectors, parts, pitch;
    const Box extent;      // of a whole tile's source
    const Kernel slide;    // or null, if each tap is a run of its own
    const Index together;  // taps in a run
    Team<Worker> team;

    Index cells_to_hold() const {
        return extent.positions() + Slide::WIDTH * plan.stride[3] + LANES;
    }

    static Kernel slide_for(const Task& task) {
        const Index taps = task.kernel[3], stride = task.stride[3];
        if (task.dilation[3] > 1 || stride > 2) return nullptr;
        if (taps == 3) return stride == 1 ? &Slide::run<3, 1> : &Slide::run<3, 2>;
        if (taps == 5) return stride == 1 ? &Slide::run<5, 1> : &Slide::run<5, 2>;
        return taps == 7 && stride == 1 ? &Slide::run<7, 1> : nullptr;
    }

    void copy_tile(Byte* cells, const Byte* x, const Box& box, Index channels) const {
        const Index* shape = plan.input;
        const Index width = box.size[3], left = std::clamp<Index>(-box.start[3], 0, width);
        const Index inside = std::clamp<Index>(shape[3] - box.start[3], left, width) - left;
        each_row(box.size, [&](Index n, Index d, Index h) {
            Byte* to = cells + extent.position(n, d, h, 0) * pitch;
            n += box.start[0], d += box.start[1], h += box.start[2];
            if (!inside || d < 0 || d >= shape[1] || h < 0 || h >= shape[2])
                return void(std::memset(to, source.zero, width * pitch));
            const Index cell = ((n * shape[1] + d) * shape[2] + h) * shape[3] + box.start[3] + left;
            const Byte* from = x + cell * plan.groups;
            std::memset(to, source.zero, left * pitch);
            Copy{to + left * pitch, pitch, from, plan.groups, inside, channels}.run(source.flip);
            std::memset(to + (left + inside) * pitch, source.zero, (width - left - inside) * pitch);
        });
    }

    Index list_runs(Index* offsets) const {
        const Index* gap = plan.dilation;
        Index count = 0;
        each_row(plan.kernel, [&](Index, Index d, Index h) {
            for (Index w = 0; w < plan.kernel[3]; w += together)
                offsets[count++] = extent.position(0, d * gap[1], h * gap[2], w * gap[3]) * pitch;
        });
        return count;
    }

    // A tile's positions are one run of the result's.
    void compute(Worker& worker, const Byte* cells, const Box& box, Range channels,
                 const Vector* packed, const Finish& finish) const {
        const Index *shape = plan.output, *start = box.start, *stride = plan.stride;
        Slide line{nullptr, slide ? pitch : pitch * stride[3], worker.offsets,
                   list_runs(worker.offsets), packed + channels.first / LANES * (1 + plan.taps()),
                   Real(source.zero), ceil_div(channels.count, LANES), box.size[3]};
        Range rows{((start[0] * shape[1] + start[1]) * shape[2] + start[2]) * shape[3] + start[3]};
        each_row(box.size, [&](Index n, Index d, Index h) {
            line.cells = cells + extent.position(n, d * stride[1], h * stride[2], 0) * pitch;
            line.sums = worker.sums + rows.count * ROW;
            (line.*(slide ? slide : &Slide::run<1, 1>))();
            if ((rows.count += line.results) < PENDING) return;
            finish.run(worker.sums, rows, channels);
            rows = {rows.first + rows.count};
        });
        finish.run(worker.sums, rows, channels);
    }
};
