// Merges normalised results over disjoint keys. One warp takes a row, and lane i first reads the LSE of part i.
// There are no barriers. A lane writes only what it has finished reading, so the results may overwrite a part.
#include <algorithm>
#include <cstdint>

#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/matmul/early_start.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kWideVector = 8;
constexpr int kPartsAtOnce = 4;  // whose loads are in flight together
static_assert(core::MergeProblem::kMaxParts <= kWarpSize);

struct Params {
  core::MergeProblem problem;
  core::MergePart parts[core::MergeProblem::kMaxParts];
  int part_count;
};

template <int kVector>
__global__ void __launch_bounds__(kWarps* kWarpSize) merge_parts_kernel(const __grid_constant__ Params params) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const core::MergeProblem& problem = params.problem;
  const std::int64_t row = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const std::int64_t token = row / problem.heads;
  const ResultRow result{problem.results, static_cast<int>(token / problem.tokens),
                         static_cast<int>(token % problem.tokens), static_cast<int>(row % problem.heads)};
  if (result.request >= problem.batch) return;
  const auto row_of = [&](const core::Rows& rows) { return rows.at(result.request, result.token, result.head); };

  core::Softmax own;
  if (lane_index() < params.part_count) {
    own = core::Softmax::from_lse(*reinterpret_cast<const float*>(row_of(params.parts[lane_index()].lse)));
  }
  const float peak = reduce_lanes<1, 16>(own.peak, kLarger);
  const float own_weight = own.mass * core::decay(own.peak, peak);
  const float factor = result.finish({peak, reduce_lanes<1, 16>(own_weight, kSum)}, lane_index() == 0);

  for (int first = 0; first < problem.width; first += kWarpSize * kVector) {
    const int column = first + lane_index() * kVector;
    Packet<float, kVector> sum{};
    for (int part = 0; part < params.part_count; part += kPartsAtOnce) {
      float weights[kPartsAtOnce];
      Packet<float, kVector> values[kPartsAtOnce]{};
#pragma unroll
      for (int next = 0; next < kPartsAtOnce; ++next) {
        weights[next] = __shfl_sync(kAllLanes, own_weight, part + next);
        // The output of an empty part may hold anything.
        if (part + next >= params.part_count || weights[next] == 0 || column >= problem.width) continue;
        values[next] = load_floats<kVector>(row_of(params.parts[part + next].out), column, problem.part_dtype);
      }
#pragma unroll
      for (int next = 0; next < kPartsAtOnce; ++next) {
#pragma unroll
        for (int i = 0; i < kVector; ++i) sum.values[i] = fmaf(values[next].values[i], weights[next], sum.values[i]);
      }
    }
    if (column < problem.width) store_floats(result.out(), column, problem.results.dtype, sum, factor);
  }
}

bool suits_wide_vectors(const core::MergeProblem& problem) {
  return problem.width % kWideVector == 0 && problem.results.out.is_aligned(16) &&
         std::ranges::all_of(problem.parts, [](const core::MergePart& part) { return part.out.is_aligned(16); });
}

}  // namespace

void merge(const core::MergeProblem& problem, const core::Launch& launch) {
  Params params{.problem = problem, .part_count = static_cast<int>(problem.parts.size())};
  std::ranges::copy(problem.parts, params.parts);
  const std::int64_t rows = std::int64_t{problem.batch} * problem.tokens * problem.heads;
  const Grid grid{.blocks = dim3(core::ceil_div<std::int64_t>(rows, kWarps)),
                  .threads = kWarps * kWarpSize,
                  .starts_early = can_start_early(launch.device)};
  gpu::launch(suits_wide_vectors(problem) ? merge_parts_kernel<kWideVector> : merge_parts_kernel<1>, grid,
              launch.stream, params);
}

}  // namespace latentia::gpu
