#include "runtime/dual/paths.h"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "cpu/dual_path.h"
#include "runtime/selection.h"
#ifdef LATENTIA_WITH_CUDA
#include "cuda/dual/steps.h"
#endif

namespace latentia::runtime {
namespace {

using core::ceil_div;

constexpr std::string_view kPaired = "_paired";  // ends the name of an MLA kernel with clusters
constexpr int kJobRows = 128;                    // of a GPU's attention kernel
constexpr int kLeastShare = 8;                   // multiprocessors: the largest team of an MLA kernel
constexpr int kLeastChunkKeys = 256;
constexpr int kTileRows = 64;  // of a GPU's decode and MLA kernels

// How two paths and memory hinder each other, which they do most when they would take equally long.
struct Overlap {
  float norm;  // of the three times
  float memory_slowdown;
  float rest_slowdown = 1;
};

// These are fitted to divisions measured on an H100.
constexpr Overlap kOnTwoStreams{.norm = 6, .memory_slowdown = 1.06F};
constexpr Overlap kStreamed{.norm = 8, .memory_slowdown = 1.04F, .rest_slowdown = 1.1F};
constexpr float kStepUs = 3;      // to launch a small kernel and see it through
constexpr float kExpandedUs = 8;  // for the expanded path to start, and for the output projection to find its parts
constexpr float kPartUs = 0.4F;
constexpr float kExpandedAloneSlowdown = 1.12F;
constexpr float kCachedKeyUs = 0.0215F;  // of a multiprocessor, for a latent key from L2 and a tile of rows
constexpr float kTileUs = 1.8F;          // for a tile of expanded keys
constexpr float kFewRowsTileUs = 1.2F;
constexpr float kJobUs = 2;

int group_tokens(const PathShape& shape) { return ceil_div(shape.tokens, shape.groups); }
int stream_tiles(const PathShape& shape) { return ceil_div(shape.expanded, core::kExpandedTileKeys); }

bool is_gpu(const Target& target) { return target.backend != &cpu_backend(); }

bool is_hopper(const Target& target) { return target.launch.device.compute_capability == 90; }

// Of the products with w_k and with w_v, for which a token has `latent_rows` in memory.
float projections_us(const PathShape& shape, int latent_rows, const Target& target) {
  if (shape.key_dim == 0) return 0;
  const core::DualPathSteps& steps = steps_of(target);
  const auto tokens = static_cast<float>(shape.tokens);
  const auto latent_dim = static_cast<float>(shape.latent_dim);
  const float width = static_cast<float>(shape.heads) * static_cast<float>(shape.key_dim + shape.value_dim);
  const float values = (latent_dim + tokens) * width + 2 * tokens * static_cast<float>(latent_rows) * latent_dim;
  return 2 * kStepUs + tokens * latent_dim * width / steps.multiply_adds_per_us(target.launch.device) +
         values * static_cast<float>(size_of(shape.dtype)) / steps.bytes_per_us(target.launch.device);
}

// The kernels' own estimates, on a share of the device, and the memory that all shares draw on.
class PathCosts {
 public:
  PathCosts(const PathShape& shape, bool packs, const Target& target)
      : shape_(shape),
        packs_(packs),
        target_(target),
        bytes_per_us_(steps_of(target).bytes_per_us(target.launch.device)) {}

  // Of the expanded path as `attention`.
  float attention_us(int processors, int chunks) const {
    auto problem = with_keys(expanded_problem(shape_, chunks), ceil_div(shape_.expanded, chunks));
    if (is_hopper(target_)) {  // a job costs the same with fewer rows
      problem.max_q_len = std::max(ceil_div(problem.tokens, problem.batch), kJobRows);
      problem.tokens = problem.batch * problem.max_q_len;
    }
    const Target share = with_processors(target_, processors);
    const bool is_alone = is_gpu(target_) && processors == target_.launch.device.processors;
    return std::max(expanded_kernel(problem, share).estimated_us(problem, share.launch.device),
                    (is_alone ? kExpandedAloneSlowdown : 1) * expanded_bytes() / bytes_per_us_);
  }

