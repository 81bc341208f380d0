// The warps of an MLA block, and the rows that it takes of each unit.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>
#include <type_traits>

#include "cuda/merge/cut_finder.cuh"
#include "cuda/mla/params.h"
#include "cuda/tile/online_softmax.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {

inline constexpr int kValueWarps = 2 * kWarpgroupWarps;
inline constexpr int kFirstLoaderWarp = kValueWarps + kWarpgroupWarps;
inline constexpr int kValueThreads = kValueWarps * kWarpSize;

// CUTLASS numbers its named barriers from 8, and __syncthreads is 0.
inline constexpr int kScoreVoteBarrier = 1;
inline constexpr unsigned kScoreWarpsBarrier = 0;
inline constexpr unsigned kQueriesRequestedBarrier = 1;

// A warp's place among those that load keys. It is past them all for any other warp.
template <class Config>
__device__ __forceinline__ unsigned loader_index() {
  return warp_index() - (Config::kValue.has_loaders() ? kFirstLoaderWarp : 0);
}

// This block's kRows rows of a unit. Those past the unit's end compute on zeros and are never results.
template <class Params, int kRows>
struct BlockRows {
  static constexpr int kCount = kRows;
  static constexpr bool kIsOneToken = std::is_same_v<Params, SparseMlaParams>;

  const Params& params;
  const core::Unit& unit;

  __device__ __forceinline__ static int in_unit(int row) { return blockIdx.x * kRows + row; }
  __device__ __forceinline__ int in_request(int row) const { return unit.rows.begin + in_unit(row); }
  __device__ __forceinline__ int live_count() const { return unit.rows.end - in_request(0); }
  __device__ __forceinline__ bool is_live(int row) const { return row < live_count(); }

  __device__ __forceinline__ int query(int row) const {
    return kIsOneToken ? 0 : params.schedule.heads.quotient(in_request(row));
  }
  // It is a real head even for a row that is not live.
  __device__ __forceinline__ int head(int row) const {
    return kIsOneToken ? min(in_request(row), params.schedule.heads.value() - 1)
                       : params.schedule.heads.remainder(in_request(row));
  }

  // A function from a row to its address. The unit is in shared memory, so this reads it once for all of them.
  __device__ __forceinline__ auto placed(const core::Rows& tensor) const {
    std::byte* first = tensor.at(unit.request_index, unit.request.first_token, kIsOneToken ? in_request(0) : 0);
    return [&tensor, &heads = params.schedule.heads, first, first_row = in_request(0)](unsigned row) {
      if constexpr (kIsOneToken) return first + row * tensor.head_stride;
      return first + heads.quotient(first_row + row) * tensor.token_stride +
             heads.remainder(first_row + row) * tensor.head_stride;
    };
  }

  __device__ __forceinline__ const uint4* chunks(const core::Rows& tensor, int row) const {
    return reinterpret_cast<const uint4*>(placed(tensor)(row));
  }

  // Asks L2 for the rows. Called by kWarps warps, whose lanes issue one after another.
  template <int kWarps>
  __device__ __forceinline__ void prefetch_queries(unsigned thread) const {
    using Prefetch = cute::SM90_BULK_COPY_G2S::PREFETCH;
    const core::PagedCache& cache = cache_of(params.problem);
    const int bytes = query_bytes(params.problem);
    const int row = thread % kWarpSize * kWarps + thread / kWarpSize;
    if (row < kRows && is_live(row)) {
      Prefetch::copy(chunks(params.problem.q_latent, row), cache.latent.width * bytes);
      if (cache.rope.width > 0) Prefetch::copy(chunks(params.problem.q_rope, row), cache.rope.width * bytes);
    }
    __syncwarp();
  }
};

}  // namespace latentia::gpu
