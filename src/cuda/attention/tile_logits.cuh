// What happens to a tile of scores besides the softmax: the logit changes, the mask and dropout.
#pragma once

#include "cuda/attention/traits.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu {

template <class Traits>
class TileLogits {
  using Scores = typename Traits::Scores;
  static constexpr int kPerBox = Scores::kPerRow / Traits::kTileBoxes;

 public:
  __device__ __forceinline__ TileLogits(const AttentionParams& params, const core::Job& job, int first_column)
      : params_(params), problem_(params.problem), job_(job), first_column_(first_column) {}

  // Turns raw scores into logits, in natural-log units.
  __device__ __forceinline__ void change(Scores& scores) const {
    const core::LogitChanges& changes = problem_.changes;
    const float scale = problem_.scale * problem_.cache.keys.scale.at(job_.request_index, job_.kv_head);
#pragma unroll
    for (float& score : scores.values) score *= scale;
    if (changes.softcap > 0) {
#pragma unroll
      for (float& logit : scores.values) logit = changes.capped(logit);
    }
    if (changes.alibi_slopes.data) add_slopes(scores);
    if (!changes.bias.data) return;
    if (changes.bias_dtype == core::Dtype::kFloat32) return add_bias<float>(scores);
    add_bias<typename Traits::Element>(scores);
  }

  __device__ __forceinline__ void hide(Scores& scores) const {
    const core::KeyTiles boxes = Traits::boxes_of(job_);
    core::KeySet columns[Scores::kRows];
    std::uint64_t visible[Scores::kRows];
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      columns[i] = boxes.end_to_end(problem_.mask.visible(job_.request.sequence, row(i).query));
      visible[i] = bits_of(columns[i].window);
    }
    if (Traits::kHasSinkTokens && __any_sync(kAllLanes, first_column_ < boxes.sink_tiles() * core::kBoxKeys)) {
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) visible[i] |= bits_of(columns[i].sinks);
    }
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const std::uint32_t words[] = {static_cast<std::uint32_t>(visible[i]),
                                     static_cast<std::uint32_t>(visible[i] >> 32)};
#pragma unroll
      for (int k = 0; k < Scores::kPerRow; ++k) {
        if ((words[k / 32] & 1U << k % 32) == 0) scores.at(i, k) = -core::kInf;
      }
    }
  }

  __device__ __forceinline__ void drop(Scores& weights) const {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const JobRow own = row(i);
      const unsigned stream = job_.request_index * problem_.heads + own.head;
#pragma unroll
      for (int first = 0; first < Scores::kPerRow; first += kPerBox) {
        const core::RandomWords draw = problem_.dropout.draw(stream, own.query, key(first));
#pragma unroll
        for (int k = first; k < first + kPerBox; ++k) {
          // Within a draw, a key's word does not depend on the thread.
          if (!problem_.dropout.keeps(draw, Scores::column_offset(k))) weights.at(i, k) = 0;
        }
      }
    }
  }

 private:
  __device__ __forceinline__ JobRow row(int i) const { return {params_.packing, job_, thread_, i}; }

  // The position of the thread's k-th score in a row.
  __device__ __forceinline__ int key(int k) const {
    const int box = first_column_ / core::kBoxKeys + k / kPerBox;
    return Traits::boxes_of(job_).keys(box).begin + Scores::first_column(thread_) + Scores::column_offset(k % kPerBox);
  }

  __device__ __forceinline__ std::uint64_t bits_of(core::Range columns) const {
    return core::bits_of_columns<Traits::kTileKeys>(job_.clipped(columns),
                                                    first_column_ + Scores::first_column(thread_));
  }

  __device__ __forceinline__ void add_slopes(Scores& logits) const {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const float slope = problem_.changes.alibi_slopes.at(job_.request_index, row(i).head);
      const int own = problem_.mask.own_key(job_.request.sequence, row(i).query);
#pragma unroll
      for (int k = 0; k < Scores::kPerRow; ++k) {
        logits.at(i, k) = core::LogitChanges::sloped(logits.at(i, k), slope, own, key(k));
      }
    }
  }

  template <class Bias>
  __device__ __forceinline__ void add_bias(Scores& logits) const {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const int token = job_.request.first_token + row(i).query;
      const auto* bias =
          reinterpret_cast<const Bias*>(problem_.changes.bias.at(job_.request_index, token, row(i).head));
#pragma unroll
      for (int k = 0; k < Scores::kPerRow; ++k) {
        const float value = key(k) < job_.request.sequence.keys.end ? static_cast<float>(bias[key(k)]) : 0;
        constexpr float kLowest = core::LogitChanges::kLowestBias;
        logits.at(i, k) += value < kLowest && value != -core::kInf ? kLowest : value;
      }
    }
  }

  const AttentionParams& params_;
  const core::AttentionProblem& problem_;
  const core::Job& job_;
  const int first_column_;
  const unsigned thread_ = late_thread_index();
};

}  // namespace latentia::gpu
