// Launches: calls whose addresses are fixed, so that a list of them runs without Python.
// convtune/backends/cpu/compiled/launches.py has the signatures.
#pragma once

#include "base/parallel.h"
#include "build.h"
#include "python/values.h"

struct Launch {
    void (*run)(const Launch&, char* workspace);
    Index threads, pool;
    double seconds;  // that it should take
};

struct ConvolutionLaunch : Launch {
    Plan plan;
    Arguments call;
};

struct LayerLaunch : Launch {
    decltype(Build::layers) compute;
    Layer layer;
};

// Returns the launch of a call, and the bytes of its workspace.
inline PyObject* launch_of(const Plan& plan, const Arguments& call) {
    auto run = [](const Launch& launch, char* workspace) {
        const auto& own = static_cast<const ConvolutionLaunch&>(launch);
        Arguments call = own.call;
        call.workspace = workspace;
        own.plan.method->run(own.plan, call);
    };
    const ConvolutionLaunch launch{{run, plan.threads(), plan.pool, plan.seconds}, plan, call};
    return Py_BuildValue("NL", capsule_of(launch), plan.workspace);
}

inline void read_sampling(Reader& reader, PyObject* fields, Sampling& axis) {
    reader.field(fields, "input", axis.input);
    reader.field(fields, "output", axis.output);
    reader.field(fields, "kernel", axis.kernel);
    reader.field(fields, "stride", axis.stride);
    reader.field(fields, "dilation", axis.dilation);
    reader.field(fields, "padding", axis.padding);
    reader.field(fields, "counts_padding", axis.counts_padding);
    reader.field(fields, "scale", axis.scale);
    reader.field(fields, "offset", axis.offset);
    reader.field(fields, "border", axis.border, BORDER_NAMES);
}

inline void read_operand(Reader& reader, PyObject* fields, Operand& operand) {
    reader.field(fields, "data", operand.data);
    reader.field(fields, "sample_step", operand.sample_step);
    reader.field(fields, "row_step", operand.row_step);
    reader.field(fields, "channel_step", operand.channel_step);
}

inline void read_piece(Reader& reader, PyObject* fields, Piece& piece) {
    PyObject* x = nullptr;
    reader.field(fields, "x", x);
    read_operand(reader, x, piece.x);
    reader.field(fields, "first", piece.first);
    reader.field(fields, "channels", piece.channels);
}

inline void read_coding(Reader& reader, PyObject* fields, Coding& coding) {
    reader.field(fields, "dtype", coding.storage, STORAGE_NAMES);
    reader.field(fields, "scale", coding.scale);
    reader.field(fields, "zero_point", coding.zero_point);
    reader.field(fields, "low", coding.low);
    reader.field(fields, "high", coding.high);
}

inline void read_layer(Reader& reader, PyObject* fields, Layer& layer) {
    PyObject *pieces[MOST_PIECES] = {}, *terms[2] = {}, *axes[AXES - 1] = {}, *codings[3] = {};
    reader.field(fields, "routine", layer.routine, ROUTINE_NAMES);
    reader.field(fields, "samples", layer.samples);
    reader.field(fields, "positions", layer.positions);
    reader.field(fields, "channels", layer.channels);
    reader.field(fields, "x", layer.x);
    reader.field(fields, "z", layer.z);
    reader.field(fields, "y", layer.y);
    reader.field(fields, "pitch", layer.pitch);
    reader.field(fields, "gain", layer.gain);
    reader.field(fields, "shift", layer.shift);
    reader.field(fields, "activation", layer.activation, FUNCTION_NAMES);
    reader.field(fields, "slope", layer.slope);
    reader.field(fields, "epsilon", layer.epsilon);
    reader.field(fields, "correction", layer.correction);
    reader.field(fields, "groups", layer.groups);
    reader.field(fields, "sizes", layer.sizes);
    reader.field(fields, "steps", layer.steps);
    reader.field(fields, "statistics", layer.statistics);
    reader.field(fields, "momentum", layer.momentum);
    reader.field(fields, "indices", layer.indices);
    reader.field(fields, "mask", layer.mask);
    reader.field(fields, "pieces", pieces);
    reader.field(fields, "terms", terms);
    reader.field(fields, "rounds_product", layer.rounds_product);
    reader.field(fields, "axes", axes);
    reader.field(fields, "codings", codings);
    for (Index at = 0; at < 3 && codings[at]; at++)
        read_coding(reader, codings[at], layer.codings[at]);
    for (Index at = 0; at < MOST_PIECES && pieces[at]; at++)
        read_piece(reader, pieces[at], layer.pieces[at]);
    for (Index at = 0; at < 2 && terms[at]; at++) read_operand(reader, terms[at], layer.terms[at]);
    for (Index at = 0; at < AXES - 1 && axes[at]; at++)
        read_sampling(reader, axes[at], layer.axes[at]);
}

// Takes a `Layer` and the threads. Returns its launch, and the bytes of its workspace.
inline PyObject* layer_launch(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    auto run = [](const Launch& launch, char* workspace) {
        const auto& own = static_cast<const LayerLaunch&>(launch);
        own.compute(own.layer, workspace);
    };
    LayerLaunch launch{{run}, inside<Build>(self).layers};
    Layer& layer = launch.layer;
    Reader reader;
    PyObject* fields;
    if (reader.arguments(given, count, fields, layer.threads)) read_layer(reader, fields, layer);
    if (reader.failed) return nullptr;
    const double elements = 1.0 * layer.samples * layer.positions * layer.channels;
    launch.pool = layer.threads, launch.seconds = elements * 1e-9 / layer.threads;
    launch.threads = elements > 4096 ? layer.threads : 1;
    return Py_BuildValue("NL", capsule_of(launch), launch.compute(layer, nullptr));
}

// Takes a list of launches, and the address of a workspace that serves them all. Runs them in turn.
inline PyObject* run_launches(PyObject*, PyObject* const* given, Py_ssize_t count) {
    constexpr Index MOST = 256;       // launches that share a team of threads
    constexpr double PATIENCE = 0.1;  // seconds between two looks for Ctrl-C
    PyObject* list;
    char* workspace;
    if (!Reader().arguments(given, count, list, workspace)) return nullptr;
    for (Py_ssize_t done = 0, size = PyList_Size(list); done < size;) {
        const Launch* launches[MOST];
        Index taken = 0, pool = 1;
        for (double seconds = 0; taken < MOST && done < size && seconds < PATIENCE;) {
            const Launch* launch = &inside<Launch>(PyList_GetItem(list, done++));
            launches[taken++] = launch;
            seconds += launch->seconds, pool = max(pool, launch->threads > 1 ? launch->pool : 1);
        }
        without_gil([&] {
            with_team(taken > 1 ? pool : 1, [&] {
                for (Index at = 0; at < taken; at++) launches[at]->run(*launches[at], workspace);
            });
        });
        if (PyErr_CheckSignals()) return nullptr;
    }
    Py_RETURN_NONE;
}
