// Rotary position embedding of a thread's run of channels. Threads share nothing: each reads its partners itself.
//
// A Turn waits for its angles, so callers ask for their rows before they make one.
#pragma once

#include <cstddef>

#include "core/rope.h"
#include "cuda/cache/runs.cuh"

namespace latentia::gpu {

// Whether a Turn may take runs of this many channels, given that the rows allow it. Runs of 1 always do.
inline bool rope_suits_runs(const core::Rope& rope, int run) {
  return (rope.is_interleaved ? rope.width() : rope.pairs) % run == 0 && rope.cosines.is_aligned(sizeof(uint4)) &&
         rope.sines.is_aligned(sizeof(uint4));
}

// The angles of the channels from `column`, a multiple of kRun below rope.width(). Outside the tables they are NaN.
template <int kRun>
class Turn {
  using Floats = Packet<float, kRun>;

 public:
  // Otherwise the run holds whole pairs.
  __device__ __forceinline__ static bool has_partners(const core::Rope& rope) {
    return kRun == 1 || !rope.is_interleaved;
  }

  __device__ __forceinline__ static int partner_column(const core::Rope& rope, int column) {
    const int gap = rope.is_interleaved ? 1 : rope.pairs;
    return is_first(rope, column) ? column + gap : column - gap;
  }

  __device__ __forceinline__ Turn(const core::Rope& rope, int position, int column)
      : has_partners_(has_partners(rope)), is_first_(is_first(rope, column)) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) cosines_.values[i] = sines_.values[i] = core::kNaN;
    if (!rope.has_position(position)) return;
    const int pair = rope.is_interleaved ? column / 2 : column - (is_first_ ? 0 : rope.pairs);
    with_element(rope.dtype, [&]<class Element>(Element) {
      if (has_partners_) return read<Element, kRun>(rope, position, pair);
      if constexpr (kRun > 1) read<Element, kRun / 2>(rope, position, pair);
    });
  }

  template <class Element>
  __device__ __forceinline__ Floats operator()(const Loaded<Element, kRun>& own,
                                               const Loaded<Element, kRun>& partners) const {
    const Floats values = own.floats();
    Floats turned;
    if (has_partners_) {
      const Floats others = partners.floats();
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        turned.values[i] =
            core::Rope::turned(values.values[i], others.values[i], is_first_, cosines_.values[i], sines_.values[i]);
      }
    } else if constexpr (kRun > 1) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        turned.values[i] = core::Rope::turned(values.values[i], values.values[i ^ 1], i % 2 == 0,
                                              cosines_.values[i / 2], sines_.values[i / 2]);
      }
    }
    return turned;
  }

 private:
  __device__ __forceinline__ static bool is_first(const core::Rope& rope, int column) {
    return rope.is_interleaved ? column % 2 == 0 : column < rope.pairs;
  }

  template <class Element, int kPairs>
  __device__ __forceinline__ void read(const core::Rope& rope, int position, int first) {
    const auto cosines = Loaded<Element, kPairs>::at(rope.cosines.at(position), first);
    const auto sines = Loaded<Element, kPairs>::at(rope.sines.at(position), first);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) cosines_.values[i] = cosines[i], sines_.values[i] = sines[i];
  }

  bool has_partners_;
  bool is_first_;
  Floats cosines_;
  Floats sines_;
};

// The turned channels of `row` from `column`.
template <class Element, int kRun>
__device__ __forceinline__ Packet<float, kRun> load_turned(const core::Rope& rope, int position, const std::byte* row,
                                                           int column) {
  const int partner = Turn<kRun>::has_partners(rope) ? Turn<kRun>::partner_column(rope, column) : column;
  const auto own = Loaded<Element, kRun>::at(row, column);
  const auto partners = Loaded<Element, kRun>::at(row, partner);
  return Turn<kRun>(rope, position, column)(own, partners);
}

}  // namespace latentia::gpu
