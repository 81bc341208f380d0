// Multi-head attention on Hopper: one persistent block a multiprocessor, working through jobs (core/jobs.h).
//
// All warpgroups but the last multiply. Each has 64 of a job's rows.
// The last warpgroup loads. Its warps 0 and 1 take alternate tiles of keys, and 2 and 3 of values. Warp 0 is also the
// scheduler, which asks job_queue.cuh or job_share.cuh for the next job once its tiles of this one are on their way.
//
//   posted    scheduler -> everyone       a job is in the ring
//   finished  everyone -> scheduler       its place can be written again
//   loaded    a loader -> multipliers     a stage holds its tile; keys and values have rings of their own
//   drained   multipliers -> loaders      the stage can be loaded again
//   queries   a warpgroup -> itself       its next job's queries have arrived. It asks for them after a job's last
//                                         scores, once its warps have met at their named barrier
//   turn      a warpgroup -> the next     a named barrier, once a tile (turns.cuh)
//
// Where shared memory has room, results leave by TMA. A warpgroup then meets twice more at its named barrier: when the
// previous job's have been read, and when it has written this one's.
#pragma once

#include "cuda/attention/job_output.cuh"
#include "cuda/attention/job_queue.cuh"
#include "cuda/attention/job_share.cuh"
#include "cuda/attention/tile_loader.cuh"
#include "cuda/attention/tile_softmax.cuh"
#include "cuda/attention/turns.cuh"
#include "cuda/tile/pipeline.cuh"

namespace latentia::gpu {

// The object is the block's shared memory.
template <class Traits>
class HopperAttention {
  static constexpr AttentionConfig kConfig = Traits::kConfig;
  static constexpr int kMultiplyingWarps = kConfig.warpgroups * kWarpgroupWarps;

  using Element = typename Traits::Element;
  using Scores = typename Traits::Scores;
  using Sums = typename Traits::Sums;
  using Softmax = OnlineSoftmax<Scores>;
  using Weights = typename Traits::Weights;
  using Source = std::conditional_t<Traits::kSplitsKeys, JobShare<Traits>, JobQueue<Traits>>;
  using Stage = RingStage<kConfig.stages>;
  using Turn = Turns<kConfig.warpgroups>;
  using NamedBarrier = cutlass::arch::NamedBarrier;

  // A job is finished beside the next one's first scores, which may in turn wait for a third to be posted.
  static constexpr int kJobRing = 16;
  static_assert(kConfig.stages >= 2 && kJobRing >= Source::kJobsAtOnce + 2);

  struct Barriers {
    cutlass::arch::ClusterTransactionBarrier loaded;
    cutlass::arch::ClusterBarrier drained;
  };

 public:
  __device__ __forceinline__ void run(const AttentionParams& params) {
    cudaTriggerProgrammaticLaunchCompletion();
    set_up(params);
    Source source(params, source_storage_);
    find_first_job(params, source);
    if (warp_index() < kMultiplyingWarps) {
      trade_registers<kConfig.registers_at_launch(), kConfig.registers>();
      warp_uniform_shared(this)->multiply(params);
    } else {
      trade_registers<kConfig.registers_at_launch(), kConfig.loader_registers>();
      if (warp_index() < kMultiplyingWarps + 2) {
        load<false>(params, source, keys_, key_barriers_);
      } else {
        load<true>(params, source, values_, value_barriers_);
      }
    }
  }

 private:
  __device__ __forceinline__ void set_up(const AttentionParams& params) {
    if (threadIdx.x < kJobRing) {
      posted_[threadIdx.x].init(kWarpSize);
      finished_[threadIdx.x].init(kConfig.warps() * kWarpSize);
    }
    if (threadIdx.x < kConfig.warpgroups) queries_loaded_[threadIdx.x].init(1);
    if (threadIdx.x < 2 * kConfig.stages) {
      Barriers& stage = (threadIdx.x % 2 == 0 ? key_barriers_ : value_barriers_)[threadIdx.x / 2];
      stage.loaded.init(1);
      stage.drained.init(kMultiplyingWarps);
    }
    cutlass::arch::fence_barrier_init();
    if (threadIdx.x == kWarpSize) cute::prefetch_tma_descriptor(&params.queries);
    __syncwarp();
  }

