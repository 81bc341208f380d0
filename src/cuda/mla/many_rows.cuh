// The mainloop for 64 query rows, which fill wgmma's M side:
//
//   scores [64 rows x 48 keys]       = Q [rows x 576] * K^T
//   output [64 rows x 256 channels] += P [rows x keys] * V, in each of the two value warpgroups
//
// A tile has 48 keys because the scores of 64 do not fit the registers beside Q.
#pragma once

#include "cuda/mla/row_major.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu {

template <class ElementType, int kLatent, int kKeys>
struct ManyRows {
  static constexpr int kRows = 64;
  using Element = ElementType;
  using Tile = KeyTile<kKeys, kLatent, kRows>;
  using Scores = RowsOnM<kKeys>;
  using Sums = RowsOnM<kLatent / 2>;
  static constexpr int kValueWidth = kLatent;

  static constexpr bool kCanFail = false;
  static constexpr bool kTakesTurns = true;
  static constexpr bool kTensorBound = true;

  using ScoreWarps = RowMajorScoreWarps<Element, Tile>;

  __device__ __forceinline__ static void add_values(const Tile& tile, int half, Sums& sums, auto await_turn) {
    await_turn();
    const SharedOperand values = tile.latent_operand(half * Tile::kSlabs / 2);
    const SharedOperand weights(tile.weights);
    begin_products(sums.values);
#pragma unroll
    for (int step = 0; step < kKeys / kStepDepth; ++step) {
      const int offset = Tile::key_step_bytes(step);
      Wgmma<Element, kLatent / 2, Major::K, Major::MN>::multiply(sums.values, weights.matrix_step(step),
                                                                 values.at(offset));
    }
    cute::warpgroup_commit_batch();
  }

  // Writes row i of a warpgroup's channels, if it is live.
  __device__ __forceinline__ static void store_row(Sums& sums, unsigned thread, int i, float factor, Element* channels,
                                                   bool live) {
    store_traded_row(sums, thread, i, factor, channels, live ? kLatent / 2 : 0);
  }
};

}  // namespace latentia::gpu
