// The handlers that XLA calls for a convolution of convtune.jax. convtune/jax/calls.py is their
// other half.
//
// A call's one attribute is its *key*, a text that names the problem. A handler on the CPU looks
// the key up and runs the compiled plan, without the GIL. Every other call goes to Python.
#pragma once

#include "python/values.h"

#include <pthread.h>
#include <sched.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include <atomic>
#include <new>

#include "base/other_pool.h"
#include "base/plan.h"

namespace xla {

// The parts that we use of the C interface of XLA's FFI, version 0. Later minor versions only add
// fields at the end. tests/jax/as_gpu.cpp compares each offset with the installed jaxlib's.

struct Extension {
    size_t size;
    int kind;
    Extension* next;
    struct Metadata* metadata;  // if XLA only asks what the handler is
};
constexpr int ASKS_FOR_METADATA = 1;

// The start of most structures.
template <class Whole>
struct Head {
    size_t size = sizeof(Whole);
    Extension* extension = nullptr;
};

struct Version {
    Head<Version> head;
    int major, minor;
};

struct Metadata {
    size_t size;
    Version version;
    unsigned traits;
};

struct Buffer {
    Head<Buffer> head;
    int dtype;
    void* data;
};

struct Buffers {
    Head<Buffers> head;
    Index count;
    int* kinds;
    Buffer** items;
};

struct Text {
    const char* start;
    size_t length;
};

struct Attributes {
    Head<Attributes> head;
    Index count;
    int* kinds;
    Text **names, **values;
};

struct Complaint {
    Head<Complaint> head;
    const char* message;
    int code;
};
constexpr int UNKNOWN_ERROR = 2, OUT_OF_MEMORY = 8;

// The arguments of a function that takes an error or a call's context, and one or two more.
template <class First, class Second = void*>
struct Request {
    Head<Request> head;
    void* subject;
    First first;
    Second second;
};

using Error = void*;  // null stands for success
using Work = void (*)(void*);

struct Api {
    Head<Api> head;
    Version version;
    void* internal;
    Error (*new_error)(Complaint*);
    void* unused_1;
    void (*drop_error)(Request<void*>*);
    void* unused_2;
    Error (*stream)(Request<void*>*);
    void* unused_3[6];
    Error (*schedule)(Request<Work>*);
    void* unused_4[5];
    Error (*device)(Request<int>*);
};

struct Call {
    Head<Call> head;
    const Api* api;
    void* context;
    int stage;
    Buffers operands, results;
    Attributes attributes;
};

inline Error error(const Call& call, const char* message, int code = UNKNOWN_ERROR) {
    Complaint complaint{{}, message, code};
    return call.api->new_error(&complaint);
}

// Answers XLA's question about the handler, if the call is no more than that.
inline bool describes_itself(const Call& call) {
    const Extension* extension = call.head.extension;
    if (!extension || extension->kind != ASKS_FOR_METADATA) return false;
    extension->metadata->version = {{}, 0, call.api->version.minor};
    extension->metadata->traits = 0;  // so XLA never records the call in a CUDA graph
    return true;
}

// A job on XLA's threads. OpenMP would start a team for each of XLA's threads, and idle teams spin.
// The caller waits only for numbers that have begun, so the last thread to come frees this object.
struct SharedJob {
    const Job job;
    std::atomic<Index> users, next{0}, done{0};

    void work() {
        for (Index number; (number = next++) < job.count; done++) job.run(job.body, number);
    }

    void leave() {
        if (!--users) std::free(this);
    }

    static void help(void* shared) {
        static_cast<SharedJob*>(shared)->work();
        static_cast<SharedJob*>(shared)->leave();
    }

    static void run(const void* owner, const Job& job, Index threads) {
        const Call& call = *static_cast<const Call*>(owner);
        void* memory = std::malloc(sizeof(SharedJob));
        if (!memory) return SharedJob{job, {1}}.work();
        auto* shared = new (memory) SharedJob{job, {threads}};
        for (Index helper = 1; helper < threads; helper++) {
            Request<Work> request{{}, call.context, help, shared};
            Request<void*> refusal{{}, call.api->schedule(&request)};
            if (refusal.subject) call.api->drop_error(&refusal), shared->users--;
        }
        shared->work();
        while (shared->done < job.count) sched_yield();
        shared->leave();
    }
};

// The plans by their keys. A call runs a copy, so the table may change meanwhile.
class Plans {
  public:
    struct Entry {
        Plan plan;
        bool tuned;
        Entry* next;
        size_t length;  // of the key, which follows the entry
    };

