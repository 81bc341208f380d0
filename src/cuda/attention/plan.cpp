#include "cuda/attention/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace latentia::gpu {
namespace {

using core::AttentionProblem;
using core::ceil_div;
using core::kBoxKeys;

constexpr float kCyclesPerUs = 1700;
constexpr float kBytesPerUs = 3e6F;
constexpr float kLaunchUs = 3.5F;
constexpr float kSharesUs = 1.5F;  // for a block to find its share, and to leave its parts
constexpr float kMergeUs = 2.5F;
// What a section's keys and values may take of L2, whose two halves each keep a copy of what their processors read.
constexpr std::int64_t kSectionBytes = 24 << 20;

}  // namespace

int width_index_of(const core::KvCache& cache) {
  const auto holds = [&](HeadWidths widths) {
    return cache.keys.width <= widths.keys && cache.values.width <= widths.values;
  };
  return static_cast<int>(std::ranges::find_if(kHeadWidths, holds) - kHeadWidths.begin());
}

bool has_rare_options(const core::AttentionProblem& problem) {
  return problem.cache.is_fp8 || problem.changes || problem.dropout;
}

int most_keys(const core::AttentionProblem& problem, int queries, int box_keys) {
  const core::Mask& mask = problem.mask;
  const std::int64_t sinks = std::int64_t{ceil_div(mask.sink_tokens, box_keys)} * box_keys;
  const std::int64_t keys = sinks + mask.left + queries + (mask.causal ? 0 : mask.right);
  return static_cast<int>(std::clamp<std::int64_t>(keys, 1, std::max(problem.page_table.capacity, 1)));
}

float memory_us_per_key(const core::KvCache& cache) {
  return static_cast<float>((cache.keys.width + cache.values.width) * (cache.is_fp8 ? 1 : 2)) / kBytesPerUs;
}

int typical_keys(const core::AttentionProblem& problem, int queries, int most) {
  const int capacity = problem.page_table.capacity;
  return problem.mask.causal ? std::min(most, capacity - std::min(queries, capacity) / 2) : most;
}

AttentionPlan::AttentionPlan(Family family, const core::AttentionProblem& problem, const core::Device& device,
                             core::Range query_counts)
    : family_(family),
      problem_(problem),
      processors_(device.processors),
      query_counts_(query_counts),
      most_queries_(std::min(problem.max_q_len, query_counts.end - 1)),
      width_index_(width_index_of(problem.cache)),
      config_(config_of(family, width_index_)),
      packing_(core::Packing::of(problem.group())) {
  if (family == Family::kDecode) packing_.tokens = std::min(packing_.tokens, most_queries_);
}

bool AttentionPlan::is_worth_splitting() const {
  return static_cast<float>(most_keys(most_queries_)) * key_us() > kMergeUs;
}

// What a job costs beyond its tiles: the first tile's maximum, the masks and the results.
float AttentionPlan::overhead_us() const {
  if (family_ == Family::kDecode) return 1.5F + static_cast<float>(packing_.tokens * packing_.heads.value()) / 128;
  return family_ == Family::kWindow ? 1.4F : 2.8F;
}

// A block's time for one key of a job. Beside other warpgroups, one's softmax is hidden unless the heads are narrow.
float AttentionPlan::key_us() const {
  const float softmax_cycles = family_ == Family::kWindow ? 7.6F : 6;
  const HeadWidths widths = kHeadWidths[width_index_];
  const float product_cycles = static_cast<float>(widths.keys + widths.values) / 30;
  if (config_.warpgroups == 1) return (product_cycles / 2 + 1.5F * softmax_cycles) / kCyclesPerUs;
  return static_cast<float>(config_.warpgroups) * std::max(product_cycles, softmax_cycles) / kCyclesPerUs;
}

// Whether TMA cannot load the keys.
bool AttentionPlan::is_copied() const {
  return problem_.cache.is_fp8 || (problem_.page_table.pages && problem_.cache.page_size < kBoxKeys);
}

// Of key_us(). A lone warpgroup hides nothing, and copied keys wait for the loading warps. Teams that share out the
// keys do not read the same ones at the same time, as the blocks of a queue do.
float AttentionPlan::slowdown() const {
  if (is_copied()) return splits_keys(family_) ? 3.2F : 1.8F;
  if (has_rare_options(problem_)) return family_ == Family::kDecode ? 2.2F : 1.6F;
  return splits_keys(family_) ? 1.35F : 1;
}

int AttentionPlan::window_keys() const {
  AttentionProblem without_sinks = problem_;
  without_sinks.mask.sink_tokens = 0;
  return gpu::most_keys(without_sinks, job_tokens());
}

