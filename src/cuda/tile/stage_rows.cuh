// Writes a warpgroup's 64 rows of results to shared memory, in the swizzle from which TMA stores them.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "cuda/tile/elements.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/wgmma.cuh"

namespace latentia::gpu {

template <class Element, int kColumns>
__device__ __forceinline__ void stage_rows(const RowsOnM<kColumns>& sums, unsigned thread, Slab<64>* slabs) {
  const int lane = thread % kWarpSize;
#pragma unroll
  for (int step = 0; step < kColumns / kStepDepth; ++step) {
    const uint4 pairs = pack_step<Element>(sums, step);
    uint4& chunk = slabs[step / kSlabSteps].chunk(warp_in_group(thread) * kStepDepth + lane % kStepDepth,
                                                  step % kSlabSteps * 2 + lane / kStepDepth);
    cute::SM90_U32x4_STSM_N::copy(pairs.x, pairs.y, pairs.z, pairs.w, reinterpret_cast<cute::uint128_t&>(chunk));
  }
}

}  // namespace latentia::gpu
