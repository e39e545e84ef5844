// How often a Winograd result is rounded, and what that adds up to.
//
// Each rounding errs by up to a roundoff of the value so far, and mirror.h keeps those errors
// unrelated. So their squares add up. A value's size is bounded by the norms of its factors.
#pragma once

#include "conv/tiled/blocking.h"
#include "conv/winograd/decomposition.h"
#include "conv/winograd/mirror.h"

namespace winograd {

struct Roundings {
    // A rounding's variance is at most a third. The estimate is about 5.5 standard deviations.
    static constexpr Real EACH = 10;
    // Each transform counts as so many roundings.
    static constexpr Real OF_SOURCE = 3, OF_RESULT = 13;
    // If every rounding errs in full and the same way, the error is this many times the estimate.
    static constexpr Real WORST = 16;

    Index terms;   // of the decomposition, in one sum
    Index run;     // the channels of each term that are summed in registers. Short sums err less
    Index runs;    // whose sums are then added up
    Index groups;  // of channels

    Roundings(const Blocking& cut, const Decomposition& parts)
        : terms(parts.terms() / parts.target_phases),
          run(min<Index>(cut.chunk, terms > 2 ? GROUP / 2 : GROUP)),
          runs(cut.chunks * ceil_div(cut.chunk, run)),
          groups(cut.chunks * ceil_div(cut.chunk, GROUP)) {}

    // The roundings that a channel's product goes through. One group stands for all of them.
    Real after(Index term, Index channel) const {
        return (terms - term % terms) * run - channel % run + (runs + OF_RESULT) * groups;
    }

    // Those of the filter's transform. Its constants are rounded alike for every channel.
    Real of_filter() const { return 6 + 2 * groups; }
};

}  // namespace winograd
