#include "latentia/inventory.h"

#include "runtime/backend.h"
#include "runtime/selection.h"

namespace latentia {
namespace {

// One DeepSeek-V3 token, which every kernel serves in one 16-bit type if it can run on the device at all.
core::MlaProblem typical_mla(core::Dtype dtype) {
  constexpr int kLatent = 512;
  constexpr int kRope = 64;
  constexpr int kHeads = 16;
  constexpr int kPageSize = 64;
  constexpr std::int64_t kRowBytes = std::int64_t{kLatent + kRope} * core::size_of(core::Dtype::kBfloat16);
  constexpr core::Rows kRows{
      .request_stride = kHeads * kRowBytes, .token_stride = kHeads * kRowBytes, .head_stride = kRowBytes};

  core::MlaProblem problem;
  problem.q_dtype = problem.cache.dtype = problem.results.dtype = dtype;
  problem.q_latent = problem.q_rope = problem.results.out = kRows;
  problem.cache.latent = {.page_stride = kPageSize * kRowBytes, .row_stride = kRowBytes, .width = kLatent};
  problem.cache.rope = problem.cache.latent;
  problem.cache.rope.width = kRope;
  problem.cache.page_size = problem.page_table.capacity = kPageSize;
  problem.cache.pages = problem.batch = problem.max_q_len = problem.tokens = 1;
  problem.heads = kHeads;
  return problem;
}

// The same token, attending to the first page.
core::SparseMlaProblem typical_sparse_mla(core::Dtype dtype) {
  const core::MlaProblem dense = typical_mla(dtype);
  core::SparseMlaProblem problem;
  problem.q_dtype = problem.results.dtype = dtype;
  problem.q_latent = problem.q_rope = problem.results.out = dense.q_latent;
  problem.lists[0].cache = dense.cache;
  problem.lists[0].page_size = core::Divisor(dense.cache.page_size);
  problem.lists[0].top_k = dense.cache.page_size;
  problem.batch = problem.tokens = 1;
  problem.heads = dense.heads;
  return problem;
}

// One token of gpt-oss's heads, without sinks.
core::AttentionProblem typical_attention(core::Dtype dtype, int width) {
  constexpr int kKvHeads = 8;
  constexpr int kHeads = 64;
  constexpr int kKeys = 128;
  const auto contiguous = [&](std::int64_t tokens, std::int64_t heads) {
    const std::int64_t row_bytes = std::int64_t{width} * core::size_of(dtype);
    return core::Rows{
        .request_stride = tokens * heads * row_bytes, .token_stride = heads * row_bytes, .head_stride = row_bytes};
  };

  core::AttentionProblem problem;
  problem.q = problem.results.out = contiguous(1, kHeads);
  problem.cache.keys = problem.cache.values = {.rows = contiguous(kKeys, kKvHeads), .width = width};
  problem.q_dtype = problem.cache.dtype = problem.results.dtype = dtype;
  problem.cache.heads = kKvHeads;
  problem.cache.page_size = problem.page_table.capacity = kKeys;
  problem.cache.pages = problem.batch = problem.max_q_len = problem.tokens = 1;
  problem.heads = kHeads;
  return problem;
}

// A Q8_0 kernel may serve just one arithmetic, dtype, form or size of batch, so this has each combination.
std::vector<core::Q8Problem> typical_q8() {
  constexpr int kWidth = 4096;
  static constexpr std::int32_t kUnreadId = 0;
  std::vector<core::Q8Problem> problems;
  for (const core::Dtype dtype : {core::Dtype::kBfloat16, core::Dtype::kFloat16, core::Dtype::kFloat32}) {
    const core::Rows rows{.token_stride = std::int64_t{kWidth} * core::size_of(dtype)};
    core::Q8Problem problem{
        .weights = {.rows = kWidth, .cols = kWidth}, .x = rows, .out = rows, .dtype = dtype, .out_dtype = dtype};
    for (int choices = 0; choices < 8; ++choices) {
      problem.int8_activations = (choices & 1) != 0;
      problem.tokens = (choices & 2) != 0 ? 1024 : 1;
      problem.expert_ids = {.data = (choices & 4) != 0 ? &kUnreadId : nullptr};
      problems.push_back(problem);
    }
  }
  return problems;
}

template <class Problem>
bool runs_here(const core::Kernel<Problem>& kernel, const std::vector<Problem>& typical,
               const runtime::Backend& backend) {
  for (int index = 0; index < backend.device_count(); ++index) {
    for (const Problem& problem : typical) {
      if (kernel.refusal(problem, backend.device(index)).empty()) return true;
    }
  }
  return false;
}

template <class Problem>
void list_kernels(std::string_view operation, const std::vector<Problem>& typical, std::vector<KernelInfo>& found) {
  for (const runtime::Backend* backend : runtime::compiled_backends()) {
    for (const auto& kernel : runtime::kernels_for<Problem>(*backend)) {
      found.push_back({.name = kernel.name,
                       .operation = operation,
                       .backend = backend->name(),
                       .summary = kernel.summary,
                       .available = runs_here(kernel, typical, *backend)});
    }
  }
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
  using enum core::Dtype;
  list_kernels("mla", std::vector{typical_mla(kBfloat16), typical_mla(kFloat16)}, found);
  list_kernels("sparse_mla", std::vector{typical_sparse_mla(kBfloat16), typical_sparse_mla(kFloat16)}, found);
  list_kernels(
      "attention",
      std::vector{typical_attention(kBfloat16, 64), typical_attention(kFloat16, 64), typical_attention(kFloat16, 256)},
      found);
  list_kernels("q8_matmul", typical_q8(), found);
  return found;
}

}  // namespace latentia
