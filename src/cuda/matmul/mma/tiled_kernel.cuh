// The kernel for many tokens. A block takes 128 rows, 32 or 128 tokens, and all or a split of the columns.
//
// Every warp copies and multiplies. Four warps share the rows, and Turing has four for either half of 128 tokens.
//
// Stages form a ring, with one barrier a step. It tells that this step's stage has arrived, and that the one before is
// free, which then takes the furthest step. Routing comes before the ring and the results after it, in the same memory.
#pragma once

#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/matmul/mma/results.cuh"
#include "cuda/matmul/mma/stage.cuh"
#include "cuda/matmul/mma/token_tile.cuh"
#include "cuda/tile/early_start.cuh"

namespace latentia::gpu::mma {

struct TiledParams {
  Product product;
  BlockOrder order;
  TiledPlan plan;
};

template <class Element, Isa kIsa, int kTokens>
struct TiledBlock {
  static constexpr int kRowWarps = kTilePanels / kWarpPanels;
  // Turing's copies pass through registers, which leaves fewer for sums.
  static constexpr int kWarpTokens = kIsa == Isa::kTuring ? core::smaller(kTokens, 64) : kTokens;
  static constexpr int kGroups = kWarpTokens / kGroupTokens;
  static constexpr int kWarps = kRowWarps * kTokens / kWarpTokens;
  static constexpr int kThreads = kWarps * kWarpSize;
  // Turing has 64 KB of shared memory, and consumer GPUs after it 99.
  static constexpr int kStages = kIsa == Isa::kTuring ? 2 : std::is_same_v<Element, Int8> ? 4 : 3;
  static constexpr int kResidentBlocks = (kIsa == Isa::kAmpere && kTokens == 32 ? 16 : 8) / kWarps;
  static constexpr int kStashTokens = 32;

  using Loader = StageLoader<Element, kIsa, kTokens, kThreads>;
  using WarpStash = Stash<kWarpPanels, kStashTokens>;
  using WarpSums = Sums[kWarpPanels][kGroups];

  struct Shared {
    int pairs[kTokens];
    union alignas(128) {
      Stage<Element, kTokens> stages[kStages];
      WarpStash stashes[kWarps];
      int routing[1];
    };
  };

  static_assert(sizeof(Shared::pairs) % alignof(Shared) == 0);

  static int shared_bytes(int experts) {
    return static_cast<int>(core::larger(sizeof(Shared), sizeof(Shared::pairs) + router_ints(experts) * sizeof(int)));
  }

  const TiledParams& params;
  Shared& shared;
  int row_tile = params.order.row_tile(blockIdx.x);
  int first_panel = warp_index() % kRowWarps * kWarpPanels;
  int first_token = warp_index() / kRowWarps * kWarpTokens;

  __device__ __forceinline__ void run() const {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const RoutedTile tile = find_tokens();
    if (tile.count <= 0) return;
    WarpSums sums = {};
    if (tile.is_live(params.product.problem.weights.experts)) multiply(tile, sums);
    __syncthreads();
    write(tile, sums);
  }

  __device__ __forceinline__ RoutedTile find_tokens() const {
    const Product& product = params.product;
    const int index = params.order.token_tile(blockIdx.x);
    const bool is_grouped = static_cast<bool>(product.problem.expert_ids);
    const RoutedTile tile = is_grouped ? route_tile<kTokens, kThreads>(product, index, shared.routing, shared.pairs)
                                       : plain_tile<kTokens>(product, index);
    if (const int place = threadIdx.x; place < kTokens) {
      shared.pairs[place] = place >= tile.count ? 0 : is_grouped ? shared.pairs[place] : index * kTokens + place;
    }
    __syncthreads();
    return {warp_uniform(tile.expert), warp_uniform(tile.count)};
  }

