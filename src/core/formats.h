// The FP8 cache formats: where a token's bytes lie.
//
// A token has e4m3 codes for its latent values, in groups that share a scale, and bf16 rotary values that have none.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace latentia::core {

enum class Format : std::uint8_t {
  kPlain,  // values of the cache's dtype
  kFp8x656,
  kFp8x584,
  kFp8x640,
};

enum class ScalePlace : std::uint8_t {
  kInRow,    // fp32, after the codes
  kPageEnd,  // e8m0, after the page's last row
  kApart,    // fp32, in a tensor of their own; or one number
};

struct Fp8Layout {
  static constexpr int kRopeDim = 64;
  static constexpr int kRopeBytes = 2 * kRopeDim;

  int token_bytes;  // the last dimension of the caller's tensor
  int latent_dim;
  int groups;  // of latent values; with scales apart, the most that there can be
  ScalePlace scales;
  bool rope_is_value;  // the rotary values follow the latent ones in the output

  LATENTIA_HD constexpr int rope_offset() const { return latent_dim + (scales == ScalePlace::kInRow ? 4 * groups : 0); }
  LATENTIA_HD constexpr int row_bytes() const { return rope_offset() + kRopeBytes; }
};

LATENTIA_HD constexpr Fp8Layout layout_of(Format format) {
  if (format == Format::kFp8x656) return {656, 512, 4, ScalePlace::kInRow, false};
  if (format == Format::kFp8x584) return {584, 448, 7, ScalePlace::kPageEnd, true};
  return {640, 512, 16, ScalePlace::kApart, false};
}

}  // namespace latentia::core
