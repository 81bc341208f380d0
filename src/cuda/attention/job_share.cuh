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
    core::Segment shared_units[2];  // by slot
  };

  static constexpr int kJobsAtOnce = 6;

  __device__ __forceinline__ JobShare(const AttentionParams& params, Storage& storage)
      : params_(params), view_{params}, storage_(storage) {}

  // Whether the first job can be found before the dependency wait, and checked after it.
  __device__ __forceinline__ bool can_start_early() const { return Finder::keeps_requests(params_.schedule); }

  // Called by the whole block.
  __device__ __forceinline__ void rewind() {
    storage_.finder.find(view_, params_.schedule, storage_.cuts);
    unit_ = storage_.cuts[0].unit;
    slots_ = written_ = 0;
  }

  __device__ __forceinline__ bool is_outdated() const { return storage_.finder.is_outdated(view_, params_.schedule); }

  __device__ __forceinline__ void open_books() const {
    if (keeps_books() && team_index() < params_.schedule.teams) clear_leftovers(params_.partials);
  }

  __device__ __forceinline__ void record(const core::Job& job) const {
    if (keeps_books() && job.slot != core::Job::kNone) {
      record_leftover(params_.partials, storage_.shared_units[job.slot], job.slot);
    }
    __syncwarp();
  }

  __device__ __forceinline__ static void advance() {}

  // Writes the block's n-th job in a ring, and some that follow it. The warp tries 32 units at a time.
  template <int kRing>
  __device__ __forceinline__ void find(core::Job (&ring)[kRing], unsigned n) {
    const core::Schedule& schedule = params_.schedule;
    const core::Cut begin = cut(0);
    const core::Cut end = cut(1);
#pragma unroll 1
    while (written_ == n && unit_ <= end.unit) {
      const int unit = min(unit_ + lane_index(), end.unit);
      const core::Request request =
          Finder::keeps_requests(schedule) ? storage_.finder.kept(unit) : view_.request(schedule.request_of(unit));
      const core::Segment segment = schedule.segment(view_, unit, request, begin, end);
      const bool has_job = unit == unit_ + lane_index() && !segment.tiles.empty();
      const int rank = __popc(__ballot_sync(kAllLanes, has_job) & lanes_below());
      const bool writes = has_job && rank < kJobsAtOnce;
      const unsigned parts = __ballot_sync(kAllLanes, writes && !segment.is_whole());
      if (writes) write(ring[(n + rank) % kRing], segment, slots_ + __popc(parts & lanes_below()));
      slots_ += __popc(parts);
      written_ += __popc(__ballot_sync(kAllLanes, writes));
      unit_ = __reduce_max_sync(kAllLanes, rank < kJobsAtOnce ? schedule.after(unit, request) : 0);
    }
    if (written_ == n && lane_index() == 0) ring[n % kRing].request_index = core::Job::kNone;
    __syncwarp();
  }

 private:
  __device__ __forceinline__ static bool keeps_books() { return blockIdx.x == 0 && lane_index() == 0; }

  __device__ __forceinline__ core::Cut cut(int side) const {
    const core::Cut found = storage_.cuts[side];
    return {found.unit, params_.splits_keys ? found.fraction : rintf(found.fraction)};
  }

  __device__ __forceinline__ void write(core::Job& place, const core::Segment& segment, int slot) const {
    const core::Unit& unit = segment.unit;
    const core::Divisor& heads = params_.schedule.heads;
    const core::Range queries{heads.quotient(unit.rows.begin), heads.quotient(unit.rows.end)};
    core::Job job = view_.job(unit.request_index, unit.request, queries, blockIdx.x);
    job.key_boxes = unit.key_tiles;
    job.take(segment.tiles, view_.visible_to_all(unit.request.sequence, queries));
    if (!segment.is_whole()) {
      job.slot = slot;
      storage_.shared_units[slot] = segment;
    }
    place = job;
  }

  const AttentionParams& params_;
  const ProblemView<Traits> view_;
  Storage& storage_;
  int unit_ = 0;          // the next to try
  unsigned written_ = 0;  // jobs
  int slots_ = 0;         // in use, in the workspace
};

}  // namespace latentia::gpu
