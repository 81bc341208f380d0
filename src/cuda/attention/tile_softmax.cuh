// A job's softmax, a tile at a time.
//
// Most tiles raise no row's peak, so their weights are computed without looking for one. Their sums tell afterwards
// whether that was right, and if not, the tile is done again with care.
#pragma once

#include <cuda/std/utility>

#include "cuda/attention/tile_logits.cuh"
#include "cuda/tile/online_softmax.cuh"

#ifndef XEXP
#define XEXP core::power_of_two
#endif
#ifndef XMAXN
#define XMAXN Scores::kPerRow
#endif
namespace latentia::gpu {

// The arithmetic, whatever the job.
template <class Traits>
struct Weigher {
  using Scores = typename Traits::Scores;
  using Sums = typename Traits::Sums;
  using Weights = typename Traits::Weights;
  using States = OnlineSoftmax<Scores>;

  // Raises each row's peak to its largest logit, and rescales the sums of the job's earlier tiles, if it has any.
  __device__ __forceinline__ static void weigh_carefully(Scores& scores, States& states, Weights& weights, Sums& sums,
                                                  bool opens_job, float scale_log2, auto drop) {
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
      const float largest = Scores::reduce_row(reduce_own<XMAXN>(scores, i, kLarger), kLarger);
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
    for (int k = 0; k < Scores::kPerRow; ++k) scores.at(i, k) = XEXP(fmaf(scores.at(i, k), scale, -peak));
    return reduce_own<Scores::kPerRow>(scores, i, kSum);
  }

  // An accumulator's layout is that of an operand in registers.
  __device__ __forceinline__ static void pack(const Scores& powers, Weights& weights) {
#pragma unroll
    for (int step = 0; step < Traits::kTileKeys / kStepDepth; ++step) {
#ifdef XTRUNC
      const auto pr = [&](int j) { return __byte_perm(__float_as_uint(powers.values[8 * step + j]) + XTRUNC, __float_as_uint(powers.values[8 * step + j + 1]) + XTRUNC, 0x7632); };
      weights[step] = {pr(0), pr(2), pr(4), pr(6)};
#else
      weights[step] = pack_step<typename Traits::Element>(powers, step);
#endif
    }
  }
};

template <class Traits>
class TileSoftmax {
  using Base = Weigher<Traits>;
  using Scores = typename Traits::Scores;
  using Sums = typename Traits::Sums;
  using Weights = typename Traits::Weights;
  using States = OnlineSoftmax<Scores>;

 public:
  // For the tile that starts at `column`.
  __device__ __forceinline__ TileSoftmax(const AttentionParams& params, const core::Job& job, int column)
      : params_(params), job_(job), column_(column) {}

  __device__ __forceinline__ void screen(Scores& scores, core::Range unmasked, const RowChanges& rows) {
    if (changes_logits()) changed_scale_ = logits().change(scores, rows);
    if (column_<unmasked.begin | column_ + Traits::kTileKeys> unmasked.end) logits().hide(scores);
  }

  // Turns the scores of a job's first tile into weights, in place.
  __device__ __forceinline__ void open(Scores& scores, States& states) const {
    float decays[Scores::kRows];
    Base::exponentiate(scores, states, decays, true, scale_log2());
    if (drops_weights()) logits().drop(scores);
  }

  // False if the tile needs weigh_carefully().
  __device__ __forceinline__ bool weigh_quickly(const Scores& scores, States& states, Weights& weights) const {
    // Under ALiBi, nearly every tile raises the peaks.
    if (drops_weights() || (Traits::kHasEveryOption && params_.problem.changes.alibi_slopes.data)) return false;
    Scores powers = scores;
    float masses[Scores::kRows];
    bool needs_care[Scores::kRows];
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      masses[i] = Base::weigh_row(powers, i, scale_log2(), states.peaks[i]);
      needs_care[i] = masses[i] > kLargestMass | Base::is_large(states.peaks[i]);
    }
    Base::pack(powers, weights);
    if (__any_sync(kAllLanes, needs_care[0] | needs_care[1])) [[unlikely]] {
      // The other rows may be another request's, which must not change this one's bits.
      const auto is_live = [&](int i) { return JobRow(params_.packing, job_, late_thread_index(), i).is_live; };
      if (__any_sync(kAllLanes, (needs_care[0] & is_live(0)) | (needs_care[1] & is_live(1)))) return false;
    }
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) states.masses[i] += masses[i];
    return true;
  }

  __device__ __forceinline__ void weigh_carefully(Scores& scores, States& states, Weights& weights, Sums& sums,
                                                  bool opens_job) const {
    Base::weigh_carefully(scores, states, weights, sums, opens_job, scale_log2(), [&](Scores& powers) {
      if (drops_weights()) logits().drop(powers);
    });
  }

 private:
  static constexpr float kLargestMass = 4096;  // of a thread's weights in a row, so that each fits fp16

  __device__ __forceinline__ TileLogits<Traits> logits() const { return {params_, job_, column_}; }

  __device__ __forceinline__ bool changes_logits() const {
    return Traits::kHasEveryOption && (params_.problem.changes || params_.problem.cache.is_fp8);
  }

  __device__ __forceinline__ bool drops_weights() const { return Traits::kHasEveryOption && params_.problem.dropout; }
  __device__ __forceinline__ float scale_log2() const {
    return (Traits::kHasEveryOption ? changed_scale_ : params_.problem.scale) * core::kLog2E;
  }

  const AttentionParams& params_;
  const core::Job& job_;
  const int column_;
  float changed_scale_ = params_.problem.scale;
};

}  // namespace latentia::gpu
