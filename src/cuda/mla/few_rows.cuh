// The mainloop for up to 32 query rows. Both products are transposed, with keys or channels on wgmma's 64-wide M side
// and the rows on its N side, so that no row is padding:
//
//   scores^T [64 keys x rows]      = K [keys x 576] * Q^T
//   output^T [64 channels x rows] += V^T [channels x keys] * P^T, for each slab of channels
//
// A row's scores are then spread over all four score warps, which meet once a tile to agree on its peak.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/mla/block.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/key_tile.cuh"

namespace latentia::gpu {

template <class ElementType, int kLatent, int kRows>
struct FewRows {
  using Element = ElementType;
  using Tile = KeyTile<64, kLatent, kRows>;
  using Scores = RowsOnN<kRows, 1>;
  using Sums = RowsOnN<kRows, Tile::kSlabs / 2>;

  // Memory is the limit: the tensor cores are mostly idle, and every warp has registers to spare.
  static constexpr bool kTensorBound = false;
  static constexpr int kHeadroom = 0;

  struct Storage {
    Slab<kRows> queries[Tile::kSlabs + 1];  // the rotary slab comes last
    float warp_peaks[2][kWarpgroupWarps][kRows];
  };

  class ScoreWarps {
   public:
    __device__ __forceinline__ explicit ScoreWarps(Storage& storage) : storage_(storage) {}

    template <class Callback>
    __device__ __forceinline__ void load_queries(BlockRows<kRows> rows, Callback requested) {
      const core::MlaProblem& problem = rows.params.problem;
      const unsigned thread = late_thread_index();
      const int chunk = thread % kSlabChunks;
#pragma unroll
      for (int first = 0; first < kRows; first += kWarpgroupSize / kSlabChunks) {
        const int row = first + thread % kWarpgroupSize / kSlabChunks;
        const uint4* latent = rows.chunks(problem.q_latent, row) + chunk;
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; ++slab) {
          copy_chunk_async(storage_.queries[slab].chunk(row, chunk), latent + slab * kSlabChunks, rows.is_live(row));
        }
        copy_chunk_async(storage_.queries[Tile::kSlabs].chunk(row, chunk), rows.chunks(problem.q_rope, row) + chunk,
                         rows.is_live(row) && chunk * kChunkValues < problem.cache.rope.width);
      }
      cutlass::arch::cp_async_fence();
      requested();
      cutlass::arch::cp_async_wait<0>();
      cutlass::arch::fence_view_async_shared();
      cutlass::arch::NamedBarrier::sync(kWarpgroupSize, kScoreWarpsBarrier);
    }

    template <class Queued, class Issued>
    __device__ __forceinline__ void multiply(const Tile& tile, Scores& scores, Queued /*unused*/, Issued /*unused*/) {
      constexpr int kLatentSteps = Tile::kSlabs * kSlabSteps;
      const SharedOperand latent = tile.latent_operand();
      const SharedOperand rope(tile.rope);
      const SharedOperand queries(storage_.queries[0]);
      begin_products(scores.values);
#pragma unroll
      for (int step = 0; step < kLatentSteps + kSlabSteps; ++step) {
        const std::uint64_t keys =
            step < kLatentSteps ? latent.slab_step(step, sizeof(Atom)) : rope.slab_step(step - kLatentSteps);
        Wgmma<Element, kRows>::multiply(scores.values, keys, queries.slab_step(step, sizeof(Slab<kRows>)), step > 0);
      }
      await_products(scores.values);
    }

    // Turns each warp's peaks into the rows'. On return every score warp is done with the tile's keys.
    __device__ __forceinline__ void meet(float (&peaks)[Scores::kRows]) {
      auto& warp_peaks = storage_.warp_peaks[parity_ ^= 1];
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) {
        if (Scores::leads_row(threadIdx.x)) warp_peaks[warp_in_group()][Scores::row(threadIdx.x, i)] = peaks[i];
      }
      cutlass::arch::NamedBarrier::sync(kWarpgroupSize, kScoreWarpsBarrier);
#pragma unroll
      for (int i = 0; i < Scores::kRows * kWarpgroupWarps; ++i) {
        peaks[i % Scores::kRows] =
            fmaxf(peaks[i % Scores::kRows], warp_peaks[i / Scores::kRows][Scores::row(threadIdx.x, i % Scores::kRows)]);
      }
    }

    // meet() has seen to that.
    __device__ __forceinline__ static void finish_with_keys() {}

    // Stores 16 rows by 16 keys of weights, as rows of keys.
    __device__ __forceinline__ static void store_weights(Tile& tile, int index, const uint4& pairs) {
      const int row = index * 16 + lane_index() / 16 * 8 + lane_index() % 8;
      uint4& chunk = tile.weights.chunk(row, warp_in_group() * 2 + lane_index() / 8 % 2);
      cute::SM90_U16x8_STSM_T::copy(pairs.x, pairs.y, pairs.z, pairs.w, reinterpret_cast<cute::uint128_t&>(chunk));
    }

   private:
    Storage& storage_;
    int parity_ = 0;
  };

  __device__ __forceinline__ static void add_values(const Tile& tile, int half, Sums& sums) {
    constexpr int kSlabs = Tile::kSlabs / 2;
    const SharedOperand values = tile.latent_operand(half * kSlabs);
    const SharedOperand weights(tile.weights);
    begin_products(sums.values);
#pragma unroll
    for (int step = 0; step < Tile::kKeys / kStepDepth; ++step) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int offset = Tile::key_step_bytes(step) + slab * sizeof(Atom);
        Wgmma<Element, kRows, Major::MN>::multiply(sums.values + slab * Sums::kPerBlock, values.at(offset),
                                                   weights.matrix_step(step));
      }
    }
    await_products(sums.values);
  }

  // Writes the thread's part of row i of a warpgroup's channels, if the row is live.
  __device__ __forceinline__ static void store_row(Sums& sums, unsigned thread, int i, float factor, Element* channels,
                                                   bool live) {
    if (!live) return;
#pragma unroll
    for (int k = 0; k < Sums::kPerRow; ++k) {
      channels[Sums::first_column(thread) + Sums::column_offset(k)] = static_cast<Element>(sums.at(i, k) * factor);
    }
  }
};

}  // namespace latentia::gpu
