// The mainloop for up to 32 query rows. Both products are transposed, with keys or channels on wgmma's 64-wide M side
// and the rows on its N side, so that no row is padding:
//
//   scores^T [64 keys x rows]      = K [keys x 576] * Q^T
//   output^T [64 channels x rows] += V^T [channels x keys] * P^T, for each slab of channels
#pragma once

#include "cuda/mla/transposed.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu {

template <class ElementType, int kLatent, int kRows>
struct FewRows {
  using Element = ElementType;
  using Tile = KeyTile<64, kLatent, kRows>;
  using Scores = RowsOnN<kRows, 1>;
  using Sums = RowsOnN<kRows, Tile::kSlabs / 2>;
  static constexpr int kValueWidth = kLatent;

  // Memory is the limit: the tensor cores are mostly idle, and every warp has registers to spare.
  static constexpr bool kCanFail = false;
  static constexpr bool kTakesTurns = false;
  static constexpr bool kTensorBound = false;

  class ScoreWarps : public TransposedScoreWarps<kRows, Tile::kSlabs> {
   public:
    using ScoreWarps::TransposedScoreWarps::TransposedScoreWarps;

    __device__ __forceinline__ void load_queries(auto rows, auto requested) {
      this->request_queries(rows);
      requested();
      cutlass::arch::cp_async_wait<0>();
      cutlass::arch::fence_view_async_shared();
      cutlass::arch::NamedBarrier::sync(kWarpgroupSize, kScoreWarpsBarrier);
    }

    __device__ __forceinline__ bool multiply(const Tile& tile, Scores& scores, auto /*queued*/, auto /*issued*/) {
      constexpr int kLatentSteps = Tile::kSlabs * kSlabSteps;
      const SharedOperand latent = tile.latent_operand();
      const SharedOperand rope(tile.rope);
      const SharedOperand queries(this->storage_.queries[0]);
      begin_products(scores.values);
#pragma unroll
      for (int step = 0; step < kLatentSteps + kSlabSteps; ++step) {
        const std::uint64_t keys =
            step < kLatentSteps ? latent.slab_step(step, sizeof(Atom)) : rope.slab_step(step - kLatentSteps);
        Wgmma<Element, kRows>::multiply(scores.values, keys, queries.slab_step(step, sizeof(Slab<kRows>)), step > 0);
      }
      await_products(scores.values);
      return true;
    }
  };

  __device__ __forceinline__ static void add_values(const Tile& tile, int half, Sums& sums, auto /*await_turn*/) {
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
    cute::warpgroup_commit_batch();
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
