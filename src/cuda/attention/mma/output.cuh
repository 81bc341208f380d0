// How the warps of a pack join their sums, and where those go: to the caller's tensors, or to the workspace.
//
// The workspace's slots are a stack. Under batch_invariant each leaf's result is folded into it, in the order of
// core/fold.h. What stays there is left to the merge kernel.
#pragma once

#include "core/fold.h"
#include "cuda/attention/mma/feed.cuh"
#include "cuda/attention/mma/products.cuh"
#include "cuda/merge/leftovers.cuh"
#include "cuda/merge/piece.cuh"
#include "cuda/tile/online_softmax.cuh"

namespace latentia::gpu::mma_attention {

template <class Traits>
class Output {
  using Scores = typename Traits::Scores;
  using Sums = typename Traits::Sums;
  static constexpr int kRowRuns = Traits::kValueWidth / Partials::kBlock;
  static_assert(kRows * kRowRuns * sizeof(Run) <= Traits::kStageBytes && kRowRuns <= kWarpSize);

 public:
  struct Storage {
    core::Softmax states[kWarps][kRows];
    float sink_logits[kWarps][kRows];
  };

  __device__ __forceinline__ Output(const Params& params, const Seat& seat, Storage& storage)
      : params_(params), problem_(params.problem), seat_(seat), storage_(storage) {}

  // Each warp keeps the sink logits of its rows. Reading one does not wait for it.
  __device__ __forceinline__ const std::byte* own_sink_logit() const {
    const core::SinkLogits& sinks = problem_.results.sinks;
    const int head = Row(params_, seat_, {}, late_thread_index() % kRows).head;
    return static_cast<const std::byte*>(sinks.data) + head * core::size_of(sinks.dtype);
  }

  __device__ __forceinline__ std::uint32_t read_sink_logit(const std::byte* own) const {
    const core::SinkLogits& sinks = problem_.results.sinks;
    return read_bits(own, sinks.dtype, Traits::kHasSinkLogits && sinks.data);
  }

  __device__ __forceinline__ void keep_sink_logit(std::uint32_t bits) const {
    if (!Traits::kHasSinkLogits || lane_index() >= kRows) return;
    const core::SinkLogits& sinks = problem_.results.sinks;
    storage_.sink_logits[seat_.warp][lane_index()] = sinks.data ? float_of_bits(bits, sinks.dtype) : -core::kInf;
  }

  __device__ __forceinline__ void open(const Job& job) {
    if (!keeps_books() || job.ending.is_whole) return;
    record_leftover(params_.partials, job.segment, slots_);
    ++leftovers_;
  }

