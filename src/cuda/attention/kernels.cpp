// The list of attention kernels: each way to run a call, in each sink mode that was compiled.
#include <algorithm>
#include <array>
#include <string>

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

enum class Way : std::uint8_t { kPrefill, kWindow, kDecode, kMixed };
constexpr std::array<std::string_view, 4> kWayNames{"prefill", "window", "decode", "mixed"};
constexpr std::array<std::string_view, 4> kSummaries{
    "Hopper, whole runs of queries, the longest first",
    "Hopper, the same for narrow heads whose keys fit a tile or two", "Hopper, equal shares of the keys",
    "Hopper, decode for a ragged batch's short queries and prefill for its long ones"};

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

bool suits_window(const AttentionProblem& problem) {
  return width_index_of(problem.cache) < width_count(Family::kWindow) && !has_rare_options(problem);
}

template <Way kWay, SinkMode kMode>
std::string refusal(const AttentionProblem& problem, const core::Device& device) {
  for (const std::string& reason : {needs_hopper(device), tensor_refusal(problem), mode_refusal(kMode, problem)}) {
    if (!reason.empty()) return reason;
  }
  if (kWay == Way::kWindow && !suits_window(problem)) {
    return "it takes k and v up to 64 wide and not e4m3, without softcap, alibi_slopes, bias or dropout";
  }
  if (kWay == Way::kPrefill || kWay == Way::kWindow) return problem.must_split ? "it takes no splits above 1" : "";
  return problem.batch_invariant ? "it does not offer batch_invariant" : "";
}

Family family_of(Way way, const AttentionProblem& problem) {
  if (way == Way::kWindow) return Family::kWindow;
  if (way == Way::kDecode) return Family::kDecode;
  return has_rare_options(problem) ? Family::kGeneral : Family::kFull;
}

float time_of(Way way, const AttentionProblem& problem, const core::Device& device) {
  return AttentionPlan(family_of(way, problem), problem, device).estimated_us();
}

// Requests whose queries fit one warpgroup go to the decode kernel of a mixed call.
int most_short_queries(const AttentionProblem& problem) { return core::Packing::of(problem.group()).tokens; }

template <Way kWay, SinkMode kMode>
float estimated_us(const AttentionProblem& problem, const core::Device& device) {
  constexpr float kLastResortUs = 1e30F;
  // The host cannot see how a ragged batch's queries are spread. With few for its longest request, it is taken for
  // decodes beside a prefill.
  const bool is_mixed =
      problem.max_q_len > most_short_queries(problem) && problem.tokens <= problem.batch * problem.max_q_len / 2;
  // Nor can it see the lengths, and only the decode kernel is indifferent to how they are spread.
  const bool is_decode = problem.max_q_len <= most_short_queries(problem);
  bool suits = is_mixed == (kWay == Way::kMixed) && (!is_decode || kWay == Way::kDecode);
  // The kernels round differently, so an invariant call always takes the same one.
  if (problem.batch_invariant) suits = kWay == Way::kPrefill;
  const float sink_cost = 0.01F * static_cast<float>(has_sink_tokens(kMode) + has_sink_logits(kMode));
  return (suits ? time_of(kWay, problem, device) : kLastResortUs) * (1 + sink_cost);
}

template <Family kFamily, SinkMode kMode>
void run_family(const AttentionProblem& problem, const core::Launch& launch, core::Range query_counts) {
  if (query_counts.begin > problem.max_q_len) return;
  const AttentionPlan plan(kFamily, problem, launch.device, query_counts);
  const AttentionParams params = plan.params(launch);
  if (params.order.taken != nullptr) reset_queue(params.order.taken, launch.stream);
  launch_attention<kFamily, kMode>(params, plan.width_index(), plan.blocks(), launch);
  if (!params.splits_keys || !params.schedule.may_cut_units()) return;
  merge_splits({.partials = params.partials,
                .results = problem.results,
                .heads = params.schedule.heads,
                .out_width = problem.cache.values.width,
                .teams = params.schedule.teams,
                .team_blocks = plan.blocks(),
                .fits_beside_main = true},
               launch.stream);
}

template <Way kWay, SinkMode kMode>
void run(const AttentionProblem& problem, const core::Launch& launch) {
  core::Range query_counts = kEveryQueryCount;
  Way way = kWay;
  if (way == Way::kMixed) {
    query_counts.begin = most_short_queries(problem) + 1;
    run_family<Family::kDecode, kMode>(problem, launch, {1, query_counts.begin});
    const bool prefers_window = suits_window(problem) && time_of(Way::kWindow, problem, launch.device) <
                                                             time_of(Way::kPrefill, problem, launch.device);
    way = prefers_window ? Way::kWindow : Way::kPrefill;
  }
  constexpr std::array kRuns{run_family<Family::kFull, kMode>, run_family<Family::kWindow, kMode>,
                             run_family<Family::kGeneral, kMode>, run_family<Family::kDecode, kMode>};
  kRuns[static_cast<int>(family_of(way, problem))](problem, launch, query_counts);
}

std::size_t workspace_bytes(const AttentionProblem& problem, const core::Device& device) {
  return AttentionPlan(Family::kDecode, problem, device).workspace_bytes();
}

template <std::size_t kIndex>
core::AttentionKernel listed() {
  constexpr std::size_t kWayIndex = kIndex % kWayNames.size();
  constexpr auto kWay = static_cast<Way>(kWayIndex);
  constexpr SinkMode kMode = kCompiledModes[kIndex / kWayNames.size()];
  static const std::string name = "sm90_" + std::string(kWayNames[kWayIndex]) + "_sinks_" + name_of(kMode);
  return {
      name, kSummaries[kWayIndex], refusal<kWay, kMode>, estimated_us<kWay, kMode>, workspace_bytes, run<kWay, kMode>};
}

}  // namespace

std::span<const core::AttentionKernel> attention_kernels() {
  static const auto kernels = []<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
    return std::array{listed<kIndices>()...};
  }
  (std::make_index_sequence<kCompiledModes.size() * kWayNames.size()>{});
  return kernels;
}

}  // namespace latentia::gpu
