#include "cuda/mla/mma/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "core/fp8.h"
#include "cuda/mla/mma/params.h"
#include "cuda/mla/refusals.h"
#include "cuda/mla/teams.h"
#include "cuda/refusals.h"

namespace latentia::gpu {
namespace {

using core::Device;
using core::MlaProblem;
using core::SparseMlaProblem;
using latent_mma::Isa;
using latent_mma::TileShape;

// The GPUs that a kernel is laid out for. Any that has as much can run it.
struct Family {
  Isa isa;
  int shared_bytes;
  int most_rows;

  bool runs_on(const Device& device) const {
    return device.compute_capability >= static_cast<int>(isa) && device.shared_bytes >= shared_bytes;
  }
};

enum FamilyIndex : std::uint8_t { kSm80, kSm86, kSm75 };

// The best comes first.
constexpr std::array kFamilies{Family{Isa::kAmpere, 163 << 10, 32}, Family{Isa::kAmpere, 99 << 10, 32},
                               Family{Isa::kTuring, 64 << 10, 16}};

latent_mma::DenseCall call_of(const MlaProblem& problem, const core::Schedule& schedule, const Partials& partials) {
  return {problem, schedule, partials, core::Divisor(problem.cache.page_size)};
}

SparseMlaParams call_of(const SparseMlaProblem& problem, const core::Schedule& schedule, const Partials& partials) {
  return {problem, schedule, partials};
}

bool has_whole_chunks(const core::PagedCache& cache) {
  return cache.latent.is_aligned(kChunkBytes) && cache.rope.is_aligned(kChunkBytes) &&
         cache.rope_bytes() % kChunkBytes == 0;
}

bool has_whole_chunks(const MlaProblem& problem) { return has_whole_chunks(problem.cache); }

bool has_whole_chunks(const SparseMlaProblem& problem) {
  return has_whole_chunks(problem.cache()) && has_whole_chunks(problem.lists[1].cache);
}

// A sparse call's two caches have the same format and widths.
latent_mma::StoredKey stored_key(const auto& problem) {
  const core::PagedCache& cache = cache_of(problem);
  const int packed_words = cache.format == core::Format::kFp8x640 ? latent_mma::kScaleGroups
                           : core::has_e8m0_scales(cache)         ? 2
                                                                  : cache.scales.width;
  const int uniform_words = core::has_integer_codes(cache.format) ? 1 : 0;
  return {.format = cache.format,
          .slices = cache.value_width() / latent_mma::kSliceWidth,
          .latent_bytes = cache.latent_bytes(),
          .rope_bytes = cache.rope_bytes(),
          .scale_words = core::is_packed_fp8(cache.format) ? packed_words : uniform_words,
          .has_whole_chunks = has_whole_chunks(problem)};
}

template <class Problem, FamilyIndex kIndex, int kRows>
struct Variant {
  static constexpr Family kFamily = kFamilies[kIndex];
  static_assert(kRows <= kFamily.most_rows &&
                TileShape{kRows, latent_mma::kShortTileKeys}.stages_in(kFamily.shared_bytes, core::Format::kPlain) > 0);

  // Long tiles spread the cost of barriers and of the softmax over more keys, but need more room.
  static TileShape shape_of(const Problem& problem) {
    const core::Format format = cache_of(problem).format;
    const bool is_long = kIndex == kSm80 && kRows == 16 && format != core::Format::kPlain;
    return {kRows, is_long ? latent_mma::kLongTileKeys : latent_mma::kShortTileKeys};
  }

  static MlaConfig config_of(const Problem& problem) {
    const TileShape shape = shape_of(problem);
    const int stages =
        kFamily.isa == Isa::kTuring ? 1 : shape.stages_in(kFamily.shared_bytes, cache_of(problem).format);
    return {.rows = kRows, .tile_keys = shape.keys, .stages = stages, .uses_mma_sync = true};
  }

