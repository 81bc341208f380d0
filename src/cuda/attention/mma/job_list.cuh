// A block's jobs: its team's share of the keys, as core::Schedule cuts them. A team has a warp or four for each pack of
// heads, so its blocks read the same pages at the same time.
//
// The keys that a job's queries see are laid end to end, one by one. Places on that line are columns. So a window costs
// the same wherever it begins, and nothing depends on the size of a page.
#pragma once

#include <climits>

#include "cuda/attention/mma/traits.cuh"
#include "cuda/attention/served_requests.cuh"
#include "cuda/merge/cut_finder.cuh"

namespace latentia::gpu::mma_attention {

// A warp has nothing to hide the latency of shared memory with, so each phase of its work reads one of these parts at
// once.
struct Job {
  static constexpr int kNone = -1;

  struct alignas(16) Keys {
    core::KeyTiles line;  // its tiles are single keys
    int request_index;
    int end_tile;
    int number;  // in the list
  } keys;

  struct alignas(16) Rows {
    core::Range queries;  // of the request
    int request_index;
    int first_token;
  } rows;

  struct alignas(16) Steps {
    core::Range unmasked;  // the columns that every query sees
    int end_tile;
    int leaf_tiles;  // without batch_invariant, all the tiles are summed as one leaf
  } steps;

  struct alignas(16) Ending {
    int rows;  // of a pack
    int is_valid;
    int is_whole;
    int is_last;  // of its list
  } ending;

  core::Segment segment;

  template <class Traits>
  __device__ __forceinline__ static core::KeyTiles known(const core::KeyTiles& line) {
    return line.known_as<1, Traits::kHasSinkTokens>();
  }
};

// An entry of an index tensor, to be read again after the dependency wait.
struct Watch {
  const int* entry = nullptr;
  bool is_64_bit = false;
  int2 halves{};

  __device__ __forceinline__ static Watch of(const core::Indices& indices, std::int64_t index, bool exists, int value) {
    const int* entry = static_cast<const int*>(indices.data) + (index << indices.is_64_bit);
    return {exists && indices ? entry : nullptr, indices.is_64_bit, {value, 0}};
  }

  // It does not wait for the values. Without an entry they are `halves`.
  __device__ __forceinline__ int2 read() const {
    int2 now = halves;
    if (entry) now.x = entry[0];
    if (entry && is_64_bit) now.y = entry[1];
    return now;
  }

  __device__ __forceinline__ bool differs(int2 now) const { return now.x != halves.x | now.y != halves.y; }
};

// The object is shared memory.
template <class Traits>
class JobList {
  using Finder = CutFinder<kWarps>;

  // Its keys are columns.
  struct View : ServedRequests<Params> {
    const bool batch_invariant = params.problem.batch_invariant;

    __device__ __forceinline__ core::KeyTiles line(core::Sequence all, core::Range queries) const {
      const core::KeySet keys = params.problem.mask.visible_to_any(all, queries);
      constexpr core::Divisor kEachKey(1);
      return {{Traits::kHasSinkTokens ? keys.sinks : core::Range{}, keys.window}, kEachKey};
    }

    __device__ __forceinline__ core::KeySet visible_to_any(core::Sequence all, core::Range queries) const {
      return {.window = {0, line(all, queries).count()}};
    }

    __device__ __forceinline__ static core::KeySet visible_to_all(core::Sequence, core::Range) { return {}; }
  };

 public:
  // One of the requests that the first list depends on.
  struct Check {
    int unit;  // or Job::kNone
    Watch start;
    Watch length;
    bool is_partial;  // the request may have changed even if those two have not
  };

  // The job after the last has no queries, no keys and no end. Only the first can begin after its unit's first tile.
  __device__ __forceinline__ const Job& operator[](int n) const { return jobs_[n]; }
  __device__ __forceinline__ bool is_last() const { return warp_uniform(is_last_); }

  // Lists the first jobs of the share, or the next. Called by the whole block, once it has left the last list.
  __device__ __forceinline__ void fill(const Params& params, const Seat& seat, bool from_start) {
    if (from_start && !params.schedule.has_equal_units()) finder_.find(View{{params}}, params.schedule, cuts_);
    if (seat.warp == 0) list(params, from_start);
    __syncthreads();
  }

