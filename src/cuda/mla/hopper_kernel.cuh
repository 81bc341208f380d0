// MLA on Hopper: one persistent block a multiprocessor. The feed (page_feed.cuh or list_feed.cuh) decides which keys
// are read, and the mainloop (few_rows.cuh, many_rows.cuh, fp8_rows.cuh or coded_rows.cuh) how they are multiplied.
//
// Warps 0-7, the value warps, are two warpgroups with half of the output's channels each.
// Warps 8-11, the score warps, multiply queries by keys and turn the scores into weights.
// Warps 12-15 are the loaders. Where a configuration has none, the value warps load the keys.
//
// Key tiles pass through a ring of stages, each with four mbarriers that complete in this order:
//
//   loaded    loaders -> score warps       the keys have arrived, and the feed's marks for them
//   weighed   score warps -> value warps   the weights are in the tile, mostly in place of its rotary values, and the
//                                          rows' softmax states are in states_
//   turn      score warps -> value warps   the next tile's scores are nearly all issued, so the value product will run
//                                          beside their softmax instead of delaying them (if the mainloop takes turns)
//   drained   value warps -> loaders       of the whole cluster: the stage can be loaded again
//
// With pages, or where value warps load, kQueriesRequestedBarrier holds back all key tiles but the first at the start,
// or the queries would queue behind them. In a cluster nobody arrives on `drained` unless another load follows, so no
// block is signalled after it exits.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/mla/share.cuh"
#include "cuda/mla/stack.cuh"
#include "cuda/tile/key_tile.cuh"
#include "cuda/tile/online_softmax.cuh"
#include "cuda/tile/pipeline.cuh"

namespace latentia::gpu {

template <class Config, class Feed, class Mainloop>
class HopperMla {
  static constexpr MlaConfig kConfig = Config::kValue;
  using Params = typename Feed::Params;
  using Rows = typename Feed::Rows;
  using Scores = typename Mainloop::Scores;
  using Segments = SegmentList<Config>;
  using Output = Accumulator<Mainloop, Rows>;
  // Whether the first tile is requested before find_work has checked it. That pays where calls are short, and a
  // cluster could not take it back.
  static constexpr bool kLoadsUnchecked = Feed::kRechecks && !Mainloop::kTensorBound;
  static_assert(Mainloop::Tile::kKeys == kConfig.tile_keys);

  static constexpr int kLoadArrivals = kConfig.tile_keys / kConfig.warp_keys() * kWarpArrivals<typename Mainloop::Tile>;

  // Where threads read the keys themselves, each arrives on `drained`. One lane for each value warp would do, but
  // compute-sanitizer then reports the other lanes' reads as racing with the next bulk copy.
  static constexpr bool kEveryReaderDrains = Mainloop::Tile::kIsDecoded;
  static constexpr int kDrainArrivals = kEveryReaderDrains ? kValueThreads : kValueWarps * kConfig.cluster;

  // Whether the sums are off by a factor until they retire.
  static constexpr bool kHasGains = requires { Mainloop::kLift; };

  static constexpr bool kHoldsKeysBack = Feed::kRechecks || !kConfig.has_loaders();
  static constexpr int kHoldingThreads = kWarpgroupSize + kConfig.loading_warps() * kWarpSize;

  struct Barriers {
    cutlass::arch::ClusterTransactionBarrier loaded;
    cutlass::arch::ClusterBarrier weighed;
    cutlass::arch::ClusterBarrier turn;
    cutlass::arch::ClusterBarrier drained;
  };

  using Stage = RingStage<kConfig.stages>;

 public:
  __device__ __forceinline__ void run(const Params& params) {
    cudaTriggerProgrammaticLaunchCompletion();
    Feed::warm_up(params);
    set_up();
    Feed feed(params, segments_);
    find_work(params, feed);
    if constexpr (kConfig.cluster > 1) cute::cluster_wait();  // the other block's barriers are ready
    if (warp_index() < kValueWarps) {
      trade_registers<kConfig.registers.each, kConfig.registers.value>();
      sum_values(params, feed);
    } else if (!kConfig.has_loaders() || warp_index() < kFirstLoaderWarp) {
      trade_registers<kConfig.registers.each, kConfig.registers.score>();
      weigh_keys(params);
    } else if constexpr (kConfig.has_loaders()) {
      trade_registers<kConfig.registers.each, kConfig.registers.loader>();
      load_keys(feed);
    }
  }

