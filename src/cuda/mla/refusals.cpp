#include "cuda/mla/refusals.h"

#include <algorithm>

#include "cuda/mla/params.h"
#include "cuda/refusals.h"

namespace latentia::gpu {
namespace {

// What a kind of kernel serves.
struct Limits {
  bool serves_256;
  int uniform_bytes = kChunkBytes;  // the unit in which it copies a cache of a uniform format
};

constexpr int kWordBytes = 4;

std::string cache_refusal(const core::PagedCache& cache, Limits limits, const std::string& name) {
  // An fp8_584 page of an odd number of tokens ends halfway through a chunk.
  const int bytes = core::is_uniform(cache.format)           ? limits.uniform_bytes
                    : cache.format == core::Format::kFp8x584 ? kChunkBytes / 2
                                                             : kChunkBytes;
  if (!cache.latent.is_aligned(bytes)) return misaligned(name, bytes);
  if (cache.rope.width > 0 && !cache.rope.is_aligned(bytes)) return misaligned(name + ".rope", bytes);
  if (!cache.scales.is_aligned(sizeof(float))) return misaligned(name + ".scale", sizeof(float));
  return {};
}

std::string widths_refusal(const core::PagedCache& cache, Limits limits) {
  const int unit_codes = core::is_uniform(cache.format) ? 8 * limits.uniform_bytes / core::code_bits(cache.format) : 0;
  const int rope_step = std::max(unit_codes, core::kCodeRun);
  const bool serves_latent = cache.value_width() == 512 || (limits.serves_256 && cache.latent.width == 256);
  if (serves_latent && cache.rope.width % rope_step == 0 && cache.rope.width <= 64) return {};
  return "cache is " + std::to_string(cache.latent.width) + " + " + std::to_string(cache.rope.width) +
         " wide; the latent width must be " + (limits.serves_256 ? "512 or 256" : "512") +
         ", and the rotary width a multiple of " + std::to_string(rope_step) + " up to 64";
}

std::string dtype_refusal(const core::PagedCache& cache, core::Dtype q_dtype) {
  if (cache.format == core::Format::kFp8) return q_dtype == core::Dtype::kFloat32 ? "q_latent must not be fp32" : "";
  if (cache.dtype != core::Dtype::kFloat32 && q_dtype == cache.dtype) return {};
  return core::is_packed_fp8(cache.format) ? "q_latent must be bf16 with a packed FP8 cache"
                                           : "q_latent and cache must both be bf16 or both fp16";
}

std::string refusal(const auto& problem, Limits limits) {
  const core::PagedCache& cache = cache_of(problem);
  if (std::string reason = dtype_refusal(cache, problem.q_dtype); !reason.empty()) return reason;
  if (std::string reason = widths_refusal(cache, limits); !reason.empty()) return reason;
  if (!problem.q_latent.is_aligned(kChunkBytes)) return misaligned("q_latent");
  if (cache.rope.width > 0 && !problem.q_rope.is_aligned(kChunkBytes)) return misaligned("q_rope");
  if (!problem.results.out.is_aligned(kChunkBytes)) return misaligned("out");
  return cache_refusal(cache, limits, "cache");
}

std::string sparse_refusal(const core::SparseMlaProblem& problem, Limits limits) {
  const std::string reason = refusal(problem, limits);
  const core::KeyList& extra = problem.lists[1];
  return reason.empty() && extra.top_k > 0 ? cache_refusal(extra.cache, limits, "extra cache") : reason;
}

}  // namespace

std::string hopper_refusal(const core::MlaProblem& problem, const core::Device& device) {
  if (std::string reason = needs_hopper(device); !reason.empty()) return reason;
  const bool is_plain = problem.cache.format == core::Format::kPlain;
  return refusal(problem, {.serves_256 = is_plain});
}

std::string hopper_refusal(const core::SparseMlaProblem& problem, const core::Device& device) {
  if (std::string reason = needs_hopper(device); !reason.empty()) return reason;
  if (core::is_uniform(problem.cache().format)) return "cache must be bf16, fp16 or in a packed FP8 format";
  return sparse_refusal(problem, {.serves_256 = false});
}

std::string mma_refusal(const core::MlaProblem& problem) {
  return refusal(problem, {.serves_256 = true, .uniform_bytes = kWordBytes});
}

std::string mma_refusal(const core::SparseMlaProblem& problem) {
  return sparse_refusal(problem, {.serves_256 = false, .uniform_bytes = kWordBytes});
}

std::string needs_capability(int capability, const core::Device& device) {
  if (device.compute_capability >= capability) return {};
  const auto version = [](int number) { return std::to_string(number / 10) + "." + std::to_string(number % 10); };
  return "it needs a GPU of compute capability " + version(capability) + " or later, and this one has " +
         version(device.compute_capability);
}

}  // namespace latentia::gpu
