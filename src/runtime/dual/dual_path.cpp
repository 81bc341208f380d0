// The checks of dual_path_mla, and of mla's shared prefix.
#include "latentia/dual_path.h"

#include <algorithm>

#include "runtime/batch.h"
#include "runtime/cache.h"
#include "runtime/dual/call.h"
#include "runtime/errors.h"
#include "runtime/latent_queries.h"
#include "runtime/operators.h"

namespace latentia {
namespace runtime {
namespace {

PathShape shape_of(const core::MlaProblem& whole) {
  return {.batch = whole.batch,
          .heads = whole.heads,
          .max_q_len = whole.max_q_len,
          .tokens = whole.tokens,
          .context = whole.page_table.capacity,
          .dtype = whole.q_dtype,
          .format = whole.cache.format,
          .latent_dim = whole.cache.latent.width,
          .rope_dim = whole.cache.rope.width};
}

int checked_shared_prefix(std::int64_t shared_prefix, const core::MlaProblem& whole) {
  if (shared_prefix < 0 || shared_prefix > whole.page_table.capacity) {
    reject("shared_prefix is ", shared_prefix, "; it must be from 0 to ", whole.page_table.capacity,
           ", the tokens that a row of page_table can hold");
  }
  return static_cast<int>(shared_prefix);
}

void set_queries(core::MlaProblem& whole, const Tensor& q, const DLTensor* q_rope, const Weights& weights) {
  const int row_axes = q.shape().rank - 1;
  Extents shape = q.shape().with_last(weights.keys.outputs);
  shape.values[row_axes - 1] = weights.heads;
  q.require_shape(shape, "w_k");
  q.require_contiguous_rows();
  const bool may_differ = weights.dtype == core::Dtype::kFloat32 || whole.cache.format != core::Format::kPlain;
  if (!may_differ) q.require_dtype(whole.cache.dtype, "the cache");
  whole.q_latent = q.rows(row_axes);
  whole.q_dtype = weights.dtype;
  whole.heads = weights.heads;
  require_gpu_alignment(q, whole.q_latent);

  if (q_rope == nullptr && whole.cache.rope.width == 0) return;
  const Tensor rope({"q_rope"}, q_rope, q);
  rope.require_shape(shape.with_last(whole.cache.rope.width), "q and the cache's rope_dim");
  rope.require_dtype(weights.dtype, "q");
  rope.require_contiguous_rows();
  if (whole.cache.rope.width > 0) whole.q_rope = rope.rows(row_axes);
}

void set_expanded(Paths& paths, const ExpandedCache& given, const Weights& weights, const Tensor& q) {
  PathShape& shape = paths.shape;
  paths.expanded = checked_expanded(given, weights, shape.rope_dim, q);
  const core::ExpandedRanges& ranges = paths.expanded.ranges;
  if (ranges.is_newest && ranges.groups != shape.batch) {
    reject("expanded.k has ", ranges.groups, " groups; with the newest positions it must have one for each of the ",
           shape.batch, " requests");
  }
  if (!ranges.is_newest && ranges.groups != 1 && (!ranges.group_offsets || ranges.groups == 0)) {
    reject("expanded.k has ", ranges.groups, " groups; a prefix must have one, or several and their group_offsets");
  }
  if (shape.shared_prefix > 0 && (ranges.is_newest || ranges.groups > 1)) {
    reject("shared_prefix is ", shape.shared_prefix, "; with expanded, that must be one prefix for the whole batch");
  }
  if (ranges.length == 0) return;
  shape.expanded = ranges.length;
  shape.is_newest = ranges.is_newest;
  shape.groups = ranges.groups;
  require_countable_rows({"expanded.k"}, ranges.is_newest ? 1 : ranges.groups, shape.tokens, shape.heads);
}

// Opens a checked call of mla.
struct WholeCall : Call<core::MlaProblem> {
  explicit WholeCall(const Call& call) : Call(call) {}
  using Call::problem;
};

}  // namespace

DividedCall checked_call(Purpose purpose, const DualPathInputs& inputs, const Results& results,
                         const DualPathOptions& options) {
  const Tensor q({"q"}, inputs.q);
  Paths paths{.target = target_of(q, options.stream), .kernel = options.kernel, .plan = options.plan};
  paths.target.launch.splits = checked_splits(options.splits);
  core::MlaProblem& whole = paths.whole;
  const Requests requests(q, inputs.q_offsets);
  requests.describe(whole, options.max_q_len);
  set_keys(whole, {.cache = inputs.cache, .page_table = inputs.page_table, .kv_lengths = inputs.kv_lengths}, requests,
           q);
  const Weights& weights = paths.weights.emplace(checked_weights(inputs.weights, whole.cache, q, paths.target));
  set_queries(whole, q, inputs.q_rope, weights);
  whole.mask.causal = options.causal;
  whole.scale = checked_scale({"scale"}, options.scale);
  whole.results = checked_results(purpose, results, options.sinks, q.with_width(weights.values.outputs));
  if (results.out != nullptr) require_gpu_alignment(Tensor({"out"}, results.out), whole.results.out);

  PathShape& shape = paths.shape = shape_of(whole);
  shape.key_dim = weights.keys.outputs;
  shape.value_dim = weights.values.outputs;
  if (options.context) shape.context = checked_count({"context"}, *options.context);
  shape.shared_prefix = checked_shared_prefix(options.shared_prefix, whole);
  if (inputs.expanded) set_expanded(paths, *inputs.expanded, weights, q);
  whole.batch_invariant = options.batch_invariant;
  if (whole.batch_invariant) shape.expanded = shape.shared_prefix = 0;
  if (shape.shared_prefix <= shape.expanded || shape.batch == 1 || !as_one_request(whole.q_rope, whole)) {
    shape.shared_prefix = 0;
  }
  return {paths, purpose == Purpose::kRun ? options.workspace : nullptr, q};
}

// Sharing changes no result, so a call whose queries cannot be packed takes the one path.
DividedCall checked_shared_prefix_call(Purpose purpose, const MlaInputs& inputs, const Results& results,
                                       const MlaOptions& options) {
  MlaOptions unshared = options;
  unshared.workspace = nullptr;
  const WholeCall call(checked_call(purpose, inputs, results, unshared));
  const core::MlaProblem& whole = call.problem();
  Paths paths{.target = call.target(),
              .shape = shape_of(whole),
              .whole = whole,
              .kernel = options.kernel,
              .plan = options.plan};
  paths.target.launch.splits = checked_splits(options.splits);
  const int shared_prefix = checked_shared_prefix(options.shared_prefix, whole);
  const core::Mask& mask = whole.mask;
  const bool sees_whole_prefix = mask.left == core::kMaxTokens && (mask.causal || mask.right == core::kMaxTokens) &&
                                 !mask.align_top_left && !whole.kv_starts;
  if (sees_whole_prefix && !whole.batch_invariant && whole.batch > 1 && as_one_request(whole.q_latent, whole) &&
      as_one_request(whole.q_rope, whole)) {
    paths.shape.shared_prefix = shared_prefix;
  }
  return {paths, purpose == Purpose::kRun ? options.workspace : nullptr, Tensor(kQLatent, inputs.q_latent)};
}

}  // namespace runtime

Plan plan_dual_path_mla(const DualPathInputs& inputs, const Results& results, const DualPathOptions& options) {
  return runtime::checked_call(runtime::Purpose::kPlan, inputs, results, options).plan();
}

void dual_path_mla(const DualPathInputs& inputs, const Results& results, const DualPathOptions& options) {
  runtime::checked_call(runtime::Purpose::kRun, inputs, results, options).run();
}

}  // namespace latentia
