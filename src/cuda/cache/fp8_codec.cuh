// Encodes a token into an FP8 cache, and decodes one. A lane takes two runs of eight latent values, half a row apart so
// that the warp's accesses are contiguous, and two rotary values.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/fp8.h"
#include "cuda/cache/token.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {

// With kIsWide a run moves as a whole, and otherwise an element at a time.
template <bool kIsWide>
class Fp8Codec {
 public:
  static constexpr int kRun = 8;

  template <class Element>
  __device__ __forceinline__ static void encode(const core::PagedCache& cache, const SlotToken& token) {
    Packet<Element, kRun> runs[kRuns] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (column_of(run) < cache.latent.width) runs[run] = load<Element, kRun>(token.latent, column_of(run));
    }
    const auto rotary = load<Element, kRopeRun>(token.rope, rope_column());

    const Packet<float, kRuns> scales = scales_for(runs, cache, token.place);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (column_of(run) >= cache.latent.width) continue;
      const auto quantize = [&](Element value) {
        return core::quantize(static_cast<float>(value), scales.values[run]);
      };
      store(token.in(cache.latent), column_of(run), converted(runs[run], quantize));
    }
    store(token.in(cache.rope), rope_column(), converted(rotary, [](Element value) { return bf16_bits(value); }));
  }

  __device__ __forceinline__ static void decode(const core::PagedCache& cache, const SlotToken& token) {
    Packet<std::uint8_t, kRun> codes[kRuns] = {};
    float scales[kRuns] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (column_of(run) >= cache.latent.width) continue;
      codes[run] = load<std::uint8_t, kRun>(token.in(cache.latent), column_of(run));
      scales[run] = core::read_scale(cache, token.place, column_of(run) / group_width(cache));
    }
    store(token.rope, rope_column(), load<std::uint16_t, kRopeRun>(token.in(cache.rope), rope_column()));
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (column_of(run) >= cache.latent.width) continue;
      const auto dequantize = [&](std::uint8_t code) { return bf16_bits(core::decode_e4m3(code) * scales[run]); };
      store(token.latent, column_of(run), converted(codes[run], dequantize));
    }
  }

 private:
  static constexpr int kRuns = 2;
  static constexpr int kHalfRow = kWarpSize * kRun;
  static constexpr int kRopeRun = core::Fp8Layout::kRopeDim / kWarpSize;
  static_assert(core::layout_of(core::Format::kFp8x656).latent_dim == kRuns * kHalfRow);

  __device__ __forceinline__ static int column_of(int run) { return run * kHalfRow + lane_index() * kRun; }
  __device__ __forceinline__ static int rope_column() { return lane_index() * kRopeRun; }

  // A power of two, from 32 to the whole row.
  __device__ __forceinline__ static int group_width(const core::PagedCache& cache) {
    return cache.latent.width / cache.scales.width;
  }

  // The scale of each of the lane's runs. Unless the cache has a fixed one, these are worked out and stored.
  template <class Element>
  __device__ __forceinline__ static Packet<float, kRuns> scales_for(const Packet<Element, kRun> (&runs)[kRuns],
                                                                    const core::PagedCache& cache,
                                                                    core::KeyPlace place) {
    if (core::has_fixed_scale(cache)) {
      const float fixed = core::read_scale(cache, place, 0);
      return {{fixed, fixed}};
    }

    const int width = group_width(cache);
    float largest[kRuns] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (const Element value : runs[run].values) {
        largest[run] = fmaxf(largest[run], core::finite_magnitude(static_cast<float>(value)));
      }
#pragma unroll
      for (int bit = 1; bit < kWarpSize; bit *= 2) {
        const float other = __shfl_xor_sync(kAllLanes, largest[run], bit);
        if (bit * kRun < width) largest[run] = fmaxf(largest[run], other);
      }
    }
    if (width > kHalfRow) largest[0] = largest[1] = fmaxf(largest[0], largest[1]);

    Packet<float, kRuns> scales;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      scales.values[run] = core::group_scale(largest[run]);
      const int column = column_of(run);
      if (column < cache.latent.width && column % width == 0) {
        core::write_scale(cache, place, column / width, scales.values[run]);
      }
    }
    return scales;
  }

  // The same bits as the CPU gives: a bf16 value is kept, and any NaN that is converted becomes one quiet NaN.
  template <class Element>
  __device__ __forceinline__ static std::uint16_t bf16_bits(Element value) {
    if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
      return __bfloat16_as_ushort(value);
    } else {
      constexpr std::uint16_t kQuietNaN = 0x7fc0;
      const float wide = static_cast<float>(value);
      return isnan(wide) ? kQuietNaN : __bfloat16_as_ushort(__float2bfloat16_rn(wide));
    }
  }

  template <class Element, int kCount, class Convert>
  __device__ __forceinline__ static auto converted(const Packet<Element, kCount>& packet, Convert convert) {
    Packet<decltype(convert(Element{})), kCount> result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) result.values[i] = convert(packet.values[i]);
    return result;
  }

  template <class Element, int kCount>
  __device__ __forceinline__ static Packet<Element, kCount> load(const std::byte* row, int column) {
    const Element* first = reinterpret_cast<const Element*>(row) + column;
    Packet<Element, kCount> packet;
    if constexpr (kIsWide) {
      packet = *reinterpret_cast<const Packet<Element, kCount>*>(first);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) packet.values[i] = first[i];
    }
    return packet;
  }

  template <class Element, int kCount>
  __device__ __forceinline__ static void store(std::byte* row, int column, const Packet<Element, kCount>& packet) {
    Element* first = reinterpret_cast<Element*>(row) + column;
    if constexpr (kIsWide) {
      *reinterpret_cast<Packet<Element, kCount>*>(first) = packet;
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) first[i] = packet.values[i];
    }
  }
};

}  // namespace latentia::gpu
