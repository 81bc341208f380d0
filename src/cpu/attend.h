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

class Mainloop {
 public:
  Mainloop(const Attention& attention, const KeySource& keys, const Routines& routines);

  int value_width() const { return widths_.value; }
  // Enough for a block of up to this many rows. The scratch is aligned to a cache line and may hold anything.
  std::size_t scratch_floats(int rows) const;

  void attend(const Block& block, int split, float* scratch, Partials results) const;

 private:
  std::size_t score_floats() const { return routines_.blocking.block_rows * routines_.blocking.tile_keys; }

  void locate_keys(const Block& block, core::Range& left, KeyTile& tile) const;

  const Attention& attention_;
  const KeySource& keys_;
  const Routines& routines_;
  Widths widths_;  // padded
  std::size_t staging_floats_;
};

}  // namespace latentia::cpu