  // The job is first found beside the previous kernel, from lengths that may still change, and its first tiles are
  // brought to L2. It is kept only if the lengths read the same after the dependency wait.
  __device__ __forceinline__ void find_first_job(const AttentionParams& params, Source& source) {
    const int loader = warp_index() - kMultiplyingWarps;
    bool is_final = !source.can_start_early();
    if (is_final) cudaGridDependencySynchronize();
#pragma unroll 1
    for (;; is_final = true) {
      source.rewind();
      if (loader == 0) source.find(jobs_, 0);
      __syncthreads();
      if (is_final) return;
      if (loader >= 0 && exists(jobs_[0])) {
        const int column = jobs_[0].columns.begin + loader % 2 * Traits::kTileKeys;
        if (loader == 0) prefetch_queries(params, jobs_[0]);
        if (loader < 2) TileLoader<Traits, false>(params, jobs_[0], column).prefetch();
        if (loader >= 2) TileLoader<Traits, true>(params, jobs_[0], column).prefetch();
      }
      cudaGridDependencySynchronize();
      if (!warp_uniform(__syncthreads_or(source.is_outdated()))) return;
    }
  }

  __device__ __forceinline__ static bool exists(const core::Job& job) {
    return warp_uniform(job.request_index) != core::Job::kNone;
  }

  __device__ __forceinline__ const core::Job& job(unsigned n) const { return jobs_[n % kJobRing]; }

  // False if there is no job n.
  __device__ __forceinline__ bool await_job(unsigned n) const {
    posted_[n % kJobRing].wait(n / kJobRing % 2);
    return exists(job(n));
  }

  __device__ __forceinline__ void finish_job(unsigned n) { finished_[n % kJobRing].arrive(); }

  __device__ __forceinline__ void post(const AttentionParams& params, Source& source, unsigned n) {
    if (n == 0) {
      source.open_books();
    } else {
      source.advance();
      const unsigned last = n + Source::kJobsAtOnce - 1;
      if (last >= kJobRing) finished_[last % kJobRing].wait((last / kJobRing - 1) % 2);
      source.find(jobs_, n);
    }
    posted_[n % kJobRing].arrive();
    if (!exists(job(n))) return;
    source.record(job(n));
    if (n > 0) prefetch_queries(params, job(n));
  }

  template <bool kIsValues>
  __device__ __forceinline__ void load(const AttentionParams& params, Source& source, auto& tiles,
                                       Barriers (&barriers)[kConfig.stages]) {
    const bool schedules = !kIsValues && warp_index() == kMultiplyingWarps;
    bool is_own = warp_index() % 2 == 0;
    Stage stage{.phase = 1};  // a barrier that has never completed counts as having completed phase 1
    for (unsigned n = 0;; ++n) {
      if (schedules) post(params, source, n);
      if (!await_job(n)) return;
      core::Range left = warp_uniform(job(n).columns);
      do {
        if (is_own) {
          const TileLoader<Traits, kIsValues> loader(params, job(n), left.begin);
          barriers[stage.index].drained.wait(stage.phase);
          loader.load(tiles[stage.index], barriers[stage.index].loaded);
        }
        is_own = !is_own;
        stage.advance();
        left.begin += Traits::kTileKeys;
      } while (!left.empty());
      finish_job(n);
    }
  }

  __device__ __forceinline__ static int4 query_box(const AttentionParams& params, const core::Job& job, int warpgroup,
                                                   int slab) {
    const int token = job.request.first_token + job.queries.begin + warpgroup * params.packing.tokens;
    return {slab * kSlabColumns, job.heads.begin, token, params.problem.q_offsets ? 0 : job.request_index};
  }

  __device__ __forceinline__ static void prefetch_queries(const AttentionParams& params, const core::Job& job) {
    constexpr int kSlabs = std::extent_v<typename Traits::Queries>;
    if (const int lane = lane_index(); lane < kConfig.warpgroups * kSlabs) {
      prefetch_box(params.queries, query_box(params, job, lane / kSlabs, lane % kSlabs), l2_policy(false));
    }
    __syncwarp();
  }

  __device__ __forceinline__ void request_queries(const AttentionParams& params, const core::Job& job, int warp) {
    constexpr int kSlabs = std::extent_v<typename Traits::Queries>;
    const int warpgroup = warpgroup_of(warp);
    if (warp % kWarpgroupWarps == kWarpgroupWarps - 1 && cute::elect_one_sync()) {
      auto& loaded = queries_loaded_[warpgroup];
      loaded.arrive_and_expect_tx(params.packing.heads.value() * params.packing.tokens * kSlabs * kLineBytes);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int4 at = query_box(params, job, warpgroup, slab);
        cute::SM90_TMA_LOAD_4D::copy(&params.queries, reinterpret_cast<std::uint64_t*>(&loaded), l2_policy(true),
                                     &queries_[warpgroup][slab], at.x, at.y, at.z, at.w);
      }
    }
    __syncwarp();
  }

  // Called once a tile's scores are done.
  __device__ __forceinline__ void leave_keys(const AttentionParams& params, Stage stage, unsigned n, bool ends_job,
                                             int warp) {
    release(key_barriers_[stage.index]);
    if (!ends_job) return;
    NamedBarrier::sync(kWarpgroupSize, warpgroup_of(warp));
    if (await_job(n + 1)) request_queries(params, job(n + 1), warp);
  }

