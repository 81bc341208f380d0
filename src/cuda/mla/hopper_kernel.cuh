// Dense MLA on Hopper: one persistent block a multiprocessor, around the mainloop of few_rows.cuh or many_rows.cuh.
//
// Warps 0-7, the value warps, are two warpgroups with half of the output's channels each. They also load the keys.
// Warps 8-11, the score warps, multiply queries by keys and turn the scores into weights.
//
// Key tiles pass through a ring of stages, each with four mbarriers that complete in this order:
//
//   loaded    value warps -> score warps   the keys have arrived
//   weighed   score warps -> value warps   the weights are in the tile's rotary slab, which is no longer needed, and
//                                          the rows' softmax states are in states_
//   turn      score warps -> value warps   the next tile's scores are all issued, so the value product will run
//                                          beside their softmax instead of delaying them (tensor-bound mainloops only)
//   drained   value warps -> value warps   of the whole cluster: the stage can be loaded again
//
// At the start, kQueriesRequestedBarrier holds back all key tiles but the first, or the queries would queue behind
// them. Nobody arrives on `drained` unless another load follows, so no block is signalled after it has exited.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/mla/few_rows.cuh"
#include "cuda/mla/head_start.cuh"
#include "cuda/mla/key_feed.cuh"
#include "cuda/mla/many_rows.cuh"
#include "cuda/mla/stack.cuh"
#include "cuda/tile/online_softmax.cuh"

namespace latentia::gpu {

template <class Config, class Element, int kLatent>
class HopperMla {
  static constexpr MlaConfig kConfig = Config::kValue;
  static constexpr int kRows = kConfig.rows;
  using Mainloop = std::conditional_t<kConfig.has_few_rows(), FewRows<Element, kLatent, kRows>,
                                      ManyRows<Element, kLatent, kConfig.tile_keys>>;
  using Scores = typename Mainloop::Scores;
  using Rows = BlockRows<kRows>;
  using Feed = KeyFeed<Config>;
  // Whether the first tile is requested before find_work has checked it. That pays where calls are short, and a
  // cluster could not take it back.
  static constexpr bool kLoadsUnchecked = !Mainloop::kTensorBound;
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
    cudaTriggerProgrammaticLaunchCompletion();
    if (warp_index() == kBlockWarps - 2) prefetch_noted_start(params);
    set_up(params);
    Feed feed(params, segments_);
    find_work(params, feed);
    if constexpr (kConfig.cluster > 1) cute::cluster_wait();  // the other block's barriers are ready
    if (threadIdx.x == kValueThreads - 1 && blockIdx.x == 0) open_books(params);
    __syncwarp();
    if (warp_index() < kValueWarps) {
      if constexpr (Mainloop::kTensorBound) cutlass::arch::warpgroup_reg_dealloc<Mainloop::kValueRegisters>();
      sum_values(params, feed);
    } else {
      if constexpr (Mainloop::kTensorBound) cutlass::arch::warpgroup_reg_alloc<Mainloop::kScoreRegisters>();
      weigh_keys(params);
    }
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

  // The work is first found beside the previous kernel, from lengths and pages that may still change.
  // It is kept only if they read the same after the dependency wait.
  __device__ __forceinline__ void find_work(const MlaParams& params, Feed& feed) {
    const int warp = warp_index();
    bool is_final = !SegmentList::keeps_requests(params);
    if (is_final) cudaGridDependencySynchronize();
#pragma unroll 1
    for (;; is_final = true) {
      segments_.find_cuts(params, scratch_);
      if (warp == kValueWarps) segments_.list_first(params, scratch_);
      __syncthreads();
      feed.rewind();
      typename Feed::Recheck page;
      if (!is_final) {
        if (warp >= kValueWarps && feed.has_more()) {
          const Rows rows{params, segments_[0].unit};
          rows.template prefetch_queries<kWarpgroupWarps>(threadIdx.x - kValueThreads);
        }
        cudaGridDependencySynchronize();
        page = feed.recheck();
      }
      const bool loads = kLoadsUnchecked && feed.has_more();
      if (loads && warp < kValueWarps) feed.load_next(tiles_[0], barriers_[0].loaded);
      if (is_final) return;
      const bool is_outdated = (page.then != page.now) | SegmentList::is_outdated(params, scratch_);
      if (!warp_uniform(__syncthreads_or(is_outdated))) return;
      if (loads) take_back_first_load();
    }
  }

