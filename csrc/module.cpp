// The extension `_convtune`. It offers Python the builds that this processor can run.
#include "python/convolution.h"
#include "python/matrices.h"
#include "python/xla.h"

#if defined __aarch64__ && defined __linux__
#include <sys/auxv.h>
#endif

#include "base/caches.h"
#include "base/parallel.h"

// CMakeLists.txt writes a line BUILD_IN(namespace, test of the processor) for each build, the best
// first.
#define BUILD_IN(name, runs) namespace name { extern const Build BUILD; }
#include "builds.inc"
#undef BUILD_IN

namespace {

[[maybe_unused]] bool has_arm_dot_product() {
#if defined __aarch64__ && defined __linux__
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined __aarch64__ && defined __APPLE__
    return true;
#else
    return false;
#endif
}

PyObject* fields_of(const Build& build, bool runs) {
    PyObject *capsule = capsule_of(build), *methods = PyList_New(0);
    for (const Method* method = build.methods; method < build.methods_end; method++)
        append(methods, PyUnicode_FromString(method->name));
    auto unless_absent = [](bool present, PyObject* function) {
        return present ? function : (Py_XDECREF(function), Py_NewRef(Py_None));
    };
    PyObject* fields = Py_BuildValue(
        "{ss ss sN sN sN sN sN sN}", "instructions", build.instructions, "dtype", build.dtype,
        "runs", PyBool_FromLong(runs), "methods", methods,
        "offers", bound_to<list_offers>(capsule, "offers"),
        "plan", bound_to<make_plan>(capsule, "plan"),
        "matrices", unless_absent(build.matrices, bound_to<plan_batch>(capsule, "matrices")),
        "layer", unless_absent(build.layers, bound_to<layer_launch>(capsule, "layer")));
    Py_XDECREF(capsule);
    return fields;
}

PyObject* list_builds() {
    PyObject* list = PyList_New(0);
#define HAS __builtin_cpu_supports
#define BUILD_IN(name, runs) append(list, fields_of(name::BUILD, runs));
#include "builds.inc"
    return list;
}

PyObject* address(PyObject*, PyObject* array) {
    Reader reader;
    char* start;
    reader.read(array, start);
    return reader.failed ? nullptr : PyLong_FromVoidPtr(start);
}

int fill(PyObject* module) {
    PyObject* members = Py_BuildValue("{ss sz sL sN}", "DIGEST", DIGEST, "OPENMP",
                                      openmp_library(), "CORE_CACHE", CACHES.core, "BUILDS",
                                      list_builds());
    const int status = members ? PyDict_Update(PyModule_GetDict(module), members) : -1;
    Py_XDECREF(members);
    return status ? status : PyModule_AddFunctions(module, xla::functions);
}

PyMethodDef functions[] = {
    {"address", address, METH_O},
    {"run", (PyCFunction)(void (*)())run_launches, METH_FASTCALL},
    {}};
PyModuleDef_Slot slots[] = {
    {Py_mod_exec, reinterpret_cast<void*>(fill)},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {}};
PyModuleDef definition{PyModuleDef_HEAD_INIT, "_convtune", "convtune's compiled CPU kernels.", 0,
                       functions, slots};

}  // namespace

PyMODINIT_FUNC PyInit__convtune() { return PyModuleDef_Init(&definition); }
