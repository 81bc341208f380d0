// Where a multiplying warpgroup finds a step, and leaves its results. A serving warp does all the arithmetic on indices
// and every access to global memory, which would otherwise lengthen each step's chain of dependent instructions.
#pragma once

#include "cuda/attention/sliding/key_ring.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu::sliding {

// Keys are counted in columns, from the start of the step's first tile.
struct alignas(16) Step {
  int tiles;      // none ends the block's work
  int first_row;  // in the ring
  unsigned first_stage;
  unsigned end_stage;
  core::Sequence sequence;
  int first_query;
  core::Range unmasked;
  int sink_row;
  int is_valid;
};

// Sink tokens count in their own box, even while the window holds them.
template <class Traits>
__device__ __forceinline__ core::Range past_sinks(core::Range window, core::Range sinks) {
  return {Traits::kHasSinkTokens ? max(window.begin, sinks.end) : window.begin, window.end};
}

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
  Step step;
  StepRows rows;
  cutlass::arch::ClusterTransactionBarrier ready;
  float scalars[core::Packing::kRows];  // each row's sink logit, and then its LSE
};

// Each warpgroup has two desks, and each desk a slab that holds the queries and then the results.
inline constexpr int kDesksEach = 2;
using DeskSlab = Slab<core::Packing::kRows>;

// The named barrier at which a warpgroup hands a desk back.
inline constexpr int kDeskThreads = kWarpgroupSize + kWarpSize;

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
    unsigned first_stage = Ring::kFirstStage;
    unsigned strips = 0;
    for_each_strip<Traits>(params_, [&](const Strip<Traits>& strip) {
      const core::Range positions = strip.positions();
      const core::Range heads = params_.packing.heads_of(strip.pack);
      float sinks[kOwnRows];
      int step = strip.steps.begin + skipped;
#pragma unroll 1
      for (; step < strip.steps.end; step += kWarpgroups) {
        const core::Range queries = strip.queries(step);
        const int first_token = strip.request.first_token;
        const StepRows rows{strip.request_index, {first_token + queries.begin, first_token + queries.end}, heads};
        if (posted_ == 0) {
          if (lane_index() == 0) prefetch_box(params_.queries, rows.box(params_), l2_policy(false));
          cudaGridDependencySynchronize();
        }
        const int index = clear_desk();
        request_queries(index, rows);
        Desk& desk = desks_[index];
        if (lane_index() == 0) {
          desk.rows = rows;
          desk.step = described(strip, step, positions.begin, first_stage, strips);
        }
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
          if constexpr (Traits::kHasSinkLogits) {
            if (step == strip.steps.begin + skipped) sinks[i] = sink_logit(heads, own_row(i));
            desk.scalars[own_row(i)] = sinks[i];
          }
        }
        desk.ready.arrive();
      }
      skipped = step - strip.steps.end;
      first_stage += Ring::stages_for(positions.size());
      ++strips;
    });
    Desk& last = desks_[clear_desk()];
    if (lane_index() == 0) last.step = {.tiles = 0, .first_stage = first_stage, .end_stage = first_stage};
    last.ready.arrive();
    clear_desk();
    cute::tma_store_wait<0>();
  }

 private:
  __device__ __forceinline__ static int own_row(int i) { return lane_index() + i * kWarpSize; }

  __device__ __forceinline__ float sink_logit(core::Range heads, int row) const {
    const int head = min(heads.begin + params_.packing.heads.remainder(row), heads.end - 1);
    return ResultRow{params_.problem.results, 0, 0, head}.sink();
  }

  __device__ __forceinline__ Step described(const Strip<Traits>& strip, int step, int first_position,
                                            unsigned first_stage, unsigned strips) const {
    const StepKeys keys = strip.keys(step);
    const int origin = keys.end - keys.tiles * Traits::kTileKeys;
    const core::Sequence all = strip.request.sequence;
    const core::Sequence sequence{{all.keys.begin - origin, all.keys.end - origin}, all.queries};
    const core::Range queries = strip.queries(step);
    const unsigned row = first_stage % Traits::kConfig.stages * kSlidingStageKeys + (origin - first_position);
    return {.tiles = keys.tiles,
            .first_row = static_cast<int>(row % Ring::kRows),
            .first_stage = first_stage + static_cast<unsigned>(strip.oldest_key(keys) - first_position) / kSlidingStageKeys,
            .end_stage = first_stage + Ring::stages_for(keys.end - first_position),
            .sequence = sequence,
            .first_query = queries.begin,
            .unmasked = past_sinks<Traits>(params_.problem.mask.visible_to_all(sequence, queries).window, params_.problem.mask.visible_to_any(sequence, queries).sinks),
            .sink_row = Ring::sink_row(strips),
            .is_valid = strip.request.valid};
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
    const int index = warpgroup_ * kDesksEach + posted_ % kDesksEach;
    if (posted_++ < kDesksEach) return index;
    cutlass::arch::NamedBarrier::sync(kDeskThreads, index);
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
        with_row(rows, i, [&](const ResultRow& row) { reinterpret_cast<uint4*>(row.out())[chunk] = slab.chunk(i, chunk); });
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
  unsigned posted_ = 0;
};

}  // namespace latentia::gpu::sliding