  // Of a block of Hopper's kernel for expanded keys, if memory keeps up with it.
  float streamed_us(const core::StreamSchedule& streams) const {
    const float streams_each = static_cast<float>(streams.team_steps) / static_cast<float>(streams.stream_steps);
    const bool straddles =
        streams.team_steps % streams.stream_steps != 0 && streams.stream_steps % streams.team_steps != 0;
    const float jobs = std::ceil(streams_each) + (straddles ? 1.0F : 0.0F);
    const auto passes = static_cast<float>(ceil_div(group_tokens(shape_), streams.team_blocks * streams.block_rows));
    const float tiles = streams_each * static_cast<float>(stream_tiles(shape_));
    return passes * (tiles * (streams.block_rows == kTileRows ? kFewRowsTileUs : kTileUs) + jobs * kJobUs);
  }

  float shared_us(int processors) const {
    return packs_ ? latent_us(latent_problem(1, shape_.tokens, shape_.shared_keys()), processors) : 0;
  }

  float own_us(int processors) const {
    const int unpacked = packs_ ? 0 : shape_.shared_keys();
    const float cold_us =
        latent_us(latent_problem(shape_.batch, shape_.max_q_len, shape_.own_keys() + unpacked), processors);
    if (unpacked == 0 || !is_gpu(target_)) return cold_us;
    const int rows = ceil_div(shape_.tokens, shape_.batch) * shape_.heads;
    const float tile_keys = static_cast<float>(shape_.batch * ceil_div(rows, kTileRows)) * static_cast<float>(unpacked);
    return std::min(cold_us, latent_us(latent_problem(shape_.batch, shape_.max_q_len, shape_.own_keys()), processors) +
                                 tile_keys * kCachedKeyUs / static_cast<float>(processors));
  }

  // Of the steps that nothing runs beside.
  float serial_us(int parts) const {
    const float merge_us = packs_ ? 2 * kStepUs + 2 * row_bytes(shape_.latent_dim) / bytes_per_us_ : 0;
    const float latency_us = is_gpu(target_) ? kExpandedUs + kPartUs * static_cast<float>(parts) : 0;
    const float parts_us = latency_us + 2 * row_bytes(parts * shape_.value_dim) / bytes_per_us_;
    return projections_us(shape_, shape_.heads, target_) + merge_us + (shape_.expanded > 0 ? parts_us : 0);
  }

  float in_turn_us(float first_us, float rest_us) const {
    return (shape_.is_streamed ? overlapped_us(first_us, 0, expanded_bytes()) : first_us) + rest_us;
  }

  float together_us(float first_us, float rest_us) const {
    const float keys = static_cast<float>(shape_.batch) * static_cast<float>(shape_.own_keys()) +
                       static_cast<float>(shape_.shared_keys());
    const float key_bytes = keys * static_cast<float>((shape_.latent_dim + shape_.rope_dim) * size_of(shape_.dtype));
    return overlapped_us(first_us, rest_us, expanded_bytes() + key_bytes + 2 * row_bytes(shape_.latent_dim));
  }

 private:
  float overlapped_us(float first_us, float rest_us, float bytes) const {
    const Overlap& overlap = shape_.is_streamed ? kStreamed : kOnTwoStreams;
    const auto raised = [&](double us) { return std::pow(us, overlap.norm); };
    const double sum = raised(first_us) + raised(overlap.rest_slowdown * rest_us) +
                       raised(overlap.memory_slowdown * bytes / bytes_per_us_);
    return static_cast<float>(std::pow(sum, 1 / overlap.norm));
  }

  float row_bytes(int width) const {
    return static_cast<float>(shape_.tokens * shape_.heads) * static_cast<float>(width * size_of(shape_.dtype));
  }

  float expanded_bytes() const {
    const int width = shape_.key_dim + shape_.value_dim + (shape_.is_streamed ? 0 : shape_.rope_dim);
    return static_cast<float>(shape_.groups) * static_cast<float>(shape_.expanded) * static_cast<float>(shape_.heads) *
           static_cast<float>(width * size_of(shape_.dtype));
  }

