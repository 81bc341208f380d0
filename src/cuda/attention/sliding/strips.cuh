// How the sliding kernel shares out a call. Each block takes an equal run of steps. A strip is the part of that run
// which lies in one request and one pack of heads.
#pragma once

#include "cuda/attention/job_runs.cuh"

namespace latentia::gpu::sliding {

struct Strip {
  int request_index;
  int first_token;  // of the request
  bool is_valid;
  int pack;
  Walk walk;
  core::Range steps;
};

template <class Traits>
__device__ __forceinline__ bool has_sinks(const AttentionParams& params) {
  return Traits::kHasSinkTokens && params.problem.mask.sink_tokens > 0;
}

// A whole warp calls this.
template <class Traits>
__device__ __forceinline__ void for_each_strip(const AttentionParams& params, auto visit) {
  const core::AttentionProblem& problem = params.problem;
  const core::Divisor& packs = params.order.packs;
  JobRuns<Traits> runs(params);
  const unsigned all = runs.count_jobs();
  const unsigned fewest = all / gridDim.x;
  const unsigned longer_shares = all % gridDim.x;
  unsigned next = blockIdx.x * fewest + min(blockIdx.x, longer_shares);
  const unsigned end = next + fewest + (blockIdx.x < longer_shares);
#pragma unroll 1
  while (next < end) {
    const JobRun run = runs.find(next);
    const int stream = run.index / run.blocks;
    const int first = run.index - stream * run.blocks;
    const int count = min(run.blocks - first, static_cast<int>(end - next));
    const int index = run.first_request + packs.quotient(stream);
    const core::Request request = ProblemView<Traits>{params}.request(index);
    visit(Strip{
        .request_index = index,
        .first_token = request.first_token,
        .is_valid = request.valid,
        .pack = packs.remainder(stream),
        .walk = {problem.mask, request.sequence, params.packing.tokens, params.most_tiles, has_sinks<Traits>(params)},
        .steps = {first, first + count}});
    next += count;
  }
}

}  // namespace latentia::gpu::sliding
