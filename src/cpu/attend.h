// The mainloop: one block of query rows against a run of key tiles, on one thread.
#pragma once

#include <cstddef>

#include "cpu/attention.h"
#include "cpu/routines.h"

namespace latentia::cpu {

// The unnormalised results of consecutive rows.
struct Partials {
  core::Softmax* states = nullptr;
  float* sums = nullptr;  // aligned to a cache line
  int stride = 0;         // between two rows' sums: Mainloop::value_width()

  Partials from(std::ptrdiff_t row) const { return {states + row, sums + row * stride, stride}; }
};

// Whether the queries are bf16 and the keys bf16 or FP8, of widths that need no padding.
bool suits_bf16_products(const Attention& attention);

class Mainloop {
 public:
  Mainloop(const Attention& attention, const KeySource& keys, const Routines& routines);

  int value_width() const { return value_width_; }
  // Enough for a block of this many rows. The scratch is aligned to a cache line and may hold anything.
  std::size_t scratch_floats(int rows) const;

  void attend(const Block& block, int split, float* scratch, Partials results) const;

 private:
  std::ptrdiff_t key_width() const { return latent_width_ + rope_width_; }
  int tile_keys() const { return routines_.blocking.tile_keys; }
  // The spare line keeps a column of the tile from falling into a few of the cache's sets.
  std::ptrdiff_t staged_key_bytes() const { return key_width() * size_of(operand_dtype_) + kCacheLine; }
  std::size_t staging_floats() const { return stages_keys_ ? tile_keys() * staged_key_bytes() / sizeof(float) : 0; }

  void copy_part(const std::byte* source, core::Dtype dtype, int width, int padded_width, std::byte* target) const;
  void load_queries(const Block& block, std::byte* target) const;
  void locate_keys(const Block& block, core::Range& left, KeyTile& tile) const;
  void stage_keys(KeyTile& tile, std::byte* target) const;
  void mask_scores(const Block& block, const KeyTile& tile, float* scores) const;

  const Attention& attention_;
  const KeySource& keys_;
  const Routines& routines_;
  int latent_width_;  // padded, as are the next two
  int rope_width_;
  int value_width_;
  core::Dtype operand_dtype_;  // of the copies of queries and keys: bf16 for score_bf16, and otherwise fp32
  bool stages_keys_;           // the products read a copy of each tile: decoded, padded or widened
};

}  // namespace latentia::cpu