 private:
  __device__ __forceinline__ void set_up() {
    if (warp_index() == kConfig.warps() - 1) {
      if (lane_index() < kConfig.stages) {
        Barriers& stage = barriers_[lane_index()];
        stage.loaded.init(kLoadArrivals);
        stage.weighed.init(kWarpgroupSize);
        stage.turn.init(kWarpgroupSize);
        stage.drained.init(kDrainArrivals);
      }
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    if constexpr (kConfig.cluster > 1) cute::cluster_arrive_relaxed();
  }

  // The work is first found beside the previous kernel, from lengths and pages that may still change. It is kept only
  // if they read the same after the dependency wait. Work that depends on neither leaves that wait to each role.
  __device__ __forceinline__ void find_work(const Params& params, Feed& feed) {
    const int warp = warp_index();
    bool is_final = !Segments::can_start_early(params);
    if (is_final) cudaGridDependencySynchronize();
#pragma unroll 1
    for (;; is_final = true) {
      segments_.list_first(params, scratch_);
      __syncthreads();
      feed.rewind();
      bool has_stale_pages = false;
      if (!is_final) {
        if (warp / kWarpgroupWarps == kValueWarps / kWarpgroupWarps && feed.has_more()) {
          const Rows rows{params, segments_[0].unit};
          rows.template prefetch_queries<kWarpgroupWarps>(threadIdx.x - kValueThreads);
        }
        feed.prefetch_first_keys();
        if (Segments::has_equal_units(params)) return;
        cudaGridDependencySynchronize();
      }
      const bool loads = kLoadsUnchecked && feed.has_more();
      if constexpr (Feed::kRechecks) {
        const auto page = is_final ? typename Feed::Recheck{} : feed.recheck();
        if (loads && loader_index<Config>() < kConfig.loading_warps()) load(feed, 0, [] {});
        has_stale_pages = page.then != page.now;
      }
      if (is_final) return;
      if (!warp_uniform(__syncthreads_or(has_stale_pages | Segments::is_outdated(params, scratch_)))) return;
      if (loads) take_back_first_load();
    }
  }

  // Called by every role before it touches memory.
  __device__ __forceinline__ static void await_inputs() {
    if constexpr (!Feed::kRechecks) cudaGridDependencySynchronize();
  }

  __device__ __forceinline__ void load(Feed& feed, int stage, auto await_room) {
    feed.load_next(tiles_[stage], marks_[stage], barriers_[stage].loaded, await_room);
  }

  __device__ __forceinline__ void take_back_first_load() {
    auto& loaded = barriers_[0].loaded;
    loaded.wait(0);
    __syncthreads();
    if (threadIdx.x == 0) {
      cutlass::arch::ClusterBarrier::invalidate(reinterpret_cast<std::uint64_t*>(&loaded));
      loaded.init(kLoadArrivals);
    }
    cutlass::arch::fence_view_async_shared();
  }

  // Called by one warp of the team.
  __device__ __forceinline__ void open_books(const Params& params, const Feed& feed) const {
    if (team_index() >= params.schedule.teams) return;
    if (cute::elect_one_sync()) clear_leftovers(params.partials);
    __syncwarp();
    feed.leave_note();
  }

  __device__ __forceinline__ void weigh_keys(const Params& params) {
    typename Mainloop::ScoreWarps warps(storage_);
    float scale_log2 = params.problem.scale * core::kLog2E;
    if constexpr (requires { warps.factor(params.problem); }) {
      scale_log2 = warp_uniform(scale_log2 * warps.factor(params.problem));
    }
    Stage stage;
    const auto admit_keys = [] {
      if constexpr (kHoldsKeysBack) cutlass::arch::NamedBarrier::arrive(kHoldingThreads, kQueriesRequestedBarrier);
    };
    await_inputs();
    if (!segments_.has(0)) admit_keys();
    for (int n = 0; segments_.has(n); ++n) {
      const core::Segment& segment = segments_[n];
      const Rows rows{params, segment.unit};
      warps.load_queries(rows, [&] {
        if (n == 0) admit_keys();
      });
      const typename Feed::Screen screen(segment.unit);
      for (ResultWalk walk(segment); walk.begin_result(params);) {
        OnlineSoftmax<Scores> states;
        // When the next tile is already there, a tile's weights are handed over from within the next one's product.
        bool hands_over_late = false;
        for (; walk.has_tile(); ++walk.tile) {
          if (!hands_over_late) barriers_[stage.index].loaded.wait(stage.phase);
          const bool hides_keys = screen.hides_keys(walk.tile, marks_[stage.index]);
          if (Mainloop::Tile::kIsOperand && screen.has_copied_rows(params, hides_keys)) [[unlikely]] {
            cutlass::arch::fence_view_async_shared();
          }

          Scores scores;
          const bool is_done = warps.multiply(
              tiles_[stage.index], scores,
              [&] {
                if constexpr (Mainloop::kTakesTurns) announce_weights(hands_over_late, stage.previous().index, states);
              },
              [&] {
                if (hands_over_late) barriers_[stage.previous().index].turn.arrive();
              });
          // One branch for both, since every jump over rare code stalls the warp.
          float tile_scale = scale_log2;
          if (!is_done | hides_keys) [[unlikely]] {
            if constexpr (Mainloop::kCanFail) {
              if (!is_done) {
                warps.redo(rows, tiles_[stage.index], scores);
                tile_scale = params.problem.scale * core::kLog2E;
              }
            }
            screen.hide(rows, walk.tile, marks_[stage.index], scores);
          }
          states.template weigh<lift()>(scores, tile_scale, Feed::headroom(params), warps);
          const int index = stage.index;
          stage.advance();
          hands_over_late =
              Mainloop::kTakesTurns &&
              __all_sync(kAllLanes, barriers_[stage.index].loaded.test_wait(stage.phase) & !walk.is_last_tile());
          store_weights(scores, tiles_[index]);
          if (!hands_over_late) {
            if (walk.is_last_tile()) store_masses(index, states);
            announce_weights(true, index, states);
            if constexpr (Mainloop::kTakesTurns) barriers_[index].turn.arrive();
          }
        }
      }
    }
  }

  static constexpr int lift() {
    if constexpr (kHasGains) return Mainloop::kLift;
    return 0;
  }

  __device__ __forceinline__ static void store_weights(Scores& weights, typename Mainloop::Tile& tile) {
#pragma unroll
    for (int index = 0; index < Scores::kRows * Scores::kPerRow / 8; ++index) {
      Mainloop::ScoreWarps::store_weights(tile, index, pack_step<typename Mainloop::Element>(weights, index));
    }
  }

  __device__ __forceinline__ void store_masses(int stage, const OnlineSoftmax<Scores>& states) {
    const unsigned thread = late_thread_index();
    float* own = states_[stage].masses[warp_in_group(thread) % Scores::kWarpsPerRow] + Scores::row(thread, 0);
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const float mass = Scores::reduce_row(states.masses[i], kSum);
      if (Scores::leads_row(thread)) own[Scores::row_offset(i)] = mass;
    }
  }

