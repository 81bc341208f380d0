// A job's softmax, a tile at a time.
//
// Most tiles raise no row's peak, so their weights are computed without looking for one. Their sums tell afterwards
// whether that was right, and if not, the tile is done again with care.
#pragma once

#include "cuda/attention/tile_logits.cuh"
#include "cuda/attention/weigher.cuh"

namespace latentia::gpu {

template <class Traits>
class TileSoftmax {
  using Arithmetic = Weigher<Traits>;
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
    Arithmetic::exponentiate(scores, states, decays, true, scale_log2());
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
      masses[i] = Arithmetic::weigh_row(powers, i, scale_log2(), states.peaks[i]);
      needs_care[i] = masses[i] > kLargestMass | Arithmetic::is_large(states.peaks[i]);
    }
    Arithmetic::pack(powers, weights);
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
    Arithmetic::weigh(scores, states, weights, sums, opens_job, scale_log2(), [&](Scores& powers) {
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
