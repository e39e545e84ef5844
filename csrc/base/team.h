// Sharing numbered items of work among a task's threads.
#pragma once

#include "base/arena.h"
#include "base/parallel.h"

// Items of work that any thread may take. Each queue has a cache line of its own.
struct alignas(64) Queue {
    Range items;
    Index taken = 0;

    bool take(Index& item) {
        if (__atomic_load_n(&taken, __ATOMIC_RELAXED) >= items.count) return false;
        Index number = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED);
        item = items.first + number;
        return number < items.count;
    }
};

// A Worker is one thread's buffers. It is made from its owner and an arena.
template <class Worker>
class Team {
  public:
    template <class Owner>
    void reserve(const Owner& owner, const Plan& plan, Arena& memory) {
        Arena sample{nullptr};
        Worker measured(owner, sample);
        thread_bytes = sample.used, size = plan.threads(), pool = plan.pool;
        buffers = memory.take<char>(thread_bytes, size);
        queues = memory.take<Queue>(size);
    }

    // Each thread starts on its own run of the items, so that data stays in its cache from call to
    // call. Then it takes items from the other threads' runs. No result depends on who took what.
    template <class Owner, class Work>
    void share_out(const Owner& owner, Index items, Work work) const {
        int team = min(size, items);
        for (int thread = 0; thread < team; thread++) queues[thread] = {share(items, team, thread)};
        auto serve = [&](int thread) {
            // A network's layers share a workspace, so another core may have used these buffers
            // last. No other core has used this stack.
            alignas(64) char stack[8192];
            Arena arena{buffers + thread * thread_bytes, 0, stack, sizeof stack};
            Worker worker(owner, arena);
            for (int turn = 0; turn < team; turn++) {
                Queue& queue = queues[(thread + turn) % team];
                for (Index item; queue.take(item);) work(worker, item);
            }
        };
        parallel_for(team, pool, serve);
    }

  private:
    Index thread_bytes, size, pool;
    char* buffers;
    Queue* queues;
};
