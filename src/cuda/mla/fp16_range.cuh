// How queries and FP8 keys are brought into fp16 for the score product, and when they do not fit.
//
// A logit needs only a small absolute error, so fixed powers of two serve all usual data, and nothing has to be
// normalised by a maximum. Queries fit below 128 / softmax scale; what underflows in them moves a logit by less than
// 2^-29 of the key's value.
#pragma once

#include "core/fp8.h"
#include "cuda/tile/fp8_decode.cuh"
#include "cuda/tile/wgmma.cuh"

namespace latentia::gpu {

inline constexpr float kKeyGain = 16;

__device__ __forceinline__ float query_gain(float softmax_scale) {
  constexpr std::uint32_t kExponentBits = 0x7f800000;
  return core::float_of(core::bits_of(core::clamped(softmax_scale, 0x1p-22F, 0x1p100F)) & kExponentBits) * 0x1p8F;
}

// Whether a key's scale becomes a normal fp16 number under which no code overflows, or is too small to move a logit.
__device__ __forceinline__ bool suits_fp16(float scale) {
  const float size = fabsf(scale);
  return (size >= 0x1p-14F / kKeyGain & size <= 128 / kKeyGain) | size < 0x1p-64F;
}

// Converts bf16 queries in shared memory, in place: the latent part to fp16, and the rotary part to the same gain.
class QueryNarrower {
 public:
  __device__ __forceinline__ explicit QueryNarrower(float softmax_scale)
      : latent_gain_(__float2bfloat162_rn(query_gain(softmax_scale) * kRebias)),
        rope_gain_(__float2bfloat162_rn(query_gain(softmax_scale) * kKeyGain)) {}

  // A warp converts four rows. The rotary slab comes last.
  template <int kRows, int kSlabs>
  __device__ __forceinline__ void convert(Slab<kRows> (&slabs)[kSlabs], int first_row, unsigned lane) {
    constexpr int kLatentSlabs = kSlabs - 1;
    constexpr int kPasses = core::ceil_div(kLatentSlabs, 2);
    const int row = first_row + lane / 4 % 4;
    const int chunk = lane % 4 * 2;
    const int parity = lane / 16;
    const auto has_slab = [&](int pass) { return 2 * pass + parity < kLatentSlabs; };
    const auto at = [&](int pass, int side) -> uint4& { return slabs[2 * pass + parity].chunk(row, chunk + side); };

    // Everything is read first, or each read would wait for the store before it.
    uint4& rope = slabs[kLatentSlabs].chunk(row, chunk + parity);
    const uint4 rotary = rope;
    uint4 words[kPasses][2];
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) words[i / 2][i % 2] = has_slab(i / 2) ? at(i / 2, i % 2) : uint4{};
    rope = {matched(rotary.x), matched(rotary.y), matched(rotary.z), matched(rotary.w)};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (!has_slab(pass)) break;
      // Of every 16 channels, a thread gets 4 adjacent codes, where wgmma expects two pairs that lie 8 apart.
      const auto& [low, high] = words[pass];
      at(pass, 0) = {narrowed(low.x), narrowed(low.z), narrowed(high.x), narrowed(high.z)};
      at(pass, 1) = {narrowed(low.y), narrowed(low.w), narrowed(high.y), narrowed(high.w)};
    }
  }

  // Of the values that this thread has converted.
  __device__ __forceinline__ bool all_fit() const { return __hble2(largest_, __float2bfloat162_rn(0x1p15F * kRebias)); }

 private:
  static constexpr float kRebias = 0x1p-112F;  // between the exponents of bf16 and fp16

  __device__ __forceinline__ std::uint32_t rebiased(std::uint32_t word) {
    const __nv_bfloat162 pair = pair_of<__nv_bfloat162>(word) * latent_gain_;
    largest_ = __hmax2_nan(largest_, __habs2(pair));
    return word_of(pair);
  }

  // Once the exponent is rebiased, the bits below the sign need only move three places up.
  __device__ __forceinline__ std::uint32_t narrowed(std::uint32_t word) {
    const std::uint32_t bits = rebiased(word);
    return (bits & 0x0fff0fffU) * 7 + bits;
  }

  // Rotary values have the same limit, which keeps their gain from overflowing.
  __device__ __forceinline__ std::uint32_t matched(std::uint32_t word) {
    rebiased(word);
    return word_of(pair_of<__nv_bfloat162>(word) * rope_gain_);
  }

  const __nv_bfloat162 latent_gain_;
  const __nv_bfloat162 rope_gain_;
  __nv_bfloat162 largest_ = {};
};

}  // namespace latentia::gpu
