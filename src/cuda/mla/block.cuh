// The warps of a dense MLA block, and the rows that it takes of each unit.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/mla/params.h"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {

inline constexpr int kValueWarps = 2 * kWarpgroupWarps;
inline constexpr int kBlockWarps = kValueWarps + kWarpgroupWarps;
inline constexpr int kValueThreads = kValueWarps * kWarpSize;
inline constexpr int kBlockThreads = kBlockWarps * kWarpSize;

inline constexpr unsigned kScoreWarpsBarrier = 0;
inline constexpr unsigned kQueriesRequestedBarrier = 1;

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

  // Asks L2 for the rows. Called by kWarps warps, whose lanes issue one after another.
  template <int kWarps>
  __device__ __forceinline__ void prefetch_queries(unsigned thread) const {
    using Prefetch = cute::SM90_BULK_COPY_G2S::PREFETCH;
    const core::MlaProblem& problem = params.problem;
    const int row = thread % kWarpSize * kWarps + thread / kWarpSize;
    if (row < kRows && is_live(row)) {
      Prefetch::copy(chunks(problem.q_latent, row), problem.cache.latent.width * 2);
      if (problem.cache.rope.width > 0) Prefetch::copy(chunks(problem.q_rope, row), problem.cache.rope.width * 2);
    }
    __syncwarp();
  }
};

}  // namespace latentia::gpu
