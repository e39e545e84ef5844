// On Linux the threads are those of libgomp, which PyTorch and oneDNN use too. An idle pool spins
// for a while, so two pools would slow each other from one layer to the next. libgomp is opened at
// run time: a wheel would otherwise have to bring a private copy, with a pool of its own.
//
// Elsewhere, and without libgomp, a small pool of our own serves. It also stands in while two of
// libgomp's threads share a core: each would spin through its turn there, waiting for the other.
#include "base/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <ctime>
#include <new>

#include "base/other_pool.h"

#if defined __linux__ && !defined OWN_THREADS
#include <dlfcn.h>
#endif

namespace {

void run_share(const Job& job, Index thread, Index threads) {
    for (Index number = thread; number < job.count; number += threads) job.run(job.body, number);
}

struct OpenMp {
    const char* library = nullptr;
    void (*parallel)(void (*member)(void*), void* data, unsigned threads, unsigned flags);
    int (*thread)(), (*threads)();
    Index cores = 0;  // libgomp hardly spins in a pool that has more threads than this

    OpenMp() {
#if defined __linux__ && !defined OWN_THREADS
        void* handle = dlopen("libgomp.so.1", RTLD_NOW);  // a copy that is loaded already, if any
        if (!handle) return;
        parallel = reinterpret_cast<decltype(parallel)>(dlsym(handle, "GOMP_parallel"));
        thread = reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_thread_num"));
        threads = reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_num_threads"));
        const auto count_cores = reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_num_procs"));
        if (!parallel || !thread || !threads || !count_cores) return;
        library = "libgomp.so.1", cores = count_cores();
#endif
    }
};

const OpenMp OPENMP;

// Looks a few times, and from then on lets any other thread of this core run between two looks.
template <class Condition>
void wait_until(Condition holds) {
    for (Index look = 0; !holds(); look++)
        if (look > 2000) sched_yield();
}

// A thread that helps another. The caller offers it a share of each job, and takes the share back
// if the helper has not begun by the time that the caller is done with its own.
class Helper {
  public:
    Helper* next = nullptr;

    // Returns null if the system grants no thread.
    static Helper* start() {
        auto* helper = static_cast<Helper*>(std::malloc(sizeof(Helper)));
        if (!helper) return nullptr;
        new (helper) Helper;
        pthread_t thread;
        if (pthread_create(&thread, nullptr, serve, helper)) return std::free(helper), nullptr;
        return pthread_detach(thread), helper;
    }

    void offer(const Job& whole, Index own, Index all) {
        job = &whole, thread = own, threads = all;
        pthread_mutex_lock(&lock);
        state = OFFERED;
        pthread_cond_signal(&wake);
        pthread_mutex_unlock(&lock);
    }

    void finish() {
        run_if_offered();
        wait_until([&] { return state == IDLE; });
    }

    // Makes the calling thread this helper.
    void serve_until(const std::atomic<bool>& done) {
        for (; !done; run_if_offered()) wait_until([&] { return state == OFFERED || done; });
    }

  private:
    enum State { IDLE, OFFERED, RUNNING };
    static constexpr int LOOKS = 2000;  // for the next job before it sleeps: about a millisecond

    std::atomic<State> state{IDLE};
    const Job* job;
    Index thread, threads;
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

    void run_if_offered() {
        State expected = OFFERED;
        if (!state.compare_exchange_strong(expected, RUNNING)) return;
        run_share(*job, thread, threads);
        state = IDLE;
    }

    void await_offer() {
        for (int look = 0; look < LOOKS; look++, sched_yield())
            if (state == OFFERED) return;
        pthread_mutex_lock(&lock);
        if (state != OFFERED) pthread_cond_wait(&wake, &lock);
        pthread_mutex_unlock(&lock);
    }

