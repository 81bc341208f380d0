// Attention over expanded keys on Hopper: one persistent block a multiprocessor (core/expanded_jobs.h). Every head
// reads the first head's rotary values, which therefore come from L2.
//
// It runs beside the latent path's kernel, which comes before it in the stream and lets it start at once. Its inputs
// are complete by then, since the kernel that divides the keys lets no later one start sooner. One of its warps waits
// for the latent kernel, so that a kernel that waits for this one has waited for both. A latent kernel that lets it
// start later, or leaves it no multiprocessor, costs only time.
//
// All warpgroups but the last multiply. Each has 64 of a job's query tokens, mostly in registers.
// In the last, warp 0 loads queries and keys, and warp 1 values. A job's queries pass through the keys' ring, ahead of
// its first tile. The two blocks of a cluster each load half of every tile for both.
//
//   loaded    a loader -> multipliers    a stage holds its tile. With queries, their job is in jobs_
//   drained   multipliers -> loaders     of the whole cluster: the stage can be loaded again
//   turn      a warpgroup -> the other   a named barrier that keeps them out of step, so that one's products run beside
//                                        the other's softmax
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/attention/turns.cuh"
#include "cuda/dual/expanded_params.h"
#include "cuda/launch.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/online_softmax.cuh"
#include "cuda/tile/pipeline.cuh"
#include "cuda/tile/wgmma.cuh"

namespace latentia::gpu {

// The object is the block's shared memory.
template <class Element, int kWarpgroups, int kCluster>
class ExpandedKernel {
  static constexpr int kKeys = core::kExpandedTileKeys;
  static constexpr int kKeySlabs = core::kExpandedKeyDim / kSlabColumns;
  static constexpr int kValueSlabs = core::kExpandedValueDim / kSlabColumns;
  static constexpr int kMultiplyingWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kJobRing = 8;  // far more than the loader can be ahead

  using Job = core::ExpandedJob;
  using Scores = RowsOnM<kKeys>;
  using Sums = RowsOnM<core::kExpandedValueDim>;
  using Softmax = OnlineSoftmax<Scores>;
  using Queries = uint4[kKeySlabs * kSlabSteps];
  using Weights = uint4[kKeys / kStepDepth];
  using Turn = Turns<kWarpgroups>;
  using NamedBarrier = cutlass::arch::NamedBarrier;
  using Hint = cute::TMA::CacheHintSm90;

  struct Barriers {
    cutlass::arch::ClusterTransactionBarrier loaded;
    cutlass::arch::ClusterBarrier drained;
  };

  static constexpr int kKeyStages = 3;
  static constexpr int kValueStages = 2;
  using KeyStage = RingStage<kKeyStages>;
  using ValueStage = RingStage<kValueStages>;

 public:
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupSize;

  __device__ __forceinline__ void run(const ExpandedParams& params) {
    constexpr int kEach = 168;  // registers, with two multiplying warpgroups
    cudaTriggerProgrammaticLaunchCompletion();
    set_up(params);
    if (warp_index() < kMultiplyingWarps) {
      if constexpr (kWarpgroups > 1) trade_registers<kEach, 232>();
      warp_uniform_shared(this)->multiply(params);
      if constexpr (kCluster > 1) cute::cluster_sync();  // the other block may still arrive on these barriers
    } else {
      if constexpr (kWarpgroups > 1) trade_registers<kEach, 40>();
      __threadfence();  // pairs with that of the kernel that divides the keys
      if (warp_index() == kMultiplyingWarps && cute::elect_one_sync()) load_keys(params);
      if (warp_index() == kMultiplyingWarps + 1 && cute::elect_one_sync()) load_values(params);
      if (blockIdx.x == 0 && warp_index() == kMultiplyingWarps + 2) cudaGridDependencySynchronize();
      __syncwarp();
      if constexpr (kCluster > 1) cute::cluster_sync();
    }
  }

