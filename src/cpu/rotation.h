// Rotary position embedding of rows of floats. A file that includes this is compiled without fused multiply-adds.
#pragma once

#include <cstddef>

#include "core/rope.h"
#include "cpu/routines.h"

namespace latentia::cpu {

// The angles of one position, for any number of rows.
class Rotation {
 public:
  // `scratch` takes rope.width() floats, and must outlive it.
  Rotation(const Routines& routines, const core::Rope& rope, int position, float* scratch)
      : cosines_(scratch), sines_(scratch + rope.pairs), pairs_(rope.pairs), is_interleaved_(rope.is_interleaved) {
    if (pairs_ == 0) return;
    routines.widen(rope.cosines.at(position), rope.dtype, pairs_, scratch);
    routines.widen(rope.sines.at(position), rope.dtype, pairs_, scratch + pairs_);
  }

  int width() const { return 2 * pairs_; }

  void apply(float* row) const { is_interleaved_ ? turn_pairs<2>(row, row + 1) : turn_pairs<1>(row, row + pairs_); }

 private:
  template <int kStep>
  void turn_pairs(float* firsts, float* seconds) const {
#pragma omp simd
    for (std::ptrdiff_t pair = 0; pair < pairs_; ++pair) {
      const float first = firsts[pair * kStep];
      const float second = seconds[pair * kStep];
      firsts[pair * kStep] = core::Rope::turned(first, second, true, cosines_[pair], sines_[pair]);
      seconds[pair * kStep] = core::Rope::turned(second, first, false, cosines_[pair], sines_[pair]);
    }
  }

  const float* cosines_;
  const float* sines_;
  int pairs_;
  bool is_interleaved_;
};

}  // namespace latentia::cpu
