#include "cuda/attention/mma/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "core/fold.h"
#include "cuda/attention/plan.h"
#include "cuda/refusals.h"

namespace latentia::gpu::mma_attention {
namespace {

using core::ceil_div;

// Times are an H100's.
constexpr float kLaunchUs = 1.4F;
constexpr float kJobUs = 0.9F;            // beyond its steps: its queries, and joining and storing its results
constexpr float kRowUs = 0.125F;          // what a job adds to that for each row past the first eight
constexpr float kUnitsUs = 1;             // to lay out requests of several units
constexpr float kRereadSlowdown = 1.25F;  // when each of those units loads the keys for itself
constexpr float kMergeUs = 2.4F;
// Up to this long, a call's time is latency, and the next kernel had better start beside it.
constexpr float kShortCallUs = 8;
// From this long on, a second block on each multiprocessor is worth its partial results.
constexpr float kLongCallUs = 100;

constexpr int kLeafKeys = 256;        // at least
constexpr int kReservedBytes = 1024;  // of shared memory, by each block

Config config_of(const core::KvCache& cache, const core::Device& device) {
  const auto widths = std::ranges::find_if(kWidths.begin(), kWidths.end() - 1, [&](Widths held) {
    return cache.keys.width <= held.keys && cache.values.width <= held.values;
  });
  const Config whole{*widths, cache.is_fp8};
  return !whole.is_wide() || whole.shared_bytes(1) <= device.shared_bytes ? whole : Config{*(widths - 1), cache.is_fp8};
}

int stages_of(Config config, const core::Device& device) {
  const int most = most_stages(device.compute_capability);
  return !config.is_wide() || config.shared_bytes(most) <= device.shared_bytes ? most : 1;
}

// Leaves only `count` channels of the values and of the output, from `first` on.
void keep_values(core::AttentionProblem& problem, int first, int count) {
  core::HeadPages& values = problem.cache.values;
  values.rows.data += std::ptrdiff_t{first} * (problem.cache.is_fp8 ? 1 : 2);
  values.width = std::min(values.width - first, count);
  problem.results.out.data += std::ptrdiff_t{first} * core::size_of(problem.results.dtype);
}

}  // namespace

std::string refusal(const core::AttentionProblem& problem, const core::Device& device) {
  const core::KvCache& cache = problem.cache;
  if (device.compute_capability < 75) return "it needs a GPU of compute capability 7.5 or later";
  if (device.compute_capability < 80 && problem.q_dtype == core::Dtype::kBfloat16) {
    return "q is bfloat16, which tensor cores lack before compute capability 8.0; pass float16";
  }
  if (cache.is_fp8 && (cache.keys.width % kChunkBytes != 0 || cache.values.width % kChunkBytes != 0)) {
    return "the widths of e4m3 k and v must be multiples of 16";
  }
  if (!cache.keys.rows.is_aligned(kChunkBytes)) return misaligned("k");
  if (!cache.values.rows.is_aligned(kChunkBytes)) return misaligned("v");
  return {};
}

Plan::Plan(const core::AttentionProblem& problem, const core::Device& device, core::Range query_counts,
           bool shares_keys)
    : problem_(problem),
      device_(device),
      query_counts_(query_counts),
      shares_keys_(shares_keys),
      most_queries_(std::min(problem.max_q_len, query_counts.end - 1)),
      config_(config_of(problem.cache, device)),
      stages_(stages_of(config_, device)),
      packing_(core::Packing::of(problem.group(), shares_keys ? kWarps * kRows : kRows)) {
  packing_.tokens = std::min(packing_.tokens, most_queries_);
  const Division joined = division_with(kWarpsLog2);
  const Division apart = division_with(fewest_ways_log2());
  division_ = estimated_us(apart) < estimated_us(joined) ? apart : joined;
}

int Plan::typical_queries() const { return std::clamp(ceil_div(problem_.tokens, problem_.batch), 1, most_queries_); }

float Plan::typical_units() const {
  return static_cast<float>(problem_.batch) * static_cast<float>(ceil_div(typical_queries(), packing_.tokens));
}

// Enough for one request to fill the device.
int Plan::max_leaves_log2() const {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(std::max(teams(Division{}), 2) - 1)));
}

// The ways set the order of the sums, so an invariant call has no choice.
int Plan::fewest_ways_log2() const {
  return packs() % kWarps == 0 && !shares_keys_ && !problem_.batch_invariant ? 0 : kWarpsLog2;
}

