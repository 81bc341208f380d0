// Dense MLA on Hopper: one persistent block a multiprocessor, around the mainloop of few_rows.cuh or many_rows.cuh.
//
// Warps 0-7, the value warps, are two warpgroups with half of the output's channels each. They also load the keys.
// Warps 8-11, the score warps, multiply queries by keys and turn the scores into weights.
//
// Key tiles pass through a ring of stages, each with four mbarriers that complete in this order:
//
//   loaded    value warps -> score warps   the keys have arrived
//   weighed   score warps -> value warps   the weights are in the tile's rotary slab, which is no longer needed, and
//                                          the rows' softmax states are in `states`
//   turn      score warps -> value warps   the next tile's scores are nearly all issued, so the value product will run
//                                          beside their softmax instead of delaying them (tensor-bound mainloops only)
//   drained   value warps -> value warps   of the whole cluster: the stage can be loaded again
//
// Nobody arrives on `drained` unless another load follows, so no block is signalled after it has exited.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/launch.cuh"
#include "cuda/mla/accumulator.cuh"
#include "cuda/mla/few_rows.cuh"
#include "cuda/mla/key_feed.cuh"
#include "cuda/mla/many_rows.cuh"
#include "cuda/tile/online_softmax.cuh"

#ifndef R16  // KNOB
#define R16 128  // KNOB
#define R32 128  // KNOB
#endif  // KNOB

namespace latentia::gpu {

template <class Config, class Element, int kLatent>
class HopperMla {
  static constexpr MlaConfig kConfig = Config::kValue;
  static constexpr int kRows = kConfig.rows;
  using Mainloop = std::conditional_t<kRows == 64, ManyRows<Element, kLatent, kConfig.tile_keys>, FewRows<Element, kLatent, kRows>>;
  using Scores = typename Mainloop::Scores;
  using Feed = KeyFeed<Config>;
  static_assert(Mainloop::Tile::kKeys == kConfig.tile_keys && kConfig.stages < SegmentList::kAhead);

  struct Barriers {
    cutlass::arch::ClusterTransactionBarrier loaded;
    cutlass::arch::ClusterBarrier weighed;
    cutlass::arch::ClusterBarrier turn;
    cutlass::arch::ClusterBarrier drained;
  };

  struct Stage {
    int index = 0;
    unsigned phase = 0;

    __device__ __forceinline__ int previous() const { return (index == 0 ? kConfig.stages : index) - 1; }
    __device__ __forceinline__ void advance() {
      if (++index == kConfig.stages) *this = {0, phase ^ 1};
    }
  };

 public:
  __device__ __forceinline__ void run(const MlaParams& params) {
    TRACE_MARK(0);
    TRACE_TIME(0);
    if (params.knobs[3] == 0) cudaTriggerProgrammaticLaunchCompletion();
    set_up(params);
    Feed feed(params, segments_);
    find_work(params, feed);
    if constexpr (kConfig.cluster > 1) cute::cluster_wait();  // the other block's barriers are ready
    if (params.knobs[3] == 1) cudaTriggerProgrammaticLaunchCompletion();  // KNOB
    TRACE_MARK(4);
    if (warp_index() < kValueWarps) {
      if constexpr (Mainloop::kTensorBound) cutlass::arch::warpgroup_reg_dealloc<Mainloop::kValueRegisters>();
      sum_values(params, feed);
    } else {
      if constexpr (Mainloop::kTensorBound) cutlass::arch::warpgroup_reg_alloc<Mainloop::kScoreRegisters>();
      weigh_keys(params);
    }
    TRACE_MARK(7);
    TRACE_TIME(2);
  }

 private:
  __device__ __forceinline__ void set_up(const MlaParams& params) {
    if (warp_index() == kBlockWarps - 1) {
      if (lane_index() < kConfig.stages) {
        Barriers& stage = barriers_[lane_index()];
        stage.loaded.init(Mainloop::Tile::kGroups);
        stage.weighed.init(kWarpgroupSize);
        stage.turn.init(kWarpgroupSize);
        stage.drained.init(kValueWarps * kConfig.cluster);
      }
      cutlass::arch::fence_barrier_init();
      if (params.keys.has_maps && cute::elect_one_sync()) {
        cute::prefetch_tma_descriptor(&params.keys.latent);
        cute::prefetch_tma_descriptor(&params.keys.rope);
      }
    }
    __syncwarp();
    if constexpr (kConfig.cluster > 1) cute::cluster_arrive_relaxed();
  }

