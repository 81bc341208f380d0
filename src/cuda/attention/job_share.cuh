// Gives each team an equal share of the keys, as core::Schedule cuts them. A team has a block for each pack of heads,
// so its blocks read the same pages at the same time.
#pragma once

#include "cuda/attention/traits.cuh"
#include "cuda/merge/leftovers.cuh"

namespace latentia::gpu {

template <class Traits>
class JobShare {
  using Finder = CutFinder<Traits::kConfig.warps()>;

 public:
  struct Storage {
    Finder finder;
    core::Cut cuts[2];
    core::Segment segment;  // of the current job
  };

  static constexpr int kJobsAtOnce = 1;

  __device__ __forceinline__ JobShare(const AttentionParams& params, Storage& storage)
      : params_(params), view_{params}, storage_(storage) {}

  // Whether the first job can be found before the dependency wait, and checked after it.
  __device__ __forceinline__ bool can_start_early() const { return Finder::keeps_requests(params_.schedule); }

  // Called by the whole block.
  __device__ __forceinline__ void rewind() {
    storage_.finder.find(view_, params_.schedule, storage_.cuts);
    unit_ = storage_.cuts[0].unit;
  }

  __device__ __forceinline__ bool is_outdated() const { return storage_.finder.is_outdated(view_, params_.schedule); }

  __device__ __forceinline__ void open_books() const {
    if (keeps_books() && team_index() < params_.schedule.teams) clear_leftovers(params_.partials);
  }

  __device__ __forceinline__ void record(const core::Job& job) {
    if (job.slot == core::Job::kNone) return;
    if (keeps_books()) record_leftover(params_.partials, storage_.segment, job.slot);
    ++slots_;
  }

  __device__ __forceinline__ void advance() { ++unit_; }

  // Writes the first job from the current unit on, as the block's n-th in a ring. The warp tries 32 units at a time.
  template <int kRing>
  __device__ __forceinline__ void find(core::Job (&ring)[kRing], unsigned n) {
    core::Job& place = ring[n % kRing];
    const core::Schedule& schedule = params_.schedule;
    const core::Cut begin = cut(0);
    const core::Cut end = cut(1);
    if (lane_index() == 0) place.request_index = core::Job::kNone;
    __syncwarp();
#pragma unroll 1
    while (unit_ <= end.unit) {
      const int unit = min(unit_ + lane_index(), end.unit);
      const core::Request request =
          Finder::keeps_requests(schedule) ? storage_.finder.kept(unit) : view_.request(schedule.request_of(unit));
      const core::Segment segment = schedule.segment(view_, unit, request, begin, end);
      if (const unsigned lanes = __ballot_sync(kAllLanes, !segment.tiles.empty()); lanes != 0) {
        const int first = __ffs(lanes) - 1;
        if (lane_index() == first) write(place, segment);
        unit_ += first;
        break;
      }
      unit_ = __shfl_sync(kAllLanes, schedule.after(unit, request), kWarpSize - 1);
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ static bool keeps_books() { return blockIdx.x == 0 && lane_index() == 0; }

  __device__ __forceinline__ core::Cut cut(int side) const {
    const core::Cut found = storage_.cuts[side];
    return {found.unit, params_.splits_keys ? found.fraction : rintf(found.fraction)};
  }

  __device__ __forceinline__ void write(core::Job& place, const core::Segment& segment) const {
    const core::Unit& unit = segment.unit;
    const core::Divisor& heads = params_.schedule.heads;
    const core::Range queries{heads.quotient(unit.rows.begin), heads.quotient(unit.rows.end)};
    core::Job job = view_.job(unit.request_index, unit.request, queries, blockIdx.x);
    job.key_boxes = unit.key_tiles;
    job.take(segment.tiles, view_.visible_to_all(unit.request.sequence, queries));
    if (!segment.is_whole()) job.slot = slots_;
    place = job;
    storage_.segment = segment;
  }

  const AttentionParams& params_;
  const ProblemView<Traits> view_;
  Storage& storage_;
  int unit_ = 0;
  int slots_ = 0;  // in use, in the workspace
};

}  // namespace latentia::gpu
