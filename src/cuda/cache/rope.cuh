// Rotary position embedding of a thread's run of channels. Threads share nothing: each reads its partners itself.
#pragma once

#include <cstddef>

#include "core/rope.h"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu {

// Whether load_turned may take runs of this many channels, given that the rows allow it. Runs of 1 always do.
inline bool rope_suits_runs(const core::Rope& rope, int run) {
  return (rope.is_interleaved ? rope.width() : rope.pairs) % run == 0 && rope.cosines.is_aligned(sizeof(uint4)) &&
         rope.sines.is_aligned(sizeof(uint4));
}

// The channels of `row` from `column`, a multiple of kRun below rope.width(). Outside the tables they are NaN.
template <int kRun>
__device__ __forceinline__ Packet<float, kRun> load_turned(const core::Rope& rope, int position, const std::byte* row,
                                                           core::Dtype dtype, int column) {
  Packet<float, kRun> turned;
  if (!rope.has_position(position)) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) turned.values[i] = core::kNaN;
    return turned;
  }

  const auto own = load_floats<kRun>(row, column, dtype);
  if constexpr (kRun > 1) {
    if (rope.is_interleaved) {  // the run holds whole pairs
      const auto cosines = load_floats<kRun / 2>(rope.cosines.at(position), column / 2, rope.dtype);
      const auto sines = load_floats<kRun / 2>(rope.sines.at(position), column / 2, rope.dtype);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        turned.values[i] = core::Rope::turned(own.values[i], own.values[i ^ 1], i % 2 == 0, cosines.values[i / 2],
                                              sines.values[i / 2]);
      }
      return turned;
    }
  }

  const int gap = rope.is_interleaved ? 1 : rope.pairs;
  const bool is_first = rope.is_interleaved ? column % 2 == 0 : column < rope.pairs;
  const int pair = rope.is_interleaved ? column / 2 : column - (is_first ? 0 : gap);
  const auto partners = load_floats<kRun>(row, is_first ? column + gap : column - gap, dtype);
  const auto cosines = load_floats<kRun>(rope.cosines.at(position), pair, rope.dtype);
  const auto sines = load_floats<kRun>(rope.sines.at(position), pair, rope.dtype);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    turned.values[i] =
        core::Rope::turned(own.values[i], partners.values[i], is_first, cosines.values[i], sines.values[i]);
  }
  return turned;
}

}  // namespace latentia::gpu