  __device__ __forceinline__ Check check(const Params& params) const {
    const core::AttentionProblem& problem = params.problem;
    const core::Schedule& schedule = params.schedule;
    const int thread = late_thread_index();
    const bool is_listed = schedule.has_equal_units();
    const core::Request& kept = is_listed ? listed_[thread % kWarpSize] : finder_.kept(thread);
    const int unit = is_listed ? first_unit_ + thread : thread;
    const bool exists = unit < schedule.units && (!is_listed || thread < kWarpSize);
    const int request = schedule.request_of(unit);
    return {
        .unit = exists ? unit : Job::kNone,
        .start = Watch::of(problem.kv_starts, request, exists, kept.sequence.keys.begin),
        .length = Watch::of(problem.kv_lengths, request, exists, kept.sequence.keys.end),
        .is_partial = exists && (problem.q_offsets || problem.kv_offsets || !kept.valid || !keeps_requests(params))};
  }

  // For a check whose quick form has not settled it.
  __device__ __forceinline__ bool is_outdated(const Params& params, int unit) const {
    const core::Request& kept = params.schedule.has_equal_units() ? listed_[lane_index()] : finder_.kept(unit);
    return !keeps_requests(params) || View{{params}}.request(params.schedule.request_of(unit)) != kept;
  }

 private:
  __device__ __forceinline__ static bool keeps_requests(const Params& params) {
    return params.schedule.has_equal_units() || Finder::keeps_requests(params.schedule);
  }

  // Each lane tries one unit.
  __device__ __forceinline__ void list(const Params& params, bool from_start) {
    const View view{{params}};
    const core::Schedule& schedule = params.schedule;
    const int lane = late_thread_index();
    const auto cut = [&](int side) {
      core::Cut found = schedule.has_equal_units() ? schedule.cut_of_equal_units(team_index() + side) : cuts_[side];
      if (!params.splits_keys) found.fraction = rintf(found.fraction);
      return found;
    };
    const core::Cut begin = cut(0);
    const core::Cut end = cut(1);
    const int first_unit = from_start ? begin.unit : next_unit_;
    const int unit = min(first_unit + lane, schedule.units - 1);
    const core::Request& kept = finder_.kept(min(unit, kWarps * kWarpSize - 1));
    core::Request request{kept.sequence, kept.first_token, kept.valid};  // without its padding, which would spill
    if (schedule.has_equal_units() || !Finder::keeps_requests(schedule))
      request = view.request(schedule.request_of(unit));
    listed_[lane] = request;

    const core::Segment segment = schedule.segment(view, unit, request, begin, end);
    const bool exists = first_unit + lane <= end.unit && !segment.tiles.empty();
    const unsigned existing = __ballot_sync(kAllLanes, exists);
    const int number = __popc(existing & lanes_below());
    if (exists) write(params, segment, number, number + 1 == __popc(existing));
    const int next_unit = __reduce_max_sync(kAllLanes, schedule.after(unit, request));
    __syncwarp();
    if (lane == 0) {
      Job& none = jobs_[__popc(existing)];
      none.keys = {.end_tile = INT_MAX, .number = Job::kNone};
      none.rows = {};
      none.segment.tiles = {};
      first_unit_ = first_unit;
      next_unit_ = next_unit;
      is_last_ = next_unit > end.unit;
    }
  }

  __device__ __forceinline__ void write(const Params& params, const core::Segment& segment, int number, bool is_last) {
    const View view{{params}};
    const core::Unit& unit = segment.unit;
    const core::Sequence sequence = unit.request.sequence;
    const core::Divisor& heads = params.schedule.heads;
    const core::Range queries{heads.quotient(unit.rows.begin), heads.quotient(unit.rows.end)};
    const core::Range lined = view.batch_invariant ? core::Range{0, sequence.queries} : queries;
    const core::KeyTiles line = view.line(sequence, lined);
    // A lone query sees its whole line, sink tokens included.
    const core::Range unmasked = lined.size() == 1
                                     ? core::Range{0, line.count()}
                                     : line.end_to_end(params.problem.mask.visible_to_all(sequence, queries)).window;
    Job& job = jobs_[number];
    job.keys = {line, unit.request_index, segment.tiles.end, number};
    job.rows = {queries, unit.request_index, unit.request.first_token};
    job.steps = {unmasked, segment.tiles.end, view.batch_invariant ? unit.leaf_tiles : segment.tiles.end};
    job.ending = {queries.size() * params.packing.heads.value(), unit.request.valid, segment.is_whole(), is_last};
    job.segment = segment;
  }

  Job jobs_[kWarpSize + 1];
  Finder finder_;
  core::Cut cuts_[2];
  core::Request listed_[kWarpSize];
  int first_unit_;
  int next_unit_;
  int is_last_;
};

}  // namespace latentia::gpu::mma_attention