  // Predicated rather than branched around, because it runs between two wgmmas.
  __device__ __forceinline__ void announce_weights(bool is_due, int stage, const OnlineSoftmax<Scores>& states) {
    const bool leads = Scores::leads_states(threadIdx.x) && warp_in_group() % Scores::kWarpsPerRow == 0;
#pragma unroll
    for (int j = 0; j < Scores::kStates; ++j) {
      if (is_due && leads) states_[stage].peaks[Scores::state_row(threadIdx.x, j)] = states.kept_peaks[j];
    }
    cutlass::arch::fence_view_async_shared();
    if (is_due) barriers_[stage].weighed.arrive();
  }

  __device__ __forceinline__ void load_keys(Feed& feed) {
    await_inputs();
    kHoldsKeysBack ? fill_ring(feed) : feed.rewind();
    // A barrier that has never completed counts as having completed phase 1.
    for (Stage stage{.phase = !kHoldsKeysBack}; feed.has_more(); stage.advance()) refill(feed, stage);
    await_copies();  // their arrivals belong to this thread
  }

  // Loads the next tile once the value warps are done with the stage.
  __device__ __forceinline__ void refill(Feed& feed, Stage stage) {
    load(feed, stage.index, [&] { barriers_[stage.index].drained.wait(stage.phase); });
  }

