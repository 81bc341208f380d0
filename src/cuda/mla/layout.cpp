#include "cuda/mla/layout.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace latentia::gpu {
namespace {

using core::ceil_div;
using core::MlaProblem;

// The times are fitted to 113 shapes on an H100, at width 512 + 64.
constexpr float kKeyBytes = 1152;
constexpr float kKeyMemoryUs = 0.00037F;  // of the whole device's bandwidth, for one key from HBM
constexpr float kFp8KeyMemoryUs = 0.00024F;
constexpr float kRowMemoryUs = 0.0007F;  // for one row's query and result
constexpr float kPartialRowUs = 0.001F;  // for one row of a partial result to be written, and read again
constexpr float kRereadCost = 0.1F;      // of a key that another block of the team has just brought to L2
constexpr float kExposedShare = 0.28F;   // of the shorter of arithmetic and memory time, which the longer fails to hide

struct BlockTimes {
  float call_us;  // launching, finding the work, and filling and draining the pipeline
  float unit_us;
  float tile_us;
};

constexpr BlockTimes times_of(const MlaConfig& config) {
  if (config.uses_mma_sync) {
    if (config.rows == 16) return {.call_us = 4.6F, .unit_us = 1.5F, .tile_us = config.tile_keys == 64 ? 2.0F : 1.25F};
    return {.call_us = 5.0F, .unit_us = 2.4F, .tile_us = 1.65F};
  }
  if (config.keys == Stored::kUniform) {
    const bool decodes_keys = config.query_bytes == 2;
    if (config.tile_keys == 128) return {.call_us = 4.6F, .unit_us = 1.5F, .tile_us = 2.3F};
    if (config.rows == 16) return {.call_us = 4.6F, .unit_us = 1.5F, .tile_us = decodes_keys ? 1.2F : 0.95F};
    if (config.rows == 32) return {.call_us = 5.0F, .unit_us = 2.4F, .tile_us = decodes_keys ? 1.5F : 1.15F};
    return {.call_us = 6.0F, .unit_us = 4.4F, .tile_us = decodes_keys ? 1.95F : 1.3F};
  }
  if (config.keys == Stored::kPacked) {
    if (config.rows == 16) return {.call_us = 4.6F, .unit_us = 1.5F, .tile_us = 1.35F};
    if (config.rows == 32) return {.call_us = 5.0F, .unit_us = 2.4F, .tile_us = 1.6F};
    return {.call_us = 6.0F, .unit_us = 4.4F, .tile_us = 2.0F};
  }
  if (config.rows == 16) return {.call_us = 4.6F, .unit_us = 1.5F, .tile_us = 1.25F};
  if (config.rows == 32) return {.call_us = 5.0F, .unit_us = 2.4F, .tile_us = 1.6F};
  return {.call_us = 6.0F, .unit_us = 4.4F, .tile_us = 0.96F};
}

// The rows that most requests have. A sparse ragged batch with a long query is taken for decoding beside a prefill.
int typical_rows(const MlaProblem& problem) {
  const bool is_mixed = problem.max_q_len > 8 && problem.tokens < problem.batch * problem.max_q_len / 2;
  return problem.heads * (is_mixed ? 1 : std::clamp(ceil_div(problem.tokens, problem.batch), 1, problem.max_q_len));
}

// More teams than a unit may have parts need short units, and a merge kernel that is worth it only after a long call.
int teams_of(const MlaConfig& config, const Workload& work, const core::Device& device, int team_blocks) {
  constexpr std::int64_t kLongCallTiles = 256 * kMaxParts;
  const bool can_exceed_parts = ceil_div(work.most_keys, config.tile_keys) <= kMaxParts &&
                                std::int64_t{work.requests} * (work.typical_keys / config.tile_keys) >= kLongCallTiles;
  return std::clamp(device.processors / team_blocks, 1, can_exceed_parts ? kMaxTeams : kMaxParts);
}

float partial_us(int rows, int unit_rows) { return kPartialRowUs * static_cast<float>(std::min(rows, unit_rows)); }

float estimated_us(const MlaConfig& config, const Workload& work, const core::Device& device, int team_blocks) {
  const BlockTimes times = times_of(config);
  const int rows = work.typical_rows;
  const int unit_rows = team_blocks * config.rows;
  const auto batch = static_cast<float>(work.requests);
  const float units = batch * static_cast<float>(ceil_div(rows, unit_rows));
  const float tiles = units * static_cast<float>(ceil_div(std::max(work.typical_keys, 1), config.tile_keys));
  const float best_teams = std::min(tiles, std::sqrt(tiles * times.tile_us / partial_us(rows, unit_rows)));
  const float teams =
      std::min(static_cast<float>(teams_of(config, work, device, team_blocks)), std::max(units, best_teams));

  const int rereads = team_blocks / config.cluster - 1;
  const float key_us = work.key_us * (1 + kRereadCost * static_cast<float>(rereads));
  const float memory_us =
      tiles * static_cast<float>(config.tile_keys) * key_us + batch * static_cast<float>(rows) * kRowMemoryUs;
  const float block_us = tiles / teams * times.tile_us + std::ceil(units / teams) * times.unit_us;
  const float merge_us = teams > units ? teams * partial_us(rows, unit_rows) : 0;
  return times.call_us + std::max(block_us, memory_us) + kExposedShare * std::min(block_us, memory_us) + merge_us;
}

}  // namespace