int AttentionPlan::sliding_tiles() const {
  return sliding::tiles_for(window_keys() + sliding::kAtomKeys - 1, problem_.mask.sink_tokens > 0);
}

// A block's steps follow each other at the pace of its multipliers or of its loader.
float AttentionPlan::sliding_us(int queries) const {
  constexpr float kStepUs = 0.25F;
  constexpr float kTileUs = 0.5F;
  const float stage_us = is_copied() ? 3 : 0.25F;
  // Without lengths, steps usually end with an atom.
  const bool is_aligned = !has_lengths(problem_) && job_tokens() % sliding::kAtomKeys == 0;
  const int tiles = is_aligned ? sliding::tiles_for(window_keys(), problem_.mask.sink_tokens > 0) : sliding_tiles();
  const auto share = [&](int count) {
    return static_cast<float>(ceil_div(problem_.batch * packs() * count, processors_));
  };
  const float steps = share(ceil_div(queries, job_tokens()));
  const float keys =
      steps * static_cast<float>(job_tokens()) + share(1) * static_cast<float>(tiles * sliding::kTileKeys);
  const float step_us = kStepUs + kTileUs * static_cast<float>(tiles);
  // The pipeline takes two steps' time to fill.
  return kLaunchUs + std::max((steps + 2) * step_us, keys / sliding::kStageKeys * stage_us);
}

float AttentionPlan::estimated_us() const {
  const int queries = std::clamp(ceil_div(problem_.tokens, problem_.batch), 1, most_queries_);
  if (family_ == Family::kSliding) return sliding_us(queries);
  const auto requests = static_cast<float>(problem_.batch);
  const float jobs = requests * static_cast<float>(packs()) * static_cast<float>(ceil_div(queries, job_tokens()));
  const auto job_us = [&](int keys) {
    return overhead_us() +
           static_cast<float>(ceil_div(keys, config_.tile_keys) * config_.tile_keys) * key_us() * slowdown();
  };
  const int longest = most_keys(std::min(queries, job_tokens()));
  const int typical = typical_keys(problem_, queries, longest);
  const float memory_us = requests * static_cast<float>(problem_.cache.heads) * static_cast<float>(most_keys(queries)) *
                          memory_us_per_key(problem_.cache);
  const auto processors = static_cast<float>(processors_);
  if (splits_keys(family_) && is_worth_splitting()) {
    const auto blocks = static_cast<float>(std::max(processors_ / packs(), 1) * packs());
    const float partial_bytes = blocks / static_cast<float>(packs()) * static_cast<float>(partials(nullptr).slot_bytes);
    return kLaunchUs + kSharesUs + kMergeUs + 2 * kPartialByteUs * partial_bytes +
           overlapped_us(memory_us, overhead_us() + jobs * job_us(typical) / blocks * std::ceil(blocks / processors));
  }
  // The last, partial wave has the shortest jobs. Its blocks share the bandwidth, so only arithmetic limits them.
  const float waves = jobs / processors;
  const float waves_us =
      waves * job_us(typical) + (std::ceil(waves) - waves) * job_us(std::max(2 * typical - longest, 1));
  return kLaunchUs + overlapped_us(memory_us, std::max(job_us(longest), waves_us));
}

Partials AttentionPlan::partials(std::byte* workspace) const {
  return {.workspace = workspace,
          .rows = ceil_div(unit_tokens() * problem_.heads, Partials::kBlock) * Partials::kBlock,
          .width = static_cast<int>(std::bit_ceil<unsigned>(kHeadWidths[width_index_].values)),
          .slots_per_team = 2};
}

// The partial results of a block on every multiprocessor, and then the queue's counter.
std::size_t AttentionPlan::workspace_bytes() const {
  const Partials own = partials(nullptr);
  const int warpgroups = splits_keys(family_) ? ceil_div(unit_tokens(), packing_.tokens) : 1;
  const Partials of_block{
      .rows = warpgroups * core::Packing::kRows, .width = own.width, .slots_per_team = own.slots_per_team};
  return of_block.bytes(processors_) + sizeof(unsigned);
}

