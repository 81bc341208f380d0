// Multi-head attention by mma.sync: decode on every GPU, and prefill on those without wgmma.
//
// All four warps do the same. Each multiplies 16 rows, and streams keys through a ring of its own with cp.async. The
// host chooses how they divide a job:
//
//   apart    each has a pack of heads to itself
//   joined   they have the same rows, take the steps of keys in turn, and join their sums when the job ends
//   sharing  they have 64 rows, load the steps in turn, and each multiplies by every step
//
// Only warps that share keys meet in the loop: at __syncthreads, once the steps have arrived and once they are read.
// Otherwise the block meets to list its jobs, and twice to end one, when sums pass through the stages last read.
//
// The block starts beside the previous kernel. It finds its jobs from lengths that may still change, and brings their
// first keys to L2. After the dependency wait it asks for those keys at once, reads the lengths and the first page ids
// again meanwhile, and starts over if any differ.
//
// A warp is alone on its scheduler, so every dependent instruction counts in a short call. Hence the few branches.
#pragma once

#include "cuda/attention/mma/feed.cuh"
#include "cuda/attention/mma/output.cuh"
#include "cuda/attention/mma/step_softmax.cuh"
#include "cuda/tile/early_start.cuh"

namespace latentia::gpu::mma_attention {

// The object is the block's shared memory, and the rings follow it.
template <class Traits>
class Block {
  using Scores = typename Traits::Scores;
  using Sums = typename Traits::Sums;

 public:
  __device__ __forceinline__ void run(const Params& params) {
    let_next_kernel_start();
    const Seat seat(params);
    Output<Traits> output(params, seat, output_storage_);
    bool is_early = true;
#pragma unroll 1
    for (bool from_start = true;;) {
      jobs_.fill(params, seat, from_start);
      Feed<Traits> feed(params, seat, jobs_);
      Queries<Traits> queries;
      const bool has_jobs = warp_uniform(jobs_[0].keys.number != Job::kNone);
      const bool is_last = jobs_.is_last();
      const bool is_outdated = start(params, seat, feed, queries, output, is_early);
      is_early = false;
      if (warp_uniform(__syncthreads_or(is_outdated))) continue;
      if (has_jobs) run_jobs(params, seat, feed, queries, output);
      if (is_last) break;
      from_start = false;
      __syncthreads();
    }
    output.close();
  }

 private:
  __device__ __forceinline__ Stage<Traits>& stage_of(const Seat& seat, int stage) {
    static_assert(sizeof(Stage<Traits>) == Traits::kStageBytes + kTableBytes);
    return reinterpret_cast<Stage<Traits>*>(reinterpret_cast<std::byte*>(this) +
                                            kBookBytes)[stage * kWarps + seat.warp];
  }

  // Those that read the warp's stage.
  __device__ __forceinline__ static void meet_sharers(const Params& params) {
    if (params.shares_keys) __syncthreads();
    __syncwarp();
  }

  // Asks for a list's first queries and fills the ring. Whatever can be worked out before the dependency wait is.
  // True if this thread then sees that the list is outdated.
  __device__ __forceinline__ bool start(const Params& params, const Seat& seat, Feed<Traits>& feed,
                                        Queries<Traits>& queries, const Output<Traits>& output, bool is_early) {
    // Each stage's first step, and then each one's second.
    constexpr int kSteps = 2 * kMostStages;
    const auto has_stage = [&](int step) { return step % kMostStages < Traits::stages(params); };
    typename Feed<Traits>::Source sources[kSteps] = {};
    int2 indices[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (has_stage(step)) sources[step] = feed.next();
      indices[step] = sources[step].index.read();
    }
    const auto rows = queries.rows_of(params, seat, jobs_[0].rows);
    const auto check = jobs_.check(params);
    const std::byte* own_sink_logit = output.own_sink_logit();
    if (is_early) queries.prefetch(rows);
    if (Traits::kHasSinkLogits && params.problem.results.sinks.data) prefetch_line(own_sink_logit);
    cutlass::arch::cp_async_wait<0>();  // for what an outdated list asked for
    __syncwarp();
    bool exists[kMostStages] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (!has_stage(step)) continue;
      const Lookup lookup = sources[step].with(indices[step]);
      Stage<Traits>& stage = stage_of(seat, step % kMostStages);
      if (is_early && step < params.prefetched_steps) feed.prefetch(feed.addresses_of(lookup));
      if (step < kMostStages) {
        exists[step] = feed.resolve(lookup, stage);
      } else {
        stage.lookups[lane_index()] = lookup;
      }
      sources[step].index.halves = indices[step];
    }
    __syncwarp();

