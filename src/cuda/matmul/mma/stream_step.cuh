// What a warp of the streaming kernel loads together, and then multiplies: kStepLoads blocks of panels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/matmul/mma/stream_operands.cuh"

namespace latentia::gpu::mma {

// A lane's place in its block's panels. Panels past the matrix repeat its last one.
template <int kPanels>
struct WeightCursor {
  static constexpr int kStepBlocks = kStepLoads / kPanels;

  const std::byte* codes;
  unsigned panel_offsets[kPanels];
  const std::byte* scales;  // of its two rows, for one of the step's loads
  int blocks_left;

  __device__ __forceinline__ WeightCursor(const core::Q8Weights& weights, int expert, int row_tile, int block)
      : blocks_left(weights.blocks() - block) {
    const auto panel = [&](int i) { return min(row_tile * kPanels + i, weights.panels() - 1); };
#pragma unroll
    for (int i = 0; i < kPanels; ++i) panel_offsets[i] = (panel(i) - panel(0)) * weights.blocks() * core::kQ8CodeBytes;
    codes = kept(weights.codes(expert, panel(0), block) + lane_index() * sizeof(uint4));
    scales = kept(weights.scales(expert, panel(lane_index() % kStepLoads / kStepBlocks), block + scale_block()) +
                  lane_index() / 4 * sizeof(__half2));
  }

  __device__ __forceinline__ static int scale_block() { return lane_index() % kStepBlocks; }

  __device__ __forceinline__ void advance(unsigned blocks) {
    codes = kept(codes + blocks * core::kQ8CodeBytes);
    scales = kept(scales + blocks * core::kQ8ScaleBytes);
    blocks_left -= blocks;
  }
};

// With kTokens 2, the 8 tokens of mma.sync are the two real ones at each of the step's four blocks. Lane 4g + t then
// keeps only the sums of block t, and a step's activations take one load.
template <class Element, int kPanels, int kTokens>
class StreamStep {
 public:
  static constexpr bool kIsFolded = kTokens < kGroupTokens;
  static constexpr int kBlocks = WeightCursor<kPanels>::kStepBlocks;
  static constexpr int kGroups = core::ceil_div(kTokens, kGroupTokens);
  static_assert(!kIsFolded || kTokens * kBlocks == kGroupTokens);

  using Operand = StreamOperand<Element>;
  using TokenCursors = typename Operand::Cursor[kGroups];
  using WarpSums = Sums[kPanels][kGroups];

  // The token of the tile whose activations this lane loads, and the first of the step's blocks for which it does.
  __device__ __forceinline__ static int own_token(int group) {
    return group * kGroupTokens + lane_index() / 4 % kTokens;
  }
  __device__ __forceinline__ static int own_block() { return kIsFolded ? lane_index() / 4 / kTokens : 0; }

  // What lies past the columns or the tokens keeps its old value, and never reaches a result.
  __device__ __forceinline__ void load(const WeightCursor<kPanels>& weights, const TokenCursors& x, int tokens) {
    load_if(weights.scale_block() < weights.blocks_left, scales_, weights.scales);
#pragma unroll
    for (int i = 0; i < kOperands; ++i) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        x[group].load((own_block() + i < weights.blocks_left) & (own_token(group) < tokens), x_[i][group], i);
      }
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const std::byte* codes = weights.codes + weights.panel_offsets[panel] + block * core::kQ8CodeBytes;
        stream_if(block < weights.blocks_left, codes_[block][panel], codes);
      }
    }
  }

  __device__ __forceinline__ void add_products(WarpSums& sums, int blocks_left) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Operand(&x)[kGroups] = x_[block % kOperands];
      if (block < kOperands) {
#pragma unroll
        for (Operand& operand : x) operand.trade();
      }
      const bool counts = (block == 0 || block < blocks_left) && (!kIsFolded || lane_index() % 4 == block);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const unsigned scales = kIsFolded ? scales_ : __shfl_sync(kAllLanes, scales_, panel * kBlocks + block, 4);
        const typename Operand::Weights weights(codes_[block][panel], pair_of<__half2>(scales));
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          Sums added = sums[panel][group];
          weights.add_product(added, x[group]);
          if (counts) sums[panel][group] = added;
        }
      }
    }
  }

  // After the last step, gives each token's lanes its whole sums.
  __device__ __forceinline__ static Sums unfolded(Sums sums) {
    if constexpr (!kIsFolded) return sums;
    const auto total = [](float sum) { return reduce_lanes<1, 2>(sum, kSum); };
    return {total(sums.x), total(sums.y), total(sums.z), total(sums.w)};
  }

 private:
  static constexpr int kOperands = kIsFolded ? 1 : kBlocks;

  uint4 codes_[kBlocks][kPanels] = {};
  unsigned scales_ = 0;
  Operand x_[kOperands][kGroups] = {};
};

}  // namespace latentia::gpu::mma
