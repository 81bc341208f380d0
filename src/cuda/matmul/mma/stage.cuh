// Two blocks' worth of columns of a tile in shared memory: how they get there, and a warp's products with them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <type_traits>

#include "cuda/matmul/mma/multiply.cuh"
#include "cuda/matmul/routing.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu::mma {

inline constexpr int kTilePanels = kTileRows / core::kQ8PanelRows;
inline constexpr int kWarpPanels = 2;

struct WeightStage {
  uint4 codes[kTilePanels][kStageBlocks][kWarpSize];
  __half2 scales[kTilePanels][kStageBlocks][core::kQ8PanelRows / 2];
};

// 16-bit activations. Each weight is rounded once to their type.
template <class Element, int kTokens>
struct Stage : WeightStage {
  static constexpr int kTokenChunks = 8;

  uint4 x[kTokens][kTokenChunks];

  // Spreads the same chunk of 8 tokens over the banks.
  __device__ __forceinline__ static unsigned swizzled(unsigned token, unsigned chunk) { return chunk ^ (token % 8); }

  template <Isa kIsa, int kGroups>
  __device__ __forceinline__ void add_products(Sums (&sums)[kWarpPanels][kGroups], int first_panel,
                                               int first_token) const {
    const int lane = lane_index();
#pragma unroll
    for (int block = 0; block < kStageBlocks; ++block) {
      uint4 weights[kWarpPanels][2];
#pragma unroll
      for (int panel = 0; panel < kWarpPanels; ++panel) {
        const uint4 own = codes[first_panel + panel][block][lane];
        const BlockScales<Element> own_scales(scales[first_panel + panel][block][lane / 4]);
        weights[panel][0] = own_scales.expand(own.x, own.y);
        weights[panel][1] = own_scales.expand(own.z, own.w);
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4& chunk = x[first_token + group * kGroupTokens + lane % 8][swizzled(lane, block * 4 + lane / 8)];
#if __CUDA_ARCH__ == 800
        if (group == 8) __syncwarp();  // or for Blackwell ptxas reads so far ahead that it spills
#endif
        uint2 halves[2];
        cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<const cute::uint128_t&>(chunk), halves[0].x, halves[0].y,
                                      halves[1].x, halves[1].y);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
          for (int panel = 0; panel < kWarpPanels; ++panel) {
            add_product<Element, kIsa>(sums[panel][group], weights[panel][half], halves[half]);
          }
        }
      }
    }
  }
};

template <int kTokens>
struct Stage<Int8, kTokens> : WeightStage {
  static constexpr int kTokenChunks = kTwinBytes / sizeof(uint4);

  uint4 x[kTokens][kTokenChunks];
  float2 x_scales[kTokens];

  __device__ __forceinline__ static unsigned swizzled(unsigned, unsigned chunk) { return chunk; }

  template <Isa kIsa, int kGroups>
  __device__ __forceinline__ void add_products(Sums (&sums)[kWarpPanels][kGroups], int first_panel,
                                               int first_token) const {
    const int lane = lane_index();
    Int8Block<kIsa> weights[kWarpPanels][kStageBlocks];
#pragma unroll
    for (int panel = 0; panel < kWarpPanels; ++panel) {
#pragma unroll
      for (int block = 0; block < kStageBlocks; ++block) {
        weights[panel][block] = {codes[first_panel + panel][block][lane], scales[first_panel + panel][block][lane / 4]};
      }
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int token = first_token + group * kGroupTokens;
      const uint4 own = x[token + lane / 4][lane % 4];
      const float4 own_scales = reinterpret_cast<const float4*>(x_scales + token)[lane % 4];
#pragma unroll
      for (int panel = 0; panel < kWarpPanels; ++panel) {
        weights[panel][0].add_product(sums[panel][group], {own.x, own.y}, {own_scales.x, own_scales.z});
        weights[panel][1].add_product(sums[panel][group], {own.z, own.w}, {own_scales.y, own_scales.w});
      }
    }
  }
};

// All the threads of a block copy stage after stage together. Columns past the end become zero, and so do tokens. Rows
// past the end repeat the last panel.
//
// With cp.async, `start` is the whole copy. Without it, `start` loads registers and `finish` stores them.
template <class Element, Isa kIsa, int kTokens, int kThreads>
class StageLoader {
 public:
  using OwnStage = Stage<Element, kTokens>;