  __device__ __forceinline__ void fill_ring(Feed& feed) {
    if constexpr (!Feed::kRechecks) feed.rewind();
#pragma unroll 1
    for (int index = kLoadsUnchecked ? 1 : 0; index < kConfig.stages; ++index) {
      if (index == 1) cutlass::arch::NamedBarrier::sync(kHoldingThreads, kQueriesRequestedBarrier);
      if (feed.has_more()) load(feed, index, [] {});
    }
  }

  __device__ __forceinline__ void sum_values(const Params& params, Feed& feed) {
    await_inputs();
    const int warp = warp_index();
    const bool keeps_books = warp == kValueWarps - 1;  // with 48-key tiles it has no keys to load
    if (keeps_books && blockIdx.x == 0) open_books(params, feed);
    if constexpr (!kConfig.has_loaders()) fill_ring(feed);

    Stage stage;
    bool is_first_tile = true;
    Stack<Mainloop, Rows> stack;
    for (int n = 0; segments_.has(n); ++n) {
      const core::Segment& segment = segments_[n];
      if (keeps_books) {
        segments_.list_ahead(params, n);
        if (blockIdx.x == 0 && !segment.is_whole() && cute::elect_one_sync()) {
          record_leftover(params.partials, segment, stack.slots);
        }
      }
      __syncwarp();
      for (ResultWalk walk(segment); walk.begin_result(params);) {
        Output output;
        for (; walk.has_tile(); ++walk.tile, stage.advance()) {
          Barriers& barriers = barriers_[stage.index];
          barriers.weighed.wait(stage.phase);
          output.rescale(states_[stage.index]);
          if (walk.is_last_tile()) [[unlikely]] {
            output.take_masses(states_[stage.index]);
          }
          Mainloop::add_values(tiles_[stage.index], warp / kWarpgroupWarps, output.sums, [&] {
            if constexpr (Mainloop::kTakesTurns) barriers.turn.wait(stage.phase);
          });
          if (kConfig.loads_during_product && !is_first_tile && feed.has_more()) refill(feed, stage.previous());
          is_first_tile = false;
          await_batches(output.sums.values);
          if constexpr (kConfig.has_loaders() || kConfig.loads_during_product) {
            release(barriers);
          } else if (feed.has_more()) {
            release(barriers);
            refill(feed, stage);
          }
        }
        if constexpr (kHasGains) output.scale(Mainloop::value_gain(params.problem.cache));
        stack.retire(output, params, segment, walk.end_leaf);
      }
    }
  }

  __device__ __forceinline__ static void release(Barriers& barriers) {
    if constexpr (kEveryReaderDrains) return barriers.drained.arrive();
    __syncwarp();
    if (cute::elect_one_sync()) {
      if constexpr (kConfig.cluster == 1) {
        barriers.drained.arrive();
      } else {
#pragma unroll
        for (int block = 0; block < kConfig.cluster; ++block) barriers.drained.arrive(block);
      }
    }
  }

  typename Mainloop::Tile tiles_[kConfig.stages];
  union {
    typename Segments::Scratch scratch_;
    typename Mainloop::ScoreWarps::Storage storage_;
  };
  SharedStates<Rows::kCount, Scores::kWarpsPerRow> states_[kConfig.stages];
  typename Feed::Marks marks_[kConfig.stages];
  Barriers barriers_[kConfig.stages];
  Segments segments_;
};

}  // namespace latentia::gpu
