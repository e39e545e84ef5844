// The one way to use threads. parallel.cpp says where they come from.
#pragma once

#include "base/index.h"

// Work that `count` numbers divide.
struct Job {
    void (*run)(void* body, Index number);
    void* body;
    Index count;
};

// Runs each number of a job once, on up to `pool` threads, of which the caller is one.
void run_on_threads(Job job, Index pool);

// The name of the OpenMP library whose threads are used, or null if they are convtune's own.
const char* openmp_library();

// Calls body(number) for each number below `count`. Thread t of the pool takes t, t + pool, ...
// No call may wait for another, since there may be fewer threads than were asked for.
template <class Body>
void parallel_for(Index count, Index pool, Body body) {
    auto run = [](void* body, Index number) { (*static_cast<Body*>(body))(number); };
    if (count > 1 && pool > 1) return run_on_threads({run, &body, count}, pool);
    for (Index number = 0; number < count; number++) run(&body, number);
}

// Runs `lead` on the caller, while the pool's other threads stand by for the jobs that it starts.
void lead_team(void (*lead)(void* body), void* body, Index pool);

// Calls body(). All of its calls of `parallel_for` share one start of the threads.
template <class Body>
void with_team(Index pool, Body body) {
    lead_team([](void* body) { (*static_cast<Body*>(body))(); }, &body, pool);
}