  // The schedule is first worked out beside the previous kernel, from lengths that may still change, and L2 is asked
  // for the first tiles. It is kept only if the lengths read after the dependency wait are the same.
  __device__ __forceinline__ void find_work(const MlaParams& params, Feed& feed) {
    bool is_final = !SegmentList::keeps_requests(params) || params.knobs[0] < 0;
    if (is_final) cudaGridDependencySynchronize();
#pragma unroll 1
    for (bool is_scheduled = false;; is_final = true) {
      if (!is_scheduled) segments_.start(params, scratch_);
      TRACE_MARK(is_final ? 1003 : 1);
      const bool is_outdated = is_scheduled && SegmentList::is_outdated(params, scratch_);
      feed.rewind();
      if (is_final) {
        if (!warp_uniform(__syncthreads_or(is_outdated))) break;
        is_scheduled = false;
      } else {
        feed.prefetch(params.knobs[0]);
        if (warp_index() >= kValueWarps && feed.has_more()) {
          BlockRows<kRows>{params, segments_[0].unit}.template prefetch_queries<kWarpgroupSize>(threadIdx.x - kValueThreads);
        }
        TRACE_MARK(2);
        cudaGridDependencySynchronize();
        TRACE_MARK(3);
        TRACE_TIME(1);
        is_scheduled = true;
      }
    }
  }

  // How many leaves make one result: all of them, unless the order of merges matters.
  __device__ __forceinline__ static int leaves_at_once(const MlaParams& params, const core::Segment& segment) {
    return params.problem.batch_invariant ? 1 : segment.leaves.size();
  }

  __device__ __forceinline__ static int tile_after(const core::Segment& segment, int end_leaf) {
    return warp_uniform(min(end_leaf * segment.unit.leaf_tiles, segment.tiles.end));
  }

  __device__ __forceinline__ void weigh_keys(const MlaParams& params) {
    typename Mainloop::ScoreWarps warps(storage_);
    Stage stage;
    [[maybe_unused]] int m = 8;  // KNOB
    if (warp_uniform(segments_[0].tiles.empty()) && params.knobs[4] < kConfig.stages) cutlass::arch::NamedBarrier::arrive(kBlockThreads, 1);
    for (int n = 0; !warp_uniform(segments_[n].tiles.empty()); ++n) {
      const core::Segment& segment = segments_[n];
      warps.load_queries({params, segment.unit});
      if (n == 0 && params.knobs[4] < kConfig.stages) cutlass::arch::NamedBarrier::arrive(kBlockThreads, 1);
      const core::Range unmasked{warp_uniform(segment.unit.unmasked_tiles.begin), warp_uniform(segment.unit.unmasked_tiles.end)};
      if (n == 0) TRACE_MARK(5);
      for (int leaf = warp_uniform(segment.leaves.begin), tile = warp_uniform(segment.tiles.begin); leaf < warp_uniform(segment.leaves.end);) {
        leaf += warp_uniform(leaves_at_once(params, segment));
        core::Softmax states[Scores::kRows];
        bool hands_over_late = false;
        for (const int end = tile_after(segment, leaf); tile < end; ++tile) {
          Barriers& previous = barriers_[stage.previous()];
          Barriers& barriers = barriers_[stage.index];
          if (!hands_over_late) barriers.loaded.wait(stage.phase);
          const bool is_masked = !unmasked.contains(tile);
          if (is_masked || !params.keys.all_boxes) [[unlikely]] {
            cutlass::arch::fence_view_async_shared();  // see load_rows
          }
          if (!Mainloop::kTensorBound) TRACE_MARK(m + 1);

          Scores scores;
          warps.multiply(
              tiles_[stage.index], scores,
              [&] {
#ifndef EARLY
                cutlass::arch::fence_view_async_shared();
                if (hands_over_late) previous.weighed.arrive();
#endif
              },
              [&] {
                if (hands_over_late) previous.turn.arrive();
              });
          if (!Mainloop::kTensorBound) TRACE_MARK(m + 2);
          if (is_masked) [[unlikely]] {
            hide_masked_keys({params, segment.unit}, tile, scores);
          }
          const int index = stage.index;
          stage.advance();
          bool next_is_loaded = false;
          softmax_step(scores, params.problem.scale * core::kLog2E, states, [&](auto& peaks) {
            warps.meet(peaks);
            next_is_loaded = Mainloop::kTensorBound && barriers_[stage.index].loaded.test_wait(stage.phase);
          });
          publish(scores, states, index, tile + 1 == end);
          hands_over_late = Mainloop::kTensorBound && __all_sync(kAllLanes, next_is_loaded && tile + 1 < end);
#ifdef EARLY
          cutlass::arch::fence_view_async_shared();
          barriers.weighed.arrive();
          if (!hands_over_late && Mainloop::kTensorBound) barriers.turn.arrive();
#else
          if (!hands_over_late) {
            cutlass::arch::fence_view_async_shared();
            barriers.weighed.arrive();
            if constexpr (Mainloop::kTensorBound) barriers.turn.arrive();
          }
#endif
          if (!Mainloop::kTensorBound) TRACE_MARK(m + 3);
          m += 4;  // KNOB
        }
      }
    }
  }

