// Keeps a block's multiplying warpgroups out of step, so that one's products run beside another's softmax.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cuda/tile/threads.cuh"

namespace latentia::gpu {

// It takes the named barriers from kWarpgroups on, which leaves one for each warpgroup's own use.
template <int kWarpgroups>
struct Turns {
  // Gives the first warpgroup the first turn.
  __device__ __forceinline__ static void begin(int warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass(kWarpgroups - 1);
  }

  __device__ __forceinline__ static void await(int warpgroup) {
    if constexpr (kWarpgroups > 1) cutlass::arch::NamedBarrier::sync(kThreads, kWarpgroups + warpgroup);
  }

  __device__ __forceinline__ static void pass(int warpgroup) {
    const int next = warpgroup + 1 == kWarpgroups ? 0 : warpgroup + 1;
    if constexpr (kWarpgroups > 1) cutlass::arch::NamedBarrier::arrive(kThreads, kWarpgroups + next);
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupSize;
};

}  // namespace latentia::gpu
