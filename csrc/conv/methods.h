// The table of methods. To add one, write it as method.h describes, and give it a row.
#pragma once

#include "conv/depthwise.h"
#include "conv/direct.h"
#include "conv/matrix.h"
#include "conv/rows/method.h"
#include "conv/unfolded.h"
#include "conv/winograd/method.h"
#ifdef __AVX512BF16__
#include "conv/dot.h"
#endif
#ifndef SIXTEEN_BITS
#include "conv/fft/method.h"
#include "conv/pointwise.h"
#endif
#ifdef FLOAT32
#include "conv/sliding.h"
#endif
#if defined FLOAT32 && defined __AVX2__
#include "conv/sparse/forward.h"
using FastestDirect = SparseDirectMethod;
#else
using FastestDirect = DirectMethod;
#endif

// Stored searches refer to these names.
constexpr Method METHODS[] = {
    row<DepthwiseMethod>("depthwise"),
    row<FastestDirect>("direct"),
#ifdef __AVX512BF16__
    row<DotMethod>("dot"),
#endif
    row<MatrixMethod>("matrix"),
#ifndef SIXTEEN_BITS
    row<fourier::FftMethod>("fft"),
    row<pointwise::PointwiseMethod>("pointwise"),
#endif
    row<RowsMethod>("rows"),
#ifdef FLOAT32
    row<SlidingMethod>("sliding"),
#endif
    row<UnfoldedMethod>("unfolded"),
    row<winograd::Squares<2, 2>>("winograd2"),
    row<winograd::Squares<4, 4>>("winograd4"),
    row<winograd::Squares<6, 6>>("winograd6"),
    row<winograd::Squares<1, 2>>("winograd1x2"),
    row<winograd::Squares<1, 4>>("winograd1x4"),
    row<winograd::Squares<4, 6>>("winograd4x6"),
};