  __device__ __forceinline__ static void hide_masked_keys(BlockRows<kRows> rows, int tile, Scores& scores) {
    const unsigned thread = late_thread_index();
    const int first_key = rows.unit.key_tiles.keys(tile).begin + Scores::first_column(thread);
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const core::KeySet visible = rows.params.problem.mask.visible(rows.unit.request.sequence, rows.query(Scores::row(thread, i)));
#pragma unroll
      for (int k = 0; k < Scores::kPerRow; ++k) {
        if (!visible.contains(first_key + Scores::column_offset(k))) scores.at(i, k) = -core::kInf;
      }
    }
  }

  __device__ __forceinline__ void publish(Scores& weights, const core::Softmax (&states)[Scores::kRows], int stage,
                                          bool ends_result) {
#pragma unroll
    for (int index = 0; index < Scores::kRows * Scores::kPerRow / 8; ++index) {
      const auto pair = [&](int j) { return pack_pair<Element>(weights.values[8 * index + j], weights.values[8 * index + j + 1]); };
      Mainloop::ScoreWarps::store_weights(tiles_[stage], index, make_uint4(pair(0), pair(2), pair(4), pair(6)));
    }
    core::Softmax published[Scores::kRows];
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) published[i] = states[i];
    if (ends_result) {
#pragma unroll
      for (core::Softmax& state : published) state.mass = Scores::reduce_row(state.mass, kSum);
    }
    core::Softmax* own = states_[stage][warp_in_group() % Scores::kWarpsPerRow] + Scores::row(threadIdx.x, 0);
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      if (Scores::leads_row(threadIdx.x)) own[Scores::row_offset(i)] = published[i];
    }
  }

  __device__ __forceinline__ void sum_values(const MlaParams& params, Feed& feed) {
#pragma unroll 1
    for (int index = 0; index < kConfig.stages; ++index) {
      if (index == params.knobs[4]) cutlass::arch::NamedBarrier::sync(kBlockThreads, 1);
      if (feed.has_more()) feed.load_next(tiles_[index], barriers_[index].loaded);
    }
    TRACE_MARK(5);

    const int warp = warp_index();
    const bool keeps_books = warp == kValueWarps - 1;  // it has the fewest keys to load
    if (keeps_books && blockIdx.x == 0 && team_index() < params.schedule.teams && cute::elect_one_sync()) {
      for (int side = 0; side < 2; ++side) params.partials.leftovers()[2 * team_index() + side] = {};
    }
    Stage stage;
    bool owes_refill = false;
    int held_slots = 0;
    [[maybe_unused]] int m = 8;  // KNOB
    for (int n = 0; !warp_uniform(segments_[n].tiles.empty()); ++n) {
      const core::Segment& segment = segments_[n];
      if (keeps_books) {
        segments_.list_ahead(params, n);
        if (blockIdx.x == 0 && !segment.is_whole() && cute::elect_one_sync()) record_leftover(params, segment, held_slots);
      }
      __syncwarp();
      for (int leaf = warp_uniform(segment.leaves.begin), tile = warp_uniform(segment.tiles.begin); leaf < warp_uniform(segment.leaves.end);) {
        leaf += warp_uniform(leaves_at_once(params, segment));
        Accumulator<Mainloop, kRows> output;
        for (const int end = tile_after(segment, leaf); tile < end; ++tile, stage.advance()) {
          Barriers& barriers = barriers_[stage.index];
          barriers.weighed.wait(stage.phase);
          if (!Mainloop::kTensorBound) TRACE_MARK(m);
          output.rescale(states_[stage.index][0]);
          if (tile + 1 == end) [[unlikely]] {
            output.take_masses(states_[stage.index]);
          }
          if constexpr (Mainloop::kTensorBound) barriers.turn.wait(stage.phase);
          if (!Mainloop::kTensorBound) TRACE_MARK(m + 2);
          Mainloop::start_values(tiles_[stage.index], warp / kWarpgroupWarps, output.sums);
          // These warps have no other idle time, and by now the previous stage has drained.
          if (Mainloop::kTensorBound && owes_refill) refill(params, feed, stage.previous(), stage.phase ^ (stage.index == 0));
          await_products(output.sums.values);
          if (!Mainloop::kTensorBound) TRACE_MARK(m + 3);
          m += 4;  // KNOB
          owes_refill = feed.has_more();
          if (!owes_refill) continue;
          release(barriers);
          if constexpr (!Mainloop::kTensorBound) refill(params, feed, stage.index, stage.phase);
        }
        output.retire(params, segment, leaf, held_slots);
      }
    }
  }

  __device__ __forceinline__ static void release(Barriers& barriers) {
    __syncwarp();
    if (!cute::elect_one_sync()) return;
    if constexpr (kConfig.cluster == 1) {
      barriers.drained.arrive();
    } else {
#pragma unroll
      for (int block = 0; block < kConfig.cluster; ++block) barriers.drained.arrive(block);
    }
  }

  __device__ __forceinline__ void refill(const MlaParams& params, Feed& feed, int stage, unsigned phase) {
    barriers_[stage].drained.wait(phase);
    feed.load_next(tiles_[stage], barriers_[stage].loaded);
  }

  typename Mainloop::Tile tiles_[kConfig.stages];
  union {
    SegmentList::Scratch scratch_;
    typename Mainloop::Storage storage_;
  };
  core::Softmax states_[kConfig.stages][Scores::kWarpsPerRow][kRows];
  Barriers barriers_[kConfig.stages];
  SegmentList segments_;
};

