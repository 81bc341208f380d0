// How work is spread over OpenMP's threads.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

namespace latentia::cpu {

// A thread is worth waking only for some tens of microseconds of work: `work_per_thread`, in the caller's unit.
inline int threads_for(std::int64_t work, std::int64_t work_per_thread, int available) {
  return static_cast<int>(std::clamp<std::int64_t>(work / work_per_thread, 1, available));
}

inline int threads_to_move(std::int64_t bytes) {
  constexpr std::int64_t kBytesPerThread = 256 << 10;
  return threads_for(bytes, kBytesPerThread, omp_get_max_threads());
}

// Calls task(index, thread) for every index below count, each on the first thread to be free. It must not throw.
template <class Task>
void parallel_for(std::int64_t count, int threads, Task task) {
  if (threads == 1 || count <= 1) {
    for (std::int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (std::int64_t index = 0; index < count; ++index) task(index, omp_get_thread_num());
}

}  // namespace latentia::cpu
