// Running jobs on the threads of another library, in place of those of parallel.cpp.
#pragma once

#include "base/parallel.h"

struct OtherPool {
    void (*run)(const void* owner, const Job& job, Index threads);  // as `run_on_threads` does
    const void* owner;
};

// The calling thread's jobs go to this pool from now on. An empty one restores the usual threads.
void use_pool(OtherPool pool);
