// What the warp roles of a Hopper kernel have in common.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

namespace latentia::gpu {

// A place in a ring of stages, and the phase of its mbarriers.
template <int kStages>
struct RingStage {
  int index = 0;
  unsigned phase = 0;

  __device__ __forceinline__ RingStage previous() const {
    return index == 0 ? RingStage{kStages - 1, phase ^ 1} : RingStage{index - 1, phase};
  }
  __device__ __forceinline__ void advance() {
    if (++index == kStages) *this = {0, phase ^ 1};
  }
};

// Changes the registers of each thread of a warpgroup.
template <int kFrom, int kTo>
__device__ __forceinline__ void trade_registers() {
  if constexpr (kTo > kFrom) cutlass::arch::warpgroup_reg_alloc<kTo>();
  if constexpr (kTo < kFrom) cutlass::arch::warpgroup_reg_dealloc<kTo>();
}

}  // namespace latentia::gpu
