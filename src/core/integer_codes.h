// The numbers of the int8 and int4 cache formats, which are those of LMDeploy's TurboMind. These functions define the
// bytes that every back end writes.
//
// A value is code * scale + zero, where the code is unsigned and one pair serves all of a token. An int8 code is a
// byte. Each run of 8 int4 codes is a little-endian word.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/fp8.h"
#include "core/paging.h"
#include "core/portable.h"

namespace latentia::core {

inline constexpr int kAffineBytes = 4;

// From the lowest nibble up, a word has values 0, 2, 4, 6, 1, 3, 5 and 7 of its run. So a shift and a mask give two
// neighbours in its two halves.
LATENTIA_HD constexpr int int4_shift(int index) { return index / 2 * 4 + index % 2 * 16; }

// `dtype` is bf16 or fp16 in these three.
LATENTIA_HD float widen_half(std::uint32_t bits, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) return float_of(bits << 16);
  const std::uint32_t magnitude = bits & 0x7fff;
  const float size = magnitude < 0x7c00 ? float_of(magnitude << 13) * 0x1p112F : magnitude == 0x7c00 ? kInf : kNaN;
  return (bits & 0x8000) == 0 ? size : -size;
}

LATENTIA_HD constexpr float largest_half(Dtype dtype) { return dtype == Dtype::kBfloat16 ? 0x1.fep127F : 65504; }

// To the nearest, and the even one at a tie. The value is at most largest_half.
LATENTIA_HD std::uint32_t narrow_half(float value, Dtype dtype) {
  const std::uint32_t bits = bits_of(value);
  if (dtype == Dtype::kBfloat16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const float size = std::fabs(value);
  const std::uint32_t normal = (bits_of(size) - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // The last place of 0.5 is worth the same as that of a subnormal.
  const std::uint32_t subnormal = bits_of(size + 0.5F) & 0x7ff;
  return (size < 0x1p-14F ? subnormal : normal) | (bits >> 16 & 0x8000);
}

struct Affine {
  float scale = 0;
  float zero = 0;

  LATENTIA_HD static Affine of_word(std::uint32_t word, Dtype dtype) {
    return {widen_half(word & 0xffff, dtype), widen_half(word >> 16, dtype)};
  }

  // The product is exact, so it may be fused or not.
  LATENTIA_HD float decode(float code) const { return code * scale + zero; }
};

// A token's pair is aligned on a GPU, and need not be on the host.
#ifdef __CUDACC__
using StoredAffine = std::uint32_t;
#else
using StoredAffine [[gnu::aligned(1), gnu::may_alias]] = std::uint32_t;
#endif

LATENTIA_HD Affine read_affine(const PagedCache& cache, KeyPlace place) {
  return Affine::of_word(*reinterpret_cast<const StoredAffine*>(cache.scales.at(place.page, place.row)), cache.dtype);
}

// The codes of one token, whose values are numbers of the cache's dtype.
class AffineEncoder {
 public:
  // If either is NaN, or their difference is not finite, the pair is NaN and every code 0.
  LATENTIA_HD AffineEncoder(const PagedCache& cache, float lowest, float highest) {
    const float levels = cache.format == Format::kInt4 ? 15 : 255;
    const float range = highest - lowest;
    if (!(range < kInf)) return;
    // Adding 0 makes the sign of a zero independent of the order in which values were compared.
    word_ = narrow_half((range + 0.0F) * (1 / levels), cache.dtype) | narrow_half(lowest + 0.0F, cache.dtype) << 16;
    const Affine affine = Affine::of_word(word_, cache.dtype);
    zero_ = affine.zero;
    inverse_ = 1 / affine.scale;
    // A scale that was rounded up must not carry the last code to infinity.
    if (inverse_ < kInf) last_ = affine.decode(levels) <= largest_half(cache.dtype) ? levels : levels - 1;
  }

  LATENTIA_HD void write_pair(const PagedCache& cache, KeyPlace place) const {
    *reinterpret_cast<StoredAffine*>(cache.scales.at(place.page, place.row)) = word_;
  }

  // The nearest, and the even one at a tie. The comparison keeps the product and the sum from being fused.
  LATENTIA_HD std::uint32_t code(float value) const {
    const float steps = std::fabs(value - zero_) * inverse_;
    return bits_of((steps < last_ ? steps : last_) + 0x1p23F) & 0xff;
  }

 private:
  std::uint32_t word_ = 0x7fff7fff;
  float zero_ = 0;
  float inverse_ = kInf;  // with which no step is below a last code of 0
  float last_ = 0;
};

}  // namespace latentia::core
