// Rounds activations to int8. Four lanes take a block, each the columns that it later gives to the tensor cores.
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/matmul/mma/product.h"
#include "cuda/matmul/narrow.h"
#include "cuda/tile/early_start.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu::mma {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockLanes = 4;
constexpr float kLargestCode = 127;

struct Params {
  core::Rows x;
  core::Dtype dtype;
  core::Divisor slots;
  core::Divisor padded_blocks;
  int blocks;
  int rows;
  std::byte* codes;
  float* scales;
};

__device__ __forceinline__ std::uint32_t code_word(Packet<float, 2> low, Packet<float, 2> high, float gain) {
  const auto two_codes = [&](int i) {
    return __byte_perm(__float2int_rn(low.values[i] * gain), __float2int_rn(high.values[i] * gain), 0x40);
  };
  return __byte_perm(two_codes(0), two_codes(1), 0x5410);
}

__global__ void __launch_bounds__(kThreads) round_to_int8_kernel(const __grid_constant__ Params params) {
  const int index = blockIdx.x * (kThreads / kBlockLanes) + threadIdx.x / kBlockLanes;
  const int lane = threadIdx.x % kBlockLanes;
  const int row = params.padded_blocks.quotient(index);
  const int block = params.padded_blocks.remainder(index);
  const std::byte* source = params.x.at(0, params.slots.quotient(row), params.slots.remainder(row));
  let_next_kernel_start();
  wait_for_previous_kernel();

  Packet<float, 2> pairs[4] = {};
  if (row < params.rows && block < params.blocks) {
    with_element(params.dtype, [&]<class Element>(Element) {
      const auto* packets = reinterpret_cast<const Packet<Element, 2>*>(source) + block * (core::kQ8Block / 2) + lane;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Packet<Element, 2> packet = packets[i * kBlockLanes];
        pairs[i] = {static_cast<float>(packet.values[0]), static_cast<float>(packet.values[1])};
      }
    });
  }
  // As integers, NaN is the largest magnitude of all.
  const auto larger = [](float a, float b) { return __int_as_float(max(__float_as_int(a), __float_as_int(b))); };
  const auto magnitude = [](float value) { return __int_as_float(__float_as_int(value) & INT32_MAX); };
  float peak = 0;
#pragma unroll
  for (const auto& pair : pairs) peak = larger(peak, larger(magnitude(pair.values[0]), magnitude(pair.values[1])));
  peak = reduce_lanes<1, kBlockLanes / 2>(peak, larger);
  if (row >= params.rows) return;

  const float inverse = kLargestCode / peak;
  const float gain = inverse < core::kInf ? inverse : 0;
  std::byte* codes = params.codes + std::int64_t{index - block} * core::kQ8Block + int8_offset(block, lane);
  *reinterpret_cast<uint2*>(codes) = {code_word(pairs[0], pairs[1], gain), code_word(pairs[2], pairs[3], gain)};
  if (lane == 0) params.scales[index] = peak < core::kInf ? peak / kLargestCode : core::kNaN;
}

int padded_blocks(const core::Q8Problem& problem) { return core::ceil_div(problem.weights.blocks(), 2) * 2; }

void round_to_int8(Product& product, const core::Launch& launch) {
  const core::Q8Problem problem = product.problem;
  const std::int64_t row_blocks = padded_blocks(problem);
  const std::int64_t all_blocks = distinct_rows(problem) * row_blocks;
  product.problem.x = packed_like_x(problem, launch.workspace, row_blocks * core::kQ8Block);
  product.x_scales = packed_like_x(problem, launch.workspace + all_blocks * core::kQ8Block, row_blocks * sizeof(float));
  const Params params{.x = problem.x,
                      .dtype = problem.dtype,
                      .slots = core::Divisor(distinct_slots(problem)),
                      .padded_blocks = core::Divisor(padded_blocks(problem)),
                      .blocks = problem.weights.blocks(),
                      .rows = distinct_rows(problem),
                      .codes = product.problem.x.data,
                      .scales = reinterpret_cast<float*>(product.x_scales.data)};
  const Grid grid{.blocks = dim3(core::ceil_div<std::int64_t>(all_blocks, kThreads / kBlockLanes)),
                  .threads = kThreads,
                  .starts_early = can_start_early(launch.device)};
  gpu::launch(round_to_int8_kernel, grid, launch.stream, params);
}

}  // namespace

std::size_t preparation_bytes(const core::Q8Problem& problem) {
  if (!problem.int8_activations) return narrowing_bytes(problem);
  const std::size_t bytes = (core::kQ8Block + sizeof(float)) * padded_blocks(problem) * distinct_rows(problem);
  return core::ceil_div(bytes, core::kWorkspaceAlignment) * core::kWorkspaceAlignment;
}

Product prepare(const core::Q8Problem& problem, const core::Launch& launch) {
  Product product{.problem = problem,
                  .slots = core::Divisor(problem.slots),
                  .has_aligned_out = problem.out.is_aligned(4 * core::size_of(problem.out_dtype))};
  if (problem.int8_activations) {
    round_to_int8(product, launch);
  } else {
    const NarrowProblem narrow = narrow_activations(problem, launch);
    product.problem = narrow.problem;
    product.factors = narrow.factors;
  }
  return product;
}

}  // namespace latentia::gpu::mma
