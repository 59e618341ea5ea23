// Parallel loops and scratch memory.
#pragma once

#include "problems.h"

namespace splice {

// Returns memory for all workers of one call, valid until the calling thread's next request. Like
// per-worker scratch it is uninitialised and aligned to a cache line. Throws std::bad_alloc.
float* get_shared_scratch(Index num_floats);

// Returns 1 if `work`, roughly a number of multiply-adds, is too small to repay the microseconds
// that waking the OpenMP team costs. Otherwise returns `num_threads`.
inline int limit_threads(Index work, int num_threads) { return work < 65536 ? 1 : num_threads; }

// The type-erased form of for_each_task.
using TaskFunction = void (*)(const void* context, Index task, float* scratch);
void run_tasks(int num_threads, Index num_tasks, Index scratch_floats, TaskFunction,
               const void* context);

// Calls body(task, scratch) once per task, with dynamic scheduling and per-worker scratch.
template <class Body>
void for_each_task(int num_threads, Index num_tasks, Index scratch_floats, const Body& body) {
  const TaskFunction call = [](const void* context, Index task, float* scratch) {
    (*static_cast<const Body*>(context))(task, scratch);
  };
  run_tasks(num_threads, num_tasks, scratch_floats, call, &body);
}

// Calls body(begin, end, scratch) on one contiguous range of [0, count) per thread.
template <class Body>
void for_each_range(int num_threads, Index count, Index scratch_floats, const Body& body) {
  const Index num_ranges = count < num_threads ? count : num_threads;
  for_each_task(num_threads, num_ranges, scratch_floats, [&](Index range, float* scratch) {
    body(count * range / num_ranges, count * (range + 1) / num_ranges, scratch);
  });
}

}  // namespace splice