  static std::string refusal(const Problem& problem, const Device& device) {
    if (std::string reason = needs_capability(static_cast<int>(kFamily.isa), device); !reason.empty()) return reason;
    if (!kFamily.runs_on(device)) {
      return "it needs " + std::to_string(kFamily.shared_bytes >> 10) + " KB of shared memory, and this GPU has " +
             std::to_string(device.shared_bytes >> 10);
    }
    if (std::string reason = mma_refusal(problem); !reason.empty()) return reason;
    if (kFamily.isa != Isa::kTuring || latent_mma::operand_dtype(problem) == core::Dtype::kFloat16) return {};
    return core::is_packed_fp8(cache_of(problem).format)
               ? "cache is in a packed FP8 format, which has bfloat16 values; Turing's tensor cores lack that type"
               : "q_latent or out is bfloat16, which Turing's tensor cores lack; pass float16";
  }

  // The times are an H100's, so they only rank the block sizes of one family. A family serves only what no
  // better one on the device does.
  static float estimated_us(const Problem& problem, const Device& device) {
    constexpr float kDemotion = 1000;
    const bool suits_invariant = kRows == (problem.heads <= 16 ? 16 : kFamily.most_rows);
    if (problem.batch_invariant && !suits_invariant) return kLastResortUs;
    const auto better = std::count_if(kFamilies.begin(), kFamilies.begin() + kIndex,
                                      [&](const Family& family) { return family.runs_on(device); }) +
                        (needs_hopper(device).empty() ? 1 : 0);
    return best_layout(config_of(problem), workload_of(problem), device).estimated_us *
           std::pow(kDemotion, static_cast<float>(better));
  }

  // The same for the whole family, within which selection follows the width of the page table or the lists.
  static std::size_t workspace_bytes(const Problem& problem, const Device& device) {
    return partials_bytes({.rows = kFamily.most_rows}, problem, latent_mma::kWidth, device);
  }

  static void run(const Problem& problem, const core::Launch& launch) {
    const MlaConfig config = config_of(problem);
    const auto launch_main = [&](const Problem&, const core::Schedule& schedule, const Partials& partials,
                                 const core::Launch&) {
      const auto call = call_of(problem, schedule, partials);
      const latent_mma::Params<std::decay_t<decltype(call)>> params{
          .call = call,
          .layout = latent_mma::stage_layout(cache_of(problem).format),
          .stored = stored_key(problem),
          .stages = config.stages};
      latent_mma::launch<kFamily.isa>(params, shape_of(problem), launch);
    };
    run_teams(config, problem, latent_mma::kWidth, launch, launch_main);
  }

  static int shared_bytes(const Problem& problem) {
    return shape_of(problem).shared_bytes(config_of(problem).stages, cache_of(problem).format);
  }

  static MmaKernel<Problem> listed(std::string_view name, std::string_view summary) {
    return {{name, summary, refusal, estimated_us, workspace_bytes, run}, shared_bytes};
  }
};

}  // namespace

template <class Problem>
std::vector<MmaKernel<Problem>> mma_kernels() {
  const auto name = [](std::string_view dense, std::string_view sparse) {
    return std::is_same_v<Problem, MlaProblem> ? dense : sparse;
  };
  return {
      Variant<Problem, kSm80, 16>::listed(name("sm80_rows16", "sm80_sparse_rows16"),
                                          "mma.sync and cp.async in 163 KB, 16 query rows a block"),
      Variant<Problem, kSm80, 32>::listed(name("sm80_rows32", "sm80_sparse_rows32"),
                                          "mma.sync and cp.async in 163 KB, 32 query rows a block"),
      Variant<Problem, kSm86, 16>::listed(name("sm86_rows16", "sm86_sparse_rows16"),
                                          "mma.sync and cp.async in 99 KB, 16 query rows a block"),
      Variant<Problem, kSm86, 32>::listed(name("sm86_rows32", "sm86_sparse_rows32"),
                                          "mma.sync and cp.async in 99 KB, 32 query rows a block"),
      Variant<Problem, kSm75, 16>::listed(name("sm75_rows16", "sm75_sparse_rows16"),
                                          "Turing's instructions in 64 KB, 16 query rows a block, fp16"),
  };
}

template std::vector<MmaKernel<MlaProblem>> mma_kernels();
template std::vector<MmaKernel<SparseMlaProblem>> mma_kernels();

}  // namespace latentia::gpu
