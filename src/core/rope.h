// Rotary position embedding from tables. These functions define the bits that every back end computes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arrays.h"
#include "core/portable.h"

namespace latentia::core {

// A row for each position, with a value for each pair of channels.
struct RopeTable {
  const std::byte* data = nullptr;
  std::int64_t position_stride = 0;

  LATENTIA_HD const std::byte* at(int position) const { return data + position * position_stride; }

  bool is_aligned(int bytes) const { return (address_of(data) | position_stride) % bytes == 0; }
};

// It turns the first 2 * pairs channels of a row.
struct Rope {
  RopeTable cosines;
  RopeTable sines;
  Dtype dtype = Dtype::kFloat32;  // of both tables
  int positions = 0;
  int pairs = 0;                // 0 is no rotation
  bool is_interleaved = false;  // pair i is channels 2i and 2i + 1, and otherwise i and i + pairs

  LATENTIA_HD int width() const { return 2 * pairs; }
  LATENTIA_HD bool has_position(int position) const { return Range{0, positions}.contains(position); }

  // Two products and a sum, each rounded to fp32: compile it without fused multiply-adds.
  LATENTIA_HD static float turned(float own, float partner, bool is_first, float cosine, float sine) {
    return own * cosine + partner * (is_first ? -sine : sine);
  }
};

}  // namespace latentia::core