  __device__ __forceinline__ void take_back_first_load() {
    auto& loaded = barriers_[0].loaded;
    loaded.wait(0);
    __syncthreads();
    if (threadIdx.x == 0) {
      cutlass::arch::ClusterBarrier::invalidate(reinterpret_cast<std::uint64_t*>(&loaded));
      loaded.init(Mainloop::Tile::kGroups);
    }
    cutlass::arch::fence_view_async_shared();
  }

  // Called by one thread of the team.
  __device__ __forceinline__ void open_books(const MlaParams& params) const {
    if (team_index() >= params.schedule.teams) return;
    for (int side = 0; side < 2; ++side) params.partials.leftovers()[2 * team_index() + side] = {};
    note_start(params, segments_[0]);
  }

  __device__ __forceinline__ void weigh_keys(const MlaParams& params) {
    typename Mainloop::ScoreWarps warps(storage_);
    Stage stage;
    const auto admit_keys = [] { cutlass::arch::NamedBarrier::arrive(kBlockThreads, kQueriesRequestedBarrier); };
    if (!segments_.has(0)) admit_keys();
    for (int n = 0; segments_.has(n); ++n) {
      const core::Segment& segment = segments_[n];
      warps.load_queries({params, segment.unit}, [&] {
        if (n == 0) admit_keys();
      });
      const core::Range unmasked = warp_uniform(segment.unit.unmasked_tiles);
      for (ResultWalk walk(segment); walk.begin_result(params);) {
        core::Softmax states[Scores::kRows];
        // When the next tile is already there, a tile's weights are handed over from within the next one's product.
        bool hands_over_late = false;
        for (; walk.has_tile(); ++walk.tile) {
          if (!hands_over_late) barriers_[stage.index].loaded.wait(stage.phase);
          const bool is_masked = !unmasked.contains(walk.tile);
          if (is_masked || !params.keys.all_boxes) [[unlikely]] {
            cutlass::arch::fence_view_async_shared();  // only such tiles have keys that came by cp.async
          }

          Scores scores;
          warps.multiply(
              tiles_[stage.index], scores, [&] { announce_weights(hands_over_late, stage.previous(), states); },
              [&] {
                if (hands_over_late) barriers_[stage.previous()].turn.arrive();
              });
          warps.finish_with_keys();
          if (is_masked) [[unlikely]] {
            hide_masked_keys({params, segment.unit}, walk.tile, scores);
          }
          softmax_step<Mainloop::kHeadroom>(scores, params.problem.scale * core::kLog2E, states,
                                            [&](auto& peaks) { warps.meet(peaks); });
          const int index = stage.index;
          stage.advance();
          hands_over_late =
              Mainloop::kTensorBound &&
              __all_sync(kAllLanes, barriers_[stage.index].loaded.test_wait(stage.phase) & !walk.is_last_tile());
          store_weights(scores, tiles_[index]);
          if (!hands_over_late) [[unlikely]] {
            if (walk.is_last_tile()) {
#pragma unroll
              for (core::Softmax& state : states) state.mass = Scores::reduce_row(state.mass, kSum);
            }
            announce_weights(true, index, states);
            if constexpr (Mainloop::kTensorBound) barriers_[index].turn.arrive();
          }
        }
      }
    }
  }

