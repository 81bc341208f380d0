// The jobs and activations of a mixture of experts. The loading warpgroup lists a tile's tokens, tells the multiplying
// warps, and gathers their activations with cp.async.
//
// Lists pass through a ring of two, each with two mbarriers:
//
//   listed   loaders -> multipliers   the list is written. An empty one ends the block's work
//   stored   multipliers -> loaders   the results of all its jobs are stored
#pragma once

#include "cuda/matmul/hopper/stage.cuh"
#include "cuda/matmul/routing.cuh"
#include "cuda/tile/key_tile.cuh"
#include "cuda/tile/pipeline.cuh"

namespace latentia::gpu {

template <int kTokens, class Element>
class ExpertFeed {
  static constexpr int kLists = 2;
  static constexpr int kColumnsAtOnce = kWarpgroupSize / kSlabChunks;

  // Where the activations of a thread's columns begin, in chunks.
  using Sources = unsigned[kTokens / kColumnsAtOnce];

  struct List {
    Q8Column columns[kTokens];
    RoutedTile tile;
    int row_group;
    cutlass::arch::ClusterBarrier listed;
    cutlass::arch::ClusterBarrier stored;
  };

 public:
  static constexpr bool kGathers = true;
  static constexpr int kArrivals = kWarpgroupSize;  // each thread, when its copies have landed
  static constexpr int kTransactionBytes = 0;

  __device__ __forceinline__ void set_up(const Q8Params& /*params*/) {
    for (List& list : lists_) {
      list.listed.init(kWarpgroupSize);
      list.stored.init(kMultiplierThreads);
    }
  }

  __device__ __forceinline__ void for_each_job(const Q8Params& params, auto action) {
#pragma unroll 1
    for (RingStage<kLists> at;; at.advance()) {
      List& list = lists_[at.index];
      list.listed.wait(at.phase);
      const RoutedTile tile{warp_uniform(list.tile.expert), warp_uniform(list.tile.count)};
      if (tile.count == 0) return;
      for_row_tiles(params, tile, warp_uniform(list.row_group),
                    [&](const Q8Job& job) { action(job, [&](int column) { return list.columns[column]; }); });
      list.stored.arrive();
    }
  }

  __device__ __forceinline__ void load_jobs(const Q8Params& params, auto load_job) {
    const int thread = threadIdx.x % kWarpgroupSize;
    cudaGridDependencySynchronize();
    const Router<kWarpgroupSize, kRouterBarrier> router(params.problem, kTokens, routes_, thread);
    RingStage<kLists> at{.phase = 1};
#pragma unroll 1
    for (unsigned index = blockIdx.x;; index += gridDim.x, at.advance()) {
      List& list = lists_[at.index];
      const int token_tile = index / params.division.row_groups;
      const int row_group = index % params.division.row_groups;
      const RoutedTile tile = token_tile < router.tiles() ? router.list(token_tile, pairs_) : RoutedTile{};
      list.stored.wait(at.phase);
      for (int column = thread; column < kTokens; column += kWarpgroupSize) {
        const int pair = column < tile.count ? pairs_[column] : 0;
        list.columns[column] = Q8Column::of<Element>(params, column < tile.count, params.slots.quotient(pair),
                                                     params.slots.remainder(pair));
      }
      if (thread == 0) {
        list.tile = tile;
        list.row_group = row_group;
      }
      list.listed.arrive();
      if (tile.count == 0) return await_copies();  // their arrivals belong to this thread

      Sources sources;
      find_sources(params, tile.count, sources);
      for_row_tiles(params, tile, row_group, [&](const Q8Job& job) {
        load_job(job, thread == 0, [&](int slice, Slab<kTokens>& x, auto& /*loaded*/) {
          gather(params.problem, sources, tile.count, slice, x);
        });
      });
    }
  }

 private:
  __device__ __forceinline__ static void for_row_tiles(const Q8Params& params, RoutedTile tile, int row_group,
                                                       auto action) {
    const core::Q8Weights& weights = params.problem.weights;
    const int group_rows = params.division.group_tiles * kTileRows;
    const bool is_live = tile.is_live(weights.experts);
    const int end = min(group_rows, weights.rows - row_group * group_rows);
#pragma unroll 1
    for (int row = 0; row < end; row += kTileRows) {
      action(Q8Job{.expert = tile.expert,
                   .first_row = row_group * group_rows + row,
                   .steps = {0, is_live ? params.division.steps : 0},
                   .first_sum = is_live ? 0 : tile.filler(weights.experts)});
    }
  }

  __device__ __forceinline__ static int first_column() { return threadIdx.x % kWarpgroupSize / kSlabChunks; }

  __device__ __forceinline__ void find_sources(const Q8Params& params, int count, Sources& sources) const {
    const core::Rows& x = params.problem.x;
#pragma unroll
    for (int i = 0; i < kTokens / kColumnsAtOnce; ++i) {
      const int pair = pairs_[min(first_column() + i * kColumnsAtOnce, count - 1)];
      sources[i] = (x.at(0, params.slots.quotient(pair), params.slots.remainder(pair)) - x.data) / sizeof(uint4);
    }
  }

  // Columns past `count` get zeros, which cost no traffic and little power.
  __device__ __forceinline__ static void gather(const core::Q8Problem& problem, const Sources& sources, int count,
                                                int slice, Slab<kTokens>& x) {
    const int chunk = slice * kSlabChunks + threadIdx.x % kSlabChunks;
    const int columns_left = chunk < problem.weights.cols / kChunkValues ? count - first_column() : 0;
    const uint4* from = reinterpret_cast<const uint4*>(problem.x.data) + chunk;
    uint4* to = &x.chunk(first_column(), threadIdx.x % kSlabChunks);
#pragma unroll
    for (int i = 0; i < kTokens / kColumnsAtOnce; ++i) {
      copy_chunk_async(to[i * kWarpgroupSize], from + sources[i], i * kColumnsAtOnce < columns_left);
    }
  }

  List lists_[kLists];
  int pairs_[kTokens];
  int routes_[router_ints(kMostExperts)];
};

}  // namespace latentia::gpu
