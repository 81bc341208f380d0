// A job's softmax, a tile at a time.
//
// Most tiles raise no row's peak, so their weights are computed without looking for one. Their sums tell afterwards
// whether that was right, and if not, the tile is done again with care.
#pragma once

#include "cuda/attention/tile_logits.cuh"
#include "cuda/tile/online_softmax.cuh"

namespace latentia::gpu {

template <class Traits>
class TileSoftmax {
  using Scores = typename Traits::Scores;
  using Sums = typename Traits::Sums;
  using Weights = typename Traits::Weights;
  using States = OnlineSoftmax<Scores>;

 public:
  // For the tile that starts at `column`.
  __device__ __forceinline__ TileSoftmax(const AttentionParams& params, const core::Job& job, int column)
      : params_(params), job_(job), column_(column) {}

  __device__ __forceinline__ void screen(Scores& scores, core::Range unmasked) const {
    if (changes_logits()) logits().change(scores);
    if (column_<unmasked.begin | column_ + Traits::kTileKeys> unmasked.end) logits().hide(scores);
  }

  // False if the tile needs weigh_carefully().
  __device__ __forceinline__ bool weigh_quickly(const Scores& scores, States& states, Weights& weights) const {
    if (drops_weights()) return false;
    Scores powers = scores;
    float masses[Scores::kRows];
    bool needs_care[Scores::kRows];
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
#pragma unroll
      for (int k = 0; k < Scores::kPerRow; ++k) {
        powers.at(i, k) = core::power_of_two(fmaf(powers.at(i, k), scale_log2(), -states.peaks[i]));
      }
      masses[i] = reduce_own<Scores::kPerRow>(powers, i, kSum);
      needs_care[i] = masses[i] > kLargestMass | fabsf(states.peaks[i]) > kLargestPeak;
    }
    pack(powers, weights);
    if (__any_sync(kAllLanes, needs_care[0] | needs_care[1])) [[unlikely]] {
      // The other rows may be another request's, which must not change this one's bits.
      const auto is_live = [&](int i) { return JobRow(params_.packing, job_, late_thread_index(), i).is_live; };
      if (__any_sync(kAllLanes, (needs_care[0] & is_live(0)) | (needs_care[1] & is_live(1)))) return false;
    }
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) states.masses[i] += masses[i];
    return true;
  }

  // Raises each row's peak to its largest logit, and rescales the sums of the job's earlier tiles, if it has any.
  __device__ __forceinline__ void weigh_carefully(Scores& scores, States& states, Weights& weights, Sums& sums,
                                                  bool opens_job) const {
    if (opens_job) states = {};
    const States before = states;
    WholeRowWarps warps;
    states.weigh(scores, scale_log2(), 0, warps);
    if (drops_weights()) logits().drop(scores);
    pack(scores, weights);
    if (opens_job) return;
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const float decay = core::power_of_two(before.peaks[i] - states.peaks[i]);
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; ++k) sums.at(i, k) *= decay;
    }
  }

 private:
  static constexpr float kLargestMass = 4096;  // of a thread's weights in a row, so that each fits fp16
  // A peak is a rounded product, and a fused multiply-add does not round. Past this, equal logits would weigh
  // unequally.
  static constexpr float kLargestPeak = 256;

  __device__ __forceinline__ TileLogits<Traits> logits() const { return {params_, job_, column_}; }

  __device__ __forceinline__ bool changes_logits() const {
    return Traits::kHasEveryOption && (params_.problem.changes || params_.problem.cache.is_fp8);
  }

  __device__ __forceinline__ bool drops_weights() const { return Traits::kHasEveryOption && params_.problem.dropout; }
  __device__ __forceinline__ float scale_log2() const {
    return (changes_logits() ? 1 : params_.problem.scale) * core::kLog2E;
  }

  // An accumulator's layout is that of an operand in registers.
  __device__ __forceinline__ static void pack(const Scores& powers, Weights& weights) {
#pragma unroll
    for (int step = 0; step < Traits::kTileKeys / kStepDepth; ++step) {
      weights[step] = pack_step<typename Traits::Element>(powers, step);
    }
  }

  const AttentionParams& params_;
  const core::Job& job_;
  const int column_;
};

}  // namespace latentia::gpu