  // Each round computes a tile's scores together with the previous tile's value product, even if that ended another
  // job. The first round has no weights and the last no keys. Those products run on whatever is there, and are not
  // used.
  __device__ __forceinline__ void multiply_in_rounds(const AttentionParams& params, int warp) {
    const int warpgroup = warpgroup_of(warp);
    Sums sums = {};
    Weights weights = {};
    Softmax states;
    Stage stage;
    unsigned n = 0;
    RowChanges changes;
    core::Range left = warp_uniform(job(0).columns);
    core::Range unmasked = warp_uniform(job(0).unmasked);
    int tile = 0;           // of job n; negative in the last round
    int weighed_tile = -1;  // of its own job; negative in the first round

    // A plain round's tile is unmasked, and far from the ends of its job. It is compiled apart, to run without a jump.
    const auto run_round = [&](auto is_plain) {
      const bool has_keys = is_plain || tile >= 0;
      const bool has_weights = is_plain || weighed_tile >= 0;
      const bool follows_job = !is_plain && tile <= 0;
      const bool ends_job = !is_plain && left.end - left.begin <= Traits::kTileKeys;
      if (has_keys && follows_job) {
        if constexpr (Traits::kHasEveryOption) changes = TileLogits<Traits>(params, job(n), 0).row_changes();
        queries_loaded_[warpgroup].wait(n % 2);
      }
      if (has_keys) key_barriers_[stage.index].loaded.wait(stage.phase);
      const Stage previous = stage.previous();
      Scores scores;
      Turn::await(warpgroup);
      multiply_keys(queries_[warpgroup], keys_[stage.index], scores);
      if (has_weights) value_barriers_[previous.index].loaded.wait(previous.phase);
      multiply_values(weights, values_[previous.index], sums, is_plain || weighed_tile > 0);
      Turn::pass(warpgroup);
      cute::warpgroup_wait<1>();
      fence_sums(scores.values);

      TileSoftmax<Traits> softmax(params, job(n), left.begin);
      if (has_keys) leave_keys(params, stage, n, ends_job, warp);
      if (has_keys && !is_plain) softmax.screen(scores, unmasked, changes);
      if (follows_job) [[unlikely]] {
        // What needs no sums runs beside the value product.
        float factor;
        if (has_weights) factor = JobOutput<Traits>(params, job(n - 1)).finish(states);
        if (has_keys) softmax.open(scores, states);
        await_batches(sums.values);
        if (has_weights) {
          release(value_barriers_[previous.index]);
          store(params, job(n - 1), sums, factor, warp);
          finish_job(n - 1);
        }
        if (!has_keys) return false;
        Weigher<Traits>::pack(scores, weights);
      } else {
        await_batches(sums.values);
        release(value_barriers_[previous.index]);
        if (!softmax.weigh_quickly(scores, states, weights)) [[unlikely]] {
          softmax.weigh_carefully(scores, states, weights, sums, false);
        }
      }

      stage.advance();
      weighed_tile = tile++;
      left.begin += Traits::kTileKeys;
      if (ends_job) {
        left = warp_uniform(job(++n).columns);
        unmasked = warp_uniform(job(n).unmasked);
        tile = exists(job(n)) ? 0 : -1;
      }
      return true;
    };
    while (run_round(std::false_type{})) {
      if (Traits::kHasEveryOption || weighed_tile == 0 || tile <= 0 || left.begin < unmasked.begin) continue;
      const int last_column = min(unmasked.end, left.end - 1) - Traits::kTileKeys;
      while (left.begin <= last_column) run_round(std::true_type{});
    }
  }

  // Where most tiles open a job, the steps run one after another. The weights then take the scores' registers, which
  // leaves room for a third warpgroup to fill the gaps.
  __device__ __forceinline__ void multiply_in_steps(const AttentionParams& params, int warp) {
    const int warpgroup = warpgroup_of(warp);
    Stage stage;
    for (unsigned n = 0; exists(job(n)); ++n) {
      Sums sums;
      Softmax states;
      const JobOutput<Traits> output(params, job(n));
      float factor;
      const core::Range columns = warp_uniform(job(n).columns);
      int column = columns.begin;
      queries_loaded_[warpgroup].wait(n % 2);
      do {
        const bool ends_job = columns.end - column <= Traits::kTileKeys;
        Scores scores;
        key_barriers_[stage.index].loaded.wait(stage.phase);
        Turn::await(warpgroup);
        multiply_keys(queries_[warpgroup], keys_[stage.index], scores);
        await_batches(scores.values);
        Turn::pass(warpgroup);
        leave_keys(params, stage, n, ends_job, warp);

        Weights weights;
        TileSoftmax<Traits> softmax(params, job(n), column);
        softmax.screen(scores, warp_uniform(job(n).unmasked), {});
        softmax.weigh_carefully(scores, states, weights, sums, column == columns.begin);

        value_barriers_[stage.index].loaded.wait(stage.phase);
        multiply_values(weights, values_[stage.index], sums, column != columns.begin);
        if (ends_job) factor = output.finish(states);
        await_batches(sums.values);
        release(value_barriers_[stage.index]);
        stage.advance();
        column += Traits::kTileKeys;
      } while (column < columns.end);
      store(params, job(n), sums, factor, warp);
      finish_job(n);
    }
  }

