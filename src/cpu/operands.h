// Brings queries, keys and values into the form that a block's products read.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cpu/attention.h"
#include "cpu/routines.h"

namespace latentia::cpu {

// With a row in each lane, a dot product is one chain of additions. A longer one would be less exact than fp32 should
// be.
inline constexpr int kWidestSerialSum = 256;

// For operands of a dtype that the routines have steps for.
inline const StepChoice& steps_of(const Routines& routines, core::Dtype dtype) {
  return dtype == core::Dtype::kBfloat16 ? *routines.bf16 : *routines.fp32;  // NOLINT(*-unchecked-optional-access)
}

inline void pad_row(std::byte* row, core::Dtype dtype, int width, int padded_width) {
  if (width < padded_width) std::fill(row + width * size_of(dtype), row + padded_width * size_of(dtype), std::byte{0});
}

// `to` is `from` or fp32.
inline void copy_padded(const Routines& routines, const std::byte* source, core::Dtype from, int width,
                        int padded_width, core::Dtype to, std::byte* target) {
  if (from == to) {
    std::copy_n(source, width * size_of(from), target);
  } else {
    routines.widen(source, from, width, reinterpret_cast<float*>(target));
  }
  pad_row(target, to, width, padded_width);
}

// Whether the queries are bf16 and the keys bf16 or codes that stand for it. A latent cache's widths must also need no
// padding.
bool suits_bf16_products(const Attention& attention);

// The widths that the products see.
Widths padded_widths(const Storage& storage);

class Operands {
 public:
  Operands(const Attention& attention, const Routines& routines, int rows, bool keys_are_scattered);

  // Enough for any block of the call.
  static std::size_t staging_floats(const Attention& attention, const Routines& routines);

  const Steps& steps() const { return steps_; }
  core::Dtype key_dtype() const { return stages_keys_ ? dtype_ : attention_.storage.dtype; }
  core::Dtype value_dtype() const { return stages_values_ ? dtype_ : attention_.storage.dtype; }

  // Rows up to a multiple of kRowMultiple are zeros.
  void load_queries(const Block& block, std::byte* target) const;
  // Points the tile at copies of what cannot be read in place: decoded, padded or widened.
  void stage(KeyTile& tile, std::byte* staging, Lines ahead) const;
  // Removes, and returns, the lines that staging should prefetch.
  Lines take_share(Lines& ahead) const;

 private:
  void copy(const std::byte* source, core::Dtype dtype, int width, int padded_width, std::byte* target) const;
  void copy_e4m3(const std::byte* source, int width, int padded_width, std::byte* target) const;
  void copy_stored(const std::byte* source, int width, int padded_width, std::byte* target) const;
  void copy_query(const std::byte* source, int width, int padded_width, std::byte* target) const;
  void decode_uniform(const core::PagedCache& cache, const core::PagedRows& part, core::KeyPlace place,
                      int padded_width, std::byte* target) const;

  const Attention& attention_;
  const Routines& routines_;
  Widths padded_;
  core::Dtype dtype_;  // of every copy: bf16 for the bf16 steps, and otherwise fp32
  const Steps& steps_;
  int rows_;
  bool stages_keys_;
  bool stages_values_;
};

}  // namespace latentia::cpu