  float latent_us(const core::MlaProblem& problem, int processors) const {
    const Target share = with_processors(target_, processors);
    const core::MlaKernel& best = best_kernel(problem, share);
    const bool is_forked = processors < target_.launch.device.processors && !shape_.is_streamed;
    return (is_forked ? without_clusters(best, share) : best).estimated_us(problem, share.launch.device);
  }

  core::MlaProblem latent_problem(int batch, int max_q_len, int keys) const {
    core::MlaProblem problem;
    problem.q_dtype = problem.cache.dtype = problem.results.dtype = shape_.dtype;
    problem.cache.format = shape_.format;
    problem.cache.latent.width = shape_.latent_dim;
    problem.cache.rope.width = shape_.rope_dim;
    problem.batch = batch;
    problem.heads = shape_.heads;
    problem.max_q_len = max_q_len;
    problem.tokens = shape_.tokens;
    return with_keys(problem, keys);
  }

  const PathShape& shape_;
  bool packs_;
  const Target& target_;
  float bytes_per_us_;
};

// Finds the best way to run a call whose prefix is packed, or the best whose prefix is not.
class ShareSearch {
 public:
  ShareSearch(const PathShape& shape, bool packs, const Target& target)
      : shape_(shape), target_(target), costs_(shape, packs, target) {
    // Only Hopper's kernels keep to a share. lt.mla has no hint of the context, without which a share is a guess.
    const bool may_share = is_hopper(target) && shape.key_dim > 0 && (shape.expanded > 0 || packs);
    try_share({.packs_prefix = packs});
    for (int first = kLeastShare; may_share && first <= all_ - kLeastShare; first += 2) {
      try_share({.first_processors = first, .packs_prefix = packs});
    }
  }

  const Shares& best() const { return best_; }

 private:
  void try_share(Shares shares) {
    const bool takes_turns = shares.first_processors == 0;
    const int first = takes_turns ? all_ : shares.first_processors;
    const int rest = all_ - shares.first_processors;
    const float own_us = costs_.own_us(rest);
    const auto consider = [&](float first_us, float rest_us, float before_us = 0) {
      const float paths_us = takes_turns ? costs_.in_turn_us(first_us, rest_us) : costs_.together_us(first_us, rest_us);
      shares.estimated_us = before_us + paths_us + costs_.serial_us(shares.chunks);
      if (shares.estimated_us < best_.estimated_us) best_ = shares;
    };
    if (own_us >= best_.estimated_us) return;
    if (shape_.expanded == 0) return consider(costs_.shared_us(first), own_us);
    const int most_parts = most_chunks(shape_, target_);
    if (shape_.is_streamed) {
      const core::StreamSchedule::Work work{shape_.groups * shape_.heads, stream_tiles(shape_), group_tokens(shape_)};
      const float shared_us = costs_.shared_us(all_);
      for (const bool cuts_alike : {true, false}) {
        shares.streams = core::StreamSchedule::of(work, first, most_parts, cuts_alike);
        shares.chunks = shares.streams.parts;
        consider(costs_.streamed_us(shares.streams), own_us, shared_us);
      }
      return;
    }
    const float rest_us = costs_.shared_us(rest) + own_us;
    for (; shares.chunks <= std::clamp(shape_.expanded / kLeastChunkKeys, 1, most_parts); ++shares.chunks) {
      consider(costs_.attention_us(first, shares.chunks), rest_us);
    }
  }