JobOrder AttentionPlan::order(std::byte* workspace) const {
  const core::KvCache& cache = problem_.cache;
  const int keys = most_keys(job_tokens());
  const int streams = packs() * (problem_.q_offsets ? 1 : problem_.batch);
  const std::int64_t stream_bytes = std::int64_t{keys} * (cache.keys.width + cache.values.width) * 2;
  const auto most_streams = static_cast<int>(std::clamp<std::int64_t>(kSectionBytes / stream_bytes, 1, streams));

  const int capacity = problem_.page_table.capacity;
  const bool is_even = !has_lengths(problem_) && (keys <= capacity / 2 || (!problem_.mask.causal && keys >= capacity));
  auto* counter = reinterpret_cast<unsigned*>(workspace + workspace_bytes() - sizeof(unsigned));
  return {.job_tokens = core::Divisor(job_tokens()),
          .packs = core::Divisor(packs()),
          .section_streams = ceil_div(streams, ceil_div(streams, most_streams)),
          .taken = family_ == Family::kSliding || is_even || most_jobs() <= processors_ ? nullptr : counter};
}

core::Schedule AttentionPlan::schedule(bool splits_keys) const {
  const int unit_rows = unit_tokens() * problem_.heads;
  const int units_per_request = ceil_div(most_queries_, unit_tokens());
  const int units = problem_.batch * units_per_request;
  const int teams = std::clamp(processors_ / packs(), 1, kMaxParts);
  const float box_us = kBoxKeys * key_us();
  const float partial_bytes =
      static_cast<float>(unit_rows) * static_cast<float>(partials(nullptr).width * sizeof(float));
  // Teams can idle at no cost while the rest still ask for half again as much as memory delivers.
  const float demand = memory_us_per_key(problem_.cache) * static_cast<float>(teams * packs()) / key_us();
  return {.heads = core::Divisor(problem_.heads),
          .tile_keys = core::Divisor(kBoxKeys),
          .units_per_request = core::Divisor(units_per_request),
          .units = units,
          .unit_rows = unit_rows,
          .teams = splits_keys ? teams : std::min(teams, units),
          .unit_cost = static_cast<int>(overhead_us() / box_us),
          .max_cost = INT32_MAX / units,
          .partial_cost = kPartialByteUs * partial_bytes / box_us,
          .slack = std::clamp(demand / 1.5F, 1.0F, 1.35F)};
}

void AttentionPlan::encode_maps(AttentionParams& params) const {
  const core::KvCache& cache = problem_.cache;
  const bool is_packed = static_cast<bool>(problem_.q_offsets);
  const auto encode_rows = [&](CUtensorMap& map, const core::Rows& rows, int width) {
    encode_map(map, rows.data, width,
               {{{problem_.heads, rows.head_stride, packing_.heads.value()},
                 {is_packed ? problem_.tokens : problem_.max_q_len, rows.token_stride, packing_.tokens},
                 {is_packed ? 1 : problem_.batch, rows.request_stride}}});
  };
  encode_rows(params.queries, problem_.q, cache.keys.width);

  const core::Results& results = problem_.results;
  params.has_result_map = config_.stages_results && results.dtype != core::Dtype::kFloat32 &&
                          packing_.packs.value() == 1 && results.out.is_aligned(16) && is_mappable(results.out);
  if (params.has_result_map) encode_rows(params.results, results.out, cache.values.width);

  params.has_maps = !cache.is_fp8 && cache.pages > 0 && cache.page_size >= kBoxKeys && is_mappable(cache.keys.rows) &&
                    is_mappable(cache.values.rows);
  if (!params.has_maps) return;
  for (const bool is_values : {false, true}) {
    const core::HeadPages& part = is_values ? cache.values : cache.keys;
    const auto encode = [&](CUtensorMap& map, int box_keys) {
      encode_map(map, part.rows.data, part.width,
                 {{{cache.page_size, part.rows.token_stride, box_keys},
                   {cache.heads, part.rows.head_stride},
                   {cache.pages, part.rows.request_stride}}});
    };
    PageMaps& maps = params.maps[is_values ? 1 : 0];
    encode(maps.boxes, kBoxKeys);
    if (cache.page_size >= config_.tile_keys) encode(maps.tiles, config_.tile_keys);
  }
}

AttentionParams AttentionPlan::params(const core::Launch& launch) const {
  AttentionParams params;
  params.reads_once = packing_.packs.value() == 1 && most_queries_ <= job_tokens();
  params.problem = problem_;
  params.packing = packing_;
  params.query_counts = query_counts_;
  encode_maps(params);
  if (!splits_keys(family_)) {
    params.order = order(launch.workspace);
    if (family_ == Family::kSliding) params.most_tiles = sliding_tiles();
    return params;
  }
  params.splits_keys = launch.splits == 0 ? is_worth_splitting() : launch.splits > 1;
  params.schedule = schedule(params.splits_keys);
  params.schedule.forced_splits = launch.splits;
  params.partials = partials(launch.workspace);
  return params;
}

int AttentionPlan::blocks() const { return splits_keys(family_) ? packs() : std::min(most_jobs(), processors_); }

}  // namespace latentia::gpu
