#include "runtime/mla.h"

#include <algorithm>
#include <limits>

#include "runtime/cache.h"
#include "runtime/errors.h"
#include "runtime/results.h"
#include "runtime/selection.h"
#include "runtime/workspace.h"

namespace latentia {
namespace runtime {
namespace {

void set_queries(core::MlaProblem& problem, const MlaInputs& inputs, const Tensor& q) {
  if (inputs.q_offsets == nullptr) {
    q.require_rank(4, "[batch, tokens, heads, latent_dim], or [tokens, heads, latent_dim] with q_offsets");
  } else {
    q.require_rank(3, "[tokens, heads, latent_dim], as q_offsets is given");
  }
  const int row_axes = q.shape().rank - 1;
  problem.q_dtype = q.float_dtype();
  problem.cache = checked_cache(inputs.cache, Tensor(kCacheData, inputs.cache.data, q));
  if (q.place().is_gpu && problem.q_dtype == core::Dtype::kFloat32) {
    refuse("q_latent has dtype float32; on a GPU it must be ", name_of(problem.cache.dtype), ", like the cache");
  }
  if (problem.q_dtype != core::Dtype::kFloat32) q.require_dtype(problem.cache.dtype, "the cache");
  q.require_shape(q.shape().with_last(problem.cache.latent.width), "the cache's latent_dim");
  q.require_contiguous_rows();
  problem.q_latent = q.rows(row_axes);
  problem.heads = q.count(row_axes - 1);

  if (inputs.q_rope == nullptr && problem.cache.rope.width == 0) return;
  const Tensor q_rope({"q_rope"}, inputs.q_rope, q);
  q_rope.require_shape(q.shape().with_last(problem.cache.rope.width), "q_latent and the cache's rope_dim");
  q_rope.require_dtype(problem.q_dtype, "q_latent");
  q_rope.require_contiguous_rows();
  if (problem.cache.rope.width > 0) problem.q_rope = q_rope.rows(row_axes);
}

void set_uniform_batch(core::MlaProblem& problem, const MlaOptions& options, const Tensor& q) {
  if (options.max_q_len) reject("max_q_len is ", *options.max_q_len, "; it is only taken with q_offsets");
  problem.batch = q.count(0);
  problem.max_q_len = q.count(1, core::kMaxTokens);
  require_countable_rows(q.name(), problem.batch, problem.max_q_len, std::max(problem.heads, 1));
  problem.tokens = problem.batch * problem.max_q_len;
}

void set_packed_batch(core::MlaProblem& problem, const DLTensor* q_offsets, const MlaOptions& options,
                      const Tensor& q) {
  const Tensor offsets({"q_offsets"}, q_offsets, q);
  if (offsets.shape().rank != 1 || offsets.empty()) {
    reject("q_offsets has shape ", offsets.shape(), "; it must be [batch + 1]");
  }
  problem.q_offsets = offsets.indices();
  problem.batch = offsets.count(0) - 1;
  problem.tokens = q.count(0);
  if (!options.max_q_len) reject("max_q_len is missing; with q_offsets it must bound each request's query tokens");
  const int least = std::min(problem.tokens, 1);
  if (*options.max_q_len < least || *options.max_q_len > core::kMaxTokens) {
    reject("max_q_len is ", *options.max_q_len, "; it must be from ", least, " to ", core::kMaxTokens);
  }
  problem.max_q_len = std::min(static_cast<int>(*options.max_q_len), problem.tokens);
  require_countable_rows(q.name(), 1, problem.tokens, problem.heads);
  require_countable_rows({"max_q_len"}, problem.batch, problem.max_q_len, problem.heads);
}

void set_keys(core::MlaProblem& problem, const MlaInputs& inputs, const Tensor& q) {
  const char* batch_source = inputs.q_offsets == nullptr ? "the batch of q_latent" : "the batch of q_offsets";
  const Tensor table({"page_table"}, inputs.page_table, q);
  table.require_rank(2, "[batch, pages per request]");
  table.require_shape({problem.batch, table.shape()[1]}, batch_source);
  const core::Indices pages = table.indices();
  const std::int64_t capacity = std::int64_t{table.count(1)} * problem.cache.page_size;
  problem.page_table = {.pages = pages,
                        .entries_per_request = table.stride(0) / table.stride(1),
                        .capacity = static_cast<int>(std::min<std::int64_t>(capacity, core::kMaxTokens))};

  const auto per_request = [&](Name name, const DLTensor* given) {
    const Tensor tensor(name, given, q);
    tensor.require_shape({problem.batch}, batch_source);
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

float checked_scale(double scale) {
  using Limits = std::numeric_limits<float>;
  if (scale >= Limits::min() && scale <= Limits::max()) return static_cast<float>(scale);
  reject("scale is ", scale, "; it must be positive and finite as a float32");
}

int checked_splits(std::optional<std::int64_t> splits) {
  if (!splits) return 0;
  if (*splits < 1) reject("splits is ", *splits, "; it must be at least 1");
  return bounded(*splits);
}

const core::MlaKernel& chosen_kernel(const MlaOptions& options, const core::MlaProblem& problem, const Target& target) {
  if (options.plan == nullptr) {
    return options.kernel ? named_kernel(*options.kernel, "kernel", problem, target) : best_kernel(problem, target);
  }
  if (options.kernel && *options.kernel != options.plan->kernel) {
    reject("kernel is '", *options.kernel, "' and plan.kernel is '", options.plan->kernel, "'; they must agree");
  }
  return named_kernel(options.plan->kernel, "plan.kernel", problem, target);
}

std::byte* checked_workspace(const DLTensor* given, std::size_t bytes, const Tensor& q) {
  const Tensor workspace({"workspace"}, given, q);
  workspace.require_bytes();
  workspace.require_rank(1, "[bytes]");
  workspace.require_contiguous_rows();
  if (static_cast<std::size_t>(workspace.shape()[0]) < bytes) {
    reject("workspace has ", workspace.shape()[0], " bytes; this call needs ", bytes, ", as plan_mla reports");
  }
  return workspace.data();
}

}  // namespace

MlaCall::MlaCall(Purpose purpose, const MlaInputs& inputs, const Results& results, const MlaOptions& options) {
  const Tensor q({"q_latent"}, inputs.q_latent);
  target_ = target_of(q, options.stream);
  target_.launch.splits = checked_splits(options.splits);

  set_queries(problem_, inputs, q);
  if (inputs.q_offsets == nullptr) {
    set_uniform_batch(problem_, options, q);
  } else {
    set_packed_batch(problem_, inputs.q_offsets, options, q);
  }
  set_keys(problem_, inputs, q);
  problem_.mask = checked_mask(options);
  problem_.scale = checked_scale(options.scale);
  problem_.batch_invariant = options.batch_invariant;
  problem_.results = (purpose == Purpose::kRun ? checked_results : assumed_results)(results, options.sinks, q);
  if (!q.empty() && problem_.results.out.data == q.data()) {
    reject("out starts where q_latent does; they must not overlap");
  }

  kernel_ = &chosen_kernel(options, problem_, target_);
  if (has_rows(problem_)) {
    workspace_bytes_ = with_room_to_align(kernel_->workspace_bytes(problem_, target_.launch.device));
  }
  if (purpose == Purpose::kRun && options.workspace != nullptr) {
    set_workspace(checked_workspace(options.workspace, workspace_bytes_, q));
  }
}

void MlaCall::set_workspace(std::byte* memory) {
  if (workspace_bytes_ > 0) target_.launch.workspace = align_workspace(memory);
}

void MlaCall::run() const {
  if (!has_rows(problem_)) return;
  target_.backend->mla(*kernel_, problem_, target_.launch, lacks_workspace() ? workspace_bytes_ : 0);
}

}  // namespace runtime

MlaPlan plan_mla(const MlaInputs& inputs, const Results& results, const MlaOptions& options) {
  return runtime::MlaCall(runtime::MlaCall::Purpose::kPlan, inputs, results, options).plan();
}

void mla(const MlaInputs& inputs, const Results& results, const MlaOptions& options) {
  runtime::MlaCall(runtime::MlaCall::Purpose::kRun, inputs, results, options).run();
}

}  // namespace latentia
