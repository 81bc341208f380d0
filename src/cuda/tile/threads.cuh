// A thread's place in its block, and reductions over lanes.
#pragma once

#include <cuda_runtime.h>

#include "core/portable.h"

namespace latentia::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;
inline constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ unsigned lanes_below() { return (1U << lane_index()) - 1; }
__device__ __forceinline__ int warp_in_group(unsigned thread = threadIdx.x) {
  return thread / kWarpSize % kWarpgroupWarps;
}

// threadIdx.x, for code that runs rarely. The optimiser would otherwise work out that code's addresses before the
// mainloop, and keep them all in registers that the accumulators need.
__device__ __forceinline__ unsigned late_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Tells the compiler that every lane holds this value, so that it can live in a uniform register.
template <class T>
__device__ __forceinline__ T warp_uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ __forceinline__ core::Range warp_uniform(core::Range range) {
  return {warp_uniform(range.begin), warp_uniform(range.end)};
}

__device__ __forceinline__ int warp_index() { return warp_uniform(threadIdx.x / kWarpSize); }

inline constexpr auto kLarger = [](float a, float b) { return fmaxf(a, b); };
inline constexpr auto kSum = [](float a, float b) { return a + b; };

// Combines the lanes that differ only in the index bits from kLowBit to kHighBit. All of them get the result.
template <int kLowBit, int kHighBit, class Combine>
__device__ __forceinline__ float reduce_lanes(float value, Combine combine) {
#pragma unroll
  for (int bit = kLowBit; bit <= kHighBit; bit *= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

}  // namespace latentia::gpu