    // Hides any earlier plan with this key.
    bool add(Text key, const Plan& plan, bool tuned) {
        auto* entry = static_cast<Entry*>(std::malloc(sizeof(Entry) + key.length));
        if (!entry) return false;
        std::memcpy(entry + 1, key.start, key.length);
        Entry*& first = list_of(key);
        pthread_mutex_lock(&lock);
        first = new (entry) Entry{plan, tuned, first, key.length};
        pthread_mutex_unlock(&lock);
        return true;
    }

    bool find(Text key, Entry& found) {
        Entry*& first = list_of(key);
        pthread_mutex_lock(&lock);
        const Entry* entry = first;
        while (entry && !has_key(*entry, key)) entry = entry->next;
        if (entry) found = *entry;
        pthread_mutex_unlock(&lock);
        return entry;
    }

    void clear() {
        pthread_mutex_lock(&lock);
        for (Entry*& first : lists)
            while (Entry* entry = first) first = entry->next, std::free(entry);
        pthread_mutex_unlock(&lock);
    }

  private:
    static constexpr size_t LISTS = 1024;
    Entry* lists[LISTS] = {};
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

    Entry*& list_of(Text key) {
        size_t hash = 0;
        for (size_t at = 0; at < key.length; at++) hash = hash * 31 + key.start[at];
        return lists[hash % LISTS];
    }

