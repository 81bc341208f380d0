// Which MLA kernel each kind of GPU is given. It needs no GPU.
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "cuda/mla/mma/kernels.h"
#include "gpus.h"

namespace latentia {
namespace {

using core::Dtype;
using core::Format;

struct Shape {
  int batch;
  int heads;
  int q_len;
  int keys;
};

std::vector<Shape> shapes() {
  std::vector<Shape> all{{1, 16, 2048, 2048}, {1, 128, 2048, 131072}};
  for (const int heads : {1, 16, 20, 128}) {
    for (const int batch : {1, 128, 4096}) {
      for (const int keys : {1, 4096, 1 << 20}) all.push_back({batch, heads, 1, keys});
    }
  }
  return all;
}

struct Stored {
  Format format;
  Dtype dtype;
};

std::vector<Stored> stored_kinds() {
  std::vector<Stored> all;
  for (const Format format : {Format::kPlain, Format::kFp8x656, Format::kFp8x584, Format::kFp8x640, Format::kFp8,
                              Format::kInt8, Format::kInt4}) {
    all.push_back({format, Dtype::kBfloat16});
    if (!core::is_packed_fp8(format)) all.push_back({format, Dtype::kFloat16});
  }
  return all;
}

// Selection reads no address, and strides of 0 are aligned.
core::PagedCache cache_of(Stored stored) {
  return {.latent = {.width = stored.format == Format::kFp8x584 ? 448 : 512},
          .rope = {.width = 64},
          .format = stored.format,
          .dtype = stored.dtype,
          .pages = 1,
          .page_size = 64};
}

template <class Problem>
Problem problem_of(Stored stored, Shape shape, bool batch_invariant = false) {
  Problem problem;
  problem.q_dtype = problem.results.dtype = stored.dtype;
  problem.batch = shape.batch;
  problem.heads = shape.heads;
  problem.tokens = shape.batch * shape.q_len;
  problem.batch_invariant = batch_invariant;
  if constexpr (std::is_same_v<Problem, core::MlaProblem>) {
    problem.cache = cache_of(stored);
    problem.page_table.capacity = shape.keys;
    problem.max_q_len = shape.q_len;
  } else {
    problem.lists[0].cache = cache_of(stored);
    problem.lists[0].top_k = shape.keys;
  }
  return problem;
}

template <class Problem>
class MlaSelection : public testing::Test {
 protected:
  static bool has_hopper_kernel(Format format) {
    return std::is_same_v<Problem, core::MlaProblem> || !core::is_uniform(format);
  }

  static void check(const Gpu& gpu, Stored stored, const Problem& problem) {
    const int capability = gpu.device.compute_capability;
    const std::string chosen = choice(problem, gpu.device);
    if (capability == 75 && stored.dtype == Dtype::kBfloat16) {
      EXPECT_TRUE(refuses_bf16(chosen)) << chosen;
    } else {
      const bool is_hopper = capability == 90 && has_hopper_kernel(stored.format);
      EXPECT_EQ(chosen.substr(0, 4), is_hopper ? "sm90" : gpu.family) << capability << ": " << chosen;
    }
  }
};

using Problems = testing::Types<core::MlaProblem, core::SparseMlaProblem>;
TYPED_TEST_SUITE(MlaSelection, Problems);

TYPED_TEST(MlaSelection, GivesEveryCallTheFamilyOfItsGpuOrAReason) {
  for (const Gpu& gpu : gpus()) {
    for (const Stored stored : stored_kinds()) {
      for (const Shape shape : shapes()) {
        for (const bool is_invariant : {false, true}) {
          this->check(gpu, stored, problem_of<TypeParam>(stored, shape, is_invariant));
        }
      }
    }
  }
}

TYPED_TEST(MlaSelection, OfAnInvariantCallIgnoresTheBatch) {
  for (const Gpu& gpu : gpus()) {
    for (const Shape shape : shapes()) {
      const auto chosen = [&](Shape of) {
        const std::string name(choice(problem_of<TypeParam>({Format::kInt8, Dtype::kFloat16}, of, true), gpu.device));
        return name == "sm90_rows32" ? "sm90_rows16" : name;  // these two give the same bits
      };
      EXPECT_EQ(chosen(shape), chosen({1, shape.heads, 1, 64}));
    }
  }
}

TYPED_TEST(MlaSelection, AcceptsOnlyKernelsThatFitSharedMemory) {
  int accepted = 0;
  for (const Gpu& gpu : gpus()) {
    for (const Stored stored : stored_kinds()) {
      const auto problem = problem_of<TypeParam>(stored, {8, 16, 1, 4096});
      for (const auto& [kernel, shared_bytes] : gpu::mma_kernels<TypeParam>()) {
        if (!kernel.refusal(problem, gpu.device).empty()) continue;
        ++accepted;
        EXPECT_LE(shared_bytes(problem), gpu.device.shared_bytes) << kernel.name;
      }
    }
  }
  EXPECT_GT(accepted, 200);
}

TYPED_TEST(MlaSelection, SaysWhyVoltaHasNoKernel) {
  const auto problem = problem_of<TypeParam>({Format::kPlain, Dtype::kFloat16}, {1, 16, 1, 64});
  const std::string reasons = choice(problem, described(70, 80, 96, "").device);
  EXPECT_NE(reasons.find("7.5 or later, and this one has 7.0"), std::string::npos) << reasons;
}

}  // namespace
}  // namespace latentia
