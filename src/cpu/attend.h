// The mainloop: one block of query rows against a run of key tiles, on one thread.
#pragma once

#include <cstddef>

#include "core/problems.h"
#include "cpu/routines.h"
#include "cpu/schedule.h"

namespace latentia::cpu {

// The unnormalised results of consecutive rows.
struct Partials {
  core::Softmax* states = nullptr;
  float* sums = nullptr;  // aligned to a cache line
  int stride = 0;         // between two rows' sums: Mainloop::latent_width()

  Partials from(std::ptrdiff_t row) const { return {states + row, sums + row * stride, stride}; }
};

// Whether the queries and keys are bf16, of widths that need no padding.
bool suits_bf16_products(const core::MlaProblem& problem);

class Mainloop {
 public:
  Mainloop(const core::MlaProblem& problem, const Routines& routines);

  int latent_width() const { return latent_width_; }
  // Enough for a block of this many rows. The scratch is aligned to a cache line and may hold anything.
  std::size_t scratch_floats(int rows) const;

  void attend(const Block& block, core::Range tiles, float* scratch, Partials results) const;

 private:
  std::ptrdiff_t key_width() const { return latent_width_ + rope_width_; }
  int tile_keys() const { return routines_.blocking.tile_keys; }
  std::size_t staging_floats() const { return stages_keys_ ? tile_keys() * key_width() : 0; }

  void widen_row(const std::byte* latent, const std::byte* rope, core::Dtype dtype, float* target) const;
  void load_queries(const Block& block, float* target) const;
  void locate_keys(const Block& block, int index, KeyTile& tile) const;
  void stage_keys(KeyTile& tile, float* staging) const;
  void mask_scores(const Block& block, const KeyTile& tile, float* scores) const;

  const core::MlaProblem& problem_;
  const Routines& routines_;
  int latent_width_;  // padded, as is the next
  int rope_width_;
  bool stages_keys_;  // rows of an odd width are copied, to pad them
  bool scores_in_bf16_;
};

}  // namespace latentia::cpu
