// How the sliding kernel cuts a call. A step is 64 rows, and each block takes an equal run of steps. A strip is the part
// of that run which lies in one request and one pack of heads.
#pragma once

#include "cuda/attention/job_runs.cuh"

namespace latentia::gpu::sliding {

// The keys that a step multiplies: whole tiles, which end just past the last that it sees.
struct StepKeys {
  int end;
  int tiles;
};

template <class Traits>
struct Strip {
  const AttentionParams& params;
  int request_index;
  core::Request request;
  int pack;
  core::Range steps;  // of the request

  __device__ __forceinline__ core::Range queries(int step) const {
    const int tokens = params.packing.tokens;
    return {step * tokens, min((step + 1) * tokens, request.sequence.queries)};
  }

  __device__ __forceinline__ StepKeys keys(int step) const {
    const core::Range seen = params.problem.mask.visible_to_any(request.sequence, queries(step)).window;
    const int end = (max(seen.end, request.sequence.keys.begin) + kAtomRows - 1) & -kAtomRows;
    return {end, core::ceil_div(max(end - seen.begin, 1) + sink_columns(params), Traits::kTileKeys)};
  }

  // No tile of this step or a later one begins before this key.
  __device__ __forceinline__ int oldest_key(StepKeys keys) const {
    return max(keys.end - params.most_tiles * Traits::kTileKeys,
               request.sequence.keys.begin - Traits::kTileKeys - sink_columns(params));
  }

  // The positions that pass through the ring. They may begin before the request's keys, and end after them.
  __device__ __forceinline__ core::Range positions() const {
    return {oldest_key(keys(steps.begin)) & -core::kBoxKeys, keys(steps.end - 1).end};
  }

  // Sink tokens take the first box of a step's first tile.
  __device__ __forceinline__ static int sink_columns(const AttentionParams& params) {
    return Traits::kHasSinkTokens && params.problem.mask.sink_tokens > 0 ? core::kBoxKeys : 0;
  }
};

// A whole warp calls this.
template <class Traits>
__device__ __forceinline__ void for_each_strip(const AttentionParams& params, auto visit) {
  const core::AttentionProblem& problem = params.problem;
  const core::Divisor& packs = params.order.packs;
  JobRuns<Traits> runs(params);
  const int even_steps = runs.blocks_of(problem.max_q_len);
  const unsigned all = problem.q_offsets ? runs.count_jobs() : problem.batch * packs.value() * even_steps;
  const unsigned fewest = all / gridDim.x;
  const unsigned longer_shares = all % gridDim.x;
  unsigned next = blockIdx.x * fewest + min(blockIdx.x, longer_shares);
  const unsigned end = next + fewest + (blockIdx.x < longer_shares);
#pragma unroll 1
  while (next < end) {
    const JobRun run = problem.q_offsets ? runs.find(next) : JobRun{0, next, even_steps};
    const int stream = run.index / run.blocks;
    const int first = run.index - stream * run.blocks;
    const int count = min(run.blocks - first, static_cast<int>(end - next));
    const int index = run.first_request + packs.quotient(stream);
    const core::Request request = ProblemView<Traits>{params}.request(index);
    visit(Strip<Traits>{params, index, request, packs.remainder(stream), {first, first + count}});
    next += count;
  }
}

}  // namespace latentia::gpu::sliding
