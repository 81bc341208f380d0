// One stage of the ring: some columns of a tile's weights and activations.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/matmul/hopper/params.h"
#include "cuda/tile/l2.cuh"
#include "cuda/tile/wgmma.cuh"

namespace latentia::gpu {

inline constexpr int kMultiplierThreads = kTilePanels * kWarpSize;
inline constexpr int kBlockLines = core::kQ8CodeBytes / kLineBytes;

// Hardware barriers.
inline constexpr int kRouterBarrier = 1;
inline constexpr int kFirstResultsBarrier = 2;  // one for each multiplying warpgroup

// What a block multiplies before it next stores results.
struct Q8Job {
  int expert = 0;
  int first_row = 0;
  int first_token = 0;
  core::Range steps;
  float first_sum = 0;
};

// Where the results of one column of a tile go.
struct alignas(16) Q8Column {
  std::int64_t offset;  // in the output
  float factor;
  int is_live;

  template <class Element>
  __device__ __forceinline__ static Q8Column of(const Q8Params& params, bool is_live, int token, int slot) {
    const bool is_scaled = std::is_same_v<Element, __half> && is_live && params.factors.data;
    return {token * params.problem.out.token_stride + slot * params.problem.out.head_stride,
            is_scaled ? *reinterpret_cast<const float*>(params.factors.at(0, token, slot)) : 1, is_live};
  }
};

// Scales are kept apart from the rest, whose swizzle needs an alignment that would waste room.
template <int kTokens>
struct Q8Slice {
  Slab<kTokens> x;
  Slab<kTilePanels * kSliceBlocks * kBlockLines> codes;

  __device__ __forceinline__ uint4 codes_of(int warp, int block) {
    return codes.chunk((warp * kSliceBlocks + block) * kBlockLines + lane_index() / kSlabChunks,
                       lane_index() % kSlabChunks);
  }
};

struct alignas(128) Q8SliceScales {
  __half2 pairs[kTilePanels][kSliceBlocks][core::kQ8PanelRows / 2];

  __device__ __forceinline__ __half2 of(int warp, int block) const { return pairs[warp][block][lane_index() / 4]; }
};

// Where the weights of one slice of a job lie in the two tensor maps.
struct WeightBoxes {
  int4 codes;
  int4 scales;

  __device__ __forceinline__ WeightBoxes(const Q8Job& job, int slice) {
    const int panel = job.first_row / core::kQ8PanelRows;
    codes = {0, slice * kSliceBlocks * kBlockLines, panel, job.expert};
    scales = {slice * kSliceBlocks * core::kQ8PanelRows, panel, job.expert, 0};
  }
};

__device__ __forceinline__ void load_box(const CUtensorMap& map, int4 at, void* to,
                                         cutlass::arch::ClusterTransactionBarrier& loaded,
                                         cute::TMA::CacheHintSm90 policy) {
  cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<std::uint64_t*>(&loaded), static_cast<std::uint64_t>(policy), to,
                               at.x, at.y, at.z, at.w);
}

}  // namespace latentia::gpu
