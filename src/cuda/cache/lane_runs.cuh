// A lane's share of a token in a cache of codes. The token's lanes take turns at its latent runs, so that their
// accesses are contiguous, and the first eight also have a rotary run each.
#pragma once

#include <cstdint>

#include "cuda/cache/runs.cuh"
#include "cuda/cache/token.cuh"

namespace latentia::gpu {

template <int kLanes, bool kIsWide>
struct LaneRuns {
  using Bytes = Access<uint2, std::uint8_t, kIsWide>;
  using Nibbles = Access<std::uint32_t, std::uint8_t, kIsWide>;
  using Halves = Access<uint4, std::uint16_t, kIsWide>;
  using RopeHalves = Access<uint2, std::uint16_t, kIsWide>;  // a packed format aligns them to 8 bytes only

  static constexpr int kStepColumns = kLanes * core::kCodeRun;
  static constexpr int kRope = core::kMostCodedLatent / kStepColumns;  // the run after the latent ones
  static constexpr int kCount = kRope + 1;
  static_assert(kStepColumns >= core::kMostCodedRope);

  struct Parts {
    std::byte* latent;
    std::byte* rope;

    __device__ __forceinline__ std::byte* operator[](int run) const { return run == kRope ? rope : latent; }
  };

  const core::PagedCache& cache;
  const SlotToken<kLanes>& token;

  // Take these before a for_each, or each run would work out its address.
  __device__ __forceinline__ Parts linear() const { return {token.latent, token.rope}; }
  __device__ __forceinline__ Parts cached() const { return {token.in(cache.latent), token.in(cache.rope)}; }

  __device__ __forceinline__ bool is_unscaled(int run) const {
    return run == kRope && core::is_packed_fp8(cache.format);
  }

  // Calls visit(run, index) for those that exist. The index counts the runs of the latent or the rotary part.
  __device__ __forceinline__ void for_each(auto visit) const {
#pragma unroll
    for (int run = 0; run < kCount; ++run) {
      const int index = run % kRope * kLanes + token.lane();
      if (index * core::kCodeRun < (run == kRope ? cache.rope : cache.latent).width) visit(run, index);
    }
  }

  // From a column to its FP8 scale. Several each serve a power of two of values, from 32 up. One serves any width.
  __device__ __forceinline__ int group_shift() const {
    return __ffs(cache.scales.width == 1 ? core::kMostCodedLatent : cache.latent.width / cache.scales.width) - 1;
  }
};

}  // namespace latentia::gpu
