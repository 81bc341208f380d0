// Merges normalised results over disjoint keys. A row takes a warp, or as few of its lanes as will do, and their lane i
// finds the row in part i and reads its LSE.
// There are no barriers. A lane writes only what it has finished reading, so the results may overwrite a part.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/tile/early_start.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kWideVector = 8;
static_assert(core::MergeProblem::kMaxParts <= kWarpSize);

struct Params {
  core::MergeProblem problem;
  core::MergePart parts[core::MergeProblem::kMaxParts];
  int part_count;
  int row_lanes_log2;
};

template <class Element, int kVector>
__global__ void __launch_bounds__(kThreads) merge_parts_kernel(const __grid_constant__ Params params) {
  constexpr int kPartsAtOnce = 16 / sizeof(Element);  // whose loads are in flight together
  using Values = Packet<Element, kVector>;
  // Elements would be taken apart, and so waited for, before the next load is issued.
  using Words = std::conditional_t<kVector == 1, Values, Packet<std::uint32_t, (sizeof(Values) + 3) / 4>>;
  let_next_kernel_start();
  const core::MergeProblem& problem = params.problem;
  const int lanes = 1 << params.row_lanes_log2;
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  const std::int64_t row = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) >> params.row_lanes_log2;
  const std::int64_t token = row / problem.heads;
  const ResultRow result{problem.results, static_cast<int>(token / problem.tokens),
                         static_cast<int>(token % problem.tokens), static_cast<int>(row % problem.heads)};
  const bool is_live = result.request < problem.batch;  // the others stay for the shuffles
  const auto row_of = [&](const core::Rows& rows) { return rows.at(result.request, result.token, result.head); };
  const auto over_row = [&](float value, auto combine) {
    for (int bit = 1; bit < lanes; bit *= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
    return value;
  };
  wait_for_previous_kernel();

  core::Softmax own;
  std::uintptr_t own_out = 0;
  if (is_live && lane < params.part_count) {
    own_out = reinterpret_cast<std::uintptr_t>(row_of(params.parts[lane].out));
    own = core::Softmax::from_lse(*reinterpret_cast<const float*>(row_of(params.parts[lane].lse)));
  }
  const float peak = over_row(own.peak, kLarger);
  const float own_weight = own.mass * core::decay(own.peak, peak);
  const float factor = result.finish({peak, over_row(own_weight, kSum)}, is_live && lane == 0);

  for (int first = 0; first < problem.width; first += lanes * kVector) {
    const int column = first + lane * kVector;
    const bool has_column = is_live && column < problem.width;
    Packet<float, kVector> sum{};
#pragma unroll 1
    for (int part = 0; part < params.part_count; part += kPartsAtOnce) {
      Words words[kPartsAtOnce];
#pragma unroll
      for (int next = 0; next < kPartsAtOnce; ++next) {
        if (part + next == params.part_count) break;
        const auto* out = reinterpret_cast<const Words*>(__shfl_sync(kAllLanes, own_out, part + next, lanes));
        if (has_column) words[next] = out[column / kVector];
      }
#pragma unroll
      for (int next = 0; next < kPartsAtOnce; ++next) {
        if (part + next == params.part_count) break;
        const float weight = __shfl_sync(kAllLanes, own_weight, part + next, lanes);
        if (!has_column || weight == 0) continue;  // the output of an empty part may hold anything
        const Values values = reinterpret_cast<const Values&>(words[next]);
#pragma unroll
        for (int i = 0; i < kVector; ++i)
          sum.values[i] = fmaf(static_cast<float>(values.values[i]), weight, sum.values[i]);
      }
    }
    if (has_column) store_floats(result.out(), column, problem.results.dtype, sum, factor);
  }
}

template <int kVector>
void launch_merge(const core::MergeProblem& problem, const core::Launch& launch) {
  const auto part_count = static_cast<int>(problem.parts.size());
  const auto lanes = static_cast<unsigned>(std::clamp(core::ceil_div(problem.width, kVector), part_count, kWarpSize));
  Params params{.problem = problem, .part_count = part_count, .row_lanes_log2 = std::countr_zero(std::bit_ceil(lanes))};
  std::ranges::copy(problem.parts, params.parts);
  const std::int64_t rows = std::int64_t{problem.batch} * problem.tokens * problem.heads;
  const Grid grid{.blocks = dim3(core::ceil_div<std::int64_t>(rows, kThreads >> params.row_lanes_log2)),
                  .threads = kThreads,
                  .starts_early = can_start_early(launch.device)};
  const auto kernel = problem.part_dtype == core::Dtype::kBfloat16  ? merge_parts_kernel<__nv_bfloat16, kVector>
                      : problem.part_dtype == core::Dtype::kFloat16 ? merge_parts_kernel<__half, kVector>
                                                                    : merge_parts_kernel<float, kVector>;
  gpu::launch(kernel, grid, launch.stream, params);
}

bool suits_wide_vectors(const core::MergeProblem& problem) {
  return problem.width % kWideVector == 0 && problem.results.out.is_aligned(16) &&
         std::ranges::all_of(problem.parts, [](const core::MergePart& part) { return part.out.is_aligned(16); });
}

}  // namespace

void merge(const core::MergeProblem& problem, const core::Launch& launch) {
  (suits_wide_vectors(problem) ? launch_merge<kWideVector> : launch_merge<1>)(problem, launch);
}

}  // namespace latentia::gpu