 private:
  __device__ __forceinline__ void set_up(const ExpandedParams& params) {
    if (threadIdx.x < kKeyStages + kValueStages) {
      Barriers& stage =
          threadIdx.x < kKeyStages ? key_barriers_[threadIdx.x] : value_barriers_[threadIdx.x - kKeyStages];
      stage.loaded.init(1);
      stage.drained.init(kMultiplyingWarps * kCluster);
      cute::prefetch_tma_descriptor(&params.queries + threadIdx.x);
    }
    cutlass::arch::fence_barrier_init();
    __syncwarp();
    kCluster > 1 ? cute::cluster_sync() : __syncthreads();
  }

  __device__ __forceinline__ static void copy(const CUtensorMap& map, int4 at, Hint hint, void* to,
                                              Barriers& barriers) {
    cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<std::uint64_t*>(&barriers.loaded),
                                 static_cast<std::uint64_t>(hint), to, at.x, at.y, at.z, at.w);
  }

  __device__ __forceinline__ static void load_slab(const CUtensorMap& map, int4 at, Hint hint, Slab<kKeys>& slab,
                                                   Barriers& barriers) {
    if constexpr (kCluster == 1) {
#pragma unroll
      for (int row = 0; row < kKeys; row += kExpandedBoxRows) {
        copy(map, {at.x, at.y + row, at.z, at.w}, hint, slab.chunks[row], barriers);
      }
    } else {
      const int row = blockIdx.x % kCluster * kExpandedBoxRows;
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, reinterpret_cast<std::uint64_t*>(&barriers.loaded),
                                             (1 << kCluster) - 1, static_cast<std::uint64_t>(hint), slab.chunks[row],
                                             at.x, at.y + row, at.z, at.w);
    }
  }

  __device__ __forceinline__ static Hint stream_hint(const ExpandedParams& params) {
    return params.attention.schedule.team_blocks == kCluster ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
  }

  __device__ __forceinline__ void load_keys(const ExpandedParams& params) {
    const core::AttentionProblem& problem = params.attention.problem;
    KeyStage stage{.phase = 1};  // a barrier that has never completed counts as having completed phase 1
    unsigned n = 0;
    const auto fill_stage = [&](int rows, auto load) {
      Barriers& barriers = key_barriers_[stage.index];
      barriers.drained.wait(stage.phase);
      barriers.loaded.arrive_and_expect_tx(rows * (kKeySlabs + 1) * sizeof(Slab<kKeys>) / kKeys);
      load(keys_[stage.index], barriers);
      stage.advance();
    };
    params.attention.for_each_job(blockIdx.x, kCluster, [&](const Job& found) {
      const Job& job = jobs_[n++ % kJobRing] = found;
      fill_stage(kWarpgroups * kExpandedBoxRows, [&](auto& slabs, Barriers& barriers) {
#pragma unroll 1
        for (int row = 0; row < kWarpgroups * kExpandedBoxRows; row += kExpandedBoxRows) {
#pragma unroll
          for (int slab = 0; slab <= kKeySlabs; ++slab) {
            copy(slab < kKeySlabs ? params.queries : params.rope_queries,
                 {slab % kKeySlabs * kSlabColumns, job.tokens.begin + row, job.head, problem.q_offsets ? 0 : job.group},
                 Hint::EVICT_NORMAL, slabs[slab].chunks[row], barriers);
          }
        }
      });
#pragma unroll 1
      for (int index = job.tiles.begin; index < job.tiles.end; ++index) {
        const int row = job.tile(index, problem.cache.page_size).first_stored;
        fill_stage(kKeys, [&](auto& slabs, Barriers& barriers) {
#pragma unroll
          for (int slab = 0; slab < kKeySlabs; ++slab) {
            load_slab(params.keys[slab], {0, row, job.head, job.group}, stream_hint(params), slabs[slab], barriers);
          }
          load_slab(params.rope_keys, {0, row, 0, job.group}, Hint::EVICT_NORMAL, slabs[kKeySlabs], barriers);
        });
      }
    });
    jobs_[n % kJobRing].tiles = {};
    fill_stage(0, [](auto&, Barriers&) {});
  }

  __device__ __forceinline__ void load_values(const ExpandedParams& params) {
    ValueStage stage{.phase = 1};
    params.attention.for_each_job(blockIdx.x, kCluster, [&](const Job& job) {
#pragma unroll 1
      for (int index = job.tiles.begin; index < job.tiles.end; ++index, stage.advance()) {
        const core::ExpandedTile tile = job.tile(index, params.attention.problem.cache.page_size);
        auto& slabs = values_[stage.index];
        Barriers& barriers = value_barriers_[stage.index];
        barriers.drained.wait(stage.phase);
        barriers.loaded.arrive_and_expect_tx(sizeof(slabs));
#pragma unroll
        for (int slab = 0; slab < kValueSlabs; ++slab) {
          const auto at = [&](int row) { return int4{slab * kSlabColumns, row, job.head, job.group}; };
          if (!tile.overhangs()) {
            load_slab(params.values, at(tile.first_stored), stream_hint(params), slabs[slab], barriers);
            continue;
          }
          // A weight of 0 would not hide a NaN, so the rows past the keys come as zeros from outside the tensor.
#pragma unroll 1
          for (int row = 0; row < kKeys; ++row) {
            copy(params.value_rows, at(tile.first_row + row < tile.keys.end ? tile.first_stored + row : -1),
                 Hint::EVICT_NORMAL, slabs[slab].chunks[row], barriers);
          }
        }
      }
    });
  }

  __device__ __forceinline__ void multiply(const ExpandedParams& params) {
    const int warpgroup = kWarpgroups == 1 ? 0 : warp_index() / kWarpgroupWarps;
    Turn::begin(warpgroup);
    KeyStage keys;
    ValueStage values;
    for (unsigned n = 0;; ++n) {
      key_barriers_[keys.index].loaded.wait(keys.phase);
      const Job& job = jobs_[n % kJobRing];
      const core::Range tiles = warp_uniform(job.tiles);
      if (tiles.empty()) break;
      Queries queries;
      take_queries(keys_[keys.index], queries, warpgroup);
      release(key_barriers_, keys);

      Sums sums = {};
      Weights weights;
      Softmax states;
      // A tile's softmax runs beside the value product of the one before.
      const auto run_round = [&](int tile, auto has_weights) {
        Scores scores;
        key_barriers_[keys.index].loaded.wait(keys.phase);
        Turn::await(warpgroup);
        multiply_keys(queries, rope_queries_[warpgroup], keys_[keys.index], scores);
        if constexpr (has_weights) multiply_values(weights, values, sums);
        Turn::pass(warpgroup);
        const bool hides_keys = has_hidden_keys(params, job, tile);
        cute::warpgroup_wait<has_weights ? 1 : 0>();
        fence_sums(scores.values);
        release(key_barriers_, keys);

        if (hides_keys) [[unlikely]]
          hide_keys(params, job, tile, scores);
        const float old_peaks[] = {states.peaks[0], states.peaks[1]};
        WholeRowWarps warps;
        states.weigh(scores, params.attention.problem.scale * core::kLog2E, kHeadroom, warps);
        if constexpr (has_weights) {
          // This wait has passed already. Its branch keeps ptxas from moving the next one above the exponentials.
          fence_sums(scores.values);
          value_barriers_[values.index].loaded.wait(values.phase);
          await_batches(sums.values);
          release(value_barriers_, values);
          rescale(sums, old_peaks, states.peaks);
        }
#pragma unroll
        for (int step = 0; step < kKeys / kStepDepth; ++step) weights[step] = pack_step<Element>(scores, step);
      };
      run_round(tiles.begin, std::false_type{});
#pragma unroll 1
      for (int tile = tiles.begin + 1; tile < tiles.end; ++tile) run_round(tile, std::true_type{});
      multiply_values(weights, values, sums);
      await_batches(sums.values);
      release(value_barriers_, values);
      store(params.attention, job, sums, states);
    }
    if (warpgroup == 0) Turn::await(0);  // the last one passed
  }

  // The rotary values stay in shared memory, for want of registers.
  __device__ __forceinline__ void take_queries(Slab<kKeys> (&slabs)[kKeySlabs + 1], Queries& queries, int warpgroup) {
    const unsigned thread = late_thread_index();
    const int row = thread / kWarpSize * kStepDepth + thread % kStepDepth;
    const int half = thread / kStepDepth % 2;
#pragma unroll
    for (int step = 0; step < kKeySlabs * kSlabSteps; ++step) {
      uint4& words = queries[step];
      const uint4& chunk = slabs[step / kSlabSteps].chunk(row, step % kSlabSteps * 2 + half);
      cute::SM75_U32x4_LDSM_N::copy(reinterpret_cast<const cute::uint128_t&>(chunk), words.x, words.y, words.z,
                                    words.w);
    }
#pragma unroll
    for (int step = 0; step < kSlabSteps; ++step) {
      rope_queries_[warpgroup].chunk(row % kExpandedBoxRows, step * 2 + half) =
          slabs[kKeySlabs].chunk(row, step * 2 + half);
    }
    cutlass::arch::fence_view_async_shared();
    NamedBarrier::sync(kWarpgroupSize, warpgroup);
  }

  __device__ __forceinline__ static void multiply_keys(const Queries& queries,
                                                       const Slab<kExpandedBoxRows>& rope_queries,
                                                       const Slab<kKeys> (&keys)[kKeySlabs + 1], Scores& scores) {
    const SharedOperand rope(rope_queries);
    const SharedOperand columns(keys);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < (kKeySlabs + 1) * kSlabSteps; ++step) {
      const std::uint64_t column = columns.slab_step(step, sizeof(keys[0]));
      if (step < kKeySlabs * kSlabSteps) {
        Wgmma<Element, kKeys>::multiply(scores.values, queries[step], column, step > 0);
      } else {
        Wgmma<Element, kKeys>::multiply(scores.values, rope.slab_step(step % kSlabSteps), column);
      }
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ void multiply_values(const Weights& weights, ValueStage stage, Sums& sums) {
    const SharedOperand columns(values_[stage.index]);
    value_barriers_[stage.index].loaded.wait(stage.phase);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kKeys / kStepDepth; ++step) {
      Wgmma<Element, core::kExpandedValueDim, Major::K, Major::MN>::multiply(
          sums.values, weights[step], columns.at(step * sizeof(Slab<kStepDepth>)));
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ static bool has_hidden_keys(const ExpandedParams& params, const Job& job, int index) {
    const core::ExpandedTile tile = job.tile(index, params.attention.problem.cache.page_size);
    return __any_sync(kAllLanes, min(tile.keys.end, job.first_limit) - tile.keys.begin < kKeys);
  }

  __device__ __forceinline__ static void hide_keys(const ExpandedParams& params, const Job& job, int index,
                                                   Scores& scores) {
    const core::ExpandedTile tile = job.tile(index, params.attention.problem.cache.page_size);
    const unsigned thread = late_thread_index();
    const int first = tile.first_row + Scores::first_column(thread);
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const core::Range seen{tile.keys.begin - first, min(tile.keys.end, job.first_limit + row_of(thread, i)) - first};
#pragma unroll
      for (int k = 0; k < Scores::kPerRow; ++k) {
        if (!seen.contains(Scores::column_offset(k))) scores.at(i, k) = -core::kInf;
      }
    }
  }

  __device__ __forceinline__ static void rescale(Sums& sums, const float (&old_peaks)[2], const float (&peaks)[2]) {
    if (!__any_sync(kAllLanes, old_peaks[0] != peaks[0] | old_peaks[1] != peaks[1])) [[likely]]
      return;
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const float decay = core::power_of_two(old_peaks[i] - peaks[i]);
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; ++k) sums.at(i, k) *= decay;
    }
  }

  __device__ __forceinline__ static void store(const core::ExpandedAttention& attention, const Job& job, Sums& sums,
                                               const Softmax& states) {
    const core::Results& results = attention.problem.results;
    const unsigned thread = late_thread_index();
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const core::Finished finished = core::finish({states.peaks[i], Scores::reduce_row(states.masses[i], kSum)});
      const ResultRow row{results, job.group, job.tokens.begin + row_of(thread, i), job.head};
      const int width = row.token < job.tokens.end ? attention.problem.cache.values.width : 0;
      void* out = row.out() + job.parts.begin * attention.out_stride;
      if (results.dtype != core::Dtype::kFloat32) {
        store_traded_row(sums, thread, i, finished.factor, static_cast<Element*>(out), width);
      } else {
#pragma unroll
        for (int k = 0; k < Sums::kPerRow; k += Sums::kAdjacent) {
          if (Sums::column_offset(k) >= width) continue;
          store_floats<2>(static_cast<float*>(out) + Sums::first_column(thread), Sums::column_offset(k),
                          core::Dtype::kFloat32, {sums.at(i, k), sums.at(i, k + 1)}, finished.factor);
        }
      }
#pragma unroll 1
      for (int part = job.parts.begin + thread % 4; part < job.parts.end && width > 0; part += 4) {
        row.scalar(results.lse)[part * attention.lse_stride / sizeof(float)] =
            part == job.parts.begin ? finished.lse : -core::kInf;
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ static int row_of(unsigned thread, int i) {
    return thread / kWarpgroupSize * kExpandedBoxRows + Scores::row(thread, i);
  }

  template <int kStages>
  __device__ __forceinline__ static void release(Barriers (&ring)[kStages], RingStage<kStages>& stage) {
    if constexpr (kCluster == 1) {
      if (cute::elect_one_sync()) ring[stage.index].drained.arrive();
    } else {
      ring[stage.index].drained.arrive(lane_index(), lane_index() < kCluster);
    }
    __syncwarp();
    stage.advance();
  }

  Slab<kKeys> keys_[kKeyStages][kKeySlabs + 1];  // the last slab has the rotary values
  Slab<kKeys> values_[kValueStages][kValueSlabs];
  Slab<kExpandedBoxRows> rope_queries_[kWarpgroups];
  Job jobs_[kJobRing];
  Barriers key_barriers_[kKeyStages];
  Barriers value_barriers_[kValueStages];
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    expanded_attention(const __grid_constant__ ExpandedParams params) {
  extern __shared__ __align__(1024) std::byte shared[];
  reinterpret_cast<Kernel*>(shared)->run(params);
}

template <core::Dtype kDtype>
void launch_expanded(const ExpandedParams& params, const core::Launch& launch) {
  using Element = std::conditional_t<kDtype == core::Dtype::kFloat16, __half, __nv_bfloat16>;
  const core::StreamSchedule& schedule = params.attention.schedule;
  const auto launch_with = [&]<int kWarpgroups, int kCluster>() {
    using Kernel = ExpandedKernel<Element, kWarpgroups, kCluster>;
    static_assert(sizeof(Kernel) <= 227 * 1024, "a Hopper block's shared memory");
    const Grid grid{.blocks = dim3(schedule.blocks()),
                    .threads = Kernel::kThreads,
                    .shared_bytes = sizeof(Kernel),
                    .cluster = kCluster,
                    .starts_early = true};
    allow_shared_memory<expanded_attention<Kernel>>(grid.shared_bytes, launch.device.index);
    gpu::launch(expanded_attention<Kernel>, grid, launch.stream, params);
  };
  if (schedule.block_rows == kExpandedBoxRows) return launch_with.template operator()<1, 1>();
  if (schedule.team_blocks % 2 == 1 || !params.attention.may_pair) return launch_with.template operator()<2, 1>();
  launch_with.template operator()<2, 2>();
}

}  // namespace latentia::gpu
