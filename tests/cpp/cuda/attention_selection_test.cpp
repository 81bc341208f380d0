// Which attention kernel each kind of GPU is given, and that it fits. It needs no GPU.
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "cuda/attention/mma/plan.h"
#include "gpus.h"

namespace latentia {
namespace {

using core::AttentionProblem;
using core::Dtype;
using gpu::mma_attention::Plan;
using gpu::mma_attention::Widths;

struct Batch {
  int requests;
  int most_queries;
  int tokens;
  int keys;
};

// Selection reads no address, and strides of 0 are aligned.
AttentionProblem problem_of(Batch batch, Widths widths, Dtype dtype, bool is_fp8) {
  AttentionProblem problem;
  problem.q_dtype = problem.results.dtype = dtype;
  problem.cache = {.keys = {.width = widths.keys},
                   .values = {.width = widths.values},
                   .dtype = dtype,
                   .is_fp8 = is_fp8,
                   .heads = 8,
                   .pages = batch.requests,
                   .page_size = batch.keys};
  problem.page_table.capacity = batch.keys;
  problem.batch = batch.requests;
  problem.heads = 32;
  problem.max_q_len = batch.most_queries;
  problem.tokens = batch.tokens;
  return problem;
}

std::vector<AttentionProblem> problems(Dtype dtype) {
  std::vector<AttentionProblem> all;
  for (const Batch batch :
       {Batch{1, 1, 1, 64}, {1, 1, 1, 1 << 20}, {128, 1, 128, 4096}, {4, 2048, 8192, 2048}, {33, 1024, 1056, 4096}}) {
    for (const Widths widths : {Widths{16, 16}, {64, 64}, {96, 96}, {128, 128}, {192, 128}, {64, 144}, {256, 256}}) {
      for (const bool is_fp8 : {false, true}) {
        all.push_back(problem_of(batch, widths, dtype, is_fp8));
        all.push_back(all.back());
        all.back().batch_invariant = true;
      }
    }
  }
  return all;
}

TEST(AttentionSelection, GivesEveryCallAKernelOfItsGpuOrAReason) {
  for (const Gpu& gpu : gpus()) {
    const int capability = gpu.device.compute_capability;
    for (const Dtype dtype : {Dtype::kFloat16, Dtype::kBfloat16}) {
      for (const AttentionProblem& problem : problems(dtype)) {
        const std::string chosen = choice(problem, gpu.device);
        const bool is_usual = chosen.starts_with("sm75") && chosen.find("kb_") == std::string::npos;
        const bool is_served = is_usual || (capability == 90 && chosen.starts_with("sm90"));
        EXPECT_TRUE(capability == 75 && dtype == Dtype::kBfloat16 ? refuses_bf16(chosen) : is_served)
            << capability << ": " << chosen;
      }
    }
  }
}

TEST(AttentionSelection, SplitsDecodesBesideAPrefillUnlessAllAreShort) {
  const core::Device hopper = described(90, 132, 227, "sm80").device;
  const auto chosen = [&](Batch batch) {
    return choice(problem_of(batch, {128, 128}, Dtype::kBfloat16, false), hopper);
  };
  for (const Batch batch : {Batch{16, 2048, 2063, 65536}, {33, 1024, 1056, 32768}, {64, 512, 575, 16384}}) {
    EXPECT_FALSE(chosen(batch).starts_with("sm90_prefill")) << batch.requests;
  }
  EXPECT_EQ(chosen({4, 60, 63, 256}).find("mixed"), std::string::npos);
}

void expect_passes_to_fit_and_cover_the_values(const AttentionProblem& problem, const core::Device& device,
                                               bool shares_keys) {
  const Plan plan(problem, device, {1, problem.max_q_len + 1}, shares_keys);
  int channels = 0;
  for (int pass = 0; pass < plan.passes(); ++pass) {
    const auto params = plan.params({.device = device}, pass);
    EXPECT_LE(params.shared_bytes, static_cast<std::size_t>(device.shared_bytes));
    EXPECT_LE(params.problem.cache.keys.width, params.config.widths.keys);
    EXPECT_LE(params.problem.cache.values.width, params.config.widths.values);
    channels += params.problem.cache.values.width;
  }
  EXPECT_EQ(channels, problem.cache.values.width);
  EXPECT_TRUE(plan.passes() == 1 || device.compute_capability == 75);
}

TEST(AttentionSelection, FitsTheSharedMemoryOfEveryGpu) {
  for (const Gpu& gpu : gpus()) {
    SCOPED_TRACE(gpu.device.compute_capability);
    for (const AttentionProblem& problem : problems(Dtype::kFloat16)) {
      expect_passes_to_fit_and_cover_the_values(problem, gpu.device, false);
      expect_passes_to_fit_and_cover_the_values(problem, gpu.device, true);
    }
  }
}

TEST(AttentionSelection, NeedsNoMoreWorkspaceWhenForcedIntoLessSharedMemory) {
  for (const Gpu& gpu : gpus()) {
    for (const AttentionProblem& problem : problems(Dtype::kFloat16)) {
      const auto bytes = [&](int kilobytes) {
        core::Device device = gpu.device;
        device.shared_bytes = std::min(device.shared_bytes, kilobytes << 10);
        return Plan(problem, device, {1, 2}, false).workspace_bytes();
      };
      EXPECT_LE(std::max(bytes(64), bytes(99)), bytes(1024));
    }
  }
}

}  // namespace
}  // namespace latentia
