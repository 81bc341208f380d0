// The small kernels round a call's paths. Each waits for the kernel before it, so waits chain through them.
#include <cstdint>

#include "cuda/dual/steps.h"
#include "cuda/launch.cuh"
#include "cuda/tile/early_start.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

// A block takes a group. A projection lets it start only once the call's inputs are complete. It then runs beside that,
// and lets later kernels start only once the division is written, so the expanded path has nothing to wait for.
__global__ void __launch_bounds__(kThreads) divide_keys_kernel(const __grid_constant__ core::KeyDivision division) {
  __shared__ int of_warps[kWarps];
  const auto least = [&](int value) {
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) value = min(value, __shfl_xor_sync(kAllLanes, value, bit));
    __syncthreads();  // the previous values have been read
    if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
#pragma unroll
    for (const int other : of_warps) value = min(value, other);
    return value;
  };
  if (!division.follows_absorption) {
    let_next_kernel_start();
    wait_for_previous_kernel();
  }
  division.divide(blockIdx.x, threadIdx.x, kThreads, least);
  __threadfence();
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();
}

// A block takes a token, and its threads the chunks of all its heads.
__global__ void __launch_bounds__(kThreads) join_rows_kernel(const __grid_constant__ core::RowJoin join) {
  constexpr int kBytes = sizeof(uint4);
  let_next_kernel_start();
  wait_for_previous_kernel();
  const core::Route& route = join.route;
  if (route.expansion.held && blockIdx.y == 0 && threadIdx.x == 0 && route.q_len.remainder(blockIdx.x) == 0) {
    route.expansion.note(route.q_len.quotient(blockIdx.x), route.q_len.value());
  }
  const core::Passage passage = route.passage(blockIdx.x);
  if (!passage.reads()) return;  // the rest of a lost token's key is NaN
  const int chunks = (join.left_bytes + join.right_bytes) / kBytes;
  for (int index = blockIdx.y * kThreads + threadIdx.x; index < join.heads * chunks; index += gridDim.y * kThreads) {
    const int head = index / chunks;
    const int offset = index % chunks * kBytes;
    const uint4 chunk = *reinterpret_cast<const uint4*>(
        offset < join.left_bytes ? row_at(join.left, passage.from, head) + offset
                                 : row_at(join.right, passage.from, head) + offset - join.left_bytes);
    for (int copy = 0; copy < join.copies; ++copy) {
      *reinterpret_cast<uint4*>(row_at(join.to, passage.to, head) + copy * join.copy_stride + offset) = chunk;
    }
  }
}

struct SlotList {
  core::Route route;
  std::int64_t* slots;
};

__global__ void __launch_bounds__(kThreads) list_slots_kernel(const __grid_constant__ SlotList list) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int token = blockIdx.x * kThreads + threadIdx.x;
  if (token < list.route.tokens) list.slots[token] = list.route.slot(token);
}

// A warp takes a row. A lane writes only what it has read, and the LSE once every lane has read it.
__global__ void __launch_bounds__(kThreads) merge_part_kernel(const __grid_constant__ core::PartMerge merge) {
  constexpr int kVector = 8;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const unsigned row = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const core::Passage passage = merge.route.passage(row / merge.heads);
  if (!passage.reads()) return;
  const ResultRow result{merge.results, passage.to.request, passage.to.token, static_cast<int>(row % merge.heads)};
  const core::Merged merged =
      core::merge(merge.others.own_state(passage, result.head), merge.others.state(passage, result.head, 0));
  __syncwarp();
  const float factor = result.finish(merged.state, lane_index() == 0);
#pragma unroll 2
  for (int column = lane_index() * kVector; column < merge.width; column += kWarpSize * kVector) {
    auto sum = load_floats<kVector>(result.out(), column, merge.results.dtype);
    const auto other =
        load_floats<kVector>(merge.others.values(passage.to, result.head, 0), column, merge.results.dtype);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      sum.values[i] = merged.blend(sum.values[i], merged.weight_b == 0 ? 0 : other.values[i]);
    }
    store_floats(result.out(), column, merge.results.dtype, sum, factor);
  }
}

Grid grid_of(dim3 blocks, const core::Launch& launch, bool may_start_early = true) {
  return {.blocks = blocks, .threads = kThreads, .starts_early = may_start_early && can_start_early(launch.device)};
}

}  // namespace

void divide_keys(const core::KeyDivision& division, const core::Launch& launch) {
  gpu::launch(divide_keys_kernel, grid_of(division.expanded.groups, launch), launch.stream, division);
}

void join_rows(const core::RowJoin& join, const core::Launch& launch) {
  const int chunks = join.heads * ((join.left_bytes + join.right_bytes) / static_cast<int>(sizeof(uint4)));
  const dim3 blocks(join.route.tokens, core::clamped(core::ceil_div(chunks, 2 * kThreads), 1, 8));
  gpu::launch(join_rows_kernel, grid_of(blocks, launch), launch.stream, join);
}

void list_route_slots(const core::Route& route, std::int64_t* slots, const core::Launch& launch) {
  gpu::launch(list_slots_kernel, grid_of(core::ceil_div(route.tokens, kThreads), launch), launch.stream,
              SlotList{route, slots});
}

void merge_part(const core::PartMerge& merge, const core::Launch& launch, bool may_start_early) {
  const int blocks = core::ceil_div(merge.route.tokens * merge.heads, kWarps);
  gpu::launch(merge_part_kernel, grid_of(blocks, launch, may_start_early), launch.stream, merge);
}

}  // namespace latentia::gpu
