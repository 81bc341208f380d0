// How a block finds its team's share of the work from the live lengths.
#pragma once

#include <bit>

#include "cuda/merge/cut_finder.cuh"
#include "cuda/mla/block.cuh"

namespace latentia::gpu {

// The team's segments near the one in progress, ended by one with no tiles.
//
// While the value warps work on segment n, loads reach at most segment n + kAhead. The entry after that is written as
// they begin n, and the `drained` barrier of its first tile shows it to the warps that load.
template <class Config>
class SegmentList {
 public:
  static constexpr int kAhead = core::larger(Config::kValue.stages, 4) + !Config::kValue.loads_during_product;

  using Scratch = CutFinder<Config::kValue.warps()>;  // needed only until the first queries are loaded

  __device__ __forceinline__ const core::Segment& operator[](int n) const { return ring_[n & (kRing - 1)]; }
  __device__ __forceinline__ bool has(int n) const { return !warp_uniform((*this)[n].tiles.empty()); }

  // Whether the segments depend on nothing in memory.
  template <class Params>
  __device__ __forceinline__ static bool has_equal_units(const Params& params) {
    return std::is_same_v<Params, SparseMlaParams> && params.schedule.has_equal_units();
  }

  // Whether segments that are listed before the dependency wait can be checked after it.
  __device__ __forceinline__ static bool can_start_early(const auto& params) {
    return has_equal_units(params) || keeps_requests(params);
  }

  __device__ __forceinline__ static bool is_outdated(const auto& params, const Scratch& scratch) {
    return keeps_requests(params) && scratch.is_outdated(params.problem, params.schedule);
  }

  // Called by the whole block. The list is complete after its next barrier.
  __device__ __forceinline__ void list_first(const auto& params, Scratch& scratch) {
    if (!has_equal_units(params)) scratch.find(params.problem, params.schedule, cuts_);
    if (warp_index() != kValueWarps) return;
    if (has_equal_units(params) && lane_index() < 2) {
      cuts_[lane_index()] = params.schedule.cut_of_equal_units(team_index() + lane_index());
    }
    __syncwarp();
    list(params, {0, kAhead + 1}, cuts_[0].unit,
         [&](int unit) { return keeps_requests(params) ? scratch.kept(unit) : read_request(params, unit); });
  }

  // Called by one value warp as it begins segment n.
  __device__ __forceinline__ void list_ahead(const auto& params, int n) {
    if (is_complete_) return;  // once loads stop, nothing holds the warps close to each other
    const int first_unit = (*this)[n + kAhead].unit.index + 1;
    list(params, {n + kAhead + 1, n + kAhead + 2}, first_unit, [&](int unit) { return read_request(params, unit); });
  }

 private:
  // From the segment that a slow value warp may still be storing, to the one being written. Value warps that load wait
  // for each other at every tile, at once or a tile later; others can be a ring of stages apart.
  static constexpr MlaConfig kConfig = Config::kValue;
  static constexpr int kLag = kConfig.has_loaders() ? kConfig.stages + 1 : kConfig.loads_during_product ? 2 : 1;
  static constexpr int kRing = std::bit_ceil<unsigned>(kLag + kAhead + 2);

  __device__ __forceinline__ static core::Request read_request(const auto& params, int unit) {
    return params.problem.request(params.schedule.request_of(unit));
  }

  __device__ __forceinline__ static bool keeps_requests(const auto& params) {
    return !has_equal_units(params) && Scratch::keeps_requests(params.schedule);
  }

  // A warp tries 32 units at a time, and fills the entries with those that have tiles for this team.
  template <class RequestOf>
  __device__ __forceinline__ void list(const auto& params, core::Range entries, int first_unit, RequestOf request_of) {
    const core::Schedule& schedule = params.schedule;
#pragma unroll 1
    while (true) {
      const bool is_past_end = first_unit + lane_index() > cuts_[1].unit;
      const int unit = is_past_end ? cuts_[1].unit : first_unit + lane_index();
      const core::Request request = request_of(unit);
      core::Segment segment = schedule.segment(params.problem, unit, request, cuts_[0], cuts_[1]);
      if (is_past_end) segment.tiles = {};
      const bool is_listed = is_past_end || !segment.tiles.empty();
      const unsigned listed = __ballot_sync(kAllLanes, is_listed);
      const int entry = entries.begin + __popc(listed & lanes_below());
      if (is_listed && entry < entries.end) ring_[entry & (kRing - 1)] = segment;
      if (is_listed && entry + 1 == entries.end) is_complete_ = is_past_end;
      entries.begin += __popc(listed);
      if (entries.empty()) break;
      first_unit = __shfl_sync(kAllLanes, schedule.after(unit, request), kWarpSize - 1);
    }
    __syncwarp();
  }

  core::Segment ring_[kRing];
  core::Cut cuts_[2];
  bool is_complete_;
};

// Walks a segment's tiles a result at a time. A result is one leaf under batch_invariant, and otherwise all of them.
class ResultWalk {
 public:
  int tile;
  int end_leaf;  // of the result in progress

  __device__ __forceinline__ explicit ResultWalk(const core::Segment& segment)
      : tile(warp_uniform(segment.tiles.begin)), end_leaf(warp_uniform(segment.leaves.begin)), segment_(segment) {}

  // False at the end of the segment.
  __device__ __forceinline__ bool begin_result(const auto& params) {
    const int last = warp_uniform(segment_.leaves.end);
    if (end_leaf == last) return false;
    end_leaf = params.problem.batch_invariant ? end_leaf + 1 : last;
    end_tile_ = warp_uniform(min(end_leaf * segment_.unit.leaf_tiles, segment_.tiles.end));
    return true;
  }

  __device__ __forceinline__ bool has_tile() const { return tile < end_tile_; }
  __device__ __forceinline__ bool is_last_tile() const { return tile + 1 == end_tile_; }

 private:
  const core::Segment& segment_;
  int end_tile_ = 0;
};

}  // namespace latentia::gpu
