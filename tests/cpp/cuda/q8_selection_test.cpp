// Which Q8_0 kernel each kind of GPU is given. It needs no GPU.
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <vector>

#include "cuda/matmul/mma/kernels.h"
#include "gpus.h"

namespace latentia {
namespace {

using core::Dtype;
using core::Q8Problem;

// Selection reads no address, and strides of 0 are aligned.
std::vector<Q8Problem> problems(Dtype dtype) {
  static const int ids = 0;
  std::vector<Q8Problem> all;
  for (const int tokens : {1, 8, 33, 2048}) {
    for (const auto [experts, rows, cols] : {std::array{1, 8, 32}, {1, 14336, 4096}, {256, 2048, 7168}}) {
      for (const bool is_int8 : {false, true}) {
        all.push_back({.weights = {.experts = experts, .rows = rows, .cols = cols},
                       .dtype = dtype,
                       .out_dtype = dtype,
                       .tokens = tokens,
                       .slots = experts > 1 ? 8 : 1,
                       .expert_ids = {experts > 1 ? &ids : nullptr},
                       .int8_activations = is_int8});
      }
    }
  }
  return all;
}

int oldest_gpu_of(std::string_view kernel) { return std::stoi(std::string(kernel.substr(2, 2))); }

void check_choice(const Q8Problem& problem, const core::Device& device) {
  const int capability = device.compute_capability;
  const std::string chosen = choice(problem, device);
  if (capability == 75 && problem.dtype == Dtype::kBfloat16 && !problem.int8_activations) {
    EXPECT_TRUE(refuses_bf16(chosen)) << chosen;
    return;
  }
  ASSERT_TRUE(chosen.starts_with("sm")) << capability << ": " << chosen;
  EXPECT_LE(oldest_gpu_of(chosen), capability == 90 ? 90 : std::min(capability, 80)) << chosen;
}

TEST(Q8Selection, GivesEveryCallAKernelOfItsGpuOrAReason) {
  for (const Gpu& gpu : gpus()) {
    for (const Dtype dtype : {Dtype::kFloat16, Dtype::kBfloat16, Dtype::kFloat32}) {
      for (const Q8Problem& problem : problems(dtype)) check_choice(problem, gpu.device);
    }
  }
}

// A kernel refuses a call for which it lacks shared memory.
TEST(Q8Selection, FitsEachKernelInEveryGpuThatHasItsInstructions) {
  for (const Gpu& gpu : gpus()) {
    for (const core::Q8Kernel& kernel : gpu::mma_q8_kernels()) {
      if (oldest_gpu_of(kernel.name) > gpu.device.compute_capability) continue;
      for (Q8Problem& problem : problems(Dtype::kFloat16)) {
        problem.int8_activations = kernel.name.find("int8") != std::string::npos;
        EXPECT_EQ(kernel.refusal(problem, gpu.device), "") << gpu.device.compute_capability << ": " << kernel.name;
      }
    }
  }
}

}  // namespace
}  // namespace latentia
