// Q8_0 weights times 16-bit activations on Hopper. The weights are on wgmma's M side, so they go from their codes to
// its register operand and are never stored expanded. The feed (dense_feed.cuh or expert_feed.cuh) supplies jobs and
// tokens.
//
// Warps 0-7, the multipliers, are two warpgroups. Each warp has one panel of a tile, for all of its tokens.
// Warps 8-11 are the loaders.
//
// Columns pass through a ring of stages, each with two mbarriers:
//
//   loaded    loaders -> multipliers   the codes, scales and activations have arrived
//   drained   multipliers -> loaders   the stage can be loaded again
//
// Every multiplying thread arrives on `drained`, since each reads its own codes. results.cuh has the barriers of a
// job's end.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/matmul/hopper/dense_feed.cuh"
#include "cuda/matmul/hopper/expert_feed.cuh"
#include "cuda/matmul/hopper/results.cuh"

namespace latentia::gpu {

inline constexpr int kQ8Threads = kMultiplierThreads + kWarpgroupSize;

template <int kConfigIndex, class Element, template <int, class> class FeedOf>
class HopperQ8 {
  static constexpr Q8Config kConfig = kQ8Configs[kConfigIndex];
  static constexpr int kTokens = kConfig.tokens;
  using Feed = FeedOf<kTokens, Element>;
  using Sums = Q8Sums<kTokens>;
  using Stage = RingStage<kConfig.stages>;

  static constexpr bool kCanStoreByTma = kConfig.stores_by_tma && !Feed::kGathers;
  // A stage is two batches of products, so that one's weights are expanded while the other's are in use.
  static constexpr int kBatchBlocks = kConfig.slices * kSliceBlocks / 2;
  static constexpr int kBlockSteps = core::kQ8Block / kStepDepth;

  static constexpr int kWarmBlocks = 6;  // more would delay the first loads

  static constexpr int kMultiplierRegisters = 208;
  static constexpr int kLoaderRegisters = 88;

  // What a lane has of a stage.
  struct Blocks {
    uint4 codes[2 * kBatchBlocks];
    __half2 scales[2 * kBatchBlocks];
  };

  struct Barriers {
    cutlass::arch::ClusterTransactionBarrier loaded;
    cutlass::arch::ClusterBarrier drained;
  };

 public:
  static constexpr int kRegisters = (2 * kMultiplierRegisters + kLoaderRegisters) / 3;

  __device__ __forceinline__ void run(const Q8Params& params) {
    cudaTriggerProgrammaticLaunchCompletion();
    set_up(params);
    __syncthreads();
    if (warp_index() < kTilePanels) {
      trade_registers<kRegisters, kMultiplierRegisters>();
      multiply_jobs(params);
    } else {
      trade_registers<kRegisters, kLoaderRegisters>();
      load_jobs(params);
    }
  }

 private:
  __device__ __forceinline__ void set_up(const Q8Params& params) {
    const int warp = warp_index();
    if (!cute::elect_one_sync()) return;
    if (warp < kConfig.stages) {
      barriers_[warp].loaded.init(1 + Feed::kArrivals);
      barriers_[warp].drained.init(kMultiplierThreads);
    }
    if (warp < kTilePanels) dealt_[warp].init(1);
    if (warp == kTilePanels) feed_.set_up(params);
    if (warp == kTilePanels + 1) cute::prefetch_tma_descriptor(&params.codes);
    if (warp == kTilePanels + 2) cute::prefetch_tma_descriptor(&params.scales);
    cutlass::arch::fence_barrier_init();
  }

  __device__ __forceinline__ static bool is_split(const Q8Params& params) {
    return !Feed::kGathers && params.splits.value() > 1;
  }

