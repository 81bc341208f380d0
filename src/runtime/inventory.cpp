#include "latentia/inventory.h"

#include "runtime/backend.h"

namespace latentia {
namespace {

// One DeepSeek-V3 token, which every kernel serves if it can run on the device at all.
core::MlaProblem typical_problem() {
  constexpr int kLatent = 512;
  constexpr int kRope = 64;
  constexpr int kHeads = 16;
  constexpr int kPageSize = 64;
  constexpr std::int64_t kRowBytes = std::int64_t{kLatent + kRope} * core::size_of(core::Dtype::kBfloat16);
  constexpr core::Rows kRows{
      .request_stride = kHeads * kRowBytes, .token_stride = kHeads * kRowBytes, .head_stride = kRowBytes};

  core::MlaProblem problem;
  problem.q_latent = problem.q_rope = problem.results.out = kRows;
  problem.cache.latent = {.page_stride = kPageSize * kRowBytes, .row_stride = kRowBytes, .width = kLatent};
  problem.cache.rope = problem.cache.latent;
  problem.cache.rope.width = kRope;
  problem.cache.page_size = problem.page_table.capacity = kPageSize;
  problem.cache.pages = problem.batch = problem.max_q_len = problem.tokens = 1;
  problem.heads = kHeads;
  return problem;
}

bool runs_here(const core::MlaKernel& kernel, const runtime::Backend& backend) {
  for (int index = 0; index < backend.device_count(); ++index) {
    if (kernel.refusal(typical_problem(), backend.device(index)).empty()) return true;
  }
  return false;
}

}  // namespace

std::string_view version() { return LATENTIA_VERSION; }

std::vector<std::string_view> backends() {
  std::vector<std::string_view> names;
  for (const runtime::Backend* backend : runtime::compiled_backends()) names.push_back(backend->name());
  return names;
}

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found;
  for (const runtime::Backend* backend : runtime::compiled_backends()) {
    for (int index = 0; index < backend->device_count(); ++index) {
      const core::Device device = backend->device(index);
      found.push_back({.backend = backend->name(),
                       .index = index,
                       .name = backend->device_name(index),
                       .processors = device.processors,
                       .compute_capability = device.compute_capability});
    }
  }
  return found;
}

std::vector<KernelInfo> kernels() {
  std::vector<KernelInfo> found;
  for (const runtime::Backend* backend : runtime::compiled_backends()) {
    for (const core::MlaKernel& kernel : backend->mla_kernels()) {
      found.push_back({.name = kernel.name,
                       .operation = "mla",
                       .backend = backend->name(),
                       .summary = kernel.summary,
                       .available = runs_here(kernel, *backend)});
    }
  }
  return found;
}

}  // namespace latentia