// A wide one's workspace must not depend on the shared memory, which a forced kernel may limit.
int Plan::most_blocks_per_processor() const {
  return !config_.is_wide() && 2 * config_.shared_bytes(stages_) + kReservedBytes <= device_.shared_bytes ? 2 : 1;
}

// A warp's instructions wait for one another, so a second block helps unless memory is what they wait for.
Plan::Division Plan::division_with(int ways_log2) const {
  const Division single{ways_log2};
  const float work = work_us(single);
  const float memory = memory_us();
  const bool has_gaps = work > 0.75F * memory || !is_worth_splitting(single) || problem_.batch_invariant;
  const bool wants_more = std::max(work, memory) > (has_gaps ? kShortCallUs : kLongCallUs);
  return {ways_log2, wants_more ? most_blocks_per_processor() : 1};
}

int Plan::teams(Division division) const {
  return std::clamp(device_.processors * division.blocks_per_processor / team_blocks(division), 1, kMaxParts);
}

// Of one unit.
int Plan::most_tiles(Division division) const {
  return ceil_div(most_keys(problem_, folds_leaves() ? most_queries_ : packing_.tokens), tile_keys(division));
}

// With a unit for each team, only a skewed batch gains, so its units must be longer.
bool Plan::is_worth_splitting(Division division) const {
  if (problem_.batch_invariant && shares_keys_) return false;
  const float least_us = units() >= teams(division) ? 2 * kMergeUs : kMergeUs;
  return static_cast<float>(most_tiles(division) - 1) * tile_us(division) > least_us;
}

// When memory does not hold it up.
float Plan::tile_us(Division division) const {
  constexpr float kCopiesUs = 0.2F;
  const auto values = static_cast<float>(config_.step_keys() * (config_.widths.keys + config_.widths.values)) / 2;
  float products_us = 0.3F + values * (config_.is_fp8 ? 1.1e-4F : 0.75e-4F);
  if (problem_.changes) products_us += 0.25F;
  if (problem_.changes.bias.data != nullptr) products_us += 0.8F;
  if (problem_.dropout) products_us += 0.08F * static_cast<float>(config_.step_keys());
  return (kCopiesUs + (shares_keys_ ? 1.25F * kWarps : 1) * products_us) *
         (division.blocks_per_processor > 1 ? 1.15F : 1);
}

float Plan::work_us(Division division) const {
  const auto teams = static_cast<float>(this->teams(division));
  const int blocks = device_.processors * division.blocks_per_processor;
  const auto waves = static_cast<float>(ceil_div(team_blocks(division), blocks));
  const int keys = typical_keys(problem_, typical_queries(), most_keys(problem_, packing_.tokens));
  const auto tiles = static_cast<float>(ceil_div(keys, tile_keys(division)));
  const float jobs = std::ceil(typical_units() / teams);
  const float own_tiles = is_worth_splitting(division) ? std::ceil(typical_units() * tiles / teams) : jobs * tiles;
  const int rows = std::min(typical_queries(), packing_.tokens) * packing_.heads.value();
  const float job_us = kJobUs + (shares_keys_ ? 0.5F : 1) * kRowUs * static_cast<float>(std::max(rows - kRows / 2, 0));
  return waves * (jobs * job_us + own_tiles * tile_us(division));
}

// Each of a request's few-row units reads its keys again, from L2 if they all fit. So does each pack of a KV head, but
// at the same time as the others.
float Plan::memory_us() const {
  constexpr float kL2Share = 0.6F;  // of the time from memory
  const float once_us = static_cast<float>(problem_.batch) * static_cast<float>(problem_.cache.heads) *
                        static_cast<float>(most_keys(problem_, packing_.tokens)) * memory_us_per_key(problem_.cache);
  const float passes = shares_keys_ ? 1 : typical_units() / static_cast<float>(problem_.batch);
  const float reads = passes * static_cast<float>(packing_.packs.value());
  return once_us * std::max(once_us > kShortCallUs ? passes : 1, kL2Share * reads);
}

float Plan::estimated_us(Division division) const {
  // Narrow rows arrive faster when a block reads those of neighbouring heads together.
  const bool is_scattered = division.ways_log2 > 0 && config_.widths == kWidths[0];
  const float memory = memory_us() * (is_scattered ? 1.02F : 1);
  const bool has_long_requests = units_per_request() > 1;
  const float work = work_us(division) * (has_long_requests && !shares_keys_ ? kRereadSlowdown : 1);
  const float own_us = kLaunchUs + (has_long_requests ? kUnitsUs : 0) + overlapped_us(memory, work);
  if (!is_worth_splitting(division)) return own_us;
  return own_us + kMergeUs +
         kPartialByteUs * static_cast<float>(teams(division)) * static_cast<float>(partials(nullptr).slot_bytes);
}

