// The kernels for 8-bit integers, for the instruction set that CMakeLists.txt names. Their epilogue
// works in float32, so `Real` is float. ../build.cpp explains the namespace.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <limits>
#include <type_traits>
#include <utility>
#if defined __AVX2__
#include <immintrin.h>
#elif defined __aarch64__
#include <arm_neon.h>
#endif

#include "../build.h"
#include "base/caches.h"
#include "base/offers.h"
#include "base/parallel.h"

namespace NAMESPACE {

#include "int8/depthwise.h"
#include "int8/direct.h"
#include "int8/layers.h"

// Stored searches refer to these names.
constexpr Method METHODS[] = {row<Depthwise>("depthwise"), row<Direct>("direct")};

extern constexpr Build BUILD{INSTRUCTIONS, DTYPE, METHODS, std::end(METHODS), nullptr, run_layer};

}  // namespace NAMESPACE
