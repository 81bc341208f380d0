// The list of attention kernels: each way to run a call, in each sink mode that was compiled.
#include <algorithm>
#include <array>
#include <string>

#include "cuda/attention/mma/plan.h"
#include "cuda/attention/plan.h"
#include "cuda/backend.h"
#include "cuda/refusals.h"

namespace latentia::gpu {
namespace {

using core::AttentionProblem;
using core::SinkMode;
using enum core::SinkMode;

constexpr std::array kCompiledModes{LATENTIA_SINK_MODES};
constexpr std::array<std::string_view, 4> kModeNames{"none", "tokens", "logits", "both"};

enum class Way : std::uint8_t {
  kPrefill,
  kWindow,
  kSliding,
  kChunk,
  kDecode,
  kMixed,
  kMmaPrefill,
  kMmaDecode,
  kMmaMixed,
  kMma99Kb,
  kMma64Kb
};

struct WayText {
  std::string_view name;
  std::string_view summary;
};

constexpr std::array<WayText, 11> kWays{{
    {"sm90_prefill", "Hopper, whole runs of queries, the longest first"},
    {"sm90_window", "Hopper, the same for narrow heads whose keys fit a tile or two"},
    {"sm90_sliding", "Hopper, equal shares of the queries, for narrow heads in a narrow window"},
    {"sm90_chunk", "Hopper, equal shares of the keys, for 128 rows of a KV head"},
    {"sm90_decode", "Hopper, equal shares of the keys, for 64 rows of a KV head"},
    {"sm90_mixed", "Hopper, a decode kernel for a ragged batch's short queries and prefill for its long ones"},
    {"sm75_prefill", "mma.sync, equal shares of the keys, for 64 rows of a KV head"},
    {"sm75_decode", "mma.sync, equal shares of the keys, for 16 rows of a KV head"},
    {"sm75_mixed", "mma.sync, decode for a ragged batch's short queries and prefill for its long ones"},
    {"sm75_mixed_99kb", "the same for heads over 128 wide, as a GPU with 99 KB of shared memory runs them"},
    {"sm75_mixed_64kb", "the same in 64 KB"},
}};

constexpr bool is_mma(Way way) { return way >= Way::kMmaPrefill; }
constexpr bool is_mixed(Way way) { return way == Way::kMixed || way >= Way::kMmaMixed; }

// These two let any GPU test what kMmaMixed does on a smaller one.
core::Launch as_seen_by(Way way, core::Launch launch) {
  int& bytes = launch.device.shared_bytes;
  if (way > Way::kMmaMixed) bytes = std::min(bytes, (way == Way::kMma99Kb ? 99 : 64) << 10);
  return launch;
}

std::string name_of(SinkMode mode) { return std::string(kModeNames[static_cast<int>(mode)]); }

std::string mode_refusal(SinkMode mode, const AttentionProblem& problem) {
  const SinkMode needed = core::sink_mode(problem.mask.sink_tokens > 0, problem.results.sinks.data != nullptr);
  if (covers(mode, needed)) return {};
  const bool is_compiled = std::ranges::any_of(kCompiledModes, [&](SinkMode other) { return covers(other, needed); });
  return "the call's sink_tokens and sink_logits need the sink mode '" + name_of(needed) + "'" +
         (is_compiled ? "" : "; add it to the build option LATENTIA_SINK_MODES");
}

std::string tensor_refusal(const AttentionProblem& problem) {
  const core::KvCache& cache = problem.cache;
  if (cache.dtype == core::Dtype::kFloat32 || problem.q_dtype != cache.dtype) {
    return "q must be bf16 or fp16, and k and v of its dtype or e4m3";
  }
  if (cache.keys.width % 8 != 0 || cache.values.width % 8 != 0 || width_index_of(cache) == std::ssize(kHeadWidths)) {
    return "k and v are " + std::to_string(cache.keys.width) + " and " + std::to_string(cache.values.width) +
           " wide; each must be a multiple of 8 up to 256";
  }
  const int key_bytes = cache.is_fp8 ? kChunkBytes / 2 : kChunkBytes;
  if (!problem.q.is_aligned(kChunkBytes)) return misaligned("q");
  if (!is_mappable(problem.q)) return "q has a negative stride";
  if (!cache.keys.rows.is_aligned(key_bytes)) return misaligned("k", key_bytes);
  if (!cache.values.rows.is_aligned(key_bytes)) return misaligned("v", key_bytes);
  return problem.results.out.is_aligned(kChunkBytes) ? "" : misaligned("out");
}

bool suits_family(Family family, const AttentionProblem& problem) {
  return width_index_of(problem.cache) < width_count(family) &&
         (has_every_option(family) || !has_rare_options(problem));
}

std::string sliding_refusal(const AttentionProblem& problem, const core::Device& device) {
  if (problem.results.dtype != problem.q_dtype) return "it takes no fp32 out";
  if (problem.mask.sink_tokens > sliding::kAtomKeys) {
    return "sink_tokens is " + std::to_string(problem.mask.sink_tokens) + "; it takes at most " +
           std::to_string(sliding::kAtomKeys);
  }
  if (AttentionPlan(Family::kSliding, problem, device).sliding_tiles() <= sliding::kMostTiles) return {};
  return "the window is too wide: the query tokens that fill 64 rows may see at most " +
         std::to_string(sliding::kMostTiles * sliding::kTileKeys - sliding::kAtomKeys + 1) +
         " keys in all, where any sink tokens count as " + std::to_string(sliding::kAtomKeys);
}

Family family_of(Way way, const AttentionProblem& problem) {
  if (way == Way::kWindow) return Family::kWindow;
  if (way == Way::kSliding) return Family::kSliding;
  if (way == Way::kChunk) return Family::kChunk;
  if (way == Way::kDecode) return Family::kDecode;
  return has_rare_options(problem) ? Family::kGeneral : Family::kFull;
}

std::string way_refusal(Way way, const AttentionProblem& problem, const core::Device& device) {
  if (way > Way::kMmaMixed && std::max(problem.cache.keys.width, problem.cache.values.width) <= 128) {
    return "it is only for k or v over 128 wide";
  }
  if (is_mma(way)) return mma_attention::refusal(problem, device);
  if (way == Way::kMixed) {
    const std::string reason = problem.batch_invariant ? mma_attention::refusal(problem, device) : "";
    return reason.empty() ? "" : "under batch_invariant, " + reason;
  }
  const Family family = family_of(way, problem);
  if (!suits_family(family, problem)) {
    return "it takes k and v up to " + std::to_string(kHeadWidths[width_count(family) - 1].keys) +
           " wide and not e4m3, without softcap, alibi_slopes, bias or dropout";
  }
  if (splits_keys(family)) return problem.batch_invariant ? "it does not offer batch_invariant" : "";
  if (problem.must_split) return "it takes no splits above 1";
  return way == Way::kSliding ? sliding_refusal(problem, device) : "";
}

template <Way kWay, SinkMode kMode>
std::string refusal(const AttentionProblem& problem, const core::Device& device) {
  for (const std::string& reason :
       {is_mma(kWay) ? "" : needs_hopper(device), tensor_refusal(problem), mode_refusal(kMode, problem)}) {
    if (!reason.empty()) return reason;
  }
  return way_refusal(kWay, problem, device);
}

mma_attention::Plan mma_plan(Way way, const AttentionProblem& problem, const core::Device& device,
                             core::Range query_counts = kEveryQueryCount) {
  return {problem, device, query_counts, way != Way::kMmaDecode};
}

// That of a mixed way is its prefill's.
float time_of(Way way, const AttentionProblem& problem, const core::Device& device,
              core::Range query_counts = kEveryQueryCount) {
  if (is_mma(way)) return mma_plan(way, problem, device, query_counts).estimated_us();
  return AttentionPlan(family_of(way, problem), problem, device, query_counts).estimated_us();
}

// Of those that serve the call.
Way fastest(std::span<const Way> ways, const AttentionProblem& problem, const core::Device& device,
            core::Range query_counts) {
  return *std::ranges::min_element(ways, {}, [&](Way way) {
    return way_refusal(way, problem, device).empty() ? time_of(way, problem, device, query_counts) : core::kInf;
  });
}

// Requests with this many queries go to the decode kernel of a mixed way. Invariant ones of more rows would read their
// keys too often there.
core::Range short_counts(Way way, const AttentionProblem& problem) {
  const int invariant_rows = 2 * mma_attention::kRows;
  const int usual_rows = way == Way::kMmaMixed ? mma_attention::kRows : core::Packing::kRows;
  return {1, core::Packing::of(problem.group(), problem.batch_invariant ? invariant_rows : usual_rows).tokens + 1};
}

// The longest request is left out of the average. If that is still not short, there are more prefills.
AttentionProblem short_part(AttentionProblem problem, core::Range counts) {
  const int others = core::ceil_div(problem.tokens - problem.max_q_len, std::max(problem.batch - 1, 1));
  problem.tokens = problem.batch * (counts.contains(others) ? others : 1);
  return problem;
}

// The longest request stands for all the long ones.
AttentionProblem long_part(AttentionProblem problem) {
  problem.batch = std::max(problem.tokens / problem.max_q_len, 1);
  problem.must_split = false;
  return problem;
}

Way short_way(Way way, const AttentionProblem& problem, const core::Device& device) {
  if (way == Way::kMmaMixed || problem.batch_invariant) return Way::kMmaDecode;
  const core::Range counts = short_counts(way, problem);
  return fastest(std::array{Way::kMmaDecode, Way::kMmaPrefill, Way::kDecode}, short_part(problem, counts), device,
                 counts);
}

Way long_way(Way way, const AttentionProblem& problem, const core::Device& device) {
  if (way == Way::kMmaMixed) return Way::kMmaPrefill;
  if (problem.batch_invariant) return Way::kPrefill;
  return fastest(std::array{Way::kPrefill, Way::kWindow, Way::kSliding, Way::kChunk}, long_part(problem), device,
                 kEveryQueryCount);
}

Way mixed_way(const core::Device& device) { return needs_hopper(device).empty() ? Way::kMixed : Way::kMmaMixed; }

// Of decodes beside a prefill. One kernel for both spares a second start and merge, which is most of a small call.
float time_of_parts(Way way, const AttentionProblem& problem, const core::Device& device) {
  constexpr float kSecondKernelUs = 10;
  const core::Range counts = short_counts(mixed_way(device), problem);
  const AttentionProblem shorts = short_part(problem, counts);
  const AttentionProblem longs = long_part(problem);
  if (is_mixed(way)) {
    return time_of(short_way(way, problem, device), shorts, device, counts) +
           time_of(long_way(way, problem, device), longs, device) + kSecondKernelUs;
  }
  // Where keys are not split, one decode may be far longer than the others, and be left to run alone.
  AttentionProblem lone = problem;
  lone.batch = lone.tokens = 1;
  const bool may_split = is_mma(way) || splits_keys(family_of(way, problem));
  const float straggler_us = may_split ? 0 : time_of(way, lone, device) - time_of(Way::kDecode, lone, device);
  return time_of(way, shorts, device) + time_of(way, longs, device) + std::max(straggler_us, 0.0F);
}

// The host cannot see how a ragged batch's queries are spread. With few for its longest request, it is taken for
// decodes beside a prefill.
bool has_parts(const AttentionProblem& problem) {
  return !short_counts(Way::kMixed, problem).contains(problem.max_q_len) &&
         problem.tokens <= problem.batch * problem.max_q_len / 2;
}

bool suits(Way way, const AttentionProblem& problem, const core::Device& device) {
  const Way mixed = mixed_way(device);
  // The kernels round differently, so an invariant request's own queries must decide which one it gets.
  if (problem.batch_invariant) return way == (way_refusal(mixed, problem, device).empty() ? mixed : Way::kPrefill);
  // The host cannot see the lengths, and only equal shares are indifferent to how they are spread.
  if (short_counts(Way::kMixed, problem).contains(problem.max_q_len)) {
    return way == Way::kDecode || way == Way::kMmaDecode || way == Way::kMmaPrefill;
  }
  return !is_mixed(way) || (way == mixed && has_parts(problem));
}

template <Way kWay, SinkMode kMode>
float estimated_us(const AttentionProblem& problem, const core::Device& device) {
  constexpr float kLastResortUs = 1e30F;
  const float sink_cost = 0.01F * static_cast<float>(has_sink_tokens(kMode) + has_sink_logits(kMode));
  if (!suits(kWay, problem, device)) return kLastResortUs * (1 + sink_cost);
  return (has_parts(problem) ? time_of_parts(kWay, problem, device) : time_of(kWay, problem, device)) * (1 + sink_cost);
}

SplitMerge merge_of(const auto& params, int team_blocks) {
  return {.partials = params.partials,
          .results = params.problem.results,
          .heads = params.schedule.heads,
          .out_width = params.problem.cache.values.width,
          .teams = params.schedule.teams,
          .team_blocks = team_blocks,
          .fits_beside_main = true,
          .batch_invariant = params.problem.batch_invariant};
}

template <Family kFamily, SinkMode kMode>
void run_family(const AttentionProblem& problem, const core::Launch& launch, core::Range query_counts) {
  const AttentionPlan plan(kFamily, problem, launch.device, query_counts);
  const AttentionParams params = plan.params(launch);
  if (params.order.taken != nullptr) reset_queue(params.order.taken, launch.stream);
  launch_attention<kFamily, kMode>(params, plan.width_index(), plan.blocks(), launch);
  if (params.splits_keys && params.schedule.may_cut_units())
    merge_splits(merge_of(params, plan.blocks()), launch.stream);
}

template <SinkMode kMode>
void run_mma(const mma_attention::Plan& plan, const core::Launch& launch) {
  for (int pass = 0; pass < plan.passes(); ++pass) {
    const mma_attention::Params params = plan.params(launch, pass);
    mma_attention::launch<kMode>(params, launch);
    if (!params.splits_keys) continue;
    SplitMerge merge = merge_of(params, plan.merge_blocks());
    merge.reads_early = true;
    merge_splits(merge, launch.stream);
  }
}

template <SinkMode kMode>
void run_way(Way way, const AttentionProblem& problem, const core::Launch& launch, core::Range query_counts) {
  const int fewest_queries = problem.q_offsets ? 1 : problem.max_q_len;
  if (query_counts.begin > problem.max_q_len || query_counts.end <= fewest_queries) return;
  if (is_mma(way)) return run_mma<kMode>(mma_plan(way, problem, launch.device, query_counts), launch);
  constexpr std::array kRuns{run_family<Family::kFull, kMode>,    run_family<Family::kWindow, kMode>,
                             run_family<Family::kGeneral, kMode>, run_family<Family::kDecode, kMode>,
                             run_family<Family::kSliding, kMode>, run_family<Family::kChunk, kMode>};
  kRuns[static_cast<int>(family_of(way, problem))](problem, launch, query_counts);
}

template <Way kWay, SinkMode kMode>
void run(const AttentionProblem& problem, const core::Launch& launch) {
  if constexpr (kWay > Way::kMmaMixed) return run<Way::kMmaMixed, kMode>(problem, as_seen_by(kWay, launch));
  if (!is_mixed(kWay)) return run_way<kMode>(kWay, problem, launch, kEveryQueryCount);
  const core::Range counts = short_counts(kWay, problem);
  run_way<kMode>(short_way(kWay, problem, launch.device), problem, launch, counts);
  run_way<kMode>(long_way(kWay, problem, launch.device), problem, launch, {counts.end, kEveryQueryCount.end});
}

// The same for every kernel, so that a workspace still serves when a tuning record changes the choice.
std::size_t workspace_bytes(const AttentionProblem& problem, const core::Device& device) {
  const Family most_rows = suits_family(Family::kChunk, problem) ? Family::kChunk : Family::kDecode;
  return std::max({AttentionPlan(most_rows, problem, device).workspace_bytes(),
                   mma_plan(Way::kMmaDecode, problem, device).workspace_bytes(),
                   mma_plan(Way::kMmaPrefill, problem, device).workspace_bytes()});
}

template <std::size_t kIndex>
core::AttentionKernel listed() {
  constexpr WayText kText = kWays[kIndex % kWays.size()];
  constexpr auto kWay = static_cast<Way>(kIndex % kWays.size());
  constexpr SinkMode kMode = kCompiledModes[kIndex / kWays.size()];
  static const std::string name = std::string(kText.name) + "_sinks_" + name_of(kMode);
  return {name, kText.summary, refusal<kWay, kMode>, estimated_us<kWay, kMode>, workspace_bytes, run<kWay, kMode>};
}

}  // namespace

std::span<const core::AttentionKernel> attention_kernels() {
  static const auto kernels = []<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
    return std::array{listed<kIndices>()...};
  }
  (std::make_index_sequence<kCompiledModes.size() * kWays.size()>{});
  return kernels;
}

}  // namespace latentia::gpu
