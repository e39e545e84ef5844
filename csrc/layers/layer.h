// One call of a kernel that runs between convolutions. Python's `Kernel` has the same fields.
//
// Arrays are channels-last: each position is a row of channels. Absent arrays are null.
#pragma once

#include "base/plan.h"

enum class Routine {
    MAP, TRANSPOSE, GROUP_NORM, LAYER_NORM, MEAN, SUM, NORM, MAXIMUM, AVERAGE, NEAREST, LINEAR, PAD,
    COPY, VARIANCE, BATCH_NORM, INDEXED_MAXIMUM, MASKED_RELU6, MASKED_NORM_GRADIENT
};
constexpr const char* ROUTINE_NAMES[] = {
    "map", "transpose", "group_norm", "layer_norm", "mean", "sum", "norm", "maximum", "average",
    "nearest", "linear", "pad", "copy", "variance", "batch_norm", "indexed_maximum",
    "masked_relu6", "masked_norm_gradient"};

// What padding is filled with.
enum class Border { ZEROS, REFLECT, REPLICATE, CIRCULAR };
constexpr const char* BORDER_NAMES[] = {"constant", "reflect", "replicate", "circular"};

// What batch norm and its gradient write for each channel.
enum Statistic {
    MEANS, INVERSE_DEVIATIONS, RUNNING_MEANS, RUNNING_VARIANCES, GAIN_GRADIENTS, SHIFT_GRADIENTS,
    STATISTICS
};

// An array that a map reads. A step of 0 repeats its values along that axis.
struct Operand {
    const void* data;
    Index sample_step, row_step, channel_step;  // the last is 0 or 1
};

// What fills some of the result's channels.
struct Piece {
    Operand x;
    Index first, channels;
};

// How one axis is pooled, upsampled or padded.
struct Sampling {
    Index input, output;
    Index kernel, stride, dilation, padding;  // pooling; without a kernel it is adaptive
    bool counts_padding;                      // in an average's divisor
    double scale, offset;                     // upsampling reads at scale * (position + offset)
    Border border;
};

// In an 8-bit build, an element stands for (element - zero_point) * scale.
struct Coding {
    Storage storage;
    double scale;
    Index zero_point, low, high;  // a result saturates at the last two
};

constexpr Index MOST_PIECES = 32, COPY_AXES = 8;

struct Layer {
    Routine routine;
    Index samples, positions, channels;  // positions are those of one sample of x
    const void *x, *z;                   // z is added, and is dense
    void* y;
    Index pitch;                // from one row of y to the next
    const float *gain, *shift;  // of each channel
    Function activation;
    double slope, epsilon;
    double correction;  // what a variance takes off its count
    Index groups;
    Piece pieces[MOST_PIECES];  // a float32 map reads these in place of x. A null one ends them
    Operand terms[2];           // and these in place of the gain and the shift
    bool rounds_product;        // before it adds the shift
    Sampling axes[AXES - 1];
    Coding codings[3];  // of x, z and y
    Index sizes[COPY_AXES], steps[COPY_AXES];  // of a copy's x
    Index threads;
    // Only the routines for training use the rest. Their arrays are channels-first.
    float* statistics[STATISTICS];
    double momentum;
    Index* indices;
    void* mask;
};
