// Rows of e4m3 codes, and a token's latent values to and from the FP8 formats.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>

#include "core/fp8.h"
#include "core/paging.h"
#include "cpu/isa/vector.h"
#include "cpu/simd/formats.h"

LATENTIA_BEGIN_TARGET
namespace latentia::cpu::LATENTIA_ISA {

// Moved to fp16's exponent and mantissa, a code reads as 2^-8 of its value, subnormal or not.
inline Shorts to_shrunken_fp16(Bytes codes) {
  const Shorts moved = sign_extend(codes) << 7;
  // The exponent's top bit is now a copy of the sign. It has to be set for NaN, the only code that carries into it.
  return moved ^ ((moved + 0x80) & 0x4000);
}

// Stores code * 2^-8 * first * second.
template <class Format>
[[gnu::always_inline]] inline void decode_group(const std::byte* codes, int count, float first, float second,
                                                std::byte* target) {
  LATENTIA_PRAGMA(GCC unroll 2)
  for (std::ptrdiff_t index = 0; index < count; index += 2 * kLanes) {
    const Shorts halves = to_shrunken_fp16(load<Bytes>(codes + index));
    Format::write(target + index * Format::kBytes, from_fp16(half_of<0>(halves)) * first * second);
    Format::write(target + (index + kLanes) * Format::kBytes, from_fp16(half_of<1>(halves)) * first * second);
  }
}

template <class Format>
[[gnu::always_inline]] inline void decode_scaled(const std::byte* codes, int count, float scale, std::byte* target) {
  // The scale takes in the missing 2^8, which saves a multiplication, unless it would overflow.
  if (std::fabs(scale) < 0x1p120F) [[likely]] {
    decode_group<Format>(codes, count, 1, 0x1p8F * scale, target);
  } else {
    decode_group<Format>(codes, count, 0x1p8F, scale, target);
  }
}

template <class Format>
inline void decode_as(const core::PagedCache& cache, core::KeyPlace place, std::byte* target) {
  const std::byte* codes = cache.latent.at(place.page, place.row);
  const int groups = cache.scales.width;
  const int width = cache.latent.width / groups;
  for (int group = 0; group < groups; ++group, codes += width, target += width * Format::kBytes) {
    decode_scaled<Format>(codes, width, core::read_scale(cache, place, group), target);
  }
}

inline void decode(const core::PagedCache& cache, core::KeyPlace place, core::Dtype dtype, std::byte* target) {
  with_format(dtype, [&]<class Format>(Format) { decode_as<Format>(cache, place, target); });
}

template <class Format>
inline void decode_e4m3_as(const std::byte* codes, int count, std::byte* target) {
  const int whole = count / (2 * kLanes) * (2 * kLanes);
  decode_group<Format>(codes, whole, 1, 0x1p8F, target);
  if (whole == count) return;
  std::array<std::byte, 2 * kLanes> tail{};
  std::memcpy(tail.data(), codes + whole, count - whole);
  decode_group<Format>(tail.data(), tail.size(), 1, 0x1p8F, target + whole * Format::kBytes);
}

inline void decode_e4m3(const std::byte* codes, int count, core::Dtype dtype, std::byte* target) {
  with_format(dtype, [&]<class Format>(Format) { decode_e4m3_as<Format>(codes, count, target); });
}

inline float scale_for(const float* values, int count) {
  float largest = 0;
#pragma omp simd reduction(max : largest)
  for (int index = 0; index < count; ++index) largest = core::larger(largest, core::finite_magnitude(values[index]));
  return core::group_scale(largest);
}

inline void quantize(const float* values, int count, float scale, std::byte* codes) {
#pragma omp simd
  for (int index = 0; index < count; ++index) codes[index] = std::byte{core::quantize(values[index], scale)};
}

inline void encode(const float* values, const core::PagedCache& cache, core::KeyPlace place) {
  std::byte* codes = cache.latent.at(place.page, place.row);
  const bool is_fixed = core::has_fixed_scale(cache);
  const int width = cache.latent.width / cache.scales.width;
  for (int group = 0; group < cache.scales.width; ++group, values += width, codes += width) {
    const float scale = is_fixed ? core::read_scale(cache, place, group) : scale_for(values, width);
    if (!is_fixed) core::write_scale(cache, place, group, scale);
    quantize(values, width, scale, codes);
  }
}

}  // namespace latentia::cpu::LATENTIA_ISA
LATENTIA_END_TARGET
