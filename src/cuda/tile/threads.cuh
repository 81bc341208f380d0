// A thread's place in its block, and reductions over lanes.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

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

// The same for an address in shared memory, which ptxas then keeps instead of working it out at every use.
template <class T>
__device__ __forceinline__ T* warp_uniform_shared(T* pointer) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(pointer));
  return static_cast<T*>(__cvta_shared_to_generic(__reduce_or_sync(kAllLanes, address)));
}

__device__ __forceinline__ const void* pointer_in_lane(const void* pointers, int lane) {
  return reinterpret_cast<const void*>(__shfl_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(pointers), lane));
}

// The value in the lane whose index has this lane's kOwnBits, and the other bits of `lane`. When that is a constant,
// no register holds an index.
template <unsigned kOwnBits, class T>
__device__ __forceinline__ T value_in_kindred_lane(T value, int lane) {
  static_assert(sizeof(T) == 4);
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, %2, -1;"
               : "+r"(reinterpret_cast<std::uint32_t&>(value))
               : "r"(lane), "n"(kOwnBits << 8 | (kWarpSize - 1)));
  return value;
}

__device__ __forceinline__ int warp_index() { return warp_uniform(threadIdx.x / kWarpSize); }

// Waits for the whole warpgroup at hardware barrier kBarrier, and tells whether any of its threads brought true.
template <int kBarrier>
__device__ __forceinline__ bool warpgroup_any(bool mine) {
  int any;
  asm volatile(
      "{\n"
      ".reg .pred vote;\n"
      "setp.ne.s32 vote, %1, 0;\n"
      "bar.red.or.pred vote, %2, %3, vote;\n"
      "selp.s32 %0, 1, 0, vote;\n"
      "}"
      : "=r"(any)
      : "r"(int{mine}), "n"(kBarrier), "n"(kWarpgroupSize)
      : "memory");
  return __any_sync(kAllLanes, any);  // which shows ptxas that it is uniform
}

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
