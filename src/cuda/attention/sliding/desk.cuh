// Where a multiplying warpgroup finds a step, and leaves its results. A serving warp does all the arithmetic on indices
// and every access to global memory, which would otherwise lengthen each step's chain of dependent instructions.
#pragma once

#include "cuda/attention/sliding/edges.cuh"
#include "cuda/attention/sliding/key_ring.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu::sliding {

// Where a step's keys lie in the ring.
struct alignas(16) StepTiles {
  int count;  // 0 ends the block's work
  int first_row;
  unsigned first_stage;
  unsigned end_stage;
  int first_atom_row;  // that of the sink tokens, if there are any
};

// Where a step's rows lie in the caller's tensors.
struct StepRows {
  int request;
  core::Range tokens;
  core::Range heads;

  __device__ __forceinline__ int4 box(const AttentionParams& params) const {
    return {0, heads.begin, tokens.begin, params.problem.q_offsets ? 0 : request};
  }
};

struct Desk {
  StepTiles tiles;
  StepMask mask;
  StepRows rows;
  bool is_valid;
  cutlass::arch::ClusterTransactionBarrier ready;
  cutlass::arch::ClusterBarrier done;
  float scalars[core::Packing::kRows];  // each row's sink logit, and then its LSE
};

// Each warpgroup has two desks, and each desk a slab that holds the queries and then the results.
inline constexpr int kDesksEach = 2;
using DeskSlab = Slab<core::Packing::kRows>;

__device__ __forceinline__ int desk_index(int warpgroup, unsigned n) { return warpgroup * kDesksEach + n % kDesksEach; }

template <class Traits>
class Server {
  using Ring = KeyRing<Traits>;
  static constexpr int kWarpgroups = Traits::kConfig.warpgroups;
  static constexpr int kOwnRows = core::Packing::kRows / kWarpSize;

 public:
  __device__ __forceinline__ Server(const AttentionParams& params, Desk* desks, DeskSlab* slabs, int warpgroup)
      : params_(params), desks_(desks), slabs_(slabs), warpgroup_(warpgroup) {}

  __device__ __forceinline__ void run() {
    int skipped = warpgroup_;  // steps, before this warpgroup's next
    for_each_strip<Traits>(params_, [&](const Strip& strip) {
      const core::Range positions = strip.walk.positions(strip.steps);
      const int first_step = strip.steps.begin + skipped;
      int step = first_step;
#pragma unroll 1
      for (; step < strip.steps.end; step += kWarpgroups) post(strip, step, positions.begin, step == first_step);
      skipped = step - strip.steps.end;
      first_stage_ += stages_for(positions.size());
      ++strips_;
    });
    Desk& last = desks_[clear_desk()];
    if (lane_index() == 0) last.tiles = {.count = 0, .first_stage = first_stage_, .end_stage = first_stage_};
    last.ready.arrive();
    clear_desk();
    cute::tma_store_wait<0>();
  }

 private:
  __device__ __forceinline__ static int own_row(int i) { return lane_index() + i * kWarpSize; }

