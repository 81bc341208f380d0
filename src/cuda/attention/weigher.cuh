// The arithmetic that turns a tile's scores into weights.
#pragma once

#include <cuda/std/utility>

#include "cuda/attention/traits.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/online_softmax.cuh"

namespace latentia::gpu {

template <class Traits>
struct Weigher {
  using Scores = typename Traits::Scores;
  using Sums = typename Traits::Sums;
  using Weights = typename Traits::Weights;
  using States = OnlineSoftmax<Scores>;

  struct KeepAll {
    __device__ __forceinline__ void operator()(Scores& /*powers*/) const {}
  };

  // Raises each row's peak to its largest logit, and rescales the sums of the job's earlier tiles, if it has any.
  template <class Drop = KeepAll>
  __device__ __forceinline__ static void weigh(Scores& scores, States& states, Weights& weights, Sums& sums,
                                               bool opens_job, float scale_log2, Drop drop = {}) {
    float decays[Scores::kRows];
    exponentiate(scores, states, decays, opens_job, scale_log2);
    drop(scores);
    pack(scores, weights);
    if (opens_job) return;
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; ++k) sums.at(i, k) *= decays[i];
    }
  }

  // The part of that which touches neither weights nor sums.
  __device__ __forceinline__ static void exponentiate(Scores& scores, States& states, float (&decays)[Scores::kRows],
                                                      bool opens_job, float scale_log2) {
    if (opens_job) states = {};
    float scales[Scores::kRows];
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const float largest = Scores::reduce_row(reduce_own<Scores::kPerRow>(scores, i, kLarger), kLarger);
      const float peak = fmaxf(states.peaks[i], largest * scale_log2);
      decays[i] = opens_job ? 0 : core::power_of_two(states.peaks[i] - peak);
      states.peaks[i] = peak;
      scales[i] = scale_log2;
    }
    if (__any_sync(kAllLanes, is_large(states.peaks[0]) | is_large(states.peaks[1]))) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) {
        const float early = is_large(states.peaks[i]) ? ::cuda::std::exchange(scales[i], 1.0F) : 1;
#pragma unroll
        for (int k = 0; k < Scores::kPerRow; ++k) scores.at(i, k) *= early;
      }
    }
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      states.masses[i] = fmaf(states.masses[i], decays[i], weigh_row(scores, i, scales[i], states.peaks[i]));
    }
  }

  // A peak is a rounded product, and a fused multiply-add does not round. Past this, equal logits would weigh
  // unequally, so they are scaled first.
  __device__ __forceinline__ static bool is_large(float peak) { return fabsf(peak) > 256; }

  // Turns row i into weights, and gives the thread's sum of them.
  __device__ __forceinline__ static float weigh_row(Scores& scores, int i, float scale, float peak) {
#pragma unroll
    for (int k = 0; k < Scores::kPerRow; ++k) scores.at(i, k) = core::power_of_two(fmaf(scores.at(i, k), scale, -peak));
    return reduce_own<Scores::kPerRow>(scores, i, kSum);
  }

  // An accumulator's layout is that of an operand in registers.
  __device__ __forceinline__ static void pack(const Scores& powers, Weights& weights) {
#pragma unroll
    for (int step = 0; step < Traits::kTileKeys / kStepDepth; ++step) {
      weights[step] = pack_step<typename Traits::Element>(powers, step);
    }
  }
};

}  // namespace latentia::gpu
