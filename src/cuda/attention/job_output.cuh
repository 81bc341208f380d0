// Where a job's weighted sums go: to the caller's tensors, or to the workspace for the merge kernel.
#pragma once

#include <cutlass/arch/barrier.h>

#include "cuda/attention/traits.cuh"
#include "cuda/merge/cut_finder.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/online_softmax.cuh"
#include "cuda/tile/stage_rows.cuh"

namespace latentia::gpu {

// Four lanes share two rows. Lane i works out what concerns the whole of row i, and tells the others.
template <class T>
__device__ __forceinline__ T of_row(T own, int i) {
  return __shfl_sync(kAllLanes, own, i, 4);
}

// The state of the lane's own row of those two.
__device__ __forceinline__ core::Softmax own_state(const auto& softmax, unsigned thread, bool is_valid) {
  const bool is_second = thread % 2 == 1;
  const float given = is_second ? softmax.masses[0] : softmax.masses[1];
  const float own = is_second ? softmax.masses[1] : softmax.masses[0];
  const float mass = reduce_lanes<2, 2>(own + __shfl_xor_sync(kAllLanes, given, 1), kSum);
  const float peak = is_second ? softmax.peaks[1] : softmax.peaks[0];
  return {mass == 0 ? -core::kInf : peak, is_valid ? mass : core::kNaN};
}

// Leaves the warpgroup's 16-bit results as the boxes that TMA stores, after a proxy fence.
template <class Element, class Sums>
__device__ __forceinline__ void stage_results(Sums& sums, float own_factor, unsigned thread,
                                              Slab<core::Packing::kRows>* slabs) {
#pragma unroll
  for (int i = 0; i < Sums::kRows; ++i) {
    const float factor = of_row(own_factor, i);
#pragma unroll
    for (int k = 0; k < Sums::kPerRow; ++k) sums.at(i, k) *= factor;
  }
  stage_rows<Element>(sums, thread, slabs);
}

template <class Traits>
class JobOutput {
  using Sums = typename Traits::Sums;

 public:
  __device__ __forceinline__ JobOutput(const AttentionParams& params, const core::Job& job)
      : params_(params), problem_(params.problem), job_(job), row_(params.packing, job, thread_, thread_ % 2) {}

  using States = OnlineSoftmax<typename Traits::Scores>;

  __device__ __forceinline__ void store(Sums& sums, float own_factor) const {
    if (is_partial()) {
      store_partial(sums, own_factor);
    } else {
      store_results(sums, own_factor);
    }
    __syncwarp();
  }

  // Stores the LSE or the partial state, which need no sums, and gives the factor for them.
  __device__ __forceinline__ float finish(const States& softmax) const {
    const core::Results& results = problem_.results;
    const core::Softmax state = own_state(softmax, thread_, job_.request.valid);
    if (is_partial()) {
      if (leads_row()) params_.partials.states(slot())[row_in_unit()] = state;
      __syncwarp();
      return gain();
    }
    const core::Finished finished =
        Traits::kHasSinkLogits ? core::finish(state, result().sink(), results.sinks.in_lse) : core::finish(state);
    if (leads_row()) *result().scalar(results.lse) = results.stored_lse(finished.lse);
    __syncwarp();
    return finished.factor * gain();
  }

 private:
  __device__ __forceinline__ void store_results(Sums& sums, float own_factor) const {
    const core::Results& results = problem_.results;
    const auto for_each_row = [&](auto store) {
#pragma unroll
      for (int i = 0; i < Sums::kRows; ++i) {
        void* out = results.out.data + of_row(result().out() - results.out.data, i);
        store(i, of_row(own_factor, i), out, of_row(row_.is_live ? problem_.cache.values.width : 0, i));
      }
    };
    if (results.dtype != core::Dtype::kFloat32) {
      for_each_row([&](int i, float factor, void* out, int width) {
        store_traded_row(sums, thread_, i, factor, static_cast<typename Traits::Element*>(out), width);
      });
    } else {
      for_each_row([&](int i, float factor, void* out, int width) {
        float* first = static_cast<float*>(out) + Sums::first_column(thread_);
#pragma unroll
        for (int k = 0; k < Sums::kPerRow; k += Sums::kAdjacent) {
          if (Sums::column_offset(k) < width) store_pair(sums, i, k, factor, first + Sums::column_offset(k));
        }
      });
    }
  }

  __device__ __forceinline__ ResultRow result() const {
    return {problem_.results, job_.request_index, job_.request.first_token + row_.query, row_.head};
  }

  __device__ __forceinline__ bool is_partial() const {
    return Traits::kSplitsKeys && warp_uniform(job_.slot) != core::Job::kNone;
  }

  __device__ __forceinline__ unsigned slot() const {
    return params_.partials.slot_offset(team_index() * params_.partials.slots_per_team + job_.slot);
  }

  __device__ __forceinline__ int row_in_unit() const {
    return (row_.query - job_.queries.begin) * problem_.heads + row_.head;
  }

  __device__ __forceinline__ bool leads_row() const { return row_.is_live && thread_ % 4 < 2; }

  __device__ __forceinline__ float gain() const {
    if constexpr (!Traits::kHasEveryOption) return 1;
    return problem_.cache.values.scale.at(job_.request_index, job_.kv_head) * problem_.dropout.gain;
  }

  __device__ __forceinline__ void store_partial(Sums& sums, float factor) const {
    const Partials& partials = params_.partials;
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      __syncwarp();
      const int in_unit = of_row(row_.is_live ? row_in_unit() : -1, i);
      if (in_unit < 0) continue;
      float* first = partials.sums(slot()) + Partials::offset(in_unit, Sums::first_column(thread_), partials.width);
#pragma unroll
      for (int k = 0; k < Sums::kPerRow; k += Sums::kAdjacent) {
        store_pair(sums, i, k, factor, first + Partials::offset(0, Sums::column_offset(k), 0));
      }
    }
  }

  __device__ __forceinline__ static void store_pair(Sums& sums, int i, int k, float factor, float* to) {
    *reinterpret_cast<float2*>(to) = {sums.at(i, k) * factor, sums.at(i, k + 1) * factor};
  }

  const AttentionParams& params_;
  const core::AttentionProblem& problem_;
  const core::Job& job_;
  const unsigned thread_ = Traits::thread_index();
  const JobRow row_;
};

}  // namespace latentia::gpu
