// How a block finds where its team's share of a core::Schedule begins and ends, from the live lengths.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "core/schedule.h"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {

// A team is a row of the grid.
__device__ __forceinline__ int team_index() { return blockIdx.y; }

// The object is shared memory.
template <int kBlockWarps>
class CutFinder {
  using WarpScan = cub::WarpScan<int>;
  static constexpr int kBlockThreads = kBlockWarps * kWarpSize;

 public:
  // With a thread for each unit, find() reads every length once and keeps it.
  __device__ __forceinline__ static bool keeps_requests(const core::Schedule& schedule) {
    return schedule.units <= kBlockThreads;
  }

  __device__ __forceinline__ const core::Request& kept(int unit) const { return requests_[unit]; }

  // Whether this thread's request differs from the one that was kept.
  __device__ __forceinline__ bool is_outdated(const auto& problem, const core::Schedule& schedule) const {
    const int unit = kBlockThreads - 1 - threadIdx.x;  // the last warps first: the others may have pages to look up
    return unit < schedule.units && problem.request(schedule.request_of(unit)) != requests_[unit];
  }

  // The whole block lays out the cost line and finds its two cuts.
  __device__ __forceinline__ void find(const auto& problem, const core::Schedule& schedule, core::Cut (&cuts)[2]) {
    const int warp = warp_index();
    const int each = core::ceil_div<unsigned>(schedule.units, kBlockThreads);
    const int first = threadIdx.x * each;
    const int end = min(first + each, schedule.units);

    int cost = 0;
    int largest = 0;
#pragma unroll 1
    for (int unit = first; unit < end;) {
      const core::Request request = requests_[threadIdx.x] = problem.request(schedule.request_of(unit));
      const int unit_cost = schedule.cost(problem, unit, request);
      cost += unit_cost;
      largest = max(largest, unit_cost);
      unit = schedule.after(unit, request);
    }
    int start = 0;
    WarpScan(scans_[warp]).ExclusiveSum(cost, start);
    largest = __reduce_max_sync(kAllLanes, largest);
    if (lane_index() == kWarpSize - 1) {
      warp_costs_[warp] = start + cost;
      warp_largest_[warp] = largest;
    }
    if (threadIdx.x < 2) cuts[threadIdx.x] = schedule.end_of_work();
    __syncthreads();

    const int warp_cost = lane_index() < kBlockWarps ? warp_costs_[lane_index()] : 0;
    start += __reduce_add_sync(kAllLanes, lane_index() < warp ? warp_cost : 0);
    const int total = __reduce_add_sync(kAllLanes, warp_cost);
    largest = __reduce_max_sync(kAllLanes, warp_largest_[min(lane_index(), kBlockWarps - 1)]);
    if (cost > 0) {
      const float scale = schedule.shares_per_cost(total, largest);
      const auto holds_cut = [&](core::Stretch stretch, int side) {
        return schedule.can_begin(team_index() + side) && stretch.holds(team_index() + side);
      };
      const core::Stretch own = core::Stretch::of(start, cost, scale);
#pragma unroll 1
      for (int unit = holds_cut(own, 0) || holds_cut(own, 1) ? first : end; unit < end;) {
        int next = end;
        if (each > 1) {
          const core::Request request = problem.request(schedule.request_of(unit));
          cost = schedule.cost(problem, unit, request);
          next = schedule.after(unit, request);
        }
        const core::Stretch stretch = core::Stretch::of(start, cost, scale);
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          if (holds_cut(stretch, side)) cuts[side] = schedule.cut(team_index() + side, unit, stretch, scale);
        }
        start += cost;
        unit = next;
      }
    }
    __syncthreads();
  }

 private:
  core::Request requests_[kBlockThreads];
  int warp_costs_[kBlockWarps];
  int warp_largest_[kBlockWarps];
  WarpScan::TempStorage scans_[kBlockWarps];
};

}  // namespace latentia::gpu