  __device__ __forceinline__ void multiply(RoutedTile tile, WarpSums& sums) const {
    const core::Q8Weights& weights = params.product.problem.weights;
    const unsigned steps = core::ceil_div(weights.blocks(), kStageBlocks);
    const int begin = steps * blockIdx.y / gridDim.y;
    const int end = steps * (blockIdx.y + 1) / gridDim.y;
    Loader loader(params.product, tile, shared.pairs, row_tile);

#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      if (begin + stage < end) {
        loader.start(shared.stages[stage], begin + stage);
        loader.finish(shared.stages[stage]);
      }
      if constexpr (kIsa == Isa::kAmpere) cute::cp_async_fence();
    }
    int current = 0;
    int vacant = kStages - 1;
#pragma unroll 1
    for (int furthest = begin + kStages - 1; furthest < end + kStages - 1; ++furthest) {
      if constexpr (kIsa == Isa::kAmpere) cute::cp_async_wait<kStages - 2>();
      __syncthreads();
      if (furthest < end) loader.start(shared.stages[vacant], furthest);
      if constexpr (kIsa == Isa::kAmpere) cute::cp_async_fence();
      if (first_token < tile.count) shared.stages[current].template add_products<kIsa>(sums, first_panel, first_token);
      if (furthest < end) loader.finish(shared.stages[vacant]);
      vacant = current;
      current = current == kStages - 1 ? 0 : current + 1;
    }
  }

  __device__ __forceinline__ void write(RoutedTile tile, const WarpSums& sums) const {
    constexpr int kStashGroups = kStashTokens / kGroupTokens;
    const Product& product = params.product;
    WarpStash& stash = shared.stashes[warp_index()];
    const int quad = lane_index() % WarpStash::kQuads;
    const int row = row_tile * kTileRows + first_panel * core::kQ8PanelRows + quad * kQuadRows;
    const int padded_rows = product.problem.weights.panels() * core::kQ8PanelRows;
    const Quad addends = load_addends(product.problem, tile, row);
#pragma unroll
    for (int first_group = 0; first_group < kGroups; first_group += kStashGroups) {
      __syncwarp();
#pragma unroll
      for (int panel = 0; panel < kWarpPanels; ++panel) {
#pragma unroll
        for (int group = 0; group < kStashGroups; ++group) stash.put(panel, group, sums[panel][first_group + group]);
      }
      __syncwarp();
      const int first = first_token + first_group * kGroupTokens;
      const int count = min(tile.count - first, kStashTokens);
#pragma unroll 1
      for (int token = lane_index() / WarpStash::kQuads; token < count; token += kWarpSize / WarpStash::kQuads) {
        const int pair = shared.pairs[first + token];
        if (gridDim.y == 1) {
          QuadWriter(product, pair, row).write(product, stash.quads[token][quad], addends);
        } else if (row < padded_rows) {
          const std::int64_t partial_row = std::int64_t{blockIdx.y} * product.pairs() + pair;
          *reinterpret_cast<Quad*>(params.plan.partials + partial_row * padded_rows + row) = stash.quads[token][quad];
        }
      }
    }
  }
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kResidentBlocks)
    tiled_kernel(const __grid_constant__ TiledParams params) {
  extern __shared__ __align__(128) std::byte shared[];
  Block{params, *reinterpret_cast<typename Block::Shared*>(shared)}.run();
}

// Calls `action` with the type of the block that serves a problem.
template <Isa kIsa, int kTokens>
auto with_tiled_block(const core::Q8Problem& problem, auto action) {
  if (problem.int8_activations) return action(std::type_identity<TiledBlock<Int8, kIsa, kTokens>>{});
  if constexpr (kIsa == Isa::kAmpere) {
    if (problem.dtype == core::Dtype::kBfloat16)
      return action(std::type_identity<TiledBlock<__nv_bfloat16, kIsa, kTokens>>{});
  }
  return action(std::type_identity<TiledBlock<__half, kIsa, kTokens>>{});
}

template <Isa kIsa, int kTokens>
int Tiled<kIsa, kTokens>::shared_bytes(const core::Q8Problem& problem) {
  return with_tiled_block<kIsa, kTokens>(
      problem, [&]<class Block>(std::type_identity<Block>) { return Block::shared_bytes(problem.weights.experts); });
}

template <Isa kIsa, int kTokens>
void Tiled<kIsa, kTokens>::launch(const Product& product, const TiledPlan& plan, const core::Launch& launch) {
  const core::Q8Problem& problem = product.problem;
  const TiledParams params{.product = product,
                           .order = {token_tiles(problem, kTokens), core::ceil_div(problem.weights.rows, kTileRows)},
                           .plan = plan};
  with_tiled_block<kIsa, kTokens>(problem, [&]<class Block>(std::type_identity<Block>) {
    allow_shared_memory<tiled_kernel<Block>>(launch.device.shared_bytes, launch.device.index);
    // Blocks that start early pile up on the first multiprocessors to have room, unless their memory spreads them.
    const int fair_share = core::ceil_div(params.order.blocks() * plan.splits, launch.device.processors);
    const int spreading_bytes = launch.device.shared_bytes / (fair_share + 1) + 1024;
    const Grid grid{.blocks = dim3(params.order.blocks(), plan.splits),
                    .threads = Block::kThreads,
                    .shared_bytes = static_cast<std::size_t>(
                        core::larger(Block::shared_bytes(problem.weights.experts), spreading_bytes)),
                    .starts_early = can_start_early(launch.device)};
    gpu::launch(tiled_kernel<Block>, grid, launch.stream, params);
  });
  if (plan.splits > 1) sum_splits(product, plan, launch);
}

}  // namespace latentia::gpu::mma