    wait_for_previous_kernel();
    // Loads return in order, so these go before the copies.
    queries.request(rows);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) indices[step] = sources[step].index.read();
    const int2 first_key = check.start.read();
    const int2 length = check.length.read();
    const std::uint32_t sink_logit = output.read_sink_logit(own_sink_logit);
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kMostStages; ++step) {
      if (has_stage(step)) feed.request(stage_of(seat, step), exists[step]);
    }

    output.keep_sink_logit(sink_logit);
    bool is_outdated = false;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) is_outdated |= sources[step].index.differs(indices[step]);
    if (is_early & (check.is_partial | check.start.differs(first_key) | check.length.differs(length))) {
      is_outdated |= jobs_.is_outdated(params, check.unit);
    }
    return is_early & is_outdated;
  }

  __device__ __forceinline__ void run_jobs(const Params& params, const Seat& seat, Feed<Traits>& feed,
                                           Queries<Traits>& queries, Output<Traits>& output) {
    int stage_index = 0;
    int n = 0;
    int tile = warp_uniform(jobs_[0].segment.tiles.begin);
#pragma unroll 1
    for (bool opens_job = true;;) {
      const Job& job = jobs_[n];
      const Job::Steps steps = job.steps;
      const core::Range unmasked = warp_uniform(steps.unmasked);
      const int end_tile = warp_uniform(min(tile + steps.leaf_tiles, steps.end_tile));
      if (opens_job) output.open(job);
      queries.receive(params, seat, job, stage_of(seat, 0).rows);
      Sums sums = {};
      OnlineSoftmax<Scores> states;
      Stage<Traits>* stage;
      bool refills;
#pragma unroll 1
      for (bool is_first = true;;) {
        stage = &stage_of(seat, stage_index);
        stage_index = Traits::stages(params) == 1 ? 0 : (stage_index + 1) % kMostStages;
        feed.await_step();
        meet_sharers(params);
        // The feed's arithmetic fills the gaps between the first product's instructions.
        const Lookup lookup = stage->lookups[lane_index()];
        const auto source = feed.next();
        Scores scores = queries.multiply(stage->rows);
        refills = feed.resolve(lookup, *stage);
        feed.look_up(source, *stage);
        // A warp that shares keys goes on from its own step through the others'.
#pragma unroll 1
        for (int way = seat.way;;) {
          const int column = ((tile << params.ways_log2) + way) * Traits::kStepKeys;
          const bool is_masked = !unmasked.covers({column, column + Traits::kStepKeys});
          StepSoftmax<Traits>(params, seat, job, column).weigh(scores, queries, states, sums, is_masked, is_first);
          add_weighted_values<Traits>(scores, stage[way - seat.way].rows, sums);
          is_first = false;
          way = (way + 1) % kWarps;
          if (!params.shares_keys | way == seat.way) break;
          scores = queries.multiply(stage[way - seat.way].rows);
        }
        meet_sharers(params);
        if (++tile == end_tile) break;
        feed.request(*stage, refills);
      }

      const Job::Ending ending = job.ending;
      const int rows = core::clamped(warp_uniform(ending.rows) - seat.first_row, 0, kRows);
      opens_job = warp_uniform(tile == job.steps.end_tile);
      const bool is_final = opens_job & warp_uniform(ending.is_whole);
      const bool ends_list = opens_job & warp_uniform(ending.is_last);
      output.hand_over(rows, sums, states, ending.is_valid & !feed.met_bad_page(n), stage->rows);
      n += opens_job;
      __syncthreads();
      queries = {};  // or the old ones would keep their registers through the loop
      if (!ends_list) queries.request(queries.rows_of(params, seat, jobs_[n].rows));
      output.retire(job, rows, tile, is_final, stage->rows);
      if (ends_list) return;
      if (opens_job) tile = 0;
      __syncthreads();
      feed.request(*stage, refills);
    }
  }

  typename Output<Traits>::Storage output_storage_;
  JobList<Traits> jobs_;
};

}  // namespace latentia::gpu::mma_attention
