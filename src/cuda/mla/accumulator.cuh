// A value thread's share of a block's output: its weighted sums, and the ways to store and merge them.
#pragma once

#include "cuda/mla/block.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/wgmma.cuh"

namespace latentia::gpu {

template <class Mainloop, int kBlockRows>
struct Accumulator {
  using Sums = typename Mainloop::Sums;
  using Rows = BlockRows<kBlockRows>;
  using Run = Packet<float, Sums::kAdjacent>;
  static constexpr int kWidth = Mainloop::Tile::kSlabs * kSlabColumns;

  Sums sums = {};
  core::Softmax states[Sums::kRows];

  // Follows the score warps to their new peaks. In a long context most tiles raise none.
  __device__ __forceinline__ void rescale(const core::Softmax* latest) {
    float weights[Sums::kRows];
    bool any_rose = false;
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const float peak = latest[Sums::row(threadIdx.x, i)].peak;
      weights[i] = core::decay(states[i].peak, peak);
      any_rose |= peak != states[i].peak && states[i].peak != -core::kInf;
      states[i].peak = peak;
    }
    if (!__any_sync(kAllLanes, any_rose)) return;
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; ++k) sums.at(i, k) *= weights[i];
    }
  }

  __device__ __forceinline__ void take_masses(const core::Softmax (&latest)[Sums::kWarpsPerRow][kBlockRows]) {
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const int row = Sums::row(threadIdx.x, i);
      states[i].mass = latest[0][row].mass;
#pragma unroll
      for (int warp = 1; warp < Sums::kWarpsPerRow; ++warp) states[i].mass += latest[warp][row].mass;
    }
  }

  __device__ __forceinline__ static int first_channel(unsigned thread) {
    return thread / kWarpgroupSize * (kWidth / 2);
  }

  // The thread's places in one of the team's slots. Rows move in whole blocks of 8, so that no lane branches alone.
  class Slot {
   public:
    __device__ __forceinline__ Slot(Rows rows, unsigned thread, int index) : leads_row(Sums::leads_row(thread)) {
      const Partials& partials = rows.params.partials;
      const unsigned slot = partials.slot_offset(team_index() * partials.slots_per_team + index);
      const int row = Sums::row(thread, 0);
      const int copy = thread / kWarpSize / (kWarpgroupWarps / Sums::kWarpsPerRow);
      sums_ = partials.sums(slot) +
              Partials::offset(Rows::in_unit(row), first_channel(thread) + Sums::first_column(thread), kWidth);
      states_ = partials.states(slot, copy) + Rows::in_unit(row);
      rows_left_ = warp_uniform(rows.unit.rows.end - rows.in_request(row));
    }

    __device__ __forceinline__ bool has_row(int i) const {
      return Sums::row_offset(i) / Partials::kBlock * Partials::kBlock < rows_left_;
    }
    __device__ __forceinline__ core::Softmax& state(int i) const { return states_[Sums::row_offset(i)]; }
    __device__ __forceinline__ Run& run(int i, int k) const {
      return reinterpret_cast<Run&>(sums_[Partials::offset(Sums::row_offset(i), Sums::column_offset(k), kWidth)]);
    }

    __device__ __forceinline__ void step_down(const Partials& partials) {
      sums_ -= partials.slot_bytes / sizeof(float);
      states_ -= partials.slot_bytes / sizeof(core::Softmax);
    }

    const bool leads_row;

   private:
    float* sums_;
    core::Softmax* states_;
    int rows_left_;
  };

  __device__ __forceinline__ Run run(int i, int k) {
    Run run;
#pragma unroll
    for (int j = 0; j < Sums::kAdjacent; ++j) run.values[j] = sums.at(i, k + j);
    return run;
  }

  __device__ __forceinline__ void store_partial(const Slot& slot) {
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      if (!slot.has_row(i)) break;
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; k += Sums::kAdjacent) slot.run(i, k) = run(i, k);
      if (slot.leads_row) slot.state(i) = states[i];
    }
    __syncwarp();
  }

  // Merges in the keys before this accumulator's.
  __device__ __forceinline__ void absorb(Accumulator& left) {
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const core::Merged merged = core::merge(left.states[i], states[i]);
      states[i] = merged.state;
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; ++k) sums.at(i, k) = merged.blend(left.sums.at(i, k), sums.at(i, k));
    }
  }

  // Merges in a result that this warp stored, as the left operand. A slot's missing rows hold stale values, which go to
  // rows that are never results; reading them lets all the loads fly together.
  __device__ __forceinline__ void absorb(const Slot& slot) {
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const core::Merged merged = core::merge(slot.state(i), states[i]);
      states[i] = merged.state;
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; k += Sums::kAdjacent) {
        const Run left = slot.run(i, k);
#pragma unroll
        for (int j = 0; j < Sums::kAdjacent; ++j) sums.at(i, k + j) = merged.blend(left.values[j], sums.at(i, k + j));
        if (Mainloop::kTensorBound && k % 8 == 6)
          __threadfence_block();  // there are registers for no more loads in flight
      }
    }
    __syncwarp();  // before a leader overwrites the states
  }

  __device__ __forceinline__ void store_results(Rows rows, unsigned thread) {
    using Element = typename Mainloop::Element;
    const core::Results& results = rows.params.problem.results;
    const core::Unit& unit = rows.unit;
    const int first_column = first_channel(thread) + Sums::first_column(thread);
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const int row = Sums::row(thread, i);
      const bool live = rows.is_live(row);
      const ResultRow result = ResultRow::of(results, rows.params.schedule.heads, unit.request_index,
                                             unit.request.first_token, rows.in_request(row));
      if (!unit.request.valid) states[i].mass = core::kNaN;
      const float factor = result.finish(states[i], live && first_column == 0);
      if (results.dtype != core::Dtype::kFloat32) {
        Mainloop::store_row(sums, thread, i, factor, reinterpret_cast<Element*>(result.out()) + first_channel(thread),
                            live);
      } else if (live) {
        float* first = reinterpret_cast<float*>(result.out()) + first_column;
#pragma unroll
        for (int k = 0; k < Sums::kPerRow; k += Sums::kAdjacent) {
          store_floats(first, Sums::column_offset(k), core::Dtype::kFloat32, run(i, k), factor);
        }
      }
      __syncwarp();
    }
  }
};

}  // namespace latentia::gpu
