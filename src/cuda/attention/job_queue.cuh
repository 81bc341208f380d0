// Hands out whole jobs, the longest first, to whichever block is free.
#pragma once

#include "cuda/attention/traits.cuh"

namespace latentia::gpu {

template <class Traits>
class JobQueue {
 public:
  struct Storage {};

  // Where jobs are short and their order is fixed, the lanes work out several at once.
  static constexpr int kJobsAtOnce = Traits::kHasShortJobs ? 8 : 1;

  __device__ __forceinline__ JobQueue(const AttentionParams& params, Storage& /*storage*/) : params_(params) {}

  // Whether the first job can be found before the dependency wait.
  __device__ __forceinline__ bool can_start_early() const {
    const core::AttentionProblem& problem = params_.problem;
    return !problem.q_offsets && !problem.kv_offsets && !problem.kv_lengths && !problem.kv_starts;
  }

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
    const Run run =
        problem.q_offsets ? find_request() : Run{0, index_ + ahead * gridDim.x, blocks_of(problem.max_q_len)};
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
  // Requests with equally many queries, and a job's place among theirs.
  struct Run {
    int first_request;
    unsigned index;
    int blocks;
  };

  __device__ __forceinline__ int blocks_of(int queries) const {
    const core::Divisor& job_tokens = params_.order.job_tokens;
    return job_tokens.quotient(queries + job_tokens.value() - 1);
  }

  // The warp tries 32 requests at a time. Jobs are taken in order, so it never goes back.
  __device__ __forceinline__ Run find_request() {
#pragma unroll 1
    for (; first_request_ < params_.problem.batch; first_request_ += kWarpSize) {
      const int index = first_request_ + lane_index();
      const bool exists = index < params_.problem.batch;
      const int blocks = exists ? blocks_of(ProblemView<Traits>{params_}.request(index).sequence.queries) : 0;
      const unsigned jobs = blocks * params_.order.packs.value();
      const unsigned end = jobs_before_ + sum_up_to_lane(jobs);
      if (const int lane = __popc(__ballot_sync(kAllLanes, end <= index_)); lane < kWarpSize) {
        return {first_request_ + lane, index_ - __shfl_sync(kAllLanes, end - jobs, lane),
                __shfl_sync(kAllLanes, blocks, lane)};
      }
      jobs_before_ = __shfl_sync(kAllLanes, end, kWarpSize - 1);
    }
    return {};
  }

  __device__ __forceinline__ static unsigned sum_up_to_lane(unsigned value) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const unsigned earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value += earlier;
    }
    return value;
  }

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
  int first_request_ = 0;
  unsigned jobs_before_ = 0;  // that request
};

}  // namespace latentia::gpu