Partials Plan::partials(std::byte* workspace) const {
  return {.workspace = workspace,
          .rows = ceil_div(packing_.tokens * problem_.heads, Partials::kBlock) * Partials::kBlock,
          .width = config_.widths.values,
          .slots_per_team = core::max_held_results(folds_leaves() ? max_leaves_log2() : 0)};
}

std::size_t Plan::workspace_bytes() const {
  return partials(nullptr).bytes(teams({fewest_ways_log2(), most_blocks_per_processor()}));
}

int Plan::merge_blocks() const {
  constexpr int kSumsAtOnce = 8192;  // that a block of the merge kernel reads
  const Partials slot = partials(nullptr);
  return ceil_div(slot.rows * slot.width, kSumsAtOnce);
}

core::Schedule Plan::schedule(bool splits_keys, int forced_splits) const {
  const int teams = this->teams(division_);
  const int tile_keys = this->tile_keys(division_);
  const float tile_us = this->tile_us(division_);
  // Teams can idle at no cost while the rest still ask for half again as much as memory delivers.
  const float demand =
      static_cast<float>(teams * packs()) * static_cast<float>(tile_keys) * memory_us_per_key(problem_.cache) / tile_us;
  core::Schedule schedule{.heads = core::Divisor(problem_.heads),
                          .tile_keys = core::Divisor(tile_keys),
                          .units_per_request = core::Divisor(units_per_request()),
                          .units = units(),
                          .unit_rows = packing_.tokens * problem_.heads,
                          .teams = splits_keys ? teams : std::min(teams, units()),
                          .unit_cost = 1,
                          .max_cost = INT32_MAX / units(),
                          .partial_cost = kPartialByteUs * static_cast<float>(partials(nullptr).slot_bytes) / tile_us,
                          .slack = std::clamp(demand / 1.5F, 1.0F, 1.35F),
                          .forced_splits = splits_keys ? forced_splits : 0,
                          .min_leaf_tiles = kLeafKeys / tile_keys,
                          .max_leaves_log2 = max_leaves_log2()};
  // Laying out the lengths takes a microsecond, and gains nothing with one unit, or a few short ones for each team.
  if (units() == 1 || (!splits_keys && units_per_request() == 1 && units() <= 4 * schedule.teams)) {
    schedule.expect_equal_units(std::min(most_tiles(division_) + schedule.unit_cost, schedule.max_cost));
  }
  return schedule;
}

Params Plan::params(const core::Launch& launch, int pass) const {
  const bool may_split = !problem_.batch_invariant || folds_leaves();
  const bool splits_keys = launch.splits == 0 ? is_worth_splitting(division_) : may_split && launch.splits > 1;
  const bool is_paged = static_cast<bool>(problem_.page_table.pages);
  Params params{.config = config_,
                .stages = stages_,
                .team_blocks = team_blocks(division_),
                .shared_bytes = static_cast<std::size_t>(config_.shared_bytes(stages_)),
                .problem = problem_,
                .key_indices = is_paged ? problem_.page_table.pages : problem_.kv_offsets,
                .indices_per_request = is_paged ? problem_.page_table.entries_per_request : 1,
                .keys_per_index = is_paged ? problem_.page_size : core::Divisor(core::kMaxTokens),
                .packing = packing_,
                .query_counts = query_counts_,
                .schedule = schedule(splits_keys, launch.splits),
                .partials = partials(launch.workspace),
                .ways_log2 = division_.ways_log2,
                .shares_keys = shares_keys_,
                .changes_logits = static_cast<bool>(problem_.changes),
                .reads_once = packing_.packs.value() == 1 && units_per_request() == 1};
  keep_values(params.problem, pass * config_.widths.values, config_.widths.values);
  params.splits_keys = splits_keys && params.schedule.may_cut_units();
  // Whole units of 64 rows already depend on their request alone.
  params.problem.batch_invariant = folds_leaves();
  if (division_.blocks_per_processor > 1 || !needs_hopper(device_).empty()) return params;
  params.prefetched_steps = 2;
  if (memory_us() <= kShortCallUs) return params;
  // Blocks that start early take whatever room there is, and two on one multiprocessor would finish late. So these
  // start as the previous call's blocks end, and have the memory to themselves during its merge.
  params.shared_bytes =
      std::max(params.shared_bytes, static_cast<std::size_t>(device_.shared_bytes / 2 + kReservedBytes));
  params.prefetched_steps = 4;
  return params;
}

}  // namespace latentia::gpu::mma_attention
