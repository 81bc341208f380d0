// The list of dense MLA kernels: what each serves, and how it is launched.
#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "core/fold.h"
#include "cuda/backend.h"
#include "cuda/mla/layout.h"
#include "cuda/mla/params.h"

namespace latentia::gpu {
namespace {

using core::MlaProblem;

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

Partials partials_of(const MlaConfig& config, const MlaProblem& problem, int team_blocks, std::byte* workspace) {
  return {.workspace = workspace,
          .rows = team_blocks * config.rows,
          .width = problem.cache.latent.width,
          .slots_per_team = core::max_held_results(problem.batch_invariant ? max_leaves_log2(config) : 0)};
}

template <class Config>
float estimated_us(const MlaProblem& problem, const core::Device& device) {
  // The two mainloops round differently, so an invariant call chooses between them by its head count alone.
  constexpr float kLastResortUs = 1e30F;
  const bool has_few_heads = problem.heads <= Rows32::kValue.rows;
  if (problem.batch_invariant && Config::kValue.has_few_rows() != has_few_heads) return kLastResortUs;
  return best_layout(Config::kValue, problem, device).estimated_us;
}

// Enough for a block on every multiprocessor, however they fall into teams. It is the same for all the kernels that
// selection may take, since that choice follows the page table's width.
template <class Config>
std::size_t workspace_bytes(const MlaProblem& problem, const core::Device& device) {
  const MlaConfig largest = problem.batch_invariant && Config::kValue.has_few_rows() ? Rows32::kValue : Rows64::kValue;
  return partials_of(largest, problem, 1, nullptr).bytes(std::max(device.processors, kMaxTeamBlocks));
}

template <class Config>
void run(const MlaProblem& problem, const core::Launch& launch) {
  constexpr MlaConfig kConfig = Config::kValue;
  const int team_blocks = best_layout(kConfig, problem, launch.device).team_blocks;
  core::Schedule schedule = schedule_of(kConfig, problem, launch.device, team_blocks);
  schedule.forced_splits = launch.splits;
  const Partials partials = partials_of(kConfig, problem, team_blocks, launch.workspace);
  const bool reads_once = schedule.units_per_request.value() == 1 && team_blocks == kConfig.cluster;
  launch_mla<Config>({describe_keys(problem.cache, reads_once), problem, schedule, partials}, launch);

  if (problem.page_table.capacity <= kConfig.tile_keys || schedule.teams == 1) return;  // nothing can be split
  merge_splits({.partials = partials,
                .results = problem.results,
                .heads = schedule.heads,
                .teams = schedule.teams,
                .team_blocks = team_blocks,
                .fits_beside_main = kConfig.has_few_rows(),
                .batch_invariant = problem.batch_invariant},
               launch.stream);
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