    static void* serve(void* own) {
        for (Helper* helper = static_cast<Helper*>(own);; helper->run_if_offered())
            helper->await_offer();
    }
};

// One caller at a time has the helpers. Another does its job alone, as the cores are busy anyway.
std::atomic<bool> helpers_taken;
Helper* helpers;

#ifndef _WIN32
// A forked child has none of its parent's threads.
[[maybe_unused]] const int FORGETS_HELPERS =
    pthread_atfork(nullptr, nullptr, [] { helpers = nullptr, helpers_taken = false; });
#endif

void run_beside(Helper* first, Index threads, const Job& job) {
    auto each_helper = [&](auto visit) {
        Helper* helper = first;
        for (Index thread = 1; thread < threads; thread++, helper = helper->next)
            visit(*helper, thread);
    };
    each_helper([&](Helper& helper, Index thread) { helper.offer(job, thread, threads); });
    run_share(job, 0, threads);
    each_helper([](Helper& helper, Index) { helper.finish(); });
}

void run_on_own_pool(const Job& job, Index wanted) {
    if (helpers_taken.exchange(true)) return run_share(job, 0, 1);
    Index threads = 1;
    for (Helper** place = &helpers; threads < wanted; place = &(*place)->next, threads++)
        if (!*place && !(*place = Helper::start())) break;
    run_beside(helpers, threads, job);
    helpers_taken = false;
}

thread_local OtherPool other_pool;

// Whether libgomp's threads have been sharing a core.
class Crowding {
  public:
    // Once may be chance: a thread that wakes often starts on the core of the one that woke it.
    bool lasts() const { return regions >= 3 && now() < until; }

    void note(bool crowded) {
        if (crowded) regions++, until = now() + 0.25;
        else if (regions) regions = 0;
    }

  private:
    std::atomic<Index> regions;  // in a row
    std::atomic<double> until;

    static double now() {
        timespec time;
        clock_gettime(CLOCK_MONOTONIC, &time);
        return time.tv_sec + 1e-9 * time.tv_nsec;
    }
} crowding;

bool uses_openmp() { return OPENMP.library && !crowding.lasts(); }

int current_core() {
#ifdef __linux__
    return sched_getcpu();
#else
    return -1;
#endif
}

// Calls member(thread, threads) on each thread of an OpenMP region.
template <class Member>
void in_region(Index pool, Member member) {
    const int leader = current_core();
    std::atomic<bool> crowded{false};
    auto each = [&] {
        const Index thread = OPENMP.thread();
        if (thread > 0 && leader >= 0 && current_core() == leader) crowded = true;
        member(thread, OPENMP.threads());
    };
    // Ask for the whole pool, since libgomp ends the threads that a team leaves out.
    OPENMP.parallel([](void* own) { (*static_cast<decltype(each)*>(own))(); }, &each, pool, 0);
    crowding.note(crowded && pool <= OPENMP.cores);
}

// The helpers that stand by for this thread, inside `lead_team`.
thread_local struct {
    Helper* first;
    Index threads;
} team;

}  // namespace

void use_pool(OtherPool pool) { other_pool = pool; }

const char* openmp_library() { return OPENMP.library; }

void run_on_threads(Job job, Index pool) {
    if (other_pool.run) return other_pool.run(other_pool.owner, job, min(job.count, pool));
    if (team.threads) return run_beside(team.first, min({job.count, pool, team.threads}), job);
    if (!uses_openmp()) return run_on_own_pool(job, min(job.count, pool));
    in_region(pool, [&](Index thread, Index threads) { run_share(job, thread, threads); });
}

void lead_team(void (*lead)(void*), void* body, Index pool) {
    const bool is_useful = pool > 1 && uses_openmp();
    auto* members = is_useful ? static_cast<Helper*>(std::malloc(pool * sizeof(Helper))) : nullptr;
    if (!members) return lead(body);
    for (Index at = 0; at < pool; at++) (new (members + at) Helper)->next = members + at + 1;
    std::atomic<bool> done{false};
    in_region(pool, [&](Index thread, Index threads) {
        if (thread > 0) return members[thread].serve_until(done);
        team = {members + 1, threads};
        lead(body);
        team = {}, done = true;
    });
    std::free(members);
}