  // An entry is never cleared and then filled, as the merge kernel may be taking its first look at the table.
  __device__ __forceinline__ void close() const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Leftover& entry = params_.partials.leftovers()[2 * team_index() + side];
      if (keeps_books() & side >= leftovers_) entry.unit = Leftover::kNone;
    }
  }

  // Leaves a warp's sums in a stage that it has finished with.
  __device__ __forceinline__ void hand_over(int rows, Sums& sums, const OnlineSoftmax<Scores>& softmax, bool is_valid,
                                            std::byte* stage) const {
    const unsigned lane = late_thread_index() % kWarpSize;
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      if (i > 0 && rows <= kRows / 2) break;
      const unsigned row = own_row(lane, i);
      const float mass = Scores::reduce_row(softmax.masses[i], kSum);
      if (lane % 4 == 0) {
        storage_.states[seat_.warp][row] = {mass == 0 ? -core::kInf : softmax.peaks[i], is_valid ? mass : core::kNaN};
      }
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; k += Traits::kIsFp8 ? 4 : 2) {
        if constexpr (Traits::kIsFp8) {
          reinterpret_cast<float4*>(handed_run(stage, row, k / 2))[lane % 4] = {sums.at(i, k), sums.at(i, k + 2),
                                                                                sums.at(i, k + 1), sums.at(i, k + 3)};
        } else {
          reinterpret_cast<float2*>(handed_run(stage, row, k / 2))[lane % 4] = {sums.at(i, k), sums.at(i, k + 1)};
        }
      }
    }
  }

  // Takes what the warps have handed over: the sums of a leaf that ends at `end_tile`.
  __device__ __forceinline__ void retire(const Job& job, int rows, int end_tile, bool is_final, std::byte* stage) {
    const Job::Rows place = job.rows;
    const int merges = problem_.batch_invariant ? warp_uniform(merges_after(job.segment, end_tile)) : 0;
    const float gain =
        problem_.dropout.gain * (Traits::kIsFp8 ? value_scale(place.request_index) / kWeightGain<Traits> : 1);
    const int joined = is_alone() ? 1 : kWarps;

    // A row's runs are in one warp.
#pragma unroll 1
    for (int first = (seat_.warp & (joined - 1)) * kWarpSize; first < rows * kRowRuns; first += joined * kWarpSize) {
      const unsigned index = first + late_thread_index() % kWarpSize;
      const int in_warp = min(index / kRowRuns, rows - 1);
      const int column = index % kRowRuns * Partials::kBlock;
      const float sink_logit = Traits::kHasSinkLogits ? storage_.sink_logits[seat_.warp][in_warp] : 0;
      const Row row(params_, seat_, place.queries, in_warp);
      const bool is_live = row.is_live && index < rows * kRowRuns;
      Piece<1> piece = join_ways(stage, in_warp, index % kRowRuns);
#pragma unroll
      for (float& sum : piece.sums) sum *= gain;

      const int in_unit = (row.query - place.queries.begin) * problem_.heads + row.head;
#pragma unroll 1
      for (int slot = slots_ - 1; slot >= slots_ - merges; --slot) {
        Piece<1> earlier{state_in(slot, in_unit)};
        earlier.set_run(0, run_in(slot, in_unit, column));
        earlier.absorb(piece);
        piece = earlier;
      }
      __syncwarp();
      if (is_final) {
        const ResultRow result{problem_.results, place.request_index, place.first_token + row.query, row.head};
        store_result(result, piece, sink_logit, column, is_live);
      } else if (is_live) {
        run_in(slots_ - merges, in_unit, column) = piece.run(0);
        if (column == 0) state_in(slots_ - merges, in_unit) = piece.state;
      }
    }
    slots_ += (is_final ? 0 : 1) - merges;
  }

 private:
  // Whether no other warp has these rows.
  __device__ __forceinline__ bool is_alone() const { return params_.ways_log2 == 0 | params_.shares_keys; }

  __device__ __forceinline__ bool keeps_books() const {
    return params_.splits_keys & blockIdx.x == 0 & threadIdx.x == kWarps * kWarpSize - 1;
  }

  __device__ __forceinline__ static int merges_after(const core::Segment& segment, int end_tile) {
    const int leaf = (end_tile - 1) / segment.unit.leaf_tiles;
    return core::merges_after(leaf, core::subtree_of(leaf, segment.leaves, segment.unit.leaves));
  }

  __device__ __forceinline__ float value_scale(int request) const {
    return problem_.cache.values.scale.at(request, params_.packing.kv_head(seat_.pack));
  }

  // Neighbouring rows take their runs in other orders, to meet in no bank.
  __device__ __forceinline__ static Run* handed_run(std::byte* stage, unsigned row, unsigned run) {
    return reinterpret_cast<Run*>(stage) + row * kRowRuns + (run ^ row % 4 * (Traits::kIsFp8 ? 2 : 1));
  }

  // All at once, which is quicker than in pairs.
  __device__ __forceinline__ Piece<1> join_ways(std::byte* stage, int row, int run) const {
    const auto piece_of = [&](int warp) {
      Piece<1> piece{storage_.states[warp][row]};
      piece.set_run(0, *handed_run(stage + (warp - seat_.warp) * static_cast<int>(sizeof(Stage<Traits>)), row, run));
      return piece;
    };
    if (is_alone()) return piece_of(seat_.warp);
    Piece<1> pieces[kWarps];
    Piece<1> all;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      pieces[warp] = piece_of(warp);
      all.state.peak = fmaxf(all.state.peak, pieces[warp].state.peak);
    }
#pragma unroll
    for (const Piece<1>& piece : pieces) {
      const float weight = core::decay(piece.state.peak, all.state.peak);
      all.state.mass = fmaf(piece.state.mass, weight, all.state.mass);
#pragma unroll
      for (int i = 0; i < Partials::kBlock; ++i) all.sums[i] = fmaf(piece.sums[i], weight, all.sums[i]);
    }
    return all;
  }

  __device__ __forceinline__ unsigned offset_of(int slot) const {
    return params_.partials.slot_offset(team_index() * params_.partials.slots_per_team + slot);
  }

  __device__ __forceinline__ core::Softmax& state_in(int slot, int row) const {
    return params_.partials.states(offset_of(slot))[row];
  }

  __device__ __forceinline__ Run& run_in(int slot, int row, int column) const {
    return *reinterpret_cast<Run*>(params_.partials.sums(offset_of(slot)) +
                                   Partials::offset(row, column, Traits::kValueWidth));
  }

  __device__ __forceinline__ void store_result(const ResultRow& result, const Piece<1>& piece, float sink_logit,
                                               int column, bool is_live) const {
    const core::Results& results = problem_.results;
    std::byte* out = result.out();
    const core::Finished finished = Traits::kHasSinkLogits ? core::finish(piece.state, sink_logit, results.sinks.in_lse)
                                                           : core::finish(piece.state);
    if (is_live && column == 0) *result.scalar(results.lse) = results.stored_lse(finished.lse);
    if (is_live && column < problem_.cache.values.width) {
      store_floats(out, column, results.dtype, piece.run(0), finished.factor);
    }
  }

  const Params& params_;
  const core::AttentionProblem& problem_;
  const Seat& seat_;
  Storage& storage_;
  int slots_ = 0;      // in use
  int leftovers_ = 0;  // recorded
};

}  // namespace latentia::gpu::mma_attention
