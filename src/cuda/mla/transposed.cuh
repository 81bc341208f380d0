// What the score warps share in the mainloops that have keys on wgmma's M side. Each warp has 16 of every 64 keys for
// every row, so they vote once a tile on whether a row's peak has to rise, and meet to agree on it if so.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include <cute/arch/copy_sm90.hpp>

#include "cuda/mla/block.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/key_tile.cuh"

namespace latentia::gpu {

inline constexpr int kQueryRowsAtOnce = kWarpgroupSize / kSlabChunks;

// 32 bytes of the warp's 16 keys, as four 8 x 8 matrices.
__device__ __forceinline__ uint4 read_matrices(const uint4& row) {
  uint4 words;
  cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<const cute::uint128_t&>(row), words.x, words.y, words.z, words.w);
  return words;
}

template <int kRows, int kLatentSlabs, int kQueryBytes = 2, int kKeyBlocks = 1>
class TransposedScoreWarps {
 public:
  using Scores = RowsOnN<kRows, kKeyBlocks>;

  struct Storage {
    Slab<kRows> queries[kLatentSlabs + 1];  // the rotary slab comes last
    float warp_peaks[kWarpgroupWarps][kRows];
  };

  __device__ __forceinline__ explicit TransposedScoreWarps(Storage& storage) : storage_(storage) {}

  // On return every score warp is done with the tile's keys.
  __device__ __forceinline__ static bool any(bool mine) { return warpgroup_any<kScoreVoteBarrier>(mine); }

  // Turns each warp's peaks into the rows'. The next tile's vote keeps warp_peaks until everyone has read them.
  __device__ __forceinline__ void meet(const float (&peaks)[Scores::kRows], float (&kept)[Scores::kStates]) {
    const unsigned thread = late_thread_index();
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      if (Scores::leads_row(thread)) storage_.warp_peaks[warp_in_group(thread)][Scores::row(thread, i)] = peaks[i];
    }
    cutlass::arch::NamedBarrier::sync(kWarpgroupSize, kScoreWarpsBarrier);
#pragma unroll
    for (int j = 0; j < Scores::kStates; ++j) {
      const auto of_warp = [&](int warp) { return storage_.warp_peaks[warp][Scores::state_row(thread, j)]; };
      kept[j] = fmaxf(fmaxf(of_warp(0), of_warp(1)), fmaxf(of_warp(2), of_warp(3)));
    }
  }

  // Stores 16 rows by 16 keys of weights, as rows of keys.
  __device__ __forceinline__ static void store_weights(auto& tile, int index, const uint4& pairs) {
    const int row = index * 16 % kRows + lane_index() / 16 * 8 + lane_index() % 8;
    uint4& chunk = tile.weight_chunk(row, index * 16 / kRows * 8 + warp_in_group() * 2 + lane_index() / 8 % 2);
    cute::SM90_U16x8_STSM_T::copy(pairs.x, pairs.y, pairs.z, pairs.w, reinterpret_cast<cute::uint128_t&>(chunk));
  }

 protected:
  // Warp w copies rows 4w to 4w + 3 of every 16. Each 16 are one group of cp.async.
  __device__ __forceinline__ void request_queries(auto rows) {
    const auto& problem = rows.params.problem;
    const unsigned thread = late_thread_index();
    const int chunk = thread % kSlabChunks;
    const auto latent_of = rows.placed(problem.q_latent);
    const auto rope_of = rows.placed(problem.q_rope);
    const int live_rows = rows.live_count();
#pragma unroll
    for (int first = 0; first < kRows; first += kQueryRowsAtOnce) {
      const int row = first + thread % kWarpgroupSize / kSlabChunks;
      const uint4* latent = reinterpret_cast<const uint4*>(latent_of(row)) + chunk;
#pragma unroll
      for (int slab = 0; slab < kLatentSlabs; ++slab) {
        copy_chunk_async(storage_.queries[slab].chunk(row, chunk), latent + slab * kSlabChunks, row < live_rows);
      }
      copy_chunk_async(storage_.queries[kLatentSlabs].chunk(row, chunk),
                       reinterpret_cast<const uint4*>(rope_of(row)) + chunk,
                       row < live_rows && chunk * (kChunkValues * 2 / kQueryBytes) < cache_of(problem).rope.width);
      cutlass::arch::cp_async_fence();
    }
  }

  Storage& storage_;
};

}  // namespace latentia::gpu
