// One block takes a row. It finds the largest magnitude, and after one barrier scales that to between 2^14 and 2^15.
#include "cuda/matmul/narrow.h"

#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/tile/early_start.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kHeld = 8;  // vectors that a thread keeps. The rest of a longer row is read twice
constexpr int kPeakExponent = 14;
constexpr int kExponentBias = 127;
constexpr int kFractionBits = 23;

struct Params {
  core::Rows x;
  core::Divisor slots;
  int vectors;  // of four values, in a row
  uint2* halves;
  float* factors;
};

__device__ __forceinline__ float larger_magnitude(float peak, float4 values) {
  return fmaxf(fmaxf(peak, fmaxf(fabsf(values.x), fabsf(values.y))), fmaxf(fabsf(values.z), fabsf(values.w)));
}

__device__ __forceinline__ float power_of_two(int exponent) {
  return __int_as_float((exponent + kExponentBias) << kFractionBits);
}

__global__ void __launch_bounds__(kThreads) narrow_kernel(const __grid_constant__ Params params) {
  __shared__ float peaks[kWarps];
  const int row = blockIdx.x;
  const auto* source =
      reinterpret_cast<const float4*>(params.x.at(0, params.slots.quotient(row), params.slots.remainder(row)));
  let_next_kernel_start();
  wait_for_previous_kernel();

  float4 held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int vector = i * kThreads + threadIdx.x;
    held[i] = vector < params.vectors ? source[vector] : float4{};
  }
  float peak = 0;
#pragma unroll 4
  for (int vector = kHeld * kThreads + threadIdx.x; vector < params.vectors; vector += kThreads) {
    peak = larger_magnitude(peak, source[vector]);
  }
#pragma unroll
  for (const float4& values : held) peak = larger_magnitude(peak, values);
  peak = reduce_lanes<1, 16>(peak, kLarger);
  if (lane_index() == 0) peaks[threadIdx.x / kWarpSize] = peak;
  __syncthreads();
  peak = reduce_lanes<1, kWarps / 2>(peaks[threadIdx.x % kWarps], kLarger);

  // The limit keeps the factor and its inverse normal. NaN and infinity pass through unchanged.
  const int exponent = max((__float_as_int(peak) >> kFractionBits) - kExponentBias - kPeakExponent, 1 - kExponentBias);
  if (threadIdx.x == 0) params.factors[row] = power_of_two(exponent);
  const float gain = power_of_two(-exponent);
  const auto store = [&](int vector, float4 values) {
    params.halves[std::int64_t{row} * params.vectors + vector] = {pack_pair<__half>(values.x * gain, values.y * gain),
                                                                  pack_pair<__half>(values.z * gain, values.w * gain)};
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int vector = i * kThreads + threadIdx.x;
    if (vector < params.vectors) store(vector, held[i]);
  }
#pragma unroll 4
  for (int vector = kHeld * kThreads + threadIdx.x; vector < params.vectors; vector += kThreads) {
    store(vector, source[vector]);
  }
}

}  // namespace

std::size_t narrowing_bytes(const core::Q8Problem& problem) {
  if (problem.dtype != core::Dtype::kFloat32) return 0;
  const std::size_t bytes = distinct_rows(problem) * (problem.weights.cols * sizeof(__half) + sizeof(float));
  return core::ceil_div(bytes, core::kWorkspaceAlignment) * core::kWorkspaceAlignment;
}

NarrowProblem narrow_activations(const core::Q8Problem& problem, const core::Launch& launch) {
  if (problem.dtype != core::Dtype::kFloat32) return {.problem = problem};
  const int rows = distinct_rows(problem);
  const std::int64_t row_bytes = problem.weights.cols * sizeof(__half);
  NarrowProblem narrow{.problem = problem,
                       .factors = packed_like_x(problem, launch.workspace + rows * row_bytes, sizeof(float))};
  narrow.problem.x = packed_like_x(problem, launch.workspace, row_bytes);
  narrow.problem.dtype = core::Dtype::kFloat16;

  const Params params{.x = problem.x,
                      .slots = core::Divisor(distinct_slots(problem)),
                      .vectors = problem.weights.cols / 4,
                      .halves = reinterpret_cast<uint2*>(narrow.problem.x.data),
                      .factors = reinterpret_cast<float*>(narrow.factors.data)};
  const Grid grid{.blocks = dim3(rows), .threads = kThreads, .starts_early = can_start_early(launch.device)};
  gpu::launch(narrow_kernel, grid, launch.stream, params);
  return narrow;
}

}  // namespace latentia::gpu