  __device__ __forceinline__ void load_jobs(const Q8Params& params) {
    using cute::TMA::CacheHintSm90;
    const auto policy = params.reads_weights_once ? CacheHintSm90::EVICT_FIRST : CacheHintSm90::EVICT_NORMAL;
    Stage stage{.phase = 1};  // a barrier that has never completed counts as having completed phase 1
    feed_.load_jobs(params, [&](const Q8Job& job, bool loads_weights, auto load_tokens) {
      cudaGridDependencySynchronize();
#pragma unroll 1
      for (int step = job.steps.begin; step < job.steps.end; ++step, stage.advance()) {
        auto& [loaded, drained] = barriers_[stage.index];
        drained.wait(stage.phase);
        constexpr int kSliceBytes = sizeof(slices_[0][0].codes) + sizeof(Q8SliceScales) + Feed::kTransactionBytes;
        if (loads_weights) loaded.arrive_and_expect_tx(kConfig.slices * kSliceBytes);
#pragma unroll
        for (int i = 0; i < kConfig.slices; ++i) {
          const int slice = step * kConfig.slices + i;
          if (loads_weights) {
            const WeightBoxes boxes(job, slice);
            load_box(params.codes, boxes.codes, &slices_[stage.index][i].codes, loaded, policy);
            load_box(params.scales, boxes.scales, &scales_[stage.index][i], loaded, CacheHintSm90::EVICT_NORMAL);
          }
          load_tokens(slice, slices_[stage.index][i].x, loaded);
        }
        if (Feed::kGathers) cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<std::uint64_t*>(&loaded));
      }
    });
    __syncwarp();
    if (is_split(params)) SplitSums<kTokens>::meet();
  }

  // Memory starts on a warp's first weights at once, even while the previous kernel runs.
  __device__ __forceinline__ static void warm_up(const Q8Params& params, int warp) {
    const core::Q8Weights& weights = params.problem.weights;
    const Q8Job job = Feed::first_job(params);
    const int panel = job.first_row / core::kQ8PanelRows + warp;
    const int first = job.steps.begin * 2 * kBatchBlocks;
    const int blocks = min(kWarmBlocks, min(job.steps.end * 2 * kBatchBlocks, weights.blocks()) - first);
    if (panel >= weights.panels() || job.first_token > 0) return;
    for (int offset = lane_index() * kLineBytes; offset < blocks * core::kQ8CodeBytes;
         offset += kWarpSize * kLineBytes) {
      prefetch_line(weights.codes(0, panel, first) + offset);
      if (offset < blocks * core::kQ8ScaleBytes) prefetch_line(weights.scales(0, panel, first) + offset);
    }
  }

  __device__ __forceinline__ void multiply_jobs(const Q8Params& params) {
    const int warp = warp_index();
    if constexpr (!Feed::kGathers) warm_up(params, warp);
    __syncwarp();
    Stage stage;
    feed_.for_each_job(params, [&](const Q8Job& job, auto column_of) {
      cudaGridDependencySynchronize();
      const RowPair rows(params, job, warp);
      Sums sums;
#pragma unroll
      for (int i = 0; i < 4 * Sums::kQuads; ++i) sums.values[i] = job.first_sum;
      fence_sums(sums.values);
#pragma unroll 1
      for (int step = job.steps.begin; step < job.steps.end; ++step, stage.advance()) {
        barriers_[stage.index].loaded.wait(stage.phase);
        if constexpr (Feed::kGathers) cutlass::arch::fence_view_async_shared();
        const Blocks blocks = read_blocks(stage.index, warp);
        multiply_batch(stage.index, blocks, 0, sums);
        if (step > job.steps.begin) barriers_[stage.previous().index].drained.arrive();
        multiply_batch(stage.index, blocks, kBatchBlocks, sums);
      }
      await_batches(sums.values);
      if (!job.steps.empty()) barriers_[stage.previous().index].drained.arrive();

      store_results(params, job, sums, rows, warp, column_of);
    });
    if constexpr (kCanStoreByTma) StagedResults<kTokens>::await_last_store();
  }