  __device__ __forceinline__ void store(const AttentionParams& params, const core::Job& job, Sums& sums, float factor,
                                        int warp) {
    if constexpr (kConfig.stages_results) {
      // TMA cannot leave out the rows that are not the job's.
      const int warpgroup = warpgroup_of(warp);
      const bool is_whole = job.queries.begin + (warpgroup + 1) * params.packing.tokens <= job.queries.end;
      if (params.has_result_map && __all_sync(kAllLanes, is_whole)) [[likely]] {
        cute::tma_store_wait<0>();
        NamedBarrier::sync(kWarpgroupSize, warpgroup);
        stage_results<Element>(sums, factor, Traits::thread_index(), results_[warpgroup]);
        cutlass::arch::fence_view_async_shared();
        NamedBarrier::sync(kWarpgroupSize, warpgroup);
        if (warp % kWarpgroupWarps == 0 && lane_index() == 0) {
#pragma unroll
          for (int slab = 0; slab < std::extent_v<typename Traits::Results>; ++slab) {
            const int4 at = query_box(params, job, warpgroup, slab);
            cute::SM90_TMA_STORE_4D::copy(&params.results, &results_[warpgroup][slab], at.x, at.y, at.z, at.w);
          }
          cute::tma_store_arrive();
        }
        return __syncwarp();
      }
    }
    JobOutput<Traits>(params, job).store(sums, factor);
  }

  __device__ __forceinline__ void multiply(const AttentionParams& params) {
    const int warp = warp_index();
    if (!exists(job(0))) return;
    request_queries(params, job(0), warp);
    Turn::begin(warpgroup_of(warp));
    if constexpr (Traits::kHasShortJobs) {
      multiply_in_steps(params, warp);
    } else {
      multiply_in_rounds(params, warp);
    }
    if constexpr (kConfig.stages_results) cute::tma_store_wait<0>();
  }

  __device__ __forceinline__ static int warpgroup_of(int warp) {
    return kConfig.warpgroups == 1 ? 0 : warp / kWarpgroupWarps;
  }

  __device__ __forceinline__ static void release(Barriers& barriers) {
    if (cute::elect_one_sync()) barriers.drained.arrive();
    __syncwarp();
  }

  __device__ __forceinline__ static void multiply_keys(const typename Traits::Queries& queries,
                                                       const typename Traits::Keys& keys, Scores& scores) {
    const SharedOperand rows(queries);
    const SharedOperand columns(keys);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < Traits::kWidths.keys / kStepDepth; ++step) {
      Wgmma<Element, Traits::kTileKeys>::multiply(scores.values, rows.slab_step(step, sizeof(queries[0])),
                                                  columns.slab_step(step, sizeof(keys[0])), step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ static void multiply_values(const Weights& weights, const typename Traits::Values& values,
                                                         Sums& sums, bool adds) {
    const SharedOperand columns(values);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < Traits::kTileKeys / kStepDepth; ++step) {
      Wgmma<Element, Traits::kWidths.values, Major::K, Major::MN>::multiply(
          sums.values, weights[step], columns.at(step * sizeof(Slab<kStepDepth>)), adds || step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  typename Traits::Queries queries_[kConfig.warpgroups];
  typename Traits::Keys keys_[kConfig.stages];
  typename Traits::Values values_[kConfig.stages];
  struct Nothing {};
  [[no_unique_address]] std::conditional_t<kConfig.stages_results, typename Traits::Results[kConfig.warpgroups],
                                           Nothing>
      results_;
  core::Job jobs_[kJobRing];
  cutlass::arch::ClusterBarrier posted_[kJobRing];
  cutlass::arch::ClusterBarrier finished_[kJobRing];
  cutlass::arch::ClusterTransactionBarrier queries_loaded_[kConfig.warpgroups];
  Barriers key_barriers_[kConfig.stages];
  Barriers value_barriers_[kConfig.stages];
  typename Source::Storage source_storage_;
};

}  // namespace latentia::gpu
