// Numbers the jobs of a batch, request by request. A whole warp calls each function.
#pragma once

#include "cuda/attention/traits.cuh"

namespace latentia::gpu {

// Requests with equally many queries, and a job's place among theirs.
struct JobRun {
  int first_request;
  unsigned index;
  int blocks;  // of queries, in each pack
};

template <class Traits>
class JobRuns {
 public:
  __device__ __forceinline__ explicit JobRuns(const AttentionParams& params) : params_(params) {}

  __device__ __forceinline__ unsigned count_jobs() const {
    const core::AttentionProblem& problem = params_.problem;
    if (!problem.q_offsets) return problem.batch * params_.order.packs.value() * blocks_of(problem.max_q_len);
    unsigned blocks = 0;
    for (int index = lane_index(); index < problem.batch; index += kWarpSize) blocks += blocks_in(index);
    return __reduce_add_sync(kAllLanes, blocks) * params_.order.packs.value();
  }

  // In a ragged batch the warp tries 32 requests at a time. Jobs are asked for in order, so it never goes back.
  __device__ __forceinline__ JobRun find(unsigned job) {
    if (!params_.problem.q_offsets) return {0, job, blocks_of(params_.problem.max_q_len)};
#pragma unroll 1
    for (; first_request_ < params_.problem.batch; first_request_ += kWarpSize) {
      const int index = first_request_ + lane_index();
      const int blocks = index < params_.problem.batch ? blocks_in(index) : 0;
      const unsigned jobs = blocks * params_.order.packs.value();
      const unsigned end = jobs_before_ + sum_up_to_lane(jobs);
      if (const int lane = __popc(__ballot_sync(kAllLanes, end <= job)); lane < kWarpSize) {
        return {first_request_ + lane, job - __shfl_sync(kAllLanes, end - jobs, lane),
                __shfl_sync(kAllLanes, blocks, lane)};
      }
      jobs_before_ = __shfl_sync(kAllLanes, end, kWarpSize - 1);
    }
    return {};
  }

 private:
  __device__ __forceinline__ int blocks_of(int queries) const {
    const core::Divisor& job_tokens = params_.order.job_tokens;
    return job_tokens.quotient(queries + job_tokens.value() - 1);
  }

  __device__ __forceinline__ int blocks_in(int request) const {
    return blocks_of(ProblemView<Traits>{params_}.request(request).sequence.queries);
  }

  __device__ __forceinline__ static unsigned sum_up_to_lane(unsigned value) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const unsigned earlier = __shfl_up_sync(kAllLanes, value, distance);
      if (lane_index() >= distance) value += earlier;
    }
    return value;
  }

  const AttentionParams& params_;
  int first_request_ = 0;
  unsigned jobs_before_ = 0;  // that request
};

}  // namespace latentia::gpu
