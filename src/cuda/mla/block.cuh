// The warps of a dense MLA block, and the rows that it takes of each unit.
#pragma once

#include "cuda/mla/params.h"
#include "cuda/tile/threads.cuh"

#ifdef TRACE  // KNOB
#define TRACE_MARK(i) do { if (threadIdx.x % 128 == 0 && blockIdx.x == 0 && blockIdx.y == 1 && (i) < 1024) params.trace[(threadIdx.x / 128) * 1024 + (i)] = clock64(); } while (0)  // KNOB
#define TRACE_TIME(i) do { if (threadIdx.x == 0 && blockIdx.x == 0) { long long t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); params.trace[4096 + blockIdx.y * 8 + (i)] = t; } } while (0)  // KNOB
#else  // KNOB
#define TRACE_MARK(i)  // KNOB
#define TRACE_TIME(i)  // KNOB
#endif  // KNOB

namespace latentia::gpu {

inline constexpr int kValueWarps = 2 * kWarpgroupWarps;
inline constexpr int kBlockWarps = kValueWarps + kWarpgroupWarps;
inline constexpr int kValueThreads = kValueWarps * kWarpSize;
inline constexpr int kBlockThreads = kBlockWarps * kWarpSize;

inline constexpr unsigned kScoreWarpsBarrier = 0;

__device__ __forceinline__ int team_index() { return blockIdx.y; }

// This block's kRows rows of a unit. Those past the unit's end compute on zeros and are never results.
template <int kRows>
struct BlockRows {
  const MlaParams& params;
  const core::Unit& unit;

  __device__ __forceinline__ static int in_unit(int row) { return blockIdx.x * kRows + row; }
  __device__ __forceinline__ int in_request(int row) const { return unit.rows.begin + in_unit(row); }
  __device__ __forceinline__ bool is_live(int row) const { return in_request(row) < unit.rows.end; }
  __device__ __forceinline__ int query(int row) const { return params.schedule.heads.quotient(in_request(row)); }

  __device__ __forceinline__ const uint4* chunks(const core::Rows& tensor, int row) const {
    const int head = params.schedule.heads.remainder(in_request(row));
    return reinterpret_cast<const uint4*>(tensor.at(unit.request_index, unit.request.first_token + query(row), head));
  }

  // Asks L2 for the rows. Called by kThreads threads, which take a line at a time.
  template <int kThreads>
  __device__ __forceinline__ void prefetch_queries(unsigned thread) const {
    constexpr int kLineChunks = 8;
    constexpr int kThreadsPerRow = kThreads / kRows;
    const core::MlaProblem& problem = params.problem;
    const int row = thread / kThreadsPerRow;
    if (!is_live(row)) return;
    const auto prefetch = [&](const core::Rows& tensor, int width) {
      const uint4* first = chunks(tensor, row);
#pragma unroll 1
      for (int chunk = thread % kThreadsPerRow * kLineChunks; chunk * 8 < width; chunk += kThreadsPerRow * kLineChunks) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(first + chunk));
      }
    };
    prefetch(problem.q_latent, problem.cache.latent.width);
    prefetch(problem.q_rope, problem.cache.rope.width);
  }
};

}  // namespace latentia::gpu
