// What the 8-bit methods share: x's zero point, packing a filter that is not frozen, and changing
// the order of channels-first arrays. A method sees only channels-last ones, a few samples at once.
//
// A method is a class that is made from a plan and an arena, in which it lays out its buffers:
//   applies(task), offer(offers), fit(plan)   static, as in conv/method.h
//   packing()                                 the size and layout of its packed filter
//   pack(w, packed), run(x, packed, finish)
//   seconds(), packing_seconds()              the estimates of those two
#pragma once

#include "base/cost.h"
#include "base/team.h"
#include "int8/copies.h"
#include "int8/finish.h"

// How x is copied for a kernel that takes signed bytes, or unsigned ones. Padding gets the zero
// point, and each sum starts from minus the zero point times the sum of its weights.
struct Source {
    Byte flip;
    int zero;

    Source(const Task& task, bool wants_signed) {
        const int shift = 128 * ((task.x_storage == Storage::SIGNED) - wants_signed);
        flip = shift, zero = task.x_zero_point + shift;
    }
};

template <class Kind>
class Runner {
  public:
    Runner(const Plan& whole, char* workspace)
        : plan(part_of(whole)), parts(whole.input[0] / plan.input[0]),
          memory{workspace + (-std::uintptr_t(workspace) & SLACK)}, method(plan, memory),
          source(reordering(plan.input, plan.channels, 1)),
          target(reordering(plan.output, plan.filters, bytes_of(plan.y_storage))) {
        if (!plan.frozen) packed = memory.take<Words>(ceil_div(method.packing().size, LANES));
        if (source.channels) x = memory.take<Byte>(source.bytes());
        if (target.channels) y = memory.take<Byte>(target.bytes());
    }

    static bool applies(const Task& task) { return task.pass == FORWARD && Kind::applies(task); }

    PLANNING static const char* complete(Plan& plan) {
        Plan part = part_of(plan);
        Kind::fit(part);
        std::copy_n(part.tile, AXES, plan.tile);
        const Runner runner(plan, nullptr);
        const double moved = runner.source.bytes() + runner.target.bytes();
        plan.workspace = runner.memory.used + SLACK;
        plan.seconds = runner.method.seconds() + moved / 8 * cost::MOVE / plan.threads();
        plan.seconds *= runner.parts;
        if (plan.frozen) plan.packing = runner.method.packing();
        else plan.seconds += runner.method.packing_seconds();
        return nullptr;
    }

    static void pack(const Plan& plan, const void* w, void* packed, char* workspace) {
        Runner(plan, workspace).method.pack((const std::int8_t*)w, (Words*)packed);
    }

    static void run(const Plan& plan, const Arguments& call) {
        Runner(plan, call.workspace).compute(call);
    }

  private:
    static constexpr Index SLACK = 63;  // the buffers begin on a cache line
    static constexpr Index PART_BYTES = 1 << 22;  // of x and y, which are worth reordering together

    const Plan plan;  // for one part of the batch
    const Index parts;
    Arena memory;
    Kind method;
    const Reordering source, target;  // without channels where both orders are the same
    Words* packed = nullptr;
    Byte *x = nullptr, *y = nullptr;

    static Index x_bytes(const Plan& of) { return volume(of.input) * of.groups * of.channels; }

    static Index y_bytes(const Plan& of) {
        return volume(of.output) * of.groups * of.filters * bytes_of(of.y_storage);
    }

    static Plan part_of(Plan plan) {
        const Index samples = plan.input[0], bytes = x_bytes(plan) + y_bytes(plan);
        Index parts = plan.channels_last ? 1 : std::clamp<Index>(bytes / PART_BYTES, 1, samples);
        while (samples % parts) parts--;
        plan.input[0] = plan.output[0] = samples / parts;
        return plan;
    }

    Reordering reordering(const Index* shape, Index in_group, Index item_bytes) const {
        const Index positions = volume(shape) / shape[0], channels = plan.groups * in_group;
        if (plan.channels_last || positions == 1 || channels == 1) return {};
        return {shape[0], positions, channels, item_bytes, plan.threads(), plan.pool};
    }

    void compute(Arguments call) const {
        if (packed) method.pack((const std::int8_t*)call.second, packed), call.second = packed;
        for (Index part = 0; part < parts; part++) {
            compute_part(call);
            call.first = (const Byte*)call.first + x_bytes(plan);
            call.result = (Byte*)call.result + y_bytes(plan);
            if (call.z) call.z = (const Byte*)call.z + y_bytes(plan);
        }
    }

    void compute_part(Arguments call) const {
        void* const result = call.result;
        if (x) source.run(x, call.first, true), call.first = x;
        if (y && call.z) target.run(y, call.z, true), call.z = y;
        if (y) call.result = y;
        method.run((const Byte*)call.first, (const Words*)call.second, Finish(plan, call));
        if (y) target.run(result, y, false);
    }
};

template <class Kind>
constexpr Method row(const char* name) {
    using Own = Runner<Kind>;
    return {name, nullptr, Own::applies, Kind::offer, Own::complete, Own::pack, Own::run};
}
