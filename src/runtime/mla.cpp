#include "latentia/mla.h"

#include <algorithm>

#include "runtime/cache.h"
#include "runtime/errors.h"
#include "runtime/operators.h"

namespace latentia {
namespace runtime {
namespace {

void set_uniform_batch(core::MlaProblem& problem, const MlaOptions& options, const Tensor& q) {
  q.require_rank(4, "[batch, tokens, heads, latent_dim], or [tokens, heads, latent_dim] with q_offsets");
  if (options.max_q_len) reject("max_q_len is ", *options.max_q_len, "; it is only taken with q_offsets");
  problem.batch = q.count(0);
  problem.max_q_len = q.count(1, core::kMaxTokens);
  require_countable_rows(q.name(), problem.batch, problem.max_q_len, std::max(q.count(2), 1));
  problem.tokens = problem.batch * problem.max_q_len;
}

void set_packed_batch(core::MlaProblem& problem, const DLTensor* q_offsets, const MlaOptions& options,
                      const Tensor& q) {
  const Offsets offsets = checked_offsets(q_offsets, q);
  problem.q_offsets = offsets.values;
  problem.batch = offsets.batch;
  problem.tokens = q.count(0);
  if (!options.max_q_len) reject("max_q_len is missing; with q_offsets it must bound each request's query tokens");
  const int least = std::min(problem.tokens, 1);
  if (*options.max_q_len < least || *options.max_q_len > core::kMaxTokens) {
    reject("max_q_len is ", *options.max_q_len, "; it must be from ", least, " to ", core::kMaxTokens);
  }
  problem.max_q_len = std::min(static_cast<int>(*options.max_q_len), problem.tokens);
  require_countable_rows(q.name(), 1, problem.tokens, q.count(1));
  require_countable_rows({"max_q_len"}, problem.batch, problem.max_q_len, q.count(1));
}

void set_keys(core::MlaProblem& problem, const MlaInputs& inputs, const Tensor& q) {
  problem.cache = checked_cache(inputs.cache, Tensor(kCacheData, inputs.cache.data, q));
  if (problem.cache.format != core::Format::kPlain) {
    refuse("cache has format ", format_name(problem.cache), "; mla takes no FP8 cache, but sparse_mla does");
  }
  const bool has_offsets = inputs.q_offsets != nullptr;
  problem.page_table = checked_page_table(Tensor({"page_table"}, inputs.page_table, q), problem.batch, has_offsets,
                                          problem.cache.page_size);

  const auto per_request = [&](Name name, const DLTensor* given) {
    const Tensor tensor(name, given, q);
    tensor.require_shape({problem.batch}, batch_source(has_offsets));
    return tensor.indices();
  };
  problem.kv_lengths = per_request({"kv_lengths"}, inputs.kv_lengths);
  if (inputs.kv_starts != nullptr) problem.kv_starts = per_request({"kv_starts"}, inputs.kv_starts);
}

// No request is longer than kMaxTokens, so a larger count means the same.
int bounded(std::int64_t tokens) {
  return tokens < 0 ? core::kMaxTokens : static_cast<int>(std::min<std::int64_t>(tokens, core::kMaxTokens));
}

core::Mask checked_mask(const MlaOptions& options) {
  if (options.sink_tokens < 0) reject("sink_tokens is ", options.sink_tokens, "; it must not be negative");
  return {.causal = options.causal,
          .align_top_left = options.align == Align::kTopLeft,
          .left = bounded(options.window.left),
          .right = bounded(options.window.right),
          .sink_tokens = bounded(options.sink_tokens)};
}

}  // namespace

AttentionCall<core::MlaProblem> checked_call(Purpose purpose, const MlaInputs& inputs, const Results& results,
                                             const MlaOptions& options) {
  const Tensor q(kQLatent, inputs.q_latent);
  const Target target = target_of(q, options.stream);
  core::MlaProblem problem;
  if (inputs.q_offsets == nullptr) {
    set_uniform_batch(problem, options, q);
  } else {
    set_packed_batch(problem, inputs.q_offsets, options, q);
  }
  set_keys(problem, inputs, q);
  set_queries(problem, checked_queries(q, inputs.q_rope, problem.cache));
  problem.mask = checked_mask(options);
  problem.results = checked_results(purpose, results, options.sinks, q);
  return {purpose, target, problem, q, options};
}

}  // namespace runtime

MlaPlan plan_mla(const MlaInputs& inputs, const Results& results, const MlaOptions& options) {
  return runtime::checked_call(runtime::Purpose::kPlan, inputs, results, options).plan();
}

void mla(const MlaInputs& inputs, const Results& results, const MlaOptions& options) {
  runtime::checked_call(runtime::Purpose::kRun, inputs, results, options).run();
}

}  // namespace latentia
