// What happens to a tile of scores besides the softmax: the logit changes, the mask and dropout.
#pragma once

#include "cuda/attention/tanh.cuh"
#include "cuda/attention/traits.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu {

// `first` is the place in a row of the thread's first score of the box.
template <class Scores>
__device__ __forceinline__ void hide_in_box(Scores& scores, int first, auto is_hidden) {
#pragma unroll
  for (int k = first; k < first + RowsOnM<core::kBoxKeys>::kPerRow; ++k) {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      if (is_hidden(i, Scores::column_offset(k))) scores.at(i, k) = -core::kInf;
    }
  }
}

// What the changes need from global memory. A thread reads it once a job.
struct RowChanges {
  float scale;
  float slopes[2];
};

template <class Traits>
class TileLogits {
  using Scores = typename Traits::Scores;
  static constexpr int kPerBox = Scores::kPerRow / Traits::kTileBoxes;

 public:
  __device__ __forceinline__ TileLogits(const AttentionParams& params, const core::Job& job, int first_column)
      : params_(params), problem_(params.problem), job_(job), first_column_(first_column) {}

  __device__ __forceinline__ RowChanges row_changes() const {
    RowChanges rows{.scale = problem_.scale * problem_.cache.keys.scale.at(job_.request_index, job_.kv_head)};
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      rows.slopes[i] = problem_.changes.alibi_slopes.at(job_.request_index, row(i).head);
    }
    return rows;
  }

  // Applies the changes to raw scores, and gives the positive factor that still turns them into natural-log logits.
  __device__ __forceinline__ float change(Scores& scores, const RowChanges& rows) const {
    const core::LogitChanges& changes = problem_.changes;
    float scale = rows.scale;
    if (changes.softcap > 0) {
      take_tanh(scores.values, scale * core::reciprocal(changes.softcap));
      scale = changes.softcap;
    }
    if (!changes.alibi_slopes.data && !changes.bias.data && __all_sync(kAllLanes, scale > 0 && scale < 0x1p100F))
      return scale;
#pragma unroll
    for (float& score : scores.values) score *= scale;
    if (changes.alibi_slopes.data) add_slopes(scores, rows);
    if (!changes.bias.data) return 1;
    if (changes.bias_dtype == core::Dtype::kFloat32) {
      add_bias<float>(scores);
    } else {
      add_bias<typename Traits::Element>(scores);
    }
    return 1;
  }

  // Hidden keys lie at a tile's ends, so each end is masked only as far in as some row of the warp needs.
  __device__ __forceinline__ void hide(Scores& scores) const {
    const core::KeySet seen[] = {own_columns(0), own_columns(1)};
    const int last_begin = max(seen[0].window.begin, seen[1].window.begin);
#pragma unroll
    for (int first = 0; first < Scores::kPerRow; first += kPerBox) {
      if (!__any_sync(kAllLanes, Scores::column_offset(first) < last_begin)) break;
      hide_in_box(scores, first, [&](int i, int column) {
        // Sink tokens begin within the first box.
        const bool is_sink = (first > 0 | column >= seen[i].sinks.begin) & column < seen[i].sinks.end;
        return column < seen[i].window.begin & !(Traits::kHasSinkTokens & is_sink);
      });
    }

    const int last = job_.columns.end - own_origin();
    const int ends[] = {min(max(seen[0].window.end, seen[0].sinks.end), last),
                        min(max(seen[1].window.end, seen[1].sinks.end), last)};
#pragma unroll
    for (int first = Scores::kPerRow - kPerBox; first >= 0; first -= kPerBox) {
      if (!__any_sync(kAllLanes, Scores::column_offset(first + kPerBox - 1) >= min(ends[0], ends[1]))) break;
      hide_in_box(scores, first, [&](int i, int column) { return column >= ends[i]; });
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

  __device__ __forceinline__ int own_origin() const { return first_column_ + Scores::first_column(thread_); }

  // What row i sees, in columns from the thread's first of the tile. Without sink tokens, theirs end before any column.
  __device__ __forceinline__ core::KeySet own_columns(int i) const {
    const core::KeySet keys = Traits::in_mode(problem_.mask.visible(job_.request.sequence, row(i).query));
    const auto [sinks, window] = Traits::boxes_of(job_).end_to_end(keys);
    const int origin = own_origin();
    return {{sinks.begin - origin, keys.sinks.empty() ? INT32_MIN : sinks.end - origin},
            {window.begin - origin, window.end - origin}};
  }

  __device__ __forceinline__ void add_slopes(Scores& logits, const RowChanges& rows) const {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const int own = problem_.mask.own_key(job_.request.sequence, row(i).query);
#pragma unroll
      for (int first = 0; first < Scores::kPerRow; first += kPerBox) {
        // Conversions share the exponentials' unit, so a box has only one.
        const auto distance = static_cast<float>(own - key(first));
#pragma unroll
        for (int k = 0; k < kPerBox; ++k) {
          float& logit = logits.at(i, first + k);
          logit = fmaf(-rows.slopes[i], fabsf(distance - Scores::column_offset(k)), logit);
        }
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
  const unsigned thread_ = Traits::thread_index();
};

}  // namespace latentia::gpu
