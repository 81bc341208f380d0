// Hands out whole jobs, the longest first, to whichever block is free.
#pragma once

#include "cuda/attention/job_runs.cuh"

namespace latentia::gpu {

template <class Traits>
class JobQueue {
 public:
  struct Storage {};

  // Where jobs are short and their order is fixed, the lanes work out several at once.
  static constexpr int kJobsAtOnce = Traits::kHasShortJobs ? 8 : 1;

  __device__ __forceinline__ JobQueue(const AttentionParams& params, Storage& /*storage*/)
      : params_(params), runs_(params) {}

  // Whether the first job can be found before the dependency wait.
  __device__ __forceinline__ bool can_start_early() const { return !has_lengths(params_.problem); }

  __device__ __forceinline__ static void rewind() {}
  __device__ __forceinline__ static bool is_outdated() { return false; }
  __device__ __forceinline__ static void open_books() {}
  __device__ __forceinline__ static void record(const core::Job& /*job*/) {}

  __device__ __forceinline__ void advance() {
    unsigned next = index_;
    if (params_.order.taken && lane_index() == 0) next = atomicAdd(params_.order.taken, 1);
    index_ = warp_uniform(next) + gridDim.x;
  }

  // Writes the current job, which is the block's n-th, in a ring.
  template <int kRing>
  __device__ __forceinline__ void find(core::Job (&ring)[kRing], unsigned n) {
    const JobOrder& order = params_.order;
    const core::AttentionProblem& problem = params_.problem;
    const int count = order.taken || problem.q_offsets ? 1 : kJobsAtOnce;
    if ((n & (count - 1)) != 0) return;
    const int ahead = lane_index() % kJobsAtOnce;
    const JobRun run = runs_.find(index_ + (problem.q_offsets ? 0 : ahead * gridDim.x));
    const unsigned streams = (problem.q_offsets ? 1 : problem.batch) * order.packs.value();
    if (lane_index() < count) {
      core::Job& place = ring[(n + ahead) % kRing];
      if (run.index < streams * run.blocks) {
        const auto [stream, block] = core::JobPlace::of(run.index, streams, run.blocks, order.section_streams);
        place = job(run.first_request + order.packs.quotient(stream), order.packs.remainder(stream), block);
      } else {
        place.request_index = core::Job::kNone;
      }
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ core::Job job(int index, int pack, int block) const {
    const ProblemView<Traits> view{params_};
    const core::Request request = view.request(index);
    const int job_tokens = params_.order.job_tokens.value();
    const core::Range queries{block * job_tokens, min((block + 1) * job_tokens, request.sequence.queries)};
    core::Job job = view.job(index, request, queries, pack);
    constexpr core::Divisor kBox(core::kBoxKeys);
    job.key_boxes = core::KeyTiles(view.visible_to_any(request.sequence, queries), kBox);
    job.take({0, job.key_boxes.count()}, view.visible_to_all(request.sequence, queries));
    return job;
  }

  const AttentionParams& params_;
  unsigned index_ = blockIdx.x;
  JobRuns<Traits> runs_;
};

}  // namespace latentia::gpu
