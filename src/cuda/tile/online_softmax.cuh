// The softmax step of a mainloop: core::merge with one tile of scores, in place and without branches.
#pragma once

#include "core/softmax.h"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {

// Combines the values that a thread holds of row i, as a tree to shorten the chain of dependent instructions.
template <int kCount, class Fragment, class Combine>
__device__ __forceinline__ float reduce_own(Fragment& fragment, int i, Combine combine, int first = 0) {
  if constexpr (kCount == 1) {
    return fragment.at(i, first);
  } else {
    return combine(reduce_own<kCount / 2>(fragment, i, combine, first),
                   reduce_own<kCount - kCount / 2>(fragment, i, combine, first + kCount / 2));
  }
}

// Turns raw scores into weights. Each mass covers this thread's keys alone, and is summed over threads at the end.
//
// A row's peak follows its logits only when one passes it by more than kHeadroom, in base 2. Floating-point weights
// lose nothing by that, and most tiles then need no reduction and no rescaling. `meet` completes the peaks across
// warps.
template <int kHeadroom, class Scores, class Meet>
__device__ __forceinline__ void softmax_step(Scores& scores, float scale_log2, core::Softmax (&states)[Scores::kRows],
                                             Meet meet) {
  float peaks[Scores::kRows];
  bool any_passes = false;
#pragma unroll
  for (int i = 0; i < Scores::kRows; ++i) {
    peaks[i] = reduce_own<Scores::kPerRow>(scores, i, kLarger) * scale_log2;
    any_passes |= peaks[i] > states[i].peak + kHeadroom;
  }
  if (Scores::kWarpsPerRow > 1 || __any_sync(kAllLanes, any_passes)) {
#pragma unroll
    for (float& peak : peaks) peak = Scores::reduce_row(peak, kLarger);
    meet(peaks);
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const float peak = peaks[i] > states[i].peak + kHeadroom ? peaks[i] : states[i].peak;
      states[i] = {peak, states[i].mass * core::decay(states[i].peak, peak)};
    }
  }
#pragma unroll
  for (int i = 0; i < Scores::kRows; ++i) {
    // The product is rounded before the subtraction, so the peak's own weight is exactly 1 however large it is.
#pragma unroll
    for (int k = 0; k < Scores::kPerRow; ++k) {
      scores.at(i, k) = core::power_of_two(scores.at(i, k) * scale_log2 - core::origin_of(states[i].peak));
    }
    states[i].mass += reduce_own<Scores::kPerRow>(scores, i, kSum);
  }
}

}  // namespace latentia::gpu
