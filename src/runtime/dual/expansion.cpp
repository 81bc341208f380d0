// Filling an expanded cache, and choosing how much it should hold.
#include <algorithm>

#include "latentia/dual_path.h"
#include "runtime/cache.h"
#include "runtime/dual/arguments.h"
#include "runtime/dual/paths.h"
#include "runtime/dual/scratch.h"
#include "runtime/errors.h"

namespace latentia {
namespace runtime {
namespace {

core::PageTable checked_group_pages(const Tensor& table, int groups, int page_size) {
  const bool is_one_row = table.shape().rank == 1 && groups == 1;
  if (!is_one_row) {
    table.require_rank(2, "[groups, pages per group]");
    table.require_shape({groups, table.shape()[1]}, "the groups of expanded.k");
  }
  return {.pages = table.indices(),
          .entries_per_request = is_one_row ? 0 : table.step(0),
          .capacity = static_cast<int>(std::min<std::int64_t>(table.shape().last() * page_size, core::kMaxTokens))};
}

// For index tensors in host memory.
void check_expansion(const core::Route& route, int groups) {
  const core::Expansion& expansion = route.expansion;
  for (int group = 0; group < groups; ++group) {
    if (expansion.end(group) >= 0) continue;
    reject("lengths[", group, "] is ", expansion.lengths[group], "; it must be from 0 to ",
           expansion.page_table.capacity, ", the tokens that a row of page_table can hold");
  }
  for (int token = 0; token < route.tokens; ++token) {
    const core::Passage passage = route.passage(token);
    if (passage.kind != core::Passage::Kind::kLost) continue;
    reject("page_table has the page ", passage.from.request, " in row ", passage.to.request,
           "; a page in use must be one of the cache's ", expansion.pages);
  }
}

core::Rows for_every_head(const core::PagedRows& rows) { return {rows.data, rows.page_stride, rows.row_stride, 0}; }

// A quantised cache's tokens are decoded to this dtype on the way.
bool can_expand(const core::PagedCache& cache, core::Dtype dtype) { return cache.dtype == dtype; }

void expand(const core::Route& route, const core::Rows& latent, const core::Rows& rope, const Weights& weights,
            const core::KvCache& to, const Target& target) {
  const core::DualPathSteps& steps = steps_of(target);
  for (const auto& [matrices, pages] : {std::pair{weights.keys, to.keys}, std::pair{weights.values, to.values}}) {
    steps.project({.route = route,
                   .from = latent,
                   .weights = matrices,
                   .dtype = weights.dtype,
                   .results = {.out = pages.rows, .dtype = weights.dtype},
                   .heads = weights.heads},
                  target.launch, /*follows_wait=*/false);
  }
  core::Rows copies = to.keys.rows;
  copies.data += std::int64_t{weights.keys.outputs} * size_of(weights.dtype);
  steps.join({.route = route,
              .right = rope,
              .right_bytes = (to.keys.width - weights.keys.outputs) * size_of(weights.dtype),
              .to = copies,
              .heads = weights.heads},
             target.launch);
}

// Gathers a quantised cache's tokens into scratch memory first.
void decode_and_expand(core::Route route, const Extension& extension, const Weights& weights, const core::KvCache& to,
                       const Target& target) {
  const std::int64_t size = size_of(weights.dtype);
  std::int64_t latent_shape[] = {route.tokens, weights.keys.inputs};
  std::int64_t rope_shape[] = {route.tokens, to.keys.width - weights.keys.outputs};
  const std::int64_t slot_bytes = core::ceil_div(route.tokens, 2) * (2 * std::int64_t{sizeof(std::int64_t)});
  const std::int64_t latent_bytes = route.tokens * latent_shape[1] * size;
  const std::int64_t bytes = slot_bytes + latent_bytes + route.tokens * rope_shape[1] * size;
  with_scratch(target, with_room_to_align(bytes), [&](std::byte* scratch) {
    const DLTensor& like = *extension.weights.k;
    std::byte* const latent_rows = scratch + slot_bytes;
    std::byte* const rope_rows = latent_rows + latent_bytes;
    const DLTensor slots{scratch, like.device, 1, {kDLInt, 64, 1}, latent_shape};
    const DLTensor latent{latent_rows, like.device, 2, like.dtype, latent_shape};
    const DLTensor rope{rope_rows, like.device, 2, like.dtype, rope_shape};
    steps_of(target).list_slots(route, reinterpret_cast<std::int64_t*>(scratch), target.launch);
    extension.cache.gather(&slots, &latent, rope_shape[1] > 0 ? &rope : nullptr, extension.stream);
    route.expansion.is_gathered = true;
    expand(route, {.data = latent_rows, .token_stride = latent_shape[1] * size},
           {.data = rope_rows, .token_stride = rope_shape[1] * size}, weights, to, target);
  });
}

void extend(const ExpandedCache& given, const Extension& extension) {
  const Tensor data(kCacheData, extension.cache.data);
  const Target target = target_of(data, extension.stream);
  const core::PagedCache cache = checked_cache(extension.cache, data);
  const bool is_plain = cache.format == core::Format::kPlain;
  const Weights weights =
      checked_weights(extension.weights, cache, is_plain ? data : Tensor({"w_k"}, extension.weights.k, data), target);
  if (!can_expand(cache, weights.dtype)) {
    refuse("w_k has dtype ", name_of(weights.dtype), "; to expand this cache of format ", format_name(cache),
           " it must be ", name_of(cache.dtype));
  }
  if (is_plain) {
    require_gpu_alignment(data, for_every_head(cache.latent));
    require_gpu_alignment(data, for_every_head(cache.rope));
  }
  if (data.place().is_gpu && cache.rope.width % 8 != 0) {
    refuse("cache has a rope_dim of ", cache.rope.width, "; on a GPU it must be a multiple of 8");
  }
  const Expanded expanded = checked_expanded(given, weights, cache.rope.width, data);
  Tensor({"expanded.k"}, given.k).require_no_self_overlap();
  Tensor({"expanded.v"}, given.v).require_no_self_overlap();
  const int groups = expanded.ranges.groups;

  core::Expansion expansion{
      .page_table = checked_group_pages(Tensor({"page_table"}, extension.page_table, data), groups, cache.page_size),
      .page_size = core::Divisor(cache.page_size),
      .pages = cache.pages,
      .held = expanded.held,
      .capacity = expanded.ranges.capacity,
      .is_ring = expanded.ranges.is_newest,
      .restarts = extension.restart};
  if (extension.lengths != nullptr) {
    const Tensor lengths({"lengths"}, extension.lengths, data);
    lengths.require_shape({groups}, "the groups of expanded.k");
    expansion.lengths = lengths.indices();
  } else if (extension.length < 0 || extension.length > expansion.page_table.capacity) {
    reject("length is ", extension.length, "; it must be from 0 to ", expansion.page_table.capacity,
           ", the tokens that its pages can hold");
  }
  expansion.length = static_cast<int>(extension.length);
  const int tokens = std::min(checked_count({"tokens"}, extension.tokens, 1), expansion.capacity);
  require_countable_rows({"tokens"}, groups, tokens, weights.heads);
  if (groups == 0 || tokens == 0) return;

  const core::Route route{.tokens = groups * tokens, .q_len = core::Divisor(tokens), .expansion = expansion};
  if (!data.place().is_gpu) check_expansion(route, groups);
  if (!is_plain) return decode_and_expand(route, extension, weights, expanded.cache, target);
  expand(route, for_every_head(cache.latent), for_every_head(cache.rope), weights, expanded.cache, target);
}

PathShape shape_of(const ExpansionNeeds& needs, const Weights& weights, const core::PagedCache& cache, bool is_gpu) {
  const int batch = checked_count({"batch"}, needs.batch, 1);
  const int q_len = checked_count({"q_len"}, needs.q_len, 1);
  const int context = checked_count({"context"}, needs.context, 1);
  require_countable_rows({"batch"}, batch, q_len, weights.heads);
  if (checked_count({"prefix"}, needs.prefix) > context) {
    reject("prefix is ", needs.prefix, "; it must be at most context, ", context, ", which includes it");
  }
  if (checked_count({"groups"}, needs.groups, 1) > batch) {
    reject("groups is ", needs.groups, "; it must be at most batch, ", batch);
  }
  if (needs.budget_bytes < 0) reject("budget_bytes is ", needs.budget_bytes, "; it must not be negative");
  return {.batch = batch,
          .heads = weights.heads,
          .max_q_len = q_len,
          .tokens = batch * q_len,
          .context = context,
          .dtype = weights.dtype,
          .format = cache.format,
          .latent_dim = cache.latent.width,
          .rope_dim = cache.rope.width,
          .key_dim = weights.keys.outputs,
          .value_dim = weights.values.outputs,
          .is_newest = needs.prefix == 0,
          .groups = needs.prefix == 0 ? batch : static_cast<int>(needs.groups),
          .must_pack = !is_gpu};
}

// Tries thirty-seconds of what can be expanded. The rest of a prefix is shared, which a call can only gain by.
ExpansionPlan planned(PathShape shape, const ExpansionNeeds& needs, const Target& target) {
  constexpr int kTrials = 32;
  const int prefix = shape.groups == 1 && shape.batch > 1 ? static_cast<int>(needs.prefix) : 0;
  shape.shared_prefix = prefix;
  const double latent_us = unpacked_us(shape, target);
  ExpansionPlan best{.estimated_us = latent_us, .latent_us = latent_us};
  double to_beat_us = latent_us / kLeastGain;
  // The newest positions are expanded again at every step.
  const float upkeep_us = shape.is_newest ? extension_us(shape, target) : 0;
  const std::int64_t position_bytes = shape.groups * shape.expanded_token_bytes();
  std::int64_t most = shape.is_newest ? needs.context : needs.prefix;
  const std::int64_t affordable = has_expanded_kernel(shape, target) ? needs.budget_bytes / position_bytes : 0;
  if (core::ceil_div<std::int64_t>(most, core::kChunkMultiple) * core::kChunkMultiple > affordable) {
    most = affordable / core::kChunkMultiple * core::kChunkMultiple;
  }

  for (int trial = 0; trial <= kTrials; ++trial) {
    const std::int64_t capacity =
        core::ceil_div<std::int64_t>(most * trial / kTrials, core::kChunkMultiple) * core::kChunkMultiple;
    shape.expanded = static_cast<int>(std::min(capacity, most));
    shape.shared_prefix = prefix > shape.expanded ? prefix : 0;
    shape.is_streamed = shape.expanded > 0 && suits_streaming(shape, target);
    const double us = best_shares(shape, target).estimated_us + (shape.expanded > 0 ? upkeep_us : 0);
    if (us >= to_beat_us) continue;
    best = {shape.expanded, shape.shared_prefix, capacity * position_bytes, us, latent_us};
    to_beat_us = us;
  }
  return best;
}

}  // namespace
}  // namespace runtime

void ExpandedCache::extend(const Extension& extension) const { runtime::extend(*this, extension); }

ExpansionPlan plan_expansion(const UpProjections& weights, const LatentCache& cache, const ExpansionNeeds& needs) {
  using runtime::Tensor;
  const Tensor first({"w_k"}, weights.k);
  const runtime::Target target = runtime::target_of(first, nullptr);
  const core::PagedCache paged = runtime::checked_cache(cache, Tensor(runtime::kCacheData, cache.data, first));
  const runtime::PathShape shape =
      runtime::shape_of(needs, checked_weights(weights, paged, first, target), paged, first.place().is_gpu);
  ExpansionNeeds possible = needs;
  if (!runtime::can_expand(paged, shape.dtype)) possible.budget_bytes = 0;
  return runtime::planned(shape, possible, target);
}

}  // namespace latentia
