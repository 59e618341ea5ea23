// The scratch allocator and the OpenMP task loop.
#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

namespace splice {
namespace {

constexpr Index kLineFloats = 16;

// A cache-line-aligned allocation that only grows, so that a steady workload stops allocating.
class Buffer {
 public:
  ~Buffer() { std::free(data_); }

  // Returns memory for `num_floats`. Growing it discards the contents.
  float* reserve(Index num_floats) {
    if (num_floats > capacity_) {
      const Index capacity = round_up(num_floats, kLineFloats);
      std::free(data_);
      data_ = static_cast<float*>(
          std::aligned_alloc(kLineFloats * sizeof(float), capacity * sizeof(float)));
      capacity_ = data_ ? capacity : 0;
      if (!data_) throw std::bad_alloc();
    }
    return data_;
  }

 private:
  float* data_ = nullptr;
  Index capacity_ = 0;
};

}  // namespace

float* get_shared_scratch(Index num_floats) {
  thread_local Buffer buffer;
  return buffer.reserve(num_floats);
}

void run_tasks(int num_threads, Index num_tasks, Index scratch_floats, TaskFunction function,
               const void* context) {
  if (num_tasks <= 0) return;
  const int num_workers = static_cast<int>(std::min<Index>(num_threads, num_tasks));
  const Index stride = round_up(scratch_floats, kLineFloats);
  // The caller allocates for all workers, because an exception cannot leave a parallel region.
  thread_local Buffer buffer;
  float* const scratch = buffer.reserve(stride * num_workers);
  if (num_workers == 1) {
    for (Index task = 0; task < num_tasks; ++task) function(context, task, scratch);
    return;
  }

  // Workers take their ids from a counter: with two OpenMP runtimes loaded (clang's and
  // torch's), omp_get_thread_num could bind to the wrong one.
  std::atomic<Index> next_worker{0}, next_task{0};
  // Always the full team, since libgomp destroys and recreates threads when the team size changes.
#pragma omp parallel num_threads(num_threads)
  {
    const Index worker = next_worker++;
    if (worker < num_workers) {
      for (Index task = next_task++; task < num_tasks; task = next_task++) {
        function(context, task, scratch + worker * stride);
      }
    }
  }
}

}  // namespace splice
