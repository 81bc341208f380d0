// A value thread's share of a block's output: its weighted sums, and the ways to store and merge them.
#pragma once

#include "cuda/mla/block.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/wgmma.cuh"

namespace latentia::gpu {

// What the score warps tell the value warps of each row's softmax state.
template <int kRows, int kWarpsPerRow>
struct SharedStates {
  alignas(8) float peaks[kRows];
  alignas(8) float masses[kWarpsPerRow][kRows];  // only with a result's last tile
};

template <class Mainloop, class Rows>
struct Accumulator {
  using Sums = typename Mainloop::Sums;
  using Run = Packet<float, Sums::kAdjacent>;
  static constexpr int kWidth = Mainloop::kValueWidth;

  Sums sums = {};
  core::Softmax states[Sums::kStates];

  // Follows the score warps to their new peaks. Most tiles raise none.
  __device__ __forceinline__ void rescale(const auto& latest) {
    float before[Sums::kStates];
    bool any_rose = false;
#pragma unroll
    for (int j = 0; j < Sums::kStates; ++j) {
      before[j] = states[j].peak;
      states[j].peak = latest.peaks[Sums::state_row(threadIdx.x, j)];
      any_rose |= states[j].peak != before[j] && before[j] != -core::kInf;
    }
    if (!__any_sync(kAllLanes, any_rose)) return;
    float weights[Sums::kStates];
#pragma unroll
    for (int j = 0; j < Sums::kStates; ++j) weights[j] = core::decay(before[j], states[j].peak);
    scale_rows(weights);
  }

  template <int kWarpsPerRow>
  __device__ __forceinline__ void take_masses(const SharedStates<Rows::kCount, kWarpsPerRow>& latest) {
#pragma unroll
    for (int j = 0; j < Sums::kStates; ++j) {
      const int row = Sums::state_row(late_thread_index(), j);
      states[j].mass = latest.masses[0][row];
#pragma unroll
      for (int warp = 1; warp < kWarpsPerRow; ++warp) states[j].mass += latest.masses[warp][row];
      if (states[j].mass == 0) states[j].peak = -core::kInf;
    }
  }

  __device__ __forceinline__ void scale(float gain) {
#pragma unroll
    for (int i = 0; i < Sums::kRows * Sums::kPerRow; ++i) sums.values[i] *= gain;
  }

  __device__ __forceinline__ static int first_channel(unsigned thread) {
    return thread / kWarpgroupSize * (kWidth / 2);
  }

  // The thread's places in one of the team's slots. Rows move in whole blocks of 8, so that no lane branches alone.
  class Slot {
   public:
    __device__ __forceinline__ Slot(Rows rows, unsigned thread, int index)
        : leads_states(Sums::leads_states(thread)), partials_(rows.params.partials) {
      const unsigned slot = partials_.slot_offset(team_index() * partials_.slots_per_team + index);
      const int row = Sums::row(thread, 0);
      const int column = first_channel(thread) + Sums::first_column(thread);
      const int copy = thread / kWarpSize / (kWarpgroupWarps / Sums::kWarpsPerRow);
      sums_ = slot + Partials::offset(Rows::in_unit(row), column, kWidth) * sizeof(float);
      states_ = partials_.states_offset(slot, copy) + Rows::in_unit(Sums::state_row(thread, 0)) * sizeof(core::Softmax);
      rows_left_ = warp_uniform(rows.live_count() - row);
    }

    __device__ __forceinline__ bool has_row(int i) const {
      return Sums::row_offset(i) / Partials::kBlock * Partials::kBlock < rows_left_;
    }
    __device__ __forceinline__ core::Softmax& state(int j) const {
      return reinterpret_cast<core::Softmax*>(partials_.workspace + states_)[Sums::state_row(0, j)];
    }
    __device__ __forceinline__ Run& run(int i, int k) const {
      const int offset = Partials::offset(Sums::row_offset(i), Sums::column_offset(k), kWidth);
      return reinterpret_cast<Run&>(partials_.sums(sums_)[offset]);
    }

    __device__ __forceinline__ void step_down() {
      sums_ -= partials_.slot_bytes;
      states_ -= partials_.slot_bytes;
    }

    __device__ __forceinline__ int width() const { return partials_.width; }

    const bool leads_states;

