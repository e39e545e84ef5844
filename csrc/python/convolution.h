// A build's convolutions, as Python calls them. convtune/backends/cpu/compiled/library.py has the
// signatures.
#pragma once

#include "base/offers.h"
#include "build.h"
#include "python/launches.h"

// The objects are a `Task` of task.py and a `Context` of compiled/library.py.
inline Task read_task(Reader& reader, const Build& build, PyObject* geometry, PyObject* context) {
    Task task{};
    reader.field(geometry, "pass_", task.pass, PASS_NAMES);
    reader.field(geometry, "groups", task.groups);
    reader.field(geometry, "channels", task.channels);
    reader.field(geometry, "filters", task.filters);
    reader.field(geometry, "input", task.input);
    reader.field(geometry, "output", task.output);
    reader.field(geometry, "kernel", task.kernel);
    reader.field(geometry, "stride", task.stride);
    reader.field(geometry, "dilation", task.dilation);
    reader.field(geometry, "before", task.before);
    reader.field(geometry, "channels_last", task.channels_last);
    reader.field(geometry, "flips", task.flip);
    reader.field(context, "frozen", task.frozen);
    reader.field(context, "scaled", task.scaled);
    reader.field(context, "activation", task.activation, FUNCTION_NAMES);
    reader.field(context, "slope", task.slope);
    reader.field(context, "pool", task.pool);
    reader.field(context, "checked", task.checked);
    if (std::strcmp(build.dtype, "int8")) return task;
    reader.field(geometry, "stored", task.x_storage, STORAGE_NAMES);
    reader.field(geometry, "result", task.y_storage, STORAGE_NAMES);
    reader.field(geometry, "x_zero_point", task.x_zero_point);
    reader.field(geometry, "y_zero_point", task.y_zero_point);
    return task;
}

inline Schedule read_schedule(Reader& reader, PyObject* fields) {
    Schedule schedule{};
    reader.field(fields, "tile", schedule.tile_positions);
    reader.field(fields, "position_parts", schedule.position_parts);
    reader.field(fields, "channel_parts", schedule.channel_parts);
    reader.field(fields, "whole_filter", schedule.whole_filter);
    reader.field(fields, "lengths", schedule.lengths);
    return schedule;
}

inline PyObject* offer_of(const Plan& plan) {
    const Index* lengths = plan.lengths;
    return Py_BuildValue(
        "d{ss sL sL sL sN s(LLL)}", plan.seconds, "method", plan.method->name, "tile",
        plan.tile_positions, "position_parts", plan.position_parts,
        "channel_parts", plan.channel_parts, "whole_filter",
        PyBool_FromLong(plan.whole_filter), "lengths", lengths[0], lengths[1], lengths[2]);
}

inline PyObject* list_offers(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    Reader reader;
    PyObject *geometry, *context;
    Index splits[Divisions::MOST][2] = {};
    bool exhaustive;
    if (!reader.arguments(given, count, geometry, context, splits, exhaustive)) return nullptr;
    const Build& build = inside<Build>(self);
    const Task task = read_task(reader, build, geometry, context);
    if (reader.failed) return nullptr;
    Divisions divisions{};
    for (auto [positions, channels] : splits)
        if (positions) divisions.list[divisions.count++] = {positions, channels};
    PyObject* list = PyList_New(0);
    for (const Method* method = build.methods; method < build.methods_end; method++) {
        Offers offers(*method, task, divisions, exhaustive);
        if (method->applies(task)) method->offer(offers);
        for (const Plan& plan : offers) append(list, offer_of(plan));
    }
    return list;
}

// Reads the arguments of `Launcher` in backends/base.py.
inline bool read_call(const Plan& plan, PyObject* const* given, Py_ssize_t count, Arguments& call) {
    Reader reader;
    PyObject *alpha, *stream;
    if (!reader.arguments(given, count, call.first, call.second, call.result, call.bias, call.z,
                          alpha, call.beta, call.workspace, stream))
        return false;
    if (plan.scaled) reader.read(alpha, call.scales), call.alpha = 1;
    else reader.read(alpha, call.alpha);
    return !reader.failed;
}

inline PyObject* bind_call(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    const Plan& plan = inside<Plan>(self);
    Arguments call{};
    return read_call(plan, given, count, call) ? launch_of(plan, call) : nullptr;
}

// Given no workspace, it allocates one.
inline PyObject* launch(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    constexpr double BRIEF = 1e-5;  // seconds. A shorter call is not worth releasing the GIL for
    const Plan& plan = inside<Plan>(self);
    Arguments call{};
    if (!read_call(plan, given, count, call)) return nullptr;
    void* own = call.workspace ? nullptr : PyMem_Malloc(plan.workspace);
    if (own) call.workspace = static_cast<char*>(own);
    if (!call.workspace) return PyErr_NoMemory();
    if (plan.seconds < BRIEF) plan.method->run(plan, call);
    else without_gil([&] { plan.method->run(plan, call); });
    PyMem_Free(own);
    Py_RETURN_NONE;
}

inline PyObject* pack(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    const Plan& plan = inside<Plan>(self);
    char *w, *packed, *workspace;
    if (!Reader().arguments(given, count, w, packed, workspace)) return nullptr;
    without_gil([&] { plan.method->pack(plan, w, packed, workspace); });
    Py_RETURN_NONE;
}

inline PyObject* fields_of(const Plan& plan) {
    PyObject* capsule = capsule_of(plan);
    const Index* layout = plan.packing.layout;
    PyObject* fields = Py_BuildValue(
        "{sN sN sN sz sL sd sL s(LLLL)}", "launch", bound_to<launch>(capsule, "launch"),
        "bind", bound_to<bind_call>(capsule, "bind"), "pack", bound_to<pack>(capsule, "pack"),
        "note", plan.method->note, "workspace", plan.workspace, "seconds", plan.seconds,
        "packed_size", plan.packing.size,
        "packed_layout", layout[0], layout[1], layout[2], layout[3]);
    Py_XDECREF(capsule);
    return fields;
}

inline PyObject* make_plan(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    Reader reader;
    PyObject *geometry, *context, *name, *fields;
    if (!reader.arguments(given, count, geometry, context, name, fields)) return nullptr;
    const Build& build = inside<Build>(self);
    const Task task = read_task(reader, build, geometry, context);
    const Schedule schedule = read_schedule(reader, fields);
    if (reader.failed) return nullptr;
    auto is_named = [&](const Method& method) { return Reader::is(name, method.name); };
    const Method* method = std::find_if(build.methods, build.methods_end, is_named);
    if (method == build.methods_end) return PyUnicode_FromString(DOES_NOT_APPLY);
    Plan plan;
    const char* refusal = method->plan(task, schedule, plan);
    return refusal ? PyUnicode_FromString(refusal) : fields_of(plan);
}
