// Hints to the L2 cache for which CUTLASS has no wrapper.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace latentia::gpu {

inline constexpr int kLineBytes = 128;

__device__ __forceinline__ void prefetch_line(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// Drops a line that will not be read again, which saves writing it to memory.
__device__ __forceinline__ void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int4 at, std::uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(policy)
               : "memory");
}

}  // namespace latentia::gpu