   private:
    const Partials& partials_;
    unsigned sums_;  // offsets in the workspace, which take half the registers of addresses
    unsigned states_;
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
    for (int j = 0; j < Sums::kStates; ++j) {
      if (slot.leads_states) slot.state(j) = states[j];
    }
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      if (!slot.has_row(i)) break;
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; k += Sums::kAdjacent) store_run(slot.run(i, k), run(i, k));
    }
    __syncwarp();
  }

  // Merges in the keys before this accumulator's.
  __device__ __forceinline__ void absorb(Accumulator& left) {
    absorb_runs([&](int j) { return left.states[j]; }, [&](int i, int k) { return left.run(i, k); },
                [](int /*done*/) { return true; });
  }

  // Merges in a result that this warp stored, as the left operand. A slot's missing rows hold stale values, which go to
  // rows that are never results; reading them lets all the loads fly together.
  __device__ __forceinline__ void absorb(const Slot& slot) {
    absorb_runs([&](int j) { return slot.state(j); }, [&](int i, int k) { return slot.run(i, k); },
                [&](int done) { return done < slot.width(); });
    __syncwarp();  // before a leader overwrites the states
  }

  __device__ __forceinline__ void store_results(Rows rows, unsigned thread) {
    using Element = typename Mainloop::Element;
    const core::Results& results = rows.params.problem.results;
    const core::Unit& unit = rows.unit;
    const auto result_of = [&](int row) {
      return ResultRow{results, unit.request_index, unit.request.first_token + rows.query(row), rows.head(row)};
    };
    const bool stores_lse = Sums::leads_states(thread) && thread < kWarpgroupSize / Sums::kWarpsPerRow;
    float factors[Sums::kStates];
#pragma unroll
    for (int j = 0; j < Sums::kStates; ++j) {
      const int row = Sums::state_row(thread, j);
      if (!rows.unit.request.valid) states[j].mass = core::kNaN;
      factors[j] = result_of(row).finish(states[j], stores_lse && rows.is_live(row));
    }
    __syncwarp();

    const auto for_each_row = [&](auto store) {
      const auto out = rows.placed(results.out);
      const int live_rows = rows.live_count();
#pragma unroll
      for (int i = 0; i < Sums::kRows; ++i) {
        const int row = Sums::row(thread, i);
        store(i, Sums::of_row(factors, i), out(row), row < live_rows);
        __syncwarp();
      }
    };
    const auto store_runs = [&](core::Dtype dtype) {
      for_each_row([&](int i, float factor, std::byte* out, bool live) {
        std::byte* first = out + (first_channel(thread) + Sums::first_column(thread)) * core::size_of(dtype);
#pragma unroll
        for (int k = 0; k < Sums::kPerRow; k += Sums::kAdjacent) {
          if (live) store_floats(first, Sums::column_offset(k), dtype, run(i, k), factor);
        }
      });
    };
    if (results.dtype == core::Dtype::kFloat32) return store_runs(core::Dtype::kFloat32);
    // Runs that fill a chunk need no help from the mainloop.
    if constexpr (Sums::kAdjacent < kChunkValues) {
      for_each_row([&](int i, float factor, std::byte* out, bool live) {
        Mainloop::store_row(sums, thread, i, factor, reinterpret_cast<Element*>(out) + first_channel(thread), live);
      });
    } else if (std::is_same_v<Element, __half> && results.dtype == core::Dtype::kFloat16) {
      store_runs(core::Dtype::kFloat16);
    } else {
      store_runs(core::Dtype::kBfloat16);
    }
  }

 private:
  // A store of half a sector is several times slower. So two lanes whose runs are a sector each trade halves, and write
  // one sector after the other.
  __device__ __forceinline__ static void store_run(Run& place, const Run& run) {
    if constexpr (sizeof(Run) <= sizeof(float4)) {
      place = run;
    } else {
      constexpr int kNeighbour = 4;  // the lane with the next run of the row
      constexpr int kNextRun = Partials::offset(0, Sums::kAdjacent, kWidth) / 4;
      const bool is_second = late_thread_index() & kNeighbour;
      Packet<float, 4> halves[2];
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float traded = __shfl_xor_sync(kAllLanes, is_second ? run.values[c] : run.values[4 + c], kNeighbour);
        halves[0].values[c] = is_second ? traded : run.values[c];
        halves[1].values[c] = is_second ? run.values[4 + c] : traded;
      }
      auto* first = reinterpret_cast<Packet<float, 4>*>(&place) + (is_second ? 1 - kNextRun : 0);
      first[0] = halves[0];
      first[kNextRun] = halves[1];
    }
  }

  // `may_go_on` is always true. A tensor-bound mainloop has registers for only a few loads in flight, and nothing but a
  // branch keeps ptxas from issuing more.
  __device__ __forceinline__ void absorb_runs(auto left_state, auto left_run, auto may_go_on) {
    constexpr int kValuesInFlight = 8;
    float left_weights[Sums::kStates];
    float own_weights[Sums::kStates];
#pragma unroll
    for (int j = 0; j < Sums::kStates; ++j) {
      const core::Merged merged = core::merge(left_state(j), states[j]);
      states[j] = merged.state;
      left_weights[j] = merged.weight_a;
      own_weights[j] = merged.weight_b;
    }
    // This is core::Merged::blend in two passes, each of which works in place.
    scale_rows(own_weights);
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const float weight = Sums::of_row(left_weights, i);
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; k += Sums::kAdjacent) {
        if (Mainloop::kTensorBound && k % kValuesInFlight == 0 && !may_go_on(i * Sums::kPerRow + k)) return;
        const Run left = left_run(i, k);
#pragma unroll
        for (int c = 0; c < Sums::kAdjacent; ++c) sums.at(i, k + c) = fmaf(left.values[c], weight, sums.at(i, k + c));
      }
    }
  }

  __device__ __forceinline__ void scale_rows(const float (&weights)[Sums::kStates]) {
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const float weight = Sums::of_row(weights, i);
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; ++k) sums.at(i, k) *= weight;
    }
  }
};

}  // namespace latentia::gpu
