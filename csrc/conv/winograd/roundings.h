// How often a Winograd result is rounded, and what that adds up to.
//
// Each rounding errs by up to a roundoff of the value so far, and mixing.h keeps those errors
// unrelated. So their squares add up. A value's size is bounded by the norms of its factors.
#pragma once

#include "conv/tiled/blocking.h"
#include "conv/winograd/decomposition.h"
#include "conv/winograd/mixing.h"

namespace winograd {

struct Roundings {
    // A rounding's variance is at most a third. The estimate is about 5.5 standard deviations.
    static constexpr Real EACH = 10;
    // Each transform counts as so many roundings.
    static constexpr Real OF_SOURCE = 3, OF_RESULT = 13;
    // If all roundings err in full and the same way, the error is about this many estimates.
    static constexpr Real WORST = 16;

    Index terms;   // of the decomposition, in one sum
    Index run;     // channels, whose products for one term are summed in registers
    Index groups;  // of channels

    Roundings(const Blocking& cut, const Decomposition& parts)
        : terms(parts.terms() / parts.target_phases), run(min(cut.chunk, GROUP)),
          groups(cut.chunks * ceil_div(cut.chunk, GROUP)) {}

    // The roundings that a channel's product goes through. A filter's largest group stands for all
    // of them, so this includes what happens to the products of the others.
    Real after(Index term, Index channel) const {
        Real count = run - channel % GROUP + OF_RESULT * groups;
        // Runs may be equal, and then round alike as they are added up: k additions count as k².
        for (Index later = terms - term % terms; later <= groups * terms; later += terms)
            count += later * later;
        return count;
    }

    // Those of the filter's transform. Its constants are rounded alike for every channel.
    Real of_filter() const { return 6 + 2 * groups; }
};

}  // namespace winograd
