// The softmax step of a mainloop: core::merge with one tile of scores, in place and without branches.
#pragma once

#include <limits>

#include "core/softmax.h"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {

// How far a logit may pass its row's peak, in base 2, before the peak follows it.
inline constexpr float kHeadroom = 8;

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

// The `warps` of OnlineSoftmax::weigh when each has whole rows, so that its peaks are final.
struct WholeRowWarps {
  __device__ __forceinline__ static bool any(bool mine) { return __any_sync(kAllLanes, mine); }
  __device__ __forceinline__ static void meet(const float (&peaks)[2], float (&kept)[2]) {
    kept[0] = peaks[0];
    kept[1] = peaks[1];
  }
};

// The rows' softmax states, as a score thread holds them.
//
// A row's peak follows its logits only when one passes it by more than a headroom, in base 2. Floating-point weights
// lose nothing by that, and most tiles then need no reduction and no rescaling.
template <class Scores>
struct OnlineSoftmax {
  // A row with no keys yet. Unlike -inf it can be subtracted from a masked logit.
  static constexpr float kNoPeak = -std::numeric_limits<float>::max();

  float kept_peaks[Scores::kStates];
  float peaks[Scores::kRows];
  float masses[Scores::kRows] = {};  // of this thread's keys alone

  __device__ __forceinline__ OnlineSoftmax() {
#pragma unroll
    for (float& peak : kept_peaks) peak = kNoPeak;
#pragma unroll
    for (float& peak : peaks) peak = kNoPeak;
  }

  // Turns raw scores into weights. `warps` are those that share the rows. A peak is set kLift below the logit that
  // raises it, which keeps small weights out of fp16's subnormal range.
  template <int kLift = 0>
  __device__ __forceinline__ void weigh(Scores& scores, float scale_log2, float headroom, auto& warps) {
    float largest[Scores::kRows];
    float excess[2] = {-core::kInf, -core::kInf};
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      // The product is rounded before any subtraction, so the peak's own weight is exactly 1 however large it is.
#pragma unroll
      for (int k = 0; k < Scores::kPerRow; ++k) scores.at(i, k) *= scale_log2;
      largest[i] = reduce_own<Scores::kPerRow>(scores, i, kLarger);
      excess[i % 2] = fmaxf(excess[i % 2], largest[i] - peaks[i]);
    }
    if (warps.any(fmaxf(excess[0], excess[1]) > headroom + kLift)) raise(largest, headroom + kLift, kLift, warps);
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
#pragma unroll
      for (int k = 0; k < Scores::kPerRow; ++k) scores.at(i, k) = core::power_of_two(scores.at(i, k) - peaks[i]);
      masses[i] += reduce_own<Scores::kPerRow>(scores, i, kSum);
    }
  }

 private:
  __device__ __forceinline__ void raise(float (&largest)[Scores::kRows], float most, float lift, auto& warps) {
#pragma unroll
    for (float& logit : largest) logit = Scores::reduce_row(logit, kLarger);
    float logits[Scores::kStates];
    warps.meet(largest, logits);
    float decays[Scores::kStates];
#pragma unroll
    for (int j = 0; j < Scores::kStates; ++j) {
      const float peak = logits[j] - kept_peaks[j] > most ? logits[j] - lift : kept_peaks[j];
      decays[j] = core::power_of_two(kept_peaks[j] - peak);
      kept_peaks[j] = peak;
    }
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      peaks[i] = Scores::of_row(kept_peaks, i);
      masses[i] *= Scores::of_row(decays, i);
    }
  }
};

}  // namespace latentia::gpu
