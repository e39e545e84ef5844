// A build's linear algebra, as Python calls it.
#pragma once

#include "build.h"
#include "python/values.h"

struct BatchPlan {
    Batch batch;
    decltype(Build::matrices) compute;
};

inline PyObject* compute_batch(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    const BatchPlan& plan = inside<BatchPlan>(self);
    char* at[OPERANDS];
    bool* doubtful;
    Index threads, left;
    if (!Reader().arguments(given, count, at[0], at[1], at[2], at[3], doubtful, threads))
        return nullptr;
    without_gil([&] { left = plan.compute(plan.batch, at, doubtful, threads); });
    return left < 0 ? PyErr_NoMemory() : PyLong_FromLongLong(left);
}

inline void read_stack(Reader& reader, PyObject* fields, Stack& stack) {
    reader.field(fields, "rows", stack.rows);
    reader.field(fields, "columns", stack.columns);
    reader.field(fields, "row_step", stack.row_step);
    reader.field(fields, "column_step", stack.column_step);
    reader.field(fields, "batch_steps", stack.batch_steps);
}

// Takes a `Batch` of linalg/matrices.py, and a tuple of its `Stack`s.
inline PyObject* plan_batch(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    Reader reader;
    PyObject *fields, *stacks[OPERANDS] = {};
    if (!reader.arguments(given, count, fields, stacks)) return nullptr;
    BatchPlan plan{{}, inside<Build>(self).matrices};
    Batch& batch = plan.batch;
    reader.field(fields, "operation", batch.operation, OPERATION_NAMES);
    reader.field(fields, "in_lanes", batch.in_lanes);
    reader.field(fields, "narrow", batch.narrow);
    reader.field(fields, "complex", batch.complex);
    reader.field(fields, "shape", batch.shape);
    reader.field(fields, "alpha", batch.alpha);
    reader.field(fields, "beta", batch.beta);
    for (Index at = 0; at < OPERANDS && stacks[at]; at++)
        read_stack(reader, stacks[at], batch.stacks[at]);
    if (reader.failed) return nullptr;
    for (batch.count = 1; batch.axes < MOST_AXES && batch.shape[batch.axes];)
        batch.count *= batch.shape[batch.axes++];
    PyObject *capsule = capsule_of(plan), *function = bound_to<compute_batch>(capsule, "compute");
    Py_XDECREF(capsule);
    return function;
}
