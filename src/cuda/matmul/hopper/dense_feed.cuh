// The jobs and activations of a product with one matrix. Each role works the jobs out for itself, and TMA loads.
#pragma once

#include "cuda/matmul/hopper/stage.cuh"

namespace latentia::gpu {

template <int kTokens, class Element>
class DenseFeed {
  // Blocks that run together share this many tiles of tokens, and so find most of their weights and tokens in L2.
  static constexpr int kBandTiles = 2048 / kTokens;

 public:
  static constexpr bool kGathers = false;
  static constexpr int kArrivals = 0;
  static constexpr int kTransactionBytes = sizeof(Slab<kTokens>);

  __device__ __forceinline__ static void set_up(const Q8Params& params) { cute::prefetch_tma_descriptor(&params.x); }

  __device__ __forceinline__ static Q8Job first_job(const Q8Params& params) {
    return job_at(params, params.splits.quotient(blockIdx.x));
  }

  __device__ __forceinline__ void for_each_job(const Q8Params& params, auto action) {
    const Q8Division& division = params.division;
    const unsigned clusters = params.splits.quotient(gridDim.x);
    const unsigned tiles = division.row_groups * division.token_tiles;
#pragma unroll 1
    for (unsigned tile = params.splits.quotient(blockIdx.x); tile < tiles; tile += clusters) {
      const Q8Job job = job_at(params, tile);
      action(job, [&](int column) {
        return Q8Column::of<Element>(params, column < params.problem.tokens - job.first_token, job.first_token + column,
                                     0);
      });
    }
  }

  // One lane loads everything.
  __device__ __forceinline__ void load_jobs(const Q8Params& params, auto load_job) {
    if (warp_in_group() > 0 || !cute::elect_one_sync()) return;
    for_each_job(params, [&](const Q8Job& job, auto /*column_of*/) {
      load_job(job, true, [&](int slice, Slab<kTokens>& x, cutlass::arch::ClusterTransactionBarrier& loaded) {
        load_box(params.x, {slice * kSliceColumns, job.first_token}, &x, loaded,
                 cute::TMA::CacheHintSm90::EVICT_NORMAL);
      });
    });
  }

 private:
  __device__ __forceinline__ static Q8Job job_at(const Q8Params& params, unsigned tile) {
    const Q8Division& division = params.division;
    const unsigned band = tile / kBandTiles / division.row_groups;
    const unsigned in_band = tile - band * kBandTiles * division.row_groups;
    const unsigned band_tiles = min(kBandTiles, division.token_tiles - band * kBandTiles);
    const unsigned row_tile = in_band / band_tiles;
    const int split = params.splits.remainder(blockIdx.x);
    return {.first_row = static_cast<int>(row_tile * kTileRows),
            .first_token = static_cast<int>((band * kBandTiles + in_band % band_tiles) * kTokens),
            .steps = {params.splits.quotient(split * division.steps),
                      params.splits.quotient((split + 1) * division.steps)}};
  }
};

}  // namespace latentia::gpu
