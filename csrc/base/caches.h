// The sizes of the processor's caches, in bytes. They are read once, as the extension loads.
#pragma once

#include "base/index.h"

struct Caches {
    Index first;   // L1's, for data
    Index core;    // what one core reaches quickly: its L2, and the near part of L3 if L2 is small
    Index shared;  // what a call can count on in the last level
};

extern const Caches CACHES;
