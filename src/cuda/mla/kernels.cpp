// The list of dense MLA kernels: what each serves, how it is laid over the device, and how long that should take.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <utility>

#include "core/fold.h"
#include "cuda/backend.h"
#include "cuda/mla/params.h"

namespace latentia::gpu {
long long* g_trace;  // KNOB
namespace {
float knob(const char* name, float fallback) {
  const char* e = getenv(name);
  return e ? atof(e) : fallback;
}  // KNOB

using core::ceil_div;
using core::MlaProblem;

// Measured on an H100 at width 512 + 64.
constexpr float kKeyMemoryUs = 0.00037F;  // of the whole device's bandwidth, for one key from HBM
constexpr float kPartialRowUs = 0.001F;   // for one row of a partial result to be written, and read again
constexpr int kMaxTeamBlocks = 8;

struct Tuning {
  float tile_us;  // for one block
  int unit_cost;  // in tiles
  int min_leaf_tiles;
  int max_leaves_log2;
};

constexpr Tuning tuning_of(const MlaConfig& config) {
  // The few-row kernels share their leaves, so that they give the same bits.
  if (config.rows < 64) {
    return {.tile_us = config.rows == 16 ? 0.95F : 1.1F,
            .unit_cost = 1,
            .min_leaf_tiles = 2,
            .max_leaves_log2 = kMaxTeamsLog2};
  }
  return {.tile_us = 0.95F, .unit_cost = 2, .min_leaf_tiles = 16, .max_leaves_log2 = 5};
}

std::string refusal(const MlaProblem& problem, const core::Device& device) {
  const core::PagedCache& cache = problem.cache;
  if (device.compute_capability != 90) {
    return "it needs a GPU of compute capability 9.0, and this one has " +
           std::to_string(device.compute_capability / 10) + "." + std::to_string(device.compute_capability % 10);
  }
  if (cache.dtype == core::Dtype::kFloat32 || problem.q_dtype != cache.dtype) {
    return "q_latent and cache must both be bf16 or both fp16";
  }
  if ((cache.latent.width != 512 && cache.latent.width != 256) || cache.rope.width % 8 != 0 || cache.rope.width > 64) {
    return "cache is " + std::to_string(cache.latent.width) + " + " + std::to_string(cache.rope.width) +
           " wide; the latent width must be 512 or 256, and the rotary width a multiple of 8 up to 64";
  }
  const bool has_rope = cache.rope.width > 0;
  const std::array<std::pair<const char*, bool>, 5> alignments{{{"q_latent", problem.q_latent.is_aligned(16)},
                                                                {"q_rope", !has_rope || problem.q_rope.is_aligned(16)},
                                                                {"cache", cache.latent.is_aligned(16)},
                                                                {"cache.rope", !has_rope || cache.rope.is_aligned(16)},
                                                                {"out", problem.results.out.is_aligned(16)}}};
  for (const auto& [name, aligned] : alignments) {
    if (!aligned) return std::string(name) + " has rows that are not aligned to 16 bytes; check its offset and strides";
  }
  return {};
}

struct Layout {
  core::Schedule schedule;
  float estimated_us = core::kInf;
};

// The rows that most requests have. A ragged batch with a long query is taken for decoding mixed with a prefill.
int typical_rows(const MlaProblem& problem) {
  const bool is_mixed = problem.max_q_len > 8 && problem.tokens < problem.batch * problem.max_q_len / 2;
  return problem.heads * (is_mixed ? 1 : std::clamp(ceil_div(problem.tokens, problem.batch), 1, problem.max_q_len));
}

Layout lay_out(const MlaConfig& config, const MlaProblem& problem, const core::Device& device, int team_blocks) {
  const Tuning tuning = tuning_of(config);
  const int unit_rows = team_blocks * config.rows;
  const int units_per_request = ceil_div(problem.heads * problem.max_q_len, unit_rows);
  // Lengths are on the device, so the page table's width stands in for them.
  const int reach =
      std::min(problem.page_table.capacity, problem.mask.left + problem.mask.sink_tokens + problem.max_q_len);
  const int tiles = std::max(ceil_div(reach, config.tile_keys), 1);
  const int rows = typical_rows(problem);
  const int teams = std::clamp(device.processors / team_blocks, 1, kMaxTeams);
  const float partial_us = kPartialRowUs * static_cast<float>(std::min(rows, unit_rows));
  const float tile_memory_us = kKeyMemoryUs * static_cast<float>(config.tile_keys);
  const float busy_memory_us = tile_memory_us * static_cast<float>(teams);

  core::Schedule schedule{.heads = core::Divisor(problem.heads),
                          .tile_keys = core::Divisor(config.tile_keys),
                          .units_per_request = core::Divisor(units_per_request),
                          .units = problem.batch * units_per_request,
                          .unit_rows = unit_rows,
                          .teams = teams,
                          .unit_cost = tuning.unit_cost,
                          .max_cost = INT32_MAX / (problem.batch * units_per_request),
                          .partial_cost = partial_us / tuning.tile_us,
                          .slack = std::clamp(busy_memory_us / tuning.tile_us / 1.5F, 1.0F, 1.35F),
                          .min_leaf_tiles = tuning.min_leaf_tiles,
                          .max_leaves_log2 = tuning.max_leaves_log2};

  const auto units = static_cast<float>(problem.batch) * static_cast<float>(ceil_div(rows, unit_rows));
  const float all_tiles = units * static_cast<float>(tiles);
  const float used = std::min(static_cast<float>(teams), std::max(units, std::sqrt(all_tiles / schedule.partial_cost)));
  const float block_us =
      (all_tiles / used + std::ceil(units / used) * static_cast<float>(tuning.unit_cost)) * tuning.tile_us;
  // Blocks that read the same keys without a cluster meet them in L2, which is about twice as fast as HBM.
  const float memory_us =
      all_tiles * tile_memory_us * std::max(1.0F, 0.55F * static_cast<float>(team_blocks / config.cluster));
  return {schedule, std::max(block_us, memory_us) + 0.05F * std::min(block_us, memory_us) +
                        (used > units ? used * partial_us : 0)};
}

Layout best_layout(const MlaConfig& config, const MlaProblem& problem, const core::Device& device) {
  const int needed =
      std::min(ceil_div(typical_rows(problem), config.rows * config.cluster) * config.cluster, kMaxTeamBlocks);
  Layout best;
  for (int team_blocks = needed; team_blocks > 0; team_blocks -= config.cluster) {
    const Layout layout = lay_out(config, problem, device, team_blocks);
    if (layout.estimated_us < best.estimated_us) best = layout;
  }
  if (knob("K_BLOCKS", 0) > 0) best = lay_out(config, problem, device, knob("K_BLOCKS", 0));  // KNOB
  return best;
}

Partials partials_of(const MlaConfig& config, const MlaProblem& problem, int rows) {
  return {.rows = rows,
          .width = problem.cache.latent.width,
          .slots_per_team = core::max_held_results(problem.batch_invariant ? tuning_of(config).max_leaves_log2 : 0)};
}

template <class Config>
float estimated_us(const MlaProblem& problem, const core::Device& device) {
  // The two mainloops round differently, so an invariant call chooses between them by its head count alone.
  constexpr float kLastResortUs = 1e30F;
  if (problem.batch_invariant && (Config::kValue.rows < 64) != (problem.heads <= Rows32::kValue.rows))
    return kLastResortUs;
  {
    int r = typical_rows(problem), c = Config::kValue.rows * Config::kValue.cluster;
    if (c == (r <= 16 ? 16 : r <= 32 ? 32 : r <= 64 ? 64 : 128)) return 0;
  }  // KNOB
  return best_layout(Config::kValue, problem, device).estimated_us;
}

template <class Config>
std::size_t workspace_bytes(const MlaProblem& problem, const core::Device& device) {
  return partials_of(Config::kValue, problem, Config::kValue.rows).bytes(std::max(device.processors, kMaxTeamBlocks));
}

template <class Config>
void run(const MlaProblem& problem, const core::Launch& launch) {
  core::Schedule schedule = best_layout(Config::kValue, problem, launch.device).schedule;
  schedule.forced_splits = launch.splits;
  schedule.partial_cost *= knob("K_PARTIAL", 1);                         // KNOB
  schedule.slack = knob("K_SLACK", schedule.slack);                      // KNOB
  schedule.teams = std::min<int>(schedule.teams, knob("K_TEAMS", 128));  // KNOB
  schedule.min_leaf_tiles = knob("K_LEAF", schedule.min_leaf_tiles);     // KNOB
  const int most_tiles = std::max(ceil_div(problem.page_table.capacity, Config::kValue.tile_keys), 1);
  schedule.teams = static_cast<int>(std::min<std::int64_t>(schedule.teams, std::int64_t{schedule.units} * most_tiles));

  Partials partials = partials_of(Config::kValue, problem, schedule.unit_rows);
  partials.workspace = launch.workspace;
  bool read_once =
      schedule.units_per_request.value() == 1 && schedule.unit_rows == Config::kValue.rows * Config::kValue.cluster;
  read_once = knob("K_ONCE", read_once);  // KNOB
  launch_mla<Config>(
      {describe_keys(problem.cache, read_once), problem, schedule, partials,
       knob("K_FILL", 1) ? launch.device.processors / (schedule.unit_rows / Config::kValue.rows) : schedule.teams},
      launch);
  if (most_tiles > 1 && schedule.teams > 1) {
    merge_splits({partials, problem.results, schedule.heads, schedule.teams,
                  (int)knob("K_MB", schedule.units >= schedule.teams ? 264 : 528), problem.batch_invariant},
                 launch.stream);
  }
}

template <class Config>
constexpr core::MlaKernel listed(std::string_view name, std::string_view summary) {
  return {name, summary, refusal, estimated_us<Config>, workspace_bytes<Config>, run<Config>};
}

constexpr std::array kKernels{
    listed<Rows16>("sm90_rows16", "Hopper, 16 query rows a block, keys on the M side"),
    listed<Rows32>("sm90_rows32", "Hopper, 32 query rows a block, keys on the M side"),
    listed<Rows64>("sm90_rows64", "Hopper, 64 query rows a block, queries in registers"),
    listed<Rows64Paired>("sm90_rows64_paired", "Hopper, two blocks of 64 query rows that share each key tile"),
};

}  // namespace

std::span<const core::MlaKernel> mla_kernels() { return kKernels; }

}  // namespace latentia::gpu
