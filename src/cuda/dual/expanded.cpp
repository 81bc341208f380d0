// The launch of Hopper's kernel for expanded keys, between the latent path's kernel and the merge of its splits.
#include <algorithm>
#include <optional>

#include "cuda/dual/expanded_params.h"
#include "cuda/dual/forks.h"
#include "cuda/dual/steps.h"

namespace latentia::gpu {
namespace {

ExpandedParams params_of(const core::ExpandedAttention& attention) {
  const core::AttentionProblem& problem = attention.problem;
  const core::KvCache& cache = problem.cache;
  ExpandedParams params{.attention = attention};
  const auto encode = [&](CUtensorMap& map, const core::Rows& rows, int width, int tokens, int requests, int box_rows) {
    encode_map(
        map, rows.data, width,
        {{{tokens, rows.token_stride, box_rows}, {problem.heads, rows.head_stride}, {requests, rows.request_stride}}});
  };
  const auto encode_queries = [&](CUtensorMap& map, const core::Rows& rows, int width) {
    encode(map, rows, width, problem.q_offsets ? problem.tokens : problem.max_q_len,
           problem.q_offsets ? 1 : problem.batch, kExpandedBoxRows);
  };
  const auto encode_columns = [&](CUtensorMap& map, core::Rows rows, core::Range columns,
                                  int box_rows = kExpandedBoxRows) {
    rows.data += std::int64_t{columns.begin} * core::size_of(cache.dtype);
    encode(map, rows, columns.size(), cache.page_size, cache.pages, box_rows);
  };
  const int key_dim = attention.key_dim;
  encode_queries(params.queries, problem.q, key_dim);
  encode_queries(params.rope_queries, attention.q_rope, cache.keys.width - key_dim);
  encode_columns(params.keys[0], cache.keys.rows, {0, std::min(key_dim, kBoxColumns)});
  // Narrow keys come twice, and meet the queries' zeros the second time.
  encode_columns(params.keys[1], cache.keys.rows, {key_dim > kBoxColumns ? kBoxColumns : 0, key_dim});
  encode_columns(params.rope_keys, cache.keys.rows, {key_dim, cache.keys.width});
  encode_columns(params.values, cache.values.rows, {0, cache.values.width});
  encode_columns(params.value_rows, cache.values.rows, {0, cache.values.width}, 1);
  return params;
}

}  // namespace

void attend_between(const core::ExpandedAttention& attention, const core::Launch& launch,
                    const std::function<void()>& launch_latent) {
  const ExpandedParams params = params_of(attention);
  std::optional<SplitMerge> merge;
  {
    const MergeHolder holder(merge);
    launch_latent();
  }
  const bool is_half = attention.problem.q_dtype == core::Dtype::kFloat16;
  (is_half ? launch_expanded<core::Dtype::kFloat16> : launch_expanded<core::Dtype::kBfloat16>)(params, launch);
  if (merge) merge_splits(*merge, launch.stream);
}

}  // namespace latentia::gpu