  __device__ __forceinline__ void post(const Strip& strip, int step, int first_position, bool opens_strip) {
    const StepRows rows = rows_of(strip, step);
    if (posted_ == 0) {
      prefetch_queries(rows);
      cudaGridDependencySynchronize();
    }
    const int index = clear_desk();
    request_queries(index, rows);
    Desk& desk = desks_[index];
    const StepKeys keys = strip.walk.keys(step);
    desk.mask.write(strip.walk, step, keys.begin(), params_.packing.heads);
    if (lane_index() == 0) {
      desk.tiles = tiles_of(keys, first_position, strip.walk.has_sinks);
      desk.rows = rows;
      desk.is_valid = strip.is_valid;
    }
    if constexpr (Traits::kHasSinkLogits) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        if (opens_strip) sink_logits_[i] = sink_logit(rows.heads, own_row(i));
        desk.scalars[own_row(i)] = sink_logits_[i];
      }
    }
    desk.ready.arrive();
    if (step + kWarpgroups < strip.steps.end) prefetch_queries(rows_of(strip, step + kWarpgroups));
  }

  __device__ __forceinline__ StepRows rows_of(const Strip& strip, int step) const {
    const core::Range queries = strip.walk.queries(step);
    return {.request = strip.request_index,
            .tokens = {strip.first_token + queries.begin, strip.first_token + queries.end},
            .heads = params_.packing.heads_of(strip.pack)};
  }

  __device__ __forceinline__ StepTiles tiles_of(StepKeys keys, int first_position, bool has_sinks) const {
    const int first_row = Ring::row_of(first_stage_, keys.begin() - first_position);
    return {.count = keys.tiles,
            .first_row = first_row,
            .first_stage = first_stage_ + static_cast<unsigned>(keys.oldest - first_position) / kStageKeys,
            .end_stage = first_stage_ + stages_for(keys.end - first_position),
            .first_atom_row = has_sinks ? Ring::sink_row(strips_) : first_row};
  }

  __device__ __forceinline__ float sink_logit(core::Range heads, int row) const {
    const int head = min(heads.begin + params_.packing.heads.remainder(row), heads.end - 1);
    return ResultRow{params_.problem.results, 0, 0, head}.sink();
  }

  __device__ __forceinline__ void prefetch_queries(const StepRows& rows) const {
    if (lane_index() == 0) prefetch_box(params_.queries, rows.box(params_), l2_policy(false));
    __syncwarp();
  }

  __device__ __forceinline__ void request_queries(int index, const StepRows& rows) {
    if (lane_index() == 0) {
      auto& ready = desks_[index].ready;
      const int4 at = rows.box(params_);
      ready.expect_transaction(params_.packing.heads.value() * params_.packing.tokens * kLineBytes);
      cute::tma_store_wait<0>();
      cute::SM90_TMA_LOAD_4D::copy(&params_.queries, reinterpret_cast<std::uint64_t*>(&ready), l2_policy(true),
                                   &slabs_[index], at.x, at.y, at.z, at.w);
    }
  }

  // Stores the results that the next desk holds, and gives its index. TMA may still be reading its slab.
  __device__ __forceinline__ int clear_desk() {
    const int index = desk_index(warpgroup_, posted_);
    const unsigned earlier_steps = posted_++ / kDesksEach;
    if (earlier_steps == 0) return index;
    desks_[index].done.wait((earlier_steps - 1) % 2);
    __syncwarp();
    const StepRows rows = desks_[index].rows;
    // TMA cannot leave out the rows that are not the step's.
    if (!params_.has_result_map || rows.tokens.size() < params_.packing.tokens) {
      copy_results(rows, slabs_[index]);
    } else if (lane_index() == 0) {
      const int4 at = rows.box(params_);
      cutlass::arch::fence_view_async_shared();
      cute::SM90_TMA_STORE_4D::copy(&params_.results, &slabs_[index], at.x, at.y, at.z, at.w);
      cute::tma_store_arrive();
    }
    const core::Results& results = params_.problem.results;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      with_row(rows, own_row(i), [&](const ResultRow& row) {
        *row.scalar(results.lse) = results.stored_lse(desks_[index].scalars[own_row(i)]);
      });
    }
    __syncwarp();
    return index;
  }

  __device__ __forceinline__ void copy_results(const StepRows& rows, DeskSlab& slab) const {
    const int chunk = lane_index() % kSlabChunks;
    if (chunk * kChunkValues < params_.problem.cache.values.width) {
#pragma unroll 1
      for (int i = lane_index() / kSlabChunks; i < core::Packing::kRows; i += kWarpSize / kSlabChunks) {
        with_row(rows, i,
                 [&](const ResultRow& row) { reinterpret_cast<uint4*>(row.out())[chunk] = slab.chunk(i, chunk); });
      }
    }
    cutlass::arch::fence_view_async_shared();
  }

  // Does nothing if the step has no row i.
  __device__ __forceinline__ void with_row(const StepRows& rows, int i, auto action) const {
    const int token = rows.tokens.begin + params_.packing.heads.quotient(i);
    const int head = rows.heads.begin + params_.packing.heads.remainder(i);
    if (token < rows.tokens.end && head < rows.heads.end) action({params_.problem.results, rows.request, token, head});
  }

  const AttentionParams& params_;
  Desk* const desks_;
  DeskSlab* const slabs_;
  const int warpgroup_;
  unsigned posted_ = 0;                       // steps
  unsigned strips_ = 0;                       // before this one
  unsigned first_stage_ = Ring::kFirstStage;  // of this strip
  float sink_logits_[kOwnRows];
};

}  // namespace latentia::gpu::sliding
