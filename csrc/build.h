// The kernels for one instruction set and one dtype. build.cpp is compiled once for each Build.
#pragma once

#include "base/plan.h"
#include "layers/layer.h"
#include "linalg/batch.h"

struct Build {
    const char *instructions, *dtype;
    const Method *methods, *methods_end;
    // These two are null for the dtypes that they do not serve.
    Index (*matrices)(const Batch&, char* const (&)[OPERANDS], bool* doubtful, Index threads);
    Index (*layers)(const Layer&, char* workspace);
};
