// All kernels, for the instruction set and dtype that CMakeLists.txt names in its definitions.
//
// Each build has a namespace of its own, or the linker would merge functions that need different
// instructions. So whatever the builds share must be included here, before that namespace opens.
#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <optional>
#include <type_traits>
#include <utility>
#if defined __AVX2__
#include <immintrin.h>
#elif defined __aarch64__
#include <arm_neon.h>
#endif

#include "base/caches.h"
#include "base/offers.h"
#include "base/parallel.h"
#include "build.h"

namespace NAMESPACE {

#include "conv/methods.h"

#ifdef SIXTEEN_BITS
constexpr auto MATRICES = nullptr;
#else
namespace linalg {
#include "linalg/matrices.h"
}
constexpr auto MATRICES = linalg::compute;
#endif

#ifdef DOUBLE_PRECISION
constexpr auto LAYERS = nullptr;
#else
namespace layers {
#include "layers/routines.h"
}
constexpr auto LAYERS = layers::run_layer;
#endif

// A constant, so that no code of this build runs before the processor is known to have its set.
extern constexpr Build BUILD{INSTRUCTIONS, DTYPE, METHODS, std::end(METHODS), MATRICES, LAYERS};

}  // namespace NAMESPACE
