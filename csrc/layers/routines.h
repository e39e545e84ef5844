// The kernels between convolutions. The 16-bit builds have only group norm.
#pragma once

#include "layers/group_norm.h"
#ifdef FLOAT32
#include "layers/batch_norm.h"
#include "layers/copy.h"
#include "layers/indexed_maximum.h"
#include "layers/layer_norm.h"
#include "layers/map.h"
#include "layers/masked_norm.h"
#include "layers/mean.h"
#include "layers/resample.h"
#include "layers/transpose.h"
#include "layers/variance.h"
#endif

// Returns the bytes of workspace that a layer needs. Given a workspace, it also runs the layer.
inline Index run_layer(const Layer& layer, char* workspace) {
    Arena arena{workspace};
    if (layer.routine == Routine::GROUP_NORM) GroupNorm(layer, arena).run();
#ifdef FLOAT32
    if (layer.routine == Routine::MEAN || layer.routine == Routine::SUM)
        over_positions<false>(layer, arena);
    if (layer.routine == Routine::NORM) over_positions<true>(layer, arena);
    if (layer.routine == Routine::INDEXED_MAXIMUM) indexed_maximum(layer, arena);
    if (!workspace) return arena.used;
    switch (layer.routine) {
        case Routine::MAP: map(layer); break;
        case Routine::TRANSPOSE: to_channels_last(layer); break;
        case Routine::COPY: copy_strided(layer); break;
        case Routine::LAYER_NORM: layer_norm(layer); break;
        case Routine::VARIANCE: variance(layer); break;
        case Routine::MAXIMUM: resample<Routine::MAXIMUM>(layer); break;
        case Routine::AVERAGE: resample<Routine::AVERAGE>(layer); break;
        case Routine::NEAREST: resample<Routine::NEAREST>(layer); break;
        case Routine::LINEAR: resample<Routine::LINEAR>(layer); break;
        case Routine::PAD: resample<Routine::PAD>(layer); break;
        case Routine::BATCH_NORM: batch_norm(layer); break;
        case Routine::MASKED_RELU6: masked_relu6(layer); break;
        case Routine::MASKED_NORM_GRADIENT: masked_norm_gradient(layer); break;
        default: break;
    }
#endif
    return arena.used;
}