// The object is the block's shared memory.
template <class Config, class Element, int kLatent>
__global__ void __maxnreg__(Config::kValue.rows == 64 ? 168 : Config::kValue.rows == 32 ? R32 : R16) hopper_mla(const __grid_constant__ MlaParams params) {
  extern __shared__ __align__(1024) std::byte shared[];
  reinterpret_cast<HopperMla<Config, Element, kLatent>*>(shared)->run(params);
}

template <class Config, class Element, int kLatent>
void launch_instance(const MlaParams& params, const core::Launch& launch) {
  static_assert(sizeof(HopperMla<Config, Element, kLatent>) <= 227 * 1024, "a Hopper block's shared memory");
  constexpr auto kKernel = hopper_mla<Config, Element, kLatent>;
  const Grid grid{.blocks = dim3(params.schedule.unit_rows / Config::kValue.rows, params.grid_teams),
                  .threads = kBlockThreads,
                  .shared_bytes = sizeof(HopperMla<Config, Element, kLatent>),
                  .cluster = Config::kValue.cluster,
 .starts_early = true};
  allow_shared_memory<kKernel>(grid.shared_bytes, launch.device.index);
  gpu::launch(kKernel, grid, launch.stream, params);
}

template <class Config>
void launch_mla(const MlaParams& params, const core::Launch& launch) {
  const core::PagedCache& cache = params.problem.cache;
  [[maybe_unused]] const bool is_wide = cache.latent.width == 512;
#ifdef ONE_INSTANCE  // KNOB
  return launch_instance<Config, __nv_bfloat16, 512>(params, launch);  // KNOB
#else  // KNOB
  if (cache.dtype == core::Dtype::kBfloat16) {
    (is_wide ? launch_instance<Config, __nv_bfloat16, 512> : launch_instance<Config, __nv_bfloat16, 256>)(params, launch);
  } else {
    (is_wide ? launch_instance<Config, __half, 512> : launch_instance<Config, __half, 256>)(params, launch);
  }
#endif  // KNOB
}

}  // namespace latentia::gpu