  // `pairs` has an entry for every token of a whole tile.
  __device__ __forceinline__ StageLoader(const Product& product, RoutedTile tile, const int* pairs, int row_tile)
      : tokens_(tile.count), blocks_(product.problem.weights.blocks()) {
    const core::Q8Weights& weights = product.problem.weights;
    const unsigned thread = threadIdx.x;
    const auto panel = [&](int in_tile) { return min(row_tile * kTilePanels + in_tile, weights.panels() - 1); };
#pragma unroll
    for (int i = 0; i < kCodeCopies; ++i) {
      codes_[i] = weights.codes(tile.expert, panel(line(i, kCodeChunks)), 0) + thread % kCodeChunks * sizeof(uint4);
    }
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      x_[i] = product.of_pair(product.problem.x, pairs[line(i, kTokenChunks)]) + thread % kTokenChunks * sizeof(uint4);
    }
    scales_ = weights.scales(tile.expert, panel(line(0, kScaleChunks)), 0) + thread % kScaleChunks * sizeof(uint4);
    x_scales_ = product.of_pair(product.x_scales, pairs[scale_token() % kTokens]);
  }

  __device__ __forceinline__ void start(OwnStage& stage, unsigned step) {
    visit_copies(stage, step, [&]<class Chunk>(int i, Chunk& target, const std::byte* source, bool exists) {
      const Chunk& chunk = *reinterpret_cast<const Chunk*>(source);
      if constexpr (kIsa == Isa::kTuring) {
        reinterpret_cast<Chunk&>(held_[i]) = exists ? chunk : Chunk{};
      } else if constexpr (sizeof(Chunk) == sizeof(uint4)) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Chunk>::copy(chunk, target, exists);
      } else {
        cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<Chunk>::copy(chunk, target, exists);
      }
    });
  }

  __device__ __forceinline__ void finish(OwnStage& stage) {
    if constexpr (kIsa == Isa::kTuring) {
      visit_copies(stage, 0, [&]<class Chunk>(int i, Chunk& target, const std::byte*, bool) {
        target = reinterpret_cast<const Chunk&>(held_[i]);
      });
    }
  }

 private:
  // Of one panel or token in one stage.
  static constexpr unsigned kCodeChunks = kStageBlocks * core::kQ8CodeBytes / sizeof(uint4);
  static constexpr unsigned kScaleChunks = kStageBlocks * core::kQ8ScaleBytes / sizeof(uint4);
  static constexpr unsigned kTokenChunks = OwnStage::kTokenChunks;
  static constexpr int kCodeCopies = kTilePanels * kCodeChunks / kThreads;
  static constexpr int kTokenCopies = kTokens * kTokenChunks / kThreads;
  static constexpr bool kIsInt8 = std::is_same_v<Element, Int8>;
  static_assert(kTokens * kTokenChunks % kThreads == 0 && kTokens <= kThreads);

  // The panel or token of this thread's copy i.
  __device__ __forceinline__ static int line(int i, unsigned chunks) {
    return i * (kThreads / chunks) + threadIdx.x / chunks;
  }
  // The first threads copy the weights' scales, and the last ones the tokens'.
  __device__ __forceinline__ static int scale_token() { return kThreads - 1 - threadIdx.x; }

  // Calls copy(index, target, source, exists) for each of this thread's chunks.
  __device__ __forceinline__ void visit_copies(OwnStage& stage, unsigned step, auto copy) const {
    const unsigned thread = threadIdx.x;
    const auto is_in_row = [&](unsigned chunks) {
      return step * kStageBlocks + thread % chunks / (chunks / kStageBlocks) < blocks_;
    };
    const auto offset = [&](unsigned chunks) { return std::uint64_t{step} * (chunks * sizeof(uint4)); };
#pragma unroll
    for (int i = 0; i < kCodeCopies; ++i) {
      copy(i, (&stage.codes[0][0][0])[i * kThreads + thread], codes_[i] + offset(kCodeChunks), is_in_row(kCodeChunks));
    }
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      const int token = line(i, kTokenChunks);
      copy(kCodeCopies + i, stage.x[token][OwnStage::swizzled(line(0, kTokenChunks), thread % kTokenChunks)],
           x_[i] + offset(kTokenChunks), (kIsInt8 || is_in_row(kTokenChunks)) && token < tokens_);
    }
    if (thread < kTilePanels * kScaleChunks) {
      copy(kCodeCopies + kTokenCopies, reinterpret_cast<uint4*>(stage.scales)[thread], scales_ + offset(kScaleChunks),
           is_in_row(kScaleChunks));
    }
    if constexpr (kIsInt8) {
      if (scale_token() < kTokens) {
        copy(kCodeCopies + kTokenCopies + 1, reinterpret_cast<uint2&>(stage.x_scales[scale_token()]),
             x_scales_ + std::uint64_t{step} * sizeof(float2), scale_token() < tokens_);
      }
    }
  }

  int tokens_;
  unsigned blocks_;
  const std::byte* codes_[kCodeCopies];
  const std::byte* x_[kTokenCopies];
  const std::byte* scales_;
  const std::byte* x_scales_;
  uint4 held_[kCodeCopies + kTokenCopies + 2];
};

}  // namespace latentia::gpu::mma