Workload workload_of(const MlaProblem& problem) {
  const int capacity = problem.page_table.capacity;
  return {.requests = problem.batch,
          .heads = problem.heads,
          .most_rows = problem.heads * problem.max_q_len,
          .typical_rows = typical_rows(problem),
          .most_keys = capacity,
          .typical_keys = std::min(capacity, problem.mask.left + problem.mask.sink_tokens + problem.max_q_len),
          .key_us =
              kKeyMemoryUs * static_cast<float>(problem.cache.latent_bytes() + problem.cache.rope_bytes()) / kKeyBytes};
}

Workload workload_of(const core::SparseMlaProblem& problem) {
  // So many tokens are taken for a prefill, whose lists select from the same keys and find them in L2.
  constexpr int kPrefillTokens = 512;
  constexpr float kL2Speedup = 2.3F;
  const float key_us = problem.cache().format == core::Format::kPlain ? kKeyMemoryUs : kFp8KeyMemoryUs;
  return {.requests = problem.tokens,
          .heads = problem.heads,
          .most_rows = problem.heads,
          .typical_rows = problem.heads,
          .most_keys = problem.most_keys(),
          .typical_keys = problem.most_keys(),
          .key_us = problem.tokens > kPrefillTokens ? key_us / kL2Speedup : key_us};
}

Layout best_layout(const MlaConfig& config, const Workload& work, const core::Device& device) {
  const int clusters = ceil_div(work.typical_rows, config.rows * config.cluster);
  Layout best;
  for (int blocks = std::min(clusters * config.cluster, kMaxTeamBlocks); blocks > 0; blocks -= config.cluster) {
    const float us = estimated_us(config, work, device, blocks);
    if (us < best.estimated_us) best = {blocks, us};
  }
  return best;
}

bool is_worth_cutting(const MlaConfig& config, const Workload& work) {
  constexpr float kMergeUs = 3;
  return static_cast<float>(ceil_div(work.most_keys, config.tile_keys) - 1) * times_of(config).tile_us > kMergeUs;
}

// The few-row kernels have the same leaves, so that they give the same bits if their tiles are alike.
int max_leaves_log2(const MlaConfig& config) { return config.has_few_rows() ? kMaxPartsLog2 : 5; }

core::Schedule schedule_of(const MlaConfig& config, const Workload& work, const core::Device& device, int team_blocks) {
  const BlockTimes times = times_of(config);
  const int unit_rows = team_blocks * config.rows;
  const int units_per_request = ceil_div(work.most_rows, unit_rows);
  const int units = work.requests * units_per_request;
  const int most_tiles = ceil_div(std::max(work.most_keys, 1), config.tile_keys);
  const int teams = teams_of(config, work, device, team_blocks);
  // Teams can idle at no cost while the rest still ask for half again as much as memory delivers.
  const float demand = work.key_us * static_cast<float>(config.tile_keys * teams) / times.tile_us;
  return {.heads = core::Divisor(work.heads),
          .tile_keys = core::Divisor(config.tile_keys),
          .units_per_request = core::Divisor(units_per_request),
          .units = units,
          .unit_rows = unit_rows,
          .teams = static_cast<int>(std::min<std::int64_t>(teams, std::int64_t{units} * most_tiles)),
          .unit_cost = std::max(static_cast<int>(times.unit_us / times.tile_us), 1),
          .max_cost = INT32_MAX / units,
          .partial_cost = partial_us(work.typical_rows, unit_rows) / times.tile_us,
          .slack = std::clamp(demand / 1.5F, 1.0F, 1.35F),
          .min_leaf_tiles = config.has_few_rows() ? 2 : 16,
          .max_leaves_log2 = max_leaves_log2(config)};
}

}  // namespace latentia::gpu