  const PathShape& shape_;
  const Target& target_;
  PathCosts costs_;
  int all_ = target_.launch.device.processors;
  Shares best_;
};

Shares searched_shares(PathShape shape, const Target& target) {
  // lt.mla knows only the page table's width, beside which any prefix may look too short to gain by packing.
  if (shape.key_dim == 0) shape.context = shape.shared_prefix;
  const auto best = [&](bool packs) { return ShareSearch(shape, packs, target).best(); };
  if (shape.shared_prefix == 0) return best(false);
  const Shares packed = best(true);
  if (shape.must_pack) return packed;
  const Shares unpacked = best(false);
  return kLeastGain * packed.estimated_us < unpacked.estimated_us ? packed : unpacked;
}

}  // namespace

const core::DualPathSteps& steps_of([[maybe_unused]] const Target& target) {
#ifdef LATENTIA_WITH_CUDA
  if (is_gpu(target)) return gpu::dual_path_steps();
#endif
  return cpu::dual_path_steps();
}

// Enough for four waves of jobs. The CPU cuts keys by itself, and the newest positions have a mask.
int most_chunks(const PathShape& shape, const Target& target) {
  if (shape.is_streamed) {
    const int blocks = shape.groups * shape.heads * std::clamp(group_tokens(shape) / kJobRows, 1, kLeastShare / 2);
    return std::min(ceil_div(target.launch.device.processors, blocks) + 1, core::kMaxChunks);
  }
  if (!is_gpu(target) || shape.is_newest || shape.expanded == 0) return 1;
  const std::int64_t jobs = std::int64_t{shape.heads} * std::max(ceil_div(shape.tokens, kJobRows), shape.groups);
  return static_cast<int>(std::clamp<std::int64_t>(4 * target.launch.device.processors / jobs, 1, core::kMaxChunks));
}

// The search takes far longer than a launch, and a model's layers all have one shape.
Shares best_shares(const PathShape& shape, const Target& target) {
  thread_local struct {
    PathShape shape;
    const Backend* backend = nullptr;
    int device = 0;
    Shares shares;
  } last;
  if (last.backend != target.backend || last.device != target.launch.device.index || last.shape != shape) {
    last = {shape, target.backend, target.launch.device.index, searched_shares(shape, target)};
  }
  return last.shares;
}

float unpacked_us(const PathShape& shape, const Target& target) {
  const PathCosts costs(shape, /*packs=*/false, target);
  return costs.own_us(target.launch.device.processors) + costs.serial_us(0);
}

// Every head multiplies the same latent row, so those come from L2.
float extension_us(const PathShape& shape, const Target& target) { return projections_us(shape, 1, target); }

bool suits_streaming(const PathShape& shape, const Target& target) {
  return is_hopper(target) && shape.key_dim <= core::kExpandedKeyDim && shape.value_dim <= core::kExpandedValueDim &&
         shape.rope_dim > 0 && shape.rope_dim <= core::kExpandedRopeDim;
}

// Hopper's other kernels do not keep to a share.
const core::AttentionKernel& expanded_kernel(const core::AttentionProblem& problem, const Target& target) {
  for (const core::AttentionKernel& kernel : target.backend->attention_kernels()) {
    const bool is_wanted = kernel.name.starts_with("sm90_prefill");
    if (is_wanted && kernel.refusal(problem, target.launch.device).empty()) return kernel;
  }
  return best_kernel(problem, target);
}

bool has_expanded_kernel(const PathShape& shape, const Target& target) {
  const core::AttentionProblem problem = with_keys(expanded_problem(shape, 1), shape.context);
  return std::ranges::any_of(target.backend->attention_kernels(), [&](const core::AttentionKernel& kernel) {
    return kernel.refusal(problem, target.launch.device).empty();
  });
}

bool has_clusters(const core::MlaKernel& kernel) { return kernel.name.ends_with(kPaired); }

// The other stream's blocks leave some multiprocessors without a partner, and a cluster would wait for them to end.
const core::MlaKernel& without_clusters(const core::MlaKernel& kernel, const Target& target) {
  const std::string_view single = kernel.name.substr(0, kernel.name.find(kPaired));
  return *std::ranges::find(target.backend->mla_kernels(), single, &core::MlaKernel::name);
}

core::AttentionProblem expanded_problem(const PathShape& shape, int chunks) {
  core::AttentionProblem problem;
  problem.q_dtype = problem.cache.dtype = problem.results.dtype = shape.dtype;
  problem.cache.keys.width = shape.key_dim + shape.rope_dim;
  problem.cache.values.width = shape.value_dim;
  problem.heads = problem.cache.heads = shape.heads;
  problem.cache.pages = shape.groups;
  problem.batch = chunks * shape.groups;
  problem.max_q_len = shape.is_newest ? shape.max_q_len : shape.tokens;
  problem.tokens = chunks * shape.tokens;
  // These hide nothing. They tell the kernel how few of a ring's positions are in use.
  problem.mask = {.causal = false, .left = shape.expanded, .right = problem.max_q_len};
  return problem;
}

}  // namespace latentia::runtime