  __device__ __forceinline__ static void hide_masked_keys(Rows rows, int tile, Scores& scores) {
    const unsigned thread = late_thread_index();
    const int first_key = rows.unit.key_tiles.keys(tile).begin + Scores::first_column(thread);
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const core::KeySet visible =
          rows.params.problem.mask.visible(rows.unit.request.sequence, rows.query(Scores::row(thread, i)));
#pragma unroll
      for (int k = 0; k < Scores::kPerRow; ++k) {
        if (!visible.contains(first_key + Scores::column_offset(k))) scores.at(i, k) = -core::kInf;
      }
    }
  }

  __device__ __forceinline__ static void store_weights(const Scores& weights, typename Mainloop::Tile& tile) {
#pragma unroll
    for (int index = 0; index < Scores::kRows * Scores::kPerRow / 8; ++index) {
      const auto pair = [&](int j) {
        return pack_pair<Element>(weights.values[8 * index + j], weights.values[8 * index + j + 1]);
      };
      Mainloop::ScoreWarps::store_weights(tile, index, make_uint4(pair(0), pair(2), pair(4), pair(6)));
    }
  }

  // Predicated rather than branched around, because it runs between two wgmmas.
  __device__ __forceinline__ void announce_weights(bool is_due, int stage,
                                                   const core::Softmax (&states)[Scores::kRows]) {
    core::Softmax* own = states_[stage][warp_in_group() % Scores::kWarpsPerRow] + Scores::row(threadIdx.x, 0);
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      if (is_due && Scores::leads_row(threadIdx.x)) own[Scores::row_offset(i)] = states[i];
    }
    cutlass::arch::fence_view_async_shared();
    if (is_due) barriers_[stage].weighed.arrive();
  }

  __device__ __forceinline__ void sum_values(const MlaParams& params, Feed& feed) {
#pragma unroll 1
    for (int index = kLoadsUnchecked ? 1 : 0; index < kConfig.stages; ++index) {
      if (index == 1) cutlass::arch::NamedBarrier::sync(kBlockThreads, kQueriesRequestedBarrier);
      if (feed.has_more()) feed.load_next(tiles_[index], barriers_[index].loaded);
    }

    const int warp = warp_index();
    const bool keeps_books = warp == kValueWarps - 1;  // with 48-key tiles it has no keys to load
    Stage stage;
    Stack<Mainloop, kRows> stack;
    for (int n = 0; segments_.has(n); ++n) {
      const core::Segment& segment = segments_[n];
      if (keeps_books) {
        segments_.list_ahead(params, n);
        if (blockIdx.x == 0 && !segment.is_whole() && cute::elect_one_sync()) {
          record_leftover(params, segment, stack.slots);
        }
      }
      __syncwarp();
      for (ResultWalk walk(segment); walk.begin_result(params);) {
        Accumulator<Mainloop, kRows> output;
        for (; walk.has_tile(); ++walk.tile, stage.advance()) {
          Barriers& barriers = barriers_[stage.index];
          barriers.weighed.wait(stage.phase);
          output.rescale(states_[stage.index][0]);
          if (walk.is_last_tile()) [[unlikely]] {
            output.take_masses(states_[stage.index]);
          }
          if constexpr (Mainloop::kTensorBound) barriers.turn.wait(stage.phase);
          Mainloop::add_values(tiles_[stage.index], warp / kWarpgroupWarps, output.sums);
          if (feed.has_more()) refill(feed, stage);
        }
        stack.retire(output, params, segment, walk.end_leaf);
      }
    }
  }

  __device__ __forceinline__ void refill(Feed& feed, Stage stage) {
    Barriers& barriers = barriers_[stage.index];
    __syncwarp();
    if (cute::elect_one_sync()) {
      if constexpr (kConfig.cluster == 1) {
        barriers.drained.arrive();
      } else {
#pragma unroll
        for (int block = 0; block < kConfig.cluster; ++block) barriers.drained.arrive(block);
      }
    }
    barriers.drained.wait(stage.phase);
    feed.load_next(tiles_[stage.index], barriers.loaded);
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

}  // namespace latentia::gpu