    static bool has_key(const Entry& entry, Text key) {
        return entry.length == key.length && !std::memcmp(&entry + 1, key.start, key.length);
    }
};

inline Plans plans;
inline std::atomic<Index> calls[2];        // that ran a plan of the table: untuned, and tuned
inline std::atomic<PyObject*> answer;      // `answer` of calls.py, or null once Python is exiting
inline std::atomic<Index> calls_in_python;

#ifndef _WIN32
// In a forked child, none of XLA's threads is there to release the table or to leave Python.
[[maybe_unused]] inline const int STARTS_ANEW =
    pthread_atfork(nullptr, nullptr, [] { new (&plans) Plans, calls_in_python = 0; });
#endif

// Returns Python's exception as an error of XLA's, and clears it. A Ctrl-C comes again, as itself.
inline Error python_error(const Call& call) {
    PyObject *kind, *value, *traceback;
    PyErr_Fetch(&kind, &value, &traceback);
    PyErr_NormalizeException(&kind, &value, &traceback);
    PyObject* text = PyObject_Repr(value);
    const char* message = text ? PyUnicode_AsUTF8AndSize(text, nullptr) : nullptr;
    const Error made = error(call, message ? message : "convtune could not run a convolution");
    PyErr_Clear();
    if (PyErr_GivenExceptionMatches(kind, PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    for (PyObject* object : {kind, value, traceback, text}) Py_XDECREF(object);
    return made;
}

// Python either writes the result and sets `written`, or adds a plan to the table. The device of
// the CPU is -1.
inline Error ask_python(const Call& call, int device, void* stream, bool& written) {
    calls_in_python++;
    PyObject* function = answer;
    if (!function) return calls_in_python--, error(call, "Python is exiting");
    const PyGILState_STATE state = PyGILState_Ensure();
    // A second, lasting hold keeps the thread's Python state, and with it its cuDNN handle.
    static thread_local bool lasts;
    if (!lasts) PyGILState_Ensure(), lasts = true;
    const Text key = *call.attributes.values[0];
    auto address = [](Buffer* buffer) { return PyLong_FromVoidPtr(buffer->data); };
    PyObject* result = PyObject_CallFunction(
        function, "s#(NNN)iN", key.start, Py_ssize_t(key.length), address(call.operands.items[0]),
        address(call.operands.items[1]), address(call.results.items[0]), device,
        PyLong_FromVoidPtr(stream));
    const Error failure = result ? nullptr : python_error(call);
    written = result == Py_True;
    Py_XDECREF(result);
    PyGILState_Release(state);
    calls_in_python--;
    return failure;
}

// A large block is mapped anew for each call. In small pages, touching it can take as long as the
// convolution. NumPy gives the same advice, so a search has timed the plan with it.
inline void prefer_huge_pages([[maybe_unused]] char* memory, [[maybe_unused]] size_t size) {
#ifdef MADV_HUGEPAGE
    constexpr size_t HUGE_PAGE = 2 << 20;
    const size_t skipped = -reinterpret_cast<size_t>(memory) % HUGE_PAGE;
    if (size >= 2 * HUGE_PAGE) madvise(memory + skipped, size - skipped, MADV_HUGEPAGE);
#endif
}

inline Error run_plan(const Call& call, const Plan& plan) {
    constexpr size_t LINE = 64;
    char* memory = static_cast<char*>(std::malloc(plan.workspace + LINE));
    if (!memory) return error(call, "cpu has no room for convtune's workspace", OUT_OF_MEMORY);
    prefer_huge_pages(memory, plan.workspace);
    Arguments arguments{call.operands.items[0]->data, call.operands.items[1]->data,
                        call.results.items[0]->data};
    arguments.alpha = 1;
    arguments.workspace = memory + -reinterpret_cast<size_t>(memory) % LINE;
    use_pool({SharedJob::run, &call});
    plan.method->run(plan, arguments);
    use_pool({});
    std::free(memory);
    return nullptr;
}

inline Error on_cpu(Call* call) {
    if (describes_itself(*call)) return nullptr;
    Plans::Entry found;
    while (!plans.find(*call->attributes.values[0], found)) {
        bool written = false;
        const Error failure = ask_python(*call, -1, nullptr, written);
        if (failure || written) return failure;
    }
    calls[found.tuned]++;
    return run_plan(*call, found.plan);
}

inline Error on_gpu(Call* call) {
    if (describes_itself(*call)) return nullptr;
    Request<void*> stream{{}, call->context};
    Request<int> device{{}, call->context};
    bool written;
    if (const Error failure = call->api->stream(&stream)) return failure;
    if (const Error failure = call->api->device(&device)) return failure;
    return ask_python(*call, device.first, stream.first, written);
}

// Takes the function that answers for Python, and returns the handlers by platform.
inline PyObject* open(PyObject*, PyObject* function) {
    answer = Py_NewRef(function);  // never released, since a thread may be about to call it
    auto wrap = [](Error (*handler)(Call*)) {
        return PyCapsule_New(reinterpret_cast<void*>(handler), nullptr, nullptr);
    };
    return Py_BuildValue("{sN sN}", "cpu", wrap(on_cpu), "CUDA", wrap(on_gpu));
}

// Waits for the calls that are in Python, and lets no more in. An exiting Python would end their
// threads in the midst of XLA's code.
inline PyObject* close(PyObject*, PyObject*) {
    answer = nullptr;
    without_gil([] {
        for (const timespec pause{0, 1000000}; calls_in_python;) nanosleep(&pause, nullptr);
    });
    Py_RETURN_NONE;
}

inline PyObject* add_plan(PyObject*, PyObject* given) {
    const char* key;
    Py_ssize_t length;
    PyObject* capsule;
    int tuned;
    if (!PyArg_ParseTuple(given, "s#O!p", &key, &length, &PyCapsule_Type, &capsule, &tuned))
        return nullptr;
    if (!plans.add({key, size_t(length)}, inside<Plan>(capsule), tuned)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

inline PyObject* drop_plans(PyObject*, PyObject*) {
    plans.clear();
    Py_RETURN_NONE;
}

inline PyObject* hits_and_misses(PyObject*, PyObject*) {
    return Py_BuildValue("LL", Index(calls[true]), Index(calls[false]));
}

inline PyMethodDef functions[] = {{"xla_open", open, METH_O},
                                  {"xla_close", close, METH_NOARGS},
                                  {"xla_add_plan", add_plan, METH_VARARGS},
                                  {"xla_drop_plans", drop_plans, METH_NOARGS},
                                  {"xla_hits_and_misses", hits_and_misses, METH_NOARGS},
                                  {}};

}  // namespace xla
