// What is to be computed, and how.
//
// A Task is a convolution's geometry and epilogue. A Schedule is what a candidate's name says about
// how to compute it. A Method turns the two into a Plan, which is plain data: any thread may run
// it, any number of times.
//
// The *source* is the operand that the filter slides over: dy in backward-data, and otherwise x.
// The *target* is the other of the two. A *tile* is a box of the target's positions. A *panel* is
// a part of the filter, packed in the order in which a kernel reads it.
#pragma once

#include "base/index.h"

enum Pass { FORWARD, BACKWARD_DATA, BACKWARD_FILTER };
constexpr const char* PASS_NAMES[] = {"forward", "backward_data", "backward_filter"};

enum Function {
    NONE, RELU, SIGMOID, TANH, ELU, GELU, SILU, RELU6, HARDSWISH, LEAKY_RELU, HARDSIGMOID, MISH
};
constexpr const char* FUNCTION_NAMES[] = {
    "identity", "relu",  "sigmoid",   "tanh",       "elu",         "gelu",
    "silu",     "relu6", "hardswish", "leaky_relu", "hardsigmoid", "mish"};

// How an array of an 8-bit convolution holds its numbers.
enum class Storage { SIGNED, UNSIGNED, SUMS, FLOAT };
constexpr const char* STORAGE_NAMES[] = {"int8", "uint8", "int32", "float32"};
INLINE Index bytes_of(Storage storage) { return storage >= Storage::SUMS ? 4 : 1; }

struct Task {
    Pass pass;
    Index groups, channels, filters;  // of x and of y, in one group
    // Along the samples, the kernel has one tap.
    Index input[AXES], output[AXES], kernel[AXES], stride[AXES], dilation[AXES], before[AXES];
    bool channels_last, flip;
    bool frozen;  // the caller brings the filter in the form that the method packs it
    bool scaled;  // each target channel has its own alpha
    Function activation;
    double slope;
    Index pool;    // the threads that calls may use, of which a schedule may take fewer
    bool checked;  // false only in tests and benchmarks of Winograd's and the FFT's own checks
    Storage x_storage, y_storage;  // these four are only for the 8-bit builds
    Index x_zero_point, y_zero_point;

    INLINE bool transposed() const { return pass == BACKWARD_DATA; }
    INLINE Index taps() const { return kernel[1] * kernel[2] * kernel[3]; }
    INLINE Index phases() const { return volume(stride); }
    INLINE Index span(int axis) const { return (kernel[axis] - 1) * dilation[axis] + 1; }
    INLINE Index filter_size() const { return groups * filters * channels * taps(); }
    INLINE Index source_channels() const { return transposed() ? filters : channels; }
    INLINE Index target_channels() const { return transposed() ? channels : filters; }
    INLINE const Index* source_shape() const { return transposed() ? output : input; }
    INLINE const Index* target_shape() const { return transposed() ? input : output; }

    bool starts_unpadded() const;
    double activations() const;  // the elements of x and y together

    // Returns the source box that a target box reads, padding included. Target boxes of equal size
    // give source boxes of equal size.
    Box source_of(const Box& box) const;
};

// How threads share a task. There are position_parts * channel_parts of them.
struct Division {
    Index position_parts, channel_parts;

    INLINE Index threads() const { return position_parts * channel_parts; }
};

struct Schedule : Division {
    Index tile_positions;     // the number of positions that a tile should have
    bool whole_filter;        // the workspace holds all of the filter, not one panel at a time
    Index lengths[AXES - 1];  // of the FFT's transforms, which it has in place of tile_positions
};

// Plans of one method can share a packed filter if these agree.
struct Packing {
    Index size;  // in numbers; 0 if the method uses a frozen filter as it is
    Index layout[AXES];
};

// The addresses and factors of one call. Absent arrays are null.
struct Arguments {
    const void *first, *second;
    void* result;
    const void *bias, *z, *scales;
    double alpha, beta;
    char* workspace;
};

struct Method;

struct Plan : Task, Schedule {
    const Method* method;
    Index tile[AXES];   // a tile's extent
    Index cells[AXES];  // the extent of Winograd's squares
    Index workspace;    // bytes
    Packing packing;
    double seconds;  // that a call should take

    // Sets `tile` so that tiles are even, and threads get equally many. Only the slowest axes are
    // cut, so that a tile is one run of positions, and cuts fall on multiples of `grain`.
    void cut_tiles(const Index (&grain)[AXES] = {1, 1, 1, 1});

    Index tiles() const;
    Box tile_at(Index number) const;

    // Whether a tile is the last of those with which a thread starts. To fetch ahead from there
    // would take data out of the cache of the core that is using it.
    bool ends_run(Index number) const;
};

class Offers;

constexpr const char* DOES_NOT_APPLY = "it does not apply to this problem";

// One way to convolve, in one build. conv/methods.h has the table.
struct Method {
    const char* name;
    const char* note;  // what tells its candidates from plain sums, or null
    bool (*applies)(const Task&);
    void (*offer)(Offers&);         // adds the schedules that are worth timing
    const char* (*complete)(Plan&);  // from its task and schedule; returns a refusal, or null
    void (*pack)(const Plan&, const void* w, void* packed, char* workspace);
    void (*run)(const Plan&, const Arguments&);

    // Fills in a plan, or returns the reason why the schedule cannot run.
    const char* plan(const Task& task, const Schedule& schedule, Plan& made) const;
};