  __device__ __forceinline__ void store_results(const Q8Params& params, const Q8Job& job, const Sums& sums,
                                                const RowPair& rows, int warp, auto column_of) {
    if (is_split(params)) {
      split_sums_.deal(params, sums, warp, dealt_[warp]);
      return rows.with_store<Element>(column_of, [&](auto store) { split_sums_.add_up(params, warp, store); });
    }
    if constexpr (kCanStoreByTma) {
      auto& results = results_[warp / kWarpgroupWarps];
      if (params.stores_by_tma) return results.template store<Element>(params, job, sums, rows.bias, warp);
    }
    rows.with_store<Element>(column_of, [&](auto store) {
      cute::for_each(cute::make_int_sequence<Sums::kQuads>{}, [&](auto index) { store(index, sums.quad(index)); });
    });
  }

  __device__ __forceinline__ Blocks read_blocks(int stage, int warp) {
    Blocks blocks;
#pragma unroll
    for (int i = 0; i < 2 * kBatchBlocks; ++i) {
      blocks.scales[i] = scales_[stage][i / kSliceBlocks].of(warp, i % kSliceBlocks);
      blocks.codes[i] = slices_[stage][i / kSliceBlocks].codes_of(warp, i % kSliceBlocks);
    }
    return blocks;
  }

  // Returns when the batch before this one is done.
  __device__ __forceinline__ void multiply_batch(unsigned stage, const Blocks& blocks, int first_block, Sums& sums) {
    uint4 weights[kBatchBlocks * kBlockSteps];
#pragma unroll
    for (int i = 0; i < kBatchBlocks; ++i) {
      const uint4 codes = blocks.codes[first_block + i];
      const BlockScales<Element> scales(blocks.scales[first_block + i]);
      weights[i * kBlockSteps] = scales.expand(codes.x, codes.y);
      weights[i * kBlockSteps + 1] = scales.expand(codes.z, codes.w);
    }

    const SharedOperand x = SharedOperand(slices_[0][0].x).moved(stage * sizeof(slices_[0]));
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kBatchBlocks * kBlockSteps; ++i) {
      const std::uint64_t tokens = x.slab_step(first_block * kBlockSteps + i, sizeof(slices_[0][0]));
      Wgmma<Element, kTokens>::multiply(sums.values, weights[i], tokens);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
  }

  union {
    Q8Slice<kTokens> slices_[kConfig.stages][kConfig.slices];
    SplitSums<kTokens> split_sums_;
  };
  struct NoResults {};
  [[no_unique_address]] std::conditional_t<kCanStoreByTma, StagedResults<kTokens>[2], NoResults> results_;
  Q8SliceScales scales_[kConfig.stages][kConfig.slices];
  Barriers barriers_[kConfig.stages];
  cutlass::arch::ClusterTransactionBarrier dealt_[kTilePanels];
  Feed feed_;
};

template <class Block>
__global__ void __maxnreg__(Block::kRegisters) hopper_q8(const __grid_constant__ Q8Params params) {
  extern __shared__ __align__(1024) std::byte shared[];
  reinterpret_cast<Block*>(shared)->run(params);
}

template <int kConfigIndex, class Element, template <int, class> class FeedOf>
void launch_q8_instance(const Q8Params& params, const core::Launch& launch) {
  using Block = HopperQ8<kConfigIndex, Element, FeedOf>;
  static_assert(sizeof(Block) <= 227 * 1024, "a Hopper block's shared memory");
  const Grid grid{.blocks = dim3(params.division.blocks),
                  .threads = kQ8Threads,
                  .shared_bytes = sizeof(Block),
                  .cluster = params.division.splits,
                  .starts_early = true};
  allow_shared_memory<hopper_q8<Block>>(grid.shared_bytes, launch.device.index);
  gpu::launch(hopper_q8<Block>, grid, launch.stream, params);
}

template <int kConfigIndex>
void launch_hopper_q8(const Q8Params& params, const core::Launch& launch) {
  const auto launch_for = [&]<class Element>(Element) {
    if (params.problem.expert_ids) return launch_q8_instance<kConfigIndex, Element, ExpertFeed>(params, launch);
    launch_q8_instance<kConfigIndex, Element, DenseFeed>(params, launch);
  };
  params.problem.dtype == core::Dtype::kFloat16 ? launch_for(__half{}) : launch_for(__nv_bfloat16{});
}

}  // namespace latentia::gpu
